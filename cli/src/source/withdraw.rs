//! Taking workloads or paths out of one role, for `source grants remove` and `source restore reapply`. The removal is
//! recorded first and marked as done last, so that a command that was stopped can be finished.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use cloudtaser_host::note;
use cloudtaser_host::output::counted;
use cloudtaser_protocol::text::printable;
use cloudtaser_protocol::{Label, RoleName, covers, wildmatch};
use cloudtaser_registry::{SharedGrant, Stage, Withdrawal, Withdrawn};
use cloudtaser_store::{CONCURRENT_READS, Granted, LeaseState, Removal, RemovalPlan, StoreError};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use super::access::Session;

/// For the Ports to hear of a removal and act on it.
const PORTS_FOLLOW_WITHIN: Duration = Duration::from_secs(6);
/// The store takes credentials back in the background.
const LEASES_END_WITHIN: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(250);

pub struct RoleRemoval<'a> {
    pub session: &'a Session,
    pub cluster: &'a Label,
    pub role: &'a RoleName,
}

pub struct Removed {
    /// With what an earlier, unfinished command took.
    pub lost: Removal,
    pub remaining: Option<Granted>,
    pub leases: EndedLeases,
}

#[derive(Default)]
pub struct EndedLeases {
    pub revoked: usize,
    /// The ids of those whose credentials the store could not take back.
    pub failed: Vec<String>,
}

impl EndedLeases {
    pub fn add(&mut self, other: Self) {
        self.revoked += other.revoked;
        self.failed.extend(other.failed);
    }

    pub fn check(&self) -> Result<()> {
        if let Some(first) = self.failed.first() {
            bail!(
                "the grant is removed, but the store could not take back the credentials of {}, so they may still work.\n  \
                 It keeps trying for some minutes. See why: bao lease revoke -sync {}",
                counted(self.failed.len(), "lease"),
                cloudtaser_protocol::text::shell_word(first)
            );
        }
        Ok(())
    }
}

