//! Works out what `target protect` has to do, before any of it is done, and checks that the plan still covers it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use cloudtaser_host::note;
use cloudtaser_kube_api::annotations::opts_in;
use cloudtaser_kube_api::stand_in::CloudTaserSecret;
use cloudtaser_kube_api::{call, is_enrolled};
use cloudtaser_protocol::Label;
use k8s_openapi::api::core::v1::{PodSpec, Secret};
use kube::ResourceExt;
use tracing::debug;

use super::change::Change;
use super::namespace_objects::NamespaceObjects;
use super::outcome::Outcome;
use super::planner::{self, Patched};
use super::rollout::{self, Proof};
use super::{references, stand_ins};
use crate::plan::{self, Plan};
use crate::target::cluster::Cluster;
use crate::target::workloads::{self, Kind, Workload};

const CHANGED_SINCE: &str = "since the plan was made. Run `target discover` again";

/// Workloads that share Secrets. A stand-in serves them all at once, so they move together or not at all.
pub struct Group {
    pub namespace: Label,
    /// Those that do not exist yet.
    pub stand_ins: Vec<CloudTaserSecret>,
    /// Those that Git or an earlier run has made.
    pub existing: Vec<CloudTaserSecret>,
    /// The stand-ins whose Secret is there to go back to.
    pub removable: BTreeSet<String>,
    pub moves: Vec<Move>,
    /// The workloads that are not in the cluster between their runs, such as Helm's hooks.
    pub absent: Vec<String>,
}

pub struct Move {
    pub workload: Workload,
    /// Without one, stand-ins serve it all.
    pub patch: Option<Change>,
}

impl Move {
    /// The stand-in that only this workload's patch refers to.
    pub fn own_stand_in(&self) -> Option<&CloudTaserSecret> {
        Some(&self.patch.as_ref()?.templated_files.as_ref()?.stand_in)
    }
}

/// A workload that has moved already goes straight into `outcome`.
pub async fn find(cluster: &Cluster, plan: &Plan, outcome: &mut Outcome) -> Result<Vec<Group>> {
    let secrets = plan.secrets_by_name();
    let mut by_namespace = BTreeMap::<&Label, Vec<&plan::Workload>>::new();
    for planned in &plan.workloads {
        by_namespace
            .entry(&planned.namespace)
            .or_default()
            .push(planned);
    }
    let mut groups = Vec::new();
    for (namespace, planned) in by_namespace {
        let mut finder = Finder {
            cluster,
            plan,
            secrets: &secrets,
            namespace,
            existing: BTreeMap::new(),
        };
        if plan.makes_stand_ins() {
            finder.existing = stand_ins::list(cluster, namespace.as_str()).await?;
            finder.check_no_other_user(&planned).await?;
        }
        for members in sharing_secrets(&planned, plan.makes_stand_ins()) {
            groups.push(finder.group(&members, outcome).await?);
        }
    }
    Ok(groups)
}

struct Finder<'a> {
    cluster: &'a Cluster,
    plan: &'a Plan,
    secrets: &'a BTreeMap<String, &'a plan::Secret>,
    namespace: &'a Label,
    /// The namespace's stand-ins, by name.
    existing: BTreeMap<String, CloudTaserSecret>,
}

