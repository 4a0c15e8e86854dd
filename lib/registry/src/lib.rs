//! The records of clusters, Ports and relays. They live in the store, so Ports share them and have no database.
//!
//! | Record | Holds |
//! |---|---|
//! | `roster` | The relays and the Ports' public keys. |
//! | `clusters/<name>` | A cluster's identity, its open introduction, whether it is suspended or revoked, and its shared grants. |
//! | `tickets` | The keys that seal tickets. It is the only record that is secret. |
//! | `locks/admin` | Who is changing roles and policies. |

mod cluster;
mod lock;
mod ticket_keys;

use std::collections::BTreeMap;

use cloudtaser_protocol::{Label, Roster};
use cloudtaser_store::{Revision, Store, StoreError, Token};
pub use cluster::{Cluster, ClusterRecord, JoinError, Joining, OpenIntroduction, SharedGrant};
use futures::{StreamExt, stream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The version of every record's format.
const FORMAT: u32 = 1;
const ROSTER: &str = "roster";
const CLUSTERS: &str = "clusters";
/// The records and folders at the top of the mount. Any other is someone else's.
pub const TOP_LEVEL: [&str; 4] = [ROSTER, ticket_keys::RECORD, "clusters/", "locks/"];
/// Each conflict means that another writer finished, so this many writers can race.
const MAX_CONFLICTS: usize = 32;
const CONCURRENT_READS: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RegistryError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(
        "the registry's record {0} is damaged. Bring back an earlier version with `bao kv rollback`"
    )]
    Damaged(String),
    #[error(
        "the registry's record {0} has format {1}, which a newer CloudTaser wrote. Upgrade this program"
    )]
    TooNew(String, u32),
    #[error("other commands keep changing the registry. Try again")]
    Contended,
}

/// Everything that a Port needs to know.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub roster: Roster,
    pub clusters: BTreeMap<Label, ClusterRecord>,
    /// Records that were left out, so that one bad record does not stop every cluster.
    #[serde(skip)]
    pub unreadable: Vec<RegistryError>,
}

impl Snapshot {
    pub fn to_json(&self) -> String {
        serde_json::json!(Stored {
            format: FORMAT,
            record: self
        })
        .to_string()
    }

    pub fn from_json(text: &str) -> Option<Self> {
        serde_json::from_str::<Stored<Self>>(text)
            .ok()
            .filter(|it| it.format == FORMAT)
            .map(|it| it.record)
    }
}

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    format: u32,
    #[serde(flatten)]
    record: T,
}

#[derive(Clone, Copy)]
pub struct Registry<'a> {
    pub store: &'a Store,
    pub token: &'a Token,
}

impl Registry<'_> {
    pub async fn snapshot(&self) -> Result<Snapshot, RegistryError> {
        let mut snapshot = Snapshot {
            roster: self.roster().await?,
            ..Snapshot::default()
        };
        let names = self.store.list_records(self.token, CLUSTERS).await?;
        let names: Vec<Label> = names.iter().filter_map(|name| name.parse().ok()).collect();
        let read = |name: Label| async move { (self.cluster(&name).await, name) };
        let mut records = stream::iter(names).map(read).buffered(CONCURRENT_READS);
        while let Some((record, name)) = records.next().await {
            match record {
                Ok(record) => _ = snapshot.clusters.insert(name, record),
                Err(error @ RegistryError::Store(_)) => return Err(error),
                Err(error) => snapshot.unreadable.push(error),
            }
        }
        Ok(snapshot)
    }

    pub async fn roster(&self) -> Result<Roster, RegistryError> {
        Ok(self.read(ROSTER).await?.0)
    }

    /// The record is empty for a name that was never introduced.
    pub async fn cluster(&self, name: &Label) -> Result<ClusterRecord, RegistryError> {
        Ok(self.read(&format!("{CLUSTERS}/{name}")).await?.0)
    }

    pub async fn update_roster<R>(
        &self,
        change: impl FnMut(&mut Roster) -> R,
    ) -> Result<R, RegistryError> {
        self.update(ROSTER, change).await
    }

    pub async fn update_cluster<R>(
        &self,
        name: &Label,
        change: impl FnMut(&mut ClusterRecord) -> R,
    ) -> Result<R, RegistryError> {
        self.update(&format!("{CLUSTERS}/{name}"), change).await
    }

    /// Applies `change` atomically. If another writer got in between, it runs again on what that one wrote.
    async fn update<T, R>(
        &self,
        name: &str,
        mut change: impl FnMut(&mut T) -> R,
    ) -> Result<R, RegistryError>
    where
        T: Clone + Default + PartialEq + Serialize + DeserializeOwned,
    {
        for _ in 0..MAX_CONFLICTS {
            let (before, revision) = self.read::<T>(name).await?;
            let mut record = before.clone();
            let outcome = change(&mut record);
            if record == before {
                return Ok(outcome);
            }
            let stored = serde_json::json!(Stored {
                format: FORMAT,
                record
            });
            match self
                .store
                .write_record(self.token, name, stored, revision)
                .await
            {
                Ok(()) => return Ok(outcome),
                Err(error) if error.is_conflict() => {}
                Err(error) => return Err(error.into()),
            }
        }
        Err(RegistryError::Contended)
    }

    async fn read<T: Default + DeserializeOwned>(
        &self,
        name: &str,
    ) -> Result<(T, Revision), RegistryError> {
        let (stored, revision) = self.store.read_record(self.token, name).await?;
        let Some(stored) = stored else {
            return Ok((T::default(), revision));
        };
        let damaged = |_| RegistryError::Damaged(name.to_owned());
        match Stored::<()>::deserialize(&stored).map_err(damaged)?.format {
            FORMAT => Ok((T::deserialize(&stored).map_err(damaged)?, revision)),
            newer => Err(RegistryError::TooNew(name.to_owned(), newer)),
        }
    }
}
