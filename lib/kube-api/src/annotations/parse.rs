//! Reads all of a pod's annotations, and refuses any of ours that is unknown or wrong.

use std::collections::{BTreeMap, BTreeSet};

use cloudtaser_protocol::launch::{self, Rotation};
use cloudtaser_protocol::node::PULL_STAND_INS;
use cloudtaser_protocol::text::trim;
use cloudtaser_protocol::{FileMapping, Invalid, Mapping, RoleName, SecretPath, signals};

use super::enforcement::Enforcement;
use super::keys::{
    ADDRESS, CHECK, CLUSTER_KEY, CONFIG, CONTAINERS, COPY_STEP, EBPF, ENV_MAP, EXEC_MODE, FILES,
    INJECT, INTERPOSER, REISSUE, REPLACE_FOLDERS, ROLE, ROTATION, ROTATION_SIGNAL, SCOPED,
    SCORE_DETAILS, SECRET_PATHS, STAND_INS, START_DEADLINE, is_ours, most_similar,
};
use super::s3::{self, S3Annotations};
use super::values;

#[derive(Debug, Default)]
pub struct Annotations {
    /// Absent where the pod does not say.
    pub inject: Option<bool>,
    pub pod: Scope,
    /// By container, each replacing the pod's setting.
    pub scoped: BTreeMap<String, Scope>,
    pub containers: Option<BTreeSet<String>>,
    /// Those of `containers` that are marked with `+`, since another webhook adds them.
    pub added_containers: BTreeSet<String>,
    /// Folders for files in which nothing of the image is to show.
    pub replaced_folders: BTreeSet<String>,
    pub score_details: bool,
    pub wants_copy_step: bool,
    pub role: Option<RoleName>,
    pub config: Option<String>,
    pub store_address: Option<String>,
    pub start_deadline: Option<String>,
    pub enforcement: Option<Enforcement>,
    pub s3: Option<S3Annotations>,
}

/// The settings that a pod can give to all its containers, or to a single one.
#[derive(Debug, Default)]
pub struct Scope {
    pub paths: Option<Vec<SecretPath>>,
    pub env_map: Option<Vec<Mapping>>,
    pub files: Option<Vec<FileMapping>>,
    pub rotation: Option<Rotation>,
    pub rotation_signal: Option<String>,
    pub interposer: Option<bool>,
    pub exec_mode: Option<bool>,
}

/// Whether the pod opts in, even if its other annotations are wrong.
pub fn opts_in(annotations: &BTreeMap<String, String>) -> bool {
    annotations
        .get(INJECT)
        .is_some_and(|value| values::boolean(trim(value)) == Ok(true))
}

impl Annotations {
    pub fn parse(all: &BTreeMap<String, String>) -> Result<Self, Invalid> {
        let mut parsed = Self::default();
        for (key, value) in all.iter().filter(|(key, _)| is_ours(key)) {
            parsed
                .set(key, trim(value))
                .map_err(|error| Invalid(format!("annotation {key}: {error}")))?;
        }
        if let Some(s3) = &parsed.s3 {
            s3.check_is_complete()?;
        }
        Ok(parsed)
    }

    pub fn asks_for_secrets(&self) -> bool {
        let mut scopes = self.scoped.values().chain([&self.pod]);
        scopes.any(Scope::names_secrets) || self.config.is_some()
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), Invalid> {
        if let Some(name) = key.strip_prefix(s3::PREFIX) {
            return self.s3.get_or_insert_default().set(name, value);
        }
        match key {
            INJECT => self.inject = Some(values::boolean(value)?),
            CONTAINERS => self.set_containers(value)?,
            REPLACE_FOLDERS => self.replaced_folders = values::folders(value),
            SCORE_DETAILS => self.score_details = values::boolean(value)?,
            COPY_STEP => self.wants_copy_step = values::boolean(value)?,
            ROLE => self.role = values::unless_empty(value).map(str::parse).transpose()?,
            CONFIG => self.config = values::unless_empty(value).map(String::from),
            ADDRESS => self.store_address = values::unless_empty(value).map(String::from),
            START_DEADLINE => {
                launch::parse_start_deadline(value)?;
                self.start_deadline = Some(value.into());
            }
            EBPF => self.enforcement = Some(Enforcement::parse(value)?),
            // Admission writes these, so any value will do.
            CHECK | CLUSTER_KEY | PULL_STAND_INS | REISSUE | STAND_INS => {}
            _ => self.set_scoped(key, value)?,
        }
        Ok(())
    }

    fn set_containers(&mut self, value: &str) -> Result<(), Invalid> {
        let mut containers = BTreeSet::new();
        for name in values::container_names(value)? {
            if let Some(added) = name.strip_prefix('+') {
                self.added_containers.insert(added.into());
            }
            containers.insert(name.trim_start_matches('+').into());
        }
        self.containers = Some(containers);
        Ok(())
    }

    fn set_scoped(&mut self, key: &str, value: &str) -> Result<(), Invalid> {
        for setting in SCOPED {
            if key == setting {
                return self.pod.set(setting, value);
            }
            if let Some(suffix) = key.strip_prefix(setting)
                && let Some(container) = suffix.strip_prefix('.')
            {
                let scope = self.scoped.entry(container.into()).or_default();
                return scope.set(setting, value);
            }
        }
        Err(unknown_key(key))
    }
}

impl Scope {
    fn names_secrets(&self) -> bool {
        self.paths.is_some() || self.env_map.is_some() || self.files.is_some()
    }

    /// `setting` is one of [`SCOPED`].
    fn set(&mut self, setting: &str, value: &str) -> Result<(), Invalid> {
        match setting {
            SECRET_PATHS => self.paths = Some(values::paths(value)?),
            ENV_MAP => self.env_map = Some(Mapping::parse_list(value)?),
            FILES => self.files = Some(values::files(value)?),
            ROTATION => self.rotation = Some(value.parse()?),
            ROTATION_SIGNAL => {
                signals::parse_for_rotation(value)?;
                self.rotation_signal = Some(value.into());
            }
            INTERPOSER => self.interposer = Some(values::boolean(value)?),
            EXEC_MODE => self.exec_mode = Some(values::boolean(value)?),
            _ => return Err(unknown_key(setting)),
        }
        Ok(())
    }
}

fn unknown_key(key: &str) -> Invalid {
    Invalid(format!(
        "there is no such annotation. Did you mean {}?",
        most_similar(key)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(key: &str, value: &str) -> Result<Annotations, Invalid> {
        Annotations::parse(&[(key.into(), value.into())].into())
    }

    #[test]
    fn a_slip_in_either_half_gets_the_right_suggestion() {
        for (typed, meant) in [
            ("cloudtaser.io/inject", INJECT),
            ("secretstore.cloudtasr.io/inject", INJECT),
            ("secretstore.cloudtaser.com/secret-path", SECRET_PATHS),
            ("secretstore.cloudtaser.io/envmap", ENV_MAP),
            ("secretstore.cloudtaser.io/role", ROLE),
            ("cloudtazer.io/Config", CONFIG),
        ] {
            let error = parse(typed, "x").unwrap_err().to_string();
            assert!(
                error.ends_with(&format!("Did you mean {meant}?")),
                "{typed}"
            );
        }
    }

    #[test]
    fn other_tools_annotations_are_not_ours() {
        for key in [
            "cloud.google.com/neg",
            "secrets-store.csi.k8s.io/used",
            "cloudflare.io/x",
            "cloudtaser",
        ] {
            assert!(parse(key, "?").is_ok(), "{key}");
        }
    }
}
