//! `target protect`: moves a plan's workloads one at a time, and stops at the first that fails.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use cloudtaser_host::output::say_json;
use cloudtaser_host::{daemon, note};
use cloudtaser_kube_api::annotations::{ENROL_LABEL, opts_in};
use cloudtaser_kube_api::pod::is_ready;
use cloudtaser_kube_api::secret_references;
use cloudtaser_kube_api::{call, is_enrolled};
use cloudtaser_protocol::Label;
use cloudtaser_protocol::text::printable;
use futures::FutureExt;
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tokio::time::sleep;

use super::moves::{self, Group, Move};
use super::outcome::Outcome;
use super::rollout::{self, Edit, Pace, Proof, Rollout};
use super::{kustomize, planner, stand_ins, unused};
use crate::checks::{Check, State, report};
use crate::plan::PlanFile;
use crate::target::cluster::{Cluster, OperatorNamespace};
use crate::target::diagnose::hops::{self, DeliveryPath};
use crate::target::diagnose::injection::is_injected;
use crate::target::workloads::Kind;

/// How long the API server's own copy of a namespace may take to have the label.
const ENROLMENT_WAIT: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    file: PlanFile,
    /// Only the plan's workloads in this namespace
    #[arg(long, short)]
    namespace: Option<Label>,
    /// Write Kustomize components there, and change nothing in the cluster
    #[arg(long, value_name = "DIR")]
    kustomize: Option<PathBuf>,
    /// Only check, and list the workloads that would change
    #[arg(long, conflicts_with = "kustomize")]
    dry_run: bool,
    #[command(flatten)]
    pace: Pace,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(cluster: &Cluster, arguments: Arguments) -> Result<()> {
    let mut plan = cluster.load_plan(&arguments.file).await?;
    if let Some(namespace) = &arguments.namespace {
        plan.workloads
            .retain(|workload| workload.namespace == *namespace);
    }
    check_cluster_can_deliver(cluster, &arguments).await?;

    let mut outcome = Outcome::default();
    let groups = moves::find(cluster, &plan, &mut outcome)
        .await
        .context("nothing was changed")?;
    if let Some(folder) = &arguments.kustomize {
        write_components(folder, &groups)?;
    }

    let mut interrupted = pin!(daemon::stop_requested()?.fuse());
    let changes_the_cluster = arguments.kustomize.is_none() && !arguments.dry_run;
    for group in &groups {
        let mut proofs = None;
        if group.stand_ins.is_empty() && group.moves.is_empty() {
            proofs = Some(Vec::new());
        } else if changes_the_cluster && outcome.failure.is_none() {
            match move_group(cluster, &arguments.pace, group, &mut interrupted).await {
                Ok(found) => proofs = Some(found),
                Err(error) => outcome.failure = Some(format!("{error:#}")),
            }
        }
        add_to_outcome(group, proofs, &mut outcome);
    }

    match unused::find(cluster, &plan, &outcome.unmoved).await {
        Ok(leftovers) => outcome.leftovers = leftovers,
        Err(error) => note!(
            "Which Secrets are unused is not known: {}",
            printable(&format!("{error:#}"))
        ),
    }
    if arguments.json {
        say_json(&outcome)?;
    } else {
        outcome.show(cluster);
    }
    if let Some(failure) = &outcome.failure {
        bail!(printable(failure));
    }
    Ok(())
}

/// Reports only the checks that failed or have a fix.
async fn check_cluster_can_deliver(cluster: &Cluster, arguments: &Arguments) -> Result<()> {
    let installation = cluster.installation(&OperatorNamespace::default()).await?;
    let mut checks = DeliveryPath::check(cluster, &installation)
        .await?
        .into_checks();
    checks.push(hops::any_node(cluster, &installation).await?);
    checks.retain(|check| check.fix.is_some() || check.has_failed());
    if checks.iter().any(Check::has_failed) {
        return report(&checks, arguments.json).context("nothing was changed");
    }
    for check in &checks {
        note!("Warning: {}: {}.", check.part, printable(&check.finding));
    }
    Ok(())
}

fn write_components(folder: &Path, groups: &[Group]) -> Result<()> {
    kustomize::write(folder, groups)?;
    note!(
        "Add {}/NAMESPACE to the `components` of each namespace's kustomization.",
        folder.display()
    );
    note!(
        "Label each namespace with cloudtaser.io/inject=true first, or its new pods are refused."
    );
    if groups.iter().any(|group| !group.stand_ins.is_empty()) {
        note!(
            "Once the stand-ins are applied, run this command without --kustomize. It then only restarts their pods."
        );
    }
    Ok(())
}

/// `proofs` has one for each move, if the group has moved.
fn add_to_outcome(group: &Group, proofs: Option<Vec<Proof>>, outcome: &mut Outcome) {
    let names = group.moves.iter().map(|step| step.workload.to_string());
    let Some(proofs) = proofs else {
        outcome.unmoved.extend(names.chain(group.absent.clone()));
        return;
    };
    for (name, proof) in names.zip(proofs) {
        outcome.add_moved(name, proof);
    }
    for name in &group.absent {
        outcome.add_moved(name.clone(), Proof::OnlyAdmitted);
    }
}

