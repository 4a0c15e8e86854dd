//! What the Port's tasks have seen, kept only to be reported. No decision rests on it.

use std::collections::BTreeMap;

use cloudtaser_link::Carrier;
use cloudtaser_protocol::{PublicKey, Relay};
use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

#[derive(Default)]
pub struct Presence(Mutex<Seen>);

#[derive(Default)]
pub struct Seen {
    /// Up, or why not. A relay is absent until the first attempt has ended.
    pub links: BTreeMap<Relay, Result<Carrier, String>>,
    /// When a relay last turned away another process with this Port's key.
    pub twin_seen_at: Option<Instant>,
    /// By cluster key and stream: how many seconds that broker's clock is ahead.
    brokers: BTreeMap<(PublicKey, u64), Option<i64>>,
    streams: u64,
    pub last_delivery: Option<Timestamp>,
    pub reload_fault: Option<String>,
}

/// A broker counts as connected until this is dropped.
pub struct Broker<'a> {
    presence: &'a Presence,
    id: (PublicKey, u64),
}

impl Presence {
    pub fn lock(&self) -> MutexGuard<'_, Seen> {
        self.0.lock()
    }

    pub fn broker(&self, cluster_key: PublicKey) -> Broker<'_> {
        let mut seen = self.lock();
        seen.streams += 1;
        let id = (cluster_key, seen.streams);
        seen.brokers.insert(id, None);
        Broker { presence: self, id }
    }
}

impl Seen {
    /// One item for each of the cluster's control streams.
    pub fn clocks_of(&self, cluster_key: PublicKey) -> impl Iterator<Item = Option<i64>> {
        self.brokers
            .range((cluster_key, 0)..=(cluster_key, u64::MAX))
            .map(|(_, ahead)| *ahead)
    }
}

impl Broker<'_> {
    pub fn tells_the_time(&self, second: i64) {
        self.presence.lock().brokers.insert(
            self.id,
            Some(second.saturating_sub(Timestamp::now().as_second())),
        );
    }
}

impl Drop for Broker<'_> {
    fn drop(&mut self) {
        self.presence.lock().brokers.remove(&self.id);
    }
}
