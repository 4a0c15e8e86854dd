//! Takes workloads or paths out of roles, for `source grants remove`, `grants apply --prune` and `restore reapply`. A
//! removal is recorded first and marked as done last, so that a later command can finish one that was stopped.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use cloudtaser_protocol::{Label, RoleName, covers, wildmatch};
use cloudtaser_registry::{SharedGrant, Stage, Withdrawal, Withdrawn};
use cloudtaser_store::{Removal, RemovalPlan, RoleAccess};
use tokio::time::sleep;
use tracing::debug;

use super::access::Session;
use super::leases::{self, EndedLeases};
use crate::concurrently::concurrently;

/// How long the Ports take to hear of a removal and act on it.
const PORTS_FOLLOW_WITHIN: Duration = Duration::from_secs(6);

pub struct RoleRemoval<'a> {
    pub session: &'a Session,
    pub cluster: &'a Label,
    pub role: &'a RoleName,
    pub wanted: Removal,
    /// The role's withdrawals of workloads and paths that are not yet done.
    pub unfinished: Vec<Withdrawal>,
}

pub struct Removed {
    /// What the role has lost, including what an earlier, unfinished command took.
    pub lost: Removal,
    pub remaining: Option<RoleAccess>,
    pub leases: EndedLeases,
}

struct EditedRoles {
    /// The withdrawals that the edit has begun.
    rows: Vec<Withdrawal>,
    /// For each removal.
    remaining: Vec<Option<RoleAccess>>,
}

