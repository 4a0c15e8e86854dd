//! Patches or restarts one live workload, watches its new pods, and puts the old template back if they fail.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use cloudtaser_host::note;
use cloudtaser_kube_api::annotations::opts_in;
use cloudtaser_kube_api::pod::{controller_of, is_ready};
use cloudtaser_kube_api::{call, list_in_pages, pulls};
use cloudtaser_protocol::text::printable;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tokio::time::sleep;
use tracing::debug;

use super::change::Change;
use super::health_watch::{Decision, HealthWatch, Observation};
use super::patch;
use crate::target::cluster::Cluster;
use crate::target::diagnose::deliveries::Delivery;
use crate::target::diagnose::start::{Start, first_unfinished};
use crate::target::diagnose::{injection, pod_cause};
use crate::target::workloads::{Kind, Workload};

const POLL: Duration = Duration::from_secs(1);
const RESTARTED_AT: &str = "kubectl.kubernetes.io/restartedAt";
/// An app counts as broken after this many restarts. It may fail once, as while its database starts.
const RESTARTS_OF_A_BROKEN_APP: i32 = 2;
/// How often the old template is written before a conflict counts as a failure.
const RESTORE_ATTEMPTS: usize = 10;

/// What shows that a patched workload works.
pub enum Proof {
    /// A pod has started with its secrets.
    PodStarted,
    /// The workload has no pod, as with a CronJob, but admission would take one.
    OnlyAdmitted,
}

/// How a workload comes by new pods.
#[derive(Clone, Copy)]
pub enum Edit<'a> {
    Patch(&'a Change),
    /// As by `kubectl rollout restart` at this time, which Helm and GitOps tools leave alone.
    Restart(&'a str),
}

/// For a workload that has moved already. Returns `None` if it does not work.
pub async fn proof_of(cluster: &Cluster, workload: &Workload) -> Result<Option<Proof>> {
    let mut pods = live_pods(cluster, workload).await?;
    let only_pulls = |pod: &Pod| injection::is_served(pod) && !injection::is_injected(pod);
    if pods.iter().any(|pod| only_pulls(pod) && is_ready(pod)) {
        return Ok(Some(Proof::PodStarted));
    }
    pods.retain(injection::is_injected);
    let deliveries = Vec::from_iter(pods.iter().map(Delivery::of));
    if deliveries
        .iter()
        .any(|delivery| matches!(delivery, Delivery::Refused(_)))
    {
        return Ok(None);
    }
    if deliveries.contains(&Delivery::Done) {
        return Ok(Some(Proof::PodStarted));
    }
    if workload.pod_refusal(&cluster.client).await.is_some() {
        return Ok(None);
    }
    Ok(Some(Proof::OnlyAdmitted))
}

pub struct Rollout<'a> {
    pub cluster: &'a Cluster,
    /// The workload as it was before the patch.
    pub workload: &'a Workload,
    pub edit: Edit<'a>,
    /// The new pods are to get a wrapper, or their images with a stand-in.
    pub injects: bool,
    pub pace: &'a Pace,
}

#[derive(clap::Args)]
pub struct Pace {
    /// How long a rollout may make no progress
    #[arg(long, default_value = "5m", value_name = "TIME")]
    timeout: humantime::Duration,
    /// How long a workload has to stay healthy after its rollout
    #[arg(long, default_value = "10s", value_name = "TIME")]
    settle: humantime::Duration,
}

impl Pace {
    pub fn as_options(&self) -> String {
        let word = |time: humantime::Duration| time.to_string().replace(' ', "");
        format!(
            "--timeout {} --settle {}",
            word(self.timeout),
            word(self.settle)
        )
    }
}

