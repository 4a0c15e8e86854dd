//! Serves `/mutate`, `/pulls` and `/validate` to the API server, and `/readyz` to the kubelet, over HTTPS. It logs no body.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes, HttpBody, to_bytes};
use axum::extract::{Request, State};
use axum::http::header::{CONNECTION, CONTENT_TYPE};
use axum::http::{HeaderValue, StatusCode, Uri};
use axum::middleware::map_response_with_state;
use axum::response::Response;
use axum::routing::any;
use cloudtaser_net::http::{self, Accepted, Limit, Reuse};
use cloudtaser_net::limits::ConnectionLimiter;
use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::traffic::Traffic;
use crate::admission::{Admission, Phase};

/// The peers are pods, so each address counts by itself.
const HANDSHAKE_LIMIT: Limit = Limit {
    connections: 256,
    source: |from| from.ip(),
};
const MAX_ESTABLISHED_CONNECTIONS: usize = 512;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The API server closes an idle connection after 90 s. This is longer, so that no request meets our close.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

/// An object and its earlier version, at the API server's 3 MiB each.
const MAX_BODY_BYTES: u32 = 7 << 20;
/// Bodies up to this size never wait, so a stalled large one holds up no ordinary pod.
const USUAL_BODY_BYTES: u32 = 64 << 10;
/// The sum of the larger bodies that are being read or reviewed. Their parsed form takes some ten times as much.
const BODY_BUDGET_BYTES: usize = 8 << 20;

const DEFAULT_CALLER_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CALLER_TIMEOUT: Duration = Duration::from_secs(30);
/// A review ends just before its caller gives up, so that our reason gets to the user.
const SHARE_OF_CALLER_TIMEOUT: f32 = 0.85;

struct Server {
    admission: Arc<Admission>,
    body_budget: Semaphore,
    traffic: Arc<Traffic>,
}

/// Until there is a certificate it drops every connection, so the operator's pod is not ready.
pub async fn serve(
    listener: TcpListener,
    certificate: watch::Receiver<Option<Arc<ServerConfig>>>,
    admission: Arc<Admission>,
    traffic: Arc<Traffic>,
) {
    let router = router(admission, traffic);
    let established = ConnectionLimiter::new(MAX_ESTABLISHED_CONNECTIONS);
    http::accept_each(listener, HANDSHAKE_LIMIT, |accepted| {
        let tls = certificate.borrow().clone();
        serve_connection(accepted, tls, established.clone(), router.clone())
    })
    .await;
}

async fn serve_connection(
    accepted: Accepted,
    tls: Option<Arc<ServerConfig>>,
    established: Arc<ConnectionLimiter<IpAddr>>,
    router: Router,
) -> Option<()> {
    let Accepted { socket, from, slot } = accepted;
    let Some(tls) = tls else {
        tracing::debug!(%from, "dropped a connection, because the webhook has no certificate yet");
        return None;
    };
    let stream = slot
        .hold_during(HANDSHAKE_TIMEOUT, handshake(tls, socket, from))
        .await?;

    // Any pod can finish a handshake, so a crowd of idle connections must give way too.
    let slot = established.admit(from.ip())?;
    let reuse = Reuse::KeepAlive {
        idle_timeout: IDLE_TIMEOUT,
    };
    slot.hold_during(Duration::MAX, http::serve_connection(stream, router, reuse))
        .await
}

async fn handshake(
    tls: Arc<ServerConfig>,
    socket: TcpStream,
    from: SocketAddr,
) -> Option<TlsStream<TcpStream>> {
    match TlsAcceptor::from(tls).accept(socket).await {
        Ok(stream) => Some(stream),
        Err(error) => {
            tracing::debug!(%from, %error, "a TLS handshake with the webhook failed");
            None
        }
    }
}

