//! The program behind `scripts/demo`, `scripts/lab` and `scripts/chaos`.

mod chaos_command;
mod demo;
mod lab_commands;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;
use cloudtaser_host::note;
use cloudtaser_protocol::launch::FAILED;

#[derive(Parser)]
#[command(version)]
enum Command {
    /// Deliver a secret to COMMAND through real parts on loopback
    #[command(override_usage = "scripts/demo [--secrets FILE.json] [-- COMMAND...]")]
    Demo(demo::Arguments),
    /// A whole system to try, on one real Kubernetes node. Needs root
    #[command(subcommand, override_usage = "scripts/lab COMMAND")]
    Lab(lab_commands::Command),
    /// Break parts under a flow of starts, and exit with 1 on a breach
    #[command(override_usage = "scripts/chaos [--seed N] [--minutes N]")]
    Chaos(chaos_command::Arguments),
    /// Run a command that dies with its parent
    #[command(hide = true, disable_help_flag = true)]
    Tether {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Demo(arguments) => demo::run(arguments),
        Command::Lab(command) => lab_commands::run(command),
        Command::Chaos(arguments) => chaos_command::run(arguments),
        Command::Tether { command } => cloudtaser_rig::process::tether(&command).map(|()| FAILED),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        note!("{error:#}");
        FAILED
    }))
}
