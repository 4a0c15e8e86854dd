//! Signs requests to the bucket's provider, and sends them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use cloudtaser_protocol::Secret;
use cloudtaser_protocol::text::hex_digest;
use futures::TryStreamExt;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use hyper::{HeaderMap, Method, Request, StatusCode};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{HttpConnector, capture_connection};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use jiff::Timestamp;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::eu::secrets::{Fields, Followed, field};
use crate::s3::checksum::content_md5;
use crate::s3::error::{Error, Result};
use crate::s3::headers::{self, Headers};
use crate::s3::query::{Query, encode_path};
use crate::s3::request::Target;
use crate::s3::signature::{ALGORITHM, Signed, Signer, TIME_FORMAT, UNSIGNED_PAYLOAD};
use crate::s3::stream::{ByteStream, FromPeer, Reader, Source};
use crate::s3::xml::{self, Element};
use crate::settings::Settings;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// From the last byte that the backend took until the head of its answer. A copy can take long.
const LONGEST_SILENCE: Duration = Duration::from_secs(300);
/// S3 closes an idle connection after 20 s.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_IDLE_CONNECTIONS: usize = 64;
/// For each direction of each connection, also a client's.
pub const BUFFER_BYTES: usize = 256 * 1024;
const MAX_ERROR_BYTES: usize = 64 * 1024;
const ABOUT_OUR_CREDENTIALS: [&str; 6] = [
    "AuthorizationHeaderMalformed",
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "PermanentRedirect",
    "SignatureDoesNotMatch",
];

pub type Body = UnsyncBoxBody<Bytes, Error>;

pub struct Backend {
    client: Client<HttpsConnector<HttpConnector>, Body>,
    url: String,
    region: String,
    credentials: Followed<Credentials>,
}

pub struct Credentials {
    access_key: Secret,
    secret_key: Secret,
    session_token: Option<Secret>,
}

pub struct BackendRequest {
    method: Method,
    target: Target,
    pub query: Query,
    pub headers: HeaderMap,
    body: Outgoing,
}

enum Outgoing {
    Bytes(Bytes),
    Stream(u64, ByteStream),
}

/// A success.
pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Reader,
}

impl Credentials {
    /// The first names are those of the store's AWS engine.
    pub fn parse(fields: &Fields) -> anyhow::Result<Self> {
        Ok(Self {
            access_key: field(
                fields,
                &["access_key", "access_key_id", "aws_access_key_id"],
            )?,
            secret_key: field(
                fields,
                &["secret_key", "secret_access_key", "aws_secret_access_key"],
            )?,
            session_token: field(
                fields,
                &["session_token", "security_token", "aws_session_token"],
            )
            .ok()
            .filter(|token| token.expose() != b"null"),
        })
    }
}

impl BackendRequest {
    pub fn new(method: Method, target: &Target) -> Self {
        Self {
            method,
            target: target.clone(),
            query: Query::default(),
            headers: HeaderMap::new(),
            body: Outgoing::Bytes(Bytes::new()),
        }
    }

    pub fn parameter(mut self, name: &str, value: impl ToString) -> Self {
        self.query.set(name, value);
        self
    }

    pub fn query(mut self, query: &Query) -> Self {
        self.query.0.extend(query.0.iter().cloned());
        self
    }

    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Result<Self> {
        self.headers.set(name, value)?;
        Ok(self)
    }

    pub fn headers(mut self, headers: HeaderMap) -> Self {
        self.headers.extend(headers);
        self
    }

    pub fn bytes(self, body: impl Into<Bytes>) -> Self {
        Self {
            body: Outgoing::Bytes(body.into()),
            ..self
        }
    }

    pub fn stream(self, length: u64, body: ByteStream) -> Self {
        Self {
            body: Outgoing::Stream(length, body),
            ..self
        }
    }
}

