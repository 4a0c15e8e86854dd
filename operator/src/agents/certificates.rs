//! The control channel's certificates, where nothing else supplies them. Each side's are self-signed and the other
//! side's trust anchors, so there is no CA that could sign for both.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use cloudtaser_control::Client;
use cloudtaser_kube_api::call;
use cloudtaser_protocol::Label;
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use tokio::time::sleep;

use crate::certificate_secrets::{Entry, is_conflict, renew, save};
use crate::certificates::Certificates;

/// Both sides' keys, for the operator alone.
const BOTH_SIDES: &str = "cloudtaser-control-certificates";
/// What the DaemonSet mounts.
const FOR_AGENTS: &str = "cloudtaser-ebpf-tls";
const MAX_INTERVAL: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(1);

/// Every replica runs one. Each write names the version that it read, so they need no leader.
pub struct Issuer {
    secrets: Api<Secret>,
    client: Arc<Client>,
    agent_name: String,
    lifetime: Duration,
    /// The operator's and the agents'.
    known: [Certificates; 2],
}

impl Issuer {
    pub fn new(
        api: kube::Client,
        namespace: &Label,
        client: Arc<Client>,
        lifetime: Duration,
    ) -> Self {
        let agent_name = client
            .server_name
            .as_ref()
            .map(|name| name.to_str().into())
            .unwrap_or_default();
        Self {
            secrets: Api::namespaced(api, namespace.as_str()),
            client,
            agent_name,
            lifetime,
            known: Default::default(),
        }
    }

    pub async fn run(mut self) {
        loop {
            let outcome = self.round().await;
            if let Some(error) = outcome.as_ref().err().filter(|error| !is_conflict(error)) {
                tracing::warn!("cannot issue the agents' certificates yet: {error:#}");
            }
            sleep(if outcome.is_ok() {
                (self.lifetime / 20).min(MAX_INTERVAL)
            } else {
                RETRY
            })
            .await;
        }
    }

    pub async fn round(&mut self) -> Result<()> {
        let [operator, agent] = &mut self.known;
        let mut sides = [
            Entry {
                key: "operator.json",
                name: "cloudtaser-operator",
                usage: ClientAuth,
                known: operator,
            },
            Entry {
                key: "agent.json",
                name: &self.agent_name,
                usage: ServerAuth,
                known: agent,
            },
        ];
        renew(&self.secrets, BOTH_SIDES, self.lifetime, &mut sides).await?;

        let now = Timestamp::now();
        let files = agent.presented_to(operator, now)?;
        let files = files
            .entries()
            .map(|(name, content)| (name.into(), ByteString(content.into())))
            .collect();
        save(
            &self.secrets,
            FOR_AGENTS,
            call(self.secrets.get_opt(FOR_AGENTS))
                .await?
                .unwrap_or_default(),
            files,
        )
        .await?;
        self.client
            .credentials
            .set(operator.presented_to(agent, now)?)
    }
}
