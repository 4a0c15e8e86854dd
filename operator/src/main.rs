//! The operator injects the wrapper into pods, keeps the cluster key and the `CloudTaserLink`, and hosts the broker.

mod admission;
mod agents;
mod certificate_secrets;
mod certificates;
mod cluster_key;
mod config_status;
mod copies;
mod failure_events;
mod image_registry;
mod image_volumes;
mod injected_pods;
mod leader;
mod link;
mod public_key;
mod run;
mod settings;
mod shielded_claims;
mod stand_ins;
mod webhook;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use cloudtaser_host::say;
use cloudtaser_kube_api::DEFAULT_NAMESPACE;
use cloudtaser_protocol::Label;

/// CloudTaser's part in a Kubernetes cluster.
#[derive(Parser)]
#[command(version = cloudtaser_host::stamp::version())]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve until SIGTERM, with the pod's service account or the current kubeconfig
    Run(run::Options),
    /// Print the custom resource definitions, which the chart holds as crds.json
    Crds,
    /// Have every node agent remove its pins. `helm uninstall` runs this
    RetireAgents {
        #[arg(long, default_value = DEFAULT_NAMESPACE)]
        namespace: Label,
        /// The settings that the chart renders
        #[arg(long, value_name = "FILE")]
        admission: PathBuf,
    },
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    cloudtaser_host::daemon::main("cloudtaser-operator", async {
        match arguments.command {
            Command::Run(options) => run::run(options).await,
            Command::RetireAgents {
                namespace,
                admission,
            } => agents::retire_all(&namespace, &admission).await,
            Command::Crds => {
                print_definitions();
                Ok(())
            }
        }
    })
}

fn print_definitions() {
    let items = cloudtaser_kube_api::definitions();
    let list = serde_json::json!({ "apiVersion": "v1", "kind": "List", "items": items });
    say!("{list:#}");
}
