//! Asks running pods whether they have the store's values, and collects the answers.
//!
//! A pod that has not heard of a change yet believes that it is current. So each is made to read the store anew, by an
//! annotation that its wrapper sees, and answers in a condition.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cloudtaser_host::note;
use cloudtaser_kube_api::annotations::{CHECK, INJECTED_LABEL};
use cloudtaser_kube_api::{call, list_in_pages};
use cloudtaser_protocol::Label;
use cloudtaser_protocol::text::printable;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{ListParams, Patch, PatchParams};
use serde_json::json;
use tokio::time::sleep;
use tracing::debug;

use super::pod_use::{PodUse, Question, Values};
use crate::concurrently::concurrently;
use crate::progress;
use crate::target::cluster::Cluster;
use crate::target::workloads::NOT_ENDED;

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// Each question costs a read of the store and an audit record.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(10);
/// A container may have read an old value a moment ago, and its kubelet not have reported its start yet.
const STATUS_LAG: Duration = Duration::from_secs(5);

pub struct Checker<'a> {
    cluster: &'a Cluster,
    namespace: Option<&'a Label>,
    path: Option<&'a str>,
    changed_at: Timestamp,
    /// By the pod's UID.
    asked: BTreeMap<String, Asked>,
}

struct Asked {
    first_check: i64,
    last_asked: Instant,
}

impl<'a> Checker<'a> {
    pub fn new(
        cluster: &'a Cluster,
        namespace: Option<&'a Label>,
        path: Option<&'a str>,
        changed_at: Option<Timestamp>,
    ) -> Self {
        Self {
            cluster,
            namespace,
            path,
            changed_at: changed_at.unwrap_or_else(Timestamp::now),
            asked: BTreeMap::new(),
        }
    }

    /// A user who may only read pods still gets the list.
    pub async fn wait_for_answers(&mut self, timeout: Duration) -> Result<Vec<PodUse>> {
        let mut pods = self.list().await?;
        if let Err(error) = self.ask(&pods).await {
            note!("{}", printable(&format!("{error:#}")));
            for pod in pods
                .iter_mut()
                .filter(|pod| pod.values == Values::Unanswered)
            {
                pod.values = Values::CannotBeAsked("it could not be asked".into());
            }
            return Ok(pods);
        }
        self.poll(Duration::ZERO, timeout, |values| {
            *values != Values::Unanswered
        })
        .await
    }

    pub async fn wait_until_current(&mut self, timeout: Duration) -> Result<Vec<PodUse>> {
        self.poll(STATUS_LAG, timeout.max(STATUS_LAG), Values::is_settled)
            .await
    }

    async fn poll(
        &mut self,
        at_least: Duration,
        timeout: Duration,
        is_done: fn(&Values) -> bool,
    ) -> Result<Vec<PodUse>> {
        let started = Instant::now();
        let progress = progress::bar("Waiting for pods", 0);
        loop {
            let waited = started.elapsed();
            let pods = self.list().await?;
            // A large cluster's list is slow, and is then fetched less often.
            let pause = SHORTEST_PAUSE.max((started.elapsed() - waited) * 2);
            let done = pods.iter().filter(|pod| is_done(&pod.values)).count();
            if (done == pods.len() && waited >= at_least) || waited >= timeout {
                return Ok(pods);
            }
            progress.set_length(pods.len() as u64);
            progress.set_position(done as u64);
            self.ask(pods.iter().filter(|pod| !is_done(&pod.values)))
                .await?;
            sleep(pause).await;
        }
    }

    async fn list(&self) -> Result<Vec<PodUse>> {
        let api = match self.namespace {
            Some(namespace) => self.cluster.api_in::<Pod>(namespace.as_str()),
            None => self.cluster.api(),
        };
        let judge = |pod: Pod| {
            let asked = self.asked.get(&pod.uid()?);
            let question = Question {
                first_check: asked.map(|asked| asked.first_check),
                changed_at: self.changed_at,
            };
            PodUse::of(&pod, self.path, question)
        };
        let running = ListParams::default()
            .labels(INJECTED_LABEL)
            .fields(NOT_ENDED);
        list_in_pages(&api, running, judge)
            .await
            .context("cannot list the pods")
    }

    async fn ask(&mut self, pods: impl IntoIterator<Item = &PodUse>) -> Result<()> {
        let is_due = |pod: &&PodUse| {
            let was_just_asked = self
                .asked
                .get(&pod.uid)
                .is_some_and(|asked| asked.last_asked.elapsed() < ASK_AGAIN_AFTER);
            pod.values.is_worth_asking() && !was_just_asked
        };
        let due = Vec::from_iter(pods.into_iter().filter(is_due));
        let checks = concurrently(&due, async |pod| self.ask_one(pod).await).await?;
        for (pod, check) in due.into_iter().zip(checks) {
            let now = Instant::now();
            self.asked
                .entry(pod.uid.clone())
                .or_insert(Asked {
                    first_check: check,
                    last_asked: now,
                })
                .last_asked = now;
        }
        Ok(())
    }

    /// Returns the check's name. That is later than any which the pod has answered, whatever the askers' clocks say.
    async fn ask_one(&self, pod: &PodUse) -> Result<i64> {
        let check = Timestamp::now()
            .as_second()
            .max(pod.last_check.saturating_add(1));
        let patch =
            Patch::Merge(json!({ "metadata": { "annotations": { CHECK: check.to_string() } } }));
        let pods = self.cluster.api_in::<Pod>(&pod.namespace);
        match call(pods.patch_metadata(&pod.name, &PatchParams::default(), &patch)).await {
            Err(error) if error.status == Some(404) => {
                debug!(pod = pod.name, "a pod is gone, and is not asked")
            }
            patched => {
                _ = patched.context("cannot ask the pods, which takes the right to patch them")?
            }
        }
        Ok(check)
    }
}
