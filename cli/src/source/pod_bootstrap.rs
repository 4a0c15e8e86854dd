//! `source bootstrap` for a Port in pods. Each replica has made its own key, and the chart has written its settings.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cloudtaser_host::{note, say};
use cloudtaser_port_config::status::Report;
use cloudtaser_protocol::text::printable;
use cloudtaser_protocol::{PublicKey, Roster};
use tokio::time::sleep;

use super::bootstrap::{Arguments, print_first_relay_step};
use super::host::Host;
use super::pod_port::PodPort;
use super::ports;

/// A first start waits for volumes and an image.
const START_WITHIN: Duration = Duration::from_secs(180);
/// A Port that the store has rejected tries again within this time.
const FIRST_READ_WITHIN: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_secs(1);

pub async fn run(port: &PodPort, mut host: Host, arguments: &Arguments) -> Result<()> {
    ensure!(
        !arguments.changes_settings(),
        "a Port in a pod takes its settings from its chart's values. Leave that option out"
    );
    let reports = wait_for_reports(port, START_WITHIN, |report| report.details.key.is_some())
        .await
        .context("nothing was changed")?;
    let keys: Vec<PublicKey> = reports
        .iter()
        .filter_map(|report| report.details.key)
        .collect();
    // Each has answered, though its pod's status may not say yet that it runs.
    let first = port.replicas.first().context("the Port has no replica")?;
    let (_folder, settings_file) = port.copy_public_files(first)?;
    host.config = settings_file;

    let session = host.admin_session()?;
    session.store.prepare(&session.token).await?;
    let mut roster = Roster::default();
    for key in &keys {
        roster = ports::enrol(&session, *key).await?;
    }
    let reads_store = |report: &Report| report.details.store.as_ref().is_some_and(|store| store.ok);
    wait_for_reports(port, FIRST_READ_WITHIN, reads_store)
        .await
        .context("the store that this machine reaches trusts the replicas now, but one cannot use its store")?;

    for (replica, key) in port.replicas.iter().zip(&keys) {
        say!(
            "The store trusts {}, whose fingerprint is {}.",
            replica.name,
            key.fingerprint()
        );
    }
    say!("The admin token was not saved, and did not reach the cluster.\n");
    ports::print_relay_steps(&roster, &keys);
    if roster.relays.is_empty() {
        print_first_relay_step(&keys);
    }
    Ok(())
}

/// Returns one for each replica.
async fn wait_for_reports(
    port: &PodPort,
    patience: Duration,
    is_enough: fn(&Report) -> bool,
) -> Result<Vec<Report>> {
    let started = Instant::now();
    let mut reports = Vec::new();
    for replica in &port.replicas {
        let mut has_said = false;
        let report = loop {
            let fault = match port.report_of(replica) {
                Ok(report) if is_enough(&report) => break report,
                Ok(report) => format!("{}: {}", replica.name, printable(&report.line)),
                Err(error) => format!("{error:#}"),
            };
            ensure!(
                started.elapsed() < patience,
                "{fault}\n  See: {}",
                port.kubectl_line("describe pods")
            );
            if !std::mem::replace(&mut has_said, true) {
                note!("Waiting for {}.", replica.name);
            }
            sleep(POLL).await;
        };
        reports.push(report);
    }
    Ok(reports)
}
