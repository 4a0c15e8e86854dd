//! Takes the stand-ins out of a pod's `imagePullSecrets`, and notes them where its node's service finds them.
//!
//! The API server puts a service account's pull secrets back into a pod that is left with none, and then calls this again.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use cloudtaser_docker_config::SECRET_TYPE;
use cloudtaser_kube_api::pulls::{secrets_named_in, served_to};
use cloudtaser_kube_api::stand_in::CloudTaserSecret;
use cloudtaser_protocol::node::{MAX_PULL_STAND_INS, PULL_STAND_INS};
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::ResourceExt;
use kube::api::ObjectMeta;
use serde_json::json;

use super::cluster::Cluster;
use super::patch::builder::{Location, PatchBuilder};
use super::request::{Request, read_as};
use super::response::Approval;

const MAX_PULL_SECRETS: usize = 256;

pub async fn serve(cluster: &Cluster, request: &Request) -> Result<Approval> {
    let pod: Pod = read_as(&request.object)?;
    let spec = pod.spec.as_ref().context("the pod has no spec")?;
    let names = secrets_named_in(spec)
        .take(MAX_PULL_SECRETS)
        .map(String::from)
        .collect();
    match cluster.stand_ins(&request.namespace, &names).await {
        Ok(found) => approval_for(&pod.metadata, spec, &found),
        Err(error) => {
            // The API server's own policy then refuses the pod only if it does name a stand-in.
            tracing::warn!(
                namespace = request.namespace,
                "a pod's pull secrets stay as they are: {error:#}"
            );
            Ok(Approval::default())
        }
    }
}

fn approval_for(
    metadata: &ObjectMeta,
    spec: &PodSpec,
    found: &[CloudTaserSecret],
) -> Result<Approval> {
    let mut approval = Approval::default();
    let mut served = BTreeSet::new();
    for stand_in in found {
        let name = stand_in.name_any();
        if stand_in.spec.is_for_pulls() {
            served.insert(name);
        } else {
            approval.warnings.push(format!(
                "the stand-in {name} serves no pull without spec.type: {SECRET_TYPE}."
            ));
        }
    }
    if served.is_empty() {
        return Ok(approval);
    }
    served.extend(served_to(metadata).into_iter().map(String::from));
    ensure!(
        served.len() <= MAX_PULL_STAND_INS,
        "the pod has more than {MAX_PULL_STAND_INS} stand-ins for pull secrets. Put several registries into one"
    );

    let mut patch = PatchBuilder::default();
    let others = secrets_named_in(spec).filter(|name| !served.contains(*name));
    patch.add(
        Location::spec().at("imagePullSecrets"),
        Vec::from_iter(others.map(|name| json!({ "name": name }))),
    );
    let list = Vec::from_iter(served).join(",");
    for (part, present, value) in [
        ("annotations", &metadata.annotations, list.as_str()),
        ("labels", &metadata.labels, "true"),
    ] {
        if present.is_none() {
            patch.add(Location::metadata().at(part), json!({}));
        }
        patch.add(Location::metadata().at(part).at(PULL_STAND_INS), value);
    }
    approval.patch = patch.finish();
    Ok(approval)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value};

    use super::*;

    fn admit(mut pod: Value) -> (Value, Vec<String>) {
        let stand_ins = [("ours", SECRET_TYPE), ("plain", "Opaque")].map(|(name, kind)| {
            CloudTaserSecret::new(
                name,
                from_value(json!({ "type": kind, "path": "kv/a" })).unwrap(),
            )
        });
        let typed: Pod = from_value(pod.clone()).unwrap();
        let approval = approval_for(&typed.metadata, &typed.spec.unwrap(), &stand_ins).unwrap();
        json_patch::patch(&mut pod, &approval.patch).unwrap();
        (pod, approval.warnings)
    }

    #[test]
    fn only_a_stand_in_for_pulls_is_taken_out_and_a_second_call_changes_nothing() {
        let secrets = json!([{ "name": "real" }, { "name": "ours" }, { "name": "plain" }]);
        let (pod, warnings) = admit(
            json!({ "metadata": {}, "spec": { "containers": [], "imagePullSecrets": secrets } }),
        );
        assert_eq!(
            pod["spec"]["imagePullSecrets"],
            json!([{ "name": "real" }, { "name": "plain" }])
        );
        assert_eq!(pod["metadata"]["annotations"][PULL_STAND_INS], "ours");
        assert_eq!(warnings.len(), 1);
        assert_eq!(admit(pod.clone()).0, pod);
    }
}