impl Rollout<'_> {
    /// `undo` runs before a rollback, so that the pods of the old template are admitted as they were.
    pub async fn run(
        &self,
        interrupted: impl Future<Output = ()>,
        undo: impl Future<Output = Result<()>>,
    ) -> Result<Proof> {
        let patch = self.prepare_patch().await.context("it was left alone")?;
        let name = self.workload.name();
        let patched = match call(self.api().patch(&name, &PatchParams::default(), &patch)).await {
            Ok(patched) => patched,
            Err(error) if matches!(error.status, Some(400..500)) => {
                return Err(error).context("it was left alone");
            }
            // The API server may have made the patch all the same.
            Err(error) => return self.roll_back(error.into(), None, undo).await,
        };
        let health = tokio::select! {
            health = self.wait_for_health() => health,
            () = interrupted => Err(anyhow!("the command was interrupted")),
        };
        match health {
            Ok(proof) => Ok(proof),
            Err(fault) => {
                let patched_template = patched.data.pointer(&self.workload.kind.template_pointer());
                self.roll_back(fault, patched_template, undo).await
            }
        }
    }

    async fn prepare_patch(&self) -> Result<Patch<Value>> {
        // Earlier workloads may have taken a long time since the change was worked out.
        let live = self.read_live().await?;
        ensure!(
            live.template() == self.workload.template(),
            "its pod template has just changed. Run this command again"
        );
        Ok(Patch::Strategic(match self.edit {
            Edit::Patch(change) => patch::for_workload(&live, change),
            Edit::Restart(time) => {
                json!({ "spec": { "template": { "metadata": { "annotations": { RESTARTED_AT: time } } } } })
            }
        }))
    }

    /// Whether a template or a pod with these annotations has had the edit.
    fn is_edited(&self, annotations: &BTreeMap<String, String>) -> bool {
        match self.edit {
            // A stand-in needs no annotation, so only the Vault injector's own, which are gone, show the edit.
            Edit::Patch(change) if change.templated_files.is_some() => change
                .annotations
                .iter()
                .all(|(key, value)| annotations.get(key) == value.as_ref()),
            Edit::Patch(_) => opts_in(annotations),
            Edit::Restart(time) => annotations
                .get(RESTARTED_AT)
                .is_some_and(|restarted| restarted == time),
        }
    }

    async fn new_pods(&self) -> Result<Vec<Pod>> {
        let mut pods = live_pods(self.cluster, self.workload).await?;
        pods.retain(|pod| self.is_edited(pod.annotations()));
        Ok(pods)
    }

    async fn wait_for_health(&self) -> Result<Proof> {
        let mut watch = HealthWatch::new(*self.pace.timeout, *self.pace.settle, Instant::now());
        loop {
            let live = self.read_live().await?;
            ensure!(
                self.is_edited(&live.annotations),
                "something has undone the change. If Git owns it, use --kustomize"
            );
            let pods = self.new_pods().await?;
            let unfinished_pod = self.find_unfinished_pod(&pods).await?;
            if pods.is_empty()
                && let Some(refusal) = live.pod_refusal(&self.cluster.client).await
            {
                bail!("its pods would be refused: {refusal}");
            }
            let observation = Observation {
                new_pods: pods.len(),
                is_healthy: live.is_rolled_out() && unfinished_pod.is_none(),
            };
            debug!(workload = %live, observation.new_pods, observation.is_healthy, "watching the rollout");
            match watch.observe(observation, Instant::now()) {
                Decision::KeepWatching => sleep(POLL).await,
                Decision::Settled => return Ok(Proof::PodStarted),
                Decision::HealthyWithoutPods => return Ok(Proof::OnlyAdmitted),
                Decision::TimedOut => return Err(self.timeout_error(unfinished_pod).await),
            }
        }
    }

    /// The last pod that does not run with its secrets yet. It fails for a pod that is not worth waiting for.
    async fn find_unfinished_pod<'p>(&self, pods: &'p [Pod]) -> Result<Option<&'p Pod>> {
        let mut unfinished = None;
        for pod in pods {
            ensure!(
                injection::is_served(pod) || !self.injects,
                "its pod {} was not injected",
                pod.name_any()
            );
            if is_refused_its_image(pod) {
                bail!(self.explain(pod).await);
            }
            match first_unfinished(&self.cluster.client, pod).await {
                Ok(None) => {}
                Ok(Some(container)) if is_broken(&container.start) => {
                    bail!(self.explain(pod).await)
                }
                Ok(Some(_)) => unfinished = Some(pod),
                Err(_) => {
                    debug!(
                        pod = pod.name_any(),
                        "its log cannot be read, so it counts as unfinished"
                    );
                    unfinished = Some(pod);
                }
            }
        }
        Ok(unfinished)
    }

    async fn timeout_error(&self, unfinished_pod: Option<&Pod>) -> Error {
        let cause = match unfinished_pod {
            Some(pod) => self.explain(pod).await,
            None => {
                let events = self
                    .cluster
                    .kubectl(&format!("-n {} get events", self.workload.namespace));
                format!("its pods are not all ready. See: {events}")
            }
        };
        anyhow!("it was not healthy within {}: {cause}", self.pace.timeout)
    }

    async fn explain(&self, pod: &Pod) -> String {
        if !self.injects {
            let describe = format!(
                "-n {} describe pod {}",
                self.workload.namespace,
                pod.name_any()
            );
            return format!(
                "a new pod does not run. See: {}",
                self.cluster.kubectl(&describe)
            );
        }
        match pod_cause::find(self.cluster, pod).await {
            Ok(cause) => format!(
                "{}: {}. {}",
                cause.part,
                cause.finding,
                cause.fix.unwrap_or_default()
            ),
            Err(error) => format!("{error:#}"),
        }
    }

    /// Always fails: with `fault` if the old pods are back, and otherwise with what stopped the rollback.
    async fn roll_back(
        &self,
        fault: Error,
        patched_template: Option<&Value>,
        undo: impl Future<Output = Result<()>>,
    ) -> Result<Proof> {
        note!("  Rolling back, since {}", printable(&format!("{fault:#}")));
        undo.await.context("it is not rolled back")?;
        let Workload {
            namespace, kind, ..
        } = self.workload;
        let kubectl_rollout = |verb: &str| {
            self.cluster.kubectl(&format!(
                "-n {namespace} rollout {verb} {}/{}",
                kind.name(),
                self.workload.name()
            ))
        };
        self.restore_template(patched_template)
            .await
            .with_context(|| {
                format!(
                    "it is not rolled back. See `{}`",
                    kubectl_rollout("history")
                )
            })?;
        self.wait_for_old_pods().await.with_context(|| {
            format!(
                "its old template is back. See `{}`",
                kubectl_rollout("status")
            )
        })?;
        Err(fault.context("it is rolled back"))
    }

    /// It does not overwrite someone else's later change of the template.
    async fn restore_template(&self, patched_template: Option<&Value>) -> Result<()> {
        let pointer = self.workload.kind.template_pointer();
        let name = self.workload.name();
        let mut attempt = 1;
        loop {
            let live = self.read_live().await?;
            if !self.is_edited(&live.annotations) {
                return Ok(());
            }
            if let Some(patched) = patched_template {
                ensure!(
                    patched.get("spec") == live.template().get("spec"),
                    "someone else has changed its pod template meanwhile"
                );
            }
            let mut object = live.object;
            let template = object
                .data
                .pointer_mut(&pointer)
                .context("it has no pod template")?;
            *template = self.workload.template().clone();
            match call(self.api().replace(&name, &PostParams::default(), &object)).await {
                Ok(_) => return Ok(()),
                Err(error) if error.status == Some(409) && attempt < RESTORE_ATTEMPTS => {
                    debug!(
                        attempt,
                        "the workload changed while its template was being restored"
                    );
                    attempt += 1;
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    async fn wait_for_old_pods(&self) -> Result<()> {
        let started = Instant::now();
        loop {
            let live = self.read_live().await?;
            if live.is_rolled_out() {
                return Ok(());
            }
            ensure!(
                started.elapsed() < *self.pace.timeout,
                "its pods are not all ready yet"
            );
            let patched_pods = self.new_pods().await?;
            // A StatefulSet waits for a broken pod to become ready before it would replace it. Such a pod is deleted
            // once the controller has seen the old template, so that its successor is of that template.
            let observed_generation = live.field("/status/observedGeneration").as_i64();
            if live.kind == Kind::StatefulSet
                && observed_generation >= live.object.metadata.generation
            {
                self.delete_unready(&patched_pods).await?;
            }
            sleep(POLL).await;
        }
    }

    async fn delete_unready(&self, pods: &[Pod]) -> Result<()> {
        let api = self.cluster.api_in::<Pod>(self.workload.namespace.as_str());
        for pod in pods.iter().filter(|pod| !is_ready(pod)) {
            debug!(
                pod = pod.name_any(),
                "deleting a pod that holds up the rollback"
            );
            call(api.delete_opt(&pod.name_any(), &DeleteParams::default())).await?;
        }
        Ok(())
    }

    async fn read_live(&self) -> Result<Workload> {
        let Workload {
            kind, namespace, ..
        } = self.workload;
        kind.get(&self.cluster.client, namespace, &self.workload.name())
            .await
    }

    fn api(&self) -> Api<DynamicObject> {
        self.workload
            .kind
            .api(&self.cluster.client, Some(&self.workload.namespace))
    }
}

/// For [`Edit::Restart`]. It differs from any earlier restart's.
pub fn restart_time() -> String {
    format!("{:.3}", jiff::Timestamp::now())
}

fn is_refused_its_image(pod: &Pod) -> bool {
    let condition = pulls::first_without_image(pod)
        .and_then(|container| pulls::condition_of(pod, &container.name));
    condition.is_some_and(|condition| condition.reason.as_deref() == Some(pulls::REFUSED))
}

fn is_broken(start: &Start) -> bool {
    match start {
        Start::Refused(_) => true,
        Start::Failed { restarts, .. } => *restarts >= RESTARTS_OF_A_BROKEN_APP,
        Start::Done | Start::Fetching | Start::Retrying(_) | Start::Waiting(_) => false,
    }
}

/// The workload's pods that are not being deleted.
pub async fn live_pods(cluster: &Cluster, workload: &Workload) -> Result<Vec<Pod>> {
    let keep_if_live = |pod: Pod| {
        if pod.metadata.deletion_timestamp.is_none() && belongs_to(&pod, workload) {
            Some(pod)
        } else {
            None
        }
    };
    let pods = cluster.api_in(workload.namespace.as_str());
    let selected = ListParams::default().labels_from(&workload.selector().unwrap_or_default());
    Ok(list_in_pages(&pods, selected, keep_if_live).await?)
}

/// Another workload's pods may match the selector too, so this goes by names.
fn belongs_to(pod: &Pod, workload: &Workload) -> bool {
    let name = workload.name();
    if workload.kind == Kind::Pod {
        return pod.name_any() == name;
    }
    // A long name is cut short in its pods' names.
    let prefix: String = format!("{name}-").chars().take(50).collect();
    if !pod.name_any().starts_with(&prefix) {
        return false;
    }
    workload.selector().is_some() || cron_job_of(pod) == Some(name.as_str())
}

/// A CronJob has no selector, and names each Job after itself and a number.
fn cron_job_of(pod: &Pod) -> Option<&str> {
    let job = controller_of(&pod.metadata).filter(|owner| owner.kind == "Job")?;
    let (cron_job, _number) = job.name.rsplit_once('-')?;
    Some(cron_job)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cron_job_owns_the_pods_of_its_own_jobs_alone() {
        let template = json!({ "spec": { "containers": [{ "name": "app" }] } });
        let spec = json!({ "jobTemplate": { "spec": { "template": template } } });
        let cron_job = Workload::example(Kind::CronJob, spec, json!({}));
        let pod_of = |job: &str| {
            let owner = json!({ "apiVersion": "batch/v1", "kind": "Job", "name": job, "uid": "1", "controller": true });
            let pod = json!({ "metadata": { "name": format!("{job}-x7k2p"), "ownerReferences": [owner] } });
            serde_json::from_value::<Pod>(pod).unwrap()
        };
        assert!(belongs_to(&pod_of("web-29000000"), &cron_job));
        assert!(!belongs_to(&pod_of("web-backup-29000000"), &cron_job));
    }
}
