//! Requests manifests and blobs from an image registry. No error quotes a reply or a credential.
//!
//! These requests do not go through `oci_client::Client`. In version 0.18.0 it accepts no HTTP client of ours, and:
//!
//! - It reads replies of any size into memory: manifests in `_pull_manifest_raw` and `fetch_manifest_digest`, tokens in
//!   `_auth`, and a blob's error reply in `stream_from_response`, which even `pull_blob_stream` goes through.
//! - `_auth` sends the password to whatever realm the image registry names, over plain HTTP too.
//! - `apply_auth` panics on a token that is not a valid header value, and a panic ends the operator.
//! - `_auth` reports a failed token request with the reply's body and without its status, and `get_auth_token` drops
//!   that error. Admission could not tell a denial from an outage, in which it takes the cached image.
//!
//! The library's check of digests is in a private module, so that is here too.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use anyhow::{anyhow, bail};
use aws_lc_rs::digest::SHA256;
use cloudtaser_docker_config::{DOCKER_HUB, ImageName, is_digest};
use cloudtaser_protocol::text::{root_cause, tidy_lines};
use data_encoding::{BASE64, HEXLOWER};
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
};
use oci_client::token_cache::RegistryToken;
use reqwest::header::{ACCEPT, AUTHORIZATION, HeaderValue, WWW_AUTHENTICATE};
use reqwest::{Certificate, Client, Method, RequestBuilder, Response, StatusCode};

use super::challenge::{asks_for_token, token_url};
use super::credentials::Credential;

/// Manifests and configurations take some KiB.
const MAX_REPLY_BYTES: usize = 1 << 20;
/// This covers a request and its whole reply. It is short, so that admission can name a silent image registry before
/// its own deadline.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);
const ACCEPTED_MEDIA_TYPES: [&str; 4] = [
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];

#[derive(Debug)]
pub enum LookupError {
    /// Image registries answer alike for an absent image and a private one, so another credential may help.
    Denied,
    Unreachable(String),
    Other(anyhow::Error),
}

impl From<anyhow::Error> for LookupError {
    fn from(error: anyhow::Error) -> Self {
        Self::Other(error)
    }
}

impl fmt::Display for LookupError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Denied => formatter.write_str("the registry denies it"),
            Self::Unreachable(why) => formatter.write_str(why),
            Self::Other(error) => write!(formatter, "{error:#}"),
        }
    }
}

/// The client trusts `private_ca` and Mozilla's roots, which are built in because the operator's image has no others.
/// reqwest takes the proxy from the environment.
pub fn http_client(private_ca: &str) -> anyhow::Result<Client> {
    // This fails only if a provider is installed already.
    _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let private_roots = parse_private_ca(private_ca)?;
    let public_roots = webpki_root_certs::TLS_SERVER_ROOT_CERTS
        .iter()
        .filter_map(|root| Certificate::from_der(root).ok());
    Ok(Client::builder()
        .tls_certs_only(public_roots.chain(private_roots))
        .timeout(REQUEST_TIMEOUT)
        .user_agent("cloudtaser-operator")
        .build()?)
}

fn parse_private_ca(pem: &str) -> anyhow::Result<Vec<Certificate>> {
    let is_unset = pem.trim().is_empty();
    match Certificate::from_pem_bundle(tidy_lines(pem).as_bytes()) {
        Ok(certificates) if is_unset || !certificates.is_empty() => Ok(certificates),
        _ => bail!("operator.registries.caCert is not a certificate in PEM form"),
    }
}

pub struct Downloaded {
    pub bytes: Vec<u8>,
    /// The digest of `bytes`, as computed here.
    pub digest: String,
}

/// One image's repository, read with one credential or none.
#[derive(Clone)]
pub struct Repository<'a> {
    http: &'a Client,
    name: &'a ImageName,
    /// The URL of the image registry or of its mirror, without a final slash.
    base_url: String,
    credential: Option<Credential>,
    /// The answer to the image registry's challenge, once it has sent one.
    authorization: Option<HeaderValue>,
}

impl<'a> Repository<'a> {
    pub fn new(
        http: &'a Client,
        name: &'a ImageName,
        mirrors: &BTreeMap<String, String>,
        credential: Option<Credential>,
    ) -> Self {
        let base_url = match mirrors.get(&name.registry) {
            Some(mirror) => mirror.trim_end_matches('/').to_owned(),
            None if name.registry == DOCKER_HUB => "https://registry-1.docker.io".into(),
            None => format!("https://{}", name.registry),
        };
        Self {
            http,
            name,
            base_url,
            credential,
            authorization: None,
        }
    }

