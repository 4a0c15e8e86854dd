//! What the broker knows of its relays and Ports, and what follows: which Port to use, or whose fault it is.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use cloudtaser_link::Carrier;
use cloudtaser_protocol::{PublicKey, Reason, Refusal, Relay, RelayAddress, Roster};
use quinn::Connection;

pub const CHECK_RELAY: &str = "Run `systemctl status cloudtaser-relay` on its host, and check that the cluster can reach it by UDP or TCP.";
/// How long a way is left alone after it has turned a stream away.
const REST: Duration = Duration::from_millis(250);

/// How the uplink stands.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    /// The roster in force once a Port has accepted the binding, or why none has.
    pub introduced: Result<Roster, Refusal>,
    /// The Port knows the cluster from another introduction than the binding's.
    pub binding_unused: bool,
    pub signing_keys_pending: bool,
    /// The relays that are connected, or why none is.
    pub relays: Result<Vec<(RelayAddress, Carrier)>, Refusal>,
    /// The number of Ports that can deliver, or why none can.
    pub ready: Result<usize, Refusal>,
}

pub enum PortState {
    Joining,
    Joined {
        store_fault: Option<Refusal>,
        draining: bool,
    },
    Unusable(Refusal),
}

pub struct Way {
    relay: Relay,
    pub port: PublicKey,
}

struct LinkState {
    connection: Connection,
    carrier: Carrier,
    draining: bool,
    resting_until: BTreeMap<PublicKey, Instant>,
    ports: BTreeMap<PublicKey, PortState>,
}

struct Candidate<'a> {
    relay: &'a Relay,
    port: PublicKey,
    connection: &'a Connection,
    store_fault: Option<&'a Refusal>,
    is_resting: bool,
    is_leaving: bool,
}

pub struct State {
    accepted: bool,
    binding_unused: bool,
    pub signing_keys_pending: bool,
    roster: Roster,
    links: BTreeMap<Relay, LinkState>,
    relay_faults: BTreeMap<Relay, Refusal>,
}

impl State {
    pub fn new(accepted: bool, roster: Roster) -> Self {
        Self {
            accepted,
            binding_unused: false,
            signing_keys_pending: false,
            roster,
            links: BTreeMap::new(),
            relay_faults: BTreeMap::new(),
        }
    }

    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    /// A trusted Port has accepted the binding. Without a usable roster from it, the present one stays.
    pub fn accept(&mut self, roster: Option<Roster>, binding_unused: bool) {
        (self.accepted, self.binding_unused) = (true, binding_unused);
        if let Some(roster) = roster {
            self.relay_faults
                .retain(|relay, _| roster.relays.contains(relay));
            self.roster = roster;
        }
    }

    pub fn relay_up(&mut self, relay: &Relay, connection: Connection, carrier: Carrier) {
        self.relay_faults.remove(relay);
        let (ports, resting_until, draining) = Default::default();
        self.links.insert(
            relay.clone(),
            LinkState {
                connection,
                carrier,
                draining,
                resting_until,
                ports,
            },
        );
    }

    pub fn relay_down(&mut self, relay: &Relay, fault: Refusal) {
        if self.roster.relays.contains(relay) {
            self.relay_faults.insert(relay.clone(), fault);
        }
    }

    pub fn forget(&mut self, relay: &Relay) {
        self.links.remove(relay);
    }

    pub fn announce(&mut self, relay: &Relay, ports: &BTreeSet<PublicKey>, draining: bool) {
        if let Some(link) = self.links.get_mut(relay) {
            link.draining = draining;
            link.ports.retain(|port, _| ports.contains(port));
            for port in ports {
                link.ports.entry(*port).or_insert(PortState::Joining);
            }
        }
    }

    pub fn set_port(&mut self, relay: &Relay, port: PublicKey, state: PortState) {
        if let Some(known) = self
            .links
            .get_mut(relay)
            .and_then(|link| link.ports.get_mut(&port))
        {
            *known = state;
        }
    }

