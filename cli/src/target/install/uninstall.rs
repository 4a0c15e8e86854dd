//! `target uninstall`: lists the workloads and volumes that depend on CloudTaser, asks, and removes the chart.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use cloudtaser_host::output::say_json;
use cloudtaser_host::{note, say};
use cloudtaser_kube_api::annotations::opts_in;
use cloudtaser_kube_api::{call, list_in_pages, pulls, secret_references, shield};
use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams};
use serde_json::json;

use super::chart;
use crate::confirm::confirmed;
use crate::target::cluster::{Cluster, Installation, OperatorNamespace};
use crate::target::diagnose::stand_ins;
use crate::target::workloads::{self, Workload};

/// The names of the ValidatingAdmissionPolicies that outlast the chart, and of their bindings.
const GUARD: &str = "cloudtaser-guard";
const STAND_IN_GUARD: &str = "cloudtaser-stand-ins";
const SHIELD_GUARD: &str = "cloudtaser-shield";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    operator: OperatorNamespace,
    /// Only list the workloads and volumes
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    /// Also remove the policies that refuse pods which ask for secrets. Such pods then start without them
    #[arg(long)]
    purge: bool,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(cluster: &Cluster, arguments: Arguments) -> Result<()> {
    let installation = cluster.find_installation(&arguments.operator).await?;
    let has_guard_to_purge = arguments.purge && guard_exists(cluster).await?;
    if installation.is_none() && !has_guard_to_purge {
        note!("CloudTaser is not installed there.");
        if arguments.json {
            say_json(&json!({ "removed": false, "workloads": [], "volumes": [] }))?;
        }
        return Ok(());
    }

    let stand_ins = stand_ins::names(cluster).await?;
    let name_if_affected = |workload: Workload| name_if_it_is_served(&workload, &stand_ins);
    let affected = workloads::list(&cluster.client, None, name_if_affected).await?;
    let volumes = shielded_claims(cluster).await?;
    print_affected(&affected, &volumes, &arguments);
    let question = format!("remove CloudTaser from {}", cluster.config.cluster_url);
    let goes_ahead = !arguments.dry_run && (arguments.yes || confirmed(&question)?);
    if goes_ahead {
        remove(cluster, installation.as_ref(), &arguments).await?;
    }
    if arguments.json {
        say_json(&json!({ "removed": goes_ahead, "workloads": affected, "volumes": volumes }))?;
    }
    ensure!(
        goes_ahead || arguments.dry_run,
        "nothing was removed. To go ahead without being asked, pass --yes"
    );
    Ok(())
}

async fn guard_exists(cluster: &Cluster) -> Result<bool> {
    let policy = call(
        cluster
            .api::<ValidatingAdmissionPolicy>()
            .get_metadata_opt(GUARD),
    )
    .await?;
    Ok(policy.is_some())
}

fn name_if_it_is_served(workload: &Workload, stand_ins: &BTreeSet<String>) -> Option<String> {
    let mut secrets = secret_references::in_pod(&workload.pod)
        .into_iter()
        .chain(pulls::secrets_named_in(&workload.pod));
    let has_a_stand_in =
        secrets.any(|name| stand_ins.contains(&format!("{}/{name}", workload.namespace)));
    if opts_in(&workload.annotations) || has_a_stand_in {
        Some(workload.to_string())
    } else {
        None
    }
}

async fn shielded_claims(cluster: &Cluster) -> Result<Vec<String>> {
    let name_if_shielded = |claim: PersistentVolumeClaim| {
        shield::is_shielded(&claim.metadata).then(|| {
            format!(
                "{}/{}",
                claim.namespace().unwrap_or_default(),
                claim.name_any()
            )
        })
    };
    Ok(list_in_pages(&cluster.api(), ListParams::default(), name_if_shielded).await?)
}

fn print_affected(affected: &[String], volumes: &[String], arguments: &Arguments) {
    let consequence = if arguments.purge {
        "These would start without their secrets"
    } else {
        "These would no longer start"
    };
    let mut text = if affected.is_empty() {
        "No workload gets its secrets from CloudTaser.".into()
    } else {
        format!(
            "{consequence}. Running containers go on, but no secret of theirs is rotated or renewed.\n  {}",
            affected.join("\n  ")
        )
    };
    if !volumes.is_empty() {
        text += &format!(
            "\nThese shielded claims would no longer open. A mounted one goes on, but its pod could not finish terminating.\n  {}",
            volumes.join("\n  ")
        );
    }
    // With --json, standard output carries the JSON alone.
    if arguments.json {
        note!("{text}");
    } else {
        say!("{text}");
    }
}

async fn remove(
    cluster: &Cluster,
    installation: Option<&Installation>,
    arguments: &Arguments,
) -> Result<()> {
    if let Some(installation) = installation {
        chart::uninstall(cluster, installation)?;
    }
    note!(
        "Removed. The cluster key and the custom resources stay, so a new install needs no introduction."
    );
    if arguments.purge {
        let parameters = DeleteParams::default();
        // `GUARD` goes last, since a repeat of this command looks for that one.
        for name in [SHIELD_GUARD, STAND_IN_GUARD, GUARD] {
            call(
                cluster
                    .api::<ValidatingAdmissionPolicyBinding>()
                    .delete_opt(name, &parameters),
            )
            .await?;
            call(
                cluster
                    .api::<ValidatingAdmissionPolicy>()
                    .delete_opt(name, &parameters),
            )
            .await?;
        }
    } else {
        note!(
            "Pods that ask for secrets are still refused. To end that too: {}",
            cluster.command("uninstall --purge")
        );
    }
    Ok(())
}
