//! Step 1: reads what a pod or a pod template asks for, and refuses the mistakes that show without a look-up.

pub mod authorship;
mod containers;
mod subject;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use cloudtaser_kube_api::annotations::s3::S3Annotations;
use cloudtaser_kube_api::annotations::{Annotations, Enforcement, INJECT, Scope};
use cloudtaser_kube_api::{pod, secret_references};
use cloudtaser_protocol::launch::Rotation;
use cloudtaser_protocol::{FileMapping, Mapping, RoleName, SecretPath};
use k8s_openapi::api::core::v1::PodSpec;
use kube::api::ObjectMeta;

pub use self::subject::Subject;
use crate::admission::pod::{check_can_be_injected, layout};

/// Plain data. A field that is `None` is left to the config or to the chart's default.
#[derive(Debug)]
pub struct Wishes {
    pub subject: Subject,
    /// Whether the annotations ask for secrets. A pod needs none of them for its stand-ins.
    pub opts_in: bool,
    /// The containers that are to get the annotations' secrets, by name.
    pub containers: BTreeMap<String, ContainerWishes>,
    /// These are only injected if they refer to a stand-in.
    pub other_containers: BTreeMap<String, ContainerWishes>,
    /// The Secrets that the pod refers to. Any of them may have a stand-in.
    pub secret_names: BTreeSet<String>,
    /// An earlier call has served stand-ins to the pod, or to the pod that this one is a copy of.
    pub has_served_stand_ins: bool,
    /// For the containers that have no wishes of their own.
    pub pod_secrets: SecretWishes,
    pub pod_rotation: Option<Rotation>,
    /// The pod lists the containers to inject, so each of them must get a secret.
    pub lists_containers: bool,
    /// That list has a container which another webhook adds.
    pub expects_added_containers: bool,
    /// Some container has paths of its own, though it may not be in the pod yet.
    pub has_paths_for_single_containers: bool,
    /// Folders for secret files in which nothing of the image is to show.
    pub replaced_folders: BTreeSet<String>,
    /// The name of a `CloudTaserConfig`.
    pub config: Option<String>,
    pub role: Option<RoleName>,
    pub store_address: Option<String>,
    pub start_deadline: Option<String>,
    pub enforcement: Option<Enforcement>,
    pub score_details: bool,
    pub wants_copy_step: bool,
}

#[derive(Debug)]
pub struct ContainerWishes {
    /// What the pod asks for this container alone.
    pub own_secrets: SecretWishes,
    pub own_rotation: Option<Rotation>,
    /// This field and those below are the container's own, or else the pod's.
    pub rotation_signal: Option<String>,
    pub interposer: bool,
    pub exec_mode: bool,
}

#[derive(Debug, Default)]
pub struct SecretWishes {
    pub paths: Option<Vec<SecretPath>>,
    pub env_map: Option<Vec<Mapping>>,
    pub files: Option<Vec<FileMapping>>,
}

impl Wishes {
    /// Returns nothing for a pod that neither opts in nor could have a stand-in.
    pub fn read(
        metadata: &ObjectMeta,
        spec: &PodSpec,
        subject: Subject,
        wrapper_platforms: &[String],
    ) -> Result<Option<Self>> {
        let no_annotations = BTreeMap::new();
        let all_annotations = metadata.annotations.as_ref().unwrap_or(&no_annotations);
        let annotations = Annotations::parse(all_annotations)?;
        let opts_in = opts_in(&annotations, metadata)?;
        let mut chosen = BTreeSet::new();
        if opts_in {
            check_can_be_injected(metadata, spec, wrapper_platforms)?;
            chosen = containers::choose(&annotations, metadata, spec, subject)?;
        }
        let wishes = Self::from_annotations(annotations, spec, &chosen, subject);
        if !opts_in && wishes.secret_names.is_empty() && !wishes.has_served_stand_ins {
            tracing::debug!(?subject, "the pod does not opt in, and refers to no Secret");
            return Ok(None);
        }
        Ok(Some(wishes))
    }

    /// The S3 proxy needs no opt-in, and of the other wishes only those for the whole pod.
    pub fn read_for_s3_proxy(
        metadata: &ObjectMeta,
        spec: &PodSpec,
        subject: Subject,
    ) -> Result<Option<(S3Annotations, Self)>> {
        let Some(all) = &metadata.annotations else {
            return Ok(None);
        };
        let mut annotations = Annotations::parse(all)?;
        let wished = annotations.s3.take();
        Ok(wished.map(|wished| {
            (
                wished,
                Self::from_annotations(annotations, spec, &BTreeSet::new(), subject),
            )
        }))
    }

    fn from_annotations(
        mut annotations: Annotations,
        spec: &PodSpec,
        chosen: &BTreeSet<&str>,
        subject: Subject,
    ) -> Self {
        let has_paths_for_single_containers = annotations
            .scoped
            .values()
            .any(|scope| scope.paths.is_some());
        let mut containers = BTreeMap::new();
        let mut other_containers = BTreeMap::new();
        for container in pod::containers(spec) {
            let name = container.name.clone();
            let own = annotations.scoped.remove(&name).unwrap_or_default();
            let wished = ContainerWishes::new(own, &annotations.pod);
            if chosen.contains(name.as_str()) {
                containers.entry(name).or_insert(wished);
            } else {
                other_containers.entry(name).or_insert(wished);
            }
        }
        let has_served_stand_ins = pod::containers(spec).any(layout::has_served_stand_ins);
        Self {
            subject,
            opts_in: annotations.inject == Some(true),
            containers,
            other_containers,
            secret_names: secret_references::in_pod(spec)
                .into_iter()
                .map(String::from)
                .collect(),
            has_served_stand_ins,
            pod_secrets: SecretWishes {
                paths: annotations.pod.paths,
                env_map: annotations.pod.env_map,
                files: annotations.pod.files,
            },
            pod_rotation: annotations.pod.rotation,
            lists_containers: annotations.containers.is_some(),
            expects_added_containers: !annotations.added_containers.is_empty(),
            has_paths_for_single_containers,
            replaced_folders: annotations.replaced_folders,
            config: annotations.config,
            role: annotations.role,
            store_address: annotations.store_address,
            start_deadline: annotations.start_deadline,
            enforcement: annotations.enforcement,
            score_details: annotations.score_details,
            wants_copy_step: annotations.wants_copy_step,
        }
    }
}

impl ContainerWishes {
    fn new(own: Scope, pod: &Scope) -> Self {
        Self {
            own_secrets: SecretWishes {
                paths: own.paths,
                env_map: own.env_map,
                files: own.files,
            },
            own_rotation: own.rotation,
            rotation_signal: own.rotation_signal.or_else(|| pod.rotation_signal.clone()),
            interposer: own.interposer.or(pod.interposer).unwrap_or(false),
            exec_mode: own.exec_mode.or(pod.exec_mode).unwrap_or(false),
        }
    }
}

/// Refuses a pod that seems to want secrets and does not say so, because it would start without them.
fn opts_in(annotations: &Annotations, metadata: &ObjectMeta) -> Result<bool> {
    if let Some(inject) = annotations.inject {
        return Ok(inject);
    }
    let has_it_as_a_label = metadata
        .labels
        .as_ref()
        .is_some_and(|labels| labels.contains_key(INJECT));
    ensure!(
        !has_it_as_a_label,
        "{INJECT} is a label here, where it does nothing. Make it an annotation"
    );
    ensure!(
        !annotations.asks_for_secrets(),
        "no secret is delivered without the annotation {INJECT}: \"true\". Add it, or set it to \"false\""
    );
    Ok(false)
}
