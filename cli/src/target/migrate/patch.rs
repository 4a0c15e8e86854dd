//! Turns a change into a strategic merge patch.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Container;
use serde_json::{Map, Value, json};

use super::change::{Change, ContainerChange};
use crate::target::workloads::Workload;

/// The patch is for the whole object, not only for its pod template.
pub fn for_workload(workload: &Workload, change: &Change) -> Value {
    let pod = &workload.pod;
    let init_containers = pod.init_containers.as_deref().unwrap_or_default();
    let mut spec = Map::new();
    insert_list(
        &mut spec,
        "initContainers",
        for_containers(init_containers, change),
    );
    insert_list(
        &mut spec,
        "containers",
        for_containers(&pod.containers, change),
    );
    let mut volumes = deletions("name", &change.removed_volumes);
    volumes.extend(
        change
            .templated_files
            .iter()
            .flat_map(|files| &files.volumes)
            .map(|volume| json!(volume)),
    );
    insert_list(&mut spec, "volumes", volumes);

    let mut template = Map::new();
    template.insert(
        "metadata".into(),
        json!({ "annotations": change.annotations }),
    );
    if !spec.is_empty() {
        template.insert("spec".into(), spec.into());
    }

    let mut patch = Value::from(template);
    for field in workload.kind.template_path().iter().rev() {
        patch = json!({ *field: patch });
    }
    patch
}

fn for_containers(containers: &[Container], change: &Change) -> Vec<Value> {
    let patch_of = |container: &Container| {
        for_container(&container.name, change.containers.get(&container.name)?)
    };
    containers.iter().filter_map(patch_of).collect()
}

/// Returns `None` if the container itself stays as it is.
fn for_container(name: &str, change: &ContainerChange) -> Option<Value> {
    let mut fields = Map::new();
    insert_list(
        &mut fields,
        "env",
        deletions("name", &change.removed_variables),
    );
    if let Some(remaining) = &change.remaining_env_from {
        // Null removes the field.
        let list = if remaining.is_empty() {
            Value::Null
        } else {
            json!(remaining)
        };
        fields.insert("envFrom".into(), list);
    }
    let mut mounts = deletions("mountPath", &change.removed_mounts);
    mounts.extend(change.added_mounts.iter().map(|mount| json!(mount)));
    insert_list(&mut fields, "volumeMounts", mounts);
    if fields.is_empty() {
        return None;
    }
    fields.insert("name".into(), name.into());
    Some(fields.into())
}

fn deletions(merge_key: &str, names: &BTreeSet<String>) -> Vec<Value> {
    names
        .iter()
        .map(|name| json!({ merge_key: name, "$patch": "delete" }))
        .collect()
}

/// Leaves an empty list out.
fn insert_list(fields: &mut Map<String, Value>, name: &str, list: Vec<Value>) {
    if !list.is_empty() {
        fields.insert(name.into(), list.into());
    }
}
