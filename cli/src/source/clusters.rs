//! `source clusters list|suspend|resume|revoke|approve`

use anyhow::{Result, ensure};
use clap::Subcommand;
use cloudtaser_host::output::{say_json, say_table};
use cloudtaser_host::{note, say};
use cloudtaser_protocol::Label;
use cloudtaser_protocol::text::{printable, trim};
use cloudtaser_registry::{ClusterRecord, RecordName};
use jiff::Timestamp;
use serde::Serialize;

use super::Host;

#[derive(Subcommand)]
pub enum Command {
    /// Show each cluster that is introduced, or has a token waiting
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Give a cluster nothing until it is resumed. Running apps go on, but their leases are not renewed
    Suspend { name: Label },
    /// End a suspension
    Resume { name: Label },
    /// Forget a cluster's key and end its leases. Only a new introduction lets it back in
    Revoke { name: Label },
    /// Trust the token-signing keys and the issuer that a cluster has offered
    Approve {
        name: Label,
        /// Only if they are these, as the cluster's CloudTaserLink shows them. Whoever has its key can offer others
        #[arg(long)]
        fingerprint: Option<String>,
    },
}

#[derive(Serialize)]
struct Listed {
    name: Label,
    /// `introduced`, `suspended`, `waiting`, `revoked`, `expired` or `unreadable`.
    state: &'static str,
    fingerprint: Option<String>,
    issuer: Option<String>,
    introduced_at: Option<Timestamp>,
    /// Of a token that is unused and still works.
    token_expires_at: Option<Timestamp>,
    /// To this host's Port, if one runs.
    connected: Option<bool>,
}

pub async fn run(host: &Host, command: Command) -> Result<()> {
    let now = Timestamp::now();
    match command {
        Command::List { json } => list(host, json).await?,
        Command::Suspend { name } => {
            let session = host.as_port_or_admin().await?;
            if host.check_cluster_exists(&session, &name).await? {
                session
                    .registry()
                    .update_cluster(&name, |record| record.suspend(now))
                    .await?;
            } else {
                session.registry().suspend_unreadable(&name, now).await?;
            }
            say!(
                "{name} is suspended. Within 5 s no Port gives it anything, and its leases are no longer renewed."
            );
            say!(
                "\nTo end that:\n  {}",
                host.command(&format!("clusters resume {name}"))
            );
        }
        Command::Resume { name } => {
            let memory = host.port_memory_if_any();
            let resume = |record: &mut ClusterRecord| {
                let mut in_force = record.clone();
                memory.correct(&name, &mut in_force);
                record.resume(now);
                (in_force.suspended_at.is_some(), in_force.cluster.is_some())
            };
            match change(host, &name, resume).await? {
                (true, true) => say!("{name} is resumed. Its pods reconnect by themselves."),
                (false, true) => say!("{name} is not suspended."),
                (_, false) => say!(
                    "{name} is not suspended, and has no key. Next:\n  {}",
                    host.command(&format!("introduce {name}"))
                ),
            }
        }
        Command::Approve { name, fingerprint } => {
            match change(host, &name, |record| {
                approve(record, fingerprint.as_deref(), now)
            })
            .await??
            {
                Some((fingerprint, issuer)) => say!(
                    "{name} now has the issuer {} and the signing keys with fingerprint {fingerprint}, which its CloudTaserLink must show too.",
                    printable(&issuer)
                ),
                None => say!("No signing keys of {name} are waiting."),
            }
        }
        Command::Revoke { name } => {
            let session = host.as_port_or_admin().await?;
            let registry = session.registry();
            let (had_a_way_in, is_suspended) = if host.check_cluster_exists(&session, &name).await?
            {
                registry
                    .update_cluster(&name, |record| {
                        (record.revoke(now), record.suspended_at.is_some())
                    })
                    .await?
            } else {
                let revoke = |record: &mut ClusterRecord| {
                    record.revoke_whatever_it_had(now);
                    (true, record.suspended_at.is_some())
                };
                note!("It is replaced by the record of a revoked cluster.");
                registry.rewrite_cluster(&name, revoke).await?
            };
            let already = if had_a_way_in { "" } else { "already " };
            say!(
                "{name} is {already}revoked. Within 5 s the Ports end the leases that they renew for it, and others lapse."
            );
            if is_suspended {
                say!(
                    "The name also stays suspended, until: {}",
                    host.command(&format!("clusters resume {name}"))
                );
            }
            say!(
                "\nIts apps keep what they were given, so change those secrets if it is in the wrong hands. They are in:"
            );
            say!("  {}", host.command(&format!("grants list {name}")));
            say!(
                "Those grants stay, for the cluster that next gets this name:\n  {}",
                host.command(&format!("introduce {name}"))
            );
        }
    }
    Ok(())
}

