//! Has `helm` install the chart that is inside this program. The result is an ordinary Helm release.

use std::ffi::OsString;
use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;
use tracing::debug;

use super::values::ValueOptions;
use crate::charts::{self, run_helm};
use crate::target::cluster::{Cluster, Installation, OPERATOR, Settings};

/// How the chart's `checks.yaml` names the value, in its list of those that direct mode lacks.
const MISSING_STORE_RANGE: &str = "networkPolicy.vaultCIDR=CIDR";

/// A `helm upgrade --install` that is ready to run.
pub struct Upgrade<'a> {
    cluster: &'a Cluster,
    namespace: String,
    arguments: Vec<OsString>,
    default_store_range: Option<String>,
    /// Holds the unpacked chart and the profile.
    _folder: TempDir,
}

/// What Helm would install.
pub struct Rendered {
    pub objects: Vec<Value>,
    /// The operator's settings among those objects.
    pub settings: Settings,
    /// Those that are given, or kept from an earlier install.
    pub values: Value,
}

impl<'a> Upgrade<'a> {
    pub fn prepare(
        cluster: &'a Cluster,
        namespace: &str,
        release: &str,
        options: &ValueOptions,
    ) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let chart = folder.path().join("cloudtaser");
        charts::CLUSTER.unpack(&chart)?;
        let profile = folder.path().join("profile.json");
        fs::write(&profile, options.profile()?.to_string())?;

        let mut arguments: Vec<OsString> = vec![
            "upgrade".into(),
            "--install".into(),
            "--reset-then-reuse-values".into(),
            release.into(),
            chart.into(),
        ];
        // A later file wins over an earlier one, and `--set` over all files.
        for file in options.values.iter().chain([&profile]) {
            arguments.extend(["--values".into(), file.into()]);
        }
        for value in &options.set {
            arguments.extend(["--set".into(), value.into()]);
        }
        Ok(Self {
            cluster,
            namespace: namespace.to_owned(),
            arguments,
            default_store_range: options.default_store_range(),
            _folder: folder,
        })
    }

    /// Renders the release. If no value, given or kept, says where the store is, this adds the default range to the
    /// upgrade.
    pub fn dry_run(&mut self) -> Result<Rendered> {
        let mut release = self.render();
        if let Some(range) = &self.default_store_range
            && release.as_ref().is_err_and(lacks_store_range)
        {
            debug!(
                range,
                "no value says where the store is, so using the default"
            );
            self.arguments
                .push(format!("--set=networkPolicy.vaultCIDR={range}").into());
            release = self.render();
        }
        parse_release(&release.context("nothing was installed")?)
    }

    pub fn turn_on_image_volume(&mut self) {
        self.arguments.push("--set=wrapper.imageVolume=true".into());
    }

    pub fn apply(&self) -> Result<()> {
        helm(self.cluster, &self.namespace, &self.arguments)?;
        Ok(())
    }

    fn render(&self) -> Result<String> {
        let mut arguments = self.arguments.clone();
        arguments.extend(["--dry-run=server".into(), "--output=json".into()]);
        helm(self.cluster, &self.namespace, &arguments)
    }
}

pub fn uninstall(cluster: &Cluster, installation: &Installation) -> Result<()> {
    let arguments = ["uninstall", "--wait", &installation.release].map(OsString::from);
    helm(cluster, &installation.namespace, &arguments)?;
    Ok(())
}

/// Only Helm knows the values that it merges from the earlier release, the files and `--set`, and when the chart refuses
/// them Helm prints nothing but the chart's message. So this is the one place that reads that message. The chart is
/// compiled into this program, and a test keeps the two in step.
fn lacks_store_range(error: &anyhow::Error) -> bool {
    error.to_string().contains(MISSING_STORE_RANGE)
}

fn parse_release(json: &str) -> Result<Rendered> {
    let release: Value = serde_json::from_str(json).context("helm printed no release")?;
    let manifest = release
        .get("manifest")
        .and_then(Value::as_str)
        .unwrap_or_default();
    let objects: Vec<Value> = serde_saphyr::from_multiple(manifest)?;
    let config_map = objects
        .iter()
        .filter_map(|object| ConfigMap::deserialize(object).ok())
        .find(|config_map| config_map.metadata.name.as_deref() == Some(OPERATOR))
        .context("the chart has no ConfigMap")?;
    let settings = Settings::of(&config_map)?;
    let values = release.get("config").cloned().unwrap_or_default();
    Ok(Rendered {
        objects,
        settings,
        values,
    })
}

/// Runs Helm, and returns its standard output.
pub(super) fn helm(cluster: &Cluster, namespace: &str, arguments: &[OsString]) -> Result<String> {
    let mut helm = Command::new("helm");
    helm.args(arguments).args(["--namespace", namespace]);
    if let Some(file) = &cluster.options.kubeconfig {
        helm.arg("--kubeconfig").arg(file);
    }
    // With this variable, Helm could act on another cluster than the one that was checked.
    helm.env_remove("HELM_KUBECONTEXT");
    if let Some(context) = &cluster.options.context {
        helm.args(["--kube-context", context]);
    }
    run_helm(helm)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chart_names_a_missing_store_range_in_the_words_that_are_looked_for() {
        let checks = include_str!("../../../../packaging/chart/templates/checks.yaml");
        assert!(checks.contains(&format!("append $missing \"{MISSING_STORE_RANGE}\"")));
    }
}
