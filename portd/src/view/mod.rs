//! The Port's copy of the registry, with what it remembers as withdrawn put back in.

mod disk;
mod following;
mod login;
mod records;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cloudtaser_protocol::limits::MAX_CLOCK_SKEW;
use cloudtaser_protocol::{Label, Reason, Refusal, Relay, Secret, SecretKey};
use cloudtaser_registry::{ClusterRecord, Cursor, RecordName, Snapshot};
use cloudtaser_store::Asker;
use tokio::sync::{Mutex, Notify, Semaphore, watch};
use tokio::time::{Instant, timeout};

pub use self::login::Access;
use self::login::PortLogin;
use self::records::Records;
use crate::port::StoreInUse;
use crate::store_fault;

pub const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// A copy older than this serves nothing new, so a change in the registry holds on every Port within this time.
const STALE_AFTER: Duration = Duration::from_secs(5);
/// For one whole check or join, each of which is several requests.
const DEADLINE: Duration = Duration::from_secs(20);
/// Each check ends by its deadline, so after this long with none ending, something has locked up.
const STUCK_AFTER: Duration = Duration::from_secs(45);
const UPDATES_AT_ONCE: usize = 8;

#[derive(Clone, Default)]
pub struct View {
    /// The last good copy.
    pub snapshot: Arc<Snapshot>,
    /// Why the last check failed.
    pub fault: Option<Refusal>,
    checked_at: Option<Instant>,
}

impl View {
    pub fn check_fresh(&self) -> Result<(), Refusal> {
        if self.checked_at.is_some_and(|at| at.elapsed() < STALE_AFTER) {
            return Ok(());
        }
        Err(self.fault.clone().unwrap_or_else(late))
    }
}

fn late() -> Refusal {
    Reason::StoreUnavailable.refuse(
        "the store has not answered the Port in time",
        store_fault::CHECK_STORE,
    )
}

async fn by_deadline<T>(work: impl Future<Output = Result<T, Refusal>>) -> Result<T, Refusal> {
    timeout(DEADLINE, work)
        .await
        .unwrap_or_else(|_| Err(late()))
}

pub struct RegistryView {
    login: PortLogin,
    records: parking_lot::Mutex<Records>,
    /// Held throughout each check.
    cursor: Mutex<Option<Cursor>>,
    has_unread: Notify,
    updates: Semaphore,
    last_check: watch::Sender<Instant>,
    view: watch::Sender<View>,
    relays: watch::Sender<BTreeSet<Relay>>,
}

impl RegistryView {
    pub fn new(
        key: SecretKey,
        store: StoreInUse,
        cache_file: PathBuf,
        memory_file: PathBuf,
    ) -> Self {
        Self {
            login: PortLogin::new(key, store),
            records: Records::load(cache_file, memory_file).into(),
            cursor: Mutex::default(),
            has_unread: Notify::new(),
            updates: Semaphore::new(UPDATES_AT_ONCE),
            last_check: watch::Sender::new(Instant::now()),
            view: watch::Sender::default(),
            relays: watch::Sender::default(),
        }
    }

    pub fn store(&self) -> Arc<StoreInUse> {
        self.login.store()
    }

    /// The store with the Port's own token.
    pub fn access(&self, asker: Asker) -> Result<Access, Refusal> {
        self.login
            .access(asker)
            .ok_or_else(|| self.current().fault.unwrap_or_else(late))
    }

    /// A workload's login has failed in a way that the Port's own would. The next check then finds out.
    pub fn doubt_login(&self) {
        self.login.doubt();
    }

    pub async fn move_to(&self, store: StoreInUse, cache_file: PathBuf) {
        let mut cursor = self.cursor.lock().await;
        self.login.move_to(store);
        self.records.lock().disk.move_cache(cache_file);
        *cursor = None;
        self.check(&mut cursor).await;
    }

    pub fn is_stuck(&self) -> bool {
        self.last_check.borrow().elapsed() > STUCK_AFTER
    }

    pub fn current(&self) -> View {
        self.view.borrow().clone()
    }

    /// Why brokers should choose another Port.
    pub fn check_usable(&self) -> Result<(), Refusal> {
        let view = self.current();
        view.check_fresh()?;
        if self
            .store()
            .client
            .clock_ahead()
            .is_some_and(|ahead| ahead.unsigned_abs() > MAX_CLOCK_SKEW.as_secs())
        {
            return Err(store_fault::clock_skew());
        }
        if !view
            .snapshot
            .roster
            .ports
            .contains(&self.login.public_key())
        {
            return Err(Reason::StoreRejectsPort.refuse(
                "this Port is not among the trusted ones",
                "On the EU host, see: cloudtaser-cli source ports list",
            ));
        }
        Ok(())
    }

    /// Why the Port might not remember what was withdrawn.
    pub fn memory_fault(&self) -> Option<String> {
        self.records.lock().disk.memory_fault()
    }

    /// Wakes when the records or the fault change, not on every check.
    pub fn changes(&self) -> watch::Receiver<View> {
        self.view.subscribe()
    }

    pub fn relays(&self) -> watch::Receiver<BTreeSet<Relay>> {
        self.relays.subscribe()
    }

    /// Changes a cluster's record in the store. The copy has the result by the time this returns.
    pub async fn update<T, E>(
        &self,
        name: &Label,
        mut change: impl FnMut(&mut ClusterRecord) -> Result<T, E>,
    ) -> Result<Result<T, E>, Refusal> {
        let _turn = self.updates.acquire().await;
        let access = self.access(Asker::Cluster(name.clone()))?;
        let record_name = RecordName::Cluster(name.clone());
        let update = async {
            let mut is_written = false;
            // The decision is made on what is in force, which after a restore is not what is stored.
            let change_in_force = |stored: &mut ClusterRecord| {
                let mut before = stored.clone();
                self.records
                    .lock()
                    .mirror
                    .memory()
                    .correct(name, &mut before);
                let mut after = before.clone();
                let outcome = change(&mut after);
                is_written = after != before;
                if is_written {
                    *stored = after;
                }
                outcome
            };
            let outcome = access
                .registry()
                .update_cluster_quietly(name, change_in_force)
                .await;
            let outcome = outcome.map_err(store_fault::of_registry)?;
            // The change stands. Other Ports then find it when that cluster next asks them.
            if is_written && let Err(error) = access.registry().announce(&record_name).await {
                tracing::warn!(cluster = %name, "cannot tell the other Ports of a change: {error}");
            }
            // A stranger can ask under any name, and none of those is kept.
            if outcome.is_ok() || self.current().snapshot.clusters.contains_key(name) {
                self.read(&access, [record_name].into()).await?;
            }
            Ok(outcome)
        };
        by_deadline(update).await
    }

    pub async fn ticket_keys(&self) -> Result<Vec<Secret>, Refusal> {
        let access = self.access(Asker::Port)?;
        by_deadline(async {
            access
                .registry()
                .ticket_keys()
                .await
                .map_err(store_fault::of_registry)
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_copy_from_before_a_suspension_serves_for_under_five_seconds() {
        let view = View {
            checked_at: Some(Instant::now()),
            ..View::default()
        };
        sleep(2 * CHECK_INTERVAL).await;
        assert!(view.check_fresh().is_ok());
        sleep(Duration::from_secs(1)).await;
        assert!(view.check_fresh().is_err());
    }
}
