//! A cluster's record, and the rule by which a binding changes it. The caller passes the time in.

use std::collections::BTreeMap;

use cloudtaser_protocol::introduction::{Binding, ClusterIdentity};
use cloudtaser_protocol::{PublicKey, RoleName, SecretPath, Workload, covers, wildmatch};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

/// How long the holder of a spent or expired token can still reach a Port, to be told which it is.
const EXPLAIN_FOR: SignedDuration = SignedDuration::from_hours(24);
/// The same for a revoked cluster, whose key may be in a thief's hands.
const EXPLAIN_REVOCATION_FOR: SignedDuration = SignedDuration::from_mins(10);

/// A cluster and its open introduction are one record, so one check-and-set consumes the introduction.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterRecord {
    pub cluster: Option<Cluster>,
    pub introduction: Option<OpenIntroduction>,
    /// The one that `introduction` replaced. It lets nobody in, and is kept so that its holder can be told.
    pub voided: Option<OpenIntroduction>,
    /// It belongs to the name, so it holds through a new introduction.
    pub suspended_at: Option<Timestamp>,
    /// The latest. It stays when the name is introduced again.
    pub revocation: Option<Revocation>,
    /// By role. They only tell a Port where to log in: the store's role decides.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub shared_grants: BTreeMap<String, SharedGrant>,
}

