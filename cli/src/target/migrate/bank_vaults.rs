//! Bank-Vaults' webhook replaces a variable whose value is `vault:PATH#FIELD`.

use anyhow::{Context, Result, ensure};
use cloudtaser_kube_api::pod::containers;

use super::change::{Change, Origin};
use super::secret_uses::config_map_names;
use super::store_reference::{plain_reference, refers};
use super::surroundings::Surroundings;
use crate::target::workloads::Workload;

const DOMAINS: [&str; 2] = [
    "vault.security.banzaicloud.io/",
    "secrets-webhook.security.bank-vaults.io/",
];
/// These change what the app gets, and have no counterpart.
const UNMATCHED: [&str; 5] = [
    "from-path",
    "ct-configmap",
    "agent-configmap",
    "vault-namespace",
    "passthrough",
];

fn own_annotations(workload: &Workload) -> impl Iterator<Item = &String> {
    workload
        .annotations
        .keys()
        .filter(|key| DOMAINS.iter().any(|domain| key.starts_with(domain)))
}

pub fn is_used(workload: &Workload) -> bool {
    let mut values = containers(&workload.pod)
        .flat_map(|it| it.env.iter().flatten())
        .filter_map(|it| it.value.as_deref());
    let is_skipped = own_annotations(workload).any(|key| {
        key.ends_with("/mutate") && workload.annotations.get(key).is_some_and(|it| it == "skip")
    });
    !is_skipped && (own_annotations(workload).next().is_some() || values.any(refers))
}

pub fn take_over(
    workload: &Workload,
    surroundings: &Surroundings,
    change: &mut Change,
) -> Result<()> {
    for name in config_map_names(&workload.pod) {
        let has_references = surroundings
            .config_maps
            .get(&name)
            .is_some_and(|map| map.has_store_references);
        ensure!(
            !has_references,
            "its ConfigMap {name} holds references for Bank-Vaults. Put them into the pod's env"
        );
    }
    if !is_used(workload) {
        return Ok(());
    }
    for key in own_annotations(workload) {
        ensure!(
            !UNMATCHED.iter().any(|end| key.ends_with(end)),
            "{key} has no counterpart. Write our annotations by hand"
        );
        change.annotations.insert(key.clone(), None);
    }
    for container in containers(&workload.pod) {
        for variable in container.env.iter().flatten() {
            let Some(value) = variable.value.as_deref().filter(|value| refers(value)) else {
                continue;
            };
            let why = || {
                format!(
                    "{} is no plain vault:PATH#FIELD: it pins a version, writes, or is a template",
                    variable.name
                )
            };
            let ((path, field), own) = (
                plain_reference(value).with_context(why)?,
                change.container(container),
            );
            own.variables
                .insert(variable.name.clone(), Origin::in_the_store(path, field));
            own.removed_variables.insert(variable.name.clone());
        }
    }
    Ok(())
}
