//! Puts the relay together, and follows the signals that reload and stop it.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;

use anyhow::{Context, Result};
use cloudtaser_host::report::{self, Reporter, Work};
use cloudtaser_host::service::RELAY;
use cloudtaser_host::{daemon, keys, logging};
use cloudtaser_link::listen;
use cloudtaser_protocol::RelayAddress;
use cloudtaser_protocol::text::printable;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{MissedTickBehavior, interval};

use crate::config::ConfigDir;
use crate::door::Door;
use crate::status;
use crate::switchboard::Switchboard;

pub async fn run(dir: &ConfigDir, listen: Option<SocketAddr>) -> Result<()> {
    logging::start();
    let key = keys::ensure(&dir.key_file())?;
    // In this order, a `tenant add` at any moment is either read below or followed by a signal that is caught.
    let mut reload = signal(SignalKind::hangup())?;
    let mut stop = pin!(daemon::stop_requested()?);
    let _served = dir
        .mark_served()
        .with_context(|| format!("cannot lock {}", dir.0.display()))?;
    let switchboard = Arc::new(Switchboard::default());
    let tenants = switchboard.configure(dir.read_tenants()?);

    let settings = dir.read_settings()?;
    let metrics = settings
        .metrics_listen
        .map(listen::tcp)
        .transpose()
        .context("cannot listen at metrics_listen. Change it in relay.toml")?;
    tokio::spawn(cloudtaser_monitoring::serve(metrics, switchboard.clone()));
    let listen = listen.or(settings.listen);
    let address = listen.unwrap_or_else(|| listen::every_address(RelayAddress::DEFAULT_PORT));
    let door = Door::open(address, &key, switchboard.clone())?;
    let address = door.address()?;
    tracing::info!(%address, key = %key.public(), tenants, "the relay is listening");

    let (mut reporter, mut reload_fault) = (Reporter::new(RELAY.status_file(&dir.0)), None);
    let mut next_report = interval(report::INTERVAL);
    next_report.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            answered = door.answer() => answered?,
            _ = reload.recv() => {
                report::while_reloading(async { reload_fault = apply_tenants(dir, &switchboard).err() }).await;
            }
            _ = next_report.tick() => {
                // To get this far, the loop that accepts must turn, a worker must be free to run a session, and the
                // lock of every tenant and connection must open.
                let (switchboard, key, fault) = (switchboard.clone(), key.public(), reload_fault.clone());
                let report = tokio::spawn(async move { status::report(key, address, &switchboard, fault) }).await?;
                reporter.publish(&report, Work::Moving);
            }
            () = &mut stop => break,
        }
    }
    switchboard.drain().await;
    door.close().await;
    Ok(())
}

fn apply_tenants(dir: &ConfigDir, switchboard: &Switchboard) -> Result<(), String> {
    let tenants = dir.read_settings().and_then(|_| dir.read_tenants()).map_err(|error| {
        printable(&format!("not reloaded, so the running configuration stays. Mend this and reload again: {error:#}"))
    });
    let tenants = switchboard.configure(tenants.inspect_err(|fault| tracing::error!("{fault}"))?);
    tracing::info!(tenants, "reloaded");
    Ok(())
}
