//! Checks a request's voucher and pod token against a copy of the registry. It does no I/O.

use cloudtaser_audit::Container;
use cloudtaser_protocol::text::clipped;
use cloudtaser_protocol::voucher::{self, Unverified};
use cloudtaser_protocol::wire::fetch_request::Purpose;
use cloudtaser_protocol::wire::{Claim, FetchRequest, Voucher};
use cloudtaser_protocol::{
    Label, POD_TOKEN_AUDIENCE, PublicKey, Reason, Refusal, RoleName, Workload, node,
};
use cloudtaser_registry::{Cluster, Snapshot};
use jiff::Timestamp;

use super::caller::Caller;
use super::identity::Identity;
use super::pod_token::{self, PodClaims};
use crate::cluster_refusals;

/// The most that an audit record keeps of each name in a voucher.
const MAX_RECORDED_NAME_BYTES: usize = 512;

/// What the checks had established when they ended, so that a refused replay shows whose voucher it was.
#[derive(Default)]
pub struct Verified {
    /// This and the container are known once the voucher's signature holds.
    pub cluster: Option<Label>,
    pub container: Option<Container>,
    /// In a node's voucher for a volume.
    pub claim: Option<Claim>,
    /// This is known once the pod token agrees with the voucher.
    pub role: Option<RoleName>,
}

struct KnownCluster<'a> {
    name: &'a Label,
    cluster: &'a Cluster,
    revocations: u32,
}

/// Fills in `verified` as the checks pass. `now` is for the voucher: the JWT library reads the clock itself.
pub fn identify(
    request: &FetchRequest,
    peer: &PublicKey,
    snapshot: &Snapshot,
    now: Timestamp,
    verified: &mut Verified,
) -> Result<Caller, Refusal> {
    let unverified = Unverified::read(request.voucher.as_ref())?;
    let known = find_cluster(unverified.claimed_cluster(), snapshot)?;
    let voucher = unverified.verify(&known.cluster.identity.key)?;
    verified.cluster = Some(known.name.clone());
    verified.container = Some(container_of(&voucher));
    verified.claim.clone_from(&voucher.claim);
    voucher::check_use(&voucher, peer, now.as_second())?;

    let asker = pod_token::verify(
        request.pod_token.as_ref(),
        POD_TOKEN_AUDIENCE,
        known.name,
        known.cluster,
    )?;
    let is_from_a_node = !voucher.node.is_empty();
    check_purpose(&voucher, request.purpose())?;
    let pod = if is_from_a_node {
        let pod = pod_token::verify(
            request.for_pod_token.as_ref(),
            node::TOKEN_AUDIENCE,
            known.name,
            known.cluster,
        )?;
        check_is_pods_node(&asker, &pod, &voucher.node, known.cluster)?;
        pod
    } else {
        asker
    };
    check_same_pod(&voucher, &pod)?;
    let workload = Workload::new(&pod.namespace, &pod.service_account.name)
        .map_err(|error| Reason::PodTokenInvalid.refuse(error, ""))?;
    let role = requested_role(request, &workload)?;
    verified.role = Some(role.clone());

    let caller = Caller {
        identity: Identity {
            cluster: known.name.clone(),
            workload,
            role,
            image: voucher.image,
            enforced: voucher.enforced,
        },
        cluster_key: known.cluster.identity.key,
        revocations: known.revocations,
        pod_uid: voucher.pod_uid,
        container: voucher.container,
        pull: voucher.pull,
        claim: voucher.claim,
    };
    caller.check_admitted(snapshot)?;
    Ok(caller)
}

/// The cluster that the voucher names, before any check. [`identify`] refuses a request that has none, and says why.
pub fn claimed_cluster(request: &FetchRequest) -> Option<Label> {
    let unverified = Unverified::read(request.voucher.as_ref()).ok()?;
    unverified.claimed_cluster().parse().ok()
}

