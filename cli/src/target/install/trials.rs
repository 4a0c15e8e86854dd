//! Waits, after Helm has applied the chart, until the operator, admission and a node's agent are seen to work.

use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, ensure};
use cloudtaser_host::note;
use cloudtaser_kube_api::annotations::ENROL_LABEL;
use cloudtaser_kube_api::pod::{container_statuses, is_ready};
use cloudtaser_kube_api::{call, list_in_pages};
use cloudtaser_protocol::node;
use cloudtaser_protocol::text::{clipped, printable};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Event, Namespace, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams, PostParams};
use serde_json::json;
use tokio::time::sleep;
use tracing::debug;

use crate::checks::State;
use crate::target::cluster::{Cluster, Installation, OPERATOR};
use crate::target::diagnose::{hops, injection};
use crate::target::node_services;
use crate::target::workloads::Kind;

const POLL: Duration = Duration::from_secs(1);
/// The name of the agents' DaemonSet.
const AGENTS: &str = "cloudtaser-ebpf";
/// The API server reaches an operator that is ready within this time, or never.
const ADMISSION_WAIT: Duration = Duration::from_secs(30);
/// How long the operator may take to hear from an agent that has started.
const AGENT_WAIT: Duration = Duration::from_secs(30);
/// How long a DaemonSet may take to make its first pod.
const NODE_SERVICE_WAIT: Duration = Duration::from_secs(10);

pub struct Trials<'a> {
    pub cluster: &'a Cluster,
    pub installation: &'a Installation,
    pub deadline: Instant,
}

