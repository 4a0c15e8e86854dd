//! `serve`: listens for S3 clients.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use cloudtaser_host::daemon;
use cloudtaser_net::http::{Accepted, Limit, accept_each};
use cloudtaser_net::listen;
use cloudtaser_protocol::{SecretPath, s3};
use hyper::body::Incoming;
use hyper::header::HeaderValue;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use jiff::Timestamp;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::backend::{self, BUFFER_BYTES, Body};
use crate::client_body::ClientBody;
use crate::eu;
use crate::eu::secrets::{Fields, Followed, field, trimmed};
use crate::operations::route::Operation;
use crate::operations::{Proxy, Reply, post};
use crate::s3::authentication::{AccessKeys, authenticate};
use crate::s3::error::{Error, Result};
use crate::s3::headers::{Headers, OF_CONTENT};
use crate::s3::payload::Payload;
use crate::s3::request::Head;
use crate::s3::stream::{ByteStream, Source};
use crate::s3::xml::Element;
use crate::settings::{List, Settings};

const LIMIT: Limit = Limit {
    connections: 1024,
    source: |address| address.ip(),
};
const CONNECTION_LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// It is longer than SDKs keep an idle connection, so none sends into one that is closing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// For a client that has stopped reading.
const STALL_TIMEOUT: Duration = Duration::from_secs(600);
const MIN_SECRET_KEY_BYTES: usize = 16;
/// The name in the metrics of a request that is not signed rightly, or not supported.
const REFUSED: &str = "Refused";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    settings: Settings,
    #[arg(long, env = "CLOUDTASER_S3_PORT", default_value_t = s3::DEFAULT_PORT)]
    port: u16,
    /// For /metrics, over plain HTTP [default: none]
    #[arg(long, env = "CLOUDTASER_S3_METRICS_PORT", value_name = "PORT")]
    metrics_port: Option<u16>,
    /// For clients on loopback: their access key and secret key
    #[arg(
        long,
        env = "CLOUDTASER_S3_LOCAL_CLIENT",
        hide_env_values = true,
        value_name = "ACCESS_KEY:SECRET_KEY",
        required_unless_present = "clients",
        conflicts_with = "clients"
    )]
    local_client: Option<String>,
    /// For clients anywhere: a store path whose fields are access keys, and their values the secret keys
    #[arg(
        long,
        env = "CLOUDTASER_S3_CLIENTS",
        value_name = "PATH",
        requires = "tls"
    )]
    clients: Option<SecretPath>,
    /// A store path with the fields tls.crt and tls.key
    #[arg(long, env = "CLOUDTASER_S3_TLS", value_name = "PATH")]
    tls: Option<SecretPath>,
    /// The names under which a client may put the bucket into the host, as in BUCKET.DOMAIN
    #[arg(long, env = "CLOUDTASER_S3_DOMAINS", default_value = "localhost", value_name = "DOMAIN,…", value_parser = s3::parse_names)]
    domains: List<String>,
}

struct Server {
    proxy: Arc<Proxy>,
    access_keys: Followed<AccessKeys>,
    tls: Option<Followed<ServerConfig>>,
    domains: Vec<String>,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<()> {
    let mut stop_requested = std::pin::pin!(daemon::stop_requested()?);
    let server = tokio::select! {
        server = Server::start(&arguments) => Arc::new(server?),
        () = &mut stop_requested => return Ok(()),
    };
    let address = match arguments.clients {
        Some(_) => listen::every_address(arguments.port),
        None => SocketAddr::from((Ipv4Addr::LOCALHOST, arguments.port)),
    };
    let for_metrics = arguments
        .metrics_port
        .map(|port| listen::tcp(listen::every_address(port)))
        .transpose();
    let for_metrics =
        for_metrics.context("cannot listen for metrics. Choose another metrics-port")?;
    let listener = listen::tcp(address)
        .with_context(|| format!("cannot listen on {address}. Choose another port"))?;
    tracing::info!(%address, backend = arguments.settings.backend, "the S3 proxy is listening");

    let transfers = GracefulShutdown::new();
    let serve = |Accepted { socket, slot, .. }| {
        slot.hold_during(
            CONNECTION_LIFETIME,
            server.clone().serve_socket(socket, transfers.watcher()),
        )
    };
    tokio::select! {
        () = accept_each(listener, LIMIT, serve) => {}
        () = cloudtaser_monitoring::serve(for_metrics, server.proxy.clone()) => {}
        () = stop_requested => {}
    }
    // The pod's grace period is the deadline.
    transfers.shutdown().await;
    Ok(())
}

impl Server {
    async fn start(arguments: &Arguments) -> anyhow::Result<Self> {
        let client = Arc::new(eu::client(&arguments.settings));
        let proxy = Proxy::start(&client, &arguments.settings).await?;
        let access_keys = match &arguments.clients {
            Some(path) => Followed::start(&client, path, access_keys_in).await?,
            None => {
                let pair = arguments
                    .local_client
                    .as_deref()
                    .and_then(|pair| pair.split_once(':'));
                let (access_key, secret_key) =
                    pair.context("--local-client is ACCESS_KEY:SECRET_KEY")?;
                Followed::fixed(access_keys_in(&Fields::from([(
                    access_key.into(),
                    secret_key.to_owned().into(),
                )]))?)
            }
        };
        let tls = match &arguments.tls {
            Some(path) => Some(Followed::start(&client, path, tls_settings_in).await?),
            None => None,
        };
        Ok(Self {
            proxy,
            access_keys,
            tls,
            domains: arguments.domains.clone(),
        })
    }