fn router(admission: Arc<Admission>, traffic: Arc<Traffic>) -> Router {
    let server = Arc::new(Server {
        admission,
        body_budget: Semaphore::new(BODY_BUDGET_BYTES),
        traffic: traffic.clone(),
    });
    Router::new()
        .route("/mutate", any(mutate))
        .route("/s3-proxy", any(s3_proxy))
        .route("/pulls", any(pulls))
        .route("/shield", any(shield))
        .route("/validate", any(validate))
        .route("/readyz", any(StatusCode::OK))
        .fallback(StatusCode::NOT_FOUND)
        .layer(map_response_with_state(traffic, set_headers))
        .with_state(server)
}

async fn mutate(
    State(server): State<Arc<Server>>,
    request: Request,
) -> Result<Vec<u8>, StatusCode> {
    server
        .traffic
        .count(server.review(Phase::Mutate, request))
        .await
}

async fn s3_proxy(
    State(server): State<Arc<Server>>,
    request: Request,
) -> Result<Vec<u8>, StatusCode> {
    server
        .traffic
        .count(server.review(Phase::S3Proxy, request))
        .await
}

async fn pulls(State(server): State<Arc<Server>>, request: Request) -> Result<Vec<u8>, StatusCode> {
    server
        .traffic
        .count(server.review(Phase::Pulls, request))
        .await
}

async fn shield(
    State(server): State<Arc<Server>>,
    request: Request,
) -> Result<Vec<u8>, StatusCode> {
    server
        .traffic
        .count(server.review(Phase::Shield, request))
        .await
}

async fn validate(
    State(server): State<Arc<Server>>,
    request: Request,
) -> Result<Vec<u8>, StatusCode> {
    server
        .traffic
        .count(server.review(Phase::Validate, request))
        .await
}

