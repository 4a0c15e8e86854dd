//! Makes grants, for `source grant`, `grants apply` and `apply-plan`. A grant can give more than it names, so the
//! administrator first sees its side effects and agrees to them.

use anyhow::{Context, Result, bail, ensure};
use cloudtaser_host::note;
use cloudtaser_protocol::call::Operation;
use cloudtaser_protocol::text::{printable, shell_word};
use cloudtaser_protocol::transit::operation_paths;
use cloudtaser_protocol::{PathPattern, RoleName, Workload, is_pattern};
use cloudtaser_registry::{RoleId, SharedGrant, Stage, Withdrawal, Withdrawn, with_lock};
use cloudtaser_store::{
    Demands, Grant, GrantPlan, Mount, PathKind, ReadError, Removal, SideEffect, StoreError,
};
use tracing::debug;

use super::access::{Session, say_waiting_for_lock};
use super::login_method::LoginMethod;
use super::transit_keys;
use crate::concurrently::concurrently;
use crate::confirm::confirmed;

/// The side effects that the administrator has agreed to.
pub enum Consent {
    Any,
    Only(Vec<String>),
}

impl Consent {
    /// Shows the side effects, if there are any, and asks.
    pub fn ask(side_effects: Vec<String>, yes: bool) -> Result<Self> {
        if !side_effects.is_empty() {
            show_side_effects(&side_effects);
            ensure!(
                yes || confirmed("give that too")?,
                "nothing was granted.\n  To give only what you named, use another --role. To give that too, pass --yes."
            );
        }
        if yes {
            Ok(Self::Any)
        } else {
            Ok(Self::Only(side_effects))
        }
    }

    fn check(&self, side_effects: &[String]) -> Result<()> {
        if let Self::Only(agreed) = self
            && let Some(new) = side_effects.iter().find(|effect| !agreed.contains(effect))
        {
            bail!(
                "the role has changed meanwhile, and now {}. Nothing was granted. Run the command again",
                printable(new)
            );
        }
        Ok(())
    }
}

pub fn show_side_effects(side_effects: &[String]) {
    note!("This gives more than it names:");
    for effect in side_effects {
        note!("  {}", printable(effect));
    }
}

/// What the grant would give without naming it, as sentences.
pub async fn side_effects(
    session: &Session,
    method: &LoginMethod,
    grant: &Grant<'_>,
) -> Result<Vec<String>> {
    side_effects_after(session, method, grant, &Removal::default()).await
}

/// As [`side_effects`], for a role that first loses `removal`.
pub async fn side_effects_after(
    session: &Session,
    method: &LoginMethod,
    grant: &Grant<'_>,
    removal: &Removal,
) -> Result<Vec<String>> {
    let mut plan = plan_grant(session, method, grant).await?;
    for role in plan.before.iter_mut().chain([&mut plan.after]) {
        role.workloads
            .retain(|workload| !removal.workloads.contains(workload));
        role.paths.retain(|path| !removal.paths.contains(path));
    }
    describe_side_effects(session, method, grant, &plan).await
}

pub async fn apply(
    session: &Session,
    method: &LoginMethod,
    grant: &Grant<'_>,
    consent: &Consent,
) -> Result<GrantPlan> {
    let mut plans = apply_all(session, method, std::slice::from_ref(grant), consent).await?;
    plans.pop().context("no grant was planned")
}

/// Writes grants of different roles. It plans them again under the lock, since another command may have come first.
pub async fn apply_all(
    session: &Session,
    method: &LoginMethod,
    grants: &[Grant<'_>],
    consent: &Consent,
) -> Result<Vec<GrantPlan>> {
    let Session { store, token, .. } = session;
    let plan_and_check = async |grant: &Grant<'_>| {
        let plan = plan_grant(session, method, grant).await?;
        consent.check(&describe_side_effects(session, method, grant, &plan).await?)?;
        anyhow::Ok(plan)
    };
    let plan_and_write = async || {
        let plans = concurrently(grants, plan_and_check).await?;
        match method {
            LoginMethod::Port(_) => apply_and_record(session, grants, &plans).await?,
            LoginMethod::Direct(_) => write_plans(session, &plans).await?,
        }
        Ok(plans)
    };
    match method {
        LoginMethod::Port(_) => session.locked(plan_and_write).await,
        // Direct mode has no registry, so its lock is elsewhere.
        LoginMethod::Direct(_) => {
            let take = async |held_for| Ok(store.try_direct_lock(token, held_for).await?);
            let release = async |lock| store.release_direct_lock(token, lock).await;
            with_lock(take, release, say_waiting_for_lock, plan_and_write).await
        }
    }
}

