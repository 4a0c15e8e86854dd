//! The patch for one container: its command, settings, mounts, probes and hooks.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use cloudtaser_kube_api::expansion::escape;
use cloudtaser_protocol::launch::{self, SETTING_PREFIX, WRAPPER_PATH as WRAPPER};
use k8s_openapi::api::core::v1::Container;
use serde_json::json;

use super::declared::{self, Declared};
use super::inject::{IDENTITY_FOLDER, IDENTITY_VOLUME, WRAPPER_FOLDER, WRAPPER_VOLUME};
use super::plan::{ContainerPlan, Plan};
use super::references::References;
use super::review::Verdict;
use super::{Admission, run_volume};
use crate::registry::Inspected;

/// Another injector may have put its own wrapper in front of ours.
pub fn is_wrapped(container: &Container) -> bool {
    let has_settings = container
        .env
        .iter()
        .flatten()
        .any(|it| it.name.strip_prefix(SETTING_PREFIX) == Some(launch::BROKER));
    has_settings
        && container
            .command
            .iter()
            .chain(&container.args)
            .flatten()
            .any(|word| word == WRAPPER)
}

pub enum Entrypoint {
    /// With `command` set, the image has no say, and is not looked up.
    Replaced,
    /// The node's agent tells the wrapper, at its start.
    FromNode,
    FromRegistry(Inspected),
}

/// A container that the plan covers, and its place in the pod.
pub struct Target<'a> {
    pub path: String,
    pub container: &'a Container,
    pub own: &'a ContainerPlan,
}

impl Target<'_> {
    /// In exec mode no wrapper stays to run them.
    fn declared(&self) -> impl Iterator<Item = Declared<'_>> {
        declared::commands(self.container).filter(|_| !self.own.lifecycle.exec_mode)
    }

    pub fn writes(&self) -> bool {
        !self.own.selection.files().is_empty() || self.declared().next().is_some()
    }
}

impl Admission {
    pub(super) fn wrap(
        &self,
        target: &Target<'_>,
        image: Entrypoint,
        plan: &Plan,
        verdict: &mut Verdict,
    ) -> Result<()> {
        let Target {
            path,
            container,
            own,
        } = target;
        let settings = self.settings_for(container, own, plan);
        if is_wrapped(container) {
            // A pod made from a copy of an injected one gets the settings of today's annotations.
            for (index, variable) in container.env.iter().flatten().enumerate() {
                if let Some(value) = settings
                    .get(&variable.name)
                    .filter(|it| **it != variable.value.as_deref().unwrap_or_default())
                {
                    verdict.add(format!("{path}/env/{index}/value"), value.as_str());
                }
            }
            return Ok(());
        }

        let own_arguments = container
            .args
            .clone()
            .filter(|arguments| !arguments.is_empty());
        let is_from_node = matches!(image, Entrypoint::FromNode);
        let words = match image {
            Entrypoint::Replaced | Entrypoint::FromNode => {
                [container.command.clone(), own_arguments]
                    .into_iter()
                    .flatten()
                    .flatten()
                    .collect::<Vec<_>>()
            }
            Entrypoint::FromRegistry(image) => {
                verdict.add(format!("{path}/image"), image.pinned);
                verdict.warnings.extend(image.warning);
                // The kubelet expands `$(NAME)` in a pod's words, and never in an image's.
                let escaped =
                    |words: &[String]| words.iter().map(|word| escape(word)).collect::<Vec<_>>();
                [
                    escaped(&image.entrypoint),
                    own_arguments.unwrap_or_else(|| escaped(&image.cmd)),
                ]
                .concat()
            }
        };
        ensure!(
            is_from_node || !words.is_empty(),
            "its image has neither ENTRYPOINT nor CMD. Set the container's `command`"
        );
        verdict.add(format!("{path}/command"), json!([WRAPPER]));
        verdict.add(format!("{path}/args"), [vec!["--".into()], words].concat());

        let variable = |name: &str, value: &str| json!({ "name": name, "value": value });
        let references = References::find(container, &own.selection)?;
        for (index, template) in references.templates.iter().rev() {
            verdict.add(
                format!("{path}/env/{index}"),
                variable(
                    &format!("{SETTING_PREFIX}{}{index}", launch::TEMPLATE),
                    template,
                ),
            );
        }
        let mut variables: Vec<_> = settings
            .iter()
            .map(|(name, value)| variable(name, value))
            .collect();
        variables.extend(is_from_node.then(|| {
            variable(
                &format!("{SETTING_PREFIX}{}", launch::ENTRYPOINT),
                launch::OF_THE_IMAGE,
            )
        }));
        if !references.argument_names.is_empty() {
            variables.push(variable(
                &format!("{SETTING_PREFIX}{}", launch::ARGUMENT_NAMES),
                &escape(&references.argument_names),
            ));
        }
        for command in target.declared() {
            variables.push(variable(
                &format!("{SETTING_PREFIX}{}{}", launch::DECLARED, command.name),
                &command.setting(),
            ));
            verdict.add(
                format!("{path}/{}/exec/command", command.pointer),
                json!([WRAPPER, launch::RUN_DECLARED, command.name]),
            );
        }
        verdict.append(&format!("{path}/env"), container.env.is_some(), variables);
        let mount = |name, folder| json!({ "name": name, "mountPath": folder, "readOnly": true });
        let mut mounts = vec![
            mount(WRAPPER_VOLUME, WRAPPER_FOLDER),
            mount(IDENTITY_VOLUME, IDENTITY_FOLDER),
        ];
        if target.writes() {
            mounts.extend(run_volume::mounts(container, &own.selection));
        }
        verdict.append(
            &format!("{path}/volumeMounts"),
            container.volume_mounts.is_some(),
            mounts,
        );
        Ok(())
    }

