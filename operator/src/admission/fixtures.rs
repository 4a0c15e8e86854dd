//! Settings, pods and an API server in memory, for the unit tests.

use std::future::ready;
use std::sync::{Arc, LazyLock};

use axum::http::{StatusCode, Uri};
use axum::{Json, Router};
use cloudtaser_broker::NodeServices;
use cloudtaser_protocol::{Label, PublicKey, Refusal, SecretKey};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::admission::Admission;
use crate::admission::cluster::Cluster;
use crate::admission::plan::Resolver;
use crate::admission::wishes::{Subject, Wishes};
use crate::image_registry::Images;
use crate::settings::Settings;

pub const PATH: &str = "secret/data/app";

/// `overrides` replaces whole members.
pub fn settings(overrides: Value) -> Settings {
    let defaults = json!({
        "webhookPort": 9443,
        "service": "broker.test",
        "brokerPort": 7843,
        "certificateLifetime": "1h",
        "wrapper": { "image": "wrapper", "pullPolicy": "Always", "pullSecrets": [], "platforms": ["linux/amd64"] },
        "registries": {},
    });
    serde_json::from_value(merged(defaults, overrides)).unwrap()
}

pub fn agent(enforce: bool) -> Value {
    json!({ "agent": { "enforce": enforce, "port": 1, "nodeSelector": { "pool": "a" }, "alsoSelectedBy": [] } })
}

/// A Deployment's pod that opts in, and whose author wrote every container. With a controller, a command and a KV path,
/// a container needs no look-up of its image.
pub fn pod(annotations: &[(&str, &str)], containers: &[&str]) -> Value {
    let mut pod = json!({
        "metadata": {
            "name": "web",
            "annotations": { "secretstore.cloudtaser.io/inject": "true" },
            "ownerReferences": [{ "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "1", "controller": true }],
            "managedFields": [{ "fieldsV1": {} }],
        },
        "spec": { "containers": [] },
    });
    for (key, value) in annotations {
        pod["metadata"]["annotations"][key] = json!(value);
    }
    for name in containers {
        let key = format!("k:{}", json!({ "name": name }));
        pod["metadata"]["managedFields"][0]["fieldsV1"]["f:spec"]["f:containers"][key] = json!({});
        add_container(&mut pod, name);
    }
    pod
}

/// Adds it as another webhook would, without a note in `managedFields`.
pub fn add_container(pod: &mut Value, name: &str) {
    let container = json!({ "name": name, "image": "app", "command": ["/app"] });
    pod["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .push(container);
}

pub fn typed(pod: &Value) -> Pod {
    serde_json::from_value(pod.clone()).unwrap()
}

pub fn wishes(pod: &Value, subject: Subject) -> anyhow::Result<Option<Wishes>> {
    let pod = typed(pod);
    Wishes::read(
        &pod.metadata,
        &pod.spec.unwrap(),
        subject,
        &["linux/amd64".into()],
    )
}

pub fn cluster_key() -> PublicKey {
    static KEY: LazyLock<PublicKey> = LazyLock::new(|| SecretKey::generate().public());
    *KEY
}

/// See [`client`] for `objects`.
pub fn admission(link: Result<usize, Refusal>, objects: &[(&str, Value)]) -> Admission {
    let link = watch::Sender::new(link).subscribe();
    Admission::new(
        client(objects),
        &namespace(),
        settings(json!({})),
        cluster_key(),
        link,
        NodeServices::new("", false),
        watch::Sender::new(false).subscribe(),
    )
    .unwrap()
}

pub fn resolver(settings: Settings) -> Resolver {
    let api = client(&[]);
    let images = Images::new(api.clone(), &namespace(), &settings.registries).unwrap();
    let has_image_volumes = watch::Sender::new(settings.wrapper.image_volume).subscribe();
    Resolver::new(
        Cluster::new(api),
        images,
        Arc::new(settings),
        NodeServices::new("", false),
        has_image_volumes,
    )
}

/// Its API server has `objects` by the end of their path, and no config or LimitRange. Any other call fails.
fn client(objects: &[(&str, Value)]) -> kube::Client {
    let empty_list = json!({ "metadata": {}, "items": [] });
    let mut replies = vec![
        ("/cloudtaserconfigs".to_owned(), empty_list.clone()),
        ("/limitranges".to_owned(), empty_list),
    ];
    for (path, object) in objects {
        replies.push((path.to_string(), object.clone()));
    }
    let api_server = Router::new().fallback(move |uri: Uri| {
        let reply = match replies.iter().find(|(path, _)| uri.path().ends_with(path)) {
            Some((_, object)) => Ok(Json(object.clone())),
            None => Err(StatusCode::INTERNAL_SERVER_ERROR),
        };
        ready(reply)
    });
    kube::Client::new(api_server, "default")
}

fn namespace() -> Label {
    "cloudtaser-system".parse().unwrap()
}

#[track_caller]
pub fn assert_refused<T>(outcome: anyhow::Result<T>, words: &str) {
    let Err(error) = outcome else {
        panic!("expected a refusal with {words:?}");
    };
    let message = format!("{error:#}");
    assert!(message.contains(words), "{message}");
}

fn merged(mut object: Value, overrides: Value) -> Value {
    for (key, value) in overrides.as_object().unwrap() {
        object[key] = value.clone();
    }
    object
}
