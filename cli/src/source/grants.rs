//! `source grants list|remove`

use anyhow::{Result, bail, ensure};
use clap::Subcommand;
use cloudtaser_host::output::{say_json, say_table};
use cloudtaser_host::say;
use cloudtaser_protocol::{
    Grantees, Label, PathPattern, RoleName, SHARED_ROLE_PREFIX, SecretPath, Workload,
};
use cloudtaser_registry::SharedGrant;
use cloudtaser_store::Granted;
use serde::Serialize;

use super::Host;
use super::access::Session;

#[derive(Subcommand)]
pub enum Command {
    /// Show who can read what
    List {
        cluster: Option<Label>,
        /// Only the roles that admit this service account
        #[arg(long, value_name = "NAMESPACE/SERVICE_ACCOUNT")]
        workload: Option<Workload>,
        /// Only the roles that can read this path, or have a policy that cannot be checked
        #[arg(long)]
        path: Option<SecretPath>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Take paths from a service account or, with no PATH, all that it has. Running apps keep what they were given
    Remove(Removal),
}

#[derive(clap::Args)]
pub struct Removal {
    cluster: Label,
    /// A list or a pattern is written as it was granted
    #[arg(value_name = "NAMESPACE/SERVICE_ACCOUNT")]
    workload: Grantees,
    /// As they were granted
    #[arg(value_name = "PATH")]
    paths: Vec<PathPattern>,
    /// Only under this role. A path leaves a shared role, for all who share it, only if the role is named
    #[arg(long)]
    role: Option<RoleName>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Outcome {
    /// Each role with only what was taken from it.
    removed: Vec<Granted>,
    /// The roles that still admit the workload.
    remaining: Vec<Granted>,
}

pub async fn run(host: &Host, command: Command) -> Result<()> {
    let session = host.as_admin()?;
    match command {
        Command::List {
            cluster,
            workload,
            path,
            json,
        } => {
            if let Some(cluster) = &cluster {
                host.known_cluster(&session, cluster).await?;
            }
            // `bao kv` spells a path without its data/, and "nobody" would be the wrong answer to that.
            if let Some(path) = &path
                && let Ok(mount) = session.store.mount_of(&session.token, path.as_str()).await
            {
                mount
                    .check(path.as_str())
                    .map_err(|error| anyhow::anyhow!("{path} is never delivered: {error}"))?;
            }
            let mut grants = session
                .store
                .grants(&session.token, cluster.as_ref())
                .await?;
            grants.retain(|grant| {
                workload
                    .as_ref()
                    .is_none_or(|workload| grant.admits(&workload.to_string()))
            });
            grants.retain(|grant| {
                path.as_ref()
                    .is_none_or(|path| grant.may_read(path.as_str()))
            });
            if json {
                return say_json(&grants);
            }
            show(&grants, "No grant matches. `source grant` makes one.");
        }
        Command::Remove(removal) => {
            host.known_cluster(&session, &removal.cluster).await?;
            let outcome = session
                .registry()
                .locked(remove(&session, &removal))
                .await??;
            if removal.json {
                return say_json(&outcome);
            }
            say!("Removed:");
            show(&outcome.removed, "nothing.");
            say!("\n{} can still read:", removal.workload);
            show(&outcome.remaining, "nothing.");
        }
    }
    Ok(())
}

async fn remove(session: &Session, removal: &Removal) -> Result<Outcome> {
    let (
        Removal {
            cluster,
            workload,
            paths,
            role,
            ..
        },
        Session { store, token, .. },
    ) = (removal, session);
    // Undoing a list takes no private grant from its members.
    let role = role
        .clone()
        .or_else(|| workload.only().is_none().then(|| workload.default_role()));
    let (name, patterns) = (workload.to_string(), workload.patterns());
    let names_one = |grant: &Granted| {
        patterns
            .iter()
            .any(|pattern| grant.workloads.contains(pattern))
    };
    let mut grants = store.grants(token, Some(cluster)).await?;
    grants.retain(|grant| {
        names_one(grant) && role.as_ref().is_none_or(|it| it.to_string() == grant.role)
    });
    // A slip of the finger must not pass for a revocation.
    let only = workload
        .only()
        .map(|only| format!(" --workload {only}"))
        .unwrap_or_default();
    let see =
        format!("Nothing was changed. See: cloudtaser-cli source grants list {cluster}{only}");
    ensure!(
        !grants.is_empty(),
        "no such grant names {name} in {cluster}. {see}"
    );
    if let Some(path) = paths.iter().find(|path| {
        !grants
            .iter()
            .any(|grant| grant.paths.contains(&path.to_string()))
    }) {
        bail!("no policy that `source grant` wrote gives {name} {path}, spelt that way. {see}");
    }
    grants.retain(|grant| {
        paths.is_empty()
            || paths
                .iter()
                .any(|path| grant.paths.contains(&path.to_string()))
    });
    let has_others = |grant: &&Granted| grant.workloads.iter().any(|it| !patterns.contains(it));
    if let Some(shared) = grants
        .iter()
        .find(has_others)
        .filter(|_| !paths.is_empty() && role.is_none())
    {
        bail!(
            "{} share the role {role}, and all would lose the path, so nothing was changed. To go ahead, add --role {role}",
            shared.workloads.join(", "),
            role = shared.role
        );
    }
    let mut removed = Vec::new();
    for grant in grants {
        if paths.is_empty() {
            let workloads = Vec::from_iter(
                patterns
                    .iter()
                    .filter(|it| grant.workloads.contains(it))
                    .cloned(),
            );
            for workload in &workloads {
                store
                    .remove_workload(token, cluster, &grant, workload)
                    .await?;
            }
            removed.push(Granted { workloads, ..grant });
        } else {
            let paths = store.remove_paths(token, &grant, paths).await?;
            removed.push(Granted {
                paths,
                denied_paths: Vec::new(),
                other_policies: Vec::new(),
                ..grant
            });
        }
    }
    let mut remaining = store.grants(token, Some(cluster)).await?;
    let shared = remaining
        .iter()
        .filter(|grant| grant.role.starts_with(SHARED_ROLE_PREFIX));
    let notes = shared.map(|it| {
        (
            it.role.clone(),
            SharedGrant {
                workloads: it.workloads.clone(),
                paths: it.paths.clone(),
            },
        )
    });
    session
        .registry()
        .update_cluster(cluster, |record| {
            record.shared_grants = notes.clone().collect()
        })
        .await?;
    remaining.retain(|grant| patterns.iter().any(|pattern| grant.admits(pattern)));
    Ok(Outcome { removed, remaining })
}

fn show(grants: &[Granted], if_none: &str) {
    if grants.is_empty() {
        return say!("{if_none}");
    }
    let mut rows = Vec::new();
    for grant in grants {
        let denied = grant.denied_paths.iter().map(|path| format!("not {path}"));
        let others = grant
            .other_policies
            .iter()
            .map(|name| format!("whatever the policy {name} allows"));
        for path in grant.paths.iter().cloned().chain(denied).chain(others) {
            let row = |workload: &String| {
                [
                    grant.cluster.clone(),
                    workload.clone(),
                    grant.role.clone(),
                    path.clone(),
                    grant.demands.to_string(),
                ]
            };
            rows.extend(grant.workloads.iter().map(row));
        }
    }
    rows.sort_by(|a, b| a.iter().take(3).cmp(b.iter().take(3)));
    say_table(["CLUSTER", "WORKLOAD", "ROLE", "PATH", "ONLY IF"], rows);
}
