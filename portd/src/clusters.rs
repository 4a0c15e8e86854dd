//! Joins a cluster by its binding, and decides what its brokers are told.

use std::sync::Arc;

use cloudtaser_audit::{Event, Record};
use cloudtaser_protocol::introduction::Binding;
use cloudtaser_protocol::wire::{Join, Joined, KeyOffer};
use cloudtaser_protocol::{Feature, PublicKey, Reason, Refusal};
use cloudtaser_registry::{Cluster, JoinError, Joining, Snapshot};
use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::audit::AuditLog;
use crate::cluster_refusals;
use crate::drain::Drain;
use crate::host_cluster::HostCluster;
use crate::registry::{CHECK_INTERVAL, RegistryCopy, View};
use crate::signing_keys::SigningKeys;

pub struct Clusters {
    pub registry: Arc<RegistryCopy>,
    pub signing_keys: Arc<SigningKeys>,
    pub audit: Arc<AuditLog>,
    pub drain: Arc<Drain>,
    pub host_cluster: Arc<HostCluster>,
}

impl Clusters {
    /// Introduces the cluster if the binding is new, and returns what to tell its broker.
    pub async fn join(&self, binding: &Binding) -> Result<Joined, Refusal> {
        self.host_cluster
            .check_is_another(&binding.cluster, &binding.identity)?;
        // The binding in force joins from the copy, so that its cluster hears why even while the store is away.
        // Any other goes to the store, since its introduction may be newer than the copy.
        if !is_in_force(binding, &self.registry.snapshot()) {
            self.join_at_the_store(binding).await?;
        }

        let view = self.registry.current();
        cluster_refusals::check_record_is_readable(&binding.cluster, &view.snapshot)?;
        if let Some(record) = view.snapshot.clusters.get(&binding.cluster)
            && record.suspended_at.is_some()
        {
            return Err(cluster_refusals::suspended(&binding.cluster));
        }
        let roster = match view.fault {
            None => Some(view.snapshot.roster.to_wire()),
            // An old copy must not bring back a relay or a Port that another Port has since taken off the broker's
            // roster.
            Some(_) => None,
        };
        let cluster = cluster_named_by(binding, &view.snapshot);
        Ok(Joined {
            roster,
            store_fault: self.fault_of_this_port(&view),
            binding_unused: !is_in_force(binding, &view.snapshot),
            draining: self.drain.is_draining(),
            signing_keys_pending: cluster.is_some_and(|cluster| cluster.pending_keys.is_some()),
            features: Feature::names(&Feature::ALL),
        })
    }

    /// Only a broker with the cluster key that is in force may offer signing keys.
    pub async fn consider_key_offer(&self, binding: &Binding, offer: Option<&KeyOffer>) {
        let snapshot = self.registry.snapshot();
        if let Some(cluster) = cluster_named_by(binding, &snapshot)
            && cluster.identity.key == binding.identity.key
        {
            let name = &binding.cluster;
            self.signing_keys.consider_offer(name, offer).await;
        }
    }

    pub fn changes(&self) -> JoinChanges {
        JoinChanges {
            registry: self.registry.changes(),
            drain: self.drain.changes(),
        }
    }

    async fn join_at_the_store(&self, binding: &Binding) -> Result<(), Refusal> {
        let cluster = &binding.cluster;
        let joining = self
            .registry
            .update_cluster(cluster, |record| record.join(binding, Timestamp::now()))
            .await?
            .map_err(|error| explain(binding, error))?;
        if joining == Joining::Introduced {
            let key = binding.identity.key;
            tracing::info!(%cluster, fingerprint = %key.fingerprint(), "introduced a cluster");
            let record = introduction_record(key, Some(binding));
            self.audit.record_allowed(record).await?;
        }
        Ok(())
    }

    /// Why brokers should choose another Port.
    fn fault_of_this_port(&self, view: &View) -> Option<Refusal> {
        let store_fault = self.registry.check_usable().err();
        let audit_fault = self.audit.check_writable().err();
        view.fault.clone().or(store_fault).or(audit_fault)
    }
}

/// Tells when [`Clusters::join`] may give another answer.
pub struct JoinChanges {
    registry: watch::Receiver<View>,
    drain: watch::Receiver<bool>,
}

impl JoinChanges {
    /// Call this just before `join`, which sees every change of the registry up to then.
    pub fn mark_seen(&mut self) {
        self.registry.mark_unchanged();
    }

    pub async fn wait(&mut self, last_answer: &Result<Joined, Refusal>) {
        // Time alone can make the Port's copy stale, or end a passing fault.
        let may_change_with_time = match last_answer {
            Ok(joined) => !joined.binding_unused,
            Err(refusal) => refusal.retry,
        };
        tokio::select! {
            _ = self.registry.changed() => {}
            _ = self.drain.changed() => {}
            () = sleep(CHECK_INTERVAL), if may_change_with_time => {}
        }
    }
}

/// Checks the binding's signature, and that it names the key which the peer proved in the TLS handshake.
pub fn open_binding(join: Join, peer: PublicKey) -> Result<Binding, Refusal> {
    match Binding::open(join.binding) {
        Ok(binding) if binding.identity.key == peer => return Ok(binding),
        Ok(_) => tracing::debug!(%peer, "a binding belongs to another cluster key"),
        // The error can quote the peer, so it is not logged.
        Err(_) => tracing::debug!(%peer, "a binding is damaged"),
    }
    Err(Reason::BindingInvalid.refuse(
        "the binding is damaged, or belongs to another cluster key",
        "Introduce the cluster again: cloudtaser-cli source introduce NAME --replace",
    ))
}

pub fn introduction_record(peer: PublicKey, binding: Option<&Binding>) -> Record {
    let mut record = Record::new(Event::Introduction);
    record.cluster = binding.map(|binding| binding.cluster.to_string());
    record.fingerprint = Some(peer.fingerprint());
    record
}

fn cluster_named_by<'a>(binding: &Binding, snapshot: &'a Snapshot) -> Option<&'a Cluster> {
    snapshot.clusters.get(&binding.cluster)?.cluster.as_ref()
}

/// Whether this very binding introduced the cluster that the registry has under its name.
fn is_in_force(binding: &Binding, snapshot: &Snapshot) -> bool {
    let Some(cluster) = cluster_named_by(binding, snapshot) else {
        return false;
    };
    cluster.introduced_by == binding.introduction_key
        && cluster.identity.key == binding.identity.key
}

fn explain(binding: &Binding, error: JoinError) -> Refusal {
    let name = &binding.cluster;
    let introduce_again = format!(
        "On the EU host, with --replace if {name} was introduced before: cloudtaser-cli source introduce {name}"
    );
    match error {
        JoinError::Expired(at) => {
            Reason::IntroductionExpired.refuse(format!("the introduction of {name} expired at {at:.0}"), introduce_again)
        }
        JoinError::Used(used_by) => Reason::IntroductionUsed.refuse(
            format!("the introduction of {name} was already used by the cluster with fingerprint {}", used_by.fingerprint()),
            format!(
                "Introduce each cluster under a name of its own. If that cluster should not be {name}, \
                 on the EU host: cloudtaser-cli source introduce {name} --replace"
            ),
        ),
        JoinError::Revoked => cluster_refusals::revoked(name),
        JoinError::Unknown => Reason::IntroductionUnknown.refuse(
            format!("the Port does not know this introduction of {name}: a later one may have replaced it"),
            introduce_again,
        ),
    }
}
