//! Keeps the cluster's public key in the ConfigMap that the node services mount. They have no right to the API server.

use std::time::Duration;

use cloudtaser_kube_api::{CallError, call};
use cloudtaser_protocol::{PublicKey, node};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tokio::time::sleep;

const ENTRY: &str = "cluster-key";
/// A tool that replaces the ConfigMap takes the key out.
const CHECK_EVERY: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_secs(2);

pub async fn publish(config_maps: Api<ConfigMap>, key: PublicKey) {
    loop {
        match write_unless_there(&config_maps, &key.to_string()).await {
            Ok(()) => sleep(CHECK_EVERY).await,
            Err(error) => {
                tracing::warn!(
                    "cannot give the node services the cluster's public key yet: {error}"
                );
                sleep(RETRY_PAUSE).await;
            }
        }
    }
}

async fn write_unless_there(config_maps: &Api<ConfigMap>, key: &str) -> Result<(), CallError> {
    let data = call(config_maps.get(node::SERVICE))
        .await?
        .data
        .unwrap_or_default();
    if data.get(ENTRY).is_none_or(|published| published != key) {
        let patch = Patch::Merge(json!({ "data": { ENTRY: key } }));
        call(config_maps.patch(node::SERVICE, &PatchParams::default(), &patch)).await?;
    }
    Ok(())
}
