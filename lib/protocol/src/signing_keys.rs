//! Names for a set of token-signing keys, taken over its exact text.

use aws_lc_rs::digest::{SHA256, digest};
use data_encoding::HEXLOWER;

/// For a person to compare. Whoever offers a set can also choose it, so this is not short.
pub fn fingerprint(key_set: &str) -> String {
    hash(key_set).chars().take(32).collect()
}

/// For keys that come with a new issuer. A Port fetches later keys from the issuer, so an approval has to cover both.
pub fn fingerprint_with_issuer(key_set: &str, issuer: &str) -> String {
    fingerprint(&format!("{}\n{issuer}", hash(key_set)))
}

/// Of the token that proves it.
pub fn audience(key_set: &str) -> String {
    format!("cloudtaser-signing-keys:{}", hash(key_set))
}

fn hash(key_set: &str) -> String {
    HEXLOWER.encode(digest(&SHA256, key_set.as_bytes()).as_ref())
}
