//! Repeats a wrapper's termination message as an Event on its pod.
//!
//! The source is the pod's status and not the broker. A Port's refusal is encrypted when it passes the broker, and a
//! wrapper that cannot reach the broker can still write a termination message.

use cloudtaser_kube_api::events;
use cloudtaser_kube_api::pod::{container_statuses, containers, is_our_startup_probe};
use cloudtaser_protocol::launch::{FAILED, LOG_PREFIX};
use k8s_openapi::api::core::v1::{
    ContainerStateTerminated, ContainerStatus, Event, ObjectReference, Pod,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{Client, Resource, ResourceExt};

pub async fn write_events(api: &Client, pod: &Pod) {
    for event in events_for(pod) {
        if let Err(error) = events::write(api, &event).await {
            tracing::warn!(
                "cannot write an Event for the pod {}: {error}",
                pod.name_any()
            );
        }
    }
}

fn events_for(pod: &Pod) -> Vec<Event> {
    let mut events = Vec::new();
    let Some(status) = &pod.status else {
        return events;
    };
    for container in status.init_container_statuses.iter().flatten() {
        events.extend(event_for(pod, "initContainers", container));
    }
    for container in status.container_statuses.iter().flatten() {
        events.extend(event_for(pod, "containers", container));
    }
    events
}

/// `spec_field` is the list in the pod's spec that has this container.
pub fn event_for(pod: &Pod, spec_field: &str, container: &ContainerStatus) -> Option<Event> {
    let termination = last_termination(container)?;
    let message = wrappers_message(termination)?;
    let involved_object = ObjectReference {
        field_path: Some(format!("spec.{spec_field}{{{}}}", container.name)),
        ..pod.object_ref(&())
    };
    let mut event = events::event(
        involved_object,
        ("Warning", "SecretsNotDelivered"),
        &message,
        termination.finished_at.clone(),
    );
    event.metadata.name = Some(event_name(pod, termination)?);
    Some(event)
}

/// The message and the time of the latest wrapper that has failed, and whose app has not started since.
pub fn latest_failure(pod: &Pod) -> Option<(String, Time)> {
    let mut failures = Vec::new();
    for container in container_statuses(pod) {
        // Until our startup probe passes, a container that runs again is only the wrapper's next attempt.
        let is_trying_again = container.started == Some(false)
            && has_our_startup_probe(pod, &container.name)
            && container
                .state
                .as_ref()
                .is_some_and(|state| state.running.is_some());
        let termination = if is_trying_again {
            container
                .last_state
                .as_ref()
                .and_then(|state| state.terminated.as_ref())
        } else {
            last_termination(container)
        };
        if let Some(termination) = termination
            && let Some(message) = wrappers_message(termination)
            && let Some(time) = &termination.finished_at
        {
            failures.push((message, time.clone()));
        }
    }
    failures.into_iter().max_by_key(|(_, time)| time.0)
}

fn has_our_startup_probe(pod: &Pod, name: &str) -> bool {
    let mut all = pod.spec.iter().flat_map(containers);
    all.any(|container| {
        container.name == name
            && container
                .startup_probe
                .as_ref()
                .is_some_and(is_our_startup_probe)
    })
}

/// Returns it on one line.
fn wrappers_message(termination: &ContainerStateTerminated) -> Option<String> {
    if termination.exit_code != i32::from(FAILED) {
        return None;
    }
    let message = termination.message.as_ref()?.strip_prefix(LOG_PREFIX)?;
    Some(Vec::from_iter(message.split_whitespace()).join(" "))
}

/// Returns `None` for a container that runs again.
fn last_termination(container: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    let state = container.state.as_ref()?;
    if state.running.is_some() {
        return None;
    }
    match &state.terminated {
        Some(termination) => Some(termination),
        None => container.last_state.as_ref()?.terminated.as_ref(),
    }
}

/// Each run of a container has one name, so the API server refuses a second Event for the same failure as a conflict.
fn event_name(pod: &Pod, termination: &ContainerStateTerminated) -> Option<String> {
    let container_id = termination.container_id.as_ref()?;
    let digits = container_id.chars().filter(char::is_ascii_hexdigit);
    let last_digits: String = digits.rev().take(16).collect();
    Some(format!("{}.{last_digits}", pod.uid()?))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn terminated(exit_code: u8, prefix: &str, container_id: &str) -> Value {
        let message = format!("{prefix}no secrets.\n  Ask for a grant.");
        json!({ "terminated": { "exitCode": exit_code, "message": message, "containerID": container_id } })
    }

    fn event_of(state: Value, last_state: Value) -> Option<Event> {
        let container = json!({ "name": "app", "state": state, "lastState": last_state });
        let pod =
            json!({ "metadata": { "uid": "u" }, "status": { "containerStatuses": [container] } });
        events_for(&from_value(pod).unwrap()).pop()
    }

    #[test]
    fn each_failed_run_has_one_event() {
        let failure = terminated(FAILED, LOG_PREFIX, "cri-o://12");
        let at_once = event_of(failure.clone(), json!({})).unwrap();
        assert_eq!(
            at_once.message.as_deref(),
            Some("no secrets. Ask for a grant.")
        );
        assert_eq!(
            event_of(json!({ "waiting": {} }), failure.clone()).as_ref(),
            Some(&at_once)
        );
        let next_run = event_of(terminated(FAILED, LOG_PREFIX, "cri-o://34"), failure).unwrap();
        assert_ne!(next_run.metadata.name, at_once.metadata.name);
    }

    #[test]
    fn an_apps_own_failure_and_a_recovered_container_have_none() {
        assert_eq!(event_of(terminated(0, LOG_PREFIX, "1"), json!({})), None);
        assert_eq!(event_of(terminated(FAILED, "", "1"), json!({})), None);
        assert_eq!(
            event_of(
                json!({ "running": {} }),
                terminated(FAILED, LOG_PREFIX, "1")
            ),
            None
        );
    }
}