    /// The digest that the image registry claims for the image's name.
    pub async fn current_digest(&mut self) -> Result<Option<String>, LookupError> {
        let path = format!("manifests/{}", self.name.reference());
        let response = self.request(Method::HEAD, &path).await?;
        Ok(header_text(&response, "Docker-Content-Digest").map(str::to_owned))
    }

    /// The manifest or index that the image's name leads to. If the name has a digest, the reply must match it.
    pub async fn named_manifest(&mut self) -> Result<Downloaded, LookupError> {
        let path = format!("manifests/{}", self.name.reference());
        let document = self.download(&path).await?;
        if let Some(digest) = &self.name.digest {
            document.verify(digest)?;
        }
        Ok(document)
    }

    pub async fn manifest(&mut self, digest: &str) -> Result<Vec<u8>, LookupError> {
        self.download_by_digest("manifests", digest).await
    }

    pub async fn blob(&mut self, digest: &str) -> Result<Vec<u8>, LookupError> {
        self.download_by_digest("blobs", digest).await
    }

    async fn download_by_digest(
        &mut self,
        folder: &str,
        digest: &str,
    ) -> Result<Vec<u8>, LookupError> {
        // The digest comes from the image registry, and becomes part of a URL.
        if !is_digest(digest) {
            return Err(anyhow!("its manifest has a digest that is not SHA-256").into());
        }
        let document = self.download(&format!("{folder}/{digest}")).await?;
        document.verify(digest)?;
        Ok(document.bytes)
    }

    async fn download(&mut self, path: &str) -> Result<Downloaded, LookupError> {
        let response = self.request(Method::GET, path).await?;
        Ok(Downloaded::new(self.read_body(response).await?))
    }

    /// Sends no credential until the image registry asks for one, and answers only its first challenge.
    async fn request(&mut self, method: Method, path: &str) -> Result<Response, LookupError> {
        let url = format!("{}/v2/{}/{path}", self.base_url, self.name.repository);
        let new_request = || {
            self.http
                .request(method.clone(), &url)
                .header(ACCEPT, ACCEPTED_MEDIA_TYPES.join(", "))
        };
        let mut response = self.send(new_request(), self.authorization.clone()).await?;
        if response.status() == StatusCode::UNAUTHORIZED && self.authorization.is_none() {
            let challenge = header_text(&response, WWW_AUTHENTICATE.as_str()).unwrap_or_default();
            let authorization = self.answer_challenge(challenge).await?;
            response = self
                .send(new_request(), Some(authorization.clone()))
                .await?;
            self.authorization = Some(authorization);
        }
        self.check_status(response.status())?;
        Ok(response)
    }

    async fn answer_challenge(&self, challenge: &str) -> Result<HeaderValue, LookupError> {
        let password = self.credential.as_ref().and_then(basic_authorization);
        if !asks_for_token(challenge) {
            return password.ok_or(LookupError::Denied);
        }
        let allows_http = self.base_url.starts_with("http://");
        let Some(url) = token_url(challenge, &self.name.repository, allows_http) else {
            return Err(anyhow!("the registry names no HTTPS address for its tokens").into());
        };
        tracing::debug!(
            registry = self.name.registry,
            "asking an image registry's token service"
        );
        let response = self.send(self.http.get(url), password).await?;
        self.check_status(response.status())?;
        let body = self.read_body(response).await?;
        bearer_authorization(&body)
            .ok_or_else(|| anyhow!("the registry's token is unusable").into())
    }

    /// reqwest drops the authorization when a redirect leads to another host, as one for a blob does.
    async fn send(
        &self,
        mut request: RequestBuilder,
        authorization: Option<HeaderValue>,
    ) -> Result<Response, LookupError> {
        if let Some(authorization) = authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        request
            .send()
            .await
            .map_err(|error| self.unreachable(&error))
    }

    fn check_status(&self, status: StatusCode) -> Result<(), LookupError> {
        let status = status.as_u16();
        let message = || format!("{} answers HTTP {status}", self.name.registry);
        match status {
            200 => Ok(()),
            401 | 403 | 404 => Err(LookupError::Denied),
            429 | 500.. => Err(LookupError::Unreachable(message())),
            _ => Err(LookupError::Other(anyhow!(message()))),
        }
    }

    async fn read_body(&self, mut response: Response) -> Result<Vec<u8>, LookupError> {
        let mut body = Vec::new();
        loop {
            match response.chunk().await {
                Ok(Some(chunk)) => body.extend(chunk),
                Ok(None) => return Ok(body),
                Err(error) => return Err(self.unreachable(&error)),
            }
            if body.len() > MAX_REPLY_BYTES {
                let error =
                    anyhow!("the registry's reply is over the limit of {MAX_REPLY_BYTES} bytes");
                return Err(error.into());
            }
        }
    }

