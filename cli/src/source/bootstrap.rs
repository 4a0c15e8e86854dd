//! `source bootstrap`: makes the Port's key and settings, and has the store trust that key.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use cloudtaser_host::output::sudo;
use cloudtaser_host::{files, keys, say, stamp};
use cloudtaser_port_config::{PortConfig, StoreConfig};
use cloudtaser_protocol::text::{shell_word, tidy_lines};
use cloudtaser_protocol::{PublicKey, REGISTRY_MOUNT, Roster};
use cloudtaser_store::{AUTH_MOUNT, Settings};
use tracing::debug;

use super::access::Session;
use super::host::Host;
use super::ports;
use crate::store_options;

/// A copy beside the settings, so that the Port does not depend on a file in someone's home folder.
const CA_FILE: &str = "store-ca.pem";

#[derive(clap::Args)]
pub struct Arguments {
    /// Where the Port writes its audit log [default: /var/log/cloudtaser/audit.jsonl]
    #[arg(long, value_name = "FILE")]
    audit_file: Option<PathBuf>,
    /// Go ahead although the Port's settings name another store address or namespace
    #[arg(long)]
    change_store: bool,
}

impl Arguments {
    pub fn changes_settings(&self) -> bool {
        self.audit_file.is_some() || self.change_store
    }
}

pub async fn run(host: &Host, arguments: Arguments) -> Result<()> {
    let old_config = host.port_config()?;
    let settings = host.store.settings(old_config.as_ref())?;
    if let Some(old_config) = &old_config
        && !arguments.change_store
    {
        check_same_store(host, old_config, &settings)?;
    }
    let store = store_options::connect(&settings)?;
    let session = Session::of_admin(store, host.store.admin_token()?);
    let config = new_port_config(host, old_config.as_ref(), &settings, arguments)?;
    config.check_files()?;

    session.store.prepare(&session.token).await?;
    let key = keys::ensure(&config.resolve(&config.key_file))?;
    let roster = ports::enrol(&session, key.public()).await?;
    let trial_login = session.store.login_as_port(&key).await?;
    session.store.revoke(&trial_login).await?;

    // The settings come last, so that a Port never starts from ones that the store does not back.
    let ca_changed = save_ca(&config, &settings)?;
    let config_changed = old_config.as_ref() != Some(&config);
    debug!(
        ca_changed,
        config_changed, "the store accepts the Port's login"
    );
    if config_changed {
        config.save()?;
    }

    print_summary(host, &settings, &roster);
    if host.has_service() {
        host.bring_up_service(key.public()).await?;
        say!("The Port is running, and reads the store.\n");
    } else {
        let needs_reload = old_config.is_some() && (config_changed || ca_changed);
        let action = if needs_reload {
            "Send a running Port SIGHUP, or start it"
        } else {
            "Start the Port, unless it runs"
        };
        say!("\n{action}:\n  cloudtaser-port run{}", host.config_option());
    }
    ports::print_relay_steps(&roster, &[key.public()]);
    if roster.relays.is_empty() {
        print_first_relay_step(&[key.public()]);
    }
    Ok(())
}

fn check_same_store(host: &Host, port: &PortConfig, given: &Settings) -> Result<()> {
    let describe = |address: &str, namespace: Option<&str>| {
        format!("{address} (namespace {})", namespace.unwrap_or("root"))
    };
    ensure!(
        host.store.are_for_store_of(port),
        "this Port uses the store {}, and {} is given now. Nothing was changed.\n  \
         Check BAO_ADDR and BAO_NAMESPACE, or pass --change-store.",
        describe(&port.store.address, port.store.namespace.as_deref()),
        describe(&given.address, given.namespace.as_deref())
    );
    Ok(())
}

