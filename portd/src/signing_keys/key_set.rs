//! Reading a cluster's JSON Web Key Set, and checking tokens against it.

use std::collections::BTreeSet;

use cloudtaser_protocol::introduction::ClusterIdentity;
use cloudtaser_protocol::limits::MAX_CLOCK_SKEW;
use cloudtaser_protocol::signing_keys;
use cloudtaser_protocol::wire::KeyOffer;
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Validation};
use serde::Deserialize;
use serde_json::Value;

/// Far above a real one.
const MAX_ISSUER_BYTES: usize = 2048;

#[derive(Deserialize)]
struct ProofClaims {
    iss: String,
    sub: String,
    iat: i64,
}

/// The issuer that the offer's token names. Nothing is checked.
pub fn claimed_issuer(offer: &KeyOffer) -> Option<String> {
    let token =
        jsonwebtoken::dangerous::insecure_decode::<ProofClaims>(offer.proof.as_ref()?.expose())
            .ok()?;
    Some(token.claims.iss).filter(|issuer| issuer.len() <= MAX_ISSUER_BYTES)
}

/// When a key that the Port trusts signed for these keys and this issuer, if one did.
pub fn proved_at(offer: &KeyOffer, issuer: &str, cluster: &ClusterIdentity) -> Option<i64> {
    let token = offer.proof.as_ref()?.expose();
    let key = key_named(
        &cluster.signing_keys,
        jsonwebtoken::decode_header(token).ok()?.kid.as_deref(),
    )?;
    let rules = rules(&key, &[issuer], &signing_keys::audience(&offer.key_set));
    let claims = jsonwebtoken::decode::<ProofClaims>(token, &key, &rules)
        .ok()?
        .claims;
    (claims.sub == cluster.operator).then_some(claims.iat)
}

/// For a token of the cluster's API server.
pub fn rules(key: &DecodingKey, issuers: &[&str], audience: &str) -> Validation {
    // The algorithms come from the key, never from the token.
    let mut rules = Validation::new_for_family(key.family());
    rules.set_audience(&[audience]);
    rules.set_issuer(issuers);
    // Unless required, a claim is only checked when it is there.
    rules.set_required_spec_claims(&["aud", "exp", "iss", "nbf"]);
    rules.validate_nbf = true;
    rules.leeway = MAX_CLOCK_SKEW.as_secs();
    rules
}

pub fn key_named(key_set: &str, id: Option<&str>) -> Option<DecodingKey> {
    // Keys are read one by one, so that one of an unknown type does not spoil the set.
    let key = keys_in(key_set)
        .into_iter()
        .find(|key| key.get("kid").and_then(Value::as_str) == id)?;
    let key = DecodingKey::from_jwk(&Jwk::deserialize(key).ok()?).ok()?;
    // The set is public, so anyone could sign with a symmetric key from it.
    (key.family() != AlgorithmFamily::Hmac).then_some(key)
}

fn keys_in(key_set: &str) -> Vec<Value> {
    #[derive(Deserialize)]
    struct Set {
        keys: Vec<Value>,
    }

    serde_json::from_str::<Set>(key_set)
        .map(|set| set.keys)
        .unwrap_or_default()
}

/// An issuer and its API server may order and describe the same keys differently.
pub fn are_the_same(one: &str, other: &str) -> bool {
    let essence = |key: &Value| {
        ["kid", "kty", "n", "e", "crv", "x", "y"].map(|part| key.get(part).map(Value::to_string))
    };
    let [one, other] =
        [one, other].map(|set| BTreeSet::from_iter(keys_in(set).iter().map(essence)));
    one == other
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
