//! Reaching the store from inside the cluster, with what the chart says about it.

use std::time::Duration;

use cloudtaser_protocol::wire::DirectStore;
use cloudtaser_protocol::{Reason, Refusal};
use cloudtaser_store::{Proxy, Settings, Store, StoreError, certificate_as_pem};

use crate::store_fault;

/// Under the wrapper's default start deadline, so that it tries several times.
const TIMEOUT: Duration = Duration::from_secs(15);

/// Neither the image's roots nor the app's proxy settings count, since a pod's author chooses those.
pub fn connect(store: &DirectStore, address: &str) -> Result<Store, Refusal> {
    let ca_pem = match store.ca_cert.as_str() {
        "" => webpki_root_certs::TLS_SERVER_ROOT_CERTS
            .iter()
            .map(|root| certificate_as_pem(root))
            .collect(),
        private => private.to_owned(),
    };
    let settings = Settings {
        address: address.into(),
        ca_pem: Some(ca_pem),
        namespace: None,
        tls_server_name: None,
        client_identity_pem: None,
        proxy: Proxy::None,
        timeout: TIMEOUT,
    };
    Store::new(&settings).map_err(fault)
}

pub async fn check_health(store: &DirectStore) -> Result<(), Refusal> {
    connect(store, store.choose("").unwrap_or_default())?
        .check_health()
        .await
        .map_err(fault)
}

pub fn fault(error: StoreError) -> Refusal {
    let (reason, next_step) = match &error {
        StoreError::Untrusted(_) | StoreError::Settings(_) => (
            Reason::StoreUntrusted,
            "Run: cloudtaser-cli target install --mode direct --secretstore-ca-cert FILE",
        ),
        StoreError::Unreachable(_) => (
            Reason::StoreUnavailable,
            "Check that DNS and the network policies let pods reach it, and run: bao status",
        ),
        StoreError::RateLimited => (Reason::Busy, "If this lasts, raise the store's quota."),
        StoreError::Sealed | StoreError::Unavailable(_) | StoreError::Failed(_) => {
            return store_fault::of_request(error);
        }
        _ => (
            Reason::StoreReplyInvalid,
            "Check the chart's operator.secretstore.address and operator.vault.authPath.",
        ),
    };
    reason.refuse(error, next_step)
}
