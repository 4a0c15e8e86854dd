//! Checks a pod token against its cluster's signing keys in the registry. The Port does not call the cluster.

use cloudtaser_protocol::{Label, Reason, Refusal, Secret};
use cloudtaser_registry::Cluster;
use jsonwebtoken::errors::ErrorKind;
use serde::Deserialize;

use crate::signing_keys::key_set;

#[derive(Deserialize)]
struct Claims {
    #[serde(rename = "kubernetes.io")]
    kubernetes: PodClaims,
}

#[derive(Deserialize)]
pub struct PodClaims {
    pub namespace: String,
    #[serde(rename = "serviceaccount")]
    pub service_account: ObjectReference,
    pub pod: ObjectReference,
    /// A pod that is not scheduled has none.
    pub node: Option<NodeReference>,
}

#[derive(Deserialize)]
pub struct ObjectReference {
    pub name: String,
    pub uid: String,
}

#[derive(Deserialize)]
pub struct NodeReference {
    pub name: String,
}

pub fn verify(
    token: Option<&Secret>,
    audience: &str,
    name: &Label,
    cluster: &Cluster,
) -> Result<PodClaims, Refusal> {
    let token = token.map(Secret::expose).unwrap_or_default();
    if token.is_empty() {
        return Err(Refusal::bad_pod_token("is missing"));
    }
    // The library's errors can quote the token, so they are neither logged nor passed on.
    let Ok(header) = jsonwebtoken::decode_header(token) else {
        return Err(Refusal::bad_pod_token("is not a JWT"));
    };
    let Some(key) = key_set::key_named(&cluster.identity.signing_keys, header.kid.as_deref())
    else {
        return Err(unknown_signer("is signed by none of the keys", name));
    };
    let mut issuers = vec![cluster.identity.issuer.as_str()];
    issuers.extend(cluster.previous_issuer.as_deref());
    let rules = key_set::validation_rules(&key, &issuers, audience);
    match jsonwebtoken::decode::<Claims>(token, &key, &rules) {
        Ok(token) => Ok(token.claims.kubernetes),
        Err(error) => Err(explain(error.kind(), name)),
    }
}

fn explain(error: &ErrorKind, cluster: &Label) -> Refusal {
    match error {
        ErrorKind::ExpiredSignature => Refusal::bad_pod_token("has expired"),
        ErrorKind::ImmatureSignature => Reason::ClockSkew.refuse(
            "the pod token is not valid yet: the API server's clock is ahead of the Port's",
            "Set both clocks by NTP.",
        ),
        ErrorKind::InvalidAudience => Refusal::bad_pod_token("has the wrong audience"),
        ErrorKind::InvalidIssuer => unknown_signer("has another issuer than the one", cluster),
        ErrorKind::Json(_) | ErrorKind::MissingRequiredClaim(_) => {
            Refusal::bad_pod_token("is not bound to a pod")
        }
        _ => Refusal::bad_pod_token("has a wrong signature"),
    }
}

/// The cluster may have new keys or a new issuer, which the Port has not followed yet.
fn unknown_signer(why: &str, cluster: &Label) -> Refusal {
    Reason::SigningKeyUnknown.refuse(
        format!("the pod token {why} that the Port has for {cluster}"),
        "If this lasts, see the condition SigningKeysTrusted: kubectl describe cloudtaserlinks",
    )
}
