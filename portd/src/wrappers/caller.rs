//! Who asks. Two signers must agree: the broker, by the voucher, and the API server, by the pod token.

use cloudtaser_audit::{Container, Record};
use cloudtaser_protocol::text::clipped;
use cloudtaser_protocol::ticket::Holder;
use cloudtaser_protocol::wire::FetchRequest;
use cloudtaser_protocol::{
    Label, PublicKey, Reason, Refusal, RoleName, SecretKey, Workload, voucher,
};
use cloudtaser_registry::Snapshot;
use cloudtaser_store::{Asker, LoginError, Store, Token, WorkloadClaims};
use jiff::Timestamp;

use super::pod_token;
use crate::standing;

pub struct Caller {
    pub identity: Identity,
    cluster_key: PublicKey,
    revocations: u32,
    pod_uid: String,
    container: String,
}

/// All that the store's answer depends on. The replicas of a workload share one.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    pub cluster: Label,
    pub workload: Workload,
    pub role: RoleName,
    pub image: String,
    pub enforced: bool,
}

impl Caller {
    pub fn holder(&self) -> Holder<'_> {
        let Self {
            identity,
            revocations,
            pod_uid,
            container,
            ..
        } = self;
        Holder {
            cluster: identity.cluster.as_str(),
            revocations: *revocations,
            pod_uid,
            container,
        }
    }

    /// Whether the registry, as it is now, still lets this caller's cluster in.
    pub fn check_standing(&self, registry: &Snapshot) -> Result<(), Refusal> {
        let name = &self.identity.cluster;
        standing::check_readable(name, registry)?;
        match registry.clusters.get(name) {
            Some(record) if record.revocations() != self.revocations => {
                Err(standing::revoked(name))
            }
            Some(record) if record.suspended_at.is_some() => Err(standing::suspended(name)),
            Some(record)
                if record
                    .cluster
                    .as_ref()
                    .is_some_and(|it| it.identity.key == self.cluster_key) =>
            {
                Ok(())
            }
            _ => Err(standing::unknown(name.as_str())),
        }
    }
}

impl Identity {
    pub fn under(&self, role: RoleName) -> Self {
        Self {
            role,
            ..self.clone()
        }
    }

    /// The role that a mark or a lease names, where an empty name is this one's own.
    pub fn under_shared(&self, role: &str) -> Self {
        role.parse()
            .map_or_else(|_| self.clone(), |shared| self.under(shared))
    }

    /// With its own share of the store's queues.
    pub fn at(&self, store: &Store) -> Store {
        store.on_behalf_of(Asker::Workload(self.cluster.clone(), self.workload.clone()))
    }

    pub async fn login(&self, store: &Store, key: &SecretKey) -> Result<Token, LoginError> {
        let Self {
            cluster,
            workload,
            role,
            image,
            enforced,
        } = self;
        store
            .login_as_workload(
                key,
                role,
                &WorkloadClaims {
                    cluster,
                    workload,
                    image,
                    enforced: *enforced,
                },
            )
            .await
    }
}

/// Nothing is checked.
pub fn claimed_cluster(request: &FetchRequest) -> Option<Label> {
    voucher::Unverified::read(request.voucher.as_ref())
        .ok()?
        .claimed_cluster()
        .parse()
        .ok()
}

/// Fills in `record` as soon as the voucher's signature holds, so that a refused replay shows whose voucher it was.
pub fn identify(
    request: &FetchRequest,
    peer: &PublicKey,
    registry: &Snapshot,
    record: &mut Record,
) -> Result<Caller, Refusal> {
    let unverified = voucher::Unverified::read(request.voucher.as_ref())?;
    let claimed = unverified.claimed_cluster();
    let (name, known) = claimed
        .parse()
        .ok()
        .and_then(|name: Label| registry.clusters.get_key_value(&name))
        .ok_or_else(|| standing::unknown(claimed))?;
    let Some(cluster) = &known.cluster else {
        return Err(if known.revocation.is_some() {
            standing::revoked(name)
        } else {
            standing::unknown(claimed)
        });
    };
    let voucher = unverified.verify(&cluster.identity.key)?;
    let short = |text: &str| clipped(text, 512).into_owned();
    record.cluster = Some(name.to_string());
    record.container = Some(Container {
        namespace: short(&voucher.namespace),
        service_account: short(&voucher.service_account),
        pod: short(&voucher.pod),
        pod_uid: short(&voucher.pod_uid),
        container: short(&voucher.container),
        image: short(&voucher.image),
        enforced: voucher.enforced,
    });
    voucher::check_use(&voucher, peer, Timestamp::now().as_second())?;

    let pod = pod_token::verify(request.pod_token.as_ref(), name, cluster)?;
    let vouched = [
        &voucher.namespace,
        &voucher.service_account,
        &voucher.pod,
        &voucher.pod_uid,
    ];
    if vouched
        != [
            &pod.namespace,
            &pod.serviceaccount.name,
            &pod.pod.name,
            &pod.pod.uid,
        ]
    {
        let message = "the voucher and the pod token name different pods";
        return Err(
            Reason::VoucherInvalid.refuse(message, "Send the token that the broker vouched for.")
        );
    }
    let workload = Workload::new(&pod.namespace, &pod.serviceaccount.name);
    let workload = workload.map_err(|error| Reason::PodTokenInvalid.refuse(error, ""))?;
    let role = match request.role.as_str() {
        "" => workload.default_role(),
        role => role
            .parse()
            .map_err(|error| Reason::Malformed.refuse(format!("the role {error}"), ""))?,
    };
    record.role = Some(role.to_string());
    let identity = Identity {
        cluster: name.clone(),
        workload,
        role,
        image: voucher.image,
        enforced: voucher.enforced,
    };
    let (cluster_key, revocations) = (cluster.identity.key, known.revocations());
    let caller = Caller {
        identity,
        cluster_key,
        revocations,
        pod_uid: voucher.pod_uid,
        container: voucher.container,
    };
    caller.check_standing(registry).map(|()| caller)
}
