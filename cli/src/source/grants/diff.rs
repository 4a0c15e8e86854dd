//! Compares one role in the store with what the files say of it. Nothing here reads or writes the store.
//!
//! An owner *owns* what its file named before the store had it, and what it names that another owner owns. The rest was
//! made by hand or by another tool. Only what the owner alone owns is ever pruned. The owners of one command count as one.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use cloudtaser_protocol::Label;
use cloudtaser_registry::{Owned, Owners, RoleId, Stage, Withdrawal, Withdrawn};
use cloudtaser_store::{Demands, Grant, Removal, RoleAccess, TOKEN_PERIOD_SECONDS};

use super::file::DeclaredRole;
use super::ownership::{share_out, together};

#[derive(Clone, Copy)]
pub struct Intent<'a> {
    pub owners: &'a BTreeSet<Label>,
    pub prunes: bool,
    /// Whether the owner takes over all that has no owner in the roles that its files name.
    pub adopts: bool,
}

/// What the store and the registry have of one role.
#[derive(Default)]
pub struct StoredRole {
    pub access: Option<RoleAccess>,
    pub owners: Owners,
    pub withdrawals: Vec<Withdrawal>,
}

pub struct RoleDiff<'a> {
    pub id: RoleId,
    pub declared: Option<&'a DeclaredRole>,
    workloads: ListDiff,
    paths: ListDiff,
    old_demands: Demands,
    demands: Demands,
    old_token_period: u64,
    token_period: Option<u64>,
    /// Policies and demands that someone else has given a role which this owner made.
    strange_settings: Vec<String>,
    /// A command was stopped, and the Ports still refuse something that the file grants.
    has_row_to_settle: bool,
    prunes: bool,
    has_new_owners: bool,
    /// This is recorded before the store is changed, so that a stopped run has made nothing without an owner.
    pub owners_meanwhile: Owners,
    pub new_owners: Owners,
    /// What the files have dropped and another owner keeps, as lines.
    kept_by_others: Vec<String>,
    pub withdrawals: Vec<Withdrawal>,
}

/// A role's workloads, or its paths.
struct ListDiff {
    added: BTreeSet<String>,
    /// The owner alone owns these, and no longer names them. Some may have left the store already.
    stale: BTreeSet<String>,
    stored: BTreeSet<String>,
    /// In the store without an owner, and named by the file.
    unowned: BTreeSet<String>,
    /// In the store without an owner, and not named by the file.
    strange: BTreeSet<String>,
    adopted: BTreeSet<String>,
    /// Those that the owner names and owns.
    owned: BTreeSet<String>,
}

