//! `target uninstall`

use anyhow::{Result, ensure};
use cloudtaser_host::output::say_json;
use cloudtaser_host::{note, say};
use cloudtaser_kube_api::annotations::opts_in;
use serde_json::json;

use super::chart;
use crate::confirm::confirmed;
use crate::target::cluster::{Cluster, OperatorNamespace};
use crate::target::workloads;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    operator: OperatorNamespace,
    /// Only list the workloads
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(
    cluster: &Cluster,
    Arguments {
        operator,
        dry_run,
        yes,
        json,
    }: Arguments,
) -> Result<()> {
    let Some(installation) = cluster.find_installation(&operator).await? else {
        note!("CloudTaser is not installed there.");
        return if json {
            say_json(&json!({ "removed": false, "workloads": [] }))
        } else {
            Ok(())
        };
    };
    let affected = workloads::list(&cluster.api, None, |it| {
        opts_in(&it.annotations).then(|| it.to_string())
    })
    .await?;
    let shown = match affected.as_slice() {
        [] => "No workload gets its secrets from CloudTaser.".into(),
        all => {
            format!(
                "These would no longer start with their secrets. Running containers go on.\n  {}",
                all.join("\n  ")
            )
        }
    };
    if json {
        note!("{shown}")
    } else {
        say!("{shown}")
    }

    let removed = !dry_run
        && (yes
            || confirmed(&format!(
                "remove CloudTaser from {}",
                cluster.config.cluster_url
            ))?);
    if removed {
        chart::helm(
            cluster,
            &installation.namespace,
            &[
                "uninstall".into(),
                "--wait".into(),
                installation.release.into(),
            ],
        )?;
        note!(
            "Removed. The cluster key and the custom resources stay, so a new install needs no introduction."
        );
    }
    if json {
        say_json(&json!({ "removed": removed, "workloads": affected }))?;
    }
    ensure!(
        removed || dry_run,
        "nothing was removed. To go ahead without being asked, pass --yes"
    );
    Ok(())
}
