//! `source grants apply`: checks all the files against the store, and then changes the roles in batches.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use cloudtaser_host::output::counted;
use cloudtaser_host::{note, say};
use cloudtaser_protocol::text::printable;
use cloudtaser_protocol::{Label, PathPattern};
use cloudtaser_registry::{Owners, RoleId, Withdrawal};
use indicatif::ProgressBar;

use super::diff::{Intent, RoleDiff, StoredRole};
use super::file::{self, DeclaredRoles};
use crate::concurrently::concurrently;
use crate::progress;
use crate::source::access::Session;
use crate::source::grant::warn_if_absent;
use crate::source::granting::{self, Consent, check_mount, check_not_reopened};
use crate::source::host::Host;
use crate::source::leases::EndedLeases;
use crate::source::login_method::LoginMethod;
use crate::source::withdraw::{RoleRemoval, removals_from, remove_all};

/// A batch has to fit into one turn at the registry's lock, also over a slow link.
const ROLES_IN_A_BATCH: usize = 100;
/// Their notes are written one after another.
const SHARED_ROLES_IN_A_BATCH: usize = 10;
/// Each absent path costs a search of its folder, for what was meant.
const MAX_PATHS_TO_LOOK_FOR: usize = 100;

#[derive(clap::Args)]
pub struct Arguments {
    /// Grants files. Name all the files of an owner together
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Only show the differences. Exits with 1 if there are any
    #[arg(long)]
    dry_run: bool,
    /// Take away what a file's owner made and its files no longer name, and revoke the leases of that
    #[arg(long)]
    prune: bool,
    /// Make the owner that of all which was granted by hand under the files' roles, so that --prune can take it away
    #[arg(long)]
    adopt: bool,
    /// Do not ask where a role that others share makes this give more than it names
    #[arg(long, short)]
    yes: bool,
}

struct Run<'a> {
    session: &'a Session,
    intent: Intent<'a>,
    declared: &'a DeclaredRoles,
    methods: &'a BTreeMap<Label, LoginMethod>,
}

pub async fn run(host: &Host, session: &Session, arguments: &Arguments) -> Result<()> {
    let files = file::load(&arguments.files)?;
    let mut methods = BTreeMap::new();
    for (id, role) in &files.roles {
        if !methods.contains_key(&id.cluster) {
            let method = LoginMethod::through_port(host, session, &id.cluster).await;
            methods.insert(
                id.cluster.clone(),
                method.with_context(|| role.place.clone())?,
            );
        }
    }
    let run = Run {
        session,
        intent: Intent {
            owners: &files.owners,
            prunes: arguments.prune,
            adopts: arguments.adopt,
        },
        declared: &files.roles,
        methods: &methods,
    };
    let diffs = run.compare_all().await?;
    let side_effects = run.check(&diffs).await?;
    diffs.iter().for_each(show);
    explain_what_stays(&diffs);

    if arguments.dry_run {
        if !side_effects.is_empty() {
            granting::show_side_effects(&side_effects);
        }
        let drifted = diffs.iter().filter(|diff| diff.has_drifted()).count();
        ensure!(
            drifted == 0,
            "the store differs from the files in {}. Nothing was changed",
            counted(drifted, "role")
        );
        say!(
            "The store matches the files, in {}.",
            counted(diffs.len(), "role")
        );
        return Ok(());
    }
    let consent = Consent::ask(side_effects, arguments.yes)?;
    let leases = run
        .apply(&diffs, &consent)
        .await
        .context("some roles may have been changed. Mend this, and run the command again")?;
    let changed = diffs.iter().filter(|diff| diff.changes_the_role()).count();
    say!(
        "Changed {} of {}, and revoked {}.",
        changed,
        counted(diffs.len(), "role"),
        counted(leases.revoked, "lease")
    );
    leases.check_all_revoked()
}

