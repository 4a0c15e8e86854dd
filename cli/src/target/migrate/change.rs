//! What has to change in one workload's pod template, as data.

use std::collections::{BTreeMap, BTreeSet};

use cloudtaser_kube_api::stand_in::CloudTaserSecret;
use k8s_openapi::api::core::v1::{Container, EnvFromSource, Volume, VolumeMount};

use crate::plan::FieldsByPath;

#[derive(Default)]
pub struct Change {
    /// By the container's name.
    pub containers: BTreeMap<String, ContainerChange>,
    pub removed_volumes: BTreeSet<String>,
    /// The folders in which a Secret's volume hid what the image has.
    pub replaced_folders: BTreeSet<String>,
    /// Those without a value are removed.
    pub annotations: BTreeMap<String, Option<String>>,
    pub templated_files: Option<TemplatedFiles>,
}

/// What takes the place of the Vault injector.
pub struct TemplatedFiles {
    /// No Secret is behind it.
    pub stand_in: CloudTaserSecret,
    /// They are added to the pod.
    pub volumes: Vec<Volume>,
    /// These two are for the plan.
    pub store_fields: FieldsByPath,
    pub uses: Vec<String>,
}

#[derive(Default)]
pub struct ContainerChange {
    /// The variables that the wrapper is to set, by name.
    pub variables: BTreeMap<String, Origin>,
    /// The files that the wrapper is to write, by path.
    pub files: BTreeMap<String, SecretFile>,
    /// Optional references to a Secret or a key that does not exist.
    pub dropped_references: Vec<String>,
    pub removed_variables: BTreeSet<String>,
    pub removed_mounts: BTreeSet<String>,
    pub added_mounts: Vec<VolumeMount>,
    /// What is left of `envFrom`, if it changes. A patch has to replace that list, which has no key to merge by.
    pub remaining_env_from: Option<Vec<EnvFromSource>>,
}

pub struct SecretFile {
    pub origin: Origin,
    pub mode: i32,
}

/// Where in the store a value is to come from.
pub struct Origin {
    pub path: String,
    pub field: String,
    pub is_base64: bool,
    /// The app expects a line break after the value.
    pub appends_newline: bool,
    /// The Secret that has the value today. It is `None` for a value that is in the store already.
    pub secret: Option<String>,
}

impl Change {
    pub fn container_mut(&mut self, container: &Container) -> &mut ContainerChange {
        self.containers.entry(container.name.clone()).or_default()
    }

    pub fn origins(&self) -> impl Iterator<Item = &Origin> {
        self.containers
            .values()
            .flat_map(ContainerChange::outputs)
            .map(|(_, origin)| origin)
    }

    /// The names of the Secrets whose values move.
    pub fn secrets(&self) -> BTreeSet<String> {
        self.origins()
            .filter_map(|origin| origin.secret.clone())
            .collect()
    }
}

impl ContainerChange {
    /// Each variable's name and each file's path, with its origin.
    pub fn outputs(&self) -> impl Iterator<Item = (&String, &Origin)> {
        let files = self.files.iter().map(|(path, file)| (path, &file.origin));
        self.variables.iter().chain(files)
    }

    pub fn gets_a_value(&self) -> bool {
        !self.variables.is_empty() || !self.files.is_empty()
    }
}

impl Origin {
    pub fn in_the_store(path: &str, field: &str) -> Self {
        Self {
            path: path.into(),
            field: field.into(),
            is_base64: false,
            appends_newline: false,
            secret: None,
        }
    }
}
