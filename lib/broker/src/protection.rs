//! Has a node's agent protect a container. A pod that is to be protected gets no voucher until the agent has done so,
//! and has found the wrapper's key in the container's first process.

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;

use cloudtaser_control::{Client, Order, Protected, Refused};
use cloudtaser_kube_api::annotations::{Enforcement, enforcement_of};
use cloudtaser_kube_api::call;
use cloudtaser_kube_api::node::CloudTaserNode;
use cloudtaser_protocol::launch::{S3_PROXY_PATH, WRAPPER_PATH};
use cloudtaser_protocol::wire::Voucher;
use cloudtaser_protocol::{PublicKey, Reason, Refusal};
use k8s_openapi::api::core::v1::{Container, Pod};
use kube::{Api, ResourceExt};

use crate::pod::container_named;

pub struct PodProtector {
    pub nodes: Api<CloudTaserNode>,
    /// This is absent where the chart has the agent off.
    pub agent_client: Option<Arc<Client>>,
}

impl PodProtector {
    /// Returns the agent's answer, or `None` for a pod that was admitted without the agent.
    pub(crate) async fn protect(
        &self,
        pod: &Pod,
        claims: &Voucher,
        wrapper_key: PublicKey,
        keeps_key: bool,
    ) -> Result<Option<Protected>, Refusal> {
        // Admission writes this annotation, and refuses to let it change.
        let enforcement = enforcement_of(pod.annotations());
        if enforcement == Enforcement::Off {
            return Ok(None);
        }
        // The agent finds the key in a thread's name, and any other first process could name a thread like that too.
        if !starts_our_program(container_named(pod, &claims.container)?) {
            return Err(not_first_process(&claims.container));
        }
        let spec = pod.spec.as_ref();
        let node = spec.and_then(|spec| spec.node_name.as_deref());
        let order = Order {
            pod_uid: claims.pod_uid.clone(),
            container: claims.container.clone(),
            key: wrapper_key,
            insist: enforcement == Enforcement::Required,
            keeps_key,
        };
        let protected = self.send_order(node.unwrap_or_default(), &order).await?;
        tracing::debug!(
            node,
            pod = claims.pod,
            denies = protected.denies,
            enforced = protected.enforced,
            "the node's agent protects the container"
        );
        Ok(Some(protected))
    }

    async fn send_order(&self, node: &str, order: &Order) -> Result<Protected, Refusal> {
        let Some(agent_client) = &self.agent_client else {
            return Err(Reason::NotEnforced.refuse(
                "this pod was admitted for the node agent, which is now off",
                "Set ebpf.enabled=true, or make the pod again.",
            ));
        };
        let address = self.agent_address(node).await?;
        match agent_client.protect(address, order).await {
            Ok(Ok(protected)) => Ok(protected),
            Ok(Err(Refused::NotReady(why))) => Err(agent_not_ready(node, why)),
            Ok(Err(Refused::NotFirstProcess)) => Err(not_first_process(&order.container)),
            Ok(Err(Refused::Watched)) => Err(already_watched(node, &order.container)),
            Err(fault) => Err(agent_not_ready(node, fault)),
        }
    }

    async fn agent_address(&self, node: &str) -> Result<SocketAddr, Refusal> {
        let resource = call(self.nodes.get_opt(node))
            .await
            .map_err(|error| agent_not_ready(node, error))?;
        resource
            .and_then(|resource| resource.address())
            .ok_or_else(|| agent_not_ready(node, "no agent is known there"))
    }
}

fn starts_our_program(container: &Container) -> bool {
    let mut words = container.command.iter().chain(&container.args).flatten();
    words.any(|word| word == WRAPPER_PATH || word == S3_PROXY_PATH)
}

fn agent_not_ready(node: &str, why: impl Display) -> Refusal {
    Reason::AgentNotReady.refuse(
        format!("the node {node} cannot protect this pod: {why}"),
        "See: kubectl get cloudtasernodes -o wide",
    )
}

fn not_first_process(container: &str) -> Refusal {
    Reason::NotFirstProcess.refuse(
        format!("the request does not come from the wrapper that is the first process of the container {container}"),
        "If the agent was removed since the pod started, make the pod again. Otherwise, unless you ran a second wrapper, \
         treat it as intruded upon.",
    )
}

fn already_watched(node: &str, container: &str) -> Refusal {
    Reason::AlreadyWatched.refuse(
        format!("a tracer or a profiler was attached to the container {container} before it was protected"),
        format!("Find out what did that on {node}, and start the container again."),
    )
}
