//! Starts the agent's parts, and keeps them running until the agent is told to stop.

use std::future::pending;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use cloudtaser_control::{Credentials, Pem, Status};
use cloudtaser_host::{daemon, logging};
use cloudtaser_net::listen;
use sd_notify::NotifyState;
use tokio::task::block_in_place;
use tokio::time::sleep;

use crate::agent::Agent;
use crate::attempts::AttemptFeed;
use crate::options::Options;
use crate::server::Server;

const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(5);
/// An agent that could not load its programs runs for this long, so that the node's resource shows the fault. It then
/// exits to be started again, since the fault may have passed.
const RESTART_AFTER: Duration = Duration::from_secs(120);

pub async fn run(options: Options, bpffs: &Path) -> Result<()> {
    logging::start();
    let stop_requested = daemon::stop_requested()?;
    let credentials = Credentials::from_folder(&options.cert_dir, Pem::server_config)?;
    let address = listen::every_address(options.port);
    let listener = listen::tcp(address)
        .with_context(|| format!("cannot listen on {address}. Is another agent running?"))?;
    let agent = Arc::new(Agent::start(&options, bpffs)?);
    let feed = open_attempt_feed(&agent)?;
    log_start(&agent.status().await, address);

    let server = Server::new(&agent, credentials, options.server_name);
    tokio::select! {
        () = server.serve(listener) => {}
        () = report_attempts(feed, &agent) => {}
        () = maintain(&agent) => {}
        () = stop_requested => {}
        () = sleep(RESTART_AFTER), if agent.restart_may_help() => {
            bail!("nothing can be protected, so the agent ends to be started again")
        }
    }
    agent.retire_if_unused()
}

/// Returns `None` if the BPF programs are not loaded.
fn open_attempt_feed(agent: &Agent) -> Result<Option<AttemptFeed>> {
    let Some(enforcer) = agent.lock_enforcer() else {
        return Ok(None);
    };
    let feed = AttemptFeed::open(enforcer.attempt_ring()?)?;
    Ok(Some(feed))
}

fn log_start(status: &Status, address: SocketAddr) {
    let tier = status.kernel_tier;
    match &status.fault {
        Some(fault) => tracing::error!(tier, ready = status.ready, "{fault}"),
        None => tracing::info!(tier, mode = status.mode, %address, "the agent is ready"),
    }
}

async fn report_attempts(feed: Option<AttemptFeed>, agent: &Agent) {
    match feed {
        Some(feed) => feed.report(&agent.runtime, &agent.attempts).await,
        None => pending().await,
    }
}

/// Restores deleted pins, lets go of hooks that have no more use, and tells systemd the agent's status, for as long as the agent runs.
async fn maintain(agent: &Agent) {
    loop {
        if let Err(error) = agent.restore_pins() {
            tracing::error!("the protection may not outlive this agent: {error:#}");
        }
        if let Err(error) = block_in_place(|| agent.drop_unneeded_descriptor_checks()) {
            tracing::warn!("each read on this node may still be checked: {error:#}");
        }
        notify_systemd(agent.status().await);
        sleep(MAINTENANCE_INTERVAL).await;
    }
}

fn notify_systemd(status: Status) {
    let line = match status.fault {
        Some(fault) => fault,
        None => format!("tier {}; mode {}", status.kernel_tier, status.mode),
    };
    let states = [
        NotifyState::Ready,
        NotifyState::Watchdog,
        NotifyState::Status(&line),
    ];
    if let Err(error) = sd_notify::notify(&states) {
        tracing::debug!(%error, "cannot notify systemd");
    }
}
