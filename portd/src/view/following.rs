//! Keeping the copy right. Each check reads the record of changes, and then only what that names. A writer may not
//! have announced its change, so a cluster's record is also read when that cluster asks, and all are swept slowly.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use cloudtaser_protocol::{Label, Refusal};
use cloudtaser_registry::{Cursor, News, RecordName, Snapshot};
use cloudtaser_store::{Asker, CONCURRENT_READS, ReadFrom, StoreError};
use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep, sleep_until};

use super::login::Continuity;
use super::records::Records;
use super::{Access, CHECK_INTERVAL, RegistryView, by_deadline};
use crate::store_fault;

/// A cluster is only served on a record that was read within this time.
const RECORD_LIFETIME: Duration = Duration::from_secs(4);
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
/// Where everything has to be read, a check reads up to this many records itself, and leaves more to the background.
const READ_AT_ONCE: usize = 32;
/// In the background, so many are read before they are put in force together.
const BATCH: usize = 96;

impl RegistryView {
    pub async fn keep_fresh(&self) {
        tokio::join!(
            self.keep_checking(),
            self.keep_reading_unread(),
            self.keep_sweeping()
        );
    }

    /// Reads the cluster's records, unless that was just done. It must be a cluster of the registry.
    pub async fn confirm_cluster(&self, cluster: &Label) -> Result<(), Refusal> {
        let now = Instant::now();
        self.confirm(
            &RecordName::Cluster(cluster.clone()),
            now.checked_sub(RECORD_LIFETIME).unwrap_or(now),
            cluster,
        )
        .await
    }

    /// Reads the record and the cluster's unread ones, unless that was done `since`.
    pub async fn confirm(
        &self,
        name: &RecordName,
        since: Instant,
        cluster: &Label,
    ) -> Result<(), Refusal> {
        let gate = self.records.lock().gate(name);
        let _turn = gate.lock().await;
        // Those who queue here during an outage must not each wait for the store in turn.
        self.current().check_fresh()?;
        let mut names = self.records.lock().unread_of(cluster);
        if !self.records.lock().was_read_since(name, since) {
            names.insert(name.clone());
        }
        if names.is_empty() {
            return Ok(());
        }
        by_deadline(self.read(&self.access(Asker::Cluster(cluster.clone()))?, names)).await
    }

    pub fn is_unread(&self, cluster: &Label) -> bool {
        self.records
            .lock()
            .unread
            .contains(&RecordName::Cluster(cluster.clone()))
    }

    async fn keep_checking(&self) {
        loop {
            let started = Instant::now();
            self.check(&mut *self.cursor.lock().await).await;
            sleep_until(started + CHECK_INTERVAL).await;
        }
    }

    pub(super) async fn check(&self, cursor: &mut Option<Cursor>) {
        let outcome = by_deadline(self.read_news(cursor)).await;
        self.last_check.send_replace(Instant::now());
        let mut records = self.records.lock();
        let before = self.current();
        let fault = outcome.as_ref().err().cloned();
        let is_news = fault != before.fault || before.checked_at.is_none() && fault.is_none();
        // First, so that no older copy is ever called fresh.
        if is_news {
            self.publish(&mut records);
        }
        self.view.send_if_modified(|view| {
            view.fault = fault.clone();
            view.checked_at = outcome.ok().or(view.checked_at);
            is_news
        });
        if is_news {
            match &fault {
                Some(fault) => tracing::error!("{}", fault.one_line()),
                None => describe(&self.current().snapshot),
            }
        }
        let Records { disk, mirror, .. } = &mut *records;
        disk.retry_memory(mirror.memory());
        if fault.is_none() {
            disk.save_cache(&self.current().snapshot);
        }
    }

    /// Returns the time up to which no announced change was missed.
    async fn read_news(&self, cursor: &mut Option<Cursor>) -> Result<Instant, Refusal> {
        if self.login.renew().await? == Continuity::Broken {
            *cursor = None;
        }
        let access = self.access(Asker::Port)?;
        let started = Instant::now();
        let (news, next) = access
            .registry()
            .news_since(cursor.as_ref())
            .await
            .map_err(store_fault::of_request)?;
        let names = match news {
            News::Changed(names) => names,
            News::Unknown => self
                .start_afresh(&access)
                .await
                .map_err(store_fault::of_request)?,
        };
        self.read(&access, names).await?;
        *cursor = Some(next);
        Ok(started)
    }

