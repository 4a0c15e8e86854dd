//! Follows a cluster's token-signing keys and its issuer. New keys come from its public issuer. Either comes with a token
//! that an old key signed, or by an administrator's approval. The cluster key alone never changes them.

mod issuer;
pub mod key_set;

use std::time::Duration;

use cloudtaser_audit::{Event, Record};
use cloudtaser_protocol::limits::MAX_SIGNING_KEYS_BYTES;
use cloudtaser_protocol::wire::KeyOffer;
use cloudtaser_protocol::{Label, signing_keys};
use cloudtaser_registry::Cluster;
pub use issuer::Issuers;

use self::key_set::{are_the_same, claimed_issuer, proved_at};
use crate::port::Port;

/// How old the issuer's answer may be when something says that the keys have changed, and when nothing does.
pub const WHEN_IN_DOUBT: Duration = Duration::from_secs(5);
const OTHERWISE: Duration = Duration::from_secs(3600);

impl Port {
    /// Returns whether the issuer has answered, whose word is then the only one that counts.
    pub async fn follow_issuer(&self, name: &Label, no_older_than: Duration) -> bool {
        let Some(cluster) = self.cluster_named(name) else {
            return false;
        };
        let issuer = &cluster.identity.issuer;
        let Some(keys) = self.issuers.keys_of(issuer, no_older_than).await else {
            return false;
        };
        // Another Port may have stored newer ones than this one remembers.
        if !are_the_same(&keys, &cluster.identity.signing_keys) {
            let Some(keys) = self.issuers.keys_of(issuer, WHEN_IN_DOUBT).await else {
                return false;
            };
            self.change_keys(name, &cluster, |changed| {
                changed.identity.signing_keys = keys.clone()
            })
            .await;
        }
        true
    }

    /// `offer` is the latest from a broker of that cluster.
    pub async fn consider_keys(&self, name: &Label, offer: Option<&KeyOffer>) {
        let Some(cluster) = self.cluster_named(name) else {
            return;
        };
        let Some(offer) = offer.filter(|offer| offer.key_set.len() <= MAX_SIGNING_KEYS_BYTES)
        else {
            self.follow_issuer(name, OTHERWISE).await;
            return;
        };
        let issuer = claimed_issuer(offer).unwrap_or_else(|| cluster.identity.issuer.clone());
        let has_new_issuer = issuer != cluster.identity.issuer;
        let has_new_keys = !are_the_same(&offer.key_set, &cluster.identity.signing_keys);
        // An issuer says which keys it has, and cannot say that it was replaced.
        if !has_new_issuer
            && self
                .follow_issuer(
                    name,
                    if has_new_keys {
                        WHEN_IN_DOUBT
                    } else {
                        OTHERWISE
                    },
                )
                .await
        {
            if let Some(cluster) = self.cluster_named(name) {
                self.change_keys(name, &cluster, Cluster::forget_offer)
                    .await;
            }
            return;
        }
        let change = |changed: &mut Cluster| {
            if !has_new_issuer && !has_new_keys {
                return changed.forget_offer();
            }
            match proved_at(offer, &issuer, &cluster.identity) {
                // From a replica that is behind.
                Some(at) if at < changed.keys_proved_at => {}
                Some(at) => changed.take_keys(&offer.key_set, &issuer, at),
                None => {
                    changed.pending_keys = Some(offer.key_set.clone());
                    changed.pending_issuer = has_new_issuer.then(|| issuer.clone());
                }
            }
        };
        self.change_keys(name, &cluster, change).await;
    }

    fn cluster_named(&self, name: &Label) -> Option<Cluster> {
        let view = self.registry.current();
        let record = view
            .check_fresh()
            .ok()
            .and(view.snapshot.clusters.get(name))?;
        record
            .cluster
            .clone()
            .filter(|_| record.suspended_at.is_none())
    }

    /// Nothing happens if the record is no longer the one that the decision was made on. A later update tries again.
    async fn change_keys(&self, name: &Label, before: &Cluster, change: impl Fn(&mut Cluster)) {
        let mut after = before.clone();
        change(&mut after);
        if after == *before {
            return;
        }
        let replaced = self.registry.update(name, |record| {
            record
                .cluster
                .as_mut()
                .filter(|it| *it == before)
                .map(|it| *it = after.clone())
                .ok_or(())
        });
        if matches!(replaced.await, Ok(Ok(()))) && after.identity != before.identity {
            let fingerprint = signing_keys::fingerprint(&after.identity.signing_keys);
            tracing::info!(cluster = %name, fingerprint, issuer = after.identity.issuer, "took new token-signing keys");
            let mut record = Record::new(Event::Keys);
            (record.cluster, record.fingerprint) = (Some(name.to_string()), Some(fingerprint));
            _ = self.audit.allowed(record).await;
        }
    }
}
