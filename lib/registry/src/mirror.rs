//! The records that were read, put together with a Port's memory into what is in force. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use cloudtaser_protocol::{Label, RoleName, Roster};
use cloudtaser_store::Revision;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::page::Page;
use crate::stored::{decode, encode};
use crate::{
    ClusterRecord, Lost, Memory, RecordName, RegistryError, SharedGrant, Stage, Withdrawal,
    Withdrawn,
};

/// One record, as the store gave it.
#[derive(Clone, PartialEq)]
pub struct Fetched {
    pub name: RecordName,
    pub revision: Revision,
    pub content: Option<Value>,
}

/// Everything that a Port needs to know.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub roster: Roster,
    pub clusters: BTreeMap<Label, ClusterRecord>,
    /// One bad record does not stop every cluster. What was last known of it stands above.
    #[serde(skip)]
    pub unreadable: BTreeMap<RecordName, RegistryError>,
    #[serde(skip)]
    pub lost: Vec<Lost>,
    /// Withdrawals whose command has not finished.
    #[serde(skip)]
    pub begun: Vec<Withdrawal>,
    #[serde(skip)]
    by_role: BTreeMap<(Label, RoleName), Vec<RoleWithdrawal>>,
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
        decode("", Some(&serde_json::from_str(text).ok()?)).ok()
    }

    pub fn withdrawn_from(&self, cluster: &Label, role: &RoleName) -> &[RoleWithdrawal] {
        self.by_role
            .get(&(cluster.clone(), role.clone()))
            .map_or(&[], Vec::as_slice)
    }
}

pub struct Mirror {
    memory: Memory,
    /// As they were last read, to tell a change.
    fetched: BTreeMap<RecordName, Fetched>,
    roster: Roster,
    clusters: BTreeMap<Label, ClusterRecord>,
    shared_grants: BTreeMap<RecordName, BTreeMap<String, SharedGrant>>,
    unreadable: BTreeMap<RecordName, RegistryError>,
    lost: BTreeMap<RecordName, Vec<Lost>>,
}

impl Mirror {
    /// `cached` stands in for each record until that is read.
    pub fn new(memory: Memory, cached: Snapshot) -> Self {
        let mut clusters = cached.clusters;
        for (name, known) in &memory.clusters {
            clusters.insert(name.clone(), known.record.clone());
        }
        Self {
            memory,
            fetched: BTreeMap::new(),
            roster: cached.roster,
            clusters,
            shared_grants: BTreeMap::new(),
            unreadable: BTreeMap::new(),
            lost: BTreeMap::new(),
        }
    }

    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// Every record that is known or remembered. The store may no longer list them all.
    pub fn names(&self) -> BTreeSet<RecordName> {
        let mut names = BTreeSet::from([RecordName::Roster]);
        names.extend(
            self.fetched
                .values()
                .filter(|record| record.content.is_some())
                .map(|record| record.name.clone()),
        );
        names.extend(self.clusters.keys().cloned().map(RecordName::Cluster));
        names.extend(
            self.memory
                .withdrawals
                .values()
                .map(|row| row.what.record()),
        );
        names
    }

    pub fn revision_of(&self, name: &RecordName) -> Option<Revision> {
        self.fetched.get(name).map(|record| record.revision)
    }

    /// Returns whether the record is another than it was.
    pub fn apply(&mut self, fetched: Fetched) -> bool {
        if self.fetched.get(&fetched.name) == Some(&fetched) {
            return false;
        }
        match self.take_in(&fetched) {
            Ok(()) => self.unreadable.remove(&fetched.name),
            Err(error) => self.unreadable.insert(fetched.name.clone(), error),
        };
        self.fetched.insert(fetched.name.clone(), fetched);
        true
    }

    fn take_in(
        &mut self,
        Fetched {
            name,
            revision,
            content,
        }: &Fetched,
    ) -> Result<(), RegistryError> {
        let path = name.to_string();
        match name {
            RecordName::Roster => self.roster = decode(&path, content.as_ref())?,
            RecordName::SharedGrants(..) => {
                let page: Page = decode(&path, content.as_ref())?;
                self.shared_grants.insert(name.clone(), page.all());
            }
            RecordName::Withdrawals(number) => {
                let page = decode::<Page>(&path, content.as_ref());
                let lost = self
                    .memory
                    .learn_withdrawals(*number, page.as_ref().unwrap_or(&Page::default()));
                self.lost.insert(name.clone(), lost);
                page?;
            }
            RecordName::Cluster(cluster) => {
                let mut record: ClusterRecord =
                    decode(&path, content.as_ref()).inspect_err(|_| {
                        let (salvaged, _) =
                            ClusterRecord::salvage(content.as_ref().unwrap_or(&Value::Null));
                        self.memory.learn_unreadable(cluster, &salvaged);
                    })?;
                let lost =
                    self.memory
                        .learn_cluster(cluster, &mut record, *revision, Timestamp::now());
                self.lost.insert(name.clone(), lost);
                if record == ClusterRecord::default() {
                    self.clusters.remove(cluster);
                } else {
                    self.clusters.insert(cluster.clone(), record);
                }
            }
        }
        Ok(())
    }

    pub fn snapshot(&self) -> Snapshot {
        let mut snapshot = Snapshot {
            roster: self.roster.clone(),
            clusters: self.clusters.clone(),
            unreadable: self.unreadable.clone(),
            lost: self.lost.values().flatten().cloned().collect(),
            ..Snapshot::default()
        };
        for (name, grants) in &self.shared_grants {
            if let RecordName::SharedGrants(cluster, _) = name
                && let Some(record) = snapshot.clusters.get_mut(cluster)
            {
                record.shared_grants.extend(grants.clone());
            }
        }
        let mut lost_keys = BTreeSet::new();
        for lost in &snapshot.lost {
            if let Lost::Withdrawal(row) = lost {
                lost_keys.insert(row.what.key());
            }
        }
        for (key, row) in &self.memory.withdrawals {
            let is_lost = lost_keys.contains(key);
            if row.stage == Stage::Begun && !is_lost {
                snapshot.begun.push(row.clone());
            }
            let is_left_to_the_port = is_lost || row.stage == Stage::Begun;
            if let Some((cluster, role)) = row.what.role() {
                let of_role = snapshot
                    .by_role
                    .entry((cluster.clone(), role.clone()))
                    .or_default();
                of_role.push(RoleWithdrawal {
                    row: row.clone(),
                    is_left_to_the_port,
                });
            } else if is_left_to_the_port {
                row.what.take_from(&mut snapshot.roster);
            }
        }
        snapshot
    }
}

impl Withdrawn {
    pub fn take_from(&self, roster: &mut Roster) {
        match self {
            Self::Port { key, .. } => roster.ports.retain(|port| port != key),
            Self::Relay { address, key } => roster
                .relays
                .retain(|relay| (&relay.address, &relay.key) != (address, key)),
            Self::Workload { .. } | Self::Path { .. } | Self::Demands { .. } => {}
        }
    }
}
