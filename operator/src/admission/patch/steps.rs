//! Adds our init containers. The copy step brings the wrapper. A folder step copies what a container's image has in the
//! folders that get secret files. A sub-path step makes the empty files that a container mounts in place of a stand-in's.

use std::hash::{DefaultHasher, Hash, Hasher};

use cloudtaser_kube_api::expansion::escape;
use cloudtaser_protocol::launch::{
    self, COPY_STEP, FOLDER_STEP_PREFIX, SUB_PATH_STEP_PREFIX, WRAPPER_PATH,
};
use cloudtaser_protocol::stand_ins::Part;
use k8s_openapi::api::core::v1::{Container, PodSpec};
use serde_json::{Value, json};

use super::builder::{Location, PatchBuilder};
use super::{capabilities, resources, volumes};
use crate::admission::plan::{Folder, Injection, Target, WrapperSource};
use crate::admission::pod::layout::{
    CAPABLE_VOLUME, RUN_FOLDER, WRAPPER_FOLDER, WRAPPER_VOLUME, copy_step_index, init_containers,
    is_our_step,
};
use crate::settings::Wrapper;

const WRAPPER_IMAGE_USER: i64 = 65532;
/// Where the copy step mounts [`CAPABLE_VOLUME`].
const CAPABLE_FOLDER: &str = "/cloudtaser-capable";
const MAX_NAME_LENGTH: usize = 63;

pub fn add(patch: &mut PatchBuilder, spec: &PodSpec, injection: &Injection<'_>, wrapper: &Wrapper) {
    // The steps take their resources, and the copy step its user, from the first injected container.
    let Some(model) = injection.targets.first().map(|target| target.container) else {
        return;
    };
    let model_resources = model.resources.clone().unwrap_or_default();
    let step_resources = json!(resources::for_a_step(
        &model_resources,
        &injection.container_limits
    ));
    let list = Location::spec().at("initContainers");

    for (index, container) in init_containers(spec).iter().enumerate() {
        if is_our_step(&container.name)
            && let Some(current) = &container.resources
            && resources::exceeds(current, &model_resources)
        {
            patch.add(list.at(index).at("resources"), step_resources.clone());
        }
    }

    // These go in front, in this order.
    let mut new_steps = Vec::new();
    let mut position = 0;
    match copy_step_index(spec) {
        Some(index) => {
            // Another webhook may have put its own init container in front.
            if index > 0 {
                patch.move_to(list.at(index), list.at(0));
            }
            position = 1;
        }
        None if injection.wrapper_source == WrapperSource::CopyStep => {
            new_steps.push(copy_step(spec, model, injection, wrapper, &step_resources));
        }
        None => {}
    }
    for target in &injection.targets {
        new_steps.extend(sub_path_step(target, &step_resources));
        new_steps.extend(folder_step(target, &step_resources));
    }
    if spec.init_containers.is_none() && !new_steps.is_empty() {
        patch.add(list.clone(), json!([]));
    }
    for step in new_steps.into_iter().rev() {
        patch.add(list.at(position), step);
    }
}

/// Adds the pull secrets for the wrapper's image.
pub fn add_pull_secrets(patch: &mut PatchBuilder, spec: &PodSpec, wrapper: &Wrapper) {
    let listed = spec.image_pull_secrets.as_deref();
    let mut missing = Vec::new();
    for name in &wrapper.pull_secrets {
        let is_listed = listed
            .unwrap_or_default()
            .iter()
            .any(|secret| secret.name == *name);
        if !is_listed {
            missing.push(json!({ "name": name }));
        }
    }
    patch.append(Location::spec().at("imagePullSecrets"), listed, missing);
}

fn copy_step(
    spec: &PodSpec,
    model: &Container,
    injection: &Injection<'_>,
    wrapper: &Wrapper,
    resources: &Value,
) -> Value {
    let capable: Vec<&Container> = injection
        .targets
        .iter()
        .filter(|target| target.keeps_capabilities())
        .map(|target| target.container)
        .collect();
    // Without a command, the image runs the usual wrapper.
    let command = if injection.pod.is_direct() {
        json!([format!("/{}", launch::DIRECT_WRAPPER_NAME)])
    } else {
        Value::Null
    };
    let mut arguments = vec![launch::INSTALL.to_owned(), WRAPPER_PATH.into()];
    let mut mounts = vec![json!({ "name": WRAPPER_VOLUME, "mountPath": WRAPPER_FOLDER })];
    if !capable.is_empty() {
        arguments.push(WRAPPER_PATH.replacen(WRAPPER_FOLDER, CAPABLE_FOLDER, 1));
        mounts.push(json!({ "name": CAPABLE_VOLUME, "mountPath": CAPABLE_FOLDER }));
    }
    json!({
        "name": COPY_STEP,
        "image": wrapper.image,
        "imagePullPolicy": wrapper.pull_policy,
        "command": command,
        "args": arguments,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "resources": resources,
        "volumeMounts": mounts,
        "securityContext": security_context_like(spec, model, &capable),
    })
}

