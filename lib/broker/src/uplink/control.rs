//! The end-to-end control stream to one Port. The broker uses a Port that a relay announces only after that Port has
//! answered here.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use cloudtaser_link::Stream;
use cloudtaser_net::{Backoff, framed};
use cloudtaser_protocol::frame::FrameError;
use cloudtaser_protocol::introduction::Binding;
use cloudtaser_protocol::limits::MAX_CONTROL_FRAME;
use cloudtaser_protocol::tls::{self, Alpn};
use cloudtaser_protocol::wire::join_status::Outcome;
use cloudtaser_protocol::wire::{Join, JoinStatus, Joined, KeyOffer, Update};
use cloudtaser_protocol::{PublicKey, Reason, Refusal, Relay, Roster, SecretKey};
use jiff::Timestamp;
use quinn::Connection;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::port_stream::open_port_stream;
use super::state::{PortState, UplinkState};

/// Consuming an introduction takes the Port a few requests to its store.
const JOIN_TIMEOUT: Duration = Duration::from_secs(30);
const UPDATE_INTERVAL: Duration = Duration::from_secs(10);

pub struct ControlStream<'a> {
    pub cluster_key: &'a SecretKey,
    pub binding: &'a Binding,
    pub state: &'a watch::Sender<UplinkState<Connection>>,
    pub relays_to_dial: &'a watch::Sender<BTreeSet<Relay>>,
    pub key_offer: &'a watch::Receiver<Option<KeyOffer>>,
    pub relay: Relay,
    pub connection: Connection,
    pub port: PublicKey,
}

