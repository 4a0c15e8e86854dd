//! Checks a pod token against its cluster's signing keys in the registry. The cluster is not called.

use cloudtaser_protocol::{Label, POD_TOKEN_AUDIENCE, Reason, Refusal, Secret};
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
    pub serviceaccount: Object,
    pub pod: Object,
}

#[derive(Deserialize)]
pub struct Object {
    pub name: String,
    pub uid: String,
}

pub fn verify(
    token: Option<&Secret>,
    name: &Label,
    cluster: &Cluster,
) -> Result<PodClaims, Refusal> {
    let refuse = Refusal::bad_pod_token;
    let not_followed_yet = |why: &str| {
        Reason::SigningKeyUnknown.refuse(
            format!("the pod token {why} that the Port has for {name}"),
            "If this lasts, see the condition SigningKeysTrusted: kubectl describe cloudtaserlinks",
        )
    };
    let token = token
        .map(Secret::expose)
        .filter(|token| !token.is_empty())
        .ok_or_else(|| refuse("is missing"))?;
    let header = jsonwebtoken::decode_header(token).map_err(|_| refuse("is not a JWT"))?;
    let key = key_set::key_named(&cluster.identity.signing_keys, header.kid.as_deref())
        .ok_or_else(|| not_followed_yet("is signed by none of the keys"))?;
    let issuers = Vec::from_iter(
        [&cluster.identity.issuer]
            .into_iter()
            .chain(&cluster.previous_issuer)
            .map(String::as_str),
    );
    let rules = key_set::rules(&key, &issuers, POD_TOKEN_AUDIENCE);
    match jsonwebtoken::decode::<Claims>(token, &key, &rules).map_err(|error| error.into_kind()) {
        Ok(token) => Ok(token.claims.kubernetes),
        Err(ErrorKind::ExpiredSignature) => Err(refuse("has expired")),
        Err(ErrorKind::ImmatureSignature) => Err(Reason::ClockSkew.refuse(
            "the pod token is not valid yet: the API server's clock is ahead of the Port's",
            "Set both clocks by NTP.",
        )),
        Err(ErrorKind::InvalidAudience) => Err(refuse("has the wrong audience")),
        Err(ErrorKind::InvalidIssuer) => Err(not_followed_yet("has another issuer than the one")),
        Err(ErrorKind::Json(_) | ErrorKind::MissingRequiredClaim(_)) => {
            Err(refuse("is not bound to a pod"))
        }
        Err(_) => Err(refuse("has a wrong signature")),
    }
}
