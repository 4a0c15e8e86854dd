//! Commands for a workstation with access to the cluster.

mod activate;
mod allow_exec;
mod cluster;
mod connect;
mod diagnose;
mod install;
mod migrate;
mod node_services;
mod reissue;
mod setup_nodes;
mod shield_copy;
mod stand_in_list;
mod token_reviewer;
mod users;
mod workloads;

use anyhow::Result;
use clap::Subcommand;

use self::cluster::{Cluster, ClusterOptions};
use self::diagnose::{bundle, health, why};
use self::install::uninstall;
use self::migrate::{discover, export, protect, unprotect};
use crate::store_advice::with_next_step;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    cluster: ClusterOptions,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Check the cluster and its nodes, and install or upgrade the chart. Needs helm
    Install(install::Arguments),
    /// Link this cluster to the EU side, with the token that `source introduce` printed
    Activate(activate::Arguments),
    /// For direct mode: have the store accept this cluster's pods, and prove it with a login
    Connect(connect::Arguments),
    /// Print what sets up a node's kubelet to pull private images with credentials from the store. It changes nothing
    SetupNodes(setup_nodes::Arguments),
    /// Show the operator, the link, the nodes and what is protected. Exits with 1 on a fault
    Status(health::Status),
    /// Try each hop from the webhook to the store, and find pods that were never injected. Exits with 1 on a fault
    Validate(health::Validate),
    /// Name what keeps a pod from its secrets, and how to mend it. Exits with 1 if something does
    Why(why::Arguments),
    /// Have each pod that uses a stand-in replace its certificates and their keys now
    Reissue(reissue::Arguments),
    /// List the injected workloads with their paths, and whether each pod has the store's present values
    Workloads(users::Arguments),
    /// Let people exec into one workload's pods, for a time
    AllowExec(allow_exec::Arguments),
    /// Copy a claim's files into a new shielded claim, and verify the copy. It changes nothing in the first
    ShieldCopy(shield_copy::Arguments),
    /// Write a support bundle, which holds no secret
    Debug(bundle::Arguments),
    /// Find each use of a Secret or of another injector, and write a plan for moving them
    Discover(discover::Arguments),
    /// Write the values of a plan's Secrets into a pipe, for `source import-secrets`
    ExportSecrets(crate::plan::PlanFile),
    /// Make a plan's stand-ins, move its workloads one at a time, and roll back one that fails. It deletes no Secret
    Protect(protect::Arguments),
    /// Check that each stand-in's Secret is there and current, delete the stand-in, and restart its workloads
    Unprotect(unprotect::Arguments),
    /// List the workloads that would no longer start and the volumes that would no longer open, ask, and remove the chart. Needs helm
    Uninstall(uninstall::Arguments),
}

pub async fn run(Arguments { cluster, command }: Arguments) -> Result<()> {
    let cluster = &Cluster::connect(cluster).await?;
    match command {
        Command::Install(arguments) => install::run(cluster, arguments).await,
        Command::Activate(arguments) => activate::run(cluster, arguments).await,
        Command::Connect(arguments) => connect::run(cluster, arguments)
            .await
            .map_err(with_next_step),
        Command::SetupNodes(arguments) => setup_nodes::run(cluster, arguments).await,
        Command::Status(arguments) => health::status(cluster, arguments).await,
        Command::Validate(arguments) => health::validate(cluster, arguments).await,
        Command::Why(arguments) => why::run(cluster, arguments).await,
        Command::Reissue(arguments) => reissue::run(cluster, arguments).await,
        Command::Workloads(arguments) => users::run(cluster, arguments).await,
        Command::AllowExec(arguments) => allow_exec::run(cluster, arguments).await,
        Command::ShieldCopy(arguments) => shield_copy::run(cluster, arguments).await,
        Command::Debug(arguments) => bundle::run(cluster, arguments).await,
        Command::Discover(arguments) => discover::run(cluster, arguments).await,
        Command::ExportSecrets(file) => export::run(cluster, file).await,
        Command::Protect(arguments) => protect::run(cluster, arguments).await,
        Command::Unprotect(arguments) => unprotect::run(cluster, arguments).await,
        Command::Uninstall(arguments) => uninstall::run(cluster, arguments).await,
    }
}
