//! The chart inside this program, and the `helm` that installs it. The result is an ordinary Helm release.

use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use cloudtaser_host::stamp;
use include_dir::{Dir, include_dir};
use serde_json::{Value, json};

use crate::target::cluster::Cluster;

static CHART: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/../packaging/chart");

/// With the version and the images of this program's release.
pub fn unpack(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)
        .and_then(|()| CHART.extract(folder))
        .context("cannot unpack the chart")?;
    let Some(stamp) = stamp::own() else {
        return Ok(());
    };
    let versions =
        ["/version", "/appVersion"].map(|place| (place.to_owned(), json!(stamp.version)));
    for (file, changes) in [
        ("Chart.yaml", versions.into()),
        ("values.yaml", stamp.chart_values.clone()),
    ] {
        let mut content: Value = serde_saphyr::from_str(&fs::read_to_string(folder.join(file))?)?;
        for (place, value) in changes {
            *content
                .pointer_mut(&place)
                .with_context(|| format!("the chart has no {place}"))? = value;
        }
        fs::write(folder.join(file), content.to_string())?;
    }
    Ok(())
}

pub fn helm(cluster: &Cluster, namespace: &str, words: &[OsString]) -> Result<String> {
    let mut helm = Command::new("helm");
    helm.args(words)
        .args(["--namespace", namespace])
        .stdin(Stdio::null());
    _ = cluster
        .options
        .kubeconfig
        .as_ref()
        .map(|file| helm.arg("--kubeconfig").arg(file));
    // With the variable, Helm could act on another cluster than the one that was checked.
    helm.env_remove("HELM_KUBECONTEXT").args(
        cluster
            .options
            .context
            .iter()
            .flat_map(|name| ["--kube-context", name]),
    );
    let ran = helm
        .output()
        .context("cannot run helm. Install Helm 3.14 or later")?;
    ensure!(
        ran.status.success(),
        "{}",
        String::from_utf8_lossy(&ran.stderr)
            .trim()
            .trim_start_matches("Error: ")
    );
    Ok(String::from_utf8(ran.stdout)?)
}
