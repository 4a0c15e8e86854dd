//! The commands that an administrator runs beside the relay.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use cloudtaser_host::output::{say_json, sudo};
use cloudtaser_host::{files, keys, say};
use cloudtaser_protocol::text::shell_word;
use cloudtaser_protocol::{Label, PublicKey, RelayAddress};
use rustix::process::{Signal, kill_process};

use crate::config::{ConfigDir, RelayFile, TenantFile};

#[derive(clap::Args)]
pub struct AddTenant {
    name: Label,
    /// A Port's public key, as `cloudtaser-cli source bootstrap` printed it
    #[arg(long = "port-key", required = true, value_name = "KEY")]
    port_keys: Vec<PublicKey>,
    /// Add the keys to a tenant that already has others
    #[arg(long)]
    extend: bool,
    /// Where Ports and clusters reach this relay, for the command that is printed [default: `address` in relay.toml,
    /// or this host's name]
    #[arg(long, env = "CLOUDTASER_RELAY_ADDRESS", value_name = "HOST[:PORT]")]
    address: Option<RelayAddress>,
}

pub fn add(dir: &ConfigDir, tenant: AddTenant) -> Result<()> {
    let AddTenant {
        name,
        port_keys,
        extend,
        address,
    } = tenant;
    let settings = dir.read_settings()?;
    let address = address.map_or_else(|| own_address(&settings), Ok)?;
    if let Some(port) = settings
        .listen
        .map(|it| it.port())
        .filter(|port| !address.as_str().ends_with(&format!(":{port}")))
    {
        say!(
            "The relay listens on port {port}. Unless {address} is forwarded there, correct the port in the next command."
        );
    }
    let key = keys::ensure(&dir.key_file())?.public();
    let tenants = dir
        .read_tenants()
        .context("nothing was added, since a reload would fail. First mend this")?;
    let file = tenants.get(&name).cloned().unwrap_or_default();
    let known = &file.ports;
    let given = BTreeSet::from_iter(port_keys);
    ensure!(
        extend || known.is_empty() || known.is_subset(&given) || given.is_subset(known),
        "tenant {name} already has another Port. Choose another name, or pass --extend if both Ports share one store"
    );
    if given.is_subset(known) {
        say!("Tenant {name} already has this Port.");
    } else {
        let path = dir.tenant_file(&name);
        file.with_ports(known | &given)?.write(&path)?;
        say!("Wrote tenant {name} to {}.", path.display());
    }
    reload(dir)?;
    let address = shell_word(address.as_str());
    say!(
        "\nNext, on the EU host:\n  {}cloudtaser-cli source relay add {address} --key {key} --tenant {name}",
        sudo()
    );
    Ok(())
}

fn own_address(settings: &RelayFile) -> Result<RelayAddress> {
    let port = settings
        .listen
        .map_or(RelayAddress::DEFAULT_PORT, |listen| listen.port());
    let guess = || {
        format!(
            "{}:{port}",
            rustix::system::uname().nodename().to_string_lossy()
        )
        .parse()
    };
    settings
        .address
        .clone()
        .map_or_else(guess, Ok)
        .context("pass --address")
}

pub fn configure(
    dir: &ConfigDir,
    listen: Option<SocketAddr>,
    address: Option<RelayAddress>,
) -> Result<()> {
    let mut settings = dir.read_settings()?;
    let needs_restart = listen.is_some() && listen != settings.listen && dir.served_by().is_some();
    (settings.listen, settings.address) =
        (listen.or(settings.listen), address.or(settings.address));
    files::write_public(&dir.settings_file(), &toml::to_string(&settings)?)?;
    say!("Wrote {}.", dir.settings_file().display());
    if needs_restart {
        say!(
            "The relay listens there from its next start:\n  {}",
            dir.start_command()
        );
    }
    Ok(())
}

pub fn list(dir: &ConfigDir, json: bool) -> Result<()> {
    let tenants = dir.read_tenants()?;
    if json {
        let entry = |(name, tenant): (&Label, &TenantFile)| serde_json::json!({ "name": name, "ports": tenant.ports });
        return say_json(&Vec::from_iter(tenants.iter().map(entry)));
    }
    if tenants.is_empty() {
        say!(
            "No tenant yet. `cloudtaser-cli source bootstrap`, on the EU host, prints the command that adds one."
        );
    }
    let width = tenants
        .keys()
        .map(|name| name.as_str().len())
        .max()
        .unwrap_or_default();
    for (name, tenant) in &tenants {
        for port in &tenant.ports {
            say!("{:width$}  {port}", name.as_str());
        }
    }
    Ok(())
}

pub fn remove_port(dir: &ConfigDir, name: &Label, key: PublicKey) -> Result<()> {
    let tenants = dir
        .read_tenants()
        .context("nothing was removed, since a reload would fail. First mend this")?;
    let file = tenants
        .get(name)
        .with_context(|| format!("there is no tenant {name}. See: cloudtaser-relay tenant list"))?;
    let rest = file.with_ports(&file.ports - &[key].into());
    rest.context("that is the tenant's last Port. Add another first, or remove the tenant")?
        .write(&dir.tenant_file(name))?;
    say!(
        "Tenant {name} {} this Port.",
        if file.ports.contains(&key) {
            "no longer has"
        } else {
            "does not have"
        }
    );
    reload(dir)
}

pub fn remove(dir: &ConfigDir, name: &Label) -> Result<()> {
    let path = dir.tenant_file(name);
    match fs::remove_file(&path) {
        Ok(()) => say!("Removed tenant {name}."),
        Err(error) if error.kind() == io::ErrorKind::NotFound => say!("There is no tenant {name}."),
        Err(error) => {
            return Err(error).with_context(|| format!("cannot remove {}", path.display()));
        }
    }
    dir.read_tenants().context(
        "a running relay keeps its old tenants until you mend this and repeat the command",
    )?;
    reload(dir)
}

pub fn validate(dir: &ConfigDir, with_key: bool) -> Result<()> {
    ensure!(
        dir.0.is_dir(),
        "{} is absent. `cloudtaser-relay tenant add` makes it",
        dir.0.display()
    );
    let tenants = dir.read_tenants()?;
    dir.read_settings()?;
    if with_key && keys::exists(&dir.key_file())? {
        say!(
            "The relay's key is {}.",
            keys::read(&dir.key_file())?.public()
        );
    }
    say!(
        "{} is valid. Tenants: {}, from its tenants/*.toml.",
        dir.0.display(),
        tenants.len()
    );
    Ok(())
}

fn reload(dir: &ConfigDir) -> Result<()> {
    match dir.served_by() {
        Some(pid) => {
            kill_process(pid, Signal::HUP)
                .with_context(|| format!("cannot reload the relay. Run: kill -HUP {pid}"))?;
            say!("The running relay is reloading.");
        }
        None => say!(
            "No relay is running here. Start it with:\n  {}",
            dir.start_command()
        ),
    }
    Ok(())
}
