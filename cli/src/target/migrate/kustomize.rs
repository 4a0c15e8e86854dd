//! The changes as files for Git: a Kustomize component for each namespace.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use cloudtaser_host::files;
use cloudtaser_kube_api::annotations::ENROL_LABEL;
use serde_json::{Value, json};

use super::change::Change;
use crate::target::workloads::Workload;

/// Targets name no namespace, since a base often leaves that to its overlay.
pub fn write(folder: &Path, changes: &[(Workload, Change)]) -> Result<()> {
    let mut components = BTreeMap::<_, Vec<Value>>::new();
    for (workload, change) in changes {
        let (kind, name) = (workload.kind.name, workload.name());
        let (file, mut patch) = (
            format!("{}-{name}.yaml", kind.to_lowercase()),
            change.patch(workload),
        );
        let head = [
            ("apiVersion", json!(workload.kind.resource().api_version)),
            ("kind", json!(kind)),
            ("metadata", json!({ "name": name })),
        ];
        _ = patch
            .as_object_mut()
            .map(|patch| patch.extend(head.map(|(key, value)| (key.into(), value))));
        write_yaml(
            &folder.join(workload.namespace.as_str()).join(&file),
            &patch,
        )?;
        components
            .entry(workload.namespace.as_str())
            .or_default()
            .push(entry(&file, kind, &name));
    }
    for (namespace, mut patches) in components {
        let (folder, metadata) = (
            folder.join(namespace),
            json!({ "name": namespace, "labels": { ENROL_LABEL: "true" } }),
        );
        write_yaml(
            &folder.join("namespace.yaml"),
            &json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": metadata }),
        )?;
        patches.push(entry("namespace.yaml", "Namespace", namespace));
        // Workloads that an earlier run moved no longer need a change, and must keep their patches.
        let list = folder.join("kustomization.yaml");
        if files::exists(&list)? {
            let earlier: Value = serde_saphyr::from_str(&files::read_text(&list)?)
                .with_context(|| format!("cannot add to {}", list.display()))?;
            let earlier = earlier
                .get("patches")
                .and_then(Value::as_array)
                .into_iter()
                .flatten();
            patches.extend(Vec::from_iter(
                earlier.filter(|it| !patches.contains(it)).cloned(),
            ));
        }
        let component = json!({ "apiVersion": "kustomize.config.k8s.io/v1alpha1", "kind": "Component", "patches": patches });
        write_yaml(&list, &component)?;
    }
    Ok(())
}

/// A target's name is a regular expression.
fn entry(file: &str, kind: &str, name: &str) -> Value {
    json!({ "path": file, "target": { "kind": kind, "name": name.replace('.', r"\.") } })
}

fn write_yaml(file: &Path, content: &Value) -> Result<()> {
    files::write_public(file, &serde_saphyr::to_string(content)?)
}
