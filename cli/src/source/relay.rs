//! `source relay add|list|remove`. The list is in the registry, so Ports and clusters follow it without a restart.

use anyhow::{Result, bail, ensure};
use clap::Subcommand;
use cloudtaser_host::output::{say_json, sudo};
use cloudtaser_host::{note, say};
use cloudtaser_link::quic::Close;
use cloudtaser_link::{Link, LinkError};
use cloudtaser_protocol::limits::MAX_RELAYS;
use cloudtaser_protocol::wire::{PortHello, hello};
use cloudtaser_protocol::{Label, PublicKey, Relay, RelayAddress, Roster, SecretKey};

use super::Host;

#[derive(Subcommand)]
pub enum Command {
    /// Add a relay, or change the key or tenant of one. `cloudtaser-relay tenant add` prints this command
    Add {
        #[arg(value_name = "HOST[:PORT]")]
        address: RelayAddress,
        /// The relay's public key
        #[arg(long)]
        key: PublicKey,
        /// The name under which the relay knows this Port
        #[arg(long)]
        tenant: Label,
    },
    /// Show each relay's address, tenant and key
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Stop using a relay
    Remove {
        #[arg(value_name = "HOST[:PORT]")]
        address: RelayAddress,
        /// Remove even the last relay, which cuts every cluster off
        #[arg(long)]
        force: bool,
    },
}

pub async fn run(host: &Host, command: Command) -> Result<()> {
    match command {
        Command::Add {
            address,
            key,
            tenant,
        } => {
            add(
                host,
                Relay {
                    address,
                    key,
                    tenant,
                },
            )
            .await
        }
        Command::List { json } => list(host, json).await,
        Command::Remove { address, force } => remove(host, &address, force).await,
    }
}

async fn add(host: &Host, relay: Relay) -> Result<()> {
    probe(&relay).await?;
    let change = |roster: &mut Roster| {
        ensure!(
            !roster.ports.is_empty(),
            "this store has no Port yet. Run: {}",
            host.command("bootstrap")
        );
        let others = roster
            .relays
            .iter()
            .filter(|known| known.address != relay.address)
            .count();
        ensure!(
            others < MAX_RELAYS,
            "{MAX_RELAYS} relays are listed, which is the limit. Remove one first"
        );
        let replaced = roster
            .relays
            .extract_if(.., |known| known.address == relay.address)
            .last();
        roster.relays.insert(relay.clone());
        Ok(replaced)
    };
    let address = &relay.address;
    match host
        .as_port_or_admin()
        .await?
        .registry()
        .update_roster(change)
        .await??
    {
        None => say!(
            "Added the relay {address}. Ports and connected clusters start to use it within seconds."
        ),
        Some(known) if known == relay => say!("The relay {address} is already listed."),
        Some(_) => say!(
            "Changed the relay {address}. A cluster that has no other relay needs `source introduce NAME --replace`."
        ),
    }
    say!(
        "\nNext, with a name of your choice for the cluster:\n  {}",
        host.command("introduce prod-us")
    );
    Ok(())
}

/// Catches a wrong key now instead of in the Port's log. A throwaway key is used, so no running Port is displaced.
async fn probe(relay: &Relay) -> Result<()> {
    let address = &relay.address;
    match Link::dial(
        relay,
        &SecretKey::generate(),
        hello::Role::Port(PortHello::default()),
    )
    .await
    {
        Ok(_) | Err(LinkError::Closed(Close::NotAdmitted)) => {}
        Err(LinkError::WrongKey) => bail!(
            "the relay at {address} shows another key than the given one, so it was not added.\n  \
             Check the address, and see its key on its host: cloudtaser-relay validate"
        ),
        Err(error) => note!(
            "The relay at {address} could not be checked: {error}. The Port will keep trying it."
        ),
    }
    Ok(())
}

async fn list(host: &Host, json: bool) -> Result<()> {
    let relays = host
        .as_port_or_admin()
        .await?
        .registry()
        .roster()
        .await?
        .relays;
    if json {
        return say_json(&relays);
    }
    if relays.is_empty() {
        say!(
            "No relay yet. `{}` prints the first step.",
            host.command("bootstrap")
        );
    }
    let width = relays
        .iter()
        .map(|relay| relay.address.as_str().len())
        .max()
        .unwrap_or_default();
    for Relay {
        address,
        key,
        tenant,
    } in &relays
    {
        say!("{:width$}  {key}  tenant {tenant}", address.as_str());
    }
    Ok(())
}

async fn remove(host: &Host, address: &RelayAddress, force: bool) -> Result<()> {
    let session = host.as_port_or_admin().await?;
    let in_use = session
        .registry()
        .snapshot()
        .await?
        .clusters
        .values()
        .any(|record| record.cluster.is_some());
    let change = |roster: &mut Roster| {
        let is_last = roster
            .relays
            .iter()
            .map(|relay| &relay.address)
            .eq([address]);
        ensure!(
            force || !(is_last && in_use),
            "{address} is the last relay, and clusters would be cut off. Add another first, or pass --force"
        );
        Ok(roster
            .relays
            .extract_if(.., |relay| relay.address == *address)
            .last())
    };
    match session.registry().update_roster(change).await?? {
        Some(Relay { tenant, .. }) => {
            say!(
                "Removed the relay {address}.\n\nNext, on its host:\n  {}cloudtaser-relay tenant remove {tenant}",
                sudo()
            );
        }
        None => say!(
            "The relay {address} is not listed. See: {}",
            host.command("relay list")
        ),
    }
    Ok(())
}