impl Backend {
    pub fn new(settings: &Settings, credentials: Followed<Credentials>) -> anyhow::Result<Self> {
        let mut roots = RootCertStore::empty();
        match &settings.backend_ca {
            Some(pem) => {
                let certificates: Vec<_> = CertificateDer::pem_slice_iter(pem.as_bytes())
                    .collect::<std::result::Result<_, _>>()
                    .context("the backend's CA is not PEM")?;
                roots.add_parsable_certificates(certificates)
            }
            None => roots.add_parsable_certificates(
                webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().cloned(),
            ),
        };
        ensure!(!roots.is_empty(), "the backend's CA has no certificate");
        let tls = ClientConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        )
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls)
            .https_or_http()
            .enable_http1()
            .wrap_connector(tcp);
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
            .http1_max_buf_size(BUFFER_BYTES)
            .build(connector);
        Ok(Self {
            client,
            url: settings.backend.clone(),
            region: settings.region.clone(),
            credentials,
        })
    }

    pub async fn send(&self, request: BackendRequest) -> Result<Answer> {
        let progress = Arc::new(Notify::new());
        let mut request = self.sign(request, progress.clone())?;
        let has_body = matches!(*request.method(), Method::PUT | Method::POST);
        let connection = capture_connection(&mut request);
        let mut answering = self.client.request(request);
        let response = loop {
            tokio::select! {
                response = &mut answering => break response.map_err(|error| cause_of(&error))?,
                () = progress.notified() => {}
                () = sleep(LONGEST_SILENCE) => return Err(went_silent()),
            }
        };
        let (head, body) = response.into_parts();
        let body = Reader::new(
            FromPeer {
                body,
                fault: went_silent,
            }
            .into_stream(),
        );
        if head.status.is_success() {
            return Ok(Answer {
                status: head.status,
                headers: head.headers,
                body,
            });
        }
        // MinIO closes the connection after it has refused a body, and does not always say so.
        if has_body && let Some(connection) = &*connection.connection_metadata() {
            connection.poison();
        }
        let document = body
            .read_to_end(MAX_ERROR_BYTES)
            .await
            .and_then(|xml| Element::parse(&xml));
        let mut error = error_in(head.status, &document.unwrap_or_default());
        *error.headers = headers::for_client(&head.headers)?;
        Err(error)
    }

    /// A copy or a completion that takes long starts with a success, and can still end in an error.
    pub async fn ask(&self, request: BackendRequest) -> Result<(HeaderMap, Element)> {
        let answer = self.send(request).await?;
        let document = answer
            .body
            .read_to_end(xml::MAX_BYTES)
            .await
            .and_then(|xml| Element::parse(&xml));
        let document = document.map_err(|error| {
            Error::unavailable(format!(
                "The backend's answer cannot be used. {}",
                error.message
            ))
        })?;
        if document.name == "Error" {
            let is_condition = document.get("Code").as_deref() == Some("PreconditionFailed");
            let status = if is_condition {
                StatusCode::PRECONDITION_FAILED
            } else {
                StatusCode::INTERNAL_SERVER_ERROR
            };
            return Err(error_in(status, &document));
        }
        Ok((answer.headers, document))
    }

    fn sign(&self, request: BackendRequest, progress: Arc<Notify>) -> Result<Request<Body>> {
        let BackendRequest {
            method,
            target,
            query,
            mut headers,
            body,
        } = request;
        let (length, payload_hash, body) = match body {
            Outgoing::Bytes(bytes) => {
                if !bytes.is_empty() {
                    headers.set("content-md5", content_md5(&bytes))?;
                }
                (bytes.len() as u64, hex_digest(&bytes), full(bytes))
            }
            // Its hash is not known yet, and the frames' tags show any change.
            Outgoing::Stream(length, stream) => {
                let noted = stream.inspect_ok(move |_| progress.notify_one());
                (length, UNSIGNED_PAYLOAD.into(), streamed(Box::pin(noted)))
            }
        };
        let credentials = self.credentials.get();
        let time = Timestamp::now().strftime(TIME_FORMAT).to_string();
        headers.set("host", self.url.rsplit('/').next().unwrap_or_default())?;
        headers.set("x-amz-date", &time)?;
        headers.set("x-amz-content-sha256", &payload_hash)?;
        if let Some(token) = &credentials.session_token {
            headers.set("x-amz-security-token", token.expose())?;
        }
        if method == Method::PUT || method == Method::POST {
            headers.set("content-length", length.to_string())?;
        }

        let path = if target.key.is_empty() {
            format!("/{}", target.bucket)
        } else {
            format!("/{}", target.name())
        };
        let mut names = Vec::from_iter(headers.keys().map(|name| name.as_str()));
        names.sort_unstable();
        let header_names = names.join(";");
        let signer = Signer::new(&credentials.secret_key, &time, &self.region);
        let signed = Signed {
            method: &method,
            path: &path,
            query: &query,
            headers: &headers,
            header_names: &header_names,
            payload_hash: &payload_hash,
        };
        let authorization = format!(
            "{ALGORITHM} Credential={}/{}, SignedHeaders={header_names}, Signature={}",
            credentials.access_key.expose_text().unwrap_or_default(),
            signer.scope,
            signer.sign_request(&signed)
        );
        headers.set("authorization", authorization)?;

        let separator = if query.0.is_empty() { "" } else { "?" };
        let url = format!(
            "{}{}{separator}{}",
            self.url,
            encode_path(&path),
            query.canonical()
        );
        let mut request = Request::builder()
            .method(method)
            .uri(url)
            .body(body)
            .map_err(|_| Error::bad_request("InvalidURI", "The URL is too long."))?;
        *request.headers_mut() = headers;
        Ok(request)
    }
}

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into())
        .map_err(|never| match never {})
        .boxed_unsync()
}

pub fn streamed(stream: ByteStream) -> Body {
    StreamBody::new(stream.map_ok(Frame::data)).boxed_unsync()
}

/// The rest of the backend's error can quote the proxy's credentials.
fn error_in(status: StatusCode, document: &Element) -> Error {
    let reason = status.canonical_reason().unwrap_or_default();
    let code = document
        .get("Code")
        .unwrap_or_else(|| reason.replace(' ', ""));
    if ABOUT_OUR_CREDENTIALS.contains(&code.as_str()) {
        return Error::unavailable(format!(
            "The backend refuses the proxy with {code}. Check the proxy's credentials and region."
        ));
    }
    Error::new(
        status,
        &code,
        document.get("Message").unwrap_or_else(|| reason.into()),
    )
}

/// If the client's body has failed a check, that is the cause.
fn cause_of(error: &(dyn std::error::Error + 'static)) -> Error {
    let causes = Vec::from_iter(std::iter::successors(Some(error), |error| error.source()));
    if let Some(ours) = causes
        .iter()
        .find_map(|cause| cause.downcast_ref::<Error>())
    {
        return ours.clone();
    }
    Error::unavailable(format!(
        "The backend cannot be reached: {}.",
        causes.last().unwrap_or(&error)
    ))
}

fn went_silent() -> Error {
    Error::unavailable("The connection to the backend broke, or went silent.")
}
