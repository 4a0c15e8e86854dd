//! `target install --install-port`: installs or upgrades the Port's chart in another cluster, on the EU side.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use cloudtaser_host::note;
use cloudtaser_kube_api::list_in_pages;
use cloudtaser_protocol::Label;
use cloudtaser_protocol::text::shell_word;
use k8s_openapi::api::storage::v1::StorageClass;
use kube::ResourceExt;
use kube::api::ListParams;
use serde_json::Value;
use tempfile::TempDir;

use super::chart::helm;
use super::preflight::check_images;
use super::values::ValueOptions;
use crate::charts;
use crate::checks::Check;
use crate::source::pod_port::DEFAULT_NAMESPACE;
use crate::target::cluster::{Cluster, ClusterOptions};

#[derive(clap::Args)]
#[command(next_help_heading = "The Port")]
pub struct PortOptions {
    /// Also install or upgrade the Port, in the cluster of --port-context
    #[arg(long, requires = "port_context")]
    pub install_port: bool,
    /// The kubeconfig context of a cluster on the EU side
    #[arg(long, requires = "install_port", value_name = "NAME")]
    port_context: Option<String>,
    #[arg(long, requires = "install_port", default_value = DEFAULT_NAMESPACE, value_name = "NAME")]
    port_namespace: Label,
    /// A file of values for the Port's chart. Those of an earlier install stay
    #[arg(long, requires = "install_port", value_name = "FILE")]
    port_values: Vec<PathBuf>,
    /// A value for the Port's chart, as for Helm
    #[arg(long, requires = "install_port", value_name = "NAME=VALUE")]
    port_set: Vec<String>,
}

/// A `helm upgrade --install` that is ready to run.
pub struct PortUpgrade {
    cluster: Cluster,
    namespace: String,
    arguments: Vec<OsString>,
    _folder: TempDir,
}

impl PortUpgrade {
    pub async fn prepare(
        served: &Cluster,
        options: &PortOptions,
        values: &mut ValueOptions,
    ) -> Result<Self> {
        let cluster_options = ClusterOptions {
            kubeconfig: served.options.kubeconfig.clone(),
            context: options.port_context.clone(),
        };
        let cluster = Cluster::connect(cluster_options)
            .await
            .context("--port-context")?;
        let folder = tempfile::tempdir()?;
        let chart = folder.path().join(charts::PORT.name);
        charts::PORT.unpack(&chart)?;
        let store = folder.path().join("store.json");
        fs::write(&store, values.take_store_for_the_port()?.to_string())?;

        let mut arguments = [
            "upgrade",
            "--install",
            "--reset-then-reuse-values",
            charts::PORT.name,
        ]
        .map(OsString::from)
        .to_vec();
        arguments.push(chart.into());
        for file in options.port_values.iter().chain([&store]) {
            arguments.extend(["--values".into(), file.into()]);
        }
        for value in &options.port_set {
            arguments.extend(["--set".into(), value.into()]);
        }
        Ok(Self {
            cluster,
            namespace: options.port_namespace.to_string(),
            arguments,
            _folder: folder,
        })
    }

    pub async fn check(&self, served: &Cluster) -> Result<Vec<Check>> {
        let mut arguments = self.arguments.clone();
        arguments.extend(["--dry-run=server".into(), "--output=json".into()]);
        let rendered = helm(&self.cluster, &self.namespace, &arguments).context(
            "nothing was installed. The Port's chart needs --secretstore-address at first",
        )?;
        let release: Value = serde_json::from_str(&rendered).context("helm printed no release")?;
        let is_set = |pointer: &str| {
            release
                .pointer(pointer)
                .is_some_and(|value| *value != false && *value != "")
        };

        let mut images = check_images(&Vec::from_iter(release.get("manifest").cloned()));
        images.part = "the Port's chart".into();
        if images.has_failed() {
            images.fix = Some(
                "Push them with `scripts/images`, and name the Port's in --port-values.".into(),
            );
        }
        let mut checks = vec![
            images,
            self.check_is_another_cluster(served, is_set("/config/serveOwnCluster"))
                .await,
        ];
        if !is_set("/config/volumes/storageClassName") {
            checks.extend(self.check_has_default_class().await);
        }
        Ok(checks)
    }

    pub async fn apply(&self) -> Result<()> {
        note!(
            "\nInstalling the Port in {} at {}.",
            self.namespace,
            self.cluster.config.cluster_url
        );
        super::create_namespace(&self.cluster, &self.namespace, Some("restricted")).await?;
        helm(&self.cluster, &self.namespace, &self.arguments)?;
        Ok(())
    }

    pub fn bootstrap_command(&self) -> String {
        let options = &self.cluster.options;
        let mut command = format!(
            "cloudtaser-cli source bootstrap --port-context {}",
            shell_word(options.context.as_deref().unwrap_or_default())
        );
        if self.namespace != DEFAULT_NAMESPACE {
            command += &format!(" --port-namespace {}", self.namespace);
        }
        match &options.kubeconfig {
            Some(file) => format!(
                "KUBECONFIG={} {command}",
                shell_word(&file.to_string_lossy())
            ),
            None => command,
        }
    }

    /// The Port refuses that too, but only once everything is set up.
    async fn check_is_another_cluster(&self, served: &Cluster, is_allowed: bool) -> Check {
        const PART: &str = "the Port's cluster";
        let uid = self.cluster.uid().await;
        let is_same = self.cluster.config.cluster_url == served.config.cluster_url
            || (uid.is_some() && uid == served.uid().await);
        match (is_same, is_allowed) {
            (false, _) => Check::ok(PART, self.cluster.config.cluster_url.to_string()),
            (true, true) => Check::warning(
                PART,
                "it is the one that the Port serves, so its provider can read every granted secret",
                "",
            ),
            (true, false) => Check::failed(
                PART,
                "it is the one that the Port would serve",
                "Name a cluster on the EU side in --port-context. For a trial only, add --port-set serveOwnCluster=true.",
            ),
        }
    }

    /// A user who may not list the classes gets no warning.
    async fn check_has_default_class(&self) -> Option<Check> {
        let is_default = |class: StorageClass| {
            Some(
                class
                    .annotations()
                    .get("storageclass.kubernetes.io/is-default-class")?
                    == "true",
            )
        };
        let classes = list_in_pages(&self.cluster.api(), ListParams::default(), is_default)
            .await
            .ok()?;
        if classes.contains(&true) {
            return None;
        }
        Some(Check::warning(
            "the Port's volumes",
            "its cluster has no default storage class",
            "Add --port-set volumes.storageClassName=NAME.",
        ))
    }
}
