//! What a Port keeps on its own disk, so that a store that goes back in time gives nothing back.
//!
//! A restore, a rollback, damage and another release's rewrite all look alike from here: the store no longer has
//! something that was withdrawn, and has no mark that it was given again on purpose.

use std::collections::BTreeMap;
use std::fmt;

use cloudtaser_protocol::Label;
use cloudtaser_store::Revision;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::page::{Page, PageNumber};
use crate::stored::{decode, encode};
use crate::{ClusterRecord, OpenIntroduction, Stage, Withdrawal};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    pub(crate) clusters: BTreeMap<Label, KnownCluster>,
    /// By key. None is lifted.
    pub(crate) withdrawals: BTreeMap<String, Withdrawal>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct KnownCluster {
    /// The record in force, without its shared grants.
    pub record: ClusterRecord,
    /// Of the store's record, if that was the same.
    revision: Option<Revision>,
    /// Tokens that were used, replaced or revoked, until they expire.
    spent_tokens: Vec<OpenIntroduction>,
}

/// Something that was withdrawn, and that the store no longer shows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lost {
    Revocation(Label),
    Suspension(Label),
    /// Of a cluster by a later one of its name.
    Replacement(Label),
    SpentToken(Label),
    SigningKeys(Label),
    Withdrawal(Withdrawal),
}

impl Lost {
    pub fn cluster_record(&self) -> Option<&Label> {
        match self {
            Self::Revocation(name)
            | Self::Suspension(name)
            | Self::Replacement(name)
            | Self::SpentToken(name)
            | Self::SigningKeys(name) => Some(name),
            Self::Withdrawal(_) => None,
        }
    }
}

impl fmt::Display for Lost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Revocation(name) => write!(f, "the revocation of {name}"),
            Self::Suspension(name) => write!(f, "the suspension of {name}"),
            Self::Replacement(name) => write!(f, "the replacement of {name}"),
            Self::SpentToken(name) => write!(f, "the end of an introduction token of {name}"),
            Self::SigningKeys(name) => write!(f, "the change of the token-signing keys of {name}"),
            Self::Withdrawal(row) => row.what.fmt(f),
        }
    }
}

impl Memory {
    /// As a file. Some 100,000 clusters fit.
    pub const MAX_BYTES: u64 = 256 << 20;

    pub fn to_json(&self) -> String {
        encode(self).to_string()
    }

    pub fn from_json(text: &str) -> Option<Self> {
        decode("", Some(&serde_json::from_str(text).ok()?)).ok()
    }

    /// Puts back into a record from the store what it has lost.
    pub fn correct(&self, name: &Label, record: &mut ClusterRecord) -> Vec<Lost> {
        self.clusters
            .get(name)
            .map(|known| known.correct(name, record))
            .unwrap_or_default()
    }

    /// Has every Port take the store's record as it is.
    pub fn accept(&self, name: &Label, record: &mut ClusterRecord, now: Timestamp) {
        let known = self
            .clusters
            .get(name)
            .and_then(|known| known.record.accepted_at);
        record.accepted_at = Some(crate::cluster::after(known.max(record.accepted_at), now));
    }

    /// As [`Self::correct`], and remembers the result.
    pub(crate) fn learn_cluster(
        &mut self,
        name: &Label,
        record: &mut ClusterRecord,
        revision: Revision,
        now: Timestamp,
    ) -> Vec<Lost> {
        let mut known = self.clusters.remove(name).unwrap_or_default();
        if record.accepted_at > known.record.accepted_at
            || known.is_resumed_by_next_write(record, revision)
        {
            known = KnownCluster::default();
        }
        let lost = known.correct(name, record);
        let before = std::mem::replace(&mut known.record, record.without_shared_grants());
        known.record.accepted_at = known.record.accepted_at.max(before.accepted_at);
        known.revision = lost.is_empty().then_some(revision);
        for token in before.introduction.iter().chain(&record.voided) {
            if record.introduction.as_ref() != Some(token) && !known.spent_tokens.contains(token) {
                known.spent_tokens.push(token.clone());
            }
        }
        known.spent_tokens.retain(|token| now <= token.expires_at);
        if known.record != ClusterRecord::default() || !known.spent_tokens.is_empty() {
            self.clusters.insert(name.clone(), known);
        }
        lost
    }

    /// A record that cannot be read can still show a suspension. It is remembered, in case the record is rolled back.
    pub(crate) fn learn_unreadable(&mut self, name: &Label, salvaged: &ClusterRecord) {
        let known = self.clusters.entry(name.clone()).or_default();
        known.record.suspended_at = known.record.suspended_at.max(salvaged.suspended_at);
        known.revision = None;
    }

    /// Returns the rows of that page which the store has lost, whether or not a Port has put them back yet.
    pub(crate) fn learn_withdrawals(&mut self, number: PageNumber, page: &Page) -> Vec<Lost> {
        let stored = page.all::<Withdrawal>();
        for (key, row) in &stored {
            if self
                .withdrawals
                .get(key)
                .is_some_and(|known| known.rank() > row.rank())
            {
                continue;
            }
            match row.stage {
                Stage::Lifted => self.withdrawals.remove(key),
                Stage::Begun | Stage::Reopened | Stage::Done => {
                    self.withdrawals.insert(key.clone(), row.clone())
                }
            };
        }
        let mut lost = Vec::new();
        self.withdrawals.retain(|key, known| {
            if known.what.page() != number {
                return true;
            }
            if !stored.contains_key(key)
                && !known.is_theft()
                && Some(known.round) <= page.forgotten_until
            {
                return false;
            }
            if stored.get(key) != Some(known) || known.stage == Stage::Reopened {
                lost.push(Lost::Withdrawal(Withdrawal {
                    stage: Stage::Reopened,
                    ..known.clone()
                }));
            }
            true
        });
        lost
    }
}

