//! Plans one namespace: which Secrets get a stand-in, and which workloads need grants for them or a patch.

use std::collections::BTreeMap;

use anyhow::Result;
use cloudtaser_kube_api::annotations::{ROLE, opts_in};
use cloudtaser_kube_api::stand_in::CloudTaserSecret;
use cloudtaser_protocol::Label;

use super::change::Change;
use super::namespace_objects::NamespaceObjects;
use super::planner::{self, Patched};
use super::pull_secrets::PullSecrets;
use super::{copiers, helm_releases, references, stand_in_uses, stand_ins};
use crate::plan::{self, Obstacle, Plan};
use crate::target::cluster::Cluster;
use crate::target::workloads::Workload;

pub async fn add(
    cluster: &Cluster,
    namespace: &Label,
    mut workloads: Vec<Workload>,
    path_prefix: &str,
    pull_secrets: &mut PullSecrets,
    plan: &mut Plan,
) -> Result<()> {
    let client = &cluster.client;
    let revisions = helm_releases::read(client, namespace).await?;
    let is_live = |hook: &Workload| {
        workloads
            .iter()
            .any(|live| live.to_string() == hook.to_string())
    };
    let mut hooks = helm_releases::hooks(&revisions, namespace);
    hooks.retain(|hook| !is_live(hook) && planner::has_something_to_move(hook));
    workloads.extend(hooks);

    let mut objects = NamespaceObjects::load(client, namespace, &workloads, path_prefix).await?;
    copiers::convert(client, namespace, &mut objects.secrets).await?;
    let existing = stand_ins::list(cluster, namespace.as_str()).await?;
    pull_secrets
        .choose(
            cluster,
            namespace,
            &workloads,
            &existing,
            &mut objects.secrets,
        )
        .await?;
    let mut secrets = choose_secrets(namespace, &workloads, &objects, &existing, plan);
    helm_releases::note_survivors(client, namespace, &revisions, &mut secrets).await?;

    for workload in &workloads {
        for (secret, key) in stand_in_uses::keys_in_arguments(&workload.pod, &secrets) {
            // An optional reference may name a key that the stand-in can never have.
            if let Some(secret) = secrets.get_mut(&secret)
                && secret.stand_in()?.entry(&key).is_some()
            {
                secret.allow_in_arguments.insert(key);
            }
        }
        add_workload(workload, &objects, &secrets, plan);
    }
    plan.secrets.extend(secrets.into_values());
    Ok(())
}

pub fn obstacle(workload: &Workload, reason: String) -> Obstacle {
    Obstacle {
        namespace: workload.namespace.clone(),
        kind: workload.kind.name().into(),
        name: workload.name(),
        reason,
    }
}

/// Returns those that get a stand-in, by name. A stand-in serves every pod, so one workload can keep a Secret from it.
fn choose_secrets(
    namespace: &Label,
    workloads: &[Workload],
    objects: &NamespaceObjects,
    existing: &BTreeMap<String, CloudTaserSecret>,
    plan: &mut Plan,
) -> BTreeMap<String, plan::Secret> {
    let mut chosen = BTreeMap::new();
    let mut reasons = BTreeMap::new();
    for (name, secret) in &objects.secrets {
        match secret {
            Ok(secret) => _ = chosen.insert(name.clone(), secret.clone()),
            Err(why) => _ = reasons.insert(name.clone(), format!("it {why}")),
        }
    }
    for workload in workloads {
        let config_has_a_role = objects
            .default_config
            .as_ref()
            .is_some_and(|config| config.vault_role.is_some());
        let has_another_role = workload.annotations.contains_key(ROLE)
            || (opts_in(&workload.annotations) && config_has_a_role);
        for used in stand_in_uses::uses_in(&workload.pod) {
            let reason = match (chosen.get(&used.secret), &used.key) {
                (None, _) if used.is_optional => continue,
                (None, _) => "it does not exist".to_owned(),
                (Some(secret), Some(key)) if !used.is_optional && !secret.keys.contains(key) => {
                    format!("it has no key {key}, which {workload} needs")
                }
                _ if has_another_role => format!(
                    "{workload} reads under a role of its own. Grant that, and write the stand-in by hand"
                ),
                _ => continue,
            };
            reasons.entry(used.secret).or_insert(reason);
        }
    }
    chosen.retain(|name, _| !reasons.contains_key(name) && !existing.contains_key(name));
    // While such a Secret is there, its move may be unfinished.
    for (name, stand_in) in existing {
        if let Some(Ok(secret)) = objects.secrets.get(name)
            && stand_in.check().is_ok()
        {
            chosen.insert(name.clone(), with_existing_stand_in(secret, stand_in));
        }
    }
    for (name, reason) in reasons {
        if !existing.contains_key(&name) {
            plan.cannot_move.push(Obstacle {
                namespace: namespace.clone(),
                kind: "Secret".into(),
                name,
                reason,
            });
        }
    }
    chosen
}

fn with_existing_stand_in(secret: &plan::Secret, stand_in: &CloudTaserSecret) -> plan::Secret {
    plan::Secret {
        has_stand_in: true,
        in_store: Some(stand_in.spec.clone()),
        path: None,
        revision: None,
        note: Some("it has a stand-in already, so nothing is copied".into()),
        ..secret.clone()
    }
}

/// A workload can move in part.
fn add_workload(
    workload: &Workload,
    objects: &NamespaceObjects,
    secrets: &BTreeMap<String, plan::Secret>,
    plan: &mut Plan,
) {
    let mut change = Change::default();
    if planner::uses_another_injector(workload) {
        match planner::change_for(workload, objects, Patched::OtherInjectors) {
            Ok(found) => change = found,
            Err(why) => plan
                .cannot_move
                .push(obstacle(workload, format!("{why:#}"))),
        }
    }
    let mut entry = planner::plan_entry(workload, &change);
    entry.secrets = references::secrets_for_containers(&workload.pod);
    entry.secrets.retain(|name| secrets.contains_key(name));
    for used in stand_in_uses::uses_in(&workload.pod) {
        if secrets.contains_key(&used.secret) {
            entry.uses.push(used.describe());
        }
    }
    for name in references::pull_secrets(&workload.pod) {
        if secrets.get(&name).is_some_and(|secret| secret.pull_secret) {
            entry
                .uses
                .push(format!("the kubelet pulls its images with {name}"));
            entry.secrets.insert(name);
        }
    }
    if !entry.secrets.is_empty() || !entry.store_fields.is_empty() {
        plan.workloads.push(entry);
    }
}
