//! Tells which platforms a pod can be scheduled on, and whether the wrapper is built for one of them.

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, PodSpec};

pub const OS_LABEL: &str = "kubernetes.io/os";
pub const ARCH_LABEL: &str = "kubernetes.io/arch";

/// Refuses a pod that can run on none of the wrapper's platforms.
pub fn check(spec: &PodSpec, wrapper_platforms: &[String]) -> Result<()> {
    if wrapper_platforms
        .iter()
        .any(|platform| allows(spec, platform))
    {
        return Ok(());
    }
    let asked: Vec<String> = alternatives(spec)
        .iter()
        .map(|requirements| describe(requirements))
        .collect();
    bail!(
        "the pod asks for a platform that has no wrapper ({}). The wrapper is built for {}: run the pod there, or add the \
         platform to the wrapper's image and to the chart's wrapper.platforms",
        asked.join(", or "),
        wrapper_platforms.join(", ")
    )
}

/// Whether the pod may be scheduled on `platform`, which is `os/architecture`.
pub fn allows(spec: &PodSpec, platform: &str) -> bool {
    let (os, architecture) = platform.split_once('/').unwrap_or_default();
    let is_met = |requirement: &NodeSelectorRequirement| {
        let actual = if requirement.key == OS_LABEL {
            os
        } else {
            architecture
        };
        let is_listed = requirement
            .values
            .iter()
            .flatten()
            .any(|value| value == actual);
        match requirement.operator.as_str() {
            "In" => is_listed,
            "NotIn" => !is_listed,
            _ => true,
        }
    };
    alternatives(spec)
        .iter()
        .any(|requirements| requirements.iter().all(is_met))
}

pub fn label_in<'a>(
    label: &str,
    values: impl IntoIterator<Item = &'a str>,
) -> NodeSelectorRequirement {
    NodeSelectorRequirement {
        key: label.into(),
        operator: "In".into(),
        values: Some(values.into_iter().map(String::from).collect()),
    }
}

/// What the pod requires of the two platform labels. A node must meet every requirement of one alternative.
fn alternatives(spec: &PodSpec) -> Vec<Vec<NodeSelectorRequirement>> {
    let mut common = Vec::new();
    for (label, value) in spec.node_selector.iter().flatten() {
        if is_platform_label(label) {
            common.push(label_in(label, [value.as_str()]));
        }
    }
    if let Some(os) = &spec.os {
        common.push(label_in(OS_LABEL, [os.name.as_str()]));
    }

    let terms = match required_node_affinity(spec) {
        Some(required) if !required.node_selector_terms.is_empty() => &required.node_selector_terms,
        _ => return vec![common],
    };
    let mut alternatives = Vec::new();
    for term in terms {
        let in_term = term.match_expressions.iter().flatten();
        let about_platform = in_term.filter(|requirement| is_platform_label(&requirement.key));
        alternatives.push(common.iter().chain(about_platform).cloned().collect());
    }
    alternatives
}

fn required_node_affinity(spec: &PodSpec) -> Option<&NodeSelector> {
    let node_affinity = spec.affinity.as_ref()?.node_affinity.as_ref()?;
    node_affinity
        .required_during_scheduling_ignored_during_execution
        .as_ref()
}

fn is_platform_label(label: &str) -> bool {
    label == OS_LABEL || label == ARCH_LABEL
}

fn describe(requirements: &[NodeSelectorRequirement]) -> String {
    let mut described = Vec::new();
    for requirement in requirements {
        let values = requirement.values.as_deref().unwrap_or_default().join("|");
        described.push(format!(
            "{} {} {values}",
            requirement.key, requirement.operator
        ));
    }
    described.join(" and ")
}

/// Fargate's own webhook, which is called before ours, names its scheduler. A virtual node has a taint.
pub fn asks_for_a_node_without_daemon_sets(spec: &PodSpec) -> bool {
    let mut tolerated = spec
        .tolerations
        .iter()
        .flatten()
        .filter_map(|toleration| toleration.key.as_deref());
    spec.scheduler_name.as_deref() == Some("fargate-scheduler")
        || tolerated.any(|key| key == "virtual-kubelet.io/provider")
}
