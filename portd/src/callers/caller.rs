//! A container that has been identified, and whether its cluster is still let in.

use cloudtaser_protocol::ticket::TicketHolder;
use cloudtaser_protocol::wire::{Claim, Pull};
use cloudtaser_protocol::{PublicKey, Refusal};
use cloudtaser_registry::Snapshot;

use super::identity::Identity;
use crate::cluster_refusals;
use crate::registry::RegistryCopy;

pub struct Caller {
    pub identity: Identity,
    /// Where a node asks for the container, one of these two is all that it may ask for.
    pub pull: Option<Pull>,
    pub claim: Option<Claim>,
    /// The key that signed the voucher.
    pub(super) cluster_key: PublicKey,
    /// How often the cluster's name had been revoked when the Port identified this caller.
    pub(super) revocations: u32,
    pub(super) pod_uid: String,
    pub(super) container: String,
}

impl Caller {
    /// Whom this caller's tickets are bound to.
    pub fn holder(&self) -> TicketHolder<'_> {
        TicketHolder {
            cluster: self.identity.cluster.as_str(),
            revocations: self.revocations,
            pod_uid: &self.pod_uid,
            container: &self.container,
        }
    }

    /// Checks that this copy of the registry lets the caller's cluster in.
    pub fn check_admitted(&self, snapshot: &Snapshot) -> Result<(), Refusal> {
        let name = &self.identity.cluster;
        cluster_refusals::check_record_is_readable(name, snapshot)?;
        let Some(record) = snapshot.clusters.get(name) else {
            return Err(cluster_refusals::unknown(name.as_str()));
        };
        if record.revocations() != self.revocations {
            return Err(cluster_refusals::revoked(name));
        }
        if record.suspended_at.is_some() {
            return Err(cluster_refusals::suspended(name));
        }
        match &record.cluster {
            Some(cluster) if cluster.identity.key == self.cluster_key => Ok(()),
            _ => Err(cluster_refusals::unknown(name.as_str())),
        }
    }

    /// Checks the same against the cluster's record as it was in the store a moment ago.
    pub async fn confirm_admitted(&self, registry: &RegistryCopy) -> Result<(), Refusal> {
        Box::pin(registry.refresh_cluster(&self.identity.cluster)).await?;
        self.check_admitted(&registry.snapshot())
    }

    /// Returns once the registry does not let the caller's cluster in.
    pub async fn wait_until_refused(&self, registry: &RegistryCopy) -> Refusal {
        let mut changes = registry.changes();
        loop {
            if let Err(refusal) = self.check_admitted(&changes.borrow_and_update().snapshot) {
                return refusal;
            }
            // This cannot fail, since `registry` holds the sender.
            _ = changes.changed().await;
        }
    }
}
