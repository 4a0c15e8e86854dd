//! Reads a cluster's JSON Web Key Set, and checks tokens against it. The libraries' errors can quote a token or a
//! peer's text, so none is logged.

use std::collections::BTreeSet;

use cloudtaser_protocol::introduction::ClusterIdentity;
use cloudtaser_protocol::limits::MAX_CLOCK_SKEW;
use cloudtaser_protocol::signing_keys;
use cloudtaser_protocol::wire::KeyOffer;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Validation};
use serde::Deserialize;
use serde_json::Value;

/// This is far above the length of a real one.
const MAX_ISSUER_BYTES: usize = 2048;
/// The fields that say which key it is. The others only describe it.
const IDENTIFYING_FIELDS: [&str; 7] = ["kid", "kty", "n", "e", "crv", "x", "y"];

#[derive(Deserialize)]
struct ProofClaims {
    iss: String,
    sub: String,
    iat: i64,
}

/// The issuer that the offer's token names, before any check.
pub fn claimed_issuer(offer: &KeyOffer) -> Option<String> {
    let proof = offer.proof.as_ref()?.expose();
    let Ok(token) = jsonwebtoken::dangerous::insecure_decode::<ProofClaims>(proof) else {
        tracing::debug!("the proof of a key offer is unreadable");
        return None;
    };
    if token.claims.iss.len() > MAX_ISSUER_BYTES {
        tracing::debug!("the issuer of a key offer is too long");
        return None;
    }
    Some(token.claims.iss)
}

/// When a key that the Port trusts signed for these keys and this issuer, if one did.
pub fn proved_at(offer: &KeyOffer, issuer: &str, cluster: &ClusterIdentity) -> Option<i64> {
    let proof = offer.proof.as_ref()?.expose();
    let Ok(header) = jsonwebtoken::decode_header(proof) else {
        tracing::debug!("the proof of a key offer has no readable header");
        return None;
    };
    let Some(key) = key_named(&cluster.signing_keys, header.kid.as_deref()) else {
        tracing::debug!("the proof of a key offer names no trusted key");
        return None;
    };
    let rules = validation_rules(&key, &[issuer], &signing_keys::audience(&offer.key_set));
    let Ok(token) = jsonwebtoken::decode::<ProofClaims>(proof, &key, &rules) else {
        tracing::debug!("the proof of a key offer is not valid");
        return None;
    };
    if token.claims.sub != cluster.operator {
        tracing::debug!("the proof of a key offer is not the operator's token");
        return None;
    }
    Some(token.claims.iat)
}

/// The rules for a token of the cluster's API server.
pub fn validation_rules(key: &DecodingKey, issuers: &[&str], audience: &str) -> Validation {
    // The algorithms come from the key, never from the token.
    let mut rules = Validation::new_for_family(key.family());
    rules.set_audience(&[audience]);
    rules.set_issuer(issuers);
    // Unless a claim is required, the library checks it only when it is there.
    rules.set_required_spec_claims(&["aud", "exp", "iss", "nbf"]);
    rules.validate_nbf = true;
    rules.leeway = MAX_CLOCK_SKEW.as_secs();
    rules
}

pub fn key_named(key_set: &str, id: Option<&str>) -> Option<DecodingKey> {
    // Only the named key is parsed, so that one of an unknown type does not spoil the set.
    let named = keys_in(key_set)
        .into_iter()
        .find(|key| key.get("kid").and_then(Value::as_str) == id)?;
    let Some(key) = parse_key(named) else {
        tracing::debug!("a signing key is damaged, or of an unknown type");
        return None;
    };
    // The set is public, so anyone could sign with a symmetric key from it.
    if key.family() == AlgorithmFamily::Hmac {
        tracing::debug!("ignored a symmetric signing key");
        return None;
    }
    Some(key)
}

pub fn has_key(key_set: &str, id: &str) -> bool {
    keys_in(key_set)
        .iter()
        .any(|key| key.get("kid").and_then(Value::as_str) == Some(id))
}

/// An issuer and its API server may order and describe the same keys differently.
pub fn are_the_same(one: &str, other: &str) -> bool {
    identities_in(one) == identities_in(other)
}

fn identities_in(key_set: &str) -> BTreeSet<[Option<String>; IDENTIFYING_FIELDS.len()]> {
    let identity =
        |key: &Value| IDENTIFYING_FIELDS.map(|field| key.get(field).map(Value::to_string));
    keys_in(key_set).iter().map(identity).collect()
}

fn parse_key(key: Value) -> Option<DecodingKey> {
    let Ok(jwk) = Jwk::deserialize(key) else {
        tracing::debug!("a signing key is left out, since it is no JWK");
        return None;
    };
    DecodingKey::from_jwk(&jwk)
        .inspect_err(|_| {
            tracing::debug!("a signing key is left out, since its numbers are unreadable")
        })
        .ok()
}

/// Text that is no key set has no keys.
fn keys_in(key_set: &str) -> Vec<Value> {
    #[derive(Deserialize)]
    struct KeySet {
        keys: Vec<Value>,
    }

    match serde_json::from_str::<KeySet>(key_set) {
        Ok(set) => set.keys,
        Err(_) => {
            tracing::debug!("a key set is unreadable");
            Vec::new()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_symmetric_key_in_the_set_is_never_used() {
        let set = r#"{"keys":[{"kty":"oct","kid":"a","k":"c2VjcmV0"},{"kty":"RSA","kid":"b","n":"AQAB","e":"AQAB"}]}"#;
        assert!(key_named(set, Some("a")).is_none());
        assert!(key_named(set, Some("b")).is_some());
    }
}
