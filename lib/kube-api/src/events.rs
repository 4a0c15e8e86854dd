//! The Events that the operator writes.

use cloudtaser_protocol::text::{clipped, printable};
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::PostParams;
use kube::{Api, Client};

use crate::{CallError, call};

/// Under the API server's limit of 1 KiB.
const MAX_MESSAGE_BYTES: usize = 1000;

/// It has no name yet. The message may be a peer's text.
pub fn event(
    about: ObjectReference,
    (kind, reason): (&str, &str),
    message: &str,
    time: Option<Time>,
) -> Event {
    Event {
        involved_object: about,
        type_: Some(kind.into()),
        reason: Some(reason.into()),
        message: Some(clipped(&printable(message), MAX_MESSAGE_BYTES).into()),
        source: Some(EventSource {
            component: Some("cloudtaser-operator".into()),
            host: None,
        }),
        first_timestamp: time.clone(),
        last_timestamp: time,
        count: Some(1),
        ..Event::default()
    }
}

/// One whose name is taken has been written already.
pub async fn write(api: &Client, event: &Event) -> Result<(), CallError> {
    let events = Api::<Event>::namespaced(
        api.clone(),
        event
            .involved_object
            .namespace
            .as_deref()
            .unwrap_or("default"),
    );
    match call(events.create(&PostParams::default(), event)).await {
        Err(error) if error.status != Some(409) => Err(error),
        _ => Ok(()),
    }
}
