//! Tells how far each container of an injected pod has got, from its status and the start of its log.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use cloudtaser_kube_api::call;
use cloudtaser_kube_api::pod::{container_statuses, containers, last_termination, setting};
use cloudtaser_protocol::launch::{BROKER, WRAPPER_PATH};
use cloudtaser_protocol::score::{self, CHECKS};
use futures::AsyncReadExt;
use k8s_openapi::api::core::v1::{Container, ContainerStateTerminated, ContainerStatus, Pod};
use kube::api::LogParams;
use kube::{Api, Client, ResourceExt};
use tracing::debug;

use super::wrapper_output::{self, LogProgress};

/// The wrapper writes before the app does, so the start of a log is enough.
const LOG_BYTES: i64 = 64 << 10;
/// The exit statuses of a process that SIGKILL or SIGTERM has ended.
const STOPPED_STATUSES: [i32; 2] = [137, 143];

#[derive(Debug, PartialEq)]
pub enum Start {
    /// The container runs with its secrets, or has ended well.
    Done,
    /// The wrapper runs, and has logged no fault.
    Fetching,
    /// The wrapper tries again after the fault in this message.
    Retrying(String),
    /// The wrapper gave up with this message.
    Refused(String),
    /// The app itself ended, in the way that `how` says.
    Failed { how: String, restarts: i32 },
    /// The container has never run, for this reason of the kubelet's.
    Waiting(String),
}

pub struct UnfinishedContainer {
    /// It is empty while the kubelet has reported on no container.
    pub name: String,
    pub start: Start,
}

/// The first container that is not done, in the order in which they start. A container that has never run may only be
/// waiting for another, so it comes last.
pub async fn first_unfinished(client: &Client, pod: &Pod) -> Result<Option<UnfinishedContainer>> {
    if container_statuses(pod).next().is_none() {
        let start = Start::Waiting("the kubelet has not reported on it yet".into());
        return Ok(Some(UnfinishedContainer {
            name: String::new(),
            start,
        }));
    }
    let mut first_waiting = None;
    for status in container_statuses(pod) {
        let start = start_of(client, pod, status).await?;
        let container = UnfinishedContainer {
            name: status.name.clone(),
            start,
        };
        match container.start {
            Start::Done => {}
            Start::Waiting(_) => first_waiting = first_waiting.or(Some(container)),
            _ => return Ok(Some(container)),
        }
    }
    Ok(first_waiting)
}

/// For each container, its protection score and then a line for each check. A log that has been rotated has none.
pub async fn scores(client: &Client, pod: &Pod) -> BTreeMap<String, Vec<String>> {
    let mut scores = BTreeMap::new();
    for container in injected_containers(pod) {
        let Ok(log) = read_start_of_log(client, pod, &container.name).await else {
            debug!(
                container = container.name,
                "its log cannot be read, so its score is left out"
            );
            continue;
        };
        let outcomes = wrapper_output::score_in(&log);
        if outcomes.is_empty() {
            continue;
        }
        let mut lines = vec![score::line(&outcomes)];
        for (check, outcome) in CHECKS.iter().zip(&outcomes) {
            lines.push(check.describe(*outcome, None));
        }
        scores.insert(container.name.clone(), lines);
    }
    scores
}

pub fn injected_containers(pod: &Pod) -> impl Iterator<Item = &Container> {
    let all = pod.spec.iter().flat_map(containers);
    all.filter(|container| !setting(container, BROKER).is_empty())
}

async fn start_of(client: &Client, pod: &Pod, status: &ContainerStatus) -> Result<Start> {
    let last_run = outcome_of_last_run(status);
    let state = status.state.clone().unwrap_or_default();
    if state.running.is_none() {
        let waiting = state.waiting.unwrap_or_default();
        let why = Vec::from_iter(waiting.reason.into_iter().chain(waiting.message)).join(": ");
        return Ok(last_run.unwrap_or(Start::Waiting(why)));
    }
    if !runs_the_wrapper(pod, &status.name) {
        return Ok(Start::Done);
    }
    let log = read_start_of_log(client, pod, &status.name).await?;
    Ok(match wrapper_output::progress_in(&log) {
        LogProgress::AppStarted => Start::Done,
        LogProgress::Retrying(message) => Start::Retrying(message.into()),
        LogProgress::Nothing => match last_run {
            Some(refused @ Start::Refused(_)) => refused,
            _ => Start::Fetching,
        },
    })
}

