//! The operator's side of the node agents: the channel's certificates, each node's resource, and the uninstall.

mod certificates;
mod events;
mod nodes;

use std::sync::Arc;

use anyhow::{Context, Result};
pub use certificates::Issuer;
use cloudtaser_control::{Client, Credentials, Pem};
use cloudtaser_host::{note, say};
use cloudtaser_kube_api::call;
use cloudtaser_kube_api::node::CloudTaserNode;
use futures::{StreamExt, stream};
use kube::{Api, ResourceExt};
pub use nodes::Nodes;

use crate::settings::AgentSettings;

/// Agents that are called at once.
const CONCURRENCY: usize = 32;

pub fn client(settings: &AgentSettings) -> Result<Arc<Client>> {
    let credentials = match &settings.cert_dir {
        Some(folder) => Credentials::from_folder(folder, Pem::client_config)?,
        None => Credentials::to_be_set(Pem::client_config),
    };
    let server_name = settings
        .server_name
        .clone()
        .map(TryInto::try_into)
        .transpose();
    Ok(Arc::new(Client {
        credentials,
        server_name: server_name.context("mtls.serverName is not a DNS name")?,
    }))
}

/// Pins outlive a DaemonSet, so each agent is told before the chart goes. One that cannot be told does not stop that.
pub async fn retire_all(api: &kube::Client, client: &Client) -> Result<()> {
    let nodes = call(Api::<CloudTaserNode>::all(api.clone()).list(&Default::default())).await?;
    let retire = |node: CloudTaserNode| async move {
        let Some(address) = node.address() else {
            return;
        };
        match client.retire(address).await {
            Ok(()) => say!("{}: the agent has removed its pins", node.name_any()),
            Err(fault) => note!(
                "{}: {fault}. Its pins last until it reboots",
                node.name_any()
            ),
        }
    };
    stream::iter(nodes)
        .for_each_concurrent(CONCURRENCY, retire)
        .await;
    Ok(())
}
