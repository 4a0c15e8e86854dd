//! Repeats a wrapper's termination message as an Event on its pod.
//!
//! The pod's status is the source, not the broker: a Port's refusal is encrypted past the broker, and a wrapper that
//! cannot reach the broker can still write that file.

use cloudtaser_kube_api::events;
use cloudtaser_protocol::launch::{FAILED, LOG_PREFIX};
use k8s_openapi::api::core::v1::{ContainerStatus, Event, ObjectReference, Pod};
use kube::api::ObjectMeta;
use kube::{Client, Resource, ResourceExt};

pub async fn repeat(api: &Client, pod: &Pod) {
    let Some(status) = &pod.status else { return };
    let init = status
        .init_container_statuses
        .iter()
        .flatten()
        .map(|container| ("initContainers", container));
    let all = init.chain(
        status
            .container_statuses
            .iter()
            .flatten()
            .map(|container| ("containers", container)),
    );
    for event in all
        .filter_map(|(list, container)| event_for(pod, list, container))
        .collect::<Vec<_>>()
    {
        if let Err(error) = events::write(api, &event).await {
            tracing::warn!(
                "cannot write an Event for the pod {}: {error}",
                pod.name_any()
            );
        }
    }
}

pub fn event_for(pod: &Pod, list: &str, container: &ContainerStatus) -> Option<Event> {
    let state = container
        .state
        .as_ref()
        .filter(|state| state.running.is_none())?;
    let ended = state
        .terminated
        .as_ref()
        .or_else(|| container.last_state.as_ref()?.terminated.as_ref())?;
    let message = ended
        .message
        .as_ref()
        .filter(|_| ended.exit_code == i32::from(FAILED))?
        .strip_prefix(LOG_PREFIX)?;
    let message = message.split_whitespace().collect::<Vec<_>>().join(" ");
    // One name for each run of a container, so that every later sight of this failure is a conflict.
    let run: String = ended
        .container_id
        .as_ref()?
        .chars()
        .rev()
        .filter(char::is_ascii_hexdigit)
        .take(16)
        .collect();
    let about = ObjectReference {
        field_path: Some(format!("spec.{list}{{{}}}", container.name)),
        ..pod.object_ref(&())
    };
    Some(Event {
        metadata: ObjectMeta {
            name: Some(format!("{}.{run}", pod.uid()?)),
            ..ObjectMeta::default()
        },
        ..events::event(
            about,
            ("Warning", "SecretsNotDelivered"),
            &message,
            ended.finished_at.clone(),
        )
    })
}