fn outcome_of_last_run(status: &ContainerStatus) -> Option<Start> {
    let ended = last_termination(status)?;
    if let Some(message) = wrapper_output::failure_message(ended) {
        return Some(Start::Refused(message.into()));
    }
    let waits_for_a_restart = status
        .state
        .as_ref()
        .is_some_and(|state| state.waiting.is_some());
    if ended.exit_code == 0 && !waits_for_a_restart {
        return Some(Start::Done);
    }
    Some(Start::Failed {
        how: describe_end(ended),
        restarts: status.restart_count,
    })
}

fn describe_end(ended: &ContainerStateTerminated) -> String {
    let how = match ended.reason.as_deref() {
        None | Some("Error") if STOPPED_STATUSES.contains(&ended.exit_code) => {
            "as if it was stopped, perhaps for a failed probe or hook"
        }
        None | Some("Error" | "Completed") => "by itself",
        Some(reason) => &format!("as {reason}"),
    };
    format!("{how}, with status {}", ended.exit_code)
}

fn runs_the_wrapper(pod: &Pod, container_name: &str) -> bool {
    let mut all = pod.spec.iter().flat_map(containers);
    let Some(container) = all.find(|container| container.name == container_name) else {
        return false;
    };
    let mut words = container.command.iter().chain(&container.args).flatten();
    words.any(|word| word == WRAPPER_PATH)
}

async fn read_start_of_log(client: &Client, pod: &Pod, container: &str) -> Result<String> {
    let pods = Api::<Pod>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
    let parameters = LogParams {
        container: Some(container.into()),
        limit_bytes: Some(LOG_BYTES),
        ..LogParams::default()
    };
    // The limit can fall inside a character, so the log is read as bytes.
    let mut log = Vec::new();
    let read = async {
        let mut stream = pods.log_stream(&pod.name_any(), &parameters).await?;
        stream
            .read_to_end(&mut log)
            .await
            .map_err(kube::Error::ReadEvents)
    };
    call(read)
        .await
        .with_context(|| format!("cannot read the log of {container}"))?;
    Ok(String::from_utf8_lossy(&log).into_owned())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn outcome(state: Value, last_state: Value) -> Option<Start> {
        let status =
            json!({ "name": "app", "restartCount": 3, "state": state, "lastState": last_state });
        outcome_of_last_run(&serde_json::from_value(status).unwrap())
    }

    fn ended(status: i32, reason: &str) -> Value {
        json!({ "terminated": { "exitCode": status, "reason": reason } })
    }

    fn failed(how: &str) -> Option<Start> {
        Some(Start::Failed {
            how: how.into(),
            restarts: 3,
        })
    }

    #[test]
    fn an_app_that_ends_well_has_failed_only_if_the_kubelet_restarts_it() {
        assert_eq!(outcome(json!({ "waiting": {} }), json!({})), None);
        assert_eq!(
            outcome(ended(0, "Completed"), ended(1, "Error")),
            Some(Start::Done)
        );
        assert_eq!(
            outcome(json!({ "waiting": {} }), ended(0, "Completed")),
            failed("by itself, with status 0")
        );
    }

    #[test]
    fn the_kubelets_own_reason_comes_before_a_guess_from_the_status() {
        assert_eq!(
            outcome(ended(137, "OOMKilled"), json!({})),
            failed("as OOMKilled, with status 137")
        );
        assert_eq!(
            outcome(ended(137, "Error"), json!({})),
            failed("as if it was stopped, perhaps for a failed probe or hook, with status 137")
        );
    }
}