/// Returns the fingerprint and the issuer, if anything waited.
fn approve(
    record: &mut ClusterRecord,
    expected: Option<&str>,
    now: Timestamp,
) -> Result<Option<(String, String)>> {
    let Some(cluster) = &mut record.cluster else {
        return Ok(None);
    };
    let fingerprints = cluster.pending_fingerprints();
    let (Some(keys), Some(waiting)) = (cluster.pending_keys.clone(), fingerprints.first()) else {
        return Ok(None);
    };
    let issuer = cluster
        .pending_issuer
        .as_ref()
        .unwrap_or(&cluster.identity.issuer)
        .clone();
    let named = expected.map_or_else(
        || waiting.clone(),
        |expected| trim(expected).to_ascii_lowercase(),
    );
    ensure!(
        fingerprints.contains(&named),
        "the keys that wait have the fingerprint {waiting} and the issuer {}, so nothing was changed.\n  \
         Look at the CloudTaserLink again. If it still differs, someone else has the cluster key.",
        printable(&issuer)
    );
    cluster.take_keys(&keys, &issuer, now.as_second());
    Ok(Some((named, issuer)))
}

async fn change<R>(
    host: &Host,
    name: &Label,
    change: impl FnMut(&mut ClusterRecord) -> R,
) -> Result<R> {
    let session = host.as_port_or_admin().await?;
    host.known_cluster(&session, name).await?;
    Ok(session.registry().update_cluster(name, change).await?)
}

async fn list(host: &Host, json: bool) -> Result<()> {
    let session = host.as_port_or_admin().await?;
    let mut snapshot = session
        .registry()
        .mirror(host.port_memory_if_any())
        .await?
        .snapshot();
    for (name, fault) in &snapshot.unreadable {
        note!("Note: {fault}.");
        if let RecordName::Cluster(name) = name {
            snapshot.clusters.entry(name.clone()).or_default();
        }
    }
    let seen = host
        .running_port()
        .map(|port| port.details.clusters)
        .unwrap_or_default();
    let mut listed = Vec::new();
    for (name, record) in snapshot.clusters {
        let (cluster, open) = (
            record.cluster,
            record.introduction.map(|open| open.expires_at),
        );
        let token_expires_at = open.filter(|until| *until >= Timestamp::now());
        let fingerprint = cluster
            .as_ref()
            .map(|cluster| cluster.identity.key.fingerprint());
        listed.push(Listed {
            state: match (&cluster, token_expires_at) {
                _ if snapshot
                    .unreadable
                    .contains_key(&RecordName::Cluster(name.clone())) =>
                {
                    "unreadable"
                }
                (None, None) if record.revocation.is_some() => "revoked",
                _ if record.suspended_at.is_some() => "suspended",
                (Some(_), _) => "introduced",
                (None, Some(_)) => "waiting",
                (None, None) => "expired",
            },
            connected: seen
                .iter()
                .find(|it| Some(&it.fingerprint) == fingerprint.as_ref())
                .map(|it| it.connected),
            introduced_at: cluster.as_ref().map(|cluster| cluster.introduced_at),
            issuer: cluster.map(|cluster| cluster.identity.issuer),
            name,
            fingerprint,
            token_expires_at,
        });
    }
    if json {
        return say_json(&listed);
    }
    if listed.is_empty() {
        say!("No cluster yet. Run: {}", host.command("introduce NAME"));
        return Ok(());
    }
    let time = |time: Option<Timestamp>| time.map(|time| format!("{time:.0}"));
    let rows = listed.into_iter().map(|it| {
        let connected = it
            .connected
            .map(|connected| if connected { "yes" } else { "no" }.into());
        let (name, state) = (Some(it.name.to_string()), Some(it.state.into()));
        [
            name,
            state,
            connected,
            it.fingerprint,
            time(it.introduced_at),
            time(it.token_expires_at),
            it.issuer,
        ]
        .map(|cell| cell.unwrap_or_else(|| "-".into()))
    });
    say_table(
        [
            "NAME",
            "STATE",
            "CONNECTED",
            "FINGERPRINT",
            "INTRODUCED",
            "TOKEN UNTIL",
            "ISSUER",
        ],
        rows,
    );
    Ok(())
}
