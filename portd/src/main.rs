//! The Port checks who asks, reads the store as that workload, and answers. It dials out and listens nowhere.
//!
//! `port` lists the parts and joins them. To follow one request, start at `listener`.

mod audit;
mod callers;
mod cluster_refusals;
mod clusters;
mod drain;
mod fetcher;
mod host_cluster;
mod limits;
mod listener;
mod port;
mod probe;
mod registry;
mod restores;
mod revocation;
mod settings;
mod signing_keys;
mod status;
mod status_recorder;
mod store_fault;
mod subscriptions;
mod tickets;

use std::alloc::System;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use cloudtaser_host::service::PORT;
use cloudtaser_host::{keys, stamp};
use cloudtaser_port_config::{DEFAULT_PATH, PATH_VARIABLE, key_file};
use zeroizing_alloc::ZeroAlloc;

/// Values pass through buffers of the HTTP, JSON and TLS libraries, which do not wipe them.
#[global_allocator]
static WIPE_ON_FREE: ZeroAlloc<System> = ZeroAlloc(System);

/// Delivers secrets from the store beside it to workloads in introduced clusters.
#[derive(Parser)]
#[command(version = stamp::version())]
struct Arguments {
    /// The settings file that `cloudtaser-cli source bootstrap` wrote
    #[arg(long, global = true, env = PATH_VARIABLE, default_value = DEFAULT_PATH, value_name = "FILE")]
    config: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve until SIGTERM. SIGHUP reloads the settings
    Run {
        /// Make the key if there is none, as a pod does at its first start
        #[arg(long)]
        make_key: bool,
    },
    /// For a kubelet: exit with 1 unless the running Port is in this state
    Probe { state: probe::State },
    /// Check the settings file, the key, the store's CA and the audit log's place, without connecting anywhere
    Validate {
        /// For the unit's reload, which systemd gives no credential
        #[arg(long, hide = true)]
        without_key: bool,
    },
    /// Back up, restore or encrypt the Port's key
    #[command(subcommand)]
    Key(keys::Command),
    /// Write the man pages
    #[command(hide = true)]
    Manual {
        #[arg(long, value_name = "DIR")]
        man_pages: PathBuf,
    },
}

fn main() -> ExitCode {
    let arguments = Arguments::try_parse()
        .unwrap_or_else(|error| cloudtaser_host::output::exit_with_usage_error(error));
    cloudtaser_host::daemon::main("cloudtaser-port", async {
        match arguments.command {
            Command::Run { make_key } => port::run(&arguments.config, make_key).await,
            Command::Probe { state } => probe::run(&arguments.config, state),
            Command::Validate { without_key } => {
                settings::validate(&arguments.config, !without_key)
            }
            Command::Manual { man_pages } => {
                Ok(clap_mangen::generate_to(Arguments::command(), man_pages)?)
            }
            Command::Key(command) => command.run(PORT, &key_file(&arguments.config)?),
        }
    })
}
