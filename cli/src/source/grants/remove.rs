//! `source grants remove`: chooses the roles to change, and reports what each has lost.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use cloudtaser_host::output::{counted, say_json};
use cloudtaser_host::say;
use cloudtaser_protocol::{Grantees, Label, PathPattern, RoleName, wildmatch};
use cloudtaser_registry::{Withdrawal, Withdrawn};
use cloudtaser_store::{Demands, RoleAccess};
use serde::Serialize;
use tracing::debug;

use super::table;
use crate::source::access::Session;
use crate::source::host::Host;
use crate::source::leases::EndedLeases;
use crate::source::withdraw::{RoleRemoval, removals_from};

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
    removed: Vec<RoleAccess>,
    /// The roles that still admit the workload.
    remaining: Vec<RoleAccess>,
    revoked_leases: usize,
    #[serde(skip)]
    leases: EndedLeases,
}

pub async fn run(host: &Host, session: &Session, removal: &Removal) -> Result<()> {
    host.check_cluster_exists(session, &removal.cluster).await?;
    let outcome = remove(session, removal).await?;
    if removal.json {
        say_json(&outcome)?;
    } else {
        say!("Removed:");
        table::show(&outcome.removed, "nothing.");
        say!("\nRevoked {}.", counted(outcome.revoked_leases, "lease"));
        say!("\n{} can still read:", removal.workload);
        table::show(&outcome.remaining, "nothing.");
    }
    outcome.leases.check_all_revoked()
}

async fn remove(session: &Session, removal: &Removal) -> Result<Outcome> {
    let cluster = &removal.cluster;
    let named = removal.workload.patterns();
    let admits_a_named_workload = |members: &[String]| {
        members
            .iter()
            .any(|member| named.iter().any(|workload| wildmatch(member, workload)))
    };
    let mut remaining = session
        .store
        .grants(&session.token, Some(cluster), admits_a_named_workload)
        .await?;
    let unfinished = session.registry().withdrawals_left_to_the_ports().await?;

    let mut removed = Vec::new();
    let mut leases = EndedLeases::default();
    for role in removal.roles_to_change(&remaining, &unfinished)? {
        let role_removal = RoleRemoval {
            session,
            cluster,
            role: &role,
            wanted: removal.what_to_take(),
            unfinished: removals_from(&unfinished, cluster, &role),
        };
        let outcome = role_removal.run().await?;

        let before = remaining
            .extract_if(.., |grant| grant.role == role.as_str())
            .last();
        if let Some(after) = outcome.remaining
            && admits_a_named_workload(&after.workloads)
        {
            remaining.push(after);
        }
        leases.add(outcome.leases);
        if outcome.lost.is_empty() {
            debug!(%role, "the role had nothing to take");
        } else {
            removed.push(removal.describe_loss(&role, before, outcome.lost));
        }
    }
    ensure!(
        !removed.is_empty(),
        "nothing was removed: another command came first, or another tool's role or policy gives that. {}",
        removal.where_to_look()
    );
    Ok(Outcome {
        removed,
        remaining,
        revoked_leases: leases.revoked,
        leases,
    })
}

impl Removal {
    /// With paths, the workloads stay in the role. With none, they leave it.
    fn what_to_take(&self) -> cloudtaser_store::Removal {
        let workloads = if self.paths.is_empty() {
            self.workload.patterns()
        } else {
            Vec::new()
        };
        let paths = self.paths.iter().map(ToString::to_string).collect();
        cloudtaser_store::Removal { workloads, paths }
    }

    /// The roles that give what is named, and those in which a command like this one was stopped. It fails if there are
    /// none, since a typing mistake must not pass for a revocation.
    fn roles_to_change(
        &self,
        grants: &[RoleAccess],
        unfinished: &[Withdrawal],
    ) -> Result<BTreeSet<RoleName>> {
        let Self {
            cluster, workload, ..
        } = self;
        let see = format!("Nothing was changed. {}", self.where_to_look());

        let mut roles = self.roles_of_the_workload(grants, unfinished)?;
        let only_role = self.only_role();
        if let Some(only_role) = &only_role {
            roles.retain(|role| role == only_role);
        }
        ensure!(
            !roles.is_empty(),
            "no such grant names {workload} in {cluster}. {see}"
        );
        if self.paths.is_empty() {
            return Ok(roles);
        }

        let has_path = |role: &RoleName, path: &PathPattern| {
            let is_granted = grant_under(grants, role)
                .is_some_and(|grant| grant.paths.contains(&path.to_string()));
            is_granted || is_being_removed(&removals_from(unfinished, cluster, role), path)
        };
        for path in &self.paths {
            ensure!(
                roles.iter().any(|role| has_path(role, path)),
                "no policy that `source grant` wrote gives {workload} {path}, spelt that way. {see}"
            );
        }
        roles.retain(|role| self.paths.iter().any(|path| has_path(role, path)));
        if only_role.is_none() {
            for grant in roles.iter().filter_map(|role| grant_under(grants, role)) {
                self.check_no_other_member(grant)?;
            }
        }
        Ok(roles)
    }

