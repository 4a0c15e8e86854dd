//! Finds out whether pods may have image volumes. A feature gate or a policy can forbid them, and only a trial shows that.

use anyhow::{Context, Result};
use cloudtaser_host::{note, stamp};
use cloudtaser_kube_api::call;
use cloudtaser_kube_api::versions::{OLDEST_WITH_IMAGE_VOLUMES, major_and_minor};
use cloudtaser_protocol::text::printable;
use k8s_openapi::api::core::v1::Pod;
use kube::api::PostParams;
use serde_json::{Value, json};
use tracing::debug;

use crate::target::cluster::Cluster;
use crate::target::diagnose::injection::enrolled_namespaces;

/// Policies seldom differ between more namespaces than these.
const MAX_TRIALS: usize = 50;

/// An earlier release's operator would refuse such pods during the upgrade, and its wrapper's image cannot be mounted.
pub fn may_be_turned_on(values: &Value, installed_version: Option<&str>) -> bool {
    let tag = values
        .pointer("/wrapper/image/tag")
        .and_then(Value::as_str)
        .unwrap_or_default();
    let tag_without_digest = tag.split('@').next().unwrap_or_default();
    let has_this_wrapper = ["", stamp::version()].contains(&tag_without_digest);
    let is_an_upgrade = installed_version.is_some_and(|version| version != stamp::version());
    values.pointer("/wrapper/imageVolume").is_none() && has_this_wrapper && !is_an_upgrade
}

/// The nodes are left to the operator, since they come and go.
pub async fn are_admitted(cluster: &Cluster, operator_namespace: &str) -> Result<bool> {
    let version = call(cluster.client.apiserver_version())
        .await
        .context("cannot read the cluster's version")?;
    if major_and_minor(&version.git_version) < OLDEST_WITH_IMAGE_VOLUMES {
        return Ok(false);
    }
    let mut namespaces = enrolled_namespaces(cluster, operator_namespace).await?;
    if namespaces.is_empty() {
        namespaces.push("default".into());
    }
    // A quota wants amounts, and a LimitRange may refuse these and give its own.
    let amounts = json!({ "cpu": "10m", "memory": "16Mi" });
    let with_amounts = trial_pod(&amounts)?;
    let without_amounts = trial_pod(&json!({}))?;
    for namespace in namespaces.iter().take(MAX_TRIALS) {
        let trial = match keeps_its_volume(cluster, namespace, &with_amounts).await {
            Err(error) => {
                debug!(namespace, %error, "a trial pod with amounts is refused");
                keeps_its_volume(cluster, namespace, &without_amounts)
                    .await
                    .or(Err(error))
            }
            answered => answered,
        };
        match trial {
            Ok(true) => {}
            Ok(false) => return Ok(false),
            Err(error) => {
                note!(
                    "Pods keep the copy step, since {namespace} refuses a trial pod with an image volume: {}\n  \
                     If the volume is not the cause, set wrapper.imageVolume=true.",
                    printable(&error.to_string())
                );
                return Ok(false);
            }
        }
    }
    Ok(true)
}

/// Without the feature gate, the API server drops the volume and says nothing.
async fn keeps_its_volume(cluster: &Cluster, namespace: &str, pod: &Pod) -> Result<bool> {
    let dry_run = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    let admitted = call(cluster.api_in(namespace).create(&dry_run, pod)).await?;
    let volumes = admitted
        .spec
        .and_then(|spec| spec.volumes)
        .unwrap_or_default();
    Ok(volumes.iter().any(|volume| volume.image.is_some()))
}

/// It is written to pass Pod Security `restricted`.
fn trial_pod(amounts: &Value) -> Result<Pod> {
    let container = json!({
        "name": "trial",
        "image": "trial:1",
        "resources": { "requests": amounts, "limits": amounts },
        "volumeMounts": [{ "name": "trial", "mountPath": "/trial" }],
        "securityContext": {
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": { "drop": ["ALL"] },
            "seccompProfile": { "type": "RuntimeDefault" },
        },
    });
    Ok(serde_json::from_value(json!({
        "metadata": { "generateName": "cloudtaser-trial-" },
        "spec": { "containers": [container], "volumes": [{ "name": "trial", "image": { "reference": "trial:1" } }] },
    }))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn they_stay_off_in_an_upgrade_and_with_another_releases_wrapper() {
        let this = stamp::version();
        let with_tag = |tag: &str| json!({ "wrapper": { "image": { "tag": tag } } });
        assert!(may_be_turned_on(&Value::Null, None));
        assert!(may_be_turned_on(
            &with_tag(&format!("{this}@sha256:0")),
            Some(this)
        ));
        assert!(!may_be_turned_on(&Value::Null, Some("0.0.1")));
        assert!(!may_be_turned_on(&with_tag("0.0.1"), None));
    }
}