    /// Only the innermost cause is quoted, since reqwest's own message has the URL, which a redirect may have signed.
    fn unreachable(&self, error: &reqwest::Error) -> LookupError {
        let cause = root_cause(error);
        let hint = hint_from_error_text(&cause);
        let registry = &self.name.registry;
        LookupError::Unreachable(format!(
            "the operator cannot reach {registry}: {cause}{hint}"
        ))
    }
}

impl Downloaded {
    fn new(bytes: Vec<u8>) -> Self {
        let hash = aws_lc_rs::digest::digest(&SHA256, &bytes);
        let digest = format!("sha256:{}", HEXLOWER.encode(hash.as_ref()));
        Self { bytes, digest }
    }

    fn verify(&self, expected_digest: &str) -> anyhow::Result<()> {
        if self.digest != expected_digest {
            bail!("the registry sent something else than {expected_digest}");
        }
        Ok(())
    }
}

/// This matches the TLS library's text, because reqwest has no method that tells a rejected certificate from any other
/// failure to connect. Only the hint depends on it.
fn hint_from_error_text(cause: &str) -> &'static str {
    if cause.contains("certificate") {
        " (give the chart its CA as operator.registries.caCert)"
    } else {
        ""
    }
}

fn header_text<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn basic_authorization(credential: &Credential) -> Option<HeaderValue> {
    sensitive_header(&format!("Basic {}", BASE64.encode(credential.0.expose())))
}

/// serde's error is not logged, since it can quote the token.
fn bearer_authorization(token_reply: &[u8]) -> Option<HeaderValue> {
    let token: RegistryToken = serde_json::from_slice(token_reply).ok()?;
    sensitive_header(&token.bearer_token())
}

fn sensitive_header(text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_str(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}

/// None of these tests sends a request.
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_read_under_either_name_and_never_printed() {
        for reply in [
            r#"{"token": "issued", "access_token": "other", "expires_in": 300}"#,
            r#"{"access_token": "issued"}"#,
            r#"{"token": null, "access_token": "issued"}"#,
        ] {
            let header = bearer_authorization(reply.as_bytes()).unwrap();
            assert_eq!(header, "Bearer issued");
            assert!(!format!("{header:?}").contains("issued"));
        }
    }

    #[test]
    fn a_token_that_cannot_be_a_header_is_unusable() {
        for reply in [r#"{"token": "two\nlines"}"#, "{}", "<html>"] {
            assert!(bearer_authorization(reply.as_bytes()).is_none(), "{reply}");
        }
    }

    #[test]
    fn a_document_must_match_its_digest() {
        let of_nothing = "sha256:e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";
        assert!(Downloaded::new(Vec::new()).verify(of_nothing).is_ok());
        assert!(Downloaded::new(b"{}".into()).verify(of_nothing).is_err());
    }

    #[test]
    fn a_private_ca_is_either_unset_or_a_certificate() {
        assert!(parse_private_ca(" \n").unwrap().is_empty());
        assert!(parse_private_ca("not PEM").is_err());
    }

    #[tokio::test]
    async fn a_reply_is_read_only_up_to_the_limit() {
        let http = http_client("").unwrap();
        let name = ImageName::parse("registry.invalid/app").unwrap();
        let repository = Repository::new(&http, &name, &BTreeMap::new(), None);
        let reply = |size| Response::from(axum::http::Response::new(vec![b' '; size]));
        assert!(repository.read_body(reply(MAX_REPLY_BYTES)).await.is_ok());
        let too_long = repository.read_body(reply(MAX_REPLY_BYTES + 1)).await;
        assert!(matches!(too_long, Err(LookupError::Other(_))));
    }

    #[test]
    fn only_an_outage_lets_the_cache_stand_in() {
        let http = http_client("").unwrap();
        let name = ImageName::parse("registry.invalid/app").unwrap();
        let repository = Repository::new(&http, &name, &BTreeMap::new(), None);
        let error_for = |code| {
            repository
                .check_status(StatusCode::from_u16(code).unwrap())
                .unwrap_err()
        };
        for code in [401, 403, 404] {
            assert!(matches!(error_for(code), LookupError::Denied));
        }
        for code in [429, 500, 503] {
            assert!(matches!(error_for(code), LookupError::Unreachable(_)));
        }
        assert!(matches!(error_for(400), LookupError::Other(_)));
    }
}
