//! Introductions, bindings, keys and pod tokens, as text and from inside their checksum or signature.

use std::sync::LazyLock;

use aws_lc_rs::digest::{SHA256, digest};
use cloudtaser_protocol::introduction::{Binding, ClusterIdentity, Introduction};
use cloudtaser_protocol::{PublicKey, SecretKey, wire};
use data_encoding::{BASE32_NOPAD, BASE64URL_NOPAD};
use prost::Message;

use crate::signing_keys::key_set;

static KEY: LazyLock<SecretKey> = LazyLock::new(SecretKey::generate);

pub fn run(input: &[u8]) -> usize {
    let text = String::from_utf8_lossy(input);
    let summed = Vec::from_iter(
        input
            .iter()
            .chain(digest(&SHA256, input).as_ref().iter().take(5))
            .copied(),
    );
    crate::accepted([
        token(&text).is_some(),
        token(&format!("ct1-{}", BASE32_NOPAD.encode(&summed))).is_some(),
        Binding::from_text(&text).is_ok(),
        signed_binding(input).is_some(),
        text.parse::<PublicKey>()
            .inspect(|key| assert_eq!(key.to_string().parse(), Ok(*key)))
            .is_ok(),
        PublicKey::all_from_pem(&text).is_ok(),
        SecretKey::from_pem(&text).is_ok(),
        key_set_and_token(&text).is_some(),
    ])
}

fn token(text: &str) -> Option<()> {
    let token = Introduction::from_token(text).ok()?.to_token();
    assert_eq!(Introduction::from_token(&token).unwrap().to_token(), token);
    Some(())
}

fn signed_binding(input: &[u8]) -> Option<()> {
    let key = KEY.public().to_vec();
    let message = wire::Binding {
        introduction_key: key.clone(),
        cluster_key: key,
        ..Message::decode(input).ok()?
    };
    let payload = message.encode_to_vec();
    let signature = KEY.sign(&[b"cloudtaser binding v1\0", payload.as_slice()].concat());
    let binding = Binding::open(Some(wire::Signed { payload, signature })).ok()?;
    assert_eq!(Binding::from_text(&binding.to_text()), Ok(binding));
    Some(())
}

/// The first line is a key set, and the others are a token's parts. Nothing that was not signed may pass.
fn key_set_and_token(text: &str) -> Option<()> {
    let (keys, parts) = text.split_once('\n')?;
    let token = Vec::from_iter(
        parts
            .lines()
            .map(|part| BASE64URL_NOPAD.encode(part.as_bytes())),
    )
    .join(".");
    let cluster = ClusterIdentity {
        key: KEY.public(),
        issuer: "i".into(),
        signing_keys: keys.into(),
        operator: "o".into(),
    };
    let offer = wire::KeyOffer {
        key_set: keys.into(),
        proof: Some(token.into()),
    };
    let issuer = key_set::claimed_issuer(&offer).unwrap_or_default();
    assert!(
        key_set::are_the_same(keys, keys)
            && key_set::proved_at(&offer, &issuer, &cluster).is_none()
    );
    let cluster = cloudtaser_registry::Cluster::new(cluster, KEY.public(), Default::default());
    assert!(
        crate::pod_token::verify(
            offer.proof.as_ref(),
            "cloudtaser",
            &"prod".parse().unwrap(),
            &cluster
        )
        .is_err()
    );
    key_set::key_named(keys, Some("a"))?;
    assert!(key_set::has_key(keys, "a"));
    Some(())
}
