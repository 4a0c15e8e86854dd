//! Tells whether secrets can be delivered. While they cannot, an evicted pod would not come back, so evictions wait.

use anyhow::{Result, bail};
use cloudtaser_kube_api::annotations::{Enforcement, enforcement_of};
use cloudtaser_kube_api::pod::is_ready;
use cloudtaser_kube_api::pulls;
use cloudtaser_protocol::Refusal;
use kube::ResourceExt;
use tokio::sync::watch;

use crate::admission::cluster::Cluster;
use crate::admission::pod::layout::is_injected;
use crate::admission::response::RetryLater;

pub struct Outages {
    pub cluster: Cluster,
    /// How many Ports can deliver, or why none can.
    pub link: watch::Receiver<Result<usize, Refusal>>,
    pub agent_is_on: bool,
}

impl Outages {
    pub async fn check_eviction(&self, namespace: &str, name: &str) -> Result<()> {
        let Some(pod) = self.cluster.pod(namespace, name).await? else {
            return Ok(());
        };
        let is_serving = is_ready(&pod) && pod.metadata.deletion_timestamp.is_none();
        let needs_a_port = is_injected(&pod) || !pulls::served_to(&pod.metadata).is_empty();
        if !needs_a_port || !is_serving {
            return Ok(());
        }
        if let Some(outage) = self.current(enforcement_of(pod.annotations())).await? {
            tracing::debug!(
                namespace,
                pod = name,
                "an eviction has to wait for the end of an outage"
            );
            bail!(RetryLater(format!(
                "no pod could start in the place of {name}, since {outage}. Wait until that is mended, or delete the pod"
            )));
        }
        Ok(())
    }

    /// Returns the cause of an outage that would keep a pod with this enforcement from starting.
    pub async fn current(&self, enforcement: Enforcement) -> Result<Option<String>> {
        let link = self.link.borrow().clone();
        match link {
            Err(fault) if fault.retry => return Ok(Some(fault.message)),
            Err(_) => {
                // A cluster that the EU side has cut off is in no outage, and must not be stuck.
                tracing::debug!("the link is refused for good, which is no outage");
                return Ok(None);
            }
            Ok(_) => {}
        }
        let needs_an_agent = enforcement != Enforcement::Off && self.agent_is_on;
        if needs_an_agent && !self.cluster.has_a_ready_node().await? {
            return Ok(Some("no node's agent is ready".into()));
        }
        Ok(None)
    }
}