/// After a failure, new pods get the Secrets again.
async fn move_group(
    cluster: &Cluster,
    pace: &Pace,
    group: &Group,
    interrupted: &mut (impl Future<Output = ()> + Unpin),
) -> Result<Vec<Proof>> {
    ensure!(
        (&mut *interrupted).now_or_never().is_none(),
        "the command was interrupted"
    );
    let namespace = group.namespace.as_str();
    for Move { workload, .. } in &group.moves {
        let live = workload
            .kind
            .get(&cluster.client, &workload.namespace, &workload.name())
            .await?;
        ensure!(
            !live.can_be_restarted() || live.is_rolled_out(),
            "{workload}: it is not healthy now, so it was left alone. Mend it, or take it out of the plan"
        );
    }
    let was_enrolled = is_enrolled(&cluster.client, namespace).await?;
    if !was_enrolled {
        set_enrolment_label(cluster, namespace, Some("true")).await?;
    }
    let outcome = make_stand_ins_and_roll_out(cluster, pace, group, interrupted).await;
    if let Err(fault) = &outcome {
        let (unused, in_use) = sort_own_stand_ins(cluster, group).await;
        stand_ins::remove(cluster, namespace, &(&group.removable | &unused))
            .await
            .with_context(|| format!("{fault:#}. Its stand-ins are still there"))?;
        if !was_enrolled && in_use.is_empty() && is_known_to_be_unused(cluster, group).await {
            set_enrolment_label(cluster, namespace, None).await?;
        }
    }
    outcome
}

/// Returns the names of the patches' own stand-ins: those that no workload refers to, and those that one may.
async fn sort_own_stand_ins(
    cluster: &Cluster,
    group: &Group,
) -> (BTreeSet<String>, BTreeSet<String>) {
    let mut unused = BTreeSet::new();
    let mut in_use = BTreeSet::new();
    for step in &group.moves {
        let Some(name) = step.own_stand_in().map(ResourceExt::name_any) else {
            continue;
        };
        let workload = &step.workload;
        match workload
            .kind
            .get(&cluster.client, &workload.namespace, &workload.name())
            .await
        {
            Ok(live) if !secret_references::in_pod(&live.pod).contains(name.as_str()) => {
                unused.insert(name)
            }
            Ok(_) => in_use.insert(name),
            Err(error) => {
                tracing::debug!(secret = %name, "a workload cannot be read, so its Secret counts as in use: {error:#}");
                in_use.insert(name)
            }
        };
    }
    (unused, in_use)
}

async fn make_stand_ins_and_roll_out(
    cluster: &Cluster,
    pace: &Pace,
    group: &Group,
    interrupted: &mut (impl Future<Output = ()> + Unpin),
) -> Result<Vec<Proof>> {
    let namespace = group.namespace.as_str();
    wait_for_admission(cluster, namespace).await?;
    stand_ins::create(cluster, namespace, &group.stand_ins).await?;
    let of_patches = Vec::from_iter(group.moves.iter().filter_map(Move::own_stand_in).cloned());
    stand_ins::create(cluster, namespace, &of_patches).await?;
    for Move { workload, patch } in &group.moves {
        if patch.is_none()
            && let Some(refusal) = workload.pod_refusal(&cluster.client).await
        {
            bail!("{workload}: it was left alone, since its pods would be refused: {refusal}");
        }
    }

    let time = rollout::restart_time();
    let mut proofs = Vec::new();
    for Move { workload, patch } in &group.moves {
        let edit = match patch {
            Some(change) => Edit::Patch(change),
            None if workload.can_be_restarted() => Edit::Restart(&time),
            None => {
                if workload.kind != Kind::CronJob {
                    note!("{workload} is not restarted. Its next pods get the stand-ins.");
                }
                proofs.push(Proof::OnlyAdmitted);
                continue;
            }
        };
        match planner::managing_tool_warning(workload) {
            Some(warning) if patch.is_some() => note!("{workload}. Warning: {warning}."),
            _ => note!("{workload}"),
        }
        let rollout = Rollout {
            cluster,
            workload,
            edit,
            injects: true,
            pace,
        };
        let undo = stand_ins::remove(cluster, namespace, &group.removable);
        proofs.push(
            rollout
                .run(&mut *interrupted, undo)
                .await
                .with_context(|| workload.to_string())?,
        );
    }
    Ok(proofs)
}

/// Until the API server sends this namespace's pods to the webhook, none would be served.
async fn wait_for_admission(cluster: &Cluster, namespace: &str) -> Result<()> {
    let started = Instant::now();
    loop {
        let check = hops::admission(cluster, namespace).await?;
        if check.state == State::Ok {
            return Ok(());
        }
        ensure!(
            started.elapsed() < ENROLMENT_WAIT,
            "{namespace} was left alone: admission {}",
            check.finding
        );
        sleep(POLL).await;
    }
}

/// `None` removes the label.
async fn set_enrolment_label(
    cluster: &Cluster,
    namespace: &str,
    value: Option<&str>,
) -> Result<()> {
    let patch = Patch::Merge(json!({ "metadata": { "labels": { ENROL_LABEL: value } } }));
    call(
        cluster
            .api::<Namespace>()
            .patch(namespace, &PatchParams::default(), &patch),
    )
    .await
    .with_context(|| format!("cannot label the namespace {namespace}"))?;
    Ok(())
}

/// Whether nothing of the group needs its namespace to be enrolled: no patch, no stand-in and no injected pod.
async fn is_known_to_be_unused(cluster: &Cluster, group: &Group) -> bool {
    for Move { workload, .. } in &group.moves {
        let live = workload
            .kind
            .get(&cluster.client, &workload.namespace, &workload.name())
            .await;
        let pods = rollout::live_pods(cluster, workload).await;
        let (Ok(live), Ok(pods)) = (live, pods) else {
            return false;
        };
        if opts_in(&live.annotations) || pods.iter().any(|pod| is_injected(pod) && is_ready(pod)) {
            return false;
        }
    }
    group.stand_ins.len() + group.existing.len() == group.removable.len()
}
