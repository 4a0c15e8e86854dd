//! The charts inside this program, and the `helm` that renders them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use cloudtaser_host::stamp;
use include_dir::{Dir, include_dir};
use serde_json::{Value, json};
use tracing::debug;

pub struct Chart {
    pub name: &'static str,
    files: Dir<'static>,
}

pub static CLUSTER: Chart = Chart {
    name: "cloudtaser",
    files: include_dir!("$CARGO_MANIFEST_DIR/../packaging/chart"),
};
pub static PORT: Chart = Chart {
    name: "cloudtaser-port",
    files: include_dir!("$CARGO_MANIFEST_DIR/../packaging/port-chart"),
};
pub static RELAY: Chart = Chart {
    name: "cloudtaser-relay",
    files: include_dir!("$CARGO_MANIFEST_DIR/../packaging/relay-chart"),
};

impl Chart {
    /// Writes the chart, with the version and the images of this program's release.
    pub fn unpack(&self, folder: &Path) -> Result<()> {
        self.unpack_with(folder, BTreeMap::new())
    }

    /// `defaults` are further values, by their JSON pointers.
    pub fn unpack_with(&self, folder: &Path, mut defaults: BTreeMap<String, Value>) -> Result<()> {
        fs::create_dir_all(folder).context("cannot unpack the chart")?;
        self.files
            .extract(folder)
            .context("cannot unpack the chart")?;
        match stamp::own() {
            Some(stamp) => {
                let versions = ["/version", "/appVersion"]
                    .map(|pointer| (pointer.to_owned(), json!(stamp.version)));
                edit_yaml(&folder.join("Chart.yaml"), &versions.into())?;
                for (key, value) in &stamp.chart_values {
                    if let Some(pointer) = key
                        .strip_prefix(self.name)
                        .filter(|rest| rest.starts_with('/'))
                    {
                        defaults.insert(pointer.into(), value.clone());
                    }
                }
            }
            None => debug!("this program is of no release, so the chart keeps its placeholders"),
        }
        if defaults.is_empty() {
            return Ok(());
        }
        edit_yaml(&folder.join("values.yaml"), &defaults)
    }
}

/// Returns Helm's standard output.
pub fn run_helm(mut helm: Command) -> Result<String> {
    let output = helm
        .stdin(Stdio::null())
        .output()
        .context("cannot run helm. Install Helm 3.14 or later")?;
    if !output.status.success() {
        let message = String::from_utf8_lossy(&output.stderr);
        bail!("{}", message.trim().trim_start_matches("Error: "));
    }
    Ok(String::from_utf8(output.stdout)?)
}

/// Each key of `changes` is a JSON pointer. The file is written back as JSON, which is YAML too.
fn edit_yaml(file: &Path, changes: &BTreeMap<String, Value>) -> Result<()> {
    let mut content: Value = serde_saphyr::from_str(&fs::read_to_string(file)?)?;
    for (pointer, value) in changes {
        let place = content
            .pointer_mut(pointer)
            .with_context(|| format!("the chart has no {pointer}"))?;
        *place = value.clone();
    }
    Ok(fs::write(file, format!("{content:#}\n"))?)
}