/// Refuses a path that no workload could ever use. Returns the path's mount, if the token can see it.
pub async fn check_mount(session: &Session, path: &PathPattern) -> Result<Option<Mount>> {
    let mount = match session.store.mount_of(&session.token, path.as_str()).await {
        Ok(mount) => mount,
        // The mount may come later, and a token that only manages policies cannot see it.
        Err(StoreError::Denied) => {
            note!("This token sees no mount that holds {path}. Check it with: bao secrets list");
            if Operation::suggested_by(path.as_str()).is_some() {
                note!(
                    "So it is only granted for reading. If it is a PKI role, grant it again once its engine is mounted."
                );
            }
            if operation_paths(path.as_str()).is_some() {
                note!(
                    "So it is only granted for reading. If it is a Transit key, run `bao secrets enable transit`, and grant it again."
                );
            }
            return Ok(None);
        }
        Err(error) => return Err(error.into()),
    };
    match mount.kind_of(path.as_str()) {
        Ok(PathKind::Certificate(_)) => check_role_gives_no_leases(session, &mount, path).await?,
        Ok(PathKind::TransitKey) => transit_keys::check(session, path).await?,
        Ok(_) => {}
        Err(ReadError::Unusable { cause, next_step }) => {
            bail!("{path} was not granted: {cause}.\n  {next_step}")
        }
        Err(error) => bail!("{path} was not granted: {error}"),
    }
    Ok(Some(mount))
}

async fn check_role_gives_no_leases(
    session: &Session,
    mount: &Mount,
    path: &PathPattern,
) -> Result<()> {
    let role = path.as_str().rsplit('/').next().unwrap_or_default();
    ensure!(
        is_pattern(role)
            || !session
                .store
                .role_generates_leases(&session.token, &mount.path, role)
                .await?,
        "{path} was not granted: its role has generate_lease, so the store would revoke each certificate with its login.\n  \
         Run: bao patch {} generate_lease=false",
        shell_word(&format!("{}roles/{role}", mount.path))
    );
    Ok(())
}

async fn plan_grant(
    session: &Session,
    method: &LoginMethod,
    grant: &Grant<'_>,
) -> Result<GrantPlan> {
    let Session { store, token, .. } = session;
    Ok(match method {
        LoginMethod::Port(_) => store.plan_grant(token, grant).await?,
        LoginMethod::Direct(mount) => store.plan_direct_grant(token, mount, grant).await?,
    })
}

async fn describe_side_effects(
    session: &Session,
    method: &LoginMethod,
    grant: &Grant<'_>,
    plan: &GrantPlan,
) -> Result<Vec<String>> {
    let mut side_effects = Vec::new();
    for effect in plan.side_effects(grant) {
        side_effects.push(describe_side_effect(effect, grant.role));
    }
    if matches!(method, LoginMethod::Port(_)) && grant.role.is_shared() {
        for workload in grant
            .grantees
            .iter()
            .filter_map(|grantees| grantees.single_workload())
        {
            side_effects.extend(bypassed_demands(session, grant, plan, &workload).await?);
        }
    }
    debug!(role = %grant.role, is_new = plan.before.is_none(), side_effects = side_effects.len(), "planned a grant");
    Ok(side_effects)
}

fn describe_side_effect(effect: SideEffect, role: &RoleName) -> String {
    match effect {
        SideEffect::PathForNewcomer { workload, path } => {
            format!("{workload} would also read {path}, which the role {role} has")
        }
        SideEffect::PolicyForNewcomer { workload, policy } => {
            format!("{workload} would also read whatever the policy {policy} allows")
        }
        SideEffect::PathForMember { workload, path } => {
            format!("{workload}, which shares the role {role}, would also read {path}")
        }
        SideEffect::PathForImages { path } => {
            format!(
                "containers that the role refused so far would also read {path}, which the role {role} has"
            )
        }
        SideEffect::ImagesForMember { workload } => {
            format!(
                "{workload}, which shares the role {role}, could also use containers that the role refused so far"
            )
        }
    }
}

/// Says so if a shared role would let a workload read a path on easier terms than its own role does. A Port's refusal
/// can suggest such a grant, since the Port cannot know all that the workload's own role demands.
async fn bypassed_demands(
    session: &Session,
    grant: &Grant<'_>,
    plan: &GrantPlan,
    workload: &Workload,
) -> Result<Option<String>> {
    let own_role = workload.default_role();
    let Some(own) = session
        .store
        .grant_under(&session.token, grant.cluster, &own_role)
        .await?
    else {
        return Ok(None);
    };
    let shares_a_path = grant.paths.iter().any(|path| own.may_read(path.as_str()));
    if !shares_a_path || !drops_a_demand(&own.demands, &plan.after.demands) {
        return Ok(None);
    }
    Ok(Some(format!(
        "{workload} would read without what its own role demands ({})",
        own.demands
    )))
}

fn drops_a_demand(own: &Demands, new: &Demands) -> bool {
    let drops_enforcement = own.require_enforced && !new.require_enforced;
    let drops_images = !own.images.is_empty() && new.images.is_empty();
    drops_enforcement || drops_images
}