    /// Empty ones are set too, since `env` wins over an `envFrom` or an image that would supply them.
    pub(super) fn settings_for(
        &self,
        container: &Container,
        ContainerPlan {
            selection,
            lifecycle,
        }: &ContainerPlan,
        plan: &Plan,
    ) -> BTreeMap<String, String> {
        let listed = |entries: Vec<String>| entries.join(",");
        let settings = [
            (
                launch::BROKER,
                format!("{}:{}", self.settings.service, self.settings.broker_port),
            ),
            (
                launch::CLUSTER_KEY_FILE,
                format!("{IDENTITY_FOLDER}/cluster-key"),
            ),
            (launch::TOKEN_FILE, format!("{IDENTITY_FOLDER}/token")),
            (launch::CONTAINER, container.name.clone()),
            (
                launch::SECRET_PATHS,
                listed(selection.paths().iter().map(ToString::to_string).collect()),
            ),
            (
                launch::ENV_MAP,
                listed(
                    selection
                        .env_map()
                        .iter()
                        .map(ToString::to_string)
                        .collect(),
                ),
            ),
            (
                launch::FILES,
                listed(selection.files().iter().map(ToString::to_string).collect()),
            ),
            (launch::RUN_FOLDER, run_volume::FOLDER.into()),
            (launch::ROTATION, lifecycle.rotation.as_str().into()),
            (
                launch::ROTATION_SIGNAL,
                lifecycle.signal.clone().unwrap_or_default(),
            ),
            (launch::EXEC_MODE, lifecycle.exec_mode.to_string()),
            (
                launch::INTERPOSER,
                if lifecycle.interposer {
                    format!("{WRAPPER_FOLDER}/{}", launch::INTERPOSER_NAME)
                } else {
                    String::new()
                },
            ),
            (
                launch::ROLE,
                plan.role
                    .as_ref()
                    .map(ToString::to_string)
                    .unwrap_or_default(),
            ),
            (
                launch::START_DEADLINE,
                plan.start_deadline.clone().unwrap_or_default(),
            ),
            (
                launch::TERMINATION_LOG,
                container
                    .termination_message_path
                    .clone()
                    .unwrap_or("/dev/termination-log".into()),
            ),
        ];

        let store = self
            .settings
            .direct_store()
            .map(|_| (launch::STORE_ADDRESS, plan.store_address.clone()));
        settings
            .into_iter()
            .chain(store)
            .map(|(name, value)| (format!("{SETTING_PREFIX}{name}"), escape(&value)))
            .collect()
    }
}
