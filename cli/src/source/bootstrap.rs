//! `source bootstrap`

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use cloudtaser_host::output::sudo;
use cloudtaser_host::{files, keys, say, stamp};
use cloudtaser_port_config::{PortConfig, StoreConfig};
use cloudtaser_protocol::text::{shell_word, tidy_lines};
use cloudtaser_protocol::{PublicKey, REGISTRY_MOUNT, Roster};

use cloudtaser_store::{AUTH_MOUNT, Settings};

use super::access::Session;
use super::{Host, ports};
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

pub async fn run(host: &Host, arguments: Arguments) -> Result<()> {
    let before = host.port_config()?;
    let settings = host.store.settings(before.as_ref())?;
    if let Some(port) = before
        .as_ref()
        .filter(|port| !host.store.agree_with(port) && !arguments.change_store)
    {
        let place = |address: &str, namespace: &Option<String>| {
            format!(
                "{address} (namespace {})",
                namespace.as_deref().unwrap_or("root")
            )
        };
        bail!(
            "this Port uses the store {}, and {} is given now. Nothing was changed.\n  \
             Check BAO_ADDR and BAO_NAMESPACE, or pass --change-store.",
            place(&port.store.address, &port.store.namespace),
            place(&settings.address, &settings.namespace)
        );
    }
    let session = Session::of_admin(
        store_options::connect(&settings)?,
        host.store.admin_token()?,
    );
    let Session { store, token, .. } = &session;
    let config = port_config(host, before.as_ref(), &settings, arguments)?;
    config.check_files()?;

    // The settings come last, so that a Port never starts from ones that the store does not back.
    store.prepare(token).await?;
    let key = keys::ensure(&config.resolve(&config.key_file))?;
    let roster = ports::enrol(&session, key.public()).await?;
    store.revoke(&store.login_as_port(&key).await?).await?;
    let new_ca = save_ca(&config, &settings)?;
    let changed = before.as_ref() != Some(&config);
    if changed {
        config.save()?;
    }

    let key = key.public();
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
    if host.has_service() {
        host.bring_up_service(key).await?;
        say!("The Port is running, and reads the store.\n");
    } else {
        let is_news = before.is_some() && (changed || new_ca);
        let verb = if is_news {
            "Send a running Port SIGHUP, or start it"
        } else {
            "Start the Port, unless it runs"
        };
        say!("\n{verb}:\n  cloudtaser-port run{}", host.config_option());
    }
    print_relay_step(&roster, key);
    Ok(())
}

fn print_relay_step(roster: &Roster, key: PublicKey) {
    let add = format!("{}cloudtaser-relay tenant add", sudo());
    ports::print_relay_steps(roster, key);
    if !roster.relays.is_empty() {
        return;
    }
    // Two organisations that paste this into one relay must not land in one tenant.
    let tenant: String = "eu-"
        .chars()
        .chain(key.fingerprint().replace('-', "").chars().take(8))
        .collect();
    match stamp::own() {
        Some(release) => say!(
            "Next, on a host for the relay, adding --address HOST unless others reach it by its own name:\n  \
             curl -fsSL {} | sudo sh -s -- --tenant {tenant} --port-key {key}\nOr, where a relay already runs:",
            shell_word(&format!("{}/install-relay.sh", release.url))
        ),
        None => say!("Next, on the relay's host:"),
    }
    say!("  {add} {tenant} --port-key {key}");
}

/// Keeps what an earlier run or the administrator chose, unless something else is given now.
fn port_config(
    host: &Host,
    before: Option<&PortConfig>,
    settings: &Settings,
    arguments: Arguments,
) -> Result<PortConfig> {
    let same_store = before.filter(|port| host.store.agree_with(port));
    let same_ca = same_store.filter(|port| {
        port.store_settings()
            .is_ok_and(|stored| stored.ca_pem == settings.ca_pem)
    });
    let store = StoreConfig {
        address: settings.address.clone(),
        ca_file: same_ca.map_or(settings.ca_pem.is_some().then(|| CA_FILE.into()), |port| {
            port.store.ca_file.clone()
        }),
        namespace: settings.namespace.clone(),
        tls_server_name: settings.tls_server_name.clone(),
        client_certificate: store_options::client_certificate()?
            .or_else(|| same_store?.store.client_certificate.clone()),
    };
    let mut config = before
        .cloned()
        .unwrap_or_else(|| PortConfig::new(&host.config, store.clone()));
    config.store = store;
    if let Some(audit_file) = arguments.audit_file {
        config.audit_file = std::path::absolute(audit_file)?;
    }
    Ok(config)
}

/// Returns whether the copy changed.
fn save_ca(config: &PortConfig, settings: &Settings) -> Result<bool> {
    let ours = config.store.ca_file.as_deref() == Some(Path::new(CA_FILE));
    let Some(pem) = settings.ca_pem.as_deref().filter(|_| ours) else {
        return Ok(false);
    };
    // Only the certificates: the given file may also hold a key, and the copy is readable by all.
    let (file, certificates) = (
        config.resolve(Path::new(CA_FILE)),
        only_certificates(&tidy_lines(pem)),
    );
    let changed = !files::read_text(&file).is_ok_and(|saved| *saved == certificates);
    if changed {
        files::write_public(&file, &certificates)?;
    }
    Ok(changed)
}

fn only_certificates(pem: &str) -> String {
    const END: &str = "-----END CERTIFICATE-----\n";
    let blocks = pem
        .split_inclusive(END)
        .filter(|block| block.ends_with(END));
    blocks
        .filter_map(|block| block.get(block.rfind("-----BEGIN CERTIFICATE-----")?..))
        .collect()
}
