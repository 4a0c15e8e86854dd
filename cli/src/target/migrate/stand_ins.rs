//! Makes and removes a namespace's stand-ins.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cloudtaser_kube_api::annotations::STAND_INS;
use cloudtaser_kube_api::call;
use cloudtaser_kube_api::stand_in::{CloudTaserSecret, MIGRATED};
use cloudtaser_protocol::node::PULL_STAND_INS;
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use serde_json::json;
use tokio::time::sleep;
use tracing::debug;

use crate::target::cluster::Cluster;
use crate::target::stand_in_list::list_stand_ins;

const OPERATOR_WAIT: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(250);

/// Returns them by name.
pub async fn list(
    cluster: &Cluster,
    namespace: &str,
) -> Result<BTreeMap<String, CloudTaserSecret>> {
    let by_name = |stand_in: CloudTaserSecret| (stand_in.name_any(), stand_in);
    let listed = list_stand_ins(&cluster.api_in(namespace), by_name).await?;
    Ok(listed.into_iter().collect())
}

/// The operator leaves the running pods of these to the caller.
pub async fn create(
    cluster: &Cluster,
    namespace: &str,
    stand_ins: &[CloudTaserSecret],
) -> Result<()> {
    for stand_in in stand_ins {
        let name = stand_in.name_any();
        let mut new = CloudTaserSecret::new(&name, stand_in.spec.clone());
        *new.labels_mut() = stand_in.labels().clone();
        *new.annotations_mut() = stand_in.annotations().clone();
        new.annotations_mut().insert(MIGRATED.into(), "true".into());
        match call(
            cluster
                .api_in(namespace)
                .create(&PostParams::default(), &new),
        )
        .await
        {
            Err(error) if error.status == Some(409) => debug!(name, "the stand-in exists already"),
            created => {
                _ = created
                    .with_context(|| format!("cannot make the stand-in {namespace}/{name}"))?
            }
        }
    }
    Ok(())
}

/// Returns once the API server lets pods have those Secrets again.
pub async fn remove(cluster: &Cluster, namespace: &str, names: &BTreeSet<String>) -> Result<()> {
    if names.is_empty() {
        return Ok(());
    }
    for name in names {
        call(
            cluster
                .api_in::<CloudTaserSecret>(namespace)
                .delete_opt(name, &DeleteParams::default()),
        )
        .await
        .with_context(|| format!("cannot delete the stand-in {namespace}/{name}"))?;
    }
    let namespaces = cluster.api::<Namespace>();
    let started = Instant::now();
    loop {
        let live = call(namespaces.get_metadata(namespace))
            .await
            .context("cannot read the namespace")?;
        let listed = live
            .annotations()
            .get(STAND_INS)
            .into_iter()
            .flat_map(|list| list.split(','));
        let (removed, others): (Vec<_>, Vec<_>) = listed.partition(|name| names.contains(*name));
        if removed.is_empty() {
            return Ok(());
        }
        if started.elapsed() > OPERATOR_WAIT {
            debug!(
                namespace,
                "the operator has not updated the namespace, so this command does"
            );
            let for_pulls = live
                .annotations()
                .get(PULL_STAND_INS)
                .into_iter()
                .flat_map(|list| list.split(','));
            let for_pulls =
                Vec::from_iter(for_pulls.filter(|name| !names.contains(*name))).join(",");
            let for_pulls = Some(for_pulls).filter(|list| !list.is_empty());
            let mut metadata = json!({ "annotations": { STAND_INS: others.join(","), PULL_STAND_INS: for_pulls } });
            if others.is_empty() {
                metadata = json!({ "annotations": { STAND_INS: null, PULL_STAND_INS: null }, "labels": { STAND_INS: null } });
            }
            let patch = Patch::Merge(json!({ "metadata": metadata }));
            call(namespaces.patch_metadata(namespace, &PatchParams::default(), &patch))
                .await
                .context("cannot take the stand-ins off their namespace's annotation")?;
            return Ok(());
        }
        sleep(POLL).await;
    }
}
