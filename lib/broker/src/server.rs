//! The broker's listener. It reads one request from each connection and answers it. The connection then closes, or
//! becomes a plain pipe to a Port.

use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use cloudtaser_monitoring::{Counters, labels};
use cloudtaser_net::limits::{ConnectionLimiter, ConnectionSlot, DrainTracker};
use cloudtaser_net::{framed, listen};
use cloudtaser_protocol::tls::{self, Alpn};
use cloudtaser_protocol::wire::vouch_reply::Outcome;
use cloudtaser_protocol::wire::{DirectStore, VouchReply, VouchRequest};
use cloudtaser_protocol::{PublicKey, Refusal, SecretKey};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::limits::Limits;
use crate::node_services::NodeServices;
use crate::pipe::Pipe;
use crate::pod_check::PodChecker;
use crate::protection::PodProtector;
use crate::requests::{Answer, RequestHandler};
use crate::uplink::Uplink;

/// The limit on connections that have not sent their request yet. A rollout of a thousand pods fits.
const MAX_UNAUTHENTICATED_CONNECTIONS: usize = 1024;
/// How long a connection has for its handshake and its request together.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// A pod token takes about 1 KiB.
const MAX_REQUEST_FRAME: usize = 32 * 1024;

pub struct Broker {
    tls: TlsAcceptor,
    pub(crate) handler: RequestHandler,
    pub(crate) requests_by_result: Counters,
    drain_tracker: DrainTracker,
}

/// A connection whose handshake is done, with its request. Nobody has checked the request yet.
struct Incoming {
    stream: TlsStream<TcpStream>,
    wrapper_key: PublicKey,
    request: VouchRequest,
}

impl Broker {
    pub fn new(
        cluster_key: SecretKey,
        pod_checker: PodChecker,
        pod_protector: PodProtector,
        node_services: Arc<NodeServices>,
        uplink: watch::Receiver<Result<Arc<Uplink>, Refusal>>,
        direct_store: Option<DirectStore>,
    ) -> Result<Arc<Self>, rustls::Error> {
        let tls = tls::server_config(&cluster_key, &[Alpn::Broker])?.into();
        let handler = RequestHandler {
            cluster_key,
            limits: Limits::new(),
            pod_checker,
            pod_protector,
            node_services,
            uplink,
            direct_store,
        };
        Ok(Arc::new(Self {
            tls,
            handler,
            requests_by_result: Counters::default(),
            drain_tracker: DrainTracker::default(),
        }))
    }

    /// Dropping the future closes the listener. The connections stay open.
    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let unauthenticated = ConnectionLimiter::new(MAX_UNAUTHENTICATED_CONNECTIONS);
        loop {
            let (socket, from) = listen::accept(&listener).await;
            // The whole address counts as the source, because each pod has one of its own, in IPv6 too.
            let Some(slot) = unauthenticated.admit(from.ip()) else {
                tracing::debug!(%from, "dropped a connection: too many have not sent a request yet");
                continue;
            };
            let broker = self.clone();
            tokio::spawn(async move {
                // Passing the future by reference keeps a second copy of it out of the task.
                let serving = pin!(broker.serve_wrapper(slot, socket, from));
                broker.drain_tracker.track(serving).await;
            });
        }
    }

    /// Waits for the deliveries that are under way.
    pub async fn drain(&self) {
        self.drain_tracker.drain().await;
    }

    /// Sends nothing where the wrapper has gone or never spoke, since there is nobody to tell.
    async fn serve_wrapper(
        &self,
        slot: ConnectionSlot<IpAddr>,
        socket: TcpStream,
        from: SocketAddr,
    ) {
        if let Err(error) = socket.set_nodelay(true) {
            tracing::debug!(%from, %error, "cannot set TCP_NODELAY");
            return;
        }
        let Some(Incoming {
            mut stream,
            wrapper_key,
            request,
        }) = slot
            .hold_during(REQUEST_TIMEOUT, self.read_request(socket, from))
            .await
        else {
            return;
        };
        // The box is freed after the answer, so a pipe that stays for months does not keep that memory.
        let answering = Box::pin(self.send_answer(&mut stream, request, wrapper_key, from));
        let Some(mut pipe) = answering.await else {
            return;
        };
        pipe.carry(&mut stream).await;
    }

    async fn read_request(&self, socket: TcpStream, from: SocketAddr) -> Option<Incoming> {
        let mut stream = match self.tls.accept(socket).await {
            Ok(stream) => stream,
            Err(error) => {
                tracing::debug!(%from, %error, "TLS handshake failed");
                return None;
            }
        };
        let request = match framed::read(&mut stream, MAX_REQUEST_FRAME).await {
            Ok(request) => request,
            Err(error) => {
                tracing::debug!(%from, %error, "cannot read a wrapper's request");
                return None;
            }
        };
        let (_, session) = stream.get_ref();
        let Some(wrapper_key) = tls::peer_key(session.peer_certificates()) else {
            tracing::debug!(%from, "the wrapper presented no usable key");
            return None;
        };
        Some(Incoming {
            stream,
            wrapper_key,
            request,
        })
    }

    /// Returns the pipe to a Port, if the connection goes on as one.
    async fn send_answer(
        &self,
        stream: &mut TlsStream<TcpStream>,
        request: VouchRequest,
        wrapper_key: PublicKey,
        from: SocketAddr,
    ) -> Option<Pipe> {
        let answer = match self.handler.answer(request, wrapper_key, from.ip()).await {
            Ok(answer) => answer,
            Err(refusal) => {
                log_refusal(&refusal, from);
                Answer::without_pipe(Outcome::Refusal(refusal))
            }
        };
        self.count_request(&answer.outcome);

        let reply = VouchReply {
            outcome: Some(answer.outcome),
        };
        if let Err(error) = framed::write(stream, &reply).await {
            tracing::debug!(%from, %error, "cannot send a wrapper its answer");
            return None;
        }
        if answer.pipe.is_none()
            && let Err(error) = stream.shutdown().await
        {
            tracing::debug!(%from, %error, "cannot close a wrapper's connection");
        }
        answer.pipe
    }

    fn count_request(&self, outcome: &Outcome) {
        let result = match outcome {
            Outcome::Refusal(refusal) => refusal.reason.as_str(),
            Outcome::Vouched(_) | Outcome::Heard(_) | Outcome::Claim(_) => "allowed",
        };
        self.requests_by_result
            .get_or_create(&labels([("result", &result)]))
            .inc();
    }
}

fn log_refusal(refusal: &Refusal, from: SocketAddr) {
    if refusal.retry {
        // Such outages are in the CloudTaserLink's status and in the log already, and wrappers retry many times.
        tracing::debug!(%from, reason = ?refusal.reason(), "told a wrapper to try again");
    } else {
        tracing::warn!(%from, reason = refusal.reason, "refused a wrapper: {}", refusal.one_line());
    }
}
