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
use cloudtaser_registry::{Stage, Withdrawn};

use super::Host;
use super::access::Session;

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
    let address = &relay.address;
    let session = host.as_port_or_admin().await?;
    let add = async || {
        let roster = session.registry().roster().await?;
        ensure!(
            !roster.ports.is_empty(),
            "this store has no Port yet. Run: {}",
            host.command("bootstrap")
        );
        let others = roster
            .relays
            .iter()
            .filter(|known| known.address != *address)
            .count();
        ensure!(
            others < MAX_RELAYS,
            "{MAX_RELAYS} relays are listed, which is the limit. Remove one first"
        );
        replace(&session, &roster, address, Some(&relay)).await?;
        Ok(roster
            .relays
            .into_iter()
            .find(|known| known.address == *address))
    };
    match session.locked(add).await? {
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
    let session = host.as_port_or_admin().await?;
    let relays = session.registry().roster().await?.relays;
    session
        .name_unsettled(|what| matches!(what, Withdrawn::Relay { .. }))
        .await;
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
    let in_use = has_clusters(&session).await?;
    let remove = async || {
        let roster = session.registry().roster().await?;
        if !force
            && roster
                .relays
                .iter()
                .map(|relay| &relay.address)
                .eq([address])
        {
            ensure!(
                !in_use,
                "{address} is the last relay, and clusters would be cut off. Add another first, or pass --force"
            );
        }
        ensure!(
            replace(&session, &roster, address, None).await?,
            "the relay {address} is not listed, so nothing was removed.\n  See: {}",
            host.command("relay list")
        );
        Ok(roster.relays)
    };
    let before = session.locked(remove).await?;
    say!("Removed the relay {address}.");
    let removed = before.iter().find(|relay| relay.address == *address);
    let same_relay = removed.and_then(|removed| {
        before.iter().find(|other| {
            other.address != *address
                && (other.key, &other.tenant) == (removed.key, &removed.tenant)
        })
    });
    match same_relay {
        Some(other) => say!(
            "It stays in use as {}, so leave its tenant there.",
            other.address
        ),
        None => say!(
            "\nNext, on its host:\n  {}cloudtaser-relay tenant remove {}",
            sudo(),
            removed.map_or("TENANT".into(), |relay| relay.tenant.to_string())
        ),
    }
    Ok(())
}

async fn has_clusters(session: &Session) -> Result<bool> {
    let registry = session.registry();
    for name in registry.cluster_names().await? {
        let Some(cluster) = name.cluster() else {
            continue;
        };
        match registry.cluster(cluster).await {
            Err(error) if !error.is_unreadable() => return Err(error.into()),
            Ok(record) if record.cluster.is_none() => {}
            _ => return Ok(true),
        }
    }
    Ok(false)
}

/// Has `new`, or no relay, stand at the address. Returns whether a relay's key was withdrawn by that, now or by a
/// command that was stopped. Callers hold the lock from before they read `roster`.
async fn replace(
    session: &Session,
    roster: &Roster,
    address: &RelayAddress,
    new: Option<&Relay>,
) -> Result<bool> {
    let registry = session.registry();
    let withdrawal_of = |relay: &Relay| Withdrawn::Relay {
        address: relay.address.clone(),
        key: relay.key,
    };
    let mut going = Vec::from_iter(roster.relays.iter().map(withdrawal_of));
    going.extend(
        registry
            .withdrawals_left_to_the_ports()
            .await?
            .into_iter()
            .map(|row| row.what),
    );
    going.retain(|what| matches!(what, Withdrawn::Relay { address: at, key } if at == address && new.is_none_or(|new| new.key != *key)));

    let rows = registry.begin_withdrawing(&going).await?;
    let change = |roster: &mut Roster| {
        roster.relays.retain(|relay| relay.address != *address);
        roster.relays.extend(new.cloned());
    };
    registry.update_roster(change).await?;
    registry.set_stage(&rows, Stage::Done).await?;
    registry
        .lift(&Vec::from_iter(new.map(withdrawal_of)))
        .await?;
    Ok(!rows.is_empty())
}
