//! The operator's settings. The chart renders them from its values into `admission.json`.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cloudtaser_protocol::wire::DirectStore;
use serde::Deserialize;

const CERTIFICATE_LIFETIME_SECONDS: RangeInclusive<u64> = 30..=3650 * 24 * 3600;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Settings {
    pub webhook_port: u16,
    /// The DNS name of the Service in front of the webhook and the broker.
    pub service: String,
    pub broker_port: u16,
    certificate_lifetime: String,
    pub wrapper: Wrapper,
    #[serde(default)]
    pub s3_proxy: S3Proxy,
    pub registries: Registries,
    /// Whether the chart has the node service's DaemonSet.
    #[serde(default)]
    pub node_service: bool,
    /// This is absent while Volume Shield is off.
    pub shield: Option<Shield>,
    /// This is absent while the node agent is off.
    pub agent: Option<AgentSettings>,
    direct: Option<Direct>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct AgentSettings {
    /// Whether the agent denies access. Otherwise it only audits.
    pub enforce: bool,
    pub port: u16,
    /// The labels of the nodes that run the agent.
    pub node_selector: BTreeMap<String, String>,
    /// More terms of a label selector, which leave out the nodes that cannot run the agent.
    pub also_selected_by: Vec<String>,
    pub server_name: Option<String>,
    /// The folder with the control channel's certificates. It is absent where the operator issues them.
    pub cert_dir: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Wrapper {
    pub image: String,
    pub pull_policy: String,
    /// Names of Secrets in the pod's own namespace.
    pub pull_secrets: Vec<String>,
    /// Each is `os/architecture`.
    pub platforms: Vec<String>,
    /// Whether the cluster admits pods that mount the image as a volume.
    #[serde(default)]
    pub image_volume: bool,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct S3Proxy {
    pub image: String,
    pub pull_policy: String,
    /// Of a sidecar.
    pub resources: serde_json::Value,
}

/// Only the CLI reads what is in it.
#[derive(Deserialize)]
pub struct Shield {}

/// How the operator reaches image registries. Every field has a default, because Helm drops a value that is set to
/// null.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Registries {
    /// Maps an image registry's host to the URL that stands in for it.
    pub mirrors: BTreeMap<String, String>,
    /// Certificates in PEM form, which are trusted beside the public roots.
    pub ca_cert: String,
    /// The name of a pull secret in the operator's namespace, or empty.
    pub credentials_secret: String,
    pub read_pull_secrets: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Direct {
    addresses: Vec<String>,
    ca_cert: String,
    auth_path: String,
    poll_seconds: u32,
}

impl Settings {
    pub fn load(file: &Path) -> Result<Self> {
        let text = cloudtaser_host::files::read_text(file)?;
        serde_json::from_str(&text)
            .with_context(|| format!("{} does not fit this operator's version", file.display()))
    }

    pub fn certificate_lifetime(&self) -> Result<Duration> {
        let lifetime = humantime::parse_duration(&self.certificate_lifetime)?;
        ensure!(
            CERTIFICATE_LIFETIME_SECONDS.contains(&lifetime.as_secs()),
            "operator.webhook.certificateLifetime must be 30s to 10 years"
        );
        Ok(lifetime)
    }

    /// The store of direct mode, or `None` where secrets come through a Port.
    pub fn direct_store(&self) -> Option<DirectStore> {
        let direct = self.direct.as_ref()?;
        let auth_path = direct.auth_path.trim_start_matches("auth/");
        Some(DirectStore {
            addresses: direct.addresses.clone(),
            ca_cert: direct.ca_cert.clone(),
            auth_path: auth_path.trim_end_matches('/').into(),
            poll_seconds: direct.poll_seconds,
        })
    }
}