/// A grant to a list or a pattern of namespaces.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedGrant {
    pub workloads: Vec<String>,
    pub paths: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revocation {
    pub key: Option<PublicKey>,
    pub at: Timestamp,
    /// From 1.
    pub number: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cluster {
    pub identity: ClusterIdentity,
    /// The one-time key that was consumed.
    pub introduced_by: PublicKey,
    pub introduced_at: Timestamp,
    /// Signing keys that a broker offered and nothing has proved.
    pub pending_keys: Option<String>,
    /// The issue time of the token that last proved signing keys, so that an older one cannot undo that.
    #[serde(default)]
    pub keys_proved_at: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenIntroduction {
    pub key: PublicKey,
    pub expires_at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Joining {
    Introduced,
    /// The cluster's key is already bound. This covers a lost reply, and every later connection.
    Known,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JoinError {
    Expired(Timestamp),
    /// By the cluster with this key.
    Used(PublicKey),
    /// Never issued, or replaced by a later `source introduce`.
    Unknown,
    Revoked,
}

impl ClusterRecord {
    /// Applies a binding from a peer that has proved the binding's cluster key.
    pub fn join(&mut self, binding: &Binding, now: Timestamp) -> Result<Joining, JoinError> {
        if let Some(open) = self
            .introduction
            .as_ref()
            .filter(|open| open.key == binding.introduction_key)
        {
            if now > open.expires_at {
                return Err(JoinError::Expired(open.expires_at));
            }
            let cluster = Cluster {
                identity: binding.identity.clone(),
                introduced_by: open.key,
                introduced_at: now,
                pending_keys: None,
                keys_proved_at: 0,
            };
            (self.cluster, self.introduction) = (Some(cluster), None);
            return Ok(Joining::Introduced);
        }
        match &self.cluster {
            // The binding's signing keys are ignored: the cluster key alone can never change them.
            Some(cluster) if cluster.identity.key == binding.identity.key => Ok(Joining::Known),
            Some(cluster) if cluster.introduced_by == binding.introduction_key => {
                Err(JoinError::Used(cluster.identity.key))
            }
            None if self.revocation.is_some() => Err(JoinError::Revoked),
            _ => Err(JoinError::Unknown),
        }
    }

    /// Forgets the cluster and any token that is out. Returns whether there was either.
    pub fn revoke(&mut self, now: Timestamp) -> bool {
        let had_a_way_in = self.cluster.is_some() || self.introduction.is_some();
        if had_a_way_in {
            let key = self.cluster.as_ref().map(|cluster| cluster.identity.key);
            let revocation = Revocation {
                key,
                at: now,
                number: self.revocations().saturating_add(1),
            };
            let shared_grants = std::mem::take(&mut self.shared_grants);
            *self = Self {
                revocation: Some(revocation),
                shared_grants,
                ..Self::default()
            };
        }
        had_a_way_in
    }

    /// Each shared role that is for this workload, with those of the paths that it covers.
    pub fn shared_roles(
        &self,
        workload: &Workload,
        paths: &[SecretPath],
    ) -> Vec<(RoleName, Vec<SecretPath>)> {
        let name = workload.to_string();
        let admitting = self
            .shared_grants
            .iter()
            .filter(|(_, it)| it.workloads.iter().any(|it| wildmatch(it, &name)));
        let covered = |(role, grant): (&String, &SharedGrant)| {
            let paths = paths.iter().filter(|path| {
                grant
                    .paths
                    .iter()
                    .any(|pattern| covers(pattern, path.as_str()))
            });
            Some((role.parse().ok()?, paths.cloned().collect()))
        };
        admitting.filter_map(covered).collect()
    }

    pub fn revocations(&self) -> u32 {
        self.revocation
            .as_ref()
            .map_or(0, |revocation| revocation.number)
    }

    /// The cluster keys that a relay should let through.
    pub fn cluster_keys(&self, now: Timestamp) -> impl Iterator<Item = PublicKey> {
        let revoked = self
            .revocation
            .as_ref()
            .filter(|it| now.duration_since(it.at) < EXPLAIN_REVOCATION_FOR);
        self.cluster
            .iter()
            .map(|cluster| cluster.identity.key)
            .chain(revoked.and_then(|it| it.key))
    }

    /// The one-time keys whose bindings a relay should let through.
    pub fn introduction_keys(&self, now: Timestamp) -> impl Iterator<Item = PublicKey> {
        let open = self
            .introduction
            .iter()
            .chain(&self.voided)
            .map(|open| (open.key, open.expires_at));
        let spent = self
            .cluster
            .iter()
            .map(|cluster| (cluster.introduced_by, cluster.introduced_at));
        open.chain(spent)
            .filter(move |(_, ended)| now.duration_since(*ended) < EXPLAIN_FOR)
            .map(|(key, _)| key)
    }
}

#[cfg(test)]
mod tests {
    use cloudtaser_protocol::introduction::Introduction;
    use cloudtaser_protocol::{Relay, Roster, SecretKey};
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn open(one_time_key: &SecretKey, until: i64) -> Option<OpenIntroduction> {
        Some(OpenIntroduction {
            key: one_time_key.public(),
            expires_at: at(until),
        })
    }

    fn binding(one_time_key: &SecretKey, cluster: u8, signing_keys: &str) -> Binding {
        let key = PublicKey::from_bytes(&[cluster; 32]).unwrap();
        let relay = Relay {
            address: "r".parse().unwrap(),
            key,
            tenant: "t".parse().unwrap(),
        };
        let roster = Roster {
            relays: [relay].into(),
            ports: [key].into(),
        };
        let introduction = Introduction {
            cluster: "c".parse().unwrap(),
            roster,
            one_time_key: one_time_key.clone(),
        };
        introduction
            .bind(&ClusterIdentity {
                key,
                issuer: "i".into(),
                signing_keys: signing_keys.into(),
                operator: "o".into(),
            })
            .unwrap()
    }

    #[test]
    fn the_cluster_key_alone_cannot_change_the_signing_keys() {
        let token = SecretKey::generate();
        let mut record = ClusterRecord {
            introduction: open(&token, 10),
            ..ClusterRecord::default()
        };
        assert_eq!(
            record.join(&binding(&token, 1, "real"), at(10)),
            Ok(Joining::Introduced)
        );
        for signer in [token, SecretKey::generate()] {
            assert_eq!(
                record.join(&binding(&signer, 1, "forged"), at(999_999_999)),
                Ok(Joining::Known)
            );
            assert_eq!(
                record.cluster.as_ref().unwrap().identity.signing_keys,
                "real"
            );
        }
    }

    #[test]
    fn a_finished_introduction_reaches_the_port_for_one_more_day() {
        let record = ClusterRecord {
            introduction: open(&SecretKey::generate(), 0),
            ..ClusterRecord::default()
        };
        assert_eq!(record.introduction_keys(at(86_399)).count(), 1);
        assert_eq!(record.introduction_keys(at(86_400)).count(), 0);
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        /// Each step issues a new token, or has one of three clusters show one of the tokens so far.
        #[test]
        fn a_token_is_consumed_once_and_only_in_time(steps: Vec<Option<(prop::sample::Index, u8)>>) {
            let mut record = ClusterRecord::default();
            let mut tokens = vec![(SecretKey::generate(), -1, false)];
            for (now, step) in (0..16).zip(steps) {
                let Some((token, cluster)) = step else {
                    tokens.push((SecretKey::generate(), now + 2, false));
                    record.introduction = open(&tokens.last().unwrap().0, now + 2);
                    continue;
                };
                let newest = token.index(tokens.len()) == tokens.len() - 1;
                let (key, until, consumed) = token.get_mut(&mut tokens);
                let (binding, before) = (binding(key, cluster % 3, ""), record.clone());
                let outcome = record.join(&binding, at(now));
                prop_assert_eq!(outcome == Ok(Joining::Introduced), newest && now <= *until && !*consumed);
                *consumed |= outcome == Ok(Joining::Introduced);
                prop_assert!(outcome == Ok(Joining::Introduced) || record == before);
                prop_assert!(outcome.is_err() || record.cluster.as_ref().unwrap().identity == binding.identity);
            }
        }
    }
}
