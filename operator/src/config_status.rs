//! Sets each `CloudTaserConfig`'s `Valid` condition. Admission only checks those of enrolled namespaces.

use std::pin::pin;

use cloudtaser_kube_api::config::{CloudTaserConfig, ConfigStatus, VALID};
use cloudtaser_kube_api::{call, condition};
use futures::StreamExt;
use kube::api::PostParams;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};

pub async fn run(api: Client) {
    let changes = watcher(
        Api::<CloudTaserConfig>::all(api.clone()),
        watcher::Config::default(),
    );
    let mut changes = pin!(changes.default_backoff().applied_objects());
    while let Some(change) = changes.next().await {
        let Ok(mut config) =
            change.inspect_err(|error| tracing::warn!("cannot watch CloudTaserConfigs: {error}"))
        else {
            continue;
        };
        let before = config.status.take().unwrap_or_default();
        let (valid, why) = match config.spec.check() {
            Ok(()) => (
                true,
                (
                    "Valid",
                    "Pods that are made from now on get these settings.".into(),
                ),
            ),
            Err(mistake) => (false, ("Invalid", mistake.to_string())),
        };
        let status = ConfigStatus {
            conditions: vec![condition(
                VALID,
                valid,
                why,
                &config.metadata,
                &before.conditions,
            )],
        };
        if status == before {
            continue;
        }
        config.status = Some(status);
        let (namespace, name) = (config.namespace().unwrap_or_default(), config.name_any());
        let configs = Api::<CloudTaserConfig>::namespaced(api.clone(), &namespace);
        // After a conflict or a deletion, the newer state is on its way.
        if let Err(error) =
            call(configs.replace_status(&name, &PostParams::default(), &config)).await
            && !matches!(error.status, Some(404 | 409))
        {
            tracing::warn!(
                "cannot write the status of the CloudTaserConfig {namespace}/{name}: {error}"
            );
        }
    }
}