impl RoleRemoval<'_> {
    /// `unfinished` are this role's rows of workloads and paths that are not yet done.
    pub async fn run(&self, mut wanted: Removal, unfinished: &[Withdrawal]) -> Result<Removed> {
        let Session { store, token, .. } = self.session;
        let mut lost = Removal::default();
        for row in unfinished {
            add_to(&mut wanted, &row.what);
            add_to(&mut lost, &row.what);
        }
        // Before the Ports hear of it and end some. A token that may not look must still take the access away.
        let before = store.grant_under(token, self.cluster, self.role).await?;
        let mut at_stake = BTreeSet::from_iter(&wanted.paths);
        if !wanted.workloads.is_empty() {
            at_stake.extend(before.iter().flat_map(|before| &before.paths));
        }
        let held = self.live_leases(at_stake).await;

        let (mut rows, remaining) = self
            .session
            .locked(async || self.edit(&wanted).await)
            .await?;
        for row in &rows {
            add_to(&mut lost, &row.what);
        }
        let end_leases = async { self.end_leases(&lost, remaining.as_ref(), held?).await };
        let leases = end_leases
            .await
            .context("the grant is removed, but its leases may go on. Run the command again")?;
        let is_replaced =
            |earlier: &&Withdrawal| rows.iter().any(|row| row.what.key() == earlier.what.key());
        rows.extend(Vec::from_iter(
            unfinished.iter().filter(|row| !is_replaced(row)).cloned(),
        ));
        self.session
            .registry()
            .set_stage(&rows, Stage::Done)
            .await?;
        Ok(Removed {
            lost,
            remaining,
            leases,
        })
    }

    async fn edit(&self, wanted: &Removal) -> Result<(Vec<Withdrawal>, Option<Granted>)> {
        let Session { store, token, .. } = self.session;
        let registry = self.session.registry();
        let plan = store
            .plan_removal(token, self.cluster, self.role, wanted)
            .await?;
        let rows = registry
            .begin_withdrawing(&self.withdrawn_by(&plan))
            .await?;
        store.apply_removal(token, &plan).await?;

        let remaining = store.grant_under(token, self.cluster, self.role).await?;
        if self.role.is_shared() {
            let note = remaining.as_ref().map(|grant| SharedGrant {
                workloads: grant.workloads.clone(),
                paths: grant.paths.clone(),
            });
            match registry
                .note_shared_grant(self.cluster, self.role, note.as_ref())
                .await
            {
                // A note that stays behind gives nothing.
                Err(error) if error.is_unreadable() => {}
                noted => noted?,
            }
        }
        Ok((rows, remaining))
    }

    fn withdrawn_by(&self, plan: &RemovalPlan) -> Vec<Withdrawn> {
        let mut all = Vec::new();
        for workload in &plan.lost.workloads {
            all.push(Withdrawn::Workload {
                cluster: self.cluster.clone(),
                role: self.role.clone(),
                workload: workload.clone(),
            });
        }
        for path in &plan.lost.paths {
            let kept = plan
                .kept_paths
                .iter()
                .filter(|kept| covers(path, kept) || covers(kept, path))
                .cloned()
                .collect();
            all.push(Withdrawn::Path {
                cluster: self.cluster.clone(),
                role: self.role.clone(),
                path: path.clone(),
                kept,
            });
        }
        all
    }

    /// Whoever holds them. The store does not say whose a lease is, so ours are those that end with our tokens.
    async fn live_leases(&self, paths: BTreeSet<&String>) -> Result<Vec<String>> {
        let Session { store, token, .. } = self.session;
        let mut ids = BTreeSet::new();
        for path in paths {
            let is_key_value = self.is_key_value(path).await?;
            if is_key_value == Some(true) {
                continue;
            }
            match store.leases_under(token, path).await {
                Err(StoreError::Denied) if is_key_value.is_none() => note!(
                    "This token sees no mount or lease of {}. If there are leases, the Ports end those that they renew.",
                    printable(path)
                ),
                found => ids.extend(found?),
            }
        }
        self.those_in(LeaseState::Live, ids.into_iter().collect())
            .await
    }

    /// Nothing, if this token cannot tell.
    async fn is_key_value(&self, path: &str) -> Result<Option<bool>> {
        match self.session.store.mount_of(&self.session.token, path).await {
            Err(StoreError::Denied) => Ok(None),
            mount => Ok(Some(mount?.kind.is_key_value())),
        }
    }

    async fn end_leases(
        &self,
        lost: &Removal,
        remaining: Option<&Granted>,
        held: Vec<String>,
    ) -> Result<EndedLeases> {
        if held.is_empty() {
            return Ok(EndedLeases::default());
        }
        let Session { store, token, .. } = self.session;
        let mut keeps_leases = remaining.is_some_and(|grant| !grant.other_policies.is_empty());
        for path in remaining.iter().flat_map(|grant| &grant.paths) {
            keeps_leases |= self.is_key_value(path).await? != Some(true);
        }
        let has_lost_all = |workload: &str| {
            let has_left = lost
                .workloads
                .iter()
                .any(|pattern| wildmatch(pattern, workload));
            !keeps_leases || has_left && !remaining.is_some_and(|grant| grant.admits(workload))
        };
        store
            .revoke_logins(token, self.cluster, self.role, has_lost_all)
            .await?;
        // Only a Port knows which of the role's other tokens hold a lease of a path that is gone.
        if keeps_leases && !lost.paths.is_empty() {
            sleep(PORTS_FOLLOW_WITHIN).await;
        }

        let live = BTreeSet::from_iter(self.those_in(LeaseState::Live, held.clone()).await?);
        let mut ending = Vec::from_iter(held.into_iter().filter(|id| !live.contains(id)));
        let count = ending.len();
        let started = Instant::now();
        while !ending.is_empty() && started.elapsed() < LEASES_END_WITHIN {
            sleep(POLL).await;
            ending = self.those_in(LeaseState::Ending, ending).await?;
        }
        Ok(EndedLeases {
            revoked: count - ending.len(),
            failed: ending,
        })
    }

    async fn those_in(&self, state: LeaseState, ids: Vec<String>) -> Result<Vec<String>> {
        let look_up = async |id: String| {
            let found = self
                .session
                .store
                .lease_state(&self.session.token, &id)
                .await?;
            anyhow::Ok((found == state).then_some(id))
        };
        let found: Vec<_> = stream::iter(ids)
            .map(look_up)
            .buffered(CONCURRENT_READS)
            .try_collect()
            .await?;
        Ok(found.into_iter().flatten().collect())
    }
}

fn add_to(removal: &mut Removal, what: &Withdrawn) {
    let (list, item) = match what {
        Withdrawn::Workload { workload, .. } => (&mut removal.workloads, workload),
        Withdrawn::Path { path, .. } => (&mut removal.paths, path),
        Withdrawn::Demands { .. } | Withdrawn::Port { .. } | Withdrawn::Relay { .. } => return,
    };
    if !list.contains(item) {
        list.push(item.clone());
    }
}

/// Of these rows, the ones that take a workload or a path out of that role.
pub fn removals_from(rows: &[Withdrawal], cluster: &Label, role: &RoleName) -> Vec<Withdrawal> {
    let is_removal = |row: &&Withdrawal| {
        row.what.role() == Some((cluster, role)) && !matches!(row.what, Withdrawn::Demands { .. })
    };
    rows.iter().filter(is_removal).cloned().collect()
}