impl Trials<'_> {
    pub async fn run(&self) -> Result<()> {
        self.wait_for_the_operator().await?;
        self.try_admission().await?;
        if self.installation.settings.agent.is_some() {
            self.try_the_nodes().await?;
        }
        if self.installation.settings.node_service {
            self.wait_for_a_node_service().await?;
        }
        Ok(())
    }

    /// Pods start without one, if the operator can read their images' registries. So this only warns.
    async fn wait_for_a_node_service(&self) -> Result<()> {
        let started = Instant::now();
        loop {
            let pods = node_services::pods(self.cluster, self.installation).await?;
            if pods.iter().any(is_ready) {
                return Ok(());
            }
            let has_failed =
                |pod: &Pod| container_statuses(pod).any(|status| status.restart_count > 0);
            let is_hopeless = pods.iter().all(has_failed) && started.elapsed() > NODE_SERVICE_WAIT;
            if is_hopeless || Instant::now() > self.deadline {
                let mut why = pods.iter().find_map(node_services::last_words);
                if why.is_none() {
                    why = self.why_no_pod_is_made(node::SERVICE).await;
                }
                note!(
                    "Warning: no node service runs, so entrypoints are read from image registries, and no stand-in serves a pull. {}\n\
                     Mend that as docs/reference/node-service.md says, or run: {}",
                    printable(&clipped(&why.unwrap_or_default(), 600)),
                    self.cluster.command("install --set node.enabled=false")
                );
                return Ok(());
            }
            sleep(POLL).await;
        }
    }

    async fn wait_for_the_operator(&self) -> Result<()> {
        let namespace = self.installation.namespace.parse()?;
        let see = self
            .cluster
            .kubectl(&format!("-n {namespace} describe pods"));
        note!("Waiting for the operator. See: {see}");
        loop {
            let deployment = Kind::Deployment
                .get(&self.cluster.client, &namespace, OPERATOR)
                .await?;
            if deployment.is_rolled_out() && !self.has_a_stopping_operator().await? {
                return Ok(());
            }
            ensure!(
                Instant::now() < self.deadline,
                "the chart is installed, and still waits for the operator. See: {see}"
            );
            sleep(POLL).await;
        }
    }

    /// An old replica that is stopping could still answer the trial, in place of a new one that cannot be reached.
    async fn has_a_stopping_operator(&self) -> Result<bool> {
        let pods = self.cluster.api_in::<Pod>(&self.installation.namespace);
        let pods = call(pods.list_metadata(&pods_named(OPERATOR)))
            .await
            .context("cannot list the operator's pods")?;
        // A pod on a lost node stays for good, so one whose grace period is over does not count.
        let mut grace_ends = pods
            .iter()
            .filter_map(|pod| pod.metadata.deletion_timestamp.as_ref());
        Ok(grace_ends.any(|end| end.0 > Timestamp::now()))
    }

    /// Only an enrolled namespace's pods come to the webhook. If there is none, this makes one for a moment.
    async fn try_admission(&self) -> Result<()> {
        let enrolled =
            injection::enrolled_namespaces(self.cluster, &self.installation.namespace).await?;
        if let Some(namespace) = enrolled.first() {
            return self.try_admission_in(namespace).await;
        }
        let namespaces = self.cluster.api::<Namespace>();
        let temporary: Namespace = serde_json::from_value(json!({
            "metadata": { "generateName": "cloudtaser-trial-", "labels": { ENROL_LABEL: "true" } },
        }))?;
        let name = call(namespaces.create(&PostParams::default(), &temporary))
            .await
            .context("the chart is installed, but no namespace can be made to try admission in")?
            .name_any();
        debug!(
            name,
            "no namespace is enrolled, so trying admission in a temporary one"
        );

        // The namespace is deleted even if the trial fails, and the trial's error comes first.
        let tried = self.try_admission_in(&name).await;
        let deleted = call(namespaces.delete(&name, &DeleteParams::default())).await;
        tried?;
        deleted.with_context(|| format!("cannot delete the namespace {name}"))?;
        Ok(())
    }

    async fn try_admission_in(&self, namespace: &str) -> Result<()> {
        let deadline = self.deadline.min(Instant::now() + ADMISSION_WAIT);
        loop {
            let check = hops::admission(self.cluster, namespace).await?;
            if check.state == State::Ok {
                note!("Admission has answered a dry run.");
                return Ok(());
            }
            ensure!(
                Instant::now() < deadline,
                "the chart is installed, but admission does not work: {}\n{}",
                printable(&check.finding),
                check.fix.unwrap_or_default()
            );
            sleep(POLL).await;
        }
    }

    async fn try_the_nodes(&self) -> Result<()> {
        note!("Waiting for a node's agent to prove itself.");
        let mut all_started_since = None;
        loop {
            let check = hops::any_node(self.cluster, self.installation).await?;
            let agents = self.current_agents().await?;
            // The ready agent could be an earlier install's. Where the agents are services of their hosts, there are
            // no pods to look at.
            if !check.has_failed()
                && (agents.is_empty() || agents.iter().any(|agent| agent.is_ready))
            {
                return Ok(());
            }
            if !agents.iter().all(|agent| agent.has_started) {
                all_started_since = None;
            }
            let since = *all_started_since.get_or_insert_with(Instant::now);
            if since.elapsed() > AGENT_WAIT || Instant::now() > self.deadline {
                let finding = if check.has_failed() {
                    &check.finding
                } else {
                    "no node has a ready agent of this install"
                };
                return Err(self.no_agent_error(finding, agents).await);
            }
            sleep(POLL).await;
        }
    }

    async fn no_agent_error(&self, finding: &str, agents: Vec<AgentPod>) -> Error {
        let mut detail = agents.into_iter().find_map(|agent| agent.last_message);
        if detail.is_none() {
            detail = self.why_no_pod_is_made(AGENTS).await;
        }
        let detail = match detail {
            Some(words) => format!("\n{}", printable(&clipped(&words, 600))),
            None => String::new(),
        };
        anyhow!(
            "the chart is installed, but {}{detail}\nProtected pods wait until one does. Either mend a node, as \
             docs/reference/agent.md says, and run this command again. Or do without the agent, so that root on a node can \
             read its pods' secrets:\n  {}",
            printable(finding),
            self.cluster.command("install --set ebpf.enabled=false")
        )
    }

    /// The pods of the DaemonSet's present template.
    async fn current_agents(&self) -> Result<Vec<AgentPod>> {
        let namespace = &self.installation.namespace;
        let daemon_set = call(self.cluster.api_in::<DaemonSet>(namespace).get(AGENTS))
            .await
            .context("cannot read the agents' DaemonSet")?;
        let generation = daemon_set
            .annotations()
            .get("deprecated.daemonset.template.generation");

        let mut has_earlier_pods = false;
        let keep_current = |pod: Pod| {
            if pod.labels().get("pod-template-generation") == generation {
                return Some(AgentPod::of(&pod));
            }
            has_earlier_pods = true;
            None
        };
        let mut agents = list_in_pages(
            &self.cluster.api_in(namespace),
            pods_named(AGENTS),
            keep_current,
        )
        .await
        .context("cannot list the agents' pods")?;
        // While only earlier pods are there, a new one is still to come. It counts as one that has not started.
        if agents.is_empty() && has_earlier_pods {
            agents.push(AgentPod::default());
        }
        Ok(agents)
    }

    /// The DaemonSet's Events name a cause such as the namespace's Pod Security level.
    async fn why_no_pod_is_made(&self, daemon_set: &str) -> Option<String> {
        let events = self.cluster.api_in::<Event>(&self.installation.namespace);
        let refusals = ListParams::default().fields(&format!(
            "reason=FailedCreate,involvedObject.name={daemon_set}"
        ));
        match list_in_pages(&events, refusals, |event| event.message).await {
            Ok(messages) => messages
                .into_iter()
                .rfind(|message| !is_about_an_uncounted_quota(message)),
            Err(error) => {
                debug!(
                    status = error.status,
                    "cannot list the Events of a DaemonSet"
                );
                None
            }
        }
    }
}

fn pods_named(name: &str) -> ListParams {
    ListParams::default().labels(&format!("app.kubernetes.io/name={name}"))
}

/// The first attempts can come before the quota is counted, which passes by itself. Only the Event's words say so.
fn is_about_an_uncounted_quota(message: &str) -> bool {
    message.contains("status unknown for quota")
}

#[derive(Default)]
struct AgentPod {
    is_ready: bool,
    /// The kubelet has pulled its image and started it at least once.
    has_started: bool,
    /// What it said when it last ended.
    last_message: Option<String>,
}

impl AgentPod {
    fn of(pod: &Pod) -> Self {
        let states = container_statuses(pod).flat_map(|status| [&status.state, &status.last_state]);
        let states = Vec::from_iter(states.flatten());
        let ended = states.iter().find_map(|state| state.terminated.as_ref());
        let node = pod
            .spec
            .as_ref()
            .and_then(|spec| spec.node_name.as_deref())
            .unwrap_or_default();
        let last_line = ended.and_then(|ended| ended.message.as_ref()?.trim().lines().last());
        Self {
            is_ready: is_ready(pod),
            has_started: ended.is_some() || states.iter().any(|state| state.running.is_some()),
            last_message: last_line.map(|line| format!("The agent on {node} says: {line}")),
        }
    }
}