impl Finder<'_> {
    /// A service account that the plan leaves out has no grant, so its next pod would not start.
    async fn check_no_other_user(&self, planned: &[&plan::Workload]) -> Result<()> {
        let mut accounts_by_secret = BTreeMap::<&String, BTreeSet<&String>>::new();
        for workload in planned {
            for secret in self.without_a_stand_in(workload) {
                accounts_by_secret
                    .entry(secret)
                    .or_default()
                    .insert(&workload.service_account);
            }
        }
        let as_entry = |workload: Workload| {
            let mut entry = planner::plan_entry(&workload, &Change::default());
            entry.secrets = self.secrets_in(&workload.pod);
            Some(entry)
        };
        for live in workloads::list(&self.cluster.client, Some(self.namespace), as_entry).await? {
            for secret in &live.secrets {
                if accounts_by_secret
                    .get(secret)
                    .is_some_and(|accounts| !accounts.contains(&live.service_account))
                {
                    bail!(
                        "{live} uses the Secret {secret} too, and the plan grants it nothing. Run `target discover` again, \
                         or take {secret} out of each workload's secrets"
                    );
                }
            }
        }
        Ok(())
    }

    async fn group(&self, members: &[&plan::Workload], outcome: &mut Outcome) -> Result<Group> {
        let mut group = Group {
            namespace: self.namespace.clone(),
            stand_ins: Vec::new(),
            existing: Vec::new(),
            removable: BTreeSet::new(),
            moves: Vec::new(),
            absent: Vec::new(),
        };
        for planned in members {
            self.add_workload(planned, &mut group, outcome)
                .await
                .with_context(|| planned.to_string())?;
        }
        if self.plan.makes_stand_ins() {
            let names =
                BTreeSet::from_iter(members.iter().flat_map(|planned| planned.secret_names()));
            let mut in_pods = BTreeSet::new();
            for Move { workload, .. } in &group.moves {
                in_pods.extend(self.secrets_in_pods(workload).await?);
            }
            for secret in names.iter().filter_map(|name| self.secrets.get(name)) {
                let existing = self.existing.get(&secret.name);
                // Once no pod has the Secret, it is free to differ from the store.
                let is_in_use = existing.is_none() || in_pods.contains(&secret.name);
                if is_in_use && self.check_unchanged(secret).await? && !secret.has_stand_in {
                    group.removable.insert(secret.name.clone());
                }
                match existing {
                    Some(existing) => group
                        .existing
                        .push(CloudTaserSecret::new(&secret.name, existing.spec.clone())),
                    None => group
                        .stand_ins
                        .push(CloudTaserSecret::new(&secret.name, secret.stand_in_spec())),
                }
            }
        }
        Ok(group)
    }

    async fn add_workload(
        &self,
        planned: &plan::Workload,
        group: &mut Group,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let kind = Kind::from_name(&planned.kind).context("there is no such kind")?;
        let Some(workload) = kind
            .find(&self.cluster.client, &planned.namespace, &planned.name)
            .await?
        else {
            // One of Helm's hooks can be of any kind.
            ensure!(
                !kind.rolls_its_pods()
                    || (self.plan.makes_stand_ins() && planned.store_fields.is_empty()),
                "it has been deleted {CHANGED_SINCE}"
            );
            group.absent.push(planned.to_string());
            return Ok(());
        };
        let (needs_patch, needs_new_pods) = if self.plan.makes_stand_ins() {
            let needs_patch =
                !planned.store_fields.is_empty() && planner::uses_another_injector(&workload);
            (
                needs_patch,
                !self.without_a_stand_in(planned).is_empty()
                    || !self
                        .secrets_in_pods(&workload)
                        .await?
                        .is_disjoint(&planned.secrets),
            )
        } else {
            (
                !opts_in(&workload.annotations) || planner::has_something_to_move(&workload),
                false,
            )
        };
        debug!(%workload, needs_patch, needs_new_pods, "read a workload of the plan");
        if needs_patch {
            let patch = Some(self.change_as_planned(&workload, planned).await?);
            group.moves.push(Move { workload, patch });
        } else if needs_new_pods {
            group.moves.push(Move {
                workload,
                patch: None,
            });
        } else if let Some(proof) = self.proof_of_earlier_move(&workload).await? {
            outcome.add_moved(planned.to_string(), proof);
        } else {
            let why = self
                .cluster
                .command(&format!("why {} -n {}", planned.name, planned.namespace));
            note!("Warning: {planned} has moved, and not all of its pods work. See: {why}");
            outcome.unmoved.push(planned.to_string());
        }
        Ok(())
    }

    fn without_a_stand_in<'p>(&self, planned: &'p plan::Workload) -> Vec<&'p String> {
        let names = planned.secrets.iter();
        names
            .filter(|name| !self.existing.contains_key(*name))
            .collect()
    }

    async fn secrets_in_pods(&self, workload: &Workload) -> Result<BTreeSet<String>> {
        let pods = rollout::live_pods(self.cluster, workload).await?;
        let specs = pods.iter().flat_map(|pod| &pod.spec);
        Ok(specs.flat_map(|spec| self.secrets_in(spec)).collect())
    }

    /// A pull secret only counts if the plan moves it as one.
    fn secrets_in(&self, pod: &PodSpec) -> BTreeSet<String> {
        let mut names = references::pull_secrets(pod);
        names.retain(|name| {
            self.secrets
                .get(&format!("{}/{name}", self.namespace))
                .is_some_and(|secret| secret.pull_secret)
        });
        names.extend(references::secrets_for_containers(pod));
        names
    }

    /// Returns `None` if the move is unfinished, as when Git has patched the workload, or a run was killed.
    async fn proof_of_earlier_move(&self, workload: &Workload) -> Result<Option<Proof>> {
        let is_rolling = workload.kind.rolls_its_pods() && !workload.is_rolled_out();
        if is_rolling || !is_enrolled(&self.cluster.client, self.namespace.as_str()).await? {
            return Ok(None);
        }
        rollout::proof_of(self.cluster, workload).await
    }

    /// Returns whether the Secret exists. The user may have deleted it once its values were in the store.
    async fn check_unchanged(&self, secret: &plan::Secret) -> Result<bool> {
        let secrets = self.cluster.api_in::<Secret>(self.namespace.as_str());
        let Some(live) = call(secrets.get_metadata_opt(&secret.name)).await? else {
            return Ok(false);
        };
        ensure!(
            secret.revision.is_none() || secret.revision == live.metadata.resource_version,
            "the Secret {secret} has changed {CHANGED_SINCE}"
        );
        Ok(true)
    }

    /// Works out the live workload's patch, and refuses it if the plan's grants and copies would not cover it.
    async fn change_as_planned(
        &self,
        workload: &Workload,
        planned: &plan::Workload,
    ) -> Result<Change> {
        // The plan's entries replace the paths below, and a Secret that the plan lacks is refused, so any prefix does.
        let workloads = std::slice::from_ref(workload);
        let mut objects =
            NamespaceObjects::load(&self.cluster.client, self.namespace, workloads, "kv").await?;
        objects.planned_paths = planned.store_fields.keys().cloned().collect();
        let mut patched = Patched::OtherInjectors;
        if !self.plan.makes_stand_ins() {
            patched = Patched::SecretsToo;
            for secret in planned
                .secret_names()
                .filter_map(|name| self.secrets.get(&name))
            {
                self.check_unchanged(secret).await?;
                objects
                    .secrets
                    .insert(secret.name.clone(), Ok((*secret).clone()));
            }
        }

        let change = planner::change_for(workload, &objects, patched)?;
        let live = planner::plan_entry(workload, &change);
        let is_covered = live.secrets.is_subset(&planned.secrets)
            && live.store_fields == planned.store_fields
            && live.service_account == planned.service_account;
        ensure!(is_covered, "it has changed {CHANGED_SINCE}");
        if let Some(files) = &change.templated_files {
            let name = files.stand_in.name_any();
            ensure!(
                self.existing
                    .get(&name)
                    .is_none_or(|existing| existing.spec == files.stand_in.spec),
                "the stand-in {name} exists, and has other templates. Delete it"
            );
            let secrets = self.cluster.api_in::<Secret>(self.namespace.as_str());
            ensure!(
                call(secrets.get_metadata_opt(&name)).await?.is_none(),
                "its stand-in would be named {name}, as a Secret is. Rename that Secret"
            );
        }
        Ok(change)
    }
}

