//! The node agent keeps other processes out of protected ones, with BPF LSM.

mod agent;
mod attempts;
mod caller;
mod canary;
mod gate;
mod grpc;
mod guard;
mod node;
mod record;
mod runtime;
mod server;
mod sys;
mod vectors;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use cloudtaser_host::{daemon, say, stamp};

/// Keeps other processes on this node out of the memory of CloudTaser's protected ones.
#[derive(Parser)]
#[command(version = stamp::version())]
struct Arguments {
    /// Where the BPF file system is mounted
    #[arg(long, global = true, default_value = "/sys/fs/bpf", value_name = "DIR")]
    bpffs: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Enforce, and serve the operator until SIGTERM. The protection goes on after that
    Run(agent::Options),
    /// End the protection of every process on this node, once no agent runs
    Remove,
    /// The process that the agent tries each vector against
    #[command(hide = true)]
    Canary,
}

fn main() -> ExitCode {
    let Arguments { bpffs, command } = Arguments::parse();
    let name = "cloudtaser-node-agent";
    match command {
        Command::Run(options) => daemon::main(name, agent::run(options, &bpffs)),
        Command::Remove => daemon::main(name, async {
            guard::unpin_all(&bpffs).map(|()| say!("Nothing is pinned now."))
        }),
        // Unlike the rest, it must be able to dump core.
        Command::Canary => canary::serve(),
    }
}
