//! Joins the grants with the reads. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use cloudtaser_protocol::{covers, is_pattern, wildmatch};
use cloudtaser_store::RoleAccess;
use serde::Serialize;

use super::reads::{Count, Reads};

/// One workload, or a pattern of them, and one path.
#[derive(Serialize)]
pub struct Access {
    /// It is a pattern where a grant has one.
    pub path: String,
    pub cluster: String,
    pub workload: String,
    /// The roles that let it read the path today. With none, its grant has been removed since it did.
    pub roles: BTreeSet<String>,
    #[serde(flatten)]
    pub count: Count,
}

/// One workload and one path of a role, as they were granted.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct UnusedGrant {
    pub path: String,
    pub cluster: String,
    pub workload: String,
    pub role: String,
}

/// A role's path, or a policy of it whose paths are not known.
#[derive(Clone, Copy)]
struct Rule<'a> {
    role: &'a RoleAccess,
    path: &'a str,
}

/// Finds the rules that cover a path without trying each of them.
struct RuleIndex<'a> {
    /// By the part of the rule's path before its first segment with a wildcard.
    by_start: HashMap<&'a str, Vec<Rule<'a>>>,
}

/// By path, cluster and workload.
#[derive(Default)]
struct Table(BTreeMap<(String, String, String), (BTreeSet<String>, Count)>);

/// `asked_path` gets its rows even if nobody has read it, and only a pattern grants it.
pub fn join(
    grants: &[RoleAccess],
    reads: &Reads,
    asked_path: Option<&str>,
) -> (Vec<Access>, Vec<UnusedGrant>) {
    let rules = Vec::from_iter(
        grants
            .iter()
            .flat_map(|role| role.paths.iter().map(move |path| Rule { role, path })),
    );
    let index = RuleIndex::of(&rules);
    let mut table = Table::default();
    let mut unused = BTreeSet::new();
    for rule in &rules {
        for workload in &rule.role.workloads {
            table.allow(rule.path, rule.role, workload);
            unused.insert(rule.grant_to(workload));
        }
    }
    let mut foreign_roles = HashMap::<(&str, &str), &RoleAccess>::new();
    for role in grants {
        for policy in &role.other_policies {
            foreign_roles.insert((&role.cluster, &role.role), role);
            for workload in &role.workloads {
                table.allow(
                    &format!("whatever the policy {policy} allows"),
                    role,
                    workload,
                );
            }
        }
    }

    let mut paths = BTreeSet::from_iter(reads.0.keys().map(|read| read.path.as_str()));
    paths.extend(
        rules
            .iter()
            .map(|rule| rule.path)
            .chain(asked_path)
            .filter(|path| !is_pattern(path)),
    );
    // For each path, each rule's workloads are sorted once, since many workloads may read one path.
    let mut readers = BTreeMap::<&str, Vec<_>>::new();
    for (read, count) in &reads.0 {
        readers.entry(&read.path).or_default().push((read, count));
    }
    for path in paths {
        let mut exact = HashMap::<(&str, &str), Vec<(Rule<'_>, &str)>>::new();
        let mut patterns = Vec::new();
        for rule in index.covering(path) {
            for workload in &rule.role.workloads {
                table.allow(path, rule.role, workload);
                if workload.contains('*') {
                    patterns.push((rule, workload.as_str()));
                } else {
                    exact
                        .entry((&rule.role.cluster, workload))
                        .or_default()
                        .push((rule, workload));
                }
            }
        }
        for (read, count) in readers.remove(path).unwrap_or_default() {
            let (roles, total) = table.row(path, &read.cluster, &read.workload);
            total.add(*count);
            let by_name = exact
                .get(&(read.cluster.as_str(), read.workload.as_str()))
                .into_iter()
                .flatten();
            let by_pattern = patterns.iter().filter(|(rule, pattern)| {
                rule.role.cluster == read.cluster && wildmatch(pattern, &read.workload)
            });
            for (rule, granted_to) in by_name.chain(by_pattern) {
                roles.insert(rule.role.role.clone());
                if read.roles.contains(&rule.role.role) {
                    unused.remove(&rule.grant_to(granted_to));
                }
            }
            for role in &read.roles {
                if foreign_roles
                    .get(&(read.cluster.as_str(), role.as_str()))
                    .is_some_and(|role| role.admits(&read.workload))
                {
                    roles.insert(role.clone());
                }
            }
        }
    }
    (table.into_rows(), unused.into_iter().collect())
}

impl Rule<'_> {
    fn grant_to(&self, workload: &str) -> UnusedGrant {
        UnusedGrant {
            path: self.path.into(),
            cluster: self.role.cluster.clone(),
            workload: workload.into(),
            role: self.role.role.clone(),
        }
    }
}