impl<'a> RoleDiff<'a> {
    pub fn new(
        id: RoleId,
        declared: Option<&'a DeclaredRole>,
        stored: StoredRole,
        intent: Intent<'_>,
    ) -> Result<Self> {
        let StoredRole {
            access,
            owners,
            withdrawals,
        } = stored;
        let (old_owners, owners): (Owners, Owners) = owners
            .into_iter()
            .partition(|(owner, _)| intent.owners.contains(owner));
        let access = access.unwrap_or_default();
        let old_owned = together(&old_owners);
        let wanted = declared.cloned().unwrap_or_default();
        let adopts = intent.adopts && declared.is_some();
        check_owners_agree(&id, &wanted, &owners)?;

        let others = |list: fn(&Owned) -> &BTreeSet<String>| {
            owners.values().flat_map(list).cloned().collect()
        };
        let mut workloads = ListDiff::new(
            &wanted.workloads(),
            &access.workloads,
            &old_owned.workloads,
            &others(|owned| &owned.workloads),
            adopts,
        );
        let mut paths = ListDiff::new(
            &wanted.path_texts(),
            &access.paths,
            &old_owned.paths,
            &others(|owned| &owned.paths),
            adopts,
        );
        // A role goes with its last workload or path, and would take with it what others have added.
        let others_have_paths = paths.keeps_any() || !access.other_policies.is_empty();
        match (workloads.keeps_any(), others_have_paths) {
            (true, false) if declared.is_none() => paths.stale.clear(),
            (false, true) if declared.is_none() => workloads.stale.clear(),
            _ => {}
        }

        let settings = Settings {
            stored: &access,
            old_owned: &old_owned,
            others: &owners,
            adopts,
        };
        let (demands, token_period) = match declared {
            Some(declared) => (
                settings.demands(&declared.demands),
                settings.token_period(declared.token_period),
            ),
            None => (access.demands.clone(), None),
        };
        let mut strange_settings = Vec::from_iter(
            access
                .other_policies
                .iter()
                .map(|name| format!("the policy {name}")),
        );
        if demands != wanted.demands && owners.is_empty() {
            strange_settings.push(format!("only if {demands}"));
        }
        strange_settings.extend(access.extras.iter().cloned());
        if token_period.is_none() && ![0, TOKEN_PERIOD_SECONDS].contains(&access.token_period) {
            strange_settings.push(format!("token period: {} s", access.token_period));
        }
        strange_settings.extend(crossed_pairs(&wanted, &owners));

        let mut new_owned = Owned {
            workloads: workloads.owned.clone(),
            paths: paths.owned.clone(),
            demands: settings.owned_demands(&wanted.demands),
            token_period: settings.owned_token_period(wanted.token_period),
        };
        let mut owned_meanwhile = new_owned.clone();
        owned_meanwhile
            .workloads
            .extend(workloads.stale.iter().cloned());
        owned_meanwhile.paths.extend(paths.stale.iter().cloned());
        if !intent.prunes {
            new_owned = owned_meanwhile.clone();
        }
        // Settings that the role is about to lose stay the owner's until it has lost them.
        owned_meanwhile.demands.require_enforced |=
            access.demands.require_enforced && !demands.require_enforced;
        if demands.images.is_empty() {
            owned_meanwhile.demands.images = access.demands.images.clone();
        }
        if wanted.token_period.is_none() && token_period.is_some() {
            owned_meanwhile.token_period = Some(access.token_period);
        }
        let new_owners = share_out(&new_owned, &wanted.by_owner, &old_owners);
        Ok(Self {
            id,
            declared,
            has_row_to_settle: withdrawals
                .iter()
                .any(|row| stands_in_the_way(row, &wanted, &demands)),
            workloads,
            paths,
            old_demands: access.demands,
            demands,
            old_token_period: access.token_period,
            token_period,
            strange_settings,
            prunes: intent.prunes,
            has_new_owners: new_owners
                .iter()
                .any(|(owner, new)| *new != old_owners.get(owner).cloned().unwrap_or_default()),
            owners_meanwhile: share_out(&owned_meanwhile, &wanted.by_owner, &old_owners),
            new_owners,
            kept_by_others: kept_by_others(&old_owned, &wanted, &owners),
            withdrawals,
        })
    }

