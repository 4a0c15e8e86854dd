//! Keeps the address and the key of each node's service, from a watch of their pods, and asks one a question.

use std::collections::BTreeMap;
use std::error::Error;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;

use cloudtaser_kube_api::node_service;
use cloudtaser_kube_api::pod::node_of;
use cloudtaser_net::framed;
use cloudtaser_protocol::limits::MAX_CONTROL_FRAME;
use cloudtaser_protocol::tls::{self, Alpn};
use cloudtaser_protocol::wire::{ImageReply, ImageRequest};
use cloudtaser_protocol::{PublicKey, SecretKey, node};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_rustls::TlsConnector;

const PAGE_SIZE: u32 = 100;

pub struct NodeServices {
    /// The operator's, where they run too.
    pub(crate) namespace: String,
    directory: watch::Sender<Directory>,
}

#[derive(Clone, Copy)]
pub(crate) struct NodeService {
    pub address: SocketAddr,
    pub key: PublicKey,
    created_at: Option<Timestamp>,
}

/// By node, and then by the pod's name. During an upgrade a node has two.
type Services = BTreeMap<String, BTreeMap<String, NodeService>>;

#[derive(Default)]
struct Directory {
    services: Services,
    /// While the pods are being listed anew.
    relisted: Services,
    is_listed: bool,
    has_had_any: bool,
}

impl NodeServices {
    /// It knows of none until [`Self::follow`] runs.
    pub fn new(namespace: &str, are_installed: bool) -> Arc<Self> {
        let directory = Directory {
            is_listed: !are_installed,
            ..Directory::default()
        };
        Arc::new(Self {
            namespace: namespace.into(),
            directory: watch::Sender::new(directory),
        })
    }

    pub async fn follow(self: Arc<Self>, api: Client) {
        let ours = watcher::Config::default()
            .labels(&node_service::label_selector())
            .page_size(PAGE_SIZE);
        let mut changes = pin!(
            watcher::watcher(Api::<Pod>::namespaced(api, &self.namespace), ours).default_backoff()
        );
        while let Some(change) = changes.next().await {
            match change {
                Ok(event) => self
                    .directory
                    .send_modify(|directory| directory.apply(event)),
                Err(error) => tracing::warn!("cannot watch the node services: {error}"),
            }
        }
    }

    /// Whether one has ever announced itself to this replica. A cluster can take the DaemonSet and refuse its pods.
    pub async fn can_run(&self) -> bool {
        let mut changes = self.directory.subscribe();
        let listed = changes.wait_for(|directory| directory.is_listed).await;
        listed.is_ok_and(|directory| directory.has_had_any)
    }

    pub(crate) fn on_node(&self, node: &str) -> Option<NodeService> {
        let directory = self.directory.borrow();
        directory
            .services
            .get(node)?
            .values()
            .max_by_key(|service| service.created_at)
            .copied()
    }
}

impl Directory {
    fn apply(&mut self, event: Event<Pod>) {
        match event {
            Event::Init => self.relisted.clear(),
            Event::InitApply(pod) => set(&mut self.relisted, &pod, NodeService::in_pod(&pod)),
            Event::InitDone => {
                self.services = std::mem::take(&mut self.relisted);
                self.is_listed = true;
            }
            Event::Apply(pod) => set(&mut self.services, &pod, NodeService::in_pod(&pod)),
            Event::Delete(pod) => set(&mut self.services, &pod, None),
        }
        self.has_had_any |= !self.services.is_empty();
    }
}

fn set(services: &mut Services, pod: &Pod, service: Option<NodeService>) {
    let node = node_of(pod).unwrap_or_default();
    let on_node = services.entry(node.into()).or_default();
    match service {
        Some(service) => on_node.insert(pod.name_any(), service),
        None => on_node.remove(&pod.name_any()),
    };
    if on_node.is_empty() {
        services.remove(node);
    }
}

impl NodeService {
    /// The caller sets the deadline.
    pub async fn ask(
        &self,
        cluster_key: &SecretKey,
        request: &ImageRequest,
    ) -> Result<ImageReply, Box<dyn Error + Send + Sync>> {
        let connector = TlsConnector::from(tls::client_config(cluster_key, self.key, Alpn::Node)?);
        let socket = TcpStream::connect(self.address).await?;
        socket.set_nodelay(true)?;
        let mut stream = connector.connect(tls::any_server_name(), socket).await?;
        framed::write(&mut stream, request).await?;
        Ok(framed::read(&mut stream, MAX_CONTROL_FRAME).await?)
    }

    fn in_pod(pod: &Pod) -> Option<Self> {
        let ip: IpAddr = pod.status.as_ref()?.pod_ip.as_ref()?.parse().ok()?;
        Some(Self {
            address: SocketAddr::new(ip, node::PORT),
            key: node_service::key_of(pod)?,
            created_at: pod.creation_timestamp().map(|time| time.0),
        })
    }
}

#[cfg(test)]
mod tests {
    use cloudtaser_protocol::wire::Announcement;
    use serde_json::{from_value, json};

    use super::*;

    fn pod(number: u8) -> Pod {
        let conditions =
            node_service::conditions(SecretKey::generate().public(), &Announcement::default());
        from_value(json!({
            "metadata": { "name": number.to_string(), "creationTimestamp": format!("2026-01-0{number}T00:00:00Z") },
            "spec": { "nodeName": "a", "containers": [] },
            "status": { "podIP": format!("10.0.0.{number}"), "conditions": conditions },
        }))
        .unwrap()
    }

    #[tokio::test]
    async fn a_nodes_newest_service_is_asked_and_a_gap_is_no_reason_to_do_without_them() {
        let services = NodeServices::new("system", true);
        let after = |events: Vec<Event<Pod>>| {
            events.into_iter().for_each(|event| {
                services
                    .directory
                    .send_modify(|directory| directory.apply(event))
            });
            services
                .on_node("a")
                .map(|service| service.address.ip().to_string())
        };
        assert_eq!(after(vec![Event::Init, Event::InitDone]), None);
        assert!(!services.can_run().await);
        assert_eq!(
            after(vec![Event::Apply(pod(2)), Event::Apply(pod(1))]).unwrap(),
            "10.0.0.2"
        );
        assert_eq!(
            after(vec![Event::Delete(pod(2)), Event::Init]).unwrap(),
            "10.0.0.1"
        );
        assert_eq!(after(vec![Event::InitDone]), None);
        assert!(services.can_run().await);
    }
}
