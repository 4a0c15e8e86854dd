//! Writes the stand-ins and the patches as files for Git: a Kustomize component for each namespace.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use cloudtaser_host::files;
use cloudtaser_kube_api::annotations::ENROL_LABEL;
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::change::Change;
use super::moves::{Group, Move};
use super::patch;
use crate::target::workloads::Workload;

/// What one namespace's `kustomization.yaml` lists.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Component {
    resources: Vec<Value>,
    patches: Vec<Value>,
}

pub fn write(folder: &Path, groups: &[Group]) -> Result<()> {
    let mut components = BTreeMap::<&str, Component>::new();
    for group in groups {
        let namespace = group.namespace.as_str();
        let folder = folder.join(namespace);
        let component = components.entry(namespace).or_default();
        let of_patches = group.moves.iter().filter_map(Move::own_stand_in);
        for stand_in in group
            .stand_ins
            .iter()
            .chain(&group.existing)
            .chain(of_patches)
        {
            let file = format!("cloudtasersecret-{}.yaml", stand_in.name_any());
            let mut stand_in = stand_in.clone();
            stand_in.metadata.namespace = Some(namespace.into());
            write_yaml(&folder.join(&file), &json!(stand_in))?;
            component.resources.push(file.into());
        }
        for Move { workload, patch } in &group.moves {
            if let Some(change) = patch {
                component
                    .patches
                    .push(write_workload_patch(&folder, workload, change)?);
            }
        }
    }
    for (namespace, mut component) in components {
        let folder = folder.join(namespace);
        component
            .patches
            .push(write_namespace_patch(&folder, namespace)?);
        write_component(&folder.join("kustomization.yaml"), component)?;
    }
    Ok(())
}

/// Returns the patch's entry for the component.
fn write_workload_patch(folder: &Path, workload: &Workload, change: &Change) -> Result<Value> {
    let kind = workload.kind.name();
    let name = workload.name();
    let mut patch = patch::for_workload(workload, change);
    if let Some(fields) = patch.as_object_mut() {
        fields.insert(
            "apiVersion".into(),
            json!(workload.kind.resource().api_version),
        );
        fields.insert("kind".into(), json!(kind));
        fields.insert("metadata".into(), json!({ "name": name }));
    }
    let file = format!("{}-{name}.yaml", kind.to_lowercase());
    write_yaml(&folder.join(&file), &patch)?;
    Ok(component_entry(&file, kind, &name))
}

/// Returns the patch's entry for the component.
fn write_namespace_patch(folder: &Path, namespace: &str) -> Result<Value> {
    const FILE: &str = "namespace.yaml";
    let metadata = json!({ "name": namespace, "labels": { ENROL_LABEL: "true" } });
    let patch = json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": metadata });
    write_yaml(&folder.join(FILE), &patch)?;
    Ok(component_entry(FILE, "Namespace", namespace))
}

/// What an earlier run has moved needs no change in this run, and must keep its entry.
fn write_component(file: &Path, mut component: Component) -> Result<()> {
    if files::exists(file)? {
        let earlier: Component = serde_saphyr::from_str(&files::read_text(file)?)
            .with_context(|| format!("cannot add to {}", file.display()))?;
        add_missing(&mut component.resources, earlier.resources);
        add_missing(&mut component.patches, earlier.patches);
    }
    let Component { resources, patches } = component;
    let version = "kustomize.config.k8s.io/v1alpha1";
    write_yaml(
        file,
        &json!({ "apiVersion": version, "kind": "Component", "resources": resources, "patches": patches }),
    )
}

fn add_missing(entries: &mut Vec<Value>, mut earlier: Vec<Value>) {
    earlier.retain(|entry| !entries.contains(entry));
    entries.extend(earlier);
}

/// The target names no namespace, since a base often leaves that to its overlay. Its name is a regular expression.
fn component_entry(file: &str, kind: &str, name: &str) -> Value {
    json!({ "path": file, "target": { "kind": kind, "name": name.replace('.', r"\.") } })
}

fn write_yaml(file: &Path, content: &Value) -> Result<()> {
    files::write_public(file, &serde_saphyr::to_string(content)?)
}
