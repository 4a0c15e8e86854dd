//! Checks that a finished pod is injected as its plan says.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use cloudtaser_kube_api::annotations::{CONTAINERS, EBPF, INJECT, enforcement_of};
use cloudtaser_kube_api::pod::containers;
use cloudtaser_protocol::launch::COPY_STEP;
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use kube::ResourceExt;

use crate::admission::plan::s3_proxy::{S3Plan, proxy_in};
use crate::admission::plan::{Plan, wrapper_settings};
use crate::admission::pod::layout::{
    WRAPPER_VOLUME, has_volume, is_injected, is_wrapped, mounts_wrapper_image,
};

const ADVICE: &str = "Another webhook may have changed the pod after ours, or its config changed just now. Try again";

pub fn check_follows_plan(pod: &Pod, spec: &PodSpec, plan: &Plan) -> Result<()> {
    if let Some(name) = plan.stand_ins.fingerprints.keys().next() {
        bail!(
            "the pod still refers to the stand-in {name}. If that was made just now, try again. If another webhook adds \
             the pod's only reference to a Secret, annotate the pod with {INJECT}: \"false\", so that ours runs again"
        );
    }
    ensure!(
        !plan.containers.is_empty(),
        "no container of the pod would get the secrets. List those that should in {CONTAINERS}"
    );
    for container in containers(spec) {
        let Some(container_plan) = plan.containers.get(&container.name) else {
            continue;
        };
        let settings = wrapper_settings(container, container_plan, &plan.pod);
        ensure!(
            is_wrapped(container) && has_settings(container, &settings),
            "the container {} is not injected as its annotations ask. {ADVICE}",
            container.name
        );
    }
    let mut before_copy_step = containers(spec).take_while(|container| container.name != COPY_STEP);
    let wrapper_comes_too_late = !mounts_wrapper_image(spec) && before_copy_step.any(is_wrapped);
    ensure!(
        has_volume(spec, WRAPPER_VOLUME),
        "the pod lacks the wrapper's volume. If the API server has image volumes off, set the chart's \
         wrapper.imageVolume=false. {ADVICE}"
    );
    ensure!(
        is_injected(pod) && !wrapper_comes_too_late,
        "the pod lacks the wrapper's volumes or its copy step. {ADVICE}"
    );
    ensure!(
        enforcement_of(pod.annotations()) == plan.pod.enforcement,
        "the pod lacks the annotation {EBPF}. {ADVICE}"
    );
    Ok(())
}

pub fn check_has_s3_proxy(pod: &Pod, spec: &PodSpec, plan: &S3Plan) -> Result<()> {
    let has_proxy = proxy_in(spec).is_some_and(|proxy| has_settings(proxy, &plan.settings));
    ensure!(
        has_proxy && is_injected(pod) && enforcement_of(pod.annotations()) == plan.pod.enforcement,
        "the pod does not have the S3 proxy as its annotations ask. {ADVICE}"
    );
    Ok(())
}

fn has_settings(container: &Container, settings: &BTreeMap<String, String>) -> bool {
    settings
        .iter()
        .all(|(name, value)| literal_value(container, name) == Some(value.as_str()))
}

/// Returns nothing for a variable that is absent, or that takes its value from elsewhere.
fn literal_value<'a>(container: &'a Container, name: &str) -> Option<&'a str> {
    // The last entry of a name is the one that counts.
    let variable = container
        .env
        .iter()
        .flatten()
        .rfind(|variable| variable.name == name)?;
    if variable.value_from.is_some() {
        return None;
    }
    Some(variable.value.as_deref().unwrap_or_default())
}