    /// Returns the records to read before anything is served.
    async fn start_afresh(&self, access: &Access) -> Result<BTreeSet<RecordName>, StoreError> {
        let registry = access.registry();
        let (clusters, withdrawals) =
            tokio::try_join!(registry.cluster_names(), registry.withdrawal_names())?;
        let mut records = self.records.lock();
        let mut names = records.mirror.names();
        names.extend(clusters.into_iter().chain(withdrawals));
        if names.len() > READ_AT_ONCE {
            records
                .unread
                .extend(names.extract_if(.., |name| name.cluster().is_some()));
            self.has_unread.notify_one();
        }
        Ok(names)
    }

    async fn keep_reading_unread(&self) {
        loop {
            let batch = BTreeSet::from_iter(self.records.lock().unread.iter().take(BATCH).cloned());
            if batch.is_empty() {
                self.has_unread.notified().await;
                continue;
            }
            let read = async { self.read(&self.access(Asker::Anyone)?, batch).await };
            // A check meets the same fault, and reports it.
            if read.await.is_err() {
                sleep(CHECK_INTERVAL).await;
            }
        }
    }

    async fn keep_sweeping(&self) {
        loop {
            sleep(SWEEP_INTERVAL).await;
            if self.current().check_fresh().is_ok()
                && let Err(fault) = by_deadline(self.sweep()).await
            {
                tracing::warn!(
                    "cannot look for unannounced changes in the registry: {}",
                    fault.one_line()
                );
            }
        }
    }

    async fn sweep(&self) -> Result<(), Refusal> {
        let access = self.access(Asker::Anyone)?;
        let listed = access
            .registry()
            .cluster_names()
            .await
            .map_err(store_fault::of_request)?;
        let mut names = self.records.lock().next_sweep(listed);
        self.has_unread.notify_one();
        // Whoever mends one uses `bao`, which announces nothing.
        names.extend(
            self.current()
                .snapshot
                .unreadable
                .keys()
                .take(READ_AT_ONCE)
                .cloned(),
        );
        self.read(&access, names).await
    }

    /// Those that could be read are put in force, also if others could not.
    pub(super) async fn read(
        &self,
        access: &Access,
        names: BTreeSet<RecordName>,
    ) -> Result<(), Refusal> {
        let fetch = |name: RecordName| async move {
            let started = Instant::now();
            let mut fetched = access.registry().fetch(name, ReadFrom::AnyNode).await?;
            // A standby that lags must not pass for a restore.
            if Some(fetched.revision) < self.records.lock().mirror.revision_of(&fetched.name) {
                fetched = access
                    .registry()
                    .fetch(fetched.name, ReadFrom::ActiveNode)
                    .await?;
            }
            Ok((fetched, started))
        };
        let results: Vec<Result<_, StoreError>> = stream::iter(names)
            .map(fetch)
            .buffer_unordered(CONCURRENT_READS)
            .collect()
            .await;

        let mut records = self.records.lock();
        // After a reload, they are another store's.
        if !Arc::ptr_eq(&access.of, &self.store()) {
            return Err(super::late());
        }
        let mut outcome = Ok(());
        let mut has_changed = false;
        for result in results {
            match result {
                Ok((fetched, started)) => has_changed |= records.apply(fetched, started),
                Err(error) => outcome = Err(store_fault::of_request(error)),
            }
        }
        // The first check does that when it ends.
        if has_changed && self.current().checked_at.is_some() {
            self.publish(&mut records);
            describe(&self.current().snapshot);
        }
        outcome
    }

    /// What is withdrawn is on disk before anyone is refused for it.
    fn publish(&self, records: &mut Records) {
        records.disk.save_memory(records.mirror.memory());
        records.disk.is_cache_behind = true;
        let snapshot = Arc::new(records.mirror.snapshot());
        self.relays.send_if_modified(|relays| {
            std::mem::replace(relays, snapshot.roster.relays.clone()) != snapshot.roster.relays
        });
        self.view.send_modify(|view| view.snapshot = snapshot);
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
}