    /// The grant to write, if the store lacks any of it.
    pub fn grant(&self) -> Option<Grant<'_>> {
        let declared = self.declared?;
        let is_needed = !self.workloads.added.is_empty()
            || !self.paths.added.is_empty()
            || self.demands != self.old_demands
            || self.new_token_period().is_some()
            || self.has_row_to_settle;
        if !is_needed {
            return None;
        }
        Some(Grant {
            cluster: &self.id.cluster,
            grantees: &declared.grantees,
            role: &self.id.role,
            paths: &declared.paths,
            demands: &self.demands,
            replaces_demands: self.demands != self.old_demands,
            token_period: self.token_period,
        })
    }

    pub fn removal(&self) -> Removal {
        if !self.prunes {
            return Removal::default();
        }
        Removal {
            workloads: self.workloads.stale.iter().cloned().collect(),
            paths: self.paths.stale.iter().cloned().collect(),
        }
    }

    /// The grant usually comes first, so that a workload whose path is replaced is never without one. It comes second
    /// where a newcomer would meanwhile get what is about to go, or the other way round.
    pub fn removes_first(&self) -> bool {
        let changes_demands = self.demands != self.old_demands;
        let exposes_old_paths =
            !self.paths.stale.is_empty() && (changes_demands || !self.workloads.added.is_empty());
        let favours_old_workloads =
            !self.workloads.stale.is_empty() && (changes_demands || !self.paths.added.is_empty());
        exposes_old_paths || favours_old_workloads
    }

    pub fn has_work(&self) -> bool {
        self.changes_the_role() || self.has_new_owners
    }

    pub fn changes_the_role(&self) -> bool {
        self.grant().is_some() || !self.removal().is_empty()
    }

    pub fn grants_again(&self, row: &Withdrawal) -> bool {
        self.declared
            .is_some_and(|declared| stands_in_the_way(row, declared, &self.demands))
    }

    pub fn added_paths(&self) -> &BTreeSet<String> {
        &self.paths.added
    }

    /// Whether the file names something that `--prune` would leave, because the store had it first.
    pub fn names_unowned(&self) -> bool {
        !self.paths.unowned.is_empty()
            || (!self.workloads.unowned.is_empty() && self.paths.owned.is_empty())
    }

    /// Whether there is something that only `--prune` would take away.
    pub fn is_left_stale(&self) -> bool {
        !self.prunes
            && (self.workloads.leaving().next().is_some() || self.paths.leaving().next().is_some())
    }

    /// Whether someone has added to a role that this owner made.
    pub fn has_strange_parts(&self) -> bool {
        let has_any = !self.workloads.strange.is_empty()
            || !self.paths.strange.is_empty()
            || !self.strange_settings.is_empty();
        has_any && !self.workloads.owned.is_empty()
    }

    pub fn has_drifted(&self) -> bool {
        self.changes_the_role() || self.is_left_stale() || self.has_strange_parts()
    }

    /// One for each difference. A line may hold text from the store.
    pub fn lines(&self) -> Vec<String> {
        let stale_note = if self.prunes {
            ""
        } else {
            "  (stays without --prune)"
        };
        let mut lines = Vec::new();
        for (noun, list) in [("workload", &self.workloads), ("path", &self.paths)] {
            lines.extend(list.added.iter().map(|item| format!("+ {noun} {item}")));
            lines.extend(
                list.adopted
                    .iter()
                    .map(|item| format!("= {noun} {item}  (adopted)")),
            );
            lines.extend(
                list.leaving()
                    .map(|item| format!("- {noun} {item}{stale_note}")),
            );
        }
        lines.extend(self.kept_by_others.iter().cloned());
        if self.workloads.stored.is_empty() && self.demands != self.old_demands {
            lines.push(format!("+ only if: {}", self.demands));
        } else if self.demands != self.old_demands {
            lines.push(format!(
                "~ only if: {} (was: {})",
                or_always(&self.demands),
                or_always(&self.old_demands)
            ));
        }
        if let Some(seconds) = self.new_token_period() {
            lines.push(format!("~ token period: {seconds} s"));
        }
        if self.has_strange_parts() {
            let workloads = self
                .workloads
                .strange
                .iter()
                .map(|item| format!("workload {item}"));
            let paths = self.paths.strange.iter().map(|item| format!("path {item}"));
            let parts = workloads
                .chain(paths)
                .chain(self.strange_settings.iter().cloned());
            lines.extend(parts.map(|part| format!("! {part}  (from no file)")));
        }
        if lines.is_empty() && self.changes_the_role() {
            lines.push(
                "~ the records of a command that was stopped, or of a removal by hand".into(),
            );
        }
        lines
    }

    fn new_token_period(&self) -> Option<u64> {
        self.token_period
            .filter(|seconds| *seconds != self.old_token_period)
    }
}

impl ListDiff {
    fn new(
        named: &BTreeSet<String>,
        stored: &[String],
        old_owned: &BTreeSet<String>,
        others: &BTreeSet<String>,
        adopts: bool,
    ) -> Self {
        let stored = BTreeSet::from_iter(stored.iter().cloned());
        let mut ownerless = &(&stored - old_owned) - others;
        let adopted = if adopts {
            std::mem::take(&mut ownerless)
        } else {
            BTreeSet::new()
        };
        Self {
            added: named - &stored,
            stale: &(&(old_owned | &adopted) - named) - others,
            unowned: &ownerless & named,
            strange: &ownerless - named,
            owned: named - &ownerless,
            adopted,
            stored,
        }
    }

    fn leaving(&self) -> impl Iterator<Item = &String> {
        self.stale.intersection(&self.stored)
    }

    fn keeps_any(&self) -> bool {
        !self.stored.is_subset(&self.stale)
    }
}

/// A role has one set of demands and one token period. A file may tighten any, and loosens only what its owner has set.
struct Settings<'a> {
    stored: &'a RoleAccess,
    old_owned: &'a Owned,
    others: &'a Owners,
    adopts: bool,
}