fn find_cluster<'a>(claimed: &str, snapshot: &'a Snapshot) -> Result<KnownCluster<'a>, Refusal> {
    let Ok(name) = claimed.parse::<Label>() else {
        return Err(cluster_refusals::unknown(claimed));
    };
    let Some((name, record)) = snapshot.clusters.get_key_value(&name) else {
        return Err(cluster_refusals::unknown(claimed));
    };
    match &record.cluster {
        Some(cluster) => Ok(KnownCluster {
            name,
            cluster,
            revocations: record.revocations(),
        }),
        None if record.revocation.is_some() => Err(cluster_refusals::revoked(name)),
        None => Err(cluster_refusals::unknown(claimed)),
    }
}

fn container_of(voucher: &Voucher) -> Container {
    let shortened = |name: &str| clipped(name, MAX_RECORDED_NAME_BYTES).into_owned();
    Container {
        namespace: shortened(&voucher.namespace),
        service_account: shortened(&voucher.service_account),
        pod: shortened(&voucher.pod),
        pod_uid: shortened(&voucher.pod_uid),
        container: shortened(&voucher.container),
        image: shortened(&voucher.image),
        enforced: voucher.enforced,
        exec: voucher.exec,
        node: shortened(&voucher.node),
    }
}

fn check_purpose(voucher: &Voucher, purpose: Purpose) -> Result<(), Refusal> {
    let is_pull = purpose == Purpose::Pull;
    let is_volume = purpose == Purpose::Volume;
    let is_from_a_node = !voucher.node.is_empty();
    if is_from_a_node == (is_pull || is_volume)
        && voucher.pull.is_some() == is_pull
        && voucher.claim.is_some() == is_volume
    {
        return Ok(());
    }
    Err(Reason::VoucherInvalid.refuse(
        "a pull or a volume takes a node's voucher for it, which is good for nothing else",
        "",
    ))
}

/// The API server has put each pod's node into its token.
fn check_is_pods_node(
    asker: &PodClaims,
    pod: &PodClaims,
    node: &str,
    cluster: &Cluster,
) -> Result<(), Refusal> {
    let subject = format!(
        "system:serviceaccount:{}:{}",
        asker.namespace, asker.service_account.name
    );
    let is_on_the_node =
        |claims: &PodClaims| claims.node.as_ref().is_some_and(|own| own.name == node);
    if subject == node::service_subject(&cluster.identity.operator)
        && is_on_the_node(asker)
        && is_on_the_node(pod)
    {
        return Ok(());
    }
    Err(Reason::OtherNode.refuse(
        "the request does not come from the node service of the pod's own node",
        "",
    ))
}

fn check_same_pod(voucher: &Voucher, token: &PodClaims) -> Result<(), Refusal> {
    let is_same_pod = voucher.namespace == token.namespace
        && voucher.service_account == token.service_account.name
        && voucher.pod == token.pod.name
        && voucher.pod_uid == token.pod.uid;
    if !is_same_pod {
        return Err(Reason::VoucherInvalid.refuse(
            "the voucher and the pod token name different pods",
            "Send the token that the broker vouched for.",
        ));
    }
    Ok(())
}

fn requested_role(request: &FetchRequest, workload: &Workload) -> Result<RoleName, Refusal> {
    if request.role.is_empty() {
        return Ok(workload.default_role());
    }
    let role = request.role.parse();
    role.map_err(|error| Reason::Malformed.refuse(format!("the role {error}"), ""))
}

#[cfg(test)]
mod tests {
    use cloudtaser_protocol::introduction::ClusterIdentity;
    use cloudtaser_protocol::{POD_TOKEN_AUDIENCE, SecretKey};
    use cloudtaser_registry::{ClusterRecord, RecordName, RegistryError};
    use data_encoding::BASE64URL_NOPAD;
    use jiff::SignedDuration;
    use jsonwebtoken::{Algorithm, EncodingKey, Header};
    use serde_json::{Value, json};

    use super::*;

    /// A request that passes, in pieces that a test can spoil.
    struct Case {
        voucher: Voucher,
        voucher_signer: SecretKey,
        claims: Value,
        token_signer: SecretKey,
        key_id: &'static str,
        role: &'static str,
        peer: PublicKey,
        snapshot: Snapshot,
        now: Timestamp,
    }

