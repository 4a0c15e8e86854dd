//! The Port that runs on this host, as other commands need it.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use cloudtaser_host::keys;
use cloudtaser_host::service::PORT;
use cloudtaser_port_config::is_the_services;
use cloudtaser_port_config::status::{self, Report};
use cloudtaser_protocol::PublicKey;
use jiff::Timestamp;

use super::Host;

/// Longer than the Port waits for its store.
const FIRST_READ_WITHIN: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(200);

impl Host {
    pub(super) fn has_service(&self) -> bool {
        is_the_services(&self.config) && PORT.is_installed()
    }

    pub(super) fn running_port(&self) -> Option<Report> {
        Report::read(&status::file(&self.config))
            .ok()
            .flatten()
            .filter(Report::is_fresh)
    }

    /// Has the service take up the saved settings and `key`, and waits until it reads the store with them. What works
    /// for root in a shell, through a proxy or with a file in a home folder, may not work there.
    pub(super) async fn bring_up_service(&self, key: PublicKey) -> Result<()> {
        keys::protect(PORT)?;
        let has_the_key = self
            .running_port()
            .is_some_and(|port| port.details.key == Some(key));
        let log = format!("See why: journalctl -u {} -n 20", PORT.name);
        if PORT
            .control(if has_the_key { "reload" } else { "restart" })
            .is_err()
        {
            bail!("the store and the settings are ready, but the Port does not take them. {log}");
        }
        let (since, started) = (Timestamp::now(), Instant::now());
        loop {
            match self.running_port().filter(|port| port.time > since) {
                Some(port) if port.details.store.as_ref().is_some_and(|store| store.ok) => {
                    return Ok(());
                }
                _ if started.elapsed() < FIRST_READ_WITHIN => tokio::time::sleep(POLL).await,
                port => bail!(
                    "the store and the settings are ready, but the Port cannot use them: {}",
                    port.map_or(log, |port| port.line)
                ),
            }
        }
    }
}
