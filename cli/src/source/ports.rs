//! `source ports add|list|remove|rotate-ticket-key`. A Port is trusted in two places: the store's auth mount, and the
//! registry's roster, which clusters follow.

use anyhow::{Result, ensure};
use clap::Subcommand;
use cloudtaser_host::output::{say_json, say_table, sudo};
use cloudtaser_host::say;
use cloudtaser_net::Backoff;
use cloudtaser_protocol::limits::MAX_PORTS;
use cloudtaser_protocol::{PublicKey, Roster};
use cloudtaser_registry::{RegistryError, Stage, Withdrawn};
use cloudtaser_store::{StoreError, Trust};
use serde_json::json;

use super::access::Session;
use super::host::Host;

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
        Command::Add { key } => add(host, key).await,
        Command::List { json } => list(host, json).await,
        Command::Remove { key, stolen } => remove(host, key, stolen).await,
        Command::RotateTicketKey => rotate_ticket_key(host).await,
    }
}

async fn add(host: &Host, key: PublicKey) -> Result<()> {
    let roster = enrol(&host.admin_session()?, key).await?;
    say!(
        "The store trusts the Port {}, and clusters follow within seconds.",
        key.fingerprint()
    );
    if host.pod.printed().is_none() {
        say!(
            "\nNext, give its host a copy of {} and of the store's CA beside it.",
            host.config.display()
        );
    }
    print_relay_steps(&roster, &[key]);
    Ok(())
}

async fn list(host: &Host, json: bool) -> Result<()> {
    let session = host.port_or_admin_session().await?;
    let ports = session.registry().roster().await?.ports;
    session
        .note_upheld_withdrawals(|what| matches!(what, Withdrawn::Port { .. }))
        .await;
    let local_key = host.running_port().and_then(|port| port.details.key);
    let runs_here = |key: &PublicKey| local_key == Some(*key);
    if json {
        let entries = ports.iter().map(|key| {
            json!({
                "key": key,
                "fingerprint": key.fingerprint(),
                "runs_here": runs_here(key),
            })
        });
        return say_json(&Vec::from_iter(entries));
    }
    let rows = ports.iter().map(|key| {
        let here = if runs_here(key) { "yes" } else { "-" };
        [key.fingerprint(), key.to_string(), here.into()]
    });
    say_table(["FINGERPRINT", "KEY", "RUNS HERE"], rows);
    Ok(())
}

async fn remove(host: &Host, key: PublicKey, stolen: bool) -> Result<()> {
    let session = host.admin_session()?;
    let trust = session.store.trust_in(&session.token, key).await?;
    check_not_alone(host, trust)?;
    ensure!(
        trust == Trust::AmongOthers || is_half_removed(&session, key, stolen).await?,
        "no Port has the key {key}, so nothing was removed.\n  See: {}",
        host.command("ports list")
    );
    // Finishing a stolen Port's removal without --stolen must not make an ordinary removal of it.
    let stolen = stolen || has_unfinished_theft(&session, key).await?;
    if stolen {
        lock_out_thief(&session, key).await?;
    }
    let roster = withdraw(host, &session, key, stolen).await?;
    say!("The Port {} is no longer trusted.\n", key.fingerprint());
    for relay in &roster.relays {
        say!(
            "On the host of {}:\n  {}cloudtaser-relay tenant remove {} --port-key {key}",
            relay.address,
            sudo(),
            relay.tenant
        );
    }
    if stolen {
        print_steps_after_theft(host);
    }
    Ok(())
}

async fn rotate_ticket_key(host: &Host) -> Result<()> {
    let session = host.port_or_admin_session().await?;
    session.registry().rotate_ticket_key().await?;
    say!("Within 5 s every Port seals tickets with a new key.");
    Ok(())
}

