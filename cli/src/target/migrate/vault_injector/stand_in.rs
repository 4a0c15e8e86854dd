//! Turns the injector's files into the keys of a stand-in, with their templates as they are, and into volumes at the
//! same places.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use cloudtaser_kube_api::stand_in::{CloudTaserSecret, KeySpec, StandInSpec};
use cloudtaser_protocol::SecretPath;
use cloudtaser_protocol::stand_ins::TemplateText;
use cloudtaser_template::{Needs, Template};
use k8s_openapi::api::core::v1::{Container, KeyToPath, SecretVolumeSource, Volume, VolumeMount};
use serde_json::json;

use super::{Settings, take_settings};
use crate::plan::{FieldsByPath, describe_use};
use crate::target::migrate::change::{Change, TemplatedFiles};
use crate::target::migrate::namespace_objects::NamespaceObjects;
use crate::target::migrate::template::{as_planned, with_data_segment};
use crate::target::workloads::Workload;

/// The injector gives its agent these, and the app may not have them. Each has the pod's field that it comes from.
const AGENTS_VARIABLES: [(&str, &str); 3] = [
    ("HOST_IP", "status.hostIP"),
    ("NAMESPACE", "metadata.namespace"),
    ("POD_IP", "status.podIP"),
];
/// Annotations whose names start so are carried over.
const CONVERTED: [&str; 8] = [
    "agent-init-first",
    "agent-inject",
    "agent-pre-populate",
    "agent-template-left-delim-",
    "agent-template-right-delim-",
    "error-on-missing-key-",
    "preserve-secret-case",
    "secret-volume-path",
];

pub fn add_to_change(
    workload: &Workload,
    objects: &NamespaceObjects,
    change: &mut Change,
) -> Result<()> {
    let Some(settings) = take_settings(workload, change)? else {
        return Ok(());
    };
    let containers = settings.served_containers(&workload.pod);
    ensure!(
        !settings.secrets().is_empty() && !containers.is_empty(),
        "the Vault injector gives no container a file. Remove its annotations"
    );

    let name = format!(
        "vault-{}-{}",
        workload.kind.name().to_lowercase(),
        workload.name()
    );
    let mut files = TemplatedFiles {
        stand_in: CloudTaserSecret::new(&name, StandInSpec::default()),
        volumes: Vec::new(),
        store_fields: FieldsByPath::new(),
        uses: describe_dropped(&settings),
    };
    let mut items_by_folder = BTreeMap::<&str, Vec<KeyToPath>>::new();
    for secret in settings.secrets() {
        let text = template_of(&settings, secret)?;
        let template =
            Template::parse(&text).with_context(|| format!("the template of {secret}"))?;
        check_variables(template.needs(), &containers)
            .with_context(|| format!("the template of {secret}"))?;
        let item = KeyToPath {
            key: secret.into(),
            path: settings.file(secret),
            mode: Some(settings.mode(secret)?),
        };
        let folder = settings.folder(secret);
        add_paths(
            &mut files,
            &format!("{folder}/{}", item.path),
            template.needs(),
            &containers,
            objects,
        );
        items_by_folder.entry(folder).or_default().push(item);
        let key = KeySpec {
            template: Some(text.text),
            delimiters: text.delimiters.into_iter().flatten().collect(),
            ..KeySpec::default()
        };
        files.stand_in.spec.keys.insert(secret.into(), key);
    }
    if settings.is_true("agent-pre-populate-only") {
        files.stand_in.spec.rotation = Some("none".into());
    }
    files.stand_in.check()?;

    for (number, (folder, items)) in items_by_folder.into_iter().enumerate() {
        let volume = format!("vault-files-{number}");
        let mut own_volumes = workload.pod.volumes.iter().flatten();
        ensure!(
            own_volumes.all(|own| own.name != volume),
            "it has a volume named {volume}. Rename that"
        );
        for container in &containers {
            check_nothing_is_mounted_at(container, folder)?;
            let mount = VolumeMount {
                name: volume.clone(),
                mount_path: folder.into(),
                ..VolumeMount::default()
            };
            change.container_mut(container).added_mounts.push(mount);
        }
        let source = SecretVolumeSource {
            secret_name: Some(name.clone()),
            items: Some(items),
            ..SecretVolumeSource::default()
        };
        files.volumes.push(Volume {
            name: volume,
            secret: Some(source),
            ..Volume::default()
        });
    }
    change.templated_files = Some(files);
    Ok(())
}