/// Each removal is of another role. The results are in their order.
pub async fn remove_all(session: &Session, removals: &[RoleRemoval<'_>]) -> Result<Vec<Removed>> {
    if removals.is_empty() {
        return Ok(Vec::new());
    }
    // The leases are listed before the Ports hear of the removal and end some. An error in that is only raised after the
    // edit, since a token that may not list leases must still take the access away.
    let leases_before = concurrently(removals, RoleRemoval::list_leases).await?;
    let EditedRoles {
        mut rows,
        remaining,
    } = session
        .locked(async || edit(session, removals).await)
        .await?;

    let to_end = removals.iter().zip(remaining).zip(leases_before);
    let removed = concurrently(to_end, async |((removal, remaining), leases_before)| {
        let mut lost = Removal::default();
        let begun = removals_from(&rows, removal.cluster, removal.role);
        for row in removal.unfinished.iter().chain(&begun) {
            add_to(&mut lost, &row.what);
        }
        let leases = removal
            .end_leases(&lost, remaining.as_ref(), leases_before?)
            .await?;
        anyhow::Ok(Removed {
            lost,
            remaining,
            leases,
        })
    })
    .await
    .context("the grant is removed, but its leases may go on. Run the command again")?;

    let replaced = BTreeSet::from_iter(rows.iter().map(|row| row.what.key()));
    let unfinished = removals.iter().flat_map(|removal| &removal.unfinished);
    rows.extend(
        unfinished
            .filter(|row| !replaced.contains(&row.what.key()))
            .cloned(),
    );
    session.registry().set_stage(&rows, Stage::Done).await?;
    Ok(removed)
}

async fn edit(session: &Session, removals: &[RoleRemoval<'_>]) -> Result<EditedRoles> {
    let Session { store, token, .. } = session;
    let plans = concurrently(removals, async |removal| {
        store
            .plan_removal(token, removal.cluster, removal.role, &removal.all_wanted())
            .await
    })
    .await?;
    let withdrawn = Vec::from_iter(
        removals
            .iter()
            .zip(&plans)
            .flat_map(|(removal, plan)| removal.withdrawn_by(plan)),
    );
    let rows = session.registry().begin_withdrawing(&withdrawn).await?;
    concurrently(&plans, async |plan| store.apply_removal(token, plan).await).await?;

    let remaining = concurrently(removals, async |removal| {
        store
            .grant_under(token, removal.cluster, removal.role)
            .await
    })
    .await?;
    for (removal, remaining) in removals.iter().zip(&remaining) {
        if removal.role.is_shared() {
            removal.update_shared_grant_note(remaining.as_ref()).await?;
        }
    }
    Ok(EditedRoles { rows, remaining })
}

impl RoleRemoval<'_> {
    pub async fn run(self) -> Result<Removed> {
        let mut removed = remove_all(self.session, &[self]).await?;
        removed.pop().context("no removal was planned")
    }

    fn all_wanted(&self) -> Removal {
        let mut wanted = self.wanted.clone();
        for row in &self.unfinished {
            add_to(&mut wanted, &row.what);
        }
        wanted
    }

    /// The outer error is that of reading the role.
    async fn list_leases(&self) -> Result<Result<Vec<String>>> {
        let Session { store, token, .. } = self.session;
        let before = store.grant_under(token, self.cluster, self.role).await?;
        let wanted = self.all_wanted();
        Ok(leases::live_under(self.session, affected_paths(&wanted, before.as_ref())).await)
    }

    async fn update_shared_grant_note(&self, remaining: Option<&RoleAccess>) -> Result<()> {
        let note = remaining.map(|grant| SharedGrant {
            workloads: grant.workloads.clone(),
            paths: grant.paths.clone(),
        });
        let registry = self.session.registry();
        match registry
            .note_shared_grant(self.cluster, self.role, note.as_ref())
            .await
        {
            // A note that stays behind gives no access.
            Err(error) if error.is_unreadable() => {
                debug!(role = %self.role, "the shared grant's record cannot be read, so its note stays");
                Ok(())
            }
            noted => Ok(noted?),
        }
    }

    fn withdrawn_by(&self, plan: &RemovalPlan) -> Vec<Withdrawn> {
        let mut withdrawn = Vec::new();
        for workload in &plan.lost.workloads {
            withdrawn.push(Withdrawn::Workload {
                cluster: self.cluster.clone(),
                role: self.role.clone(),
                workload: workload.clone(),
            });
        }
        for path in &plan.lost.paths {
            let overlapping = plan
                .kept_paths
                .iter()
                .filter(|kept| covers(path, kept) || covers(kept, path));
            withdrawn.push(Withdrawn::Path {
                cluster: self.cluster.clone(),
                role: self.role.clone(),
                path: path.clone(),
                kept: overlapping.cloned().collect(),
            });
        }
        withdrawn
    }

    /// Revokes the role's tokens that may hold no lease any more, which ends their leases with them.
    async fn end_leases(
        &self,
        lost: &Removal,
        remaining: Option<&RoleAccess>,
        leases_before: Vec<String>,
    ) -> Result<EndedLeases> {
        if leases_before.is_empty() {
            return Ok(EndedLeases::default());
        }
        let Session { store, token, .. } = self.session;
        let still_gives_leases = match remaining {
            Some(grant) => leases::may_come_from(self.session, grant).await?,
            None => false,
        };
        debug!(role = %self.role, leases = leases_before.len(), still_gives_leases, "ending leases");
        let loses_all_leases = |workload: &str| {
            let has_left = lost
                .workloads
                .iter()
                .any(|pattern| wildmatch(pattern, workload));
            let is_still_admitted = remaining.is_some_and(|grant| grant.admits(workload));
            !still_gives_leases || (has_left && !is_still_admitted)
        };
        store
            .revoke_logins(token, self.cluster, self.role, loses_all_leases)
            .await?;
        // Only a Port knows which of the role's other tokens hold a lease of a path that is gone.
        if still_gives_leases && !lost.paths.is_empty() {
            sleep(PORTS_FOLLOW_WITHIN).await;
        }
        leases::wait_for_revocations(self.session, leases_before).await
    }
}

/// The withdrawals among `rows` that take a workload or a path out of that role.
pub fn removals_from(rows: &[Withdrawal], cluster: &Label, role: &RoleName) -> Vec<Withdrawal> {
    let is_removal = |row: &&Withdrawal| {
        row.what.role() == Some((cluster, role)) && !matches!(row.what, Withdrawn::Demands { .. })
    };
    rows.iter().filter(is_removal).cloned().collect()
}

/// A workload that leaves the role loses every path of it.
fn affected_paths<'a>(wanted: &'a Removal, before: Option<&'a RoleAccess>) -> BTreeSet<&'a String> {
    let mut paths = BTreeSet::from_iter(&wanted.paths);
    if let Some(before) = before
        && !wanted.workloads.is_empty()
    {
        paths.extend(&before.paths);
    }
    paths
}

fn add_to(removal: &mut Removal, what: &Withdrawn) {
    let (list, item) = match what {
        Withdrawn::Workload { workload, .. } => (&mut removal.workloads, workload),
        Withdrawn::Path { path, .. } => (&mut removal.paths, path),
        Withdrawn::Demands { .. }
        | Withdrawn::Port { .. }
        | Withdrawn::Relay { .. }
        | Withdrawn::VolumeKey { .. } => return,
    };
    if !list.contains(item) {
        list.push(item.clone());
    }
}