    pub fn rest(&mut self, way: &Way) {
        _ = self
            .links
            .get_mut(&way.relay)
            .map(|link| link.resting_until.insert(way.port, Instant::now() + REST));
    }

    /// At random among the best. The worst is a Port without a working store, which records the request and says why.
    pub fn choose_way(&self) -> Result<(Way, Connection), Refusal> {
        let best = self.joined().min_by_key(|it| {
            (
                it.store_fault.is_some(),
                it.is_resting,
                it.is_leaving,
                fastrand::u32(..),
            )
        });
        match best.ok_or_else(|| self.why_no_port())? {
            Candidate {
                is_resting: true, ..
            } => Err(Refusal::busy(
                "the relay or the Port is at its limit of streams",
                REST,
            )),
            Candidate {
                relay,
                port,
                connection,
                ..
            } => Ok((
                Way {
                    relay: relay.clone(),
                    port,
                },
                connection.clone(),
            )),
        }
    }

    pub fn report(&self) -> Report {
        let working = BTreeSet::from_iter(
            self.joined()
                .filter(|it| it.store_fault.is_none())
                .map(|it| it.port),
        );
        let ready = match self.joined().find_map(|it| it.store_fault) {
            _ if !working.is_empty() => Ok(working.len()),
            Some(store_fault) => Err(store_fault.clone()),
            None => Err(self.why_no_port()),
        };
        let connected = Vec::from_iter(
            self.links
                .iter()
                .map(|(relay, link)| (relay.address.clone(), link.carrier)),
        );
        Report {
            introduced: match &ready {
                Err(fault) if !self.accepted || fault.ends_introduction() => Err(fault.clone()),
                _ => Ok(self.roster.clone()),
            },
            binding_unused: self.binding_unused,
            signing_keys_pending: self.signing_keys_pending,
            relays: if connected.is_empty() {
                Err(self.why_no_relay())
            } else {
                Ok(connected)
            },
            ready,
        }
    }

    fn joined(&self) -> impl Iterator<Item = Candidate<'_>> {
        let all = self
            .links
            .iter()
            .flat_map(|(relay, link)| link.ports.iter().map(move |port| (relay, link, port)));
        all.filter_map(|(relay, link, (port, state))| match state {
            PortState::Joined {
                store_fault,
                draining,
            } if self.roster.ports.contains(port) => Some(Candidate {
                relay,
                port: *port,
                connection: &link.connection,
                store_fault: store_fault.as_ref(),
                is_resting: link
                    .resting_until
                    .get(port)
                    .is_some_and(|until| Instant::now() < *until),
                is_leaving: *draining || link.draining || !self.roster.relays.contains(relay),
            }),
            _ => None,
        })
    }

    fn why_no_port(&self) -> Refusal {
        let faults = self
            .links
            .values()
            .flat_map(|link| link.ports.values())
            .filter_map(|state| match state {
                PortState::Unusable(fault) => Some(fault),
                _ => None,
            });
        // A Port's own refusal says more than a fault on the way to another.
        if let Some(fault) = faults.min_by_key(|fault| fault.retry) {
            return fault.clone();
        }
        let Some(relay) = self.links.keys().next() else {
            return self.why_no_relay();
        };
        Reason::PortUnreachable.refuse(
            format!("no Port is reachable through the relay {}", relay.address),
            "On the EU host, check that the Port runs, and read its log.",
        )
    }

    fn why_no_relay(&self) -> Refusal {
        let dialling = || {
            let addresses: Vec<_> = self
                .roster
                .relays
                .iter()
                .map(|relay| relay.address.as_str())
                .collect();
            Reason::RelayUnreachable.refuse(
                format!("no link to the relay {} yet", addresses.join(" or ")),
                CHECK_RELAY,
            )
        };
        self.relay_faults
            .values()
            .next()
            .cloned()
            .unwrap_or_else(dialling)
    }
}
