//! A container that gets secrets: its place in the pod, and the command that it runs.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use cloudtaser_kube_api::expansion::escape;
use cloudtaser_protocol::{launch, signals};
use k8s_openapi::api::core::v1::{Container, PodSpec};

use super::pod_plan::PodPlan;
use super::secrets::ContainerPlan;
use crate::admission::pod::layout::{init_containers, is_wrapped};
use crate::admission::pod::references::References;
use crate::image_registry::Inspected;

pub struct Target<'a> {
    pub container: &'a Container,
    pub list: ContainerList,
    pub index: usize,
    pub plan: ContainerPlan,
    /// Absent for a container that has the wrapper already.
    pub wrapping: Option<Wrapping>,
}

#[derive(Clone, Copy)]
pub enum ContainerList {
    InitContainers,
    Containers,
}

/// How the wrapper goes in front of a container's app.
pub struct Wrapping {
    /// The app's program and its arguments.
    pub command: Vec<String>,
    /// `command` lacks the image's entrypoint, which the node tells the wrapper at its start.
    pub entrypoint_from_node: bool,
    /// The image with the digest whose entrypoint is in `command`.
    pub pinned_image: Option<String>,
    pub stop_signal: Option<i32>,
    /// Though the container has its own `command`, the node service is asked for the image's stop signal.
    pub stop_signal_from_node: bool,
    pub references: References,
    /// The words of `command` that may refer to a stand-in's value, by their places.
    pub argument_templates: BTreeMap<usize, String>,
    pub start_deadline: Duration,
    pub keeps_capabilities: bool,
}

/// What the resolver has learned about a container's image.
pub enum ImageFacts {
    /// The container's own `command` replaces the image's.
    NotNeeded,
    LeftToTheNode,
    StopSignalLeftToTheNode,
    Inspected(Inspected),
    /// The container has its own `command`, so only this matters. An image need not name one.
    StopSignal(Option<i32>),
    /// The stop signal matters, and the image registry did not tell it.
    StopSignalUnknown,
}

impl<'a> Target<'a> {
    /// Each plan goes to the first container of its name. The API server refuses a pod that has a name twice.
    pub(super) fn all_in(
        spec: &'a PodSpec,
        mut plans: BTreeMap<String, ContainerPlan>,
    ) -> Vec<Self> {
        let mut targets = Vec::new();
        for list in [ContainerList::InitContainers, ContainerList::Containers] {
            let containers = match list {
                ContainerList::InitContainers => init_containers(spec),
                ContainerList::Containers => &spec.containers,
            };
            for (index, container) in containers.iter().enumerate() {
                if let Some(plan) = plans.remove(&container.name) {
                    targets.push(Self {
                        container,
                        list,
                        index,
                        plan,
                        wrapping: None,
                    });
                }
            }
        }
        targets
    }

    pub fn keeps_capabilities(&self) -> bool {
        self.wrapping
            .as_ref()
            .is_some_and(|wrapping| wrapping.keeps_capabilities)
    }

    /// A container is not new if an earlier call has injected it, or if the pod is a copy of an injected one.
    pub(super) fn is_new(&self) -> bool {
        !is_wrapped(self.container)
    }

    pub(super) fn needs_stop_signal_of_image(&self, pod: &PodPlan) -> bool {
        self.is_new()
            && own_stop_signal(self.container).is_none()
            && self.plan.may_restart_in_place(pod)
    }

    /// Sets `wrapping`, if the container is new.
    pub(super) fn plan_wrapping(
        &mut self,
        pod: &PodPlan,
        image: ImageFacts,
        keeps_capabilities: bool,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        if !self.is_new() {
            return Ok(());
        }
        let container = self.container;
        let command = app_command(container, &image);
        let entrypoint_from_node = matches!(image, ImageFacts::LeftToTheNode);
        let stop_signal_from_node = matches!(image, ImageFacts::StopSignalLeftToTheNode);
        ensure!(
            entrypoint_from_node || !command.is_empty(),
            "its image has neither ENTRYPOINT nor CMD. Set the container's `command`"
        );

        let mut pinned_image = None;
        let mut stop_signal_of_image = None;
        match image {
            ImageFacts::NotNeeded
            | ImageFacts::LeftToTheNode
            | ImageFacts::StopSignalLeftToTheNode => {}
            ImageFacts::Inspected(image) => {
                pinned_image = Some(image.pinned);
                stop_signal_of_image = image.stop_signal;
                warnings.extend(image.warning);
            }
            ImageFacts::StopSignal(signal) => stop_signal_of_image = signal,
            ImageFacts::StopSignalUnknown => warnings.push(format!(
                "the registry did not tell the STOPSIGNAL of {}, so a restart in place sends TERM.",
                container.name
            )),
        }
        let start_deadline = match pod.start_deadline(container) {
            Some(deadline) => launch::parse_start_deadline(deadline)?,
            None => launch::DEFAULT_START_DEADLINE,
        };
        self.wrapping = Some(Wrapping {
            argument_templates: self.plan.served.variables.argument_templates(&command)?,
            command,
            entrypoint_from_node,
            pinned_image,
            stop_signal_from_node,
            stop_signal: own_stop_signal(container).or(stop_signal_of_image),
            references: References::find(container, &self.plan.selection)?,
            start_deadline,
            keeps_capabilities,
        });
        Ok(())
    }
}

/// Combines the container's words with its image's, as the runtime would.
fn app_command(container: &Container, image: &ImageFacts) -> Vec<String> {
    let own_arguments = container.args.as_deref().unwrap_or_default();
    let ImageFacts::Inspected(image) = image else {
        let own_command = container.command.as_deref().unwrap_or_default();
        return [own_command, own_arguments].concat();
    };
    // The kubelet expands `$(NAME)` in a pod's words and never in an image's, so the image's are escaped.
    let mut command: Vec<String> = image.entrypoint.iter().map(|word| escape(word)).collect();
    if own_arguments.is_empty() {
        command.extend(image.cmd.iter().map(|word| escape(word)));
    } else {
        command.extend_from_slice(own_arguments);
    }
    command
}

fn own_stop_signal(container: &Container) -> Option<i32> {
    let name = container.lifecycle.as_ref()?.stop_signal.as_deref()?;
    match signals::parse(name) {
        Ok(signal) => Some(signal),
        Err(_) => {
            // The error quotes the pod's text.
            tracing::debug!("a container's stopSignal is unknown, and is passed over");
            None
        }
    }
}