impl KnownCluster {
    fn correct(&self, name: &Label, record: &mut ClusterRecord) -> Vec<Lost> {
        let known = &self.record;
        let mut lost = Vec::new();
        if record.accepted_at > known.accepted_at {
            return lost;
        }
        // The cluster that this Port knew comes back only if the store has no later word against it.
        let revoked_at = record.revocation.as_ref().map(|revocation| revocation.at);
        let successor = known
            .cluster
            .as_ref()
            .filter(|cluster| Some(cluster.introduced_at) > revoked_at);

        if record.revocations() < known.revocations() {
            record.revocation = known.revocation.clone();
            // A name that the store no longer has at all gets no cluster from memory.
            record.cluster = record.cluster.as_ref().and(successor).cloned();
            record.introduction = None;
            lost.push(Lost::Revocation(name.clone()));
        }
        if let Some(token) = record
            .introduction
            .take_if(|token| self.spent_tokens.contains(token))
        {
            if successor.is_some_and(|cluster| cluster.introduced_by == token.key) {
                record.cluster = successor.cloned();
            }
            lost.push(Lost::SpentToken(name.clone()));
        }
        if let (Some(stored), Some(later)) = (&mut record.cluster, &known.cluster) {
            let is_same = stored.introduced_by == later.introduced_by;
            if !is_same && stored.introduced_at < later.introduced_at {
                *stored = later.clone();
                lost.push(Lost::Replacement(name.clone()));
            } else if is_same
                && stored.keys_proved_at < later.keys_proved_at
                && stored.identity != later.identity
            {
                *stored = later.clone();
                lost.push(Lost::SigningKeys(name.clone()));
            }
        }
        if record.suspended_at.is_none() && known.suspended_at > record.resumed_until {
            record.suspended_at = known.suspended_at;
            lost.push(Lost::Suspension(name.clone()));
        }
        lost
    }

    /// While hosts are upgraded in turn, a CLI that writes no `resumed_until` may end a suspension that it began.
    fn is_resumed_by_next_write(&self, record: &ClusterRecord, revision: Revision) -> bool {
        let resumed = ClusterRecord {
            suspended_at: None,
            ..self.record.clone()
        };
        self.record.suspended_at.is_some()
            && self.record.resumed_until.is_none()
            && self
                .revision
                .is_some_and(|known| known.0.checked_add(1) == Some(revision.0))
            && record.without_shared_grants() == resumed
    }
}

#[cfg(test)]
mod tests {
    use cloudtaser_protocol::PublicKey;
    use cloudtaser_protocol::introduction::ClusterIdentity;
    use proptest::prelude::*;

    use super::*;
    use crate::Cluster;

    #[derive(Clone, Copy, Debug)]
    enum Step {
        Issue,
        Consume,
        Suspend,
        Resume,
        Revoke,
    }

    fn act(record: &mut ClusterRecord, step: Step, second: u8) {
        let now = Timestamp::from_second(second.into()).unwrap();
        let key = PublicKey::from_bytes(&[second; 32]).unwrap();
        match step {
            Step::Issue => {
                record.voided = record.introduction.replace(OpenIntroduction {
                    key,
                    expires_at: Timestamp::MAX,
                })
            }
            Step::Consume => {
                let Some(token) = record.introduction.take() else {
                    return;
                };
                let identity = ClusterIdentity {
                    key,
                    issuer: "i".into(),
                    signing_keys: "{}".into(),
                    operator: "o".into(),
                };
                record.cluster = Some(Cluster::new(identity, token.key, now));
            }
            Step::Suspend => record.suspend(now),
            Step::Resume => record.resume(now),
            Step::Revoke => _ = record.revoke(now),
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_backup_lets_in_what_the_latest_record_keeps_out(
            steps in prop::collection::vec(prop::sample::select(&[Step::Issue, Step::Consume, Step::Suspend, Step::Resume, Step::Revoke][..]), 1..14),
            backup: prop::sample::Index,
        ) {
            let name: Label = "prod".parse().unwrap();
            let now = Timestamp::UNIX_EPOCH;
            let mut memory = Memory::default();
            let mut history = vec![ClusterRecord::default()];
            for (step, second) in steps.into_iter().zip(1..) {
                let mut record = history.last().unwrap().clone();
                act(&mut record, step, second);
                prop_assert_eq!(memory.learn_cluster(&name, &mut record, Revision(second.into()), now), []);
                history.push(record);
            }
            let latest = history.last().unwrap();
            let restored = backup.get(&history);

            let mut memory = Memory::from_json(&memory.to_json()).unwrap();
            for _ in 0..2 {
                let mut in_force = restored.clone();
                let lost = memory.learn_cluster(&name, &mut in_force, Revision(0), now);
                prop_assert!(in_force.cluster.is_none() || in_force.cluster == latest.cluster);
                prop_assert!(in_force.introduction.is_none() || in_force.introduction == latest.introduction);
                prop_assert!(in_force.suspended_at.is_some() || latest.suspended_at.is_none());
                prop_assert_eq!(lost.is_empty(), in_force == *restored);
                prop_assert_eq!(memory.clone().learn_cluster(&name, &mut in_force, Revision(99), now), []);
            }
            let mut accepted = restored.clone();
            memory.accept(&name, &mut accepted, now);
            prop_assert_eq!(memory.learn_cluster(&name, &mut accepted, Revision(99), now), []);
        }
    }
}
