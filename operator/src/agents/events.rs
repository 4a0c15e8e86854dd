//! An attempt on protected memory, as an Event on the pod that it was aimed at, or else on the node.

use cloudtaser_control::{Attempt, Target};
use cloudtaser_kube_api::events;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::Client;
use kube::api::ObjectMeta;

pub async fn record(api: &Client, node: &str, attempt: &Attempt) {
    let about = |kind: &str, name: &str, uid: &str| ObjectReference {
        api_version: Some("v1".into()),
        kind: Some(kind.into()),
        name: Some(name.into()),
        uid: Some(uid.into()),
        ..ObjectReference::default()
    };
    let involved_object = match &attempt.target {
        // The namespace becomes part of a URL, and a node may be hostile.
        Target::Container {
            namespace,
            pod,
            pod_uid,
            ..
        } if namespace.parse::<cloudtaser_protocol::Label>().is_ok() => ObjectReference {
            namespace: Some(namespace.clone()),
            ..about("Pod", pod, pod_uid)
        },
        // As the kubelet does, so that `kubectl describe node` shows it.
        _ => about("Node", node, node),
    };
    let reason = if attempt.denied {
        "MemoryAccessDenied"
    } else {
        "MemoryAccessAudited"
    };
    let event = Event {
        metadata: ObjectMeta {
            generate_name: Some("cloudtaser-attempt.".into()),
            ..ObjectMeta::default()
        },
        source: Some(EventSource {
            component: Some("cloudtaser-node-agent".into()),
            host: Some(node.into()),
        }),
        ..events::event(
            involved_object,
            ("Warning", reason),
            &attempt.to_string(),
            Some(Time(attempt.time)),
        )
    };
    if let Err(error) = events::write(api, &event).await {
        tracing::warn!("cannot write an Event for an attempt on {node}: {error}");
    }
}
