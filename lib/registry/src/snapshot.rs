//! What is in force at one moment: everything that a Port needs to know of the registry.

use std::collections::{BTreeMap, BTreeSet};

use cloudtaser_protocol::volume::VolumeId;
use cloudtaser_protocol::{Label, RoleName, Roster};
use serde::{Deserialize, Serialize};

use crate::cluster::ClusterRecord;
use crate::error::RegistryError;
use crate::memory::Lost;
use crate::name::RecordName;
use crate::stored::{decode_file, encode};
use crate::withdrawal::{Stage, Withdrawal, Withdrawn};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub roster: Roster,
    pub clusters: BTreeMap<Label, ClusterRecord>,
    /// One bad record does not stop every cluster. The fields above keep what was last known of it.
    #[serde(skip)]
    pub unreadable: BTreeMap<RecordName, RegistryError>,
    #[serde(skip)]
    pub lost: Vec<Lost>,
    /// Withdrawals whose command has not finished.
    #[serde(skip)]
    pub begun: Vec<Withdrawal>,
    #[serde(skip)]
    pub destroyed_volumes: BTreeSet<VolumeId>,
    #[serde(skip)]
    pub(crate) by_role: BTreeMap<(Label, RoleName), Vec<RoleWithdrawal>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RoleWithdrawal {
    pub row: Withdrawal,
    /// The store's role may still allow it, so the Port has to refuse.
    pub is_left_to_the_port: bool,
}

impl Snapshot {
    pub fn to_json(&self) -> String {
        encode(self).to_string()
    }

    pub fn from_json(text: &str) -> Option<Self> {
        decode_file("cached registry", text)
    }

    pub fn withdrawn_from(&self, cluster: &Label, role: &RoleName) -> &[RoleWithdrawal] {
        match self.by_role.get(&(cluster.clone(), role.clone())) {
            Some(withdrawals) => withdrawals,
            None => &[],
        }
    }

    /// Puts a remembered withdrawal in force. `is_lost` says whether the store has lost its row.
    pub(crate) fn add_withdrawal(&mut self, row: &Withdrawal, is_lost: bool) {
        let is_unfinished = row.stage == Stage::Begun;
        if is_unfinished && !is_lost {
            self.begun.push(row.clone());
        }
        let is_left_to_the_port = is_unfinished || is_lost;
        if let Some((cluster, role)) = row.what.role() {
            let key = (cluster.clone(), role.clone());
            self.by_role.entry(key).or_default().push(RoleWithdrawal {
                row: row.clone(),
                is_left_to_the_port,
            });
        } else if let Withdrawn::VolumeKey { id } = &row.what {
            self.destroyed_volumes.insert(id.clone());
        } else if is_left_to_the_port {
            row.what.remove_from(&mut self.roster);
        }
    }
}
