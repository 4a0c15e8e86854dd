//! `target reissue`: annotates a stand-in's pods. The kubelet passes that on to their wrappers, with or without a Port.

use anyhow::{Context, Result, bail, ensure};
use cloudtaser_host::output::counted;
use cloudtaser_host::say;
use cloudtaser_kube_api::annotations::{INJECTED_LABEL, REISSUE};
use cloudtaser_kube_api::stand_in::{CloudTaserSecret, served_to};
use cloudtaser_kube_api::{call, is_url_safe_name, list_in_pages};
use cloudtaser_protocol::Label;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{ListParams, Patch, PatchParams};
use serde_json::json;
use tracing::debug;

use super::cluster::Cluster;

#[derive(clap::Args)]
pub struct Arguments {
    /// The CloudTaserSecret
    name: String,
    /// [default: the context's]
    #[arg(long, short)]
    namespace: Option<Label>,
    /// Only this pod
    #[arg(long, value_name = "NAME")]
    pod: Option<String>,
}

pub async fn run(cluster: &Cluster, arguments: Arguments) -> Result<()> {
    let name = &arguments.name;
    let namespace = match &arguments.namespace {
        Some(namespace) => namespace.as_str(),
        None => cluster.client.default_namespace(),
    };
    check_has_certificates(cluster, namespace, name).await?;

    let pods = cluster.api_in::<Pod>(namespace);
    let name_if_chosen = |pod: Pod| {
        let phase = pod
            .status
            .as_ref()
            .and_then(|status| status.phase.as_deref());
        let is_chosen = served_to(&pod.metadata).contains_key(name.as_str())
            && !matches!(phase, Some("Succeeded" | "Failed"))
            && arguments
                .pod
                .as_ref()
                .is_none_or(|only| *only == pod.name_any());
        is_chosen.then(|| pod.name_any())
    };
    let chosen = list_in_pages(
        &pods,
        ListParams::default().labels(INJECTED_LABEL),
        name_if_chosen,
    )
    .await
    .context("cannot list the pods")?;
    if let Some(only) = &arguments.pod {
        ensure!(
            !chosen.is_empty(),
            "no running pod {only:?} uses the stand-in {namespace}/{name}. Check the name"
        );
    }

    let patch = Patch::Merge(
        json!({ "metadata": { "annotations": { REISSUE: Timestamp::now().to_string() } } }),
    );
    for pod in &chosen {
        match call(pods.patch_metadata(pod, &PatchParams::default(), &patch)).await {
            Ok(_) => {}
            Err(error) if error.status == Some(404) => {
                debug!(pod, "a pod is gone, and needs no certificate")
            }
            Err(error) => bail!(
                "cannot annotate the pod {pod}: {error}. Run the command again once that is mended"
            ),
        }
    }
    say!(
        "Asked {} for new certificates. The old ones stay valid until they end or are revoked.",
        counted(chosen.len(), "pod")
    );
    if !chosen.is_empty() {
        say!(
            "Each pod reports the outcome: {}",
            cluster.kubectl(&format!("-n {namespace} get events --watch"))
        );
    }
    Ok(())
}

async fn check_has_certificates(cluster: &Cluster, namespace: &str, name: &str) -> Result<()> {
    ensure!(
        !name.is_empty() && is_url_safe_name(name),
        "{name:?} cannot be the name of a CloudTaserSecret"
    );
    let found = call(cluster.api_in::<CloudTaserSecret>(namespace).get_opt(name)).await;
    let Some(stand_in) = found.context("cannot read the CloudTaserSecret")? else {
        bail!(
            "there is no CloudTaserSecret {namespace}/{name}. See: {}",
            cluster.kubectl("get cloudtasersecrets -A")
        );
    };
    // Its pods keep the spec that they were admitted with, so one that has a mistake by now may still have given some.
    if let Ok(checked) = stand_in.check() {
        ensure!(
            checked.has_certificates(),
            "the stand-in {namespace}/{name} gives no certificate. Name one that does"
        );
    }
    Ok(())
}