/// It has no setting that the pod's own containers could not have, or OpenShift would put the pod under other constraints.
pub fn security_context_like(spec: &PodSpec, model: &Container, capable: &[&Container]) -> Value {
    let model_context = model.security_context.clone().unwrap_or_default();
    let pod_user = spec
        .security_context
        .as_ref()
        .and_then(|context| context.run_as_user);
    let user = match model_context.run_as_user {
        Some(user) if user != 0 => Some(user),
        _ if pod_user == Some(0) => Some(WRAPPER_IMAGE_USER),
        _ => None,
    };
    let capabilities = if capable.is_empty() {
        json!({ "drop": ["ALL"] })
    } else {
        capabilities::only_setfcap(capable)
    };
    json!({
        "runAsNonRoot": true,
        "runAsUser": user,
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": capabilities,
        "seccompProfile": model_context.seccomp_profile,
    })
}

/// The step runs the container's image without the mounts that hide the image's folders. Returns nothing for a container
/// that is injected already, or that keeps nothing of its image.
fn folder_step(target: &Target<'_>, resources: &Value) -> Option<Value> {
    let kept: Vec<&Folder> = target
        .plan
        .folders
        .iter()
        .filter(|folder| folder.keeps_image_files)
        .collect();
    if kept.is_empty() {
        return None;
    }
    step_in_image(
        target,
        FOLDER_STEP_PREFIX,
        folder_step_command(target.container, &kept),
        resources,
    )
}

/// Only a file's owner can give it a mode, so the files are made by the container's user, which its image may name.
fn sub_path_step(target: &Target<'_>, resources: &Value) -> Option<Value> {
    let mut files = Vec::new();
    for (number, mount) in target.plan.served.stand_ins.mounts.iter().enumerate() {
        if mount.part == Part::File {
            files.push(format!(
                "{RUN_FOLDER}/{}",
                launch::run_entry_of_mount(number)
            ));
        }
    }
    if files.is_empty() {
        return None;
    }
    let command = [vec![WRAPPER_PATH.into(), launch::MAKE_FILES.into()], files].concat();
    step_in_image(target, SUB_PATH_STEP_PREFIX, command, resources)
}

/// Returns nothing for a container that is injected already.
fn step_in_image(
    target: &Target<'_>,
    name_prefix: &str,
    command: Vec<String>,
    resources: &Value,
) -> Option<Value> {
    let wrapping = target.wrapping.as_ref()?;
    let container = target.container;
    Some(json!({
        "name": step_name(name_prefix, &container.name),
        "image": wrapping.pinned_image.as_ref().or(container.image.as_ref()),
        "imagePullPolicy": container.image_pull_policy,
        "command": command,
        "workingDir": "/",
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "resources": resources,
        "securityContext": container.security_context,
        "volumeMounts": [volumes::read_only_mount(WRAPPER_VOLUME, WRAPPER_FOLDER), volumes::run_mount(container)],
    }))
}

/// Its arguments are the container's own mount points, `--`, and then each folder with the place of its copy.
fn folder_step_command(container: &Container, kept: &[&Folder]) -> Vec<String> {
    let mut command = vec![WRAPPER_PATH.to_owned(), launch::KEEP_FOLDERS.into()];
    for mount in container.volume_mounts.iter().flatten() {
        let absolute = format!("/{}", mount.mount_path.trim_start_matches('/'));
        command.push(escape(&absolute));
    }
    command.push("--".into());
    for folder in kept {
        command.push(escape(&folder.path));
        command.push(format!("{RUN_FOLDER}/{}", folder.part));
    }
    command
}

fn step_name(prefix: &str, container: &str) -> String {
    let name = format!("{prefix}{container}");
    if name.len() <= MAX_NAME_LENGTH {
        return name;
    }
    let mut hasher = DefaultHasher::new();
    container.hash(&mut hasher);
    format!("{prefix}{:016x}", hasher.finish())
}