    fn prod() -> Label {
        "prod".parse().unwrap()
    }

    impl Case {
        fn new() -> Self {
            let now = Timestamp::now();
            let peer = SecretKey::generate().public();
            let voucher_signer = SecretKey::generate();
            let token_signer = SecretKey::generate();
            let x = BASE64URL_NOPAD.encode(&token_signer.public().to_vec());
            let keys = json!({ "keys": [{ "kty": "OKP", "crv": "Ed25519", "kid": "a", "x": x }] });
            let identity = ClusterIdentity {
                key: voucher_signer.public(),
                issuer: "issuer".into(),
                signing_keys: keys.to_string(),
                operator: String::new(),
            };
            let record = ClusterRecord {
                cluster: Some(Cluster::new(identity, SecretKey::generate().public(), now)),
                ..ClusterRecord::default()
            };
            let mut snapshot = Snapshot::default();
            snapshot.clusters.insert(prod(), record);
            let voucher = Voucher {
                wrapper_key: peer.to_vec(),
                cluster: "prod".into(),
                namespace: "shop".into(),
                service_account: "api".into(),
                pod: "api-0".into(),
                pod_uid: "1234".into(),
                issued_at: now.as_second(),
                expires_at: now.as_second() + 120,
                ..Voucher::default()
            };
            let claims = json!({
                "iss": "issuer",
                "aud": POD_TOKEN_AUDIENCE,
                "nbf": now.as_second(),
                "exp": now.as_second() + 600,
                "kubernetes.io": {
                    "namespace": "shop",
                    "serviceaccount": { "name": "api", "uid": "1" },
                    "pod": { "name": "api-0", "uid": "1234" },
                },
            });
            Self {
                voucher,
                voucher_signer,
                claims,
                token_signer,
                key_id: "a",
                role: "",
                peer,
                snapshot,
                now,
            }
        }

        fn record(&mut self) -> &mut ClusterRecord {
            self.snapshot.clusters.get_mut(&prod()).unwrap()
        }

        fn cluster(&mut self) -> &mut Cluster {
            self.record().cluster.as_mut().unwrap()
        }

        fn identify(&self, verified: &mut Verified) -> Result<Caller, Refusal> {
            let mut header = Header::new(Algorithm::EdDSA);
            header.kid = Some(self.key_id.into());
            let key = EncodingKey::from_ed_der(self.token_signer.to_der().unwrap().expose());
            let token = jsonwebtoken::encode(&header, &self.claims, &key).unwrap();
            let request = FetchRequest {
                voucher: Some(voucher::sign(&self.voucher, &self.voucher_signer)),
                pod_token: Some(token.into()),
                role: self.role.into(),
                ..FetchRequest::default()
            };
            identify(&request, &self.peer, &self.snapshot, self.now, verified)
        }
    }

    fn refusal_after(spoil: impl FnOnce(&mut Case)) -> Option<Reason> {
        let mut case = Case::new();
        spoil(&mut case);
        let refusal = case.identify(&mut Verified::default()).err();
        refusal.map(|refusal| refusal.reason())
    }

    #[track_caller]
    fn assert_refused(reason: Reason, spoil: impl FnOnce(&mut Case)) {
        assert_eq!(refusal_after(spoil), Some(reason));
    }

    #[test]
    fn a_caller_has_its_workloads_role_unless_it_names_another() {
        let mut case = Case::new();
        let role = |case: &Case| {
            let caller = case.identify(&mut Verified::default()).unwrap();
            caller.identity.role.to_string()
        };
        assert_eq!(role(&case), "shop.api");
        case.role = "billing";
        assert_eq!(role(&case), "billing");
        assert_refused(Reason::Malformed, |case| case.role = "../port");
    }

