//! Plans how a pod's references to stand-ins are served. They leave the pod's spec, and each container's wrapper gets a
//! setting that says what they would have given it.

mod mounts;
mod variables;
mod volumes;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use cloudtaser_kube_api::pod::setting;
use cloudtaser_kube_api::secret_references;
use cloudtaser_kube_api::stand_in::{CloudTaserSecret, StandIn};
use cloudtaser_protocol::launch::{Rotation, STAND_INS};
use cloudtaser_protocol::stand_ins::{Entry, Source, StandIns};
use k8s_openapi::api::core::v1::{Container, PodSpec};
use kube::ResourceExt;

pub use self::mounts::MountChange;
pub use self::variables::VariableChanges;
pub use self::volumes::VolumeChanges;
use crate::admission::pod::layout::is_wrapped;

/// The stand-ins that a pod refers to, and what becomes of its volumes.
#[derive(Default)]
pub struct PodStandIns {
    checked: BTreeMap<String, StandIn>,
    /// By the stand-ins' names.
    pub fingerprints: BTreeMap<String, String>,
    pub volumes: VolumeChanges,
}

/// How one container is served.
#[derive(Default)]
pub struct Served {
    pub stand_ins: StandIns,
    /// These two are empty for a container that is injected already.
    pub variables: VariableChanges,
    pub mounts: Vec<MountChange>,
}

impl PodStandIns {
    pub fn new(spec: &PodSpec, found: &[CloudTaserSecret]) -> Result<Self> {
        let mut pod = Self::default();
        for stand_in in found {
            let name = stand_in.name_any();
            let checked = stand_in
                .check()
                .with_context(|| format!("the stand-in {name}"))?;
            pod.fingerprints
                .insert(name.clone(), stand_in.spec.fingerprint());
            pod.checked.insert(name, checked);
        }
        pod.volumes = VolumeChanges::plan(spec, &pod.checked);
        Ok(pod)
    }

    pub fn is_empty(&self) -> bool {
        self.checked.is_empty()
    }

    pub fn are_used_by(&self, spec: &PodSpec, container: &Container) -> bool {
        self.first_used_by(spec, container).is_some()
    }

    /// `settled_rotation` replaces each stand-in's own. `annotated_folders` are mounted in the container too.
    pub fn serve(
        &self,
        spec: &PodSpec,
        container: &Container,
        settled_rotation: Option<Rotation>,
        annotated_folders: &[&str],
    ) -> Result<Served> {
        if is_wrapped(container) {
            if let Some(name) = self.first_used_by(spec, container) {
                bail!(
                    "it got its reference to the stand-in {name} after it was injected, most likely from another \
                     webhook. Put that reference into the pod's template"
                );
            }
            return Ok(Served {
                stand_ins: StandIns::parse(setting(container, STAND_INS))?,
                ..Served::default()
            });
        }
        let sources = Sources {
            checked: &self.checked,
            settled_rotation,
        };
        let mut stand_ins = StandIns::default();
        let variables = variables::plan(container, &sources, &mut stand_ins)?;
        let mounts = mounts::plan(
            spec,
            container,
            &sources,
            &self.volumes,
            annotated_folders,
            &mut stand_ins,
        )?;
        variables.check_sub_paths(container)?;
        Ok(Served {
            stand_ins,
            variables,
            mounts,
        })
    }

    fn first_used_by<'a>(&self, spec: &'a PodSpec, container: &'a Container) -> Option<&'a str> {
        let mut names = secret_references::in_container(spec, container).into_iter();
        names.find(|name| self.checked.contains_key(*name))
    }
}

/// Makes the sources for one container's references.
struct Sources<'a> {
    checked: &'a BTreeMap<String, StandIn>,
    settled_rotation: Option<Rotation>,
}

/// A key that a reference names, and what it is to become.
struct Item<'a> {
    key: &'a str,
    name: String,
    mode: Option<i32>,
}

impl Sources<'_> {
    /// Returns nothing for a Secret without a stand-in. A reference with no item takes every key.
    fn of(
        &self,
        secret: &str,
        items: Vec<Item<'_>>,
        optional: Option<bool>,
    ) -> Result<Option<Source>> {
        let Some(stand_in) = self.checked.get(secret) else {
            return Ok(None);
        };
        let mut source = if items.is_empty() {
            stand_in.every_key()
        } else {
            stand_in.no_key()
        };
        source.optional = optional == Some(true);
        source.rotation = self.settled_rotation.unwrap_or(source.rotation);
        for Item { key, name, mode } in items {
            let entry = stand_in.entry(key);
            ensure!(
                entry.is_some() || source.optional,
                "the stand-in {secret} has no key {key}. Add it to spec.keys, or set spec.path"
            );
            source.entries.extend(entry.map(|entry| Entry {
                name,
                mode: mode.map(i32::cast_unsigned),
                ..entry
            }));
        }
        Ok(Some(source))
    }
}
