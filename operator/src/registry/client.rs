//! The read half of the OCI distribution protocol. No reply's text reaches an error.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use anyhow::{Context, anyhow};
use aws_lc_rs::digest::{SHA256, digest};
use cloudtaser_protocol::text::{root_cause, tidy_lines};
use data_encoding::{BASE64, HEXLOWER};
use reqwest::header::{ACCEPT, AUTHORIZATION, HeaderValue, WWW_AUTHENTICATE};
use reqwest::{Certificate, Client, Method, RequestBuilder, Response, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::challenge::token_url;
use super::credentials::Credential;
use super::name::{DOCKER_HUB, ImageName, is_digest};

/// Manifests and configs take some KiB.
const MAX_DOCUMENT_BYTES: usize = 1 << 20;
/// Short enough that a silent registry is named before admission's own deadline.
const TIMEOUT: Duration = Duration::from_secs(4);
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

#[derive(Debug)]
pub enum Fault {
    /// Registries answer alike for an image that is absent and one that is private, so another credential may help.
    Denied,
    Unreachable(String),
    Other(anyhow::Error),
}

impl From<anyhow::Error> for Fault {
    fn from(error: anyhow::Error) -> Self {
        Self::Other(error)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Denied => f.write_str("the registry denies it"),
            Self::Unreachable(why) => f.write_str(why),
            Self::Other(error) => write!(f, "{error:#}"),
        }
    }
}

/// Trusts Mozilla's roots, which are built in since the operator's image has no others, and `private_ca`.
pub fn http_client(private_ca: &str) -> anyhow::Result<Client> {
    _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let private = Certificate::from_pem_bundle(tidy_lines(private_ca).as_bytes()).ok();
    let private = private.filter(|found| !found.is_empty() || private_ca.trim().is_empty());
    let private = private.context("operator.registries.caCert is not a certificate in PEM form")?;
    let public = webpki_root_certs::TLS_SERVER_ROOT_CERTS
        .iter()
        .filter_map(|root| Certificate::from_der(root).ok());
    Ok(Client::builder()
        .tls_certs_only(public.chain(private))
        .timeout(TIMEOUT)
        .user_agent("cloudtaser-operator")
        .build()?)
}

/// One repository, under one credential or none.
#[derive(Clone)]
pub struct Repository<'a> {
    http: &'a Client,
    name: &'a ImageName,
    origin: String,
    credential: Option<Credential>,
    authorization: Option<HeaderValue>,
}

impl<'a> Repository<'a> {
    pub fn new(
        http: &'a Client,
        name: &'a ImageName,
        mirrors: &BTreeMap<String, String>,
        credential: Option<Credential>,
    ) -> Self {
        let origin = match (mirrors.get(&name.registry), name.registry.as_str()) {
            (Some(mirror), _) => mirror.trim_end_matches('/').to_owned(),
            (None, DOCKER_HUB) => "https://registry-1.docker.io".into(),
            (None, host) => format!("https://{host}"),
        };
        Self {
            http,
            name,
            origin,
            credential,
            authorization: None,
        }
    }

    pub async fn digest_of(&mut self, reference: &str) -> Result<Option<String>, Fault> {
        let response = self.request(Method::HEAD, "manifests", reference).await?;
        Ok(response
            .headers()
            .get("Docker-Content-Digest")
            .and_then(|it| it.to_str().ok())
            .map(Into::into))
    }

    /// A manifest or a blob, with the digest of the bytes that were read.
    pub async fn document<T: DeserializeOwned>(
        &mut self,
        kind: &str,
        reference: &str,
    ) -> Result<(T, String), Fault> {
        let by_digest = reference != self.name.reference() || self.name.digest.is_some();
        if by_digest && !is_digest(reference) {
            return Err(anyhow!("its manifest has a digest that is not SHA-256").into());
        }
        let response = self.request(Method::GET, kind, reference).await?;
        let body = self.body(response).await?;
        let found = format!(
            "sha256:{}",
            HEXLOWER.encode(digest(&SHA256, &body).as_ref())
        );
        if by_digest && found != reference {
            return Err(anyhow!("the registry sent something else than {reference}").into());
        }
        Ok((
            serde_json::from_slice(&body)
                .ok()
                .context("the registry's reply is not a container image's")?,
            found,
        ))
    }

