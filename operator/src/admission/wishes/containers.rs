//! Chooses the containers to inject: those that the pod lists, or else those that its author wrote.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use cloudtaser_kube_api::annotations::{Annotations, CONTAINERS};
use cloudtaser_kube_api::pod::containers;
use cloudtaser_protocol::s3;
use k8s_openapi::api::core::v1::PodSpec;
use kube::api::ObjectMeta;

use super::authorship;
use super::subject::Subject;
use crate::admission::pod::layout::is_our_step;
use crate::admission::pod::mesh::is_mesh_container;

/// Returns the containers' names.
pub fn choose<'a>(
    annotations: &Annotations,
    metadata: &ObjectMeta,
    spec: &'a PodSpec,
    subject: Subject,
) -> Result<BTreeSet<&'a str>> {
    let candidates: Vec<&str> = containers(spec)
        .map(|container| container.name.as_str())
        .filter(|name| !is_mesh_container(name) && !is_our_step(name) && *name != s3::CONTAINER)
        .collect();
    let listed = annotations.containers.as_ref();
    for name in listed
        .into_iter()
        .flatten()
        .chain(annotations.scoped.keys())
    {
        check_named_container(name, annotations, &candidates, subject)?;
    }

    let written = match subject {
        Subject::Template => Some(authorship::written_in_template(metadata, spec)),
        Subject::UnfinishedPod | Subject::FinishedPod => authorship::written_in_pod(metadata, spec),
    };
    let Some(wanted) = listed.or(written.as_ref()) else {
        ensure!(
            candidates.len() == 1,
            "the pod has no managedFields, which would tell its author's containers from other webhooks'. List those to inject in {CONTAINERS}"
        );
        return Ok(candidates.into_iter().collect());
    };
    let is_chosen = |name: &&str| wanted.contains(*name) || has_own_secrets(annotations, name);
    Ok(candidates.into_iter().filter(is_chosen).collect())
}

/// Checks a container's name that an annotation gives.
fn check_named_container(
    name: &str,
    annotations: &Annotations,
    candidates: &[&str],
    subject: Subject,
) -> Result<()> {
    ensure!(
        !is_mesh_container(name),
        "{name} belongs to a service mesh, and is never injected. Take it out of the annotations"
    );
    if let Some(listed) = &annotations.containers {
        ensure!(
            listed.contains(name),
            "an annotation is for the container {name}, which {CONTAINERS} does not list. Add it there"
        );
    }
    let may_be_added_later = match subject {
        Subject::Template => annotations.added_containers.contains(name),
        Subject::UnfinishedPod => true,
        Subject::FinishedPod => false,
    };
    if !may_be_added_later && !candidates.contains(&name) {
        let known = candidates.join(", ");
        bail!(
            "an annotation names the container {name:?}, which the pod does not have. Use one of: {known}. \
             If another webhook adds it, list it as +{name} in {CONTAINERS}"
        );
    }
    Ok(())
}

fn has_own_secrets(annotations: &Annotations, name: &str) -> bool {
    annotations
        .scoped
        .get(name)
        .is_some_and(|own| own.paths.is_some() || own.files.is_some())
}
