//! A tenant's Ports, and which brokers they admit.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cloudtaser_protocol::{PublicKey, wire};
use quinn::Connection;
use tokio::sync::Notify;

use crate::switchboard::Peer;

#[derive(Default)]
pub struct Ports {
    /// From the tenant's file. Empty once the tenant is removed.
    pub allowed: BTreeSet<PublicKey>,
    pub connected: BTreeMap<PublicKey, PortLink>,
    pub draining: bool,
}

pub struct PortLink {
    pub peer: Peer,
    /// Told when another process with its key is turned away.
    pub twin: Arc<Notify>,
    /// Absent until the Port has said whom it admits.
    pub admits: Option<Admissions>,
}

pub struct Admissions {
    clusters: BTreeSet<PublicKey>,
    introductions: BTreeSet<PublicKey>,
}

/// What a broker has proved: it holds `cluster`, and `introduction` signed a binding for that key.
#[derive(Clone, Copy)]
pub struct BrokerKeys {
    pub cluster: PublicKey,
    pub introduction: PublicKey,
}

impl Ports {
    /// The connected Ports that admit this broker.
    pub fn open_to(&self, broker: BrokerKeys) -> impl Iterator<Item = (&PublicKey, &Connection)> {
        let admits = move |it: &Admissions| {
            it.clusters.contains(&broker.cluster) || it.introductions.contains(&broker.introduction)
        };
        let open = self
            .connected
            .iter()
            .filter(move |(_, link)| link.admits.as_ref().is_some_and(admits));
        open.map(|(key, link)| (key, &link.peer.connection))
    }

    /// A broker chooses the other of its two keys freely.
    pub fn admitted_key(&self, broker: BrokerKeys) -> PublicKey {
        let mut admissions = self
            .connected
            .values()
            .filter_map(|link| link.admits.as_ref());
        if admissions.any(|it| it.clusters.contains(&broker.cluster)) {
            broker.cluster
        } else {
            broker.introduction
        }
    }

    pub fn beacon_for(&self, broker: BrokerKeys) -> wire::Beacon {
        wire::Beacon {
            port_keys: self.open_to(broker).map(|(key, _)| key.to_vec()).collect(),
            draining: self.draining,
        }
    }

    /// Whether a broker that was admitted must leave. While no Port is there to say so, it may wait for one.
    pub fn turn_away(&self, broker: BrokerKeys) -> bool {
        let some_port_has_spoken = self.connected.values().any(|link| link.admits.is_some());
        self.allowed.is_empty() || some_port_has_spoken && self.open_to(broker).next().is_none()
    }
}

impl PortLink {
    pub fn is(&self, connection: &Connection) -> bool {
        self.peer.connection.stable_id() == connection.stable_id()
    }
}

impl From<wire::Admissions> for Admissions {
    fn from(message: wire::Admissions) -> Self {
        let keys = |list: Vec<Vec<u8>>| {
            list.iter()
                .filter_map(|key| PublicKey::from_bytes(key).ok())
                .collect()
        };
        Self {
            clusters: keys(message.cluster_keys),
            introductions: keys(message.introduction_keys),
        }
    }
}
