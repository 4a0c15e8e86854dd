//! `source install --type=kubernetes`: writes the Port's or the relay's chart.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use cloudtaser_host::service::PORT;
use cloudtaser_host::{files, note, say};
use cloudtaser_install::Part;
use cloudtaser_protocol::text::{shell_word, tidy_lines};
use serde_json::{Value, json};

use super::bootstrap::only_certificates;
use super::host::Host;
use crate::charts::{self, run_helm};

pub fn run(host: &Host, part: Part, output: Option<PathBuf>, dry_run: bool) -> Result<()> {
    let (chart, defaults) = match part {
        Part::Port => (&charts::PORT, store_values(host)?),
        Part::Relay => (&charts::RELAY, BTreeMap::new()),
    };
    let name = chart.name;
    let lacks_store = part == Part::Port && defaults.is_empty();
    if part == Part::Port && PORT.is_installed() {
        note!("This is the Port for Kubernetes. For the service on this host, add --type=linux.");
    }
    if dry_run {
        ensure!(
            !lacks_store,
            "the Port's chart needs its store. Pass --secretstore-address, or for a host's script --type=linux"
        );
        let folder = tempfile::tempdir()?;
        chart.unpack_with(folder.path(), defaults)?;
        let mut helm = Command::new("helm");
        helm.args(["template", name, "--namespace", name])
            .arg(folder.path());
        say!("{}", run_helm(helm)?.trim_end());
        return Ok(());
    }
    let folder = output.unwrap_or_else(|| name.into());
    ensure!(
        !files::exists(&folder)?,
        "{} exists, and was left alone. Move it away, or pass --output",
        folder.display()
    );
    chart.unpack_with(&folder, defaults)?;
    let folder = shell_word(&std::path::absolute(folder)?.to_string_lossy());
    let to_set = match part {
        Part::Port if lacks_store => " --set store.address=URL",
        Part::Port => "",
        Part::Relay => " --set address=HOST",
    };
    say!("Wrote the chart {name}. Next, with the context of a cluster on the EU side:");
    say!(
        "  helm upgrade --install {name} {folder} --kube-context CONTEXT --namespace {name} --create-namespace{to_set}"
    );
    Ok(())
}

/// It is empty unless the options or the variables name a store.
fn store_values(host: &Host) -> Result<BTreeMap<String, Value>> {
    if !host.store.names_an_address() {
        return Ok(BTreeMap::new());
    }
    let store = host.store.settings(None)?;
    let values = [
        ("address", Some(store.address)),
        (
            "caCert",
            store.ca_pem.map(|pem| only_certificates(&tidy_lines(&pem))),
        ),
        ("namespace", store.namespace),
        ("tlsServerName", store.tls_server_name),
    ];
    Ok(values
        .map(|(name, value)| (format!("/store/{name}"), json!(value.unwrap_or_default())))
        .into())
}