    #[test]
    fn a_voucher_counts_only_from_its_cluster_for_its_key_and_in_its_time() {
        assert_refused(Reason::UnknownCluster, |case| {
            case.voucher.cluster = "test".into()
        });
        assert_refused(Reason::VoucherInvalid, |case| {
            case.voucher_signer = SecretKey::generate()
        });
        assert_refused(Reason::VoucherInvalid, |case| {
            case.peer = SecretKey::generate().public()
        });
        assert_eq!(
            refusal_after(|case| case.now += SignedDuration::from_secs(180)),
            None
        );
        assert_refused(Reason::ClockSkew, |case| {
            case.now += SignedDuration::from_secs(181)
        });
    }

    #[test]
    fn the_voucher_and_the_token_must_agree_on_every_name() {
        assert_refused(Reason::VoucherInvalid, |case| {
            case.voucher.namespace.push('x')
        });
        assert_refused(Reason::VoucherInvalid, |case| {
            case.voucher.service_account.push('x')
        });
        assert_refused(Reason::VoucherInvalid, |case| case.voucher.pod.push('x'));
        assert_refused(Reason::VoucherInvalid, |case| {
            case.voucher.pod_uid.push('x')
        });
    }

    #[test]
    fn a_token_counts_only_from_its_api_server_for_a_pod_and_in_its_time() {
        let invalid = Reason::PodTokenInvalid;
        assert_refused(invalid, |case| case.token_signer = SecretKey::generate());
        assert_refused(invalid, |case| case.claims["aud"] = json!("other"));
        assert_refused(invalid, |case| case.claims["exp"] = json!(1000));
        assert_refused(invalid, |case| {
            case.claims["kubernetes.io"]["pod"] = Value::Null
        });
        assert_refused(Reason::ClockSkew, |case| {
            case.claims["nbf"] = case.claims["exp"].clone()
        });
        assert_refused(Reason::SigningKeyUnknown, |case| case.key_id = "b");
        assert_refused(Reason::SigningKeyUnknown, |case| {
            case.claims["iss"] = json!("other")
        });
        let of_previous_issuer = refusal_after(|case| {
            case.claims["iss"] = json!("other");
            case.cluster().previous_issuer = Some("other".into());
        });
        assert_eq!(of_previous_issuer, None);
    }

    #[test]
    fn a_refusal_names_the_container_only_if_its_cluster_signed_the_voucher() {
        let mut replayed = Case::new();
        replayed.peer = SecretKey::generate().public();
        let mut verified = Verified::default();
        assert!(replayed.identify(&mut verified).is_err());
        assert_eq!(verified.container.unwrap().pod, "api-0");
        assert_eq!((verified.cluster, verified.role), (Some(prod()), None));

        let mut forged = Case::new();
        forged.voucher_signer = SecretKey::generate();
        let mut verified = Verified::default();
        assert!(forged.identify(&mut verified).is_err());
        assert!(verified.cluster.is_none() && verified.container.is_none());
    }

    #[test]
    fn a_caller_is_refused_once_its_cluster_is_cut_off() {
        let later_refusal = |change: fn(&mut Case)| {
            let mut case = Case::new();
            let caller = case.identify(&mut Verified::default()).unwrap();
            change(&mut case);
            caller.check_admitted(&case.snapshot).unwrap_err().reason()
        };
        let suspend = |case: &mut Case| case.record().suspended_at = Some(Timestamp::now());
        assert_eq!(later_refusal(suspend), Reason::ClusterSuspended);
        assert_refused(Reason::ClusterSuspended, suspend);

        let revoke_and_introduce_again = |case: &mut Case| {
            let revocation = json!({ "key": null, "at": case.now, "number": 1 });
            case.record().revocation = serde_json::from_value(revocation).unwrap();
        };
        assert_eq!(
            later_refusal(revoke_and_introduce_again),
            Reason::ClusterRevoked
        );

        let replace =
            |case: &mut Case| case.cluster().identity.key = SecretKey::generate().public();
        assert_eq!(later_refusal(replace), Reason::UnknownCluster);

        let damage = |case: &mut Case| {
            let error = RegistryError::Damaged("clusters/prod".into());
            case.snapshot
                .unreadable
                .insert(RecordName::Cluster(prod()), error);
        };
        assert_eq!(later_refusal(damage), Reason::StoreReplyInvalid);
    }
}
