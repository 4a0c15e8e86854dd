//! `target debug`: writes a support bundle. What goes in is chosen, not filtered, so it has no Secret, no app's log, and
//! no variable or argument of an app.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::PathBuf;

use anyhow::Result;
use cloudtaser_host::{files, say, stamp};
use cloudtaser_kube_api::annotations::{INJECTED_LABEL, is_ours};
use cloudtaser_kube_api::cluster_config::ClusterCloudTaserConfig;
use cloudtaser_kube_api::cluster_stand_in::ClusterCloudTaserSecret;
use cloudtaser_kube_api::config::CloudTaserConfig;
use cloudtaser_kube_api::link::CloudTaserLink;
use cloudtaser_kube_api::node::CloudTaserNode;
use cloudtaser_kube_api::pod::container_statuses;
use cloudtaser_kube_api::stand_in::CloudTaserSecret;
use cloudtaser_kube_api::{call, list_in_pages};
use flate2::Compression;
use flate2::write::GzEncoder;
use k8s_openapi::api::core::v1::{ContainerState, ContainerStatus, Event, Node, Pod};
use kube::api::{ListParams, LogParams};
use kube::{Api, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tracing::debug;

use super::health;
use super::wrapper_output::failure_message;
use crate::target::cluster::{Cluster, Installation, OperatorNamespace};

const LOG_LINES: i64 = 2000;
/// How many of the operator's and the agents' pods have their logs in the bundle.
const MAX_LOGS: usize = 50;
/// Selects the operator's and the agents' pods.
const OUR_PODS: &str = "app.kubernetes.io/part-of=cloudtaser";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    operator: OperatorNamespace,
    /// Where to write it
    #[arg(
        long,
        short,
        default_value = "cloudtaser-debug.tar.gz",
        value_name = "FILE"
    )]
    output: PathBuf,
}

pub async fn run(cluster: &Cluster, arguments: Arguments) -> Result<()> {
    let installation = cluster.installation(&arguments.operator).await?;
    let mut bundle = Bundle {
        cluster,
        files: BTreeMap::new(),
    };
    bundle.add_versions(&installation).await;
    let checks = health::all_checks(cluster, &installation).await;
    bundle.add_json("checks", checks.map(|checks| json!(checks)));
    bundle.add_objects().await;
    bundle.add_logs(&installation).await;

    files::replace(&arguments.output, archive(&bundle.files)?, 0o600)?;
    say!(
        "Wrote {}. It holds no secret, but it names namespaces, pods, nodes, addresses and store paths.",
        arguments.output.display()
    );
    Ok(())
}

struct Bundle<'a> {
    cluster: &'a Cluster,
    /// Each file's name and content.
    files: BTreeMap<String, String>,
}

impl Bundle<'_> {
    async fn add_versions(&mut self, installation: &Installation) {
        let kubernetes = match call(self.cluster.client.apiserver_version()).await {
            Ok(version) => Some(version.git_version),
            Err(error) => {
                debug!(
                    status = error.status,
                    "cannot read the API server's version"
                );
                None
            }
        };
        let versions = json!({ "cli": stamp::version(), "chart": installation.version, "kubernetes": kubernetes });
        self.add_json("versions", Ok(versions));
    }

    async fn add_objects(&mut self) {
        let all = ListParams::default;
        self.add_list("nodes", all(), describe_node).await;
        self.add_list("agents", all(), spec_and_status::<CloudTaserNode>)
            .await;
        self.add_list("links", all(), spec_and_status::<CloudTaserLink>)
            .await;
        self.add_list("configs", all(), spec_and_status::<CloudTaserConfig>)
            .await;
        self.add_list(
            "cluster-configs",
            all(),
            spec_and_status::<ClusterCloudTaserConfig>,
        )
        .await;
        self.add_list("stand-ins", all(), spec_and_status::<CloudTaserSecret>)
            .await;
        self.add_list(
            "cluster-stand-ins",
            all(),
            spec_and_status::<ClusterCloudTaserSecret>,
        )
        .await;
        self.add_list("own-pods", all().labels(OUR_PODS), describe_pod)
            .await;
        self.add_list("injected-pods", all().labels(INJECTED_LABEL), describe_pod)
            .await;
        self.add_list(
            "events",
            all().fields("source=cloudtaser-operator"),
            describe_event,
        )
        .await;
    }

    async fn add_list<K>(&mut self, name: &str, which: ListParams, describe: fn(K) -> Value)
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug,
    {
        let listed =
            list_in_pages(&self.cluster.api(), which, |object| Some(describe(object))).await;
        self.add_json(name, listed.map(Value::from).map_err(Into::into));
    }

    /// An error takes the place of what could not be read, since a bundle is wanted when a cluster is broken.
    fn add_json(&mut self, name: &str, content: Result<Value>) {
        let content = content.unwrap_or_else(|error| json!({ "error": format!("{error:#}") }));
        self.files
            .insert(format!("{name}.json"), format!("{content:#}\n"));
    }

    async fn add_logs(&mut self, installation: &Installation) {
        let pods = self.cluster.api_in::<Pod>(&installation.namespace);
        let present = LogParams {
            tail_lines: Some(LOG_LINES),
            ..LogParams::default()
        };
        let previous = LogParams {
            previous: true,
            ..present.clone()
        };
        for name in pods_to_log(&pods).await {
            let log = call(pods.logs(&name, &present)).await;
            let log = log.unwrap_or_else(|error| format!("cannot read it: {error}\n"));
            self.files.insert(format!("logs/{name}.log"), log);
            // Only a container that has restarted has a previous log.
            if let Ok(log) = call(pods.logs(&name, &previous)).await {
                self.files.insert(format!("logs/{name}.previous.log"), log);
            }
        }
    }
}

