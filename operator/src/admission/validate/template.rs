//! Finds a workload's pod template, and refuses the mistakes that only a workload can have.

use anyhow::{Result, bail};
use cloudtaser_kube_api::annotations::{CONTAINERS, INJECT, s3};
use k8s_openapi::api::core::v1::{PodSpec, PodTemplateSpec};
use kube::api::ObjectMeta;
use serde_json::Value;

use crate::admission::plan::Plan;
use crate::admission::request::read_as;
use crate::admission::wishes::{Wishes, authorship};

/// A CronJob's template, and every other workload's.
const TEMPLATE_POINTERS: [&str; 2] = ["/spec/jobTemplate/spec/template", "/spec/template"];
/// The annotations of a workload that do not reach its pods.
const OUTER_ANNOTATIONS: [&str; 2] = [
    "/metadata/annotations",
    "/spec/jobTemplate/metadata/annotations",
];

pub struct Template<'a> {
    pub metadata: ObjectMeta,
    pub spec: PodSpec,
    workload: &'a Value,
    /// Where the template is in the workload.
    pointer: &'static str,
}

impl<'a> Template<'a> {
    pub fn find_in(workload: &'a Value) -> Result<Option<Self>> {
        for pointer in TEMPLATE_POINTERS {
            if let Some(template) = workload.pointer(pointer) {
                let template: PodTemplateSpec = read_as(template)?;
                return Ok(Some(Self {
                    metadata: template.metadata.unwrap_or_default(),
                    spec: template.spec.unwrap_or_default(),
                    workload,
                    pointer,
                }));
            }
        }
        Ok(None)
    }

    /// For a template that does not opt in.
    pub fn check_opt_in_is_not_misplaced(&self) -> Result<()> {
        let annotations = self.metadata.annotations.as_ref();
        let template_opts_out =
            annotations.is_some_and(|annotations| annotations.contains_key(INJECT));
        // A controller copies its own annotations to what it makes, and was checked itself.
        let is_made_by_a_controller = self
            .workload
            .pointer("/metadata/ownerReferences/0")
            .is_some();
        if template_opts_out || is_made_by_a_controller {
            return Ok(());
        }
        for pointer in OUTER_ANNOTATIONS {
            if let Some(annotations) = self.workload.pointer(pointer)
                && annotations.get(INJECT).is_some_and(|value| value == "true")
            {
                bail!(
                    "{INJECT} is on the workload, where it does nothing. Move it into the pod template"
                );
            }
        }
        Ok(())
    }

    /// The app would then write to its bucket in the clear.
    pub fn check_s3_proxy_is_not_misplaced(&self) -> Result<()> {
        let key = format!("{}backend", s3::PREFIX);
        let is_outside = OUTER_ANNOTATIONS.iter().any(|pointer| {
            self.workload
                .pointer(pointer)
                .is_some_and(|all| all.get(&key).is_some())
        });
        if is_outside
            && self
                .metadata
                .annotations
                .as_ref()
                .is_none_or(|all| !all.contains_key(&key))
        {
            bail!("{key} is on the workload, where it does nothing. Move it into the pod template");
        }
        Ok(())
    }

    pub fn check_no_added_container_gets_secrets(
        &self,
        wishes: &Wishes,
        plan: &Plan,
    ) -> Result<()> {
        let workload: ObjectMeta = read_as(self.workload.get("metadata").unwrap_or(&Value::Null))?;
        // A container that refers to a stand-in has asked for it, whoever wrote it.
        let chosen = plan
            .containers
            .keys()
            .filter(|name| wishes.containers.contains_key(*name));
        if !wishes.lists_containers
            && let Some(added) = authorship::find_added_to_template(&workload, self.pointer, chosen)
        {
            bail!(
                "another webhook adds the container {added} to the template, where it would get the secrets too. List those that should in {CONTAINERS}"
            );
        }
        Ok(())
    }
}
