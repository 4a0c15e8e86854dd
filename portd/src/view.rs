//! The Port's copy of the registry, reread every few seconds.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cloudtaser_host::files;
use cloudtaser_protocol::{Label, Reason, Refusal, Relay, Secret, SecretKey};
use cloudtaser_registry::{ClusterRecord, Registry, Snapshot};
use cloudtaser_store::{PORT_TOKEN_LIFETIME, RenewError, Token};
use tokio::sync::{Mutex, watch};
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep, timeout};

use crate::port::StoreInUse;
use crate::store_fault;

pub const REREAD_INTERVAL: Duration = Duration::from_secs(2);
/// A copy older than this serves nothing new, so a change in the registry holds on every Port within this time.
const STALE_AFTER: Duration = Duration::from_secs(5);
/// For one whole read or join, each of which is several requests.
const DEADLINE: Duration = Duration::from_secs(20);
/// Each use of the registry ends by its deadline, so after this long with none ending, something has locked up.
const STUCK_AFTER: Duration = Duration::from_secs(45);

#[derive(Clone, Default)]
pub struct View {
    /// The last good copy.
    pub snapshot: Arc<Snapshot>,
    /// Why the last attempt to read it failed.
    pub fault: Option<Refusal>,
    read_at: Option<Instant>,
}