fn template_of(settings: &Settings<'_>, secret: &str) -> Result<TemplateText> {
    if let Some(text) = settings.of_secret("agent-inject-template", secret) {
        let delimiters = match (
            settings.of_secret("agent-template-left-delim", secret),
            settings.of_secret("agent-template-right-delim", secret),
        ) {
            (None, None) => None,
            (left, right) => Some([left.unwrap_or("{{").into(), right.unwrap_or("}}").into()]),
        };
        return Ok(TemplateText {
            text: text.into(),
            delimiters,
        });
    }
    // Without a template the injector lists the secret's data: a line for each field, or one line of JSON.
    let body = match settings
        .get("agent-inject-default-template")
        .map(str::to_lowercase)
        .as_deref()
    {
        None | Some("map") => {
            "{{ range $name, $value := .Data }}{{ $name }}: {{ $value }}\n{{ end }}"
        }
        Some("json") => "{{ toJSON .Data }}\n",
        Some(other) => bail!("the injector's default template is {other:?}. Make it map or json"),
    };
    let path = json!(
        settings
            .of_secret("agent-inject-secret", secret)
            .unwrap_or_default()
            .trim()
    );
    Ok(TemplateText {
        text: format!("{{{{ with secret {path} }}}}{body}{{{{ end }}}}"),
        delimiters: None,
    })
}

fn add_paths(
    files: &mut TemplatedFiles,
    file: &str,
    needs: &Needs,
    containers: &[&Container],
    objects: &NamespaceObjects,
) {
    for path in needs.paths() {
        let pointers = needs.reads.get(path).cloned().unwrap_or_default();
        let planned = as_planned(guess_path(path, &pointers), &objects.planned_paths);
        // `source verify-plan` demands each of these, and a condition may make one optional.
        let mut fields = BTreeSet::new();
        if !needs.has_conditions {
            fields.extend(pointers.iter().filter_map(|pointer| field_at(pointer)));
        }
        let takes_every_field = ["", "/Data", "/Data/data"]
            .iter()
            .any(|whole| pointers.contains(*whole));
        let listed = if fields.is_empty() || takes_every_field {
            "*".into()
        } else {
            Vec::from_iter(fields.iter().cloned()).join(",")
        };
        for container in containers {
            files
                .uses
                .push(describe_use(&container.name, file, &planned, &listed));
        }
        files
            .store_fields
            .entry(planned)
            .or_default()
            .extend(fields);
    }
}

/// The path that a grant needs. Only the store can confirm where `data/` belongs.
fn guess_path(path: &SecretPath, pointers: &BTreeSet<String>) -> String {
    if pointers
        .iter()
        .any(|pointer| format!("{pointer}/").starts_with("/Data/data/"))
    {
        return with_data_segment(path.as_str());
    }
    path.to_string()
}

/// Returns nothing for a pointer to more than one field.
fn field_at(pointer: &str) -> Option<String> {
    match Vec::from_iter(pointer.split('/')).as_slice() {
        ["", "Data", ""] | ["", "Data", "data", ""] => None,
        ["", "Data", "data", field, ..] => Some(field.replace("~1", "/").replace("~0", "~")),
        ["", "Data", field, ..] if !["data", "metadata"].contains(field) => {
            Some(field.replace("~1", "/").replace("~0", "~"))
        }
        _ => None,
    }
}

fn check_variables(needs: &Needs, containers: &[&Container]) -> Result<()> {
    for (variable, field) in AGENTS_VARIABLES {
        for container in containers {
            ensure!(
                !needs.variables.contains(variable)
                    || container
                        .env
                        .iter()
                        .flatten()
                        .any(|own| own.name == variable),
                "it reads {variable}, which only the Vault agent has. Give the container {} that variable, from {field}",
                container.name
            );
        }
    }
    Ok(())
}

fn check_nothing_is_mounted_at(container: &Container, folder: &str) -> Result<()> {
    let mut mounts = container.volume_mounts.iter().flatten();
    ensure!(
        mounts.all(|mount| mount.mount_path.trim_end_matches('/') != folder),
        "the container {} has a mount of its own at {folder}. Remove that",
        container.name
    );
    Ok(())
}

fn describe_dropped(settings: &Settings<'_>) -> Vec<String> {
    let is_dropped = |name: &&str| !CONVERTED.iter().any(|start| name.starts_with(start));
    let dropped = Vec::from_iter(
        settings
            .all()
            .iter()
            .map(|setting| setting.name)
            .filter(is_dropped),
    );
    if dropped.is_empty() {
        return Vec::new();
    }
    vec![format!(
        "these concern the Vault agent alone, and are dropped: {}",
        dropped.join(", ")
    )]
}
