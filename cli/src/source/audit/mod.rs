//! `source audit`: searches the Port's audit log, or checks that nobody has changed it.

pub mod logs;
pub mod search;
mod verify;

use anyhow::{Result, ensure};
use clap::Subcommand;

use super::host::Host;
use super::pod_port::PodPort;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    search: search::Search,
}

#[derive(Subcommand)]
enum Command {
    /// Name the first record that was changed, is missing or is out of order. Exits with 1 if there is one
    Verify(verify::Arguments),
}

pub async fn run(host: &Host, arguments: Arguments) -> Result<()> {
    match arguments.command {
        Some(Command::Verify(arguments)) => verify::run(host, arguments),
        None => search::run(host, arguments.search).await,
    }
}

/// Each replica has a log of its own.
pub async fn run_for_pods(port: &PodPort, host: &Host, arguments: Arguments) -> Result<()> {
    match &arguments.command {
        Some(Command::Verify(verify)) if verify.log.is_some() => run(host, arguments).await,
        Some(Command::Verify(verify)) => {
            ensure!(
                !verify.names_records() || port.replicas.len() == 1,
                "each replica numbers its own records, so add --port-replica"
            );
            port.forward_to_each(false)
        }
        None => port.forward_to_each(arguments.search.follow),
    }
}
