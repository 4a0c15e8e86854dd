//! The records of clusters, Ports and relays. They live in the store, so Ports share them and have no database.
//!
//! | Record | Holds |
//! |---|---|
//! | `roster` | The relays and the Ports' public keys. |
//! | `clusters/<name>` | A cluster's identity, its open introduction, whether it is suspended or revoked, and its first shared grants. |
//! | `clusters/<name>.shared-<page>` | Its further shared grants. |
//! | `withdrawals/<page>` | The grants, Ports and relays that were taken away, for Ports to remember. |
//! | `changes` | The names of the records that were written last, so that a Port reads only those. |
//! | `tickets` | The keys that seal tickets. It is the only record that is secret. |
//! | `locks/admin` | Who is changing roles and policies. |

mod changes;
mod cluster;
mod lock;
mod memory;
mod mirror;
mod name;
mod page;
mod shared_grants;
mod stored;
mod ticket_keys;
mod withdrawals;
mod writing;

pub use changes::{Cursor, News};
use cloudtaser_protocol::{Label, Roster};
use cloudtaser_store::{CONCURRENT_READS, ReadFrom, Store, StoreError, Token};
pub use cluster::{Cluster, ClusterRecord, JoinError, Joining, OpenIntroduction};
use futures::{StreamExt, TryStreamExt, stream};
pub use lock::{LockError, with_lock};
pub use memory::{Lost, Memory};
pub use mirror::{Fetched, Mirror, RoleWithdrawal, Snapshot};
pub use name::RecordName;
pub use shared_grants::SharedGrant;
pub use withdrawals::{Stage, Withdrawal, Withdrawn};

/// The records and folders at the top of the mount. Any other is someone else's.
pub const TOP_LEVEL: [&str; 6] = [
    "roster",
    ticket_keys::RECORD,
    changes::RECORD,
    "clusters/",
    "withdrawals/",
    "locks/",
];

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

impl RegistryError {
    /// Whether the store gave the record, and this program cannot use it.
    pub fn is_unreadable(&self) -> bool {
        matches!(self, Self::Damaged(_) | Self::TooNew(..))
    }
}

#[derive(Clone, Copy)]
pub struct Registry<'a> {
    pub store: &'a Store,
    pub token: &'a Token,
}

impl Registry<'_> {
    /// Reads every record. `memory` is a Port's, or empty to see the store as it is.
    pub async fn mirror(&self, memory: Memory) -> Result<Mirror, StoreError> {
        let mut mirror = Mirror::new(memory, Snapshot::default());
        let mut names = mirror.names();
        names.extend(self.cluster_names().await?);
        names.extend(self.withdrawal_names().await?);
        let reads = stream::iter(names).map(|name| self.fetch(name, ReadFrom::AnyNode));
        for fetched in reads
            .buffered(CONCURRENT_READS)
            .try_collect::<Vec<_>>()
            .await?
        {
            mirror.apply(fetched);
        }
        Ok(mirror)
    }

    pub async fn fetch(&self, name: RecordName, from: ReadFrom) -> Result<Fetched, StoreError> {
        let (content, revision) = self
            .store
            .read_record(self.token, &name.to_string(), from)
            .await?;
        Ok(Fetched {
            name,
            revision,
            content,
        })
    }

    /// Of the clusters and their pages of shared grants.
    pub async fn cluster_names(&self) -> Result<Vec<RecordName>, StoreError> {
        self.names_in("clusters").await
    }

    pub async fn withdrawal_names(&self) -> Result<Vec<RecordName>, StoreError> {
        self.names_in("withdrawals").await
    }

    pub async fn roster(&self) -> Result<Roster, RegistryError> {
        self.read(&RecordName::Roster.to_string()).await
    }

    /// The record is empty for a name that was never introduced.
    pub async fn cluster(&self, name: &Label) -> Result<ClusterRecord, RegistryError> {
        self.read(&RecordName::Cluster(name.clone()).to_string())
            .await
    }

    async fn names_in(&self, folder: &str) -> Result<Vec<RecordName>, StoreError> {
        let listed = self.store.list_records(self.token, folder).await?;
        Ok(listed
            .iter()
            .filter_map(|name| RecordName::parse(&format!("{folder}/{name}")))
            .collect())
    }
}

/// Property tests run from one seed, so that a failure repeats.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}
