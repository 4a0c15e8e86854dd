//! Commands for the EU host.

mod access;
pub mod audit;
mod bootstrap;
mod clusters;
mod digest;
mod grant;
mod grant_terms;
mod granting;
mod grants;
mod host;
mod import;
mod install;
mod introduce;
mod leases;
mod login_method;
mod migrate;
mod pod_bootstrap;
pub mod pod_port;
mod port_service;
mod ports;
mod relay;
mod report;
mod restore;
mod status;
mod teardown;
mod transit_keys;
mod unit;
mod volumes;
mod withdraw;
mod write_chart;

use anyhow::Result;
use clap::Subcommand;

use self::host::Host;
use self::pod_port::PodPort;
use crate::store_advice::with_next_step;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    host: Host,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write the Port's or the relay's chart. Or install, upgrade or remove it as a systemd service, from a signed release
    Install(install::Arguments),
    /// The installer's last step
    #[command(hide = true)]
    ApplyRelease(install::ApplyArguments),
    /// In a pod: print the Port's public files
    #[command(hide = true)]
    PortFiles,
    /// Make the Port's key and settings, and have the store trust that key. Needs an admin token, once
    Bootstrap(bootstrap::Arguments),
    /// Say which relays the Ports and clusters dial
    #[command(subcommand)]
    Relay(relay::Command),
    /// Print the one-time token that lets a cluster in under a name
    Introduce(introduce::Arguments),
    /// Let a service account read paths. Needs an admin token
    Grant(grant::Arguments),
    /// Show or take away grants. Needs an admin token
    #[command(subcommand)]
    Grants(grants::Command),
    /// Show, suspend or revoke clusters
    #[command(subcommand)]
    Clusters(clusters::Command),
    /// Say which Ports the store and the clusters trust
    #[command(subcommand)]
    Ports(ports::Command),
    /// Show the shielded volumes, allow a format or a repair, or rewrap or destroy keys
    #[command(subcommand)]
    Volumes(volumes::Command),
    /// After a restore of the store: settle the withdrawals that it has lost and the Port upholds. Needs an admin token
    #[command(subcommand)]
    Restore(restore::Command),
    /// Show the Port's unit, store, relays, clusters and clocks. Exits with 1 on a fault
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Search, follow or verify the Port's audit log
    Audit(audit::Arguments),
    /// For each path: who may read it, who did and when last, and which grants went unused. Needs an admin token, or --grants
    Report(report::Arguments),
    /// Make the grants that a migration plan needs. Needs an admin token
    ApplyPlan(migrate::Apply),
    /// Store the values that `target export-secrets` pipes in, where the store has none. Needs an admin token
    ImportSecrets(import::Arguments),
    /// Check every path, field and grant of a migration plan. Needs an admin token
    VerifyPlan(migrate::Verify),
    /// Write a digest of each field of these paths into a pipe, for `target unprotect`. Needs an admin token
    DigestSecrets(digest::Arguments),
    /// Show what CloudTaser made in the store, and then remove it. Needs an admin token
    Teardown(teardown::Arguments),
}

pub async fn run(Arguments { host, command }: Arguments) -> Result<()> {
    let pod_port = match command {
        Command::Install(_) | Command::ApplyRelease(_) => None,
        _ => host.pod.find()?,
    };
    let outcome = match pod_port {
        Some(port) => run_for_pods(&port, host, command).await,
        None => run_here(host, command).await,
    };
    outcome.map_err(with_next_step)
}

async fn run_for_pods(port: &PodPort, mut host: Host, command: Command) -> Result<()> {
    let needs_only_the_key = match &command {
        Command::Relay(_) | Command::Introduce(_) | Command::Clusters(_) => true,
        Command::Volumes(command) => !command.needs_an_admin_token(),
        Command::Ports(command) => matches!(
            command,
            ports::Command::List { .. } | ports::Command::RotateTicketKey
        ),
        _ => false,
    };
    match command {
        Command::Status { .. } => return port.forward_to_each(false),
        Command::Audit(arguments) => return audit::run_for_pods(port, &host, arguments).await,
        Command::Bootstrap(arguments) => return pod_bootstrap::run(port, host, &arguments).await,
        _ if needs_only_the_key && !host.store.has_any_option() => return port.forward_to_one(),
        _ => {}
    }
    let (_folder, settings_file) = port.copy_public_files(port.choose_replica()?)?;
    host.config = settings_file;
    match command {
        Command::Report(arguments) => report::run(&host, Some(port), arguments).await,
        command => run_here(host, command).await,
    }
}

async fn run_here(host: Host, command: Command) -> Result<()> {
    match command {
        Command::PortFiles => pod_port::print_public_files(&host.config),
        Command::Bootstrap(arguments) => bootstrap::run(&host, arguments).await,
        Command::Relay(command) => relay::run(&host, command).await,
        Command::Introduce(arguments) => introduce::run(&host, arguments).await,
        Command::Grant(arguments) => grant::run(&host, arguments).await,
        Command::Grants(command) => grants::run(&host, command).await,
        Command::Clusters(command) => clusters::run(&host, command).await,
        Command::Ports(command) => ports::run(&host, command).await,
        Command::Volumes(command) => volumes::run(&host, command).await,
        Command::Restore(command) => restore::run(&host, command).await,
        Command::Status { json } => status::run(&host, json).await,
        Command::Audit(arguments) => audit::run(&host, arguments).await,
        Command::Report(arguments) => report::run(&host, None, arguments).await,
        Command::ApplyPlan(arguments) => migrate::apply(&host, arguments).await,
        Command::ImportSecrets(arguments) => import::run(&host, arguments).await,
        Command::VerifyPlan(arguments) => migrate::verify(&host, arguments).await,
        Command::DigestSecrets(arguments) => digest::run(&host, arguments).await,
        Command::Teardown(arguments) => teardown::run(&host, arguments).await,
        Command::Install(arguments) => install::run(&host, arguments),
        Command::ApplyRelease(arguments) => install::apply(arguments),
    }
}
