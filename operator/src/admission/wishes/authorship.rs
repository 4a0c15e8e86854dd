//! Tells which containers the pod's author wrote. Other webhooks add theirs before ours runs, and after it.

use std::collections::BTreeSet;

use cloudtaser_kube_api::pod::{containers, setting};
use cloudtaser_protocol::launch::{FILES, SECRET_PATHS};
use k8s_openapi::api::core::v1::PodSpec;
use kube::api::ObjectMeta;
use serde_json::Value;

use crate::admission::pod::layout::{WRAPPER_VOLUME, is_wrapped};

/// Knative writes its proxy into the template, beside the author's containers.
const KNATIVE_LABEL: &str = "serving.knative.dev/revision";
const KNATIVE_PROXY: &str = "queue-proxy";

/// Returns nothing if the pod's `managedFields` do not tell.
pub fn written_in_pod(metadata: &ObjectMeta, spec: &PodSpec) -> Option<BTreeSet<String>> {
    let sent = sent_by_clients(metadata, "");
    if sent.is_empty() {
        return None;
    }
    if sent_wrapper_volume(metadata) && containers(spec).any(is_wrapped) {
        // This is a copy or a restore of an injected pod, whose client sent every webhook's containers.
        // One that only has stand-ins may be a webhook's too.
        let injected = containers(spec).filter(|container| {
            [SECRET_PATHS, FILES]
                .iter()
                .any(|name| !setting(container, name).is_empty())
        });
        return Some(injected.map(|container| container.name.clone()).collect());
    }
    Some(
        sent.intersection(&written_in_template(metadata, spec))
            .cloned()
            .collect(),
    )
}

pub fn written_in_template(metadata: &ObjectMeta, spec: &PodSpec) -> BTreeSet<String> {
    let mut names: BTreeSet<String> = containers(spec)
        .map(|container| container.name.clone())
        .collect();
    let is_from_knative = metadata
        .labels
        .as_ref()
        .is_some_and(|labels| labels.contains_key(KNATIVE_LABEL));
    if is_from_knative {
        names.remove(KNATIVE_PROXY);
    }
    names
}

/// Finds one of `injected` that a webhook added to the workload's template. The controller would send such a container
/// as its own.
pub fn find_added_to_template<'a>(
    workload: &ObjectMeta,
    template_pointer: &str,
    mut injected: impl Iterator<Item = &'a String>,
) -> Option<&'a String> {
    let sent = sent_by_clients(workload, template_pointer);
    if sent.is_empty() {
        return None;
    }
    injected.find(|name| !sent.contains(*name))
}

/// The API server notes the fields that a client sent before any webhook runs. `pod_pointer` leads from the object to
/// its pod template, and is empty for a pod.
fn sent_by_clients(metadata: &ObjectMeta, pod_pointer: &str) -> BTreeSet<String> {
    let prefix = pod_pointer.replace('/', "/f:");
    let entries = metadata.managed_fields.iter().flatten();
    let mut names = BTreeSet::new();
    for fields in entries.filter_map(|entry| entry.fields_v1.as_ref()) {
        for list in ["/f:spec/f:initContainers", "/f:spec/f:containers"] {
            if let Some(Value::Object(containers)) = fields.0.pointer(&format!("{prefix}{list}")) {
                names.extend(containers.keys().filter_map(|key| container_name_in(key)));
            }
        }
    }
    names
}

fn sent_wrapper_volume(metadata: &ObjectMeta) -> bool {
    let pointer = format!(r#"/f:spec/f:volumes/k:{{"name":"{WRAPPER_VOLUME}"}}"#);
    let entries = metadata.managed_fields.iter().flatten();
    entries
        .filter_map(|entry| entry.fields_v1.as_ref())
        .any(|fields| fields.0.pointer(&pointer).is_some())
}

/// A container's key is `k:{"name":"app"}`. Other keys, such as `.`, name none.
fn container_name_in(key: &str) -> Option<String> {
    let key: Value = serde_json::from_str(key.strip_prefix("k:")?).ok()?;
    Some(key.get("name")?.as_str()?.to_owned())
}
