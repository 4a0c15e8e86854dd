//! Keeps an offer of the API server's signing keys at hand. An API server publishes a key before it signs with it,
//! and the token that is made in between proves the new set by the old.

use std::time::{Duration, Instant};

use cloudtaser_kube_api::{
    CallError, DISCOVERY, OPERATOR_ACCOUNT, SIGNING_KEYS, call, public_document,
};
use cloudtaser_protocol::wire::KeyOffer;
use cloudtaser_protocol::{Label, signing_keys};
use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::time::sleep;

const INTERVAL: Duration = Duration::from_secs(5);
/// A proof outlasts an outage of half this, and is then made again. It opens nothing: its audience is the set.
const PROOF_SECONDS: i64 = 24 * 3600;

/// What an administrator approves.
pub fn fingerprint(offer: &KeyOffer, issuer: &str, issuer_at_introduction: Option<&str>) -> String {
    if issuer_at_introduction.is_none_or(|introduced| introduced == issuer) {
        signing_keys::fingerprint(&offer.key_set)
    } else {
        signing_keys::fingerprint_with_issuer(&offer.key_set, issuer)
    }
}

/// `issuer` is the one that the offer's token names.
pub async fn keep(
    api: Client,
    namespace: Label,
    offer: watch::Sender<Option<KeyOffer>>,
    issuer: watch::Sender<String>,
) {
    let (mut was_failing, mut proved_at) = (false, Instant::now());
    loop {
        let fault = renew(&api, &namespace, &offer, &issuer, &mut proved_at)
            .await
            .err();
        if let Some(fault) = fault.as_ref().filter(|_| !was_failing) {
            tracing::warn!("cannot offer the API server's signing keys to the Ports: {fault}");
        }
        was_failing = fault.is_some();
        sleep(INTERVAL).await;
    }
}

async fn renew(
    api: &Client,
    namespace: &Label,
    offer: &watch::Sender<Option<KeyOffer>>,
    issuer: &watch::Sender<String>,
    proved_at: &mut Instant,
) -> Result<(), CallError> {
    let key_set = public_document(api, SIGNING_KEYS).await?.to_string();
    let is_young = proved_at.elapsed().as_secs() < PROOF_SECONDS.unsigned_abs() / 2;
    let discovery = public_document(api, DISCOVERY).await?;
    let present_issuer = discovery
        .get("issuer")
        .and_then(|issuer| issuer.as_str())
        .unwrap_or_default();
    if is_young
        && *issuer.borrow() == present_issuer
        && offer
            .borrow()
            .as_ref()
            .is_some_and(|it| it.key_set == key_set)
    {
        return Ok(());
    }
    let audiences = vec![signing_keys::audience(&key_set)];
    let spec = TokenRequestSpec {
        audiences,
        expiration_seconds: Some(PROOF_SECONDS),
        bound_object_ref: None,
    };
    let accounts = Api::<ServiceAccount>::namespaced(api.clone(), namespace.as_str());
    let request = TokenRequest {
        spec,
        ..TokenRequest::default()
    };
    let issued =
        call(accounts.create_token_request(OPERATOR_ACCOUNT, &Default::default(), &request))
            .await?;
    *proved_at = Instant::now();
    issuer.send_replace(present_issuer.to_owned());
    offer.send_replace(Some(KeyOffer {
        key_set,
        proof: issued.status.map(|status| status.token.into()),
    }));
    Ok(())
}
