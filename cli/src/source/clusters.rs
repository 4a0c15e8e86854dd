//! `source clusters list|suspend|resume|revoke|approve`

use anyhow::{Result, ensure};
use clap::Subcommand;
use cloudtaser_host::output::{say_json, say_table};
use cloudtaser_host::{note, say};
use cloudtaser_protocol::text::trim;
use cloudtaser_protocol::{Label, signing_keys};
use cloudtaser_registry::ClusterRecord;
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
    /// Trust the token-signing keys that a cluster has offered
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
    /// `introduced`, `suspended`, `waiting`, `revoked` or `expired`.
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
            change(host, &name, |record| {
                _ = record.suspended_at.get_or_insert(now)
            })
            .await?;
            say!(
                "{name} is suspended. Within 5 s no Port gives it anything, and its leases are no longer renewed."
            );
            say!(
                "\nTo end that:\n  {}",
                host.command(&format!("clusters resume {name}"))
            );
        }
        Command::Resume { name } => {
            match change(host, &name, |record| {
                (record.suspended_at.take(), record.cluster.is_some())
            })
            .await?
            {
                (Some(_), true) => say!("{name} is resumed. Its pods reconnect by themselves."),
                (None, true) => say!("{name} is not suspended."),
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
                Some(fingerprint) => say!(
                    "{name} now has the signing keys with fingerprint {fingerprint}, which its CloudTaserLink must show too."
                ),
                None => say!("No signing keys of {name} are waiting."),
            }
        }
        Command::Revoke { name } => {
            let already = if change(host, &name, |record| record.revoke(now)).await? {
                ""
            } else {
                "already "
            };
            say!(
                "{name} is {already}revoked. Within 5 s the Ports end the leases that they renew for it, and others lapse."
            );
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

fn approve(
    record: &mut ClusterRecord,
    expected: Option<&str>,
    now: Timestamp,
) -> Result<Option<String>> {
    let Some(cluster) = &mut record.cluster else {
        return Ok(None);
    };
    let Some(waiting) = cluster
        .pending_keys
        .as_deref()
        .map(signing_keys::fingerprint)
    else {
        return Ok(None);
    };
    ensure!(
        expected.is_none_or(|expected| trim(expected).eq_ignore_ascii_case(&waiting)),
        "the keys that wait have the fingerprint {waiting}, so nothing was changed.\n  \
         Look at the CloudTaserLink again. If it still differs, someone else has the cluster key."
    );
    (cluster.identity.signing_keys, cluster.keys_proved_at) = (
        cluster.pending_keys.take().unwrap_or_default(),
        now.as_second(),
    );
    Ok(Some(waiting))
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
    let snapshot = host.as_port_or_admin().await?.registry().snapshot().await?;
    snapshot
        .unreadable
        .iter()
        .for_each(|fault| note!("Not listed: {fault}."));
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
                _ if record.suspended_at.is_some() => "suspended",
                (Some(_), _) => "introduced",
                (None, Some(_)) => "waiting",
                (None, None) if record.revocation.is_some() => "revoked",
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