async fn set_headers(State(traffic): State<Arc<Traffic>>, mut response: Response) -> Response {
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    if traffic.is_draining() {
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

impl Server {
    async fn review(&self, phase: Phase, request: Request) -> Result<Vec<u8>, StatusCode> {
        let deadline = Instant::now() + time_for_review(request.uri());
        let body = request.into_body();
        let length = announced_length(&body)?;

        let charged_bytes = if length > USUAL_BODY_BYTES { length } else { 0 };
        // The permit lasts until the answer is made, because the parsed body does.
        let Ok(_budget_permit) =
            timeout_at(deadline, self.body_budget.acquire_many(charged_bytes)).await
        else {
            tracing::debug!(
                length,
                "other large reviews held the body budget until the deadline"
            );
            return Err(StatusCode::TOO_MANY_REQUESTS);
        };
        let review = read_body(body, deadline).await?;
        self.admission
            .answer(phase, &review, deadline)
            .await
            .ok_or(StatusCode::BAD_REQUEST)
    }
}

fn time_for_review(uri: &Uri) -> Duration {
    let caller_timeout = caller_timeout(uri).unwrap_or(DEFAULT_CALLER_TIMEOUT);
    caller_timeout
        .min(MAX_CALLER_TIMEOUT)
        .mul_f32(SHARE_OF_CALLER_TIMEOUT)
}

/// The API server says in the query how long it will wait.
fn caller_timeout(uri: &Uri) -> Option<Duration> {
    let text = uri.query()?.strip_prefix("timeout=")?;
    match humantime::parse_duration(text) {
        Ok(timeout) => Some(timeout),
        Err(_) => {
            // The error may quote the query.
            tracing::debug!("a review's timeout is unreadable, so the default applies");
            None
        }
    }
}

fn announced_length(body: &Body) -> Result<u32, StatusCode> {
    let Some(length) = body.size_hint().exact() else {
        tracing::debug!("a review does not announce its length");
        return Err(StatusCode::LENGTH_REQUIRED);
    };
    match u32::try_from(length) {
        Ok(length) if length <= MAX_BODY_BYTES => Ok(length),
        _ => {
            tracing::debug!(length, "a review is too large");
            Err(StatusCode::PAYLOAD_TOO_LARGE)
        }
    }
}

async fn read_body(body: Body, deadline: Instant) -> Result<Bytes, StatusCode> {
    match timeout_at(deadline, to_bytes(body, MAX_BODY_BYTES as usize)).await {
        Ok(Ok(bytes)) => Ok(bytes),
        Ok(Err(error)) => {
            tracing::debug!(%error, "cannot read a review's body");
            Err(StatusCode::BAD_REQUEST)
        }
        Err(_) => {
            tracing::debug!("a review's body did not arrive by the deadline");
            Err(StatusCode::BAD_REQUEST)
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
    use tokio::time::sleep;

    use super::*;
    use crate::admission::fixtures;

    const REVIEW: &str = r#"{"request":{"uid":"7"}}"#;

    fn test_router(traffic: Arc<Traffic>) -> Router {
        router(Arc::new(fixtures::admission(Ok(1), &[])), traffic)
    }

    fn post(target: &str, length: impl std::fmt::Display, body: &str) -> String {
        format!("POST {target} HTTP/1.1\r\ncontent-length: {length}\r\n\r\n{body}")
    }

    /// Sends the request over a pipe in memory, and returns the reply.
    async fn exchange(router: &Router, request: &str) -> String {
        let (mut client, server) = duplex(4096);
        let reuse = Reuse::KeepAlive {
            idle_timeout: IDLE_TIMEOUT,
        };
        tokio::spawn(http::serve_connection(server, router.clone(), reuse));
        client.write_all(request.as_bytes()).await.unwrap();
        let mut reply = Vec::with_capacity(4096);
        client.read_buf(&mut reply).await.unwrap();
        String::from_utf8(reply).unwrap()
    }

    async fn status_of(router: &Router, request: &str) -> String {
        let reply = exchange(router, request).await;
        assert!(
            reply.contains("content-type: application/json\r\n"),
            "{reply}"
        );
        reply.split(' ').nth(1).unwrap().into()
    }

    #[tokio::test(start_paused = true)]
    async fn each_kind_of_request_has_its_status() {
        let router = test_router(Arc::default());
        let chunked = "POST /mutate HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\n";
        for (request, status) in [
            ("GET /readyz HTTP/1.1\r\n\r\n".into(), "200"),
            ("GET /other HTTP/1.1\r\n\r\n".into(), "404"),
            ("GET /mutate HTTP/1.1\r\n\r\n".into(), "400"),
            (post("/mutate?timeout=5s", REVIEW.len(), REVIEW), "200"),
            (post("/validate", REVIEW.len(), REVIEW), "200"),
            (post("/validate", 2, "{}"), "400"),
            (post("/validate", MAX_BODY_BYTES + 1, ""), "413"),
            (chunked.into(), "411"),
        ] {
            assert_eq!(status_of(&router, &request).await, status, "{request}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_stalled_large_body_holds_up_only_other_large_ones() {
        let router = test_router(Arc::default());
        let stalled = post("/mutate?timeout=30s", MAX_BODY_BYTES, "");
        let others = async {
            sleep(Duration::from_secs(1)).await;
            let large = post("/mutate?timeout=2s", MAX_BODY_BYTES, "");
            assert_eq!(status_of(&router, &large).await, "429");
            assert_eq!(
                status_of(&router, &post("/mutate", REVIEW.len(), REVIEW)).await,
                "200"
            );
        };
        let (status, ()) = tokio::join!(status_of(&router, &stalled), others);
        assert_eq!(status, "400");
    }

    #[tokio::test(start_paused = true)]
    async fn a_draining_replica_asks_its_caller_to_hang_up() {
        let traffic = Arc::<Traffic>::default();
        let router = test_router(traffic.clone());
        let request = post("/mutate", REVIEW.len(), REVIEW);
        assert!(
            !exchange(&router, &request)
                .await
                .contains("connection: close")
        );
        traffic.drain().await;
        assert!(
            exchange(&router, &request)
                .await
                .contains("connection: close")
        );
    }

    #[test]
    fn a_review_ends_before_its_caller_gives_up() {
        for (uri, seconds) in [
            ("/?timeout=20s", 17.0),
            ("/?timeout=1h", 25.5),
            ("/?timeout=x", 8.5),
            ("/", 8.5),
        ] {
            let time = time_for_review(&Uri::from_static(uri));
            assert!((time.as_secs_f64() - seconds).abs() < 0.001, "{uri}");
        }
    }
}
