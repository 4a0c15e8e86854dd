//! The store's paths that an injected container uses, read from the settings that admission gave it.

use std::collections::BTreeSet;

use cloudtaser_protocol::launch::{FILES, SECRET_PATHS, STAND_INS};
use cloudtaser_protocol::limits::MAX_PATHS;
use cloudtaser_protocol::stand_ins::StandIns;
use cloudtaser_protocol::{FileMapping, SecretPath};
use cloudtaser_template::KeyTemplates;
use k8s_openapi::api::core::v1::{Container, Pod};

use crate::pod::{containers, setting};

pub fn all_paths(container: &Container) -> BTreeSet<SecretPath> {
    let files = FileMapping::parse_list(setting(container, FILES)).unwrap_or_default();
    let of_files = files.into_iter().map(|file| file.path);
    of_files.chain(variable_paths(container)).collect()
}

/// The paths whose new values the container may only get by a restart. A list that does not parse counts as empty.
pub fn variable_paths(container: &Container) -> Vec<SecretPath> {
    let (stand_ins, templates) = stand_ins_of(container);
    let mut paths = annotated_paths(container);
    paths.extend(paths_read_by(&stand_ins, &templates).map(|(path, _)| path));
    paths.extend(templates.certificate_paths().into_iter().cloned());
    paths
}

/// The paths that the pod's other containers need, and the named one does not.
pub fn paths_of_other_containers(pod: &Pod, name: &str) -> Vec<String> {
    let mut own = BTreeSet::new();
    let mut others = BTreeSet::new();
    for container in pod.spec.iter().flat_map(containers) {
        if container.name == name {
            own.extend(required_paths(container));
        } else {
            others.extend(required_paths(container));
        }
    }
    others
        .difference(&own)
        .take(MAX_PATHS)
        .map(ToString::to_string)
        .collect()
}

fn required_paths(container: &Container) -> Vec<SecretPath> {
    let files = FileMapping::parse_list(setting(container, FILES)).unwrap_or_default();
    let mut paths = annotated_paths(container);
    paths.extend(files.into_iter().map(|file| file.path));
    let (stand_ins, templates) = stand_ins_of(container);
    for (path, is_optional) in paths_read_by(&stand_ins, &templates) {
        if !is_optional {
            paths.push(path);
        }
    }
    paths
}

fn annotated_paths(container: &Container) -> Vec<SecretPath> {
    SecretPath::parse_list(setting(container, SECRET_PATHS)).unwrap_or_default()
}

/// Each path, and whether it is optional.
fn paths_read_by(
    stand_ins: &StandIns,
    templates: &KeyTemplates,
) -> impl Iterator<Item = (SecretPath, bool)> {
    let fields = stand_ins.wanted_fields().into_iter();
    let documents = templates.wanted_documents().into_iter();
    let of_fields = fields.map(|wanted| (wanted.path, wanted.is_optional));
    of_fields.chain(documents.map(|wanted| (wanted.path, wanted.is_optional)))
}

fn stand_ins_of(container: &Container) -> (StandIns, KeyTemplates) {
    let stand_ins = StandIns::parse(setting(container, STAND_INS)).unwrap_or_default();
    let templates = KeyTemplates::of(&stand_ins).unwrap_or_default();
    (stand_ins, templates)
}
