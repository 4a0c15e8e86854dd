//! The relay admits a tenant's Ports and clusters, announces Ports to brokers, and splices their streams.
//! It never holds a key that opens what it carries.

mod commands;
mod config;
mod handshake_limits;
mod listener;
mod metrics;
mod peer;
mod ports;
mod server;
mod session;
mod splice;
mod state;
mod status;
mod tenant;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use cloudtaser_host::service::RELAY;
use cloudtaser_host::{keys, stamp};
use cloudtaser_protocol::{Label, PublicKey, RelayAddress};

use crate::commands::{remove, settings, tenants};
use crate::config::ConfigDir;

/// Carries end-to-end encrypted streams between CloudTaser's Ports and clusters, which both dial out to it.
#[derive(Parser)]
#[command(version = stamp::version())]
struct Arguments {
    /// The folder with the relay's key and its tenant files
    #[arg(long, global = true, env = "CLOUDTASER_RELAY_DIR", default_value = config::DEFAULT_DIR, value_name = "DIR")]
    config_dir: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve until SIGTERM. SIGHUP reloads the tenant files
    Run {
        /// The address, for UDP and TCP, to listen on [default: `listen` in relay.toml, or port 443 of every address]
        #[arg(long, env = "CLOUDTASER_RELAY_LISTEN", value_name = "IP:PORT")]
        listen: Option<SocketAddr>,
        /// Listen on this port of every address, whether the host has IPv4, IPv6 or both
        #[arg(long, conflicts_with = "listen")]
        port: Option<u16>,
    },
    /// For a kubelet: exit with 1 if the running relay is frozen
    Probe,
    /// Show each tenant's Ports, clusters and traffic. Exits with 1 on a fault
    Status {
        #[arg(long)]
        json: bool,
    },
    /// Check the key, relay.toml and every tenant file, as a start would
    Validate {
        /// For the unit's reload, which systemd gives no credential
        #[arg(long, hide = true)]
        without_key: bool,
    },
    /// Change relay.toml
    #[command(arg_required_else_help = true)]
    Configure {
        /// The address, for UDP and TCP, to listen on, from the next start
        #[arg(long, value_name = "IP:PORT")]
        listen: Option<SocketAddr>,
        /// Where Ports and clusters reach this relay, for the commands that are printed
        #[arg(long, value_name = "HOST[:PORT]")]
        address: Option<RelayAddress>,
    },
    /// Back up, restore or encrypt the relay's key
    #[command(subcommand)]
    Key(keys::Command),
    /// Say whose Ports may connect
    #[command(subcommand)]
    Tenant(TenantCommand),
    /// Write the man pages
    #[command(hide = true)]
    Manual {
        #[arg(long, value_name = "DIR")]
        man_pages: PathBuf,
    },
}

#[derive(Subcommand)]
enum TenantCommand {
    /// Admit a Port, and the clusters that it introduces
    Add(tenants::AddTenant),
    /// Show each tenant and its Ports' keys
    List {
        #[arg(long)]
        json: bool,
    },
    /// Disconnect a tenant's Ports and clusters, and delete its file
    Remove {
        name: Label,
        /// Remove only this Port, and keep the tenant
        #[arg(long, value_name = "KEY")]
        port_key: Option<PublicKey>,
    },
}

fn main() -> ExitCode {
    let arguments = Arguments::try_parse()
        .unwrap_or_else(|error| cloudtaser_host::output::exit_with_usage_error(error));
    let dir = ConfigDir::new(arguments.config_dir);
    cloudtaser_host::daemon::main("cloudtaser-relay", run(&dir, arguments.command))
}

async fn run(dir: &ConfigDir, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Run { listen, port } => {
            server::run(
                dir,
                listen.or(port.map(cloudtaser_net::listen::every_address)),
            )
            .await
        }
        Command::Probe => commands::running_relay::report(dir).map(drop),
        Command::Status { json } => commands::status::show(dir, json),
        Command::Configure { listen, address } => settings::configure(dir, listen, address),
        Command::Manual { man_pages } => {
            Ok(clap_mangen::generate_to(Arguments::command(), man_pages)?)
        }
        Command::Key(command) => command.run(RELAY, &dir.key_file()),
        Command::Validate { without_key } => settings::validate(dir, without_key),
        Command::Tenant(TenantCommand::Add(tenant)) => tenants::add(dir, tenant),
        Command::Tenant(TenantCommand::List { json }) => tenants::list(dir, json),
        Command::Tenant(TenantCommand::Remove { name, port_key }) => match port_key {
            Some(key) => remove::port(dir, &name, key),
            None => remove::tenant(dir, &name),
        },
    }
}
