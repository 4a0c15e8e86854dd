//! Waits for the settings file, reads it and checks it.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use cloudtaser_host::report::{self, Reporter, Work};
use cloudtaser_host::{files, say};
use cloudtaser_port_config::PortConfig;
use cloudtaser_port_config::status::{PortStatus, Report};
use cloudtaser_store::Store;
use tokio::time::sleep;

use crate::audit;
use crate::host_cluster::HostCluster;
use crate::registry::StoreInUse;

/// The `validate` command. It connects nowhere and writes nothing.
pub fn validate(config_file: &Path, with_key: bool) -> Result<()> {
    let (config, _store) = load(config_file)?;
    HostCluster::new(&config)?;
    let audit_files = config.audit();
    if let Err(error) = audit_files.check_access() {
        return Err(anyhow!(audit::describe_fault(&audit_files, &error)));
    }
    if with_key {
        say!("The Port's key is {}.", config.read_key()?.public());
    }
    say!("{} is valid.", config_file.display());
    Ok(())
}

/// An administrator installs and starts the service first, so having no settings yet is no failure.
pub async fn wait_for_bootstrap(config_file: &Path, reporter: &mut Reporter) -> Result<()> {
    if !files::exists(config_file)? {
        tracing::warn!("{}", not_bootstrapped(config_file));
    }
    while !files::exists(config_file)? {
        let faults = vec![not_bootstrapped(config_file)];
        let waiting = Report::new("waiting", false, faults, PortStatus::default());
        reporter.publish(&waiting, Work::Moving);
        sleep(report::INTERVAL).await;
    }
    Ok(())
}

/// Returns the settings, and a client for the store that they name.
pub fn load(config_file: &Path) -> Result<(PortConfig, StoreInUse)> {
    ensure!(files::exists(config_file)?, not_bootstrapped(config_file));
    let config = PortConfig::load(config_file)?;
    config.check_files()?;
    let settings = config.store_settings()?;
    let client =
        Store::new(&settings).with_context(|| format!("{}: [store]", config_file.display()))?;
    Ok((config, StoreInUse { client, settings }))
}

fn not_bootstrapped(config_file: &Path) -> String {
    format!(
        "not bootstrapped: {} is absent. Run: cloudtaser-cli source bootstrap",
        config_file.display()
    )
}
