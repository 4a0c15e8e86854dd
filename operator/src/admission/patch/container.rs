//! Patches one container: its command, variables, probes, hooks and mounts.

use cloudtaser_kube_api::expansion::escape;
use cloudtaser_protocol::launch::{self, SETTING_PREFIX, WRAPPER_PATH};
use serde_json::{Value, json};

use super::builder::{Location, PatchBuilder};
use super::{hooks, stand_ins, startup_probe, volumes};
use crate::admission::plan::{ContainerList, PodPlan, Target, Wrapping, wrapper_settings};

pub fn inject(patch: &mut PatchBuilder, target: &Target<'_>, pod: &PodPlan) {
    let list = match target.list {
        ContainerList::InitContainers => "initContainers",
        ContainerList::Containers => "containers",
    };
    let location = Location::spec().at(list).at(target.index);
    match &target.wrapping {
        Some(wrapping) => wrap(patch, &location, target, wrapping, pod),
        None => refresh_settings(patch, &location, target, pod),
    }
}

fn wrap(
    patch: &mut PatchBuilder,
    location: &Location,
    target: &Target<'_>,
    wrapping: &Wrapping,
    pod: &PodPlan,
) {
    let container = target.container;
    if let Some(image) = &wrapping.pinned_image {
        patch.add(location.at("image"), image.as_str());
    }
    let mut arguments = Vec::new();
    if target.plan.stand_ins_setting.is_some() {
        arguments.push(launch::WITH_STAND_INS);
    }
    arguments.push("--");
    arguments.extend(wrapping.command.iter().map(String::as_str));
    patch.add(location.at("command"), [WRAPPER_PATH]);
    patch.add(location.at("args"), arguments);

    stand_ins::replace_env_from(patch, location, container, &target.plan.served.variables);
    change_own_variables(patch, location, target, wrapping);
    let mut variables = Vec::new();
    for (name, value) in wrapper_settings(container, &target.plan, pod) {
        variables.push(json!({ "name": name, "value": value }));
    }
    variables.extend(optional_settings(target, wrapping, pod));
    variables.extend(hooks::redirect(patch, location, target, pod));
    patch.append(location.at("env"), container.env.as_deref(), variables);

    if !target.plan.lifecycle.is_init_step {
        startup_probe::add(patch, location, container, wrapping.start_deadline);
    }
    let mut mounts = volumes::mounts_for(target);
    mounts.extend(stand_ins::replace_mounts(
        patch,
        location,
        container,
        &target.plan.served.mounts,
    ));
    patch.append(
        location.at("volumeMounts"),
        container.volume_mounts.as_deref(),
        mounts,
    );
}

/// The last entry goes first, so that the indices of the earlier ones still hold.
fn change_own_variables(
    patch: &mut PatchBuilder,
    location: &Location,
    target: &Target<'_>,
    wrapping: &Wrapping,
) {
    let changes = &target.plan.served.variables;
    let variables = target.container.env.as_deref().unwrap_or_default();
    for (index, variable) in variables.iter().enumerate().rev() {
        let entry = location.at("env").at(index);
        stand_ins::replace_variable(patch, entry.clone(), index, &variable.name, changes);
        // Both are made from the same entry, so they are the same.
        if let Some(template) = wrapping
            .references
            .templates
            .get(&index)
            .or(changes.templates.get(&index))
        {
            patch.add(
                entry,
                setting(&format!("{}{index}", launch::TEMPLATE), template),
            );
        }
    }
}

/// A pod that is made from a copy of an injected one gets the settings that its annotations ask for at present.
fn refresh_settings(
    patch: &mut PatchBuilder,
    location: &Location,
    target: &Target<'_>,
    pod: &PodPlan,
) {
    let settings = wrapper_settings(target.container, &target.plan, pod);
    for (index, variable) in target.container.env.iter().flatten().enumerate() {
        if let Some(wanted) = settings.get(&variable.name)
            && wanted != variable.value.as_deref().unwrap_or_default()
        {
            patch.add(location.at("env").at(index).at("value"), wanted.as_str());
        }
    }
}

/// The settings that most containers do without. None of them widens the choice of secrets.
fn optional_settings(target: &Target<'_>, wrapping: &Wrapping, pod: &PodPlan) -> Vec<Value> {
    let mut settings = Vec::new();
    if wrapping.entrypoint_from_node {
        settings.push(setting(launch::ENTRYPOINT, launch::ENTRYPOINT_FROM_IMAGE));
    }
    let argument_names = &wrapping.references.argument_names;
    if !argument_names.is_empty() {
        settings.push(setting(launch::ARGUMENT_NAMES, &escape(argument_names)));
    }
    for (place, template) in &wrapping.argument_templates {
        settings.push(setting(&format!("{}{place}", launch::ARGUMENT), template));
    }
    let mounts = &target.plan.served.mounts;
    for (number, mount) in mounts.iter().enumerate() {
        if let Some(sub_path) = &mount.sub_path {
            settings.push(setting(&format!("{}{number}", launch::SUB_PATH), sub_path));
        }
    }
    if !target.plan.templates.all().is_empty() {
        for (fact, field) in launch::POD_FACTS {
            let name = format!("{SETTING_PREFIX}{}{fact}", launch::POD_FACT);
            settings
                .push(json!({ "name": name, "valueFrom": { "fieldRef": { "fieldPath": field } } }));
        }
    }
    if let Some(signal) = wrapping.stop_signal {
        settings.push(setting(launch::STOP_SIGNAL, &signal.to_string()));
    } else if wrapping.stop_signal_from_node {
        settings.push(setting(launch::STOP_SIGNAL, launch::STOP_SIGNAL_FROM_IMAGE));
    }
    // An init step's files would otherwise outlast it by the pod's whole life.
    let has_files = !target.plan.folders.is_empty() || !mounts.is_empty();
    if target.plan.lifecycle.is_init_step && has_files {
        settings.push(setting(launch::REMOVES_FILES, "true"));
    }
    if pod.score_details {
        settings.push(setting(launch::SCORE_DETAILS, "true"));
    }
    settings
}

fn setting(name: &str, value: &str) -> Value {
    json!({ "name": format!("{SETTING_PREFIX}{name}"), "value": value })
}
