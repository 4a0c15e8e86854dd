//! The records of clusters, Ports and relays. They live in the store, so Ports share them and have no database.
//!
//! | Record | Holds |
//! |---|---|
//! | `roster` | The relays and the Ports' public keys. |
//! | `clusters/<name>` | A cluster's identity, its open introduction, whether it is suspended or revoked, and its first shared grants. |
//! | `clusters/<name>.shared-<page>` | Its further shared grants. |
//! | `withdrawals/<page>` | The grants, Ports and relays that were taken away, for Ports to remember. |
//! | `owners/<page>` | What each owner of a grants file has made, for `source grants apply --prune`. No Port reads it. |
//! | `changes` | The names of the records that were written last, so that a Port reads only those. |
//! | `volumes/keys/<id>` | A shielded volume's wrapped key, and whether it holds data. |
//! | `volumes/claims/<cluster>/<namespace>/<claim>` | The volume that a claim holds, and what an administrator has allowed for it. |
//! | `tickets` | The keys that seal tickets. It is the only record that is secret. |
//! | `locks/admin` | Who is changing roles and policies. |

mod changes;
mod check_and_set;
mod cluster;
mod error;
mod lock;
mod memory;
mod mirror;
mod name;
mod owners;
mod page;
mod reading;
mod registry;
mod role_id;
mod shared_grant_notes;
mod snapshot;
mod stored;
mod ticket_keys;
mod volumes;
mod withdrawal;
mod withdrawal_pages;
mod writing;

pub use changes::{ChangedRecords, Cursor};
pub use cluster::{Cluster, ClusterRecord, JoinError, Joining, OpenIntroduction, SharedGrant};
pub use error::RegistryError;
pub use lock::{LockError, with_lock};
pub use memory::{Lost, RememberedWithdrawals};
pub use mirror::{Fetched, Mirror};
pub use name::RecordName;
pub use owners::{Owned, Owners};
pub use registry::Registry;
pub use role_id::RoleId;
pub use snapshot::{RoleWithdrawal, Snapshot};
pub use volumes::{ClaimRecord, HeaderRestore, VolumeRecord, VolumeState};
pub use withdrawal::{Stage, Withdrawal, Withdrawn};

/// The records and folders at the top of the mount that a teardown removes. `volumes/` is not among them.
pub const TOP_LEVEL: [&str; 7] = [
    "roster",
    ticket_keys::RECORD,
    changes::RECORD,
    "clusters/",
    "withdrawals/",
    "owners/",
    "locks/",
];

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