    async fn serve_socket(self: Arc<Self>, socket: TcpStream, watcher: Watcher) -> Option<()> {
        SockRef::from(&socket)
            .set_tcp_user_timeout(Some(STALL_TIMEOUT))
            .inspect_err(
                |error| tracing::debug!(%error, "cannot limit how long a client may stall"),
            )
            .ok()?;
        let Some(tls) = self.tls.as_ref().map(Followed::get) else {
            return self.serve_connection(socket, watcher).await;
        };
        let handshake = timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(tls).accept(socket))
            .await
            .inspect_err(|_| tracing::debug!("a client's handshake took too long"))
            .ok()?;
        let stream = handshake
            .inspect_err(|error| tracing::debug!(%error, "a client's handshake failed"))
            .ok()?;
        self.serve_connection(stream, watcher).await
    }

    /// This is not `lib/net`'s, whose router goes by the path. S3 names an operation in the query and the headers, and a
    /// stop has to wait for the transfers under way.
    async fn serve_connection(
        self: Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Unpin + 'static,
        watcher: Watcher,
    ) -> Option<()> {
        let service = service_fn(move |request| {
            let server = self.clone();
            async move { Ok::<_, Infallible>(server.answer(request).await) }
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .max_buf_size(BUFFER_BYTES);
        let served = watcher
            .watch(http.serve_connection(TokioIo::new(stream), service))
            .await;
        served
            .inspect_err(|error| tracing::debug!(%error, "a client's connection failed"))
            .ok()
    }

    async fn answer(&self, request: Request<Incoming>) -> Response<Body> {
        let path = request.uri().path().to_owned();
        let (parts, body) = request.into_parts();
        let body = ClientBody::new(body, parts.headers.contains_key("expect"));
        let (name, outcome) =
            match Head::parse(parts.method, &parts.uri, parts.headers, &self.domains) {
                Ok(head) => Box::pin(self.carry_out(head, body.clone().into_stream())).await,
                Err(error) => (REFUSED.into(), Err(error)),
            };
        let reply = match outcome {
            Ok(reply) => reply,
            Err(error) => {
                self.proxy.metrics.note_error(&path, &error);
                error_reply(error, &path, body.discard().await)
            }
        };
        self.proxy
            .metrics
            .count_request(&name, reply.status.as_u16());
        let mut response = Response::new(reply.body);
        *response.status_mut() = reply.status;
        *response.headers_mut() = reply.headers;
        response
    }

    /// Also returns the operation's name.
    async fn carry_out(&self, mut head: Head, body: ByteStream) -> (String, Result<Reply>) {
        if post::is_a_form(&head) {
            return (
                "PostObject".into(),
                post::serve(&self.proxy, &head, body, &self.access_keys.get()).await,
            );
        }
        match self.admit(&mut head, body) {
            Ok((operation, payload)) => {
                tracing::debug!(?operation, bucket = ?head.target.bucket, "carrying out a request");
                (
                    format!("{operation:?}"),
                    operation.run(&self.proxy, &head, payload).await,
                )
            }
            Err(error) => (REFUSED.into(), Err(error)),
        }
    }

    fn admit(&self, head: &mut Head, body: ByteStream) -> Result<(Operation, Payload)> {
        let authenticated = authenticate(head, &self.access_keys.get(), Timestamp::now())?;
        let operation = Operation::of(head)?;
        let mut of_body = head.headers.clone();
        if operation == Operation::CompleteUpload {
            // There a checksum is the object's, and not the list's.
            for name in head
                .headers
                .starting_with(&[crate::s3::checksum::HEADER_PREFIX])
                .keys()
            {
                of_body.remove(name);
            }
        }
        let payload = Payload::checked(&of_body, authenticated, body)?;
        Ok((operation, payload))
    }
}

fn error_reply(error: Error, path: &str, keeps_connection: bool) -> Reply {
    let mut headers = *error.headers;
    if error.status == StatusCode::NOT_MODIFIED {
        return Reply {
            status: error.status,
            headers,
            body: backend::full(""),
        };
    }
    OF_CONTENT
        .iter()
        .for_each(|name| drop(headers.remove(*name)));
    headers.insert("content-type", HeaderValue::from_static("application/xml"));
    if !keeps_connection {
        headers.insert("connection", HeaderValue::from_static("close"));
    }
    let request_id = headers.text("x-amz-request-id").unwrap_or_default();
    let document = Element::new("Error")
        .with("Code", error.code)
        .with("Message", error.message)
        .with("Resource", path)
        .with("RequestId", request_id);
    Reply {
        status: error.status,
        body: backend::full(document.to_document()),
        headers,
    }
}

/// A key that is too short is left out, so a mistake in one never keeps another's removal from counting.
fn access_keys_in(fields: &Fields) -> anyhow::Result<AccessKeys> {
    let mut keys = AccessKeys::new();
    for (access_key, value) in fields {
        match trimmed(value).filter(|key| key.expose().len() >= MIN_SECRET_KEY_BYTES) {
            Some(secret_key) => _ = keys.insert(access_key.clone(), secret_key),
            None => tracing::warn!(
                ?access_key,
                "this access key is left out, since its secret key has under {MIN_SECRET_KEY_BYTES} characters"
            ),
        }
    }
    Ok(keys)
}

fn tls_settings_in(fields: &Fields) -> anyhow::Result<ServerConfig> {
    let chain = field(fields, &["tls.crt"])?;
    let chain = Vec::from_iter(
        CertificateDer::pem_slice_iter(chain.expose()).filter_map(std::result::Result::ok),
    );
    ensure!(!chain.is_empty(), "tls.crt has no certificate in PEM");
    // The parser's error can quote the key.
    let key = PrivateKeyDer::from_pem_slice(field(fields, &["tls.key"])?.expose())
        .ok()
        .context("tls.key has no key in PEM")?;
    let builder =
        ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?;
    builder
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .context("tls.key is not the key of tls.crt")
}
