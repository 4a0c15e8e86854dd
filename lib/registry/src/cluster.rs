//! A cluster's record, and the rule by which a binding changes it. The caller passes the time in.

use std::collections::BTreeMap;

use cloudtaser_protocol::introduction::{Binding, ClusterIdentity};
use cloudtaser_protocol::{PublicKey, signing_keys};
use jiff::{SignedDuration, Timestamp};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::SharedGrant;

const TICK: SignedDuration = SignedDuration::from_nanos(1);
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
    /// It belongs to the name, so it holds through a revocation and a new introduction.
    pub suspended_at: Option<Timestamp>,
    /// Every suspension up to this time was ended on purpose. Ports hold on to a later one that has vanished.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resumed_until: Option<Timestamp>,
    /// When an administrator last had the Ports forget what they remembered of this name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub accepted_at: Option<Timestamp>,
    /// The latest. It stays when the name is introduced again.
    pub revocation: Option<Revocation>,
    /// By role.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub shared_grants: BTreeMap<String, SharedGrant>,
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
    /// The issuer that came with those, if it is another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pending_issuer: Option<String>,
    /// The one before the present issuer. Running pods hold its tokens until the kubelet replaces them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous_issuer: Option<String>,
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

/// `now`, unless the clock that gave `earlier` was ahead. Ports order two records by their times.
pub(crate) fn after(earlier: Option<Timestamp>, now: Timestamp) -> Timestamp {
    let next = earlier.and_then(|earlier| earlier.checked_add(TICK).ok());
    next.map_or(now, |next| next.max(now))
}

impl Cluster {
    pub fn new(
        identity: ClusterIdentity,
        introduced_by: PublicKey,
        introduced_at: Timestamp,
    ) -> Self {
        Self {
            identity,
            introduced_by,
            introduced_at,
            pending_keys: None,
            pending_issuer: None,
            previous_issuer: None,
            keys_proved_at: 0,
        }
    }

    pub fn take_keys(&mut self, keys: &str, issuer: &str, proved_at: i64) {
        if issuer != self.identity.issuer {
            self.previous_issuer = Some(std::mem::replace(
                &mut self.identity.issuer,
                issuer.to_owned(),
            ));
        }
        self.identity.signing_keys = keys.to_owned();
        self.keys_proved_at = self.keys_proved_at.max(proved_at);
        self.forget_offer();
    }

    pub fn forget_offer(&mut self) {
        self.pending_keys = None;
        self.pending_issuer = None;
    }

    /// The fingerprints by which an administrator can name what waits. A new issuer cannot be approved unnamed.
    pub fn pending_fingerprints(&self) -> Vec<String> {
        let Some(keys) = &self.pending_keys else {
            return Vec::new();
        };
        match &self.pending_issuer {
            Some(issuer) => vec![signing_keys::fingerprint_with_issuer(keys, issuer)],
            None => vec![
                signing_keys::fingerprint(keys),
                signing_keys::fingerprint_with_issuer(keys, &self.identity.issuer),
            ],
        }
    }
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
            let replaced_at = self.cluster.as_ref().map(|cluster| cluster.introduced_at);
            let revoked_at = self.revocation.as_ref().map(|revocation| revocation.at);
            self.cluster = Some(Cluster::new(
                binding.identity.clone(),
                open.key,
                after(replaced_at.max(revoked_at), now),
            ));
            self.introduction = None;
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
            self.revoke_whatever_it_had(now);
        }
        had_a_way_in
    }

    pub fn revoke_whatever_it_had(&mut self, now: Timestamp) {
        let cluster = self.cluster.take();
        self.revocation = Some(Revocation {
            key: cluster.as_ref().map(|cluster| cluster.identity.key),
            at: after(cluster.map(|cluster| cluster.introduced_at), now),
            number: self.revocations().saturating_add(1),
        });
        self.introduction = None;
        self.voided = None;
    }

    pub fn suspend(&mut self, now: Timestamp) {
        let at = *self
            .suspended_at
            .get_or_insert(after(self.resumed_until, now));
        self.resumed_until = at.checked_sub(TICK).ok();
    }

    /// It also ends a suspension that only the Ports remember.
    pub fn resume(&mut self, now: Timestamp) {
        self.resumed_until = Some(after(self.suspended_at.max(self.resumed_until), now));
        self.suspended_at = None;
    }

    pub(crate) fn without_shared_grants(&self) -> Self {
        Self {
            shared_grants: BTreeMap::new(),
            ..self.clone()
        }
    }

    /// The fields of a damaged record that can still be read, and those that this release does not know.
    pub(crate) fn salvage(stored: &Value) -> (Self, Value) {
        fn take<T: Default + DeserializeOwned>(fields: &mut Map<String, Value>, name: &str) -> T {
            fields
                .remove(name)
                .and_then(|field| T::deserialize(field).ok())
                .unwrap_or_default()
        }

        let mut fields = stored.as_object().cloned().unwrap_or_default();
        let is_suspended = fields.get("suspended_at").is_some_and(|at| !at.is_null());
        let suspended_at: Option<Timestamp> = take(&mut fields, "suspended_at");
        let record = Self {
            cluster: take(&mut fields, "cluster"),
            introduction: take(&mut fields, "introduction"),
            voided: take(&mut fields, "voided"),
            suspended_at: is_suspended.then(|| suspended_at.unwrap_or(Timestamp::UNIX_EPOCH)),
            resumed_until: take(&mut fields, "resumed_until"),
            accepted_at: take(&mut fields, "accepted_at"),
            revocation: take(&mut fields, "revocation"),
            shared_grants: take(&mut fields, "shared_grants"),
        };
        (record, fields.into())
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
        #![proptest_config(crate::seeded())]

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
