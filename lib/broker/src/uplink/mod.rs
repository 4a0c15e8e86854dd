//! The broker's connections to the Ports: a link to each relay, and through it a control stream to each announced Port.

mod control;
mod port_stream;
mod state;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use cloudtaser_link::quic::Close;
use cloudtaser_link::{Link, LinkError, Peer, Stream};
use cloudtaser_net::framed;
use cloudtaser_protocol::introduction::Binding;
use cloudtaser_protocol::limits::{MAX_CONTROL_FRAME, MAX_PORTS};
use cloudtaser_protocol::wire::{Beacon, BrokerHello, KeyOffer, hello};
use cloudtaser_protocol::{Label, PublicKey, Reason, Refusal, Relay, Roster, SecretKey};
use quinn::Connection;
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};

use self::control::ControlStream;
use self::port_stream::open_port_stream;
use self::state::{CHECK_RELAY, UplinkState};
pub use self::state::{PortRoute, UplinkStatus};

pub struct Uplink {
    cluster_key: SecretKey,
    binding: Binding,
    state: watch::Sender<UplinkState<Connection>>,
    relays_to_dial: watch::Sender<BTreeSet<Relay>>,
    key_offer: watch::Receiver<Option<KeyOffer>>,
}

impl Uplink {
    /// `accepted_roster` is the one that a Port last sent under this binding. It replaces the binding's own.
    pub fn new(
        cluster_key: SecretKey,
        binding: Binding,
        accepted_roster: Option<Roster>,
        key_offer: watch::Receiver<Option<KeyOffer>>,
    ) -> Arc<Self> {
        let state = UplinkState::new(&binding.roster, accepted_roster);
        let relays_to_dial = watch::Sender::new(state.roster().relays.clone());
        Arc::new(Self {
            cluster_key,
            binding,
            state: watch::Sender::new(state),
            relays_to_dial,
            key_offer,
        })
    }

    /// Keeps the links up until the future is dropped.
    pub async fn run(self: Arc<Self>) {
        let relays = self.relays_to_dial.subscribe();
        cloudtaser_link::keep_linked(self, relays).await;
    }

    pub fn cluster(&self) -> &Label {
        &self.binding.cluster
    }

    pub fn binding(&self) -> &Binding {
        &self.binding
    }

    pub fn status(&self) -> UplinkStatus {
        self.state.borrow().status()
    }

    /// Waits until the status differs from `known`.
    pub async fn status_changed_from(&self, known: &UplinkStatus) {
        let mut changes = self.state.subscribe();
        // This cannot fail, because `self` holds the sender.
        _ = changes.wait_for(|state| state.status() != *known).await;
    }

    /// Opens a stream to a Port that has accepted this cluster, and has these features.
    pub(crate) async fn open_stream(
        &self,
        features: &[String],
        usual_for: Option<&str>,
    ) -> Result<(PortRoute, Stream), Refusal> {
        let (route, connection) =
            self.state
                .borrow()
                .choose_route(features, usual_for, Instant::now())?;
        tracing::debug!(relay = %route.relay.address, port = %route.port, "chose a route to a Port");
        let stream = open_port_stream(&connection, route.port).await?;
        Ok((route, stream))
    }

    /// The broker has answered a wrapper before it learns that the route is full, so only later wrappers benefit.
    pub(crate) fn mark_busy(&self, route: &PortRoute) {
        self.state.send_if_modified(|state| {
            state.mark_busy(route, Instant::now());
            // The status does not depend on this, so no watcher needs to wake.
            false
        });
    }

    async fn follow_port(self: Arc<Self>, relay: Relay, connection: Connection, port: PublicKey) {
        let control_stream = ControlStream {
            cluster_key: &self.cluster_key,
            binding: &self.binding,
            state: &self.state,
            relays_to_dial: &self.relays_to_dial,
            key_offer: &self.key_offer,
            relay,
            connection,
            port,
        };
        control_stream.keep_open().await;
    }

    fn explain_link_error(&self, relay: &Relay, error: &LinkError) -> Refusal {
        let name = self.cluster();
        let message = format!("no link to the relay {}: {error}", relay.address);
        match error {
            LinkError::WrongKey => Reason::RelayKeyMismatch.refuse(
                message,
                format!(
                    "If the relay has a new key, on the EU host run `cloudtaser-cli source relay add` with it, \
                     then: cloudtaser-cli source introduce {name} --replace"
                ),
            ),
            LinkError::Closed(Close::NotAdmitted) => Reason::NotAdmitted.refuse(
                format!("no Port on the relay {} admits {name}", relay.address),
                "On the EU host, check that the Port runs. If the Port is connected, the introduction is out of date \
                 or was replaced: make a new one with `cloudtaser-cli source introduce`.",
            ),
            _ => Reason::RelayUnreachable.refuse(message, CHECK_RELAY),
        }
    }
}

impl Peer for Uplink {
    fn key(&self) -> &SecretKey {
        &self.cluster_key
    }

    fn role(&self, _was_replaced: bool) -> hello::Role {
        hello::Role::Broker(BrokerHello {
            binding: Some(self.binding.signed.clone()),
        })
    }

    /// Keeps one control stream for each Port that the relay announces.
    async fn serve(self: &Arc<Self>, relay: &Relay, mut link: Link) -> LinkError {
        self.state
            .send_modify(|state| state.add_link(relay, link.connection.clone(), link.carrier));
        let _remove_link = RemoveLinkOnDrop {
            uplink: self,
            relay,
        };
        let mut tasks = JoinSet::new();
        let mut followed_ports = BTreeMap::<PublicKey, AbortHandle>::new();
        loop {
            let beacon: Beacon = match framed::read(&mut link.control, MAX_CONTROL_FRAME).await {
                Ok(beacon) => beacon,
                Err(error) => return LinkError::of_stream(&link.connection, error),
            };
            let announced = announced_ports(&beacon);
            tracing::debug!(
                relay = %relay.address,
                ports = announced.len(),
                draining = beacon.draining,
                "a relay announced its Ports"
            );
            self.state
                .send_modify(|state| state.set_announced(relay, &announced, beacon.draining));

            for (_, task) in followed_ports.extract_if(.., |port, _| !announced.contains(port)) {
                task.abort();
            }
            for port in announced {
                followed_ports.entry(port).or_insert_with(|| {
                    let uplink = self.clone();
                    tasks.spawn(uplink.follow_port(relay.clone(), link.connection.clone(), port))
                });
            }
            // The set keeps each ended task until it is joined.
            while tasks.try_join_next().is_some() {}
        }
    }

    fn link_down(&self, relay: &Relay, error: &LinkError) -> String {
        let fault = self.explain_link_error(relay, error);
        let log_line = fault.one_line();
        self.state
            .send_modify(|state| state.set_relay_fault(relay, fault));
        log_line
    }
}

fn announced_ports(beacon: &Beacon) -> BTreeSet<PublicKey> {
    let keys = beacon.port_keys.iter().take(MAX_PORTS);
    keys.filter_map(|key| PublicKey::from_bytes(key).ok())
        .collect()
}

/// When a relay leaves the roster, the future that serves its link is dropped and never returns.
struct RemoveLinkOnDrop<'a> {
    uplink: &'a Uplink,
    relay: &'a Relay,
}

impl Drop for RemoveLinkOnDrop<'_> {
    fn drop(&mut self) {
        self.uplink
            .state
            .send_modify(|state| state.remove_link(self.relay));
    }
}