    async fn request(
        &mut self,
        method: Method,
        kind: &str,
        reference: &str,
    ) -> Result<Response, Fault> {
        let url = format!(
            "{}/v2/{}/{kind}/{reference}",
            self.origin, self.name.repository
        );
        let request = || {
            self.http
                .request(method.clone(), &url)
                .header(ACCEPT, MANIFEST_TYPES)
        };
        let mut response = self.send(request(), self.authorization.clone()).await?;
        if response.status() == StatusCode::UNAUTHORIZED && self.authorization.is_none() {
            let challenge = response
                .headers()
                .get(WWW_AUTHENTICATE)
                .and_then(|it| it.to_str().ok())
                .unwrap_or_default();
            let authorization = self.answer(challenge).await?;
            response = self.send(request(), Some(authorization.clone())).await?;
            self.authorization = Some(authorization);
        }
        self.successful(response)
    }

    async fn answer(&self, challenge: &str) -> Result<HeaderValue, Fault> {
        #[derive(Deserialize)]
        struct Issued {
            token: Option<String>,
            access_token: Option<String>,
        }

        let basic = self
            .credential
            .as_ref()
            .and_then(|it| sensitive(&format!("Basic {}", BASE64.encode(it.0.expose()))));
        if !challenge.to_ascii_lowercase().starts_with("bearer ") {
            return basic.ok_or(Fault::Denied);
        }
        let realm = token_url(
            challenge,
            &self.name.repository,
            self.origin.starts_with("http://"),
        );
        let realm = realm.context("the registry names no HTTPS address for its tokens")?;
        let response = self.successful(self.send(self.http.get(realm), basic).await?)?;
        let issued = serde_json::from_slice::<Issued>(&self.body(response).await?).ok();
        let token =
            issued.and_then(|it| sensitive(&format!("Bearer {}", it.token.or(it.access_token)?)));
        Ok(token.context("the registry's token is unusable")?)
    }

    /// reqwest drops the authorization when a redirect leads to another host, as one for a blob does.
    async fn send(
        &self,
        mut request: RequestBuilder,
        authorization: Option<HeaderValue>,
    ) -> Result<Response, Fault> {
        if let Some(authorization) = authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        request
            .send()
            .await
            .map_err(|error| self.unreachable(&error))
    }

    fn successful(&self, response: Response) -> Result<Response, Fault> {
        match response.status().as_u16() {
            200 => Ok(response),
            401 | 403 | 404 => Err(Fault::Denied),
            status @ (429 | 500..) => Err(Fault::Unreachable(format!(
                "{} answers HTTP {status}",
                self.name.registry
            ))),
            status => Err(anyhow!("{} answers HTTP {status}", self.name.registry).into()),
        }
    }

    async fn body(&self, mut response: Response) -> Result<Vec<u8>, Fault> {
        let mut body = Vec::new();
        while let Some(chunk) = response
            .chunk()
            .await
            .map_err(|error| self.unreachable(&error))?
        {
            body.extend(chunk);
            if body.len() > MAX_DOCUMENT_BYTES {
                return Err(anyhow!(
                    "the registry's reply is over the limit of {MAX_DOCUMENT_BYTES} bytes"
                )
                .into());
            }
        }
        Ok(body)
    }

    fn unreachable(&self, error: &reqwest::Error) -> Fault {
        let cause = root_cause(error);
        let hint = if cause.contains("certificate") {
            " (give the chart its CA as operator.registries.caCert)"
        } else {
            ""
        };
        Fault::Unreachable(format!(
            "the operator cannot reach {}: {cause}{hint}",
            self.name.registry
        ))
    }
}

fn sensitive(text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_str(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}
