//! Follows whether every Linux node can mount the wrapper's image as a volume. Admission does not know where a pod will
//! run, so one node that cannot gives every new pod the copy step.

use std::collections::BTreeSet;
use std::pin::pin;

use cloudtaser_kube_api::call;
use cloudtaser_kube_api::versions::{major_and_minor, runs_image_volumes};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;

const PAGE_SIZE: u32 = 100;

#[derive(Default)]
struct Nodes {
    is_listed: bool,
    unable: BTreeSet<String>,
}

pub async fn follow_nodes(api: Client, all_are_able: watch::Sender<bool>) {
    let linux = watcher::Config::default()
        .labels("kubernetes.io/os=linux")
        .page_size(PAGE_SIZE);
    let mut changes =
        pin!(watcher::watcher(Api::<Node>::all(api.clone()), linux).default_backoff());
    let mut nodes = Nodes::default();
    let mut api_server = [0, 0];
    while let Some(change) = changes.next().await {
        match change {
            Ok(event) => {
                if matches!(event, Event::Init) {
                    api_server = version_of_api_server(&api).await;
                }
                nodes.apply(event, api_server);
            }
            Err(error) => {
                tracing::warn!("cannot watch the nodes: {error}");
                continue;
            }
        }
        let was_able = all_are_able.send_replace(nodes.is_listed && nodes.unable.is_empty());
        match nodes.unable.first() {
            Some(node) if was_able => tracing::info!(
                node,
                "new pods get the copy step, since a node mounts no image volume"
            ),
            None if !was_able && nodes.is_listed => {
                tracing::info!("new pods get the wrapper from an image volume")
            }
            _ => {}
        }
    }
}

/// Without it, only a kubelet that needs no feature gate counts as able.
async fn version_of_api_server(api: &Client) -> [u32; 2] {
    match call(api.apiserver_version()).await {
        Ok(version) => major_and_minor(&version.git_version),
        Err(error) => {
            tracing::warn!("cannot read the API server's version: {error}");
            [0, 0]
        }
    }
}

impl Nodes {
    fn apply(&mut self, event: Event<Node>, api_server: [u32; 2]) {
        match event {
            Event::Init => *self = Self::default(),
            Event::InitDone => self.is_listed = true,
            Event::InitApply(node) | Event::Apply(node) => {
                let about = node
                    .status
                    .as_ref()
                    .and_then(|status| status.node_info.as_ref());
                if about.is_some_and(|about| runs_image_volumes(about, api_server)) {
                    self.unable.remove(&node.name_any());
                } else if self.unable.insert(node.name_any()) {
                    tracing::debug!(node = node.name_any(), "a node mounts no image volume");
                }
            }
            Event::Delete(node) => _ = self.unable.remove(&node.name_any()),
        }
    }
}
