//! `source grants list|remove`

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use clap::Subcommand;
use cloudtaser_host::output::{counted, say_json, say_table};
use cloudtaser_host::say;
use cloudtaser_protocol::{
    Grantees, Label, PathPattern, RoleName, SecretPath, Workload, wildmatch,
};
use cloudtaser_registry::{Withdrawal, Withdrawn};
use cloudtaser_store::{Demands, Granted};
use serde::Serialize;

use super::Host;
use super::access::Session;
use super::withdraw::{EndedLeases, RoleRemoval, removals_from};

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
    /// Take paths from a service account or, with no PATH, all that it has, and revoke their leases. Running apps keep
    /// the other values that they were given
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
    revoked_leases: usize,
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
                host.check_cluster_exists(&session, cluster).await?;
            }
            // `bao kv` spells a path without its data/, and "nobody" would be the wrong answer to that.
            if let Some(path) = &path
                && let Ok(mount) = session.store.mount_of(&session.token, path.as_str()).await
            {
                mount
                    .check(path.as_str())
                    .map_err(|error| anyhow::anyhow!("{path} is never delivered: {error}"))?;
            }
            let workload = workload.map(|workload| workload.to_string());
            let admits = |patterns: &[String]| {
                workload.as_ref().is_none_or(|workload| {
                    patterns.iter().any(|pattern| wildmatch(pattern, workload))
                })
            };
            let mut grants = session
                .store
                .grants(&session.token, cluster.as_ref(), admits)
                .await?;
            grants.retain(|grant| {
                path.as_ref()
                    .is_none_or(|path| grant.may_read(path.as_str()))
            });
            session.name_unsettled(|what| what.role().is_some()).await;
            if json {
                return say_json(&grants);
            }
            show(&grants, "No grant matches. `source grant` makes one.");
        }
        Command::Remove(removal) => {
            host.check_cluster_exists(&session, &removal.cluster)
                .await?;
            let (outcome, leases) = remove(&session, &removal).await?;
            if removal.json {
                say_json(&outcome)?;
            } else {
                say!("Removed:");
                show(&outcome.removed, "nothing.");
                say!("\nRevoked {}.", counted(leases.revoked, "lease"));
                say!("\n{} can still read:", removal.workload);
                show(&outcome.remaining, "nothing.");
            }
            leases.check()?;
        }
    }
    Ok(())
}

async fn remove(session: &Session, removal: &Removal) -> Result<(Outcome, EndedLeases)> {
    let cluster = &removal.cluster;
    let patterns = removal.workload.patterns();
    let admits_one = |workloads: &[String]| {
        workloads
            .iter()
            .any(|wide| patterns.iter().any(|pattern| wildmatch(wide, pattern)))
    };
    let mut remaining = session
        .store
        .grants(&session.token, Some(cluster), admits_one)
        .await?;
    let unfinished = session.registry().withdrawals_left_to_the_ports().await?;

    let mut removed = Vec::new();
    let mut leases = EndedLeases::default();
    for role in removal.roles(&remaining, &unfinished)? {
        let outcome = RoleRemoval {
            session,
            cluster,
            role: &role,
        }
        .run(
            removal.wanted(),
            &removals_from(&unfinished, cluster, &role),
        )
        .await?;
        let before = remaining
            .extract_if(.., |grant| grant.role == role.as_str())
            .last();
        remaining.extend(
            outcome
                .remaining
                .filter(|grant| admits_one(&grant.workloads)),
        );
        leases.add(outcome.leases);
        if outcome.lost.is_empty() {
            continue;
        }
        let mut taken = before.unwrap_or_else(|| Granted {
            cluster: cluster.to_string(),
            role: role.to_string(),
            workloads: outcome.lost.workloads.clone(),
            paths: outcome.lost.paths.clone(),
            denied_paths: Vec::new(),
            other_policies: Vec::new(),
            demands: Demands::default(),
        });
        if removal.paths.is_empty() {
            taken.workloads = outcome.lost.workloads;
        } else {
            taken = Granted {
                paths: outcome.lost.paths,
                denied_paths: Vec::new(),
                other_policies: Vec::new(),
                ..taken
            };
        }
        removed.push(taken);
    }
    ensure!(
        !removed.is_empty(),
        "nothing was removed: another command came first, or another tool's role or policy gives that. {}",
        removal.where_to_look()
    );
    Ok((
        Outcome {
            removed,
            remaining,
            revoked_leases: leases.revoked,
        },
        leases,
    ))
}

impl Removal {
    fn wanted(&self) -> cloudtaser_store::Removal {
        cloudtaser_store::Removal {
            workloads: if self.paths.is_empty() {
                self.workload.patterns()
            } else {
                Vec::new()
            },
            paths: self.paths.iter().map(ToString::to_string).collect(),
        }
    }

    /// Those to change, and those in which a command like this one was stopped. A slip of the finger must not pass for
    /// a revocation.
    fn roles(&self, grants: &[Granted], unfinished: &[Withdrawal]) -> Result<BTreeSet<RoleName>> {
        let Self {
            cluster, workload, ..
        } = self;
        let patterns = workload.patterns();
        // Undoing a list takes no private grant from its members.
        let only_role = self
            .role
            .clone()
            .or_else(|| workload.only().is_none().then(|| workload.default_role()));
        let mut roles = BTreeSet::new();
        for grant in grants.iter().filter(|grant| {
            patterns
                .iter()
                .any(|pattern| grant.workloads.contains(pattern))
        }) {
            roles.insert(grant.role.parse::<RoleName>()?);
        }
        for row in unfinished {
            if let Withdrawn::Workload {
                cluster: of,
                role,
                workload,
            } = &row.what
                && of == cluster
                && patterns.contains(workload)
            {
                roles.insert(role.clone());
            }
        }
        roles.retain(|role| only_role.as_ref().is_none_or(|only| only == role));
        let see = format!("Nothing was changed. {}", self.where_to_look());
        ensure!(
            !roles.is_empty(),
            "no such grant names {workload} in {cluster}. {see}"
        );
        if self.paths.is_empty() {
            return Ok(roles);
        }

        let grant_of = |role: &RoleName| grants.iter().find(|grant| grant.role == role.as_str());
        let has = |role: &RoleName, wanted: &PathPattern| {
            let is_unfinished = |row: &Withdrawal| matches!(&row.what, Withdrawn::Path { path, .. } if path == wanted.as_str());
            grant_of(role).is_some_and(|grant| grant.paths.contains(&wanted.to_string()))
                || removals_from(unfinished, cluster, role)
                    .iter()
                    .any(is_unfinished)
        };
        if let Some(path) = self
            .paths
            .iter()
            .find(|path| !roles.iter().any(|role| has(role, path)))
        {
            bail!(
                "no policy that `source grant` wrote gives {workload} {path}, spelt that way. {see}"
            );
        }
        roles.retain(|role| self.paths.iter().any(|path| has(role, path)));
        let has_others = |grant: &&Granted| {
            grant
                .workloads
                .iter()
                .any(|member| !patterns.contains(member))
        };
        if only_role.is_none()
            && let Some(shared) = roles.iter().filter_map(grant_of).find(has_others)
        {
            bail!(
                "{} share the role {role}, and all would lose the path, so nothing was changed. To go ahead, add --role {role}",
                shared.workloads.join(", "),
                role = shared.role
            );
        }
        Ok(roles)
    }

    fn where_to_look(&self) -> String {
        let only = self
            .workload
            .only()
            .map(|only| format!(" --workload {only}"))
            .unwrap_or_default();
        format!(
            "See: cloudtaser-cli source grants list {}{only}",
            self.cluster
        )
    }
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