    fn roles_of_the_workload(
        &self,
        grants: &[RoleAccess],
        unfinished: &[Withdrawal],
    ) -> Result<BTreeSet<RoleName>> {
        let named = self.workload.patterns();
        let mut roles = BTreeSet::new();
        for grant in grants {
            if named
                .iter()
                .any(|workload| grant.workloads.contains(workload))
            {
                roles.insert(grant.role.parse::<RoleName>()?);
            }
        }
        for row in unfinished {
            if let Withdrawn::Workload {
                cluster,
                role,
                workload,
            } = &row.what
                && *cluster == self.cluster
                && named.contains(workload)
            {
                roles.insert(role.clone());
            }
        }
        Ok(roles)
    }

    fn only_role(&self) -> Option<RoleName> {
        if self.role.is_some() {
            self.role.clone()
        } else if self.workload.single_workload().is_none() {
            // Removing the grant of a list or a pattern leaves each member's own grants alone.
            Some(self.workload.default_role())
        } else {
            None
        }
    }

    fn check_no_other_member(&self, grant: &RoleAccess) -> Result<()> {
        let named = self.workload.patterns();
        if grant.workloads.iter().any(|member| !named.contains(member)) {
            bail!(
                "{} share the role {role}, and all would lose the path, so nothing was changed. To go ahead, add --role {role}",
                grant.workloads.join(", "),
                role = grant.role
            );
        }
        Ok(())
    }

    /// The role as it was `before`, cut down to what it has lost. A stopped command may have deleted the role already.
    fn describe_loss(
        &self,
        role: &RoleName,
        before: Option<RoleAccess>,
        lost: cloudtaser_store::Removal,
    ) -> RoleAccess {
        let mut taken = before.unwrap_or_else(|| RoleAccess {
            extras: Vec::new(),
            cluster: self.cluster.to_string(),
            role: role.to_string(),
            workloads: lost.workloads.clone(),
            paths: lost.paths.clone(),
            denied_paths: Vec::new(),
            other_policies: Vec::new(),
            token_period: 0,
            demands: Demands::default(),
        });
        if self.paths.is_empty() {
            taken.workloads = lost.workloads;
        } else {
            taken.paths = lost.paths;
            taken.denied_paths.clear();
            taken.other_policies.clear();
        }
        taken
    }

    fn where_to_look(&self) -> String {
        let list = format!("See: cloudtaser-cli source grants list {}", self.cluster);
        match self.workload.single_workload() {
            Some(workload) => format!("{list} --workload {workload}"),
            None => list,
        }
    }
}

fn grant_under<'a>(grants: &'a [RoleAccess], role: &RoleName) -> Option<&'a RoleAccess> {
    grants.iter().find(|grant| grant.role == role.as_str())
}

fn is_being_removed(rows: &[Withdrawal], wanted: &PathPattern) -> bool {
    rows.iter()
        .any(|row| matches!(&row.what, Withdrawn::Path { path, .. } if path == wanted.as_str()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `shop/web` has a role of its own, and shares the role `team` with `shop/api`.
    fn roles(workload: &str, paths: &[&str], role: Option<&str>) -> Result<Vec<String>> {
        let grant = |role: &str, workloads: &[&str], path: &str| RoleAccess {
            extras: Vec::new(),
            cluster: "prod".into(),
            role: role.into(),
            workloads: workloads.iter().map(ToString::to_string).collect(),
            paths: vec![path.into()],
            denied_paths: Vec::new(),
            other_policies: Vec::new(),
            token_period: 0,
            demands: Demands::default(),
        };
        let grants = [
            grant("shop.web", &["shop/web"], "kv/data/own"),
            grant("team", &["shop/api", "shop/web"], "kv/data/team"),
        ];
        let removal = Removal {
            cluster: "prod".parse()?,
            workload: workload.parse()?,
            paths: paths.iter().map(|path| path.parse().unwrap()).collect(),
            role: role.map(|role| role.parse().unwrap()),
            json: false,
        };
        let roles = removal.roles_to_change(&grants, &[])?;
        Ok(roles.iter().map(ToString::to_string).collect())
    }

    #[test]
    fn a_workload_leaves_all_its_roles_and_a_path_only_those_that_have_it() {
        assert_eq!(roles("shop/web", &[], None).unwrap(), ["shop.web", "team"]);
        assert_eq!(
            roles("shop/web", &["kv/data/own"], None).unwrap(),
            ["shop.web"]
        );
    }

    #[test]
    fn a_path_leaves_a_shared_role_only_if_the_role_is_named() {
        let refusal = roles("shop/web", &["kv/data/team"], None).unwrap_err();
        assert!(refusal.to_string().ends_with("add --role team"));
        assert_eq!(
            roles("shop/web", &["kv/data/team"], Some("team")).unwrap(),
            ["team"]
        );
    }

    #[test]
    fn a_typing_mistake_is_refused() {
        assert!(roles("shop/wbe", &[], None).is_err());
        assert!(roles("shop/web", &["kv/data/own", "kv/data/onw"], None).is_err());
    }
}
