//! What was taken away from a role or from the roster, and the volumes whose keys were destroyed.
//!
//! A Port cannot read roles, so commands write each withdrawal down as a row. A Port that later misses a row knows that
//! the store has gone back, and what to go on refusing.

use std::fmt;

use cloudtaser_protocol::volume::VolumeId;
use cloudtaser_protocol::{Label, PublicKey, RelayAddress, RoleName, Roster};
use cloudtaser_store::Demands;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::name::RecordName;
use crate::page::PageNumber;
use crate::role_id::RoleId;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Withdrawn {
    Workload {
        cluster: Label,
        role: RoleName,
        workload: String,
    },
    /// `kept` has the role's other paths that overlap it.
    Path {
        cluster: Label,
        role: RoleName,
        path: String,
        kept: Vec<String>,
    },
    /// Containers that do not meet these demands have lost the role's access.
    Demands {
        cluster: Label,
        role: RoleName,
        demands: Demands,
    },
    Port {
        key: PublicKey,
        stolen: bool,
    },
    Relay {
        address: RelayAddress,
        key: PublicKey,
    },
    VolumeKey {
        id: VolumeId,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// Its command has not finished, so the Ports enforce it.
    Begun,
    /// The store had lost it, and a Port put the row back. The Ports enforce it until `source restore` settles it.
    Reopened,
    /// The store enforces it.
    Done,
    /// What it took away was given again on purpose.
    Lifted,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Withdrawal {
    pub what: Withdrawn,
    /// This rises each time that the same thing is withdrawn, so that lifting an earlier round does not lift a later
    /// one. It follows the store's clock, in milliseconds, since a count would repeat after a restore.
    pub round: i64,
    pub stage: Stage,
    /// By the store's clock.
    pub at: Timestamp,
}

/// Of two rows with one key, the one with the higher rank holds. A theft outranks any later removal of the same Port.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    is_theft: bool,
    round: i64,
}

impl Withdrawal {
    pub fn is_theft(&self) -> bool {
        matches!(self.what, Withdrawn::Port { stolen: true, .. })
    }

    /// Whether the store may still allow what was withdrawn, so that the Ports have to refuse it.
    pub fn is_left_to_the_ports(&self) -> bool {
        matches!(self.stage, Stage::Begun | Stage::Reopened)
    }

    pub(crate) fn rank(&self) -> Rank {
        Rank {
            is_theft: self.is_theft(),
            round: self.round,
        }
    }

    pub(crate) fn at_stage(&self, stage: Stage) -> Self {
        Self {
            stage,
            ..self.clone()
        }
    }
}

impl Withdrawn {
    /// The record that holds its row.
    pub fn record(&self) -> RecordName {
        RecordName::Withdrawals(self.page())
    }

    pub fn role(&self) -> Option<(&Label, &RoleName)> {
        match self {
            Self::Workload { cluster, role, .. }
            | Self::Path { cluster, role, .. }
            | Self::Demands { cluster, role, .. } => Some((cluster, role)),
            Self::Port { .. } | Self::Relay { .. } | Self::VolumeKey { .. } => None,
        }
    }

    /// The key of its row, which is the same each time that this is withdrawn.
    pub fn key(&self) -> String {
        match self {
            Self::Workload {
                cluster,
                role,
                workload,
            } => format!("{cluster}.{role} workload {workload}"),
            Self::Path {
                cluster,
                role,
                path,
                ..
            } => format!("{cluster}.{role} path {path}"),
            Self::Demands { cluster, role, .. } => format!("{cluster}.{role} demands"),
            Self::Port { key, .. } => format!("port {key}"),
            Self::Relay { address, key } => format!("relay {address} {key}"),
            Self::VolumeKey { id } => format!("volume {id}"),
        }
    }

    /// Removes a withdrawn Port or relay from the roster.
    pub fn remove_from(&self, roster: &mut Roster) {
        match self {
            Self::Port { key, .. } => roster.ports.retain(|port| port != key),
            Self::Relay { address, key } => roster
                .relays
                .retain(|relay| relay.address != *address || relay.key != *key),
            Self::Workload { .. }
            | Self::Path { .. }
            | Self::Demands { .. }
            | Self::VolumeKey { .. } => {}
        }
    }

    pub(crate) fn page(&self) -> PageNumber {
        if let Self::VolumeKey { id } = self {
            return PageNumber::of(id.as_str());
        }
        match self.role() {
            Some((cluster, role)) => RoleId::new(cluster, role).page(),
            None => PageNumber::of("roster"),
        }
    }
}

impl fmt::Display for Withdrawn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Workload {
                cluster,
                role,
                workload,
            } => write!(
                f,
                "the removal of {workload} from the role {cluster}.{role}"
            ),
            Self::Path {
                cluster,
                role,
                path,
                ..
            } => write!(f, "the removal of {path} from the role {cluster}.{role}"),
            Self::Demands {
                cluster,
                role,
                demands,
            } => write!(f, "the demands of the role {cluster}.{role} ({demands})"),
            Self::Port { key, stolen: true } => {
                write!(f, "the removal of the stolen Port {}", key.fingerprint())
            }
            Self::Port { key, .. } => write!(f, "the removal of the Port {}", key.fingerprint()),
            Self::Relay { address, .. } => write!(f, "the removal of the relay {address}"),
            Self::VolumeKey { id } => write!(f, "the destruction of the key of the volume {id}"),
        }
    }
}