impl View {
    pub fn check_fresh(&self) -> Result<(), Refusal> {
        if self.read_at.is_some_and(|at| at.elapsed() < STALE_AFTER) {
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

pub struct RegistryView {
    key: SecretKey,
    store: watch::Sender<Arc<StoreInUse>>,
    /// Held throughout each use of the registry, so an older read never replaces a newer one.
    login: Mutex<Option<(Token, Instant)>>,
    /// Updates queue here first, so that however many a cluster asks for, a reread waits for only one.
    updating: Mutex<()>,
    /// The last copy, for a start while the store is away. With it the Port can still reach its clusters, to tell them
    /// why and to record their requests. It is always stale, so it never serves one.
    cache_file: watch::Sender<PathBuf>,
    last_attempt: watch::Sender<Instant>,
    view: watch::Sender<View>,
    relays: watch::Sender<BTreeSet<Relay>>,
}

impl RegistryView {
    pub fn new(key: SecretKey, store: StoreInUse, cache_file: PathBuf) -> Self {
        Self {
            key,
            store: watch::Sender::new(store.into()),
            cache_file: watch::Sender::new(cache_file),
            last_attempt: watch::Sender::new(Instant::now()),
            login: Mutex::default(),
            updating: Mutex::default(),
            view: watch::Sender::default(),
            relays: watch::Sender::default(),
        }
    }

    pub fn store(&self) -> Arc<StoreInUse> {
        self.store.borrow().clone()
    }

    pub async fn move_to(&self, store: StoreInUse, cache_file: PathBuf) {
        let mut login = self.login.lock().await;
        if store.settings != self.store().settings {
            // One store's token is never shown to another.
            *login = None;
            self.store.send_replace(store.into());
        }
        if self.cache_file.send_replace(cache_file.clone()) != cache_file
            && self.current().read_at.is_some()
        {
            self.save_cache(&self.current().snapshot);
        }
        self.reread(&mut login).await;
    }

    pub fn is_stuck(&self) -> bool {
        self.last_attempt.borrow().elapsed() > STUCK_AFTER
    }

    pub fn current(&self) -> View {
        self.view.borrow().clone()
    }

    /// Wakes when the records or the fault change, not on every read.
    pub fn changes(&self) -> watch::Receiver<View> {
        self.view.subscribe()
    }

    pub fn relays(&self) -> watch::Receiver<BTreeSet<Relay>> {
        self.relays.subscribe()
    }

    pub async fn keep_fresh(&self) {
        loop {
            self.reread(&mut *self.login.lock().await).await;
            sleep(REREAD_INTERVAL).await;
        }
    }

    /// Changes a cluster's record in the store. On success the copy has the change by the time this returns.
    pub async fn update<T, E>(
        &self,
        name: &Label,
        change: impl FnMut(&mut ClusterRecord) -> Result<T, E>,
    ) -> Result<Result<T, E>, Refusal> {
        let _turn = self.updating.lock().await;
        let mut login = self.login.lock().await;
        let update = async {
            let (store, token) = (self.store(), self.token(&mut login).await?);
            Registry {
                store: &store.client,
                token: &token,
            }
            .update_cluster(name, change)
            .await
            .map_err(store_fault::of_registry)
        };
        let updated = self.attempt(update).await?;
        if updated.is_ok() {
            self.reread(&mut login).await;
        }
        Ok(updated)
    }

    pub async fn ticket_keys(&self) -> Result<Vec<Secret>, Refusal> {
        let mut login = self.login.lock().await;
        let read = async {
            let (store, token) = (self.store(), self.token(&mut login).await?);
            Registry {
                store: &store.client,
                token: &token,
            }
            .ticket_keys()
            .await
            .map_err(store_fault::of_registry)
        };
        self.attempt(read).await
    }

    async fn attempt<T>(
        &self,
        work: impl Future<Output = Result<T, Refusal>>,
    ) -> Result<T, Refusal> {
        let outcome = timeout(DEADLINE, work)
            .await
            .unwrap_or_else(|_| Err(late()));
        self.last_attempt.send_replace(Instant::now());
        outcome
    }

    async fn reread(&self, login: &mut Option<(Token, Instant)>) {
        let started = Instant::now();
        match self.attempt(self.read(login)).await {
            Ok(snapshot) => self.publish(snapshot, started),
            Err(fault) => {
                let line = fault.one_line();
                if self
                    .view
                    .send_if_modified(|view| view.fault.replace(fault.clone()) != Some(fault))
                {
                    tracing::error!("{line}");
                    self.fall_back_on_cache();
                }
            }
        }
    }

    async fn read(&self, login: &mut Option<(Token, Instant)>) -> Result<Snapshot, Refusal> {
        let store = self.store();
        // A standby that is cut off from its cluster goes on serving old reads. A renewal, like a login, is a write.
        if let Some((token, _)) = login {
            match store.client.renew_token(token).await {
                Ok(_) => {}
                // It may have been revoked, or lost with a restored backup.
                Err(RenewError::Gone) => *login = None,
                Err(RenewError::Store(error)) => return Err(store_fault::of_request(error)),
            }
        }
        let snapshot = Registry {
            store: &store.client,
            token: &self.token(login).await?,
        }
        .snapshot()
        .await;
        snapshot.map_err(store_fault::of_registry)
    }

    async fn token(&self, login: &mut Option<(Token, Instant)>) -> Result<Token, Refusal> {
        if let Some((token, _)) = login
            .as_ref()
            .filter(|(_, issued)| issued.elapsed() < PORT_TOKEN_LIFETIME / 2)
        {
            return Ok(token.clone());
        }
        let token = self
            .store()
            .client
            .login_as_port(&self.key)
            .await
            .map_err(store_fault::of_login)?;
        *login = Some((token.clone(), Instant::now()));
        Ok(token)
    }

    fn publish(&self, snapshot: Snapshot, read_at: Instant) {
        let before = self.current();
        let changed =
            before.read_at.is_none() || before.fault.is_some() || *before.snapshot != snapshot;
        if changed {
            describe(&snapshot);
            self.save_cache(&snapshot);
        }
        self.replace(
            View {
                snapshot: Arc::new(snapshot),
                fault: None,
                read_at: Some(read_at),
            },
            changed,
        );
    }

    fn save_cache(&self, snapshot: &Snapshot) {
        if let Err(error) =
            block_in_place(|| files::write_public(&self.cache_file.borrow(), &snapshot.to_json()))
        {
            tracing::warn!(
                "{error:#}. If the Port starts while the store is away, clusters will not hear why"
            );
        }
    }

    fn fall_back_on_cache(&self) {
        let view = self.current();
        let cached = || Snapshot::from_json(&files::read_text(&self.cache_file.borrow()).ok()?);
        if let Some(snapshot) = view.read_at.is_none().then(cached).flatten() {
            self.replace(
                View {
                    snapshot: Arc::new(snapshot),
                    ..view
                },
                true,
            );
        }
    }

    fn replace(&self, new: View, changed: bool) {
        let relays = new.snapshot.roster.relays.clone();
        self.view.send_if_modified(|view| {
            *view = new;
            changed
        });
        self.relays
            .send_if_modified(|known| std::mem::replace(known, relays.clone()) != relays);
    }
}

fn describe(snapshot: &Snapshot) {
    let clusters = snapshot
        .clusters
        .values()
        .filter(|record| record.cluster.is_some())
        .count();
    tracing::info!(
        relays = snapshot.roster.relays.len(),
        clusters,
        "read the registry"
    );
    if snapshot.roster.relays.is_empty() {
        tracing::warn!(
            "no relay is listed, so no cluster can reach this Port. `source bootstrap` prints the next step"
        );
    }
    for fault in &snapshot.unreadable {
        tracing::error!("{fault}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_copy_from_before_a_suspension_serves_for_under_five_seconds() {
        let view = View {
            read_at: Some(Instant::now()),
            ..View::default()
        };
        sleep(2 * REREAD_INTERVAL).await;
        assert!(view.check_fresh().is_ok());
        sleep(Duration::from_secs(1)).await;
        assert!(view.check_fresh().is_err());
    }
}