impl ControlStream<'_> {
    /// Opens the stream again whenever it fails, until the future is dropped.
    pub async fn keep_open(&self) {
        let mut backoff = Backoff::default();
        loop {
            let started_at = Instant::now();
            let Err(fault) = self.run_until_failure().await;
            self.set_port_state(PortState::Unusable(fault));
            backoff.wait_after(started_at.elapsed()).await;
        }
    }

    async fn run_until_failure(&self) -> Result<Infallible, Refusal> {
        if !self.is_port_on_roster() {
            return Err(self.port_key_mismatch());
        }
        let Ok(joined) = timeout(JOIN_TIMEOUT, self.join()).await else {
            tracing::debug!(port = %self.port, "a Port did not answer the join in time");
            return Err(self.port_unreachable());
        };
        let (stream, first_status) = joined?;
        let (from_port, to_port) = tokio::io::split(stream);
        tokio::select! {
            // A refusal that the Port sent before it closed the stream says more than a failed write.
            biased;
            ended = self.follow_statuses(first_status, from_port) => ended,
            error = send_updates(to_port, self.key_offer.clone()) => Err(self.stream_failed(&error)),
        }
    }

    /// Sends the binding, and returns the stream with the Port's first answer.
    async fn join(&self) -> Result<(TlsStream<Stream>, JoinStatus), Refusal> {
        let mut stream = self.connect().await?;
        let join = Join {
            binding: Some(self.binding.signed.clone()),
        };
        framed::write(&mut stream, &join)
            .await
            .map_err(|error| self.stream_failed(&error))?;
        let status = self.read_status(&mut stream).await?;
        Ok((stream, status))
    }

    async fn connect(&self) -> Result<TlsStream<Stream>, Refusal> {
        let config =
            tls::client_config(self.cluster_key, self.port, Alpn::Control).map_err(|error| {
                tracing::debug!(port = %self.port, %error, "cannot set up TLS to a Port");
                self.port_unreachable()
            })?;
        let stream = open_port_stream(&self.connection, self.port).await?;
        let connector = TlsConnector::from(config);
        match connector.connect(tls::any_server_name(), stream).await {
            Ok(stream) => Ok(stream),
            Err(error) if tls::is_wrong_key(&error) => Err(self.port_key_mismatch()),
            Err(error) => {
                tracing::debug!(port = %self.port, kind = %error.kind(), "the TLS handshake with a Port failed");
                Err(self.port_unreachable())
            }
        }
    }

    async fn follow_statuses(
        &self,
        mut status: JoinStatus,
        mut from_port: impl AsyncRead + Unpin,
    ) -> Result<Infallible, Refusal> {
        // Another Port may have taken this one off the roster since its last status.
        while self.is_port_on_roster() {
            let port_state = match status.outcome {
                Some(Outcome::Joined(joined)) => {
                    self.record_acceptance(&joined);
                    PortState::Joined {
                        store_fault: joined.store_fault,
                        draining: joined.draining,
                        features: joined.features,
                    }
                }
                Some(Outcome::Refusal(refusal)) => PortState::Unusable(refusal),
                None => {
                    tracing::debug!(port = %self.port, "a Port sent a status of an unknown kind");
                    return Err(self.port_unreachable());
                }
            };
            self.set_port_state(port_state);
            status = self.read_status(&mut from_port).await?;
        }
        Err(self.port_key_mismatch())
    }

    async fn read_status(
        &self,
        from_port: &mut (impl AsyncRead + Unpin),
    ) -> Result<JoinStatus, Refusal> {
        framed::read(from_port, MAX_CONTROL_FRAME)
            .await
            .map_err(|error| self.stream_failed(&error))
    }

    fn record_acceptance(&self, joined: &Joined) {
        let roster = Roster::from_wire(joined.roster.as_ref()).ok();
        if roster.is_none() {
            tracing::debug!(port = %self.port, "a Port sent no usable roster, so the present one stays");
        }
        self.state.send_modify(|state| {
            state.record_acceptance(roster);
            state.binding_unused = joined.binding_unused;
            state.signing_keys_pending = joined.signing_keys_pending;
            self.relays_to_dial
                .send_replace(state.roster().relays.clone());
        });
    }

    fn set_port_state(&self, port_state: PortState) {
        if let PortState::Unusable(fault) = &port_state {
            tracing::debug!(
                relay = %self.relay.address,
                port = %self.port,
                reason = ?fault.reason(),
                "a Port is unusable"
            );
        }
        self.state
            .send_modify(|state| state.set_port_state(&self.relay, self.port, port_state));
    }

    fn is_port_on_roster(&self) -> bool {
        self.state.borrow().roster().ports.contains(&self.port)
    }

    fn stream_failed(&self, error: &FrameError) -> Refusal {
        match error {
            // Only the kind is logged, since the text can quote the reason that a relay gave for closing the link.
            FrameError::Io(error) => {
                tracing::debug!(port = %self.port, kind = %error.kind(), "a control stream broke");
            }
            error => tracing::debug!(port = %self.port, %error, "a control stream ended"),
        }
        self.port_unreachable()
    }

    fn port_unreachable(&self) -> Refusal {
        let relay = &self.relay.address;
        Reason::PortUnreachable.refuse(
            format!("the Port does not answer through the relay {relay}"),
            "On the EU host, check that the Port runs.",
        )
    }

    fn port_key_mismatch(&self) -> Refusal {
        let relay = &self.relay.address;
        let cluster = &self.binding.cluster;
        Reason::PortKeyMismatch.refuse(
            format!("the relay {relay} offers a Port that holds none of the keys that this cluster trusts"),
            format!("If the Port has a new key, on the EU host: cloudtaser-cli source introduce {cluster} --replace"),
        )
    }
}

/// Sends the time regularly, and the offer of signing keys at first and whenever it changes, until a write fails.
async fn send_updates(
    mut to_port: impl AsyncWrite + Unpin,
    mut key_offer: watch::Receiver<Option<KeyOffer>>,
) -> FrameError {
    let mut signing_keys = key_offer.borrow_and_update().clone();
    loop {
        let update = Update {
            now: Timestamp::now().as_second(),
            signing_keys,
        };
        if let Err(error) = framed::write(&mut to_port, &update).await {
            return error;
        }
        signing_keys = tokio::select! {
            Ok(()) = key_offer.changed() => key_offer.borrow_and_update().clone(),
            () = sleep(UPDATE_INTERVAL) => None,
        };
    }
}
