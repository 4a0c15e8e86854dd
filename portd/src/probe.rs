//! The `probe` command. It reads the running Port's report, since the Port listens nowhere that a kubelet could reach.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use cloudtaser_port_config::status::{self, Report};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum State {
    /// A restart would not help it
    Alive,
    /// It can deliver, or lacks only a first relay
    Ready,
}

pub fn run(config_file: &Path, state: State) -> Result<()> {
    let report = Report::read_if_fresh(&status::file(config_file))
        .context("the Port has not reported lately")?;
    let details = &report.details;
    let holds = match state {
        State::Alive => !details.stuck,
        // Without the second case, a replica that is not set up yet would hold up a rollout that mends its settings.
        State::Ready => {
            report.serving
                || (details.relays.is_empty()
                    && details.store.as_ref().is_some_and(|store| store.ok))
        }
    };
    ensure!(holds, "{}", report.line);
    Ok(())
}