impl<'a> Run<'a> {
    /// The roles that the files name, and those that their owners have made anything in.
    async fn compare_all(&self) -> Result<Vec<RoleDiff<'a>>> {
        let owners = self.session.registry().all_owners().await?;
        let owned = owners.iter().filter(|(_, owners)| {
            owners
                .keys()
                .any(|owner| self.intent.owners.contains(owner))
        });
        let roles =
            BTreeSet::from_iter(owned.map(|(id, _)| id).chain(self.declared.keys()).cloned());
        let roles = Vec::from_iter(roles);
        self.compare(&roles, owners, &progress::bar("Comparing", roles.len()))
            .await
    }

    async fn compare(
        &self,
        roles: &[RoleId],
        mut owners: BTreeMap<RoleId, Owners>,
        progress: &ProgressBar,
    ) -> Result<Vec<RoleDiff<'a>>> {
        let Session { store, token, .. } = self.session;
        let mut withdrawals = self.session.registry().withdrawals_from(roles).await?;
        let stored = concurrently(roles, async |id| {
            progress.inc(1);
            store.grant_under(token, &id.cluster, &id.role).await
        })
        .await?;
        let to_diff = |(id, access): (&RoleId, _)| {
            let stored = StoredRole {
                access,
                owners: owners.remove(id).unwrap_or_default(),
                withdrawals: withdrawals.remove(id).unwrap_or_default(),
            };
            RoleDiff::new(id.clone(), self.declared.get(id), stored, self.intent)
        };
        roles.iter().zip(stored).map(to_diff).collect()
    }

    /// Finds whatever would stop a grant, before any is written. Returns the grants' side effects.
    async fn check(&self, diffs: &[RoleDiff<'_>]) -> Result<Vec<String>> {
        let progress = progress::bar("Checking", diffs.len());
        let side_effects = concurrently(diffs, async |diff| {
            progress.inc(1);
            let (Some(grant), Some(declared)) = (diff.grant(), diff.declared) else {
                return Ok(Vec::new());
            };
            check_not_reopened(&diff.withdrawals)?;
            let method = self.method_of(&diff.id.cluster)?;
            let found =
                granting::side_effects_after(self.session, method, &grant, &diff.removal()).await;
            found.with_context(|| declared.place.clone())
        })
        .await?;
        drop(progress);
        self.check_new_paths(diffs).await?;
        Ok(side_effects.concat())
    }

    async fn check_new_paths(&self, diffs: &[RoleDiff<'_>]) -> Result<()> {
        let mut places = BTreeMap::<&PathPattern, &String>::new();
        for diff in diffs {
            let Some(declared) = diff.declared else {
                continue;
            };
            for path in declared
                .paths
                .iter()
                .filter(|path| diff.added_paths().contains(path.as_str()))
            {
                places.entry(path).or_insert(&declared.place);
            }
        }
        concurrently(
            places.into_iter().enumerate(),
            async |(index, (path, place))| {
                let mount = check_mount(self.session, path)
                    .await
                    .with_context(|| place.clone())?;
                match mount {
                    Some(mount) if index < MAX_PATHS_TO_LOOK_FOR => {
                        warn_if_absent(self.session, &mount, path).await
                    }
                    _ => Ok(()),
                }
            },
        )
        .await?;
        Ok(())
    }

    async fn apply(&self, diffs: &[RoleDiff<'_>], consent: &Consent) -> Result<EndedLeases> {
        let mut groups = BTreeMap::<_, Vec<RoleId>>::new();
        for RoleDiff { id, .. } in diffs.iter().filter(|diff| diff.has_work()) {
            groups
                .entry((id.role.is_shared(), &id.cluster))
                .or_default()
                .push(id.clone());
        }
        let progress = progress::bar("Applying", groups.values().map(Vec::len).sum());
        let mut leases = EndedLeases::default();
        for ((is_shared, cluster), mut roles) in groups {
            roles.sort_by_cached_key(RoleId::page);
            let size = if is_shared {
                SHARED_ROLES_IN_A_BATCH
            } else {
                ROLES_IN_A_BATCH
            };
            for batch in roles.chunks(size) {
                leases.add(self.apply_batch(cluster, batch, consent).await?);
                progress.inc(batch.len() as u64);
            }
        }
        Ok(leases)
    }

    /// It compares the roles again, since a long run gives other commands time to change them.
    async fn apply_batch(
        &self,
        cluster: &Label,
        roles: &[RoleId],
        consent: &Consent,
    ) -> Result<EndedLeases> {
        let registry = self.session.registry();
        let diffs = self
            .compare(
                roles,
                registry.owners_of(roles).await?,
                &ProgressBar::hidden(),
            )
            .await?;
        let meanwhile = diffs
            .iter()
            .map(|diff| (&diff.id, &diff.owners_meanwhile))
            .collect();
        registry.set_owned(&meanwhile).await?;

        let mut leases = self
            .prune(diffs.iter().filter(|diff| diff.removes_first()))
            .await?;
        let grants = Vec::from_iter(diffs.iter().filter_map(RoleDiff::grant));
        if !grants.is_empty() {
            granting::apply_all(self.session, self.method_of(cluster)?, &grants, consent).await?;
        }
        leases.add(
            self.prune(diffs.iter().filter(|diff| !diff.removes_first()))
                .await?,
        );

        let in_the_end = diffs
            .iter()
            .map(|diff| (&diff.id, &diff.new_owners))
            .collect();
        registry.set_owned(&in_the_end).await?;
        Ok(leases)
    }

    async fn prune<'d>(
        &self,
        diffs: impl Iterator<Item = &'d RoleDiff<'d>>,
    ) -> Result<EndedLeases> {
        let mut removals = Vec::new();
        for diff in diffs.filter(|diff| !diff.removal().is_empty()) {
            let RoleId { cluster, role } = &diff.id;
            let mut unfinished = removals_from(&diff.withdrawals, cluster, role);
            unfinished
                .retain(|row: &Withdrawal| row.is_left_to_the_ports() && !diff.grants_again(row));
            removals.push(RoleRemoval {
                session: self.session,
                cluster,
                role,
                wanted: diff.removal(),
                unfinished,
            });
        }
        let mut leases = EndedLeases::default();
        for removed in remove_all(self.session, &removals).await? {
            leases.add(removed.leases);
        }
        Ok(leases)
    }

    fn method_of(&self, cluster: &Label) -> Result<&LoginMethod> {
        self.methods
            .get(cluster)
            .with_context(|| format!("no file names the cluster {cluster}"))
    }
}

fn show(diff: &RoleDiff<'_>) {
    let lines = diff.lines();
    if !lines.is_empty() {
        say!("{}, role {}:", diff.id.cluster, diff.id.role);
    }
    for line in lines {
        say!("  {}", printable(&line));
    }
}

fn explain_what_stays(diffs: &[RoleDiff<'_>]) {
    if diffs.iter().any(|diff| diff.has_strange_parts()) {
        note!(
            "A line with ! stays, even with --prune. Put it into a file, or take it away: a path or a workload with `source grants remove` or --adopt --prune, and the rest with `bao`."
        );
    }
    let unowned = diffs.iter().filter(|diff| diff.names_unowned()).count();
    if unowned > 0 {
        note!(
            "In {}, the store had a grant before a file named it, so --prune will never take that away. To change this, pass --adopt once.",
            counted(unowned, "role")
        );
    }
}