/// Sorts the workloads into groups, each in the plan's order. Patched workloads share nothing.
fn sharing_secrets<'a>(
    planned: &[&'a plan::Workload],
    makes_stand_ins: bool,
) -> Vec<Vec<&'a plan::Workload>> {
    let mut users = BTreeMap::<&String, Vec<usize>>::new();
    if makes_stand_ins {
        for (index, workload) in planned.iter().enumerate() {
            for secret in &workload.secrets {
                users.entry(secret).or_default().push(index);
            }
        }
    }
    let mut left = BTreeMap::from_iter(planned.iter().copied().enumerate());
    let mut groups = Vec::new();
    while let Some(first) = left.keys().next().copied() {
        let mut group = BTreeMap::new();
        let mut reached = vec![first];
        while let Some(index) = reached.pop() {
            if let Some(workload) = left.remove(&index) {
                reached.extend(
                    workload
                        .secrets
                        .iter()
                        .filter_map(|secret| users.remove(secret))
                        .flatten(),
                );
                group.insert(index, workload);
            }
        }
        groups.push(group.into_values().collect());
    }
    groups
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn workloads_move_together_through_any_chain_of_shared_secrets() {
        let workloads = [
            ("a", vec!["x"]),
            ("b", vec!["z"]),
            ("c", vec!["y"]),
            ("d", vec!["x", "y"]),
            ("e", vec![]),
        ];
        let workloads = workloads.map(|(name, secrets)| {
            let workload = json!({ "namespace": "shop", "kind": "Job", "name": name, "service_account": "a", "uses": [], "secrets": secrets });
            serde_json::from_value::<plan::Workload>(workload).unwrap()
        });
        let names = |makes_stand_ins| {
            let groups = sharing_secrets(&workloads.each_ref(), makes_stand_ins).into_iter();
            Vec::from_iter(groups.map(|group| {
                String::from_iter(group.iter().map(|workload| workload.name.as_str()))
            }))
        };
        assert_eq!(names(true), ["acd", "b", "e"]);
        assert_eq!(names(false), ["a", "b", "c", "d", "e"]);
    }
}