impl<'a> RuleIndex<'a> {
    fn of(rules: &[Rule<'a>]) -> Self {
        let mut by_start = HashMap::<_, Vec<_>>::new();
        for rule in rules {
            let start = match rule.path.split_once(['+', '*']) {
                Some((before, _)) => before.rsplit_once('/').map_or("", |(folder, _)| folder),
                None => rule.path,
            };
            by_start.entry(start).or_default().push(*rule);
        }
        Self { by_start }
    }

    fn covering(&self, path: &str) -> Vec<Rule<'a>> {
        let folders = path
            .match_indices('/')
            .filter_map(|(end, _)| path.get(..end));
        let starts = folders.chain(["", path]);
        let candidates = starts
            .filter_map(|start| self.by_start.get(start))
            .flatten();
        candidates
            .filter(|rule| {
                covers(rule.path, path)
                    && !rule.role.denied_paths.iter().any(|denied| denied == path)
            })
            .copied()
            .collect()
    }
}

impl Table {
    fn allow(&mut self, path: &str, role: &RoleAccess, workload: &str) {
        self.row(path, &role.cluster, workload)
            .0
            .insert(role.role.clone());
    }

    fn row(&mut self, path: &str, cluster: &str, workload: &str) -> &mut (BTreeSet<String>, Count) {
        self.0
            .entry((path.into(), cluster.into(), workload.into()))
            .or_default()
    }

    fn into_rows(self) -> Vec<Access> {
        let to_row = |((path, cluster, workload), (roles, count))| Access {
            path,
            cluster,
            workload,
            roles,
            count,
        };
        self.0.into_iter().map(to_row).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;
    use crate::source::report::reads::Read;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn the_index_finds_what_trying_every_grant_would(
            grants in prop::collection::vec(("[pq]", "[ab*]/x", r"kv/[ab+](/[ab+])?(/\*)?|kv/a\*"), 0..5),
            reads in prop::collection::vec(("[pq]", "[ab]/x", "kv/[ab]{1,2}(/[ab]){0,2}", 0..5usize), 0..8),
        ) {
            let grants = Vec::from_iter(grants.into_iter().enumerate().map(|(number, (cluster, workload, path))| RoleAccess {
                cluster,
                role: number.to_string(),
                workloads: vec![workload],
                paths: vec![path],
                ..RoleAccess::default()
            }));
            let once = Count { reads: 1, ..Count::default() };
            let reads = Reads(reads.into_iter().map(|(cluster, workload, path, role)| (Read { path, cluster, workload, roles: vec![role.to_string()] }, once)).collect());
            let gives = |grant: &RoleAccess, read: &Read| grant.cluster == read.cluster && grant.admits(&read.workload) && grant.may_read(&read.path);

            let (access, unused) = join(&grants, &reads, None);
            prop_assert_eq!(access.iter().map(|row| row.count.reads).sum::<u64>(), reads.0.len() as u64);
            for read in reads.0.keys() {
                let row = access.iter().find(|row| (&row.path, &row.cluster, &row.workload) == (&read.path, &read.cluster, &read.workload));
                let expected = BTreeSet::from_iter(grants.iter().filter(|grant| gives(grant, read)).map(|grant| grant.role.clone()));
                prop_assert_eq!(&row.unwrap().roles, &expected);
            }
            for grant in &grants {
                let is_used = reads.0.keys().any(|read| gives(grant, read) && read.roles.contains(&grant.role));
                prop_assert_eq!(unused.iter().any(|row| row.role == grant.role), !is_used);
            }
        }
    }
}