/// Writes the grants, and keeps the registry's withdrawals in step: new demands take access away, and a grant lifts
/// earlier withdrawals of what it gives.
async fn apply_and_record(
    session: &Session,
    grants: &[Grant<'_>],
    plans: &[GrantPlan],
) -> Result<()> {
    for path in grants.iter().flat_map(|grant| grant.paths) {
        transit_keys::make_if_missing(session, path).await?;
    }
    let registry = session.registry();
    let roles = Vec::from_iter(
        grants
            .iter()
            .map(|grant| RoleId::new(grant.cluster, grant.role)),
    );
    let withdrawals = registry.withdrawals_from(&roles).await?;
    let mut rows = RowChanges::default();
    for ((grant, plan), role) in grants.iter().zip(plans).zip(&roles) {
        let earlier = withdrawals.get(role).map(Vec::as_slice).unwrap_or_default();
        check_not_reopened(earlier)?;
        rows.add(grant, plan, earlier);
    }
    // The Ports find a shared role by its note in the registry. The note gives no access, so it is written first, and
    // no role is ever without one.
    for (grant, plan) in grants.iter().zip(plans) {
        if grant.role.is_shared() {
            let note = SharedGrant {
                workloads: plan.after.workloads.clone(),
                paths: plan.after.paths.clone(),
            };
            registry
                .note_shared_grant(grant.cluster, grant.role, Some(&note))
                .await?;
        }
    }
    rows.to_finish
        .extend(registry.begin_withdrawing(&rows.to_begin).await?);
    write_plans(session, plans).await?;
    registry.set_stage(&rows.to_finish, Stage::Done).await?;
    Ok(registry.lift(&rows.to_lift).await?)
}

async fn write_plans(session: &Session, plans: &[GrantPlan]) -> Result<()> {
    concurrently(plans, async |plan| {
        session.store.apply_grant(&session.token, plan).await
    })
    .await?;
    Ok(())
}

pub fn check_not_reopened(withdrawals: &[Withdrawal]) -> Result<()> {
    if let Some(row) = withdrawals.iter().find(|row| row.stage == Stage::Reopened) {
        bail!(
            "the store was restored, and has lost {}. Nothing was granted, since the role is not what it should be.\n  \
             First, on a Port's host: cloudtaser-cli source restore reapply",
            printable(&row.what.to_string())
        );
    }
    Ok(())
}

/// What some grants mean for the rows of withdrawals.
#[derive(Default)]
struct RowChanges {
    to_begin: Vec<Withdrawn>,
    to_finish: Vec<Withdrawal>,
    to_lift: Vec<Withdrawn>,
}

impl RowChanges {
    fn add(&mut self, grant: &Grant<'_>, plan: &GrantPlan, earlier: &[Withdrawal]) {
        let demands = Withdrawn::Demands {
            cluster: grant.cluster.clone(),
            role: grant.role.clone(),
            demands: plan.after.demands.clone(),
        };
        let records_demands = match &plan.before {
            Some(before) => before.demands != plan.after.demands,
            // A backup may hold an earlier role of this name, which demanded less.
            None => !earlier.is_empty() && plan.after.demands != Demands::default(),
        };
        if records_demands {
            debug!(role = %grant.role, "recording the role's new demands as a withdrawal");
            self.to_begin.push(demands);
        } else if plan.before.is_some() {
            // An earlier run of the same command may have stopped before it marked its row as done.
            self.to_finish
                .extend(earlier.iter().filter(|row| row.what == demands).cloned());
        } else {
            self.to_lift.push(demands);
        }
        self.to_lift.extend(withdrawals_undone_by(grant));
    }
}

fn withdrawals_undone_by(grant: &Grant<'_>) -> Vec<Withdrawn> {
    let mut undone = Vec::new();
    for workload in grant.workloads() {
        undone.push(Withdrawn::Workload {
            cluster: grant.cluster.clone(),
            role: grant.role.clone(),
            workload,
        });
    }
    for path in grant.paths {
        undone.push(Withdrawn::Path {
            cluster: grant.cluster.clone(),
            role: grant.role.clone(),
            path: path.to_string(),
            kept: Vec::new(),
        });
    }
    undone
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn consent_covers_only_the_side_effects_that_were_shown() {
        let shown = Consent::Only(vec!["a".into()]);
        assert!(shown.check(&["a".into()]).is_ok());
        assert!(shown.check(&["a".into(), "b".into()]).is_err());
        assert!(Consent::Any.check(&["b".into()]).is_ok());
    }

    #[test]
    fn leaving_out_either_demand_counts_as_dropping_one() {
        let none = Demands::default();
        let enforced = Demands {
            require_enforced: true,
            images: Vec::new(),
        };
        let image = Demands {
            require_enforced: false,
            images: vec!["web:4".into()],
        };
        assert!(drops_a_demand(&enforced, &image));
        assert!(drops_a_demand(&image, &enforced));
        assert!(!drops_a_demand(&enforced, &enforced));
        assert!(!drops_a_demand(&none, &image));
    }
}
