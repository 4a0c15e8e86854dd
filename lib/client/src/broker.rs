//! Reaching the broker, and showing it the pod's token.

use std::ffi::CString;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering};

use cloudtaser_protocol::frame::{self, FrameError};
use cloudtaser_protocol::limits::MAX_CONTROL_FRAME;
use cloudtaser_protocol::tls::Alpn;
use cloudtaser_protocol::wire::vouch_reply::Outcome;
use cloudtaser_protocol::wire::{VouchReply, VouchRequest};
use cloudtaser_protocol::{Hop, Secret, SecretKey};
use tracing::debug;

use crate::config::Config;
use crate::error::{Error, Outage};
use crate::socket::{SILENCE_TIMEOUT, Socket, Tls, start_tls};
use crate::wait_limit::WaitLimit;

pub struct BrokerDialer {
    pub config: Config,
    /// All of this container's connections use this key, and its node's agent serves no other.
    pub key: SecretKey,
    is_resolving: AtomicBool,
}

pub struct BrokerConnection {
    pub stream: Tls<Socket>,
    /// The token that the broker saw, which the Port checks too.
    pub pod_token: Option<Secret>,
}

impl BrokerDialer {
    pub fn new(config: Config) -> Self {
        Self {
            config,
            key: SecretKey::generate(),
            is_resolving: AtomicBool::new(false),
        }
    }

    /// Connects, sends `request` with the pod's identity added, and returns any answer but a refusal.
    pub fn ask(
        &self,
        request: VouchRequest,
        limit: &WaitLimit,
    ) -> Result<(BrokerConnection, Outcome), Error> {
        let cluster_key = self.config.read_cluster_key()?;
        let pod_token = self.config.read_pod_token()?;
        if let Err(error) = self.name_thread_after_key() {
            // A node's agent then refuses the key, and says so.
            debug!(%error, "the thread could not be named after the key");
        }

        let at_broker = |error| Error::at_broker(&self.config.broker, error);
        let socket =
            Socket::connect(self.resolve()?, limit).map_err(|error| at_broker(error.into()))?;
        let mut stream =
            start_tls(socket, &self.key, cluster_key, Alpn::Broker).map_err(at_broker)?;
        let request = VouchRequest {
            pod_token: Some(pod_token),
            container: self.config.container.clone(),
            keeps_key: true,
            asker: self.config.asker.into(),
            ..request
        };
        let reply = exchange(&mut stream, &request).map_err(at_broker)?;
        let connection = BrokerConnection {
            stream,
            pod_token: request.pod_token,
        };
        match reply.outcome {
            Some(Outcome::Refusal(refusal)) => Err(Error::Refused {
                by: Hop::Broker,
                refusal,
            }),
            Some(outcome) => Ok((connection, outcome)),
            None => Err(self.malformed_reply()),
        }
    }

    pub fn is_resolving(&self) -> bool {
        self.is_resolving.load(Ordering::Relaxed)
    }

    pub fn malformed_reply(&self) -> Error {
        Error::at_broker(&self.config.broker, FrameError::Malformed)
    }

    /// Only a process can name its own threads, so the name shows the node's agent whose key this is.
    fn name_thread_after_key(&self) -> io::Result<()> {
        let name = CString::new(self.key.public().thread_name())?;
        Ok(rustix::thread::set_name(&name)?)
    }

    fn resolve(&self) -> Result<impl Iterator<Item = SocketAddr>, Outage> {
        self.is_resolving.store(true, Ordering::Relaxed);
        let addresses = self.config.broker.to_socket_addrs();
        self.is_resolving.store(false, Ordering::Relaxed);
        addresses.map_err(|error| Outage::DnsFailed {
            broker: self.config.broker.clone(),
            error,
        })
    }
}

fn exchange(stream: &mut Tls<Socket>, request: &VouchRequest) -> Result<VouchReply, FrameError> {
    stream.sock.set_read_timeout(Some(SILENCE_TIMEOUT))?;
    frame::write(stream, request)?;
    frame::read(stream, MAX_CONTROL_FRAME)
}
