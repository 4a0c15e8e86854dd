//! Changing a record with check-and-set, and telling the Ports.

use std::time::Duration;

use cloudtaser_protocol::{Label, Roster};
use cloudtaser_store::{ReadFrom, StoreError};
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::stored::{decode, encode, keep_unknown_fields};
use crate::{ClusterRecord, RecordName, Registry, RegistryError};

/// Each conflict means that another writer finished, so this many writers can race.
const MAX_CONFLICTS: u64 = 64;
/// Two transactions that collide in the store's own storage are a 500, like any other fault.
const MAX_FAILURES: u32 = 2;

pub(crate) trait Record: Clone + Default + PartialEq + Serialize + DeserializeOwned {}
impl<T: Clone + Default + PartialEq + Serialize + DeserializeOwned> Record for T {}

/// Each change is announced, also one that changed nothing, since the same command may have been stopped before.
impl Registry<'_> {
    pub async fn update_roster<R>(
        &self,
        change: impl FnMut(&mut Roster) -> R,
    ) -> Result<R, RegistryError> {
        let outcome = self.update(&RecordName::Roster.to_string(), change).await?;
        self.announce(&RecordName::Roster).await.map(|()| outcome)
    }

    pub async fn update_cluster<R>(
        &self,
        name: &Label,
        change: impl FnMut(&mut ClusterRecord) -> R,
    ) -> Result<R, RegistryError> {
        let outcome = self.update_cluster_quietly(name, change).await?;
        self.announce(&RecordName::Cluster(name.clone()))
            .await
            .map(|()| outcome)
    }

    /// The caller announces it.
    pub async fn update_cluster_quietly<R>(
        &self,
        name: &Label,
        mut change: impl FnMut(&mut ClusterRecord) -> R,
    ) -> Result<R, RegistryError> {
        let record = RecordName::Cluster(name.clone()).to_string();
        match self.update(&record, &mut change).await {
            Err(RegistryError::Store(StoreError::OverLimit(_))) => {
                self.move_shared_grants_to_pages(name).await?;
                self.update(&record, change).await
            }
            outcome => outcome,
        }
    }

    /// For a record that cannot be read: `change` gets the fields that can, and the others are given up.
    pub async fn rewrite_cluster<R>(
        &self,
        name: &Label,
        mut change: impl FnMut(&mut ClusterRecord) -> R,
    ) -> Result<R, RegistryError> {
        let name = RecordName::Cluster(name.clone());
        let rewrite = |stored: Option<&Value>| {
            let (mut record, unknown_fields) =
                ClusterRecord::salvage(stored.unwrap_or(&Value::Null));
            let outcome = change(&mut record);
            let mut new = encode(&record);
            keep_unknown_fields(&unknown_fields, &json!({}), &mut new);
            Ok((Some(new), outcome))
        };
        let outcome = self.update_json(&name.to_string(), rewrite).await?;
        self.announce(&name).await.map(|()| outcome)
    }

    /// For a record that cannot be read. All else in it stays, for whoever mends it or can read it.
    pub async fn suspend_unreadable(
        &self,
        name: &Label,
        now: Timestamp,
    ) -> Result<(), RegistryError> {
        let name = RecordName::Cluster(name.clone());
        let patch = |stored: Option<&Value>| {
            let (mut record, _) = ClusterRecord::salvage(stored.unwrap_or(&Value::Null));
            record.suspend(now);
            let mut fields = stored
                .and_then(Value::as_object)
                .cloned()
                .unwrap_or_default();
            fields.insert("suspended_at".into(), json!(record.suspended_at));
            fields.insert("resumed_until".into(), json!(record.resumed_until));
            Ok((Some(fields.into()), ()))
        };
        self.update_json(&name.to_string(), patch).await?;
        self.announce(&name).await
    }

    pub(crate) async fn read<T: Record>(&self, name: &str) -> Result<T, RegistryError> {
        let (stored, _) = self
            .store
            .read_record(self.token, name, ReadFrom::AnyNode)
            .await?;
        decode(name, stored.as_ref())
    }

    /// Applies `change` atomically. If another writer got in between, it runs again on what that one wrote.
    pub(crate) async fn update<T: Record, R>(
        &self,
        name: &str,
        mut change: impl FnMut(&mut T) -> R,
    ) -> Result<R, RegistryError> {
        self.update_json(name, |stored| {
            Ok(changed(stored, decode(name, stored)?, &mut change))
        })
        .await
    }

    /// As [`Self::update`], but a damaged record counts as empty, and so cannot stand in the way. The store keeps its
    /// earlier versions.
    pub(crate) async fn update_or_replace<T: Record, R>(
        &self,
        name: &str,
        mut change: impl FnMut(&mut T) -> R,
    ) -> Result<R, RegistryError> {
        self.update_json(name, |stored| match decode(name, stored) {
            Err(RegistryError::Damaged(_)) => Ok(changed(None, T::default(), &mut change)),
            record => Ok(changed(stored, record?, &mut change)),
        })
        .await
    }

    /// `change` returns what to write, if anything.
    pub(crate) async fn update_json<R>(
        &self,
        name: &str,
        mut change: impl FnMut(Option<&Value>) -> Result<(Option<Value>, R), RegistryError>,
    ) -> Result<R, RegistryError> {
        let mut failures = 0;
        for attempt in 1..=MAX_CONFLICTS {
            let (stored, revision) = self
                .store
                .read_record(self.token, name, ReadFrom::AnyNode)
                .await?;
            let (new, outcome) = change(stored.as_ref())?;
            let Some(new) = new else { return Ok(outcome) };
            match self
                .store
                .write_record(self.token, name, new, revision)
                .await
            {
                Ok(()) => return Ok(outcome),
                Err(StoreError::Conflict) => {}
                Err(StoreError::Failed(_)) if failures < MAX_FAILURES => failures += 1,
                Err(error) => return Err(error.into()),
            }
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..10 * attempt))).await;
        }
        Err(RegistryError::Contended)
    }
}

fn changed<T: Record, R>(
    stored: Option<&Value>,
    before: T,
    change: impl FnOnce(&mut T) -> R,
) -> (Option<Value>, R) {
    let mut record = before.clone();
    let outcome = change(&mut record);
    if record == before {
        return (None, outcome);
    }
    let mut new = encode(&record);
    if let Some(stored) = stored {
        keep_unknown_fields(stored, &encode(&before), &mut new);
    }
    (Some(new), outcome)
}
