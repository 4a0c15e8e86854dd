//! `target export-secrets`

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use cloudtaser_kube_api::call;
use data_encoding::BASE64;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use rustix::fs::FileType;
use zeroize::Zeroizing;

use super::surroundings::as_text;
use crate::plan::{Export, PlanFile, VERSION};
use crate::target::cluster::Cluster;

pub async fn run(cluster: &Cluster, file: PlanFile) -> Result<()> {
    ensure!(
        matches!(
            FileType::from_raw_mode(rustix::fs::fstat(io::stdout())?.st_mode),
            FileType::Fifo | FileType::Socket
        ),
        "values go only into a pipe, and never to a terminal or a file.\n  {} | ssh EU_HOST cloudtaser-cli source import-secrets",
        cluster.command("export-secrets")
    );
    let mut secrets = BTreeMap::new();
    for secret in cluster.load_plan(&file).await?.secrets {
        let live = call(
            Api::<Secret>::namespaced(cluster.api.clone(), secret.namespace.as_str())
                .get(&secret.name),
        )
        .await;
        let live = live.with_context(|| format!("cannot read the Secret {secret}"))?;
        let is_as_planned =
            secret.revision.is_none() || secret.revision == live.metadata.resource_version;
        ensure!(
            is_as_planned,
            "the Secret {secret} has changed since the plan was made. Run `target discover` again"
        );
        let stored =
            |value: &[u8]| as_text(value).map_or_else(|| BASE64.encode(value), String::from);
        secrets.insert(
            secret.to_string(),
            live.data
                .into_iter()
                .flatten()
                .map(|(key, value)| (key, stored(&value.0)))
                .collect(),
        );
    }
    let export = Zeroizing::new(serde_json::to_vec(&Export {
        version: VERSION,
        secrets,
    })?);
    io::stdout()
        .write_all(&export)
        .and_then(|()| io::stdout().flush())
        .context("the pipe's other end has gone")
}