/// Has the roster and the store trust the Port. Returns the roster with it.
pub(super) async fn enrol(session: &Session, key: PublicKey) -> Result<Roster> {
    wait_for_registry_mount(session).await;
    let registry = session.registry();
    let add_if_room = |roster: &mut Roster| {
        if roster.ports.len() < MAX_PORTS {
            roster.ports.insert(key);
        }
        roster.clone()
    };
    let enrol_under_lock = async || {
        // A Port that the store rejects advises a bootstrap, and that must not let a thief back in.
        let withdrawn = Withdrawn::Port { key, stolen: true };
        let row = registry.withdrawal(&withdrawn).await?;
        let was_stolen = row.is_some_and(|row| row.is_theft() && row.stage != Stage::Lifted);
        ensure!(
            !was_stolen,
            "the Port {} was removed as stolen, so its key is never trusted again.\n  Give that host a new key: delete its \
             port.key or port.key.cred, and bootstrap it.",
            key.fingerprint()
        );
        let roster = registry.update_roster(add_if_room).await?;
        ensure!(
            roster.ports.contains(&key),
            "the store already trusts {MAX_PORTS} Ports, which is the limit"
        );
        session.store.trust_port(&session.token, key).await?;
        registry.lift(&[withdrawn]).await?;
        Ok(roster)
    };
    session.locked(enrol_under_lock).await
}

/// A thief can write the registry, its lock included, so nothing there is waited for or believed until this is done.
pub(super) async fn lock_out_thief(session: &Session, key: PublicKey) -> Result<()> {
    if session.store.distrust_port(&session.token, key).await? != Trust::Alone {
        session.store.revoke_all_logins(&session.token).await?;
    }
    Ok(())
}

/// Has the store and the roster stop trusting the Port. Returns the roster without it.
pub(super) async fn withdraw(
    host: &Host,
    session: &Session,
    key: PublicKey,
    stolen: bool,
) -> Result<Roster> {
    let Session { store, token, .. } = session;
    let registry = session.registry();
    let withdraw_under_lock = async || {
        check_not_alone(host, store.trust_in(token, key).await?)?;
        let rows = registry
            .begin_withdrawing(&[Withdrawn::Port { key, stolen }])
            .await?;
        // For a stolen key this is the second time, since a command that held the lock may have written it back.
        store.distrust_port(token, key).await?;
        if stolen {
            registry.discard_ticket_keys().await?;
        }
        let remove = |roster: &mut Roster| {
            roster.ports.remove(&key);
            roster.clone()
        };
        let roster = registry.update_roster(remove).await?;
        registry.set_stage(&rows, Stage::Done).await?;
        Ok(roster)
    };
    session.locked(withdraw_under_lock).await
}

pub(super) fn print_relay_steps(roster: &Roster, keys: &[PublicKey]) {
    for relay in &roster.relays {
        say!(
            "On the host of {}, unless done:\n  {}cloudtaser-relay tenant add {}{} --extend",
            relay.address,
            sudo(),
            relay.tenant,
            key_options(keys)
        );
    }
}

pub(super) fn key_options(keys: &[PublicKey]) -> String {
    keys.iter()
        .map(|key| format!(" --port-key {key}"))
        .collect()
}

/// It gives up silently, and leaves the error to the next call to the registry.
async fn wait_for_registry_mount(session: &Session) {
    let registry = session.registry();
    let mut backoff = Backoff::default();
    for attempt in 1..=MOUNT_ATTEMPTS {
        let is_unavailable = matches!(
            registry.roster().await,
            Err(RegistryError::Store(StoreError::Unavailable(_)))
        );
        if !is_unavailable || attempt == MOUNT_ATTEMPTS {
            return;
        }
        tracing::debug!(attempt, "the registry's mount does not serve yet");
        backoff.wait().await;
    }
}

fn check_not_alone(host: &Host, trust: Trust) -> Result<()> {
    let add = host.command("ports add KEY");
    ensure!(
        trust != Trust::Alone,
        "that is the only Port, so it stays.\n  First add another: {add}"
    );
    Ok(())
}

/// For a key that the auth mount does not trust: whether a removal has anything left to do.
async fn is_half_removed(session: &Session, key: PublicKey, stolen: bool) -> Result<bool> {
    let registry = session.registry();
    let wanted = Withdrawn::Port { key, stolen };
    if let Some(row) = registry.withdrawal(&wanted).await? {
        let is_newly_called_stolen = stolen && row.what != wanted;
        if row.is_left_to_the_ports() || is_newly_called_stolen {
            return Ok(true);
        }
    }
    Ok(registry.roster().await?.ports.contains(&key))
}

async fn has_unfinished_theft(session: &Session, key: PublicKey) -> Result<bool> {
    let row = session
        .registry()
        .withdrawal(&Withdrawn::Port { key, stolen: false })
        .await?;
    Ok(row.is_some_and(|row| row.is_theft() && row.is_left_to_the_ports()))
}

fn print_steps_after_theft(host: &Host) {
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
