//! Admits a wrapper's request: it must be of a known kind, from an identified caller, and within its cluster's limits.

use std::sync::Arc;

use cloudtaser_protocol::wire::FetchRequest;
use cloudtaser_protocol::wire::fetch_request::Purpose;
use cloudtaser_protocol::{PublicKey, Reason, Refusal};
use jiff::Timestamp;

use super::caller::Caller;
use super::identify::{Verified, claimed_cluster, identify};
use crate::host_cluster::HostCluster;
use crate::limits::{ClusterLimits, ClusterPermit};
use crate::registry::RegistryCopy;

pub struct Callers {
    pub registry: Arc<RegistryCopy>,
    pub limits: Arc<ClusterLimits>,
    pub host_cluster: Arc<HostCluster>,
}

pub struct CallerCheck {
    /// What the audit record may say about the caller, whatever the outcome.
    pub verified: Verified,
    pub outcome: Result<Admitted, Refusal>,
}

pub struct Admitted {
    pub caller: Caller,
    pub permit: ClusterPermit,
}

impl Callers {
    /// `peer` is the key that the wrapper proved in the TLS handshake.
    pub async fn admit(&self, request: &FetchRequest, peer: PublicKey) -> CallerCheck {
        let cluster_read = self.read_cluster_if_unread(request).await;
        let mut verified = Verified::default();
        let identified = self.identify(request, peer, &mut verified);
        let outcome = match (cluster_read, identified) {
            (Ok(()), Ok(caller)) => self.count_against_cluster(caller),
            // If the cluster's record could not be read, that is the cause of any other refusal too.
            (Err(refusal), _) | (Ok(()), Err(refusal)) => Err(refusal),
        };
        CallerCheck { verified, outcome }
    }

    /// After a start the Port reads clusters in the background, and one that asks does not wait for its turn.
    async fn read_cluster_if_unread(&self, request: &FetchRequest) -> Result<(), Refusal> {
        if let Some(cluster) = claimed_cluster(request)
            && self.registry.is_unread(&cluster)
        {
            Box::pin(self.registry.refresh_cluster(&cluster)).await?;
        }
        Ok(())
    }

    fn identify(
        &self,
        request: &FetchRequest,
        peer: PublicKey,
        verified: &mut Verified,
    ) -> Result<Caller, Refusal> {
        if Purpose::try_from(request.purpose).is_err() {
            return Err(
                Reason::Malformed.refuse("the request is of a newer kind", "Upgrade the Port.")
            );
        }
        let view = self.registry.current();
        let identified = identify(request, &peer, &view.snapshot, Timestamp::now(), verified);
        // A stale copy can neither admit nor refuse a cluster. It still tells the audit record who asked.
        view.check_fresh()?;
        let caller = identified?;
        let name = &caller.identity.cluster;
        if let Some(cluster) = view
            .snapshot
            .clusters
            .get(name)
            .and_then(|record| record.cluster.as_ref())
        {
            self.host_cluster
                .check_is_another(name, &cluster.identity)?;
        }
        Ok(caller)
    }

    fn count_against_cluster(&self, caller: Caller) -> Result<Admitted, Refusal> {
        let permit = self.limits.admit(&caller.identity.cluster)?;
        Ok(Admitted { caller, permit })
    }
}
