//! `source …` sets up the EU side, and `target …` the cluster side. Each command can be repeated, and prints the next.

mod charts;
mod checks;
mod concurrently;
mod confirm;
mod digests;
mod manual;
mod plan;
mod progress;
mod secret_input;
mod source;
mod store_advice;
mod store_options;
mod target;

use std::alloc::System;
use std::process::ExitCode;

use clap::{FromArgMatches, Parser, Subcommand};
use zeroizing_alloc::ZeroAlloc;

/// Tokens pass through buffers of the terminal, HTTP and TLS libraries, which do not wipe them.
#[global_allocator]
static WIPE_ON_FREE: ZeroAlloc<System> = ZeroAlloc(System);

/// Sets up CloudTaser: secrets from a store in the EU, delivered into the memory of pods elsewhere.
#[derive(Parser)]
#[command(version = cloudtaser_host::stamp::version())]
struct Arguments {
    #[command(subcommand)]
    side: Side,
}

#[derive(Subcommand)]
enum Side {
    /// Commands for the EU host, beside the store and the Port
    Source(source::Arguments),
    /// Commands for a workstation with access to the cluster
    Target(target::Arguments),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Print docs/reference/cli.md, or write the man pages
    #[command(hide = true)]
    Manual {
        #[arg(long, value_name = "DIR")]
        man_pages: Option<std::path::PathBuf>,
    },
}

fn main() -> ExitCode {
    let arguments = manual::command()
        .try_get_matches()
        .and_then(|matches| Arguments::from_arg_matches(&matches))
        .unwrap_or_else(|error| cloudtaser_host::output::exit_with_usage_error(error));
    cloudtaser_host::logging::start_for_command();
    cloudtaser_host::daemon::main("cloudtaser-cli", async {
        match arguments.side {
            Side::Source(arguments) => source::run(arguments).await,
            Side::Target(arguments) => target::run(arguments).await,
            Side::Completions { shell } => manual::completions(shell),
            Side::Manual { man_pages } => manual::write(man_pages),
        }
    })
}
