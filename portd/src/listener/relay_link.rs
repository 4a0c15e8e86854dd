//! The Port's side of a link: it tells the relay whom to admit, and serves the streams that arrive.

use std::sync::Arc;
use std::time::Duration;

use cloudtaser_link::quic::{self, Close};
use cloudtaser_link::{Incoming, Link, LinkError, Peer, Stream};
use cloudtaser_net::framed;
use cloudtaser_net::limits::ConnectionSlot;
use cloudtaser_protocol::frame::FrameError;
use cloudtaser_protocol::wire::{Admissions, PortHello, Twin, hello};
use cloudtaser_protocol::{Relay, SecretKey};
use cloudtaser_registry::Snapshot;
use jiff::Timestamp;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;

use super::broker_handler::BrokerHandler;
use super::handshake::{FirstMessage, Handshaker, OpenedStream};
use super::wrapper_handler::WrapperHandler;
use crate::limits::{MAX_STREAMS, PEER_TIMEOUT, StreamLimits};
use crate::registry::RegistryCopy;
use crate::status_recorder::{LinkState, StatusRecorder};

/// Old introductions and revoked keys leave the admissions with time alone, so the Port sends them this often.
const ADMISSIONS_INTERVAL: Duration = Duration::from_secs(60);
const MAX_TWIN_FRAME: usize = 1024;

pub struct Listener {
    pub key: Arc<SecretKey>,
    pub handshaker: Handshaker,
    pub stream_limits: Arc<StreamLimits>,
    pub registry: Arc<RegistryCopy>,
    pub recorder: Arc<StatusRecorder>,
    pub brokers: BrokerHandler,
    pub wrappers: WrapperHandler,
}

impl Peer for Listener {
    fn key(&self) -> &SecretKey {
        &self.key
    }

    fn role(&self, was_replaced: bool) -> hello::Role {
        hello::Role::Port(PortHello {
            yields: was_replaced,
        })
    }

    async fn serve(self: &Arc<Self>, relay: &Relay, link: Link) -> LinkError {
        self.recorder.set_link(relay, LinkState::Up(link.carrier));
        let connection = link.connection;
        let (from_relay, to_relay) = tokio::io::split(link.control);
        let mut incoming = Incoming::new(&connection, MAX_STREAMS.into());
        let relay = Arc::new(relay.clone());
        let accept_streams = async {
            loop {
                let (send, receive, counted_by_link) = match incoming.accept().await {
                    Ok(stream) => stream,
                    Err(error) => return error.into(),
                };
                let Some(permits) = self.stream_limits.admit_stream(&relay) else {
                    quic::turn_away(send, receive);
                    continue;
                };
                let listener = self.clone();
                let relay = relay.clone();
                tokio::spawn(async move {
                    let stream = tokio::io::join(receive, send);
                    listener
                        .serve_stream(permits.unidentified, &relay, stream)
                        .await;
                    drop(permits.stream);
                    drop(counted_by_link);
                });
            }
        };
        tokio::select! {
            error = accept_streams => error,
            error = self.keep_sending_admissions(to_relay) => LinkError::of_stream(&connection, error),
            error = self.keep_noting_twins(from_relay) => LinkError::of_stream(&connection, error),
        }
    }

    fn link_down(&self, relay: &Relay, error: &LinkError) -> String {
        let next_step = match error {
            LinkError::Closed(Close::NotAdmitted) => format!(
                "On the relay's host: cloudtaser-relay tenant add {} --port-key {} --extend",
                relay.tenant,
                self.key.public()
            ),
            LinkError::Closed(Close::Replaced) => {
                "Give each Port a key of its own. This one stands by.".into()
            }
            LinkError::WrongKey => {
                "If it has a new key, run `cloudtaser-cli source relay add` with that one.".into()
            }
            _ => {
                "Check that it runs and that UDP or TCP can reach it. The Port keeps trying.".into()
            }
        };
        let address = &relay.address;
        let fault = format!("no link to the relay {address}: {error}. {next_step}");
        let state = LinkState::Down {
            fault: fault.clone(),
        };
        self.recorder.set_link(relay, state);
        fault
    }
}

impl Listener {
    /// This future lives for as long as a pod watches, so each step that only some streams need is in a box.
    async fn serve_stream(&self, slot: ConnectionSlot<Relay>, relay: &Relay, stream: Stream) {
        let opened = slot.hold_during(PEER_TIMEOUT, self.handshaker.open(relay, stream));
        let Some(OpenedStream {
            stream,
            peer,
            first_message,
        }) = opened.await
        else {
            return;
        };
        match first_message {
            FirstMessage::FromBroker(join) => {
                Box::pin(self.brokers.serve(stream, peer, join)).await;
            }
            FirstMessage::FromWrapper(request) => {
                let accepted = Box::pin(self.wrappers.serve(relay, stream, peer, *request)).await;
                if let Some(request) = accepted {
                    let handler = &self.wrappers.ticket_requests;
                    handler.serve_ticket_request(request).await;
                }
            }
        }
    }

    async fn keep_sending_admissions(&self, mut to_relay: impl AsyncWrite + Unpin) -> FrameError {
        let mut changes = self.registry.changes();
        loop {
            let admissions = admissions(&changes.borrow_and_update().snapshot, Timestamp::now());
            if let Err(error) = framed::write(&mut to_relay, &admissions).await {
                return error;
            }
            // Whichever comes first, it is time to send them again.
            _ = timeout(ADMISSIONS_INTERVAL, changes.changed()).await;
        }
    }

    /// A twin is another process with this Port's key, which the relay has turned away.
    async fn keep_noting_twins(&self, mut from_relay: impl AsyncRead + Unpin) -> FrameError {
        loop {
            match framed::read::<Twin>(&mut from_relay, MAX_TWIN_FRAME).await {
                Ok(_twin) => self.recorder.note_twin(),
                Err(error) => return error,
            }
        }
    }
}

fn admissions(snapshot: &Snapshot, now: Timestamp) -> Admissions {
    let mut admissions = Admissions::default();
    for record in snapshot.clusters.values() {
        for key in record.cluster_keys(now) {
            admissions.cluster_keys.push(key.to_vec());
        }
        for key in record.introduction_keys(now) {
            admissions.introduction_keys.push(key.to_vec());
        }
    }
    admissions
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each watching pod keeps this future for as long as it runs, so one large step without a box costs megabytes.
    #[test]
    fn a_streams_future_stays_small() {
        fn size_of_result<A, B, C, D, R>(_function: impl FnOnce(A, B, C, D) -> R) -> usize {
            size_of::<R>()
        }
        let bytes = size_of_result(Listener::serve_stream);
        assert!(bytes <= 1280, "{bytes}");
    }
}