impl Settings<'_> {
    fn demands(&self, wanted: &Demands) -> Demands {
        let stored = &self.stored.demands;
        let mut demands = wanted.clone();
        demands.require_enforced |= stored.require_enforced && !self.owns_enforcement();
        if demands.images.is_empty() && !self.owns_images() {
            demands.images = stored.images.clone();
        }
        for other in self.others.values() {
            demands.require_enforced |= other.demands.require_enforced;
            if demands.images.is_empty() {
                demands.images = other.demands.images.clone();
            }
        }
        demands
    }

    fn owned_demands(&self, wanted: &Demands) -> Demands {
        let stored = &self.stored.demands;
        let mut owned = wanted.clone();
        let others_demand =
            |has: &dyn Fn(&Demands) -> bool| self.others.values().any(|other| has(&other.demands));
        if stored.require_enforced
            && !self.owns_enforcement()
            && !others_demand(&|demands| demands.require_enforced)
        {
            owned.require_enforced = false;
        }
        if stored.images == wanted.images
            && !self.owns_images()
            && !others_demand(&|demands| !demands.images.is_empty())
        {
            owned.images.clear();
        }
        owned
    }

    fn token_period(&self, wanted: Option<u64>) -> Option<u64> {
        let of_others = self.others.values().find_map(|other| other.token_period);
        let must_go_back =
            self.owns_token_period() && self.stored.token_period != TOKEN_PERIOD_SECONDS;
        match wanted.or(of_others) {
            None if must_go_back => Some(TOKEN_PERIOD_SECONDS),
            chosen => chosen,
        }
    }

    fn owned_token_period(&self, wanted: Option<u64>) -> Option<u64> {
        let was_set_by_hand = wanted == Some(self.stored.token_period)
            && !self.owns_token_period()
            && self.others.is_empty();
        if was_set_by_hand { None } else { wanted }
    }

    fn owns_enforcement(&self) -> bool {
        self.adopts || self.old_owned.demands.require_enforced
    }

    fn owns_images(&self) -> bool {
        self.adopts || self.old_owned.demands.images == self.stored.demands.images
    }

    fn owns_token_period(&self) -> bool {
        self.adopts || self.old_owned.token_period == Some(self.stored.token_period)
    }
}

/// Otherwise each owner's run would undo the other's.
fn check_owners_agree(id: &RoleId, wanted: &DeclaredRole, others: &Owners) -> Result<()> {
    for (other, owned) in others {
        let ours = &wanted.demands.images;
        let theirs = &owned.demands.images;
        let images_agree = ours.is_empty() || theirs.is_empty() || ours == theirs;
        let periods_agree = wanted
            .token_period
            .zip(owned.token_period)
            .is_none_or(|(ours, theirs)| ours == theirs);
        ensure!(
            images_agree && periods_agree,
            "{}: the owner {other} gives the role {} other images or another token_period. Set them in one file only, \
             or use another `role`",
            wanted.place,
            id.role
        );
    }
    Ok(())
}

/// Where owners share a role, a workload of the files also gets the paths that another owner gives to others.
fn crossed_pairs(wanted: &DeclaredRole, others: &Owners) -> Vec<String> {
    let named_paths = wanted.path_texts();
    let all_others = together(others);
    let mut pairs = Vec::new();
    for workload in wanted.workloads() {
        let is_given = |path: &String| {
            let mut owners = others.values();
            owners.any(|owned| owned.workloads.contains(&workload) && owned.paths.contains(path))
        };
        let unnamed = all_others.paths.difference(&named_paths);
        for path in unnamed.filter(|path| !is_given(path)) {
            pairs.push(format!("{workload} reads {path}, since it shares the role"));
        }
    }
    pairs
}

fn kept_by_others(old_owned: &Owned, wanted: &DeclaredRole, others: &Owners) -> Vec<String> {
    let dropped = &old_owned.paths - &wanted.path_texts();
    let mut lines = Vec::new();
    for (other, owned) in others {
        for path in dropped.intersection(&owned.paths) {
            lines.push(format!("= path {path}  (stays for the owner {other})"));
        }
    }
    lines
}

fn stands_in_the_way(row: &Withdrawal, wanted: &DeclaredRole, new_demands: &Demands) -> bool {
    match &row.what {
        _ if row.stage == Stage::Lifted => false,
        Withdrawn::Workload { workload, .. } => wanted.workloads().contains(workload),
        Withdrawn::Path { path, .. } => wanted.paths.iter().any(|named| named.as_str() == path),
        Withdrawn::Demands { demands, .. } => row.stage == Stage::Begun && demands == new_demands,
        Withdrawn::Port { .. } | Withdrawn::Relay { .. } | Withdrawn::VolumeKey { .. } => false,
    }
}

fn or_always(demands: &Demands) -> String {
    if *demands == Demands::default() {
        "no demand".into()
    } else {
        demands.to_string()
    }
}

#[cfg(test)]
mod tests;
