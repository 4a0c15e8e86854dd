//! `source ports add|list|remove|rotate-ticket-key`. A Port is trusted in two places: the store's auth mount, and the
//! registry's roster, which clusters follow.

use anyhow::{Result, ensure};
use clap::Subcommand;
use cloudtaser_host::output::{say_json, say_table, sudo};
use cloudtaser_host::say;
use cloudtaser_link::Backoff;
use cloudtaser_protocol::limits::MAX_PORTS;
use cloudtaser_protocol::{PublicKey, Relay, Roster};
use cloudtaser_registry::{Registry, RegistryError};
use cloudtaser_store::StoreError;
use serde_json::json;

use super::Host;

/// A new KV v2 mount takes a moment before it serves.
const MOUNT_ATTEMPTS: usize = 8;

#[derive(Subcommand)]
pub enum Command {
    /// Trust another Port, whose host then needs no admin token. Needs an admin token
    Add {
        /// As `cloudtaser-port key protect` prints it on that host
        key: PublicKey,
    },
    /// Show each Port's key
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Stop trusting a Port. Needs an admin token
    Remove {
        key: PublicKey,
        /// Also end every login and lease that any Port has made, and replace the ticket key
        #[arg(long)]
        stolen: bool,
    },
    /// Have the Ports seal tickets with a new key. The last seven still open them, so nothing is disturbed
    RotateTicketKey,
}

pub async fn run(host: &Host, command: Command) -> Result<()> {
    match command {
        Command::Add { key } => {
            let roster = enrol(host.as_admin()?.registry(), key).await?;
            say!(
                "The store trusts the Port {}, and clusters follow within seconds.",
                key.fingerprint()
            );
            say!(
                "\nNext, give its host a copy of {} and of the store's CA beside it.",
                host.config.display()
            );
            print_relay_steps(&roster, key);
        }
        Command::List { json } => list(host, json).await?,
        Command::Remove { key, stolen } => remove(host, key, stolen).await?,
        Command::RotateTicketKey => {
            host.as_port_or_admin()
                .await?
                .registry()
                .rotate_ticket_key()
                .await?;
            say!("Within 5 s every Port seals tickets with a new key.");
        }
    }
    Ok(())
}

pub(super) async fn enrol(registry: Registry<'_>, key: PublicKey) -> Result<Roster> {
    let add = |roster: &mut Roster| {
        if roster.ports.len() < MAX_PORTS {
            roster.ports.insert(key);
        }
        roster.clone()
    };
    let (mut backoff, mut attempts) = (Backoff::default(), 1..MOUNT_ATTEMPTS);
    let roster = loop {
        match registry.update_roster(add).await {
            Err(RegistryError::Store(StoreError::Unavailable(_))) if attempts.next().is_some() => {
                backoff.wait().await
            }
            outcome => break outcome?,
        }
    };
    ensure!(
        roster.ports.contains(&key),
        "the store already trusts {MAX_PORTS} Ports, which is the limit"
    );
    registry
        .locked(registry.store.trust_port(registry.token, key))
        .await??;
    Ok(roster)
}

pub(super) fn print_relay_steps(roster: &Roster, key: PublicKey) {
    for Relay {
        address, tenant, ..
    } in &roster.relays
    {
        say!(
            "On the host of {address}, unless done:\n  {}cloudtaser-relay tenant add {tenant} --port-key {key} --extend",
            sudo()
        );
    }
}

async fn list(host: &Host, json: bool) -> Result<()> {
    let ports = host
        .as_port_or_admin()
        .await?
        .registry()
        .roster()
        .await?
        .ports;
    let own = host.running_port().and_then(|port| port.details.key);
    if json {
        let entry = |key: &PublicKey| json!({ "key": key, "fingerprint": key.fingerprint(), "runs_here": own == Some(*key) });
        return say_json(&Vec::from_iter(ports.iter().map(entry)));
    }
    let row = |key: &PublicKey| {
        [
            key.fingerprint(),
            key.to_string(),
            if own == Some(*key) { "yes" } else { "-" }.into(),
        ]
    };
    say_table(["FINGERPRINT", "KEY", "RUNS HERE"], ports.iter().map(row));
    Ok(())
}

async fn remove(host: &Host, key: PublicKey, stolen: bool) -> Result<()> {
    let session = host.as_admin()?;
    let (registry, store, admin) = (session.registry(), &session.store, &session.token);
    // A thief can write the registry, its lock included, so nothing there is waited for or believed until they are out.
    let distrust = store.distrust_port(admin, key);
    let has_others = if stolen {
        distrust.await?
    } else {
        registry.locked(distrust).await??
    };
    let add = host.command("ports add KEY");
    ensure!(
        has_others,
        "that is the only Port, so nothing was changed.\n  First add another: {add}"
    );
    if stolen {
        store.revoke_all_logins(admin).await?;
        registry.discard_ticket_keys().await?;
    }
    let (was_listed, roster) = registry
        .update_roster(|roster| (roster.ports.remove(&key), roster.clone()))
        .await?;
    say!(
        "The Port {} {}.\n",
        key.fingerprint(),
        if was_listed {
            "is no longer trusted"
        } else {
            "is not trusted, and was not listed"
        }
    );
    for Relay {
        address, tenant, ..
    } in &roster.relays
    {
        say!(
            "On the host of {address}:\n  {}cloudtaser-relay tenant remove {tenant} --port-key {key}",
            sudo()
        );
    }
    if stolen {
        say!(
            "\nEvery lease has ended, and running pods fetch new ones. The thief could read every granted secret, so change"
        );
        say!(
            "those. They could also write the registry, so check these lists, and introduce each cluster again:"
        );
        for words in [
            "ports list",
            "relay list",
            "clusters list",
            "introduce NAME --replace",
        ] {
            say!("  {}", host.command(words));
        }
    }
    Ok(())
}