/// Keeps what an earlier run or the administrator chose, unless this run is given something else.
fn new_port_config(
    host: &Host,
    old_config: Option<&PortConfig>,
    settings: &Settings,
    arguments: Arguments,
) -> Result<PortConfig> {
    let for_same_store = old_config.filter(|port| host.store.are_for_store_of(port));
    let store = StoreConfig {
        address: settings.address.clone(),
        ca_file: choose_ca_file(for_same_store, settings),
        namespace: settings.namespace.clone(),
        tls_server_name: settings.tls_server_name.clone(),
        client_certificate: store_options::client_certificate()?
            .or_else(|| for_same_store?.store.client_certificate.clone()),
    };
    let mut config = match old_config {
        Some(old_config) => old_config.clone(),
        None => PortConfig::new(&host.config, store.clone()),
    };
    config.store = store;
    if let Some(audit_file) = arguments.audit_file {
        config.audit_file = std::path::absolute(audit_file)?;
    }
    Ok(config)
}

fn choose_ca_file(old_config: Option<&PortConfig>, settings: &Settings) -> Option<PathBuf> {
    if let Some(port) = old_config
        && let Ok(stored) = port.store_settings()
        && stored.ca_pem == settings.ca_pem
    {
        port.store.ca_file.clone()
    } else if settings.ca_pem.is_some() {
        Some(CA_FILE.into())
    } else {
        None
    }
}

/// Writes [`CA_FILE`] if the settings name it. Returns whether it changed.
fn save_ca(config: &PortConfig, settings: &Settings) -> Result<bool> {
    if config.store.ca_file.as_deref() != Some(Path::new(CA_FILE)) {
        return Ok(false);
    }
    let Some(pem) = &settings.ca_pem else {
        return Ok(false);
    };
    let file = config.resolve(Path::new(CA_FILE));
    // The given file may also hold a key, and every user can read the copy.
    let certificates = only_certificates(&tidy_lines(pem));
    if files::read_text(&file).is_ok_and(|saved| *saved == certificates) {
        return Ok(false);
    }
    files::write_public(&file, &certificates)?;
    Ok(true)
}

pub fn only_certificates(pem: &str) -> String {
    const END: &str = "-----END CERTIFICATE-----\n";
    let blocks = pem
        .split_inclusive(END)
        .filter(|block| block.ends_with(END));
    blocks
        .filter_map(|block| block.get(block.rfind("-----BEGIN CERTIFICATE-----")?..))
        .collect()
}

fn print_summary(host: &Host, settings: &Settings, roster: &Roster) {
    say!(
        "The store at {} trusts this Port at auth/{AUTH_MOUNT}/, and keeps the registry in {REGISTRY_MOUNT}/.",
        settings.address
    );
    say!(
        "The Port's settings are in {}. The admin token was not saved.",
        host.config.display()
    );
    if roster.ports.len() > 1 {
        say!("The store trusts {} Ports in all.", roster.ports.len());
    }
}

pub fn print_first_relay_step(keys: &[PublicKey]) {
    let Some(key) = keys.first() else {
        return;
    };
    // Two organisations that paste this into one relay must not land in one tenant.
    let tenant = format!("eu-{:.8}", key.fingerprint().replace('-', ""));
    match stamp::own() {
        // The installer takes one key.
        Some(release) if keys.len() == 1 => say!(
            "Next, on a host for the relay, adding --address HOST unless others reach it by its own name:\n  \
             curl -fsSL {} | sudo sh -s -- --tenant {tenant} --port-key {key}\nOr, where a relay already runs:",
            shell_word(&format!("{}/install-relay.sh", release.url))
        ),
        _ => say!("Next, on the relay's host:"),
    }
    say!(
        "  {}cloudtaser-relay tenant add {tenant}{}",
        sudo(),
        ports::key_options(keys)
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_copy_of_the_ca_holds_no_key() {
        let block = |kind: &str| format!("-----BEGIN {kind}-----\nAAAA\n-----END {kind}-----\n");
        let given = ["PRIVATE KEY", "CERTIFICATE", "CERTIFICATE", "PRIVATE KEY"].map(block);
        assert_eq!(
            only_certificates(&given.concat()),
            block("CERTIFICATE").repeat(2)
        );
    }
}