/// The order of the fields is the order of the logs: pods that are not ready come first, and the operator before agents.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct LogCandidate {
    is_ready: bool,
    is_agent: bool,
    name: String,
}

async fn pods_to_log(pods: &Api<Pod>) -> Vec<String> {
    let as_candidate = |pod: Pod| {
        let name = pod.name_any();
        let statuses = pod
            .status
            .and_then(|status| status.container_statuses)
            .unwrap_or_default();
        Some(LogCandidate {
            is_ready: statuses.iter().all(|status| status.ready),
            is_agent: !name.contains("operator"),
            name,
        })
    };
    let mut candidates =
        match list_in_pages(pods, ListParams::default().labels(OUR_PODS), as_candidate).await {
            Ok(candidates) => candidates,
            Err(error) => {
                debug!(
                    status = error.status,
                    "cannot list our pods, so the bundle has no logs"
                );
                return Vec::new();
            }
        };
    candidates.sort();
    candidates
        .into_iter()
        .take(MAX_LOGS)
        .map(|candidate| candidate.name)
        .collect()
}

fn describe_node(node: Node) -> Value {
    let system = node.status.as_ref().map(|status| &status.node_info);
    json!({ "name": node.name_any(), "labels": node.labels(), "system": system })
}

fn describe_event(event: Event) -> Value {
    json!({
        "time": event.last_timestamp,
        "about": event.involved_object,
        "reason": event.reason,
        "message": event.message,
    })
}

fn spec_and_status<K: Resource + Serialize>(object: K) -> Value {
    let whole = json!(object);
    json!({
        "namespace": object.namespace(),
        "name": object.name_any(),
        "spec": whole.get("spec"),
        "status": whole.get("status"),
    })
}

fn describe_pod(pod: Pod) -> Value {
    let our_annotations = pod.annotations().iter().filter(|(key, _)| is_ours(key));
    json!({
        "namespace": pod.namespace(),
        "name": pod.name_any(),
        "node": pod.spec.as_ref().map(|spec| &spec.node_name),
        "annotations": BTreeMap::from_iter(our_annotations),
        "containers": Vec::from_iter(container_statuses(&pod).map(describe_container)),
    })
}

fn describe_container(status: &ContainerStatus) -> Value {
    json!({
        "name": status.name,
        "image": status.image,
        "ready": status.ready,
        "restarts": status.restart_count,
        "now": status.state.as_ref().map(describe_state),
        "before": status.last_state.as_ref().map(describe_state),
    })
}

/// An app's own termination message could hold a secret, so only the wrapper's is kept.
fn describe_state(state: &ContainerState) -> Value {
    let ended = state.terminated.as_ref().map(|ended| {
        json!({ "status": ended.exit_code, "reason": ended.reason, "wrapper": failure_message(ended) })
    });
    let waiting = state.waiting.as_ref().map(|waiting| &waiting.reason);
    json!({ "running": state.running, "waiting": waiting, "ended": ended })
}

fn archive(contents: &BTreeMap<String, String>) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for (name, content) in contents {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o600);
        header.set_size(content.len() as u64);
        header.set_mtime(jiff::Timestamp::now().as_second().unsigned_abs());
        archive.append_data(
            &mut header,
            format!("cloudtaser-debug/{name}"),
            content.as_bytes(),
        )?;
    }
    Ok(archive.into_inner()?.finish()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_described_without_anything_that_its_app_chose() {
        let pod = json!({
            "metadata": { "name": "web", "annotations": { "example.com/note": "MARKER" } },
            "spec": { "containers": [{ "name": "app", "args": ["MARKER"], "env": [{ "name": "A", "value": "MARKER" }] }] },
            "status": { "containerStatuses": [{
                "name": "app",
                "state": { "waiting": { "reason": "CrashLoopBackOff", "message": "MARKER" } },
                "lastState": { "terminated": { "exitCode": 1, "message": "MARKER" } },
            }] },
        });
        let described = describe_pod(serde_json::from_value(pod).unwrap()).to_string();
        assert!(described.contains("CrashLoopBackOff"));
        assert!(!described.contains("MARKER"));
    }
}
