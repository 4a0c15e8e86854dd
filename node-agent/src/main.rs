//! The node agent keeps other processes out of protected ones, with BPF LSM.
//!
//! `run` starts the parts. `server` takes the operator's orders and `protect` carries them out, with the help of the
//! container runtime and of the `enforcer`, which is the agent's handle on the BPF programs in `bpf/`.

mod agent;
mod attempts;
mod canary;
mod enforcer;
mod layout;
mod node;
mod options;
mod programs;
mod protect;
mod readiness;
mod record;
mod run;
mod self_test;
mod server;
mod sys;
mod turns;
mod vectors;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use cloudtaser_host::{daemon, say, stamp};

const PROGRAM: &str = "cloudtaser-node-agent";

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
    Run(options::Options),
    /// End the protection of every process on this node, once no agent runs
    Remove,
    /// The process that the agent tries each vector against
    #[command(hide = true)]
    Canary,
    /// Write the man pages
    #[command(hide = true)]
    Manual {
        #[arg(long, value_name = "DIR")]
        man_pages: PathBuf,
    },
}

fn main() -> ExitCode {
    let Arguments { bpffs, command } = Arguments::parse();
    match command {
        Command::Run(options) => daemon::main(PROGRAM, run::run(options, &bpffs)),
        Command::Remove => daemon::main(PROGRAM, async {
            programs::unpin_all(&bpffs)?;
            say!("Nothing is pinned now.");
            Ok(())
        }),
        Command::Manual { man_pages } => daemon::main(PROGRAM, async {
            Ok(clap_mangen::generate_to(Arguments::command(), man_pages)?)
        }),
        // The canary must be able to dump core, which `daemon::main` would prevent.
        Command::Canary => canary::main(),
    }
}
