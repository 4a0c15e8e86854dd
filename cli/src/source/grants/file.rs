//! A grants file, and the roles that the files of one command describe together.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cloudtaser_host::files;
use cloudtaser_protocol::{Grantees, Label, PathPattern, RoleName};
use cloudtaser_registry::{Owned, Owners, RoleId};
use cloudtaser_store::Demands;
use serde::{Deserialize, Serialize};
use toml::Spanned;

use crate::source::grant_terms::{parse_image, parse_token_period};

pub const VERSION: u32 = 1;
/// A grant takes about 150 bytes.
const MAX_BYTES: u64 = 16 << 20;
/// OpenBao takes 1,000 strings in a request, and a role's other fields need some.
const MAX_WORKLOADS_OF_A_ROLE: usize = 800;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GrantsFile {
    pub version: u32,
    pub owner: Label,
    /// For the grants that name none.
    pub cluster: Option<Label>,
    #[serde(default, rename = "grant", skip_serializing_if = "Vec::is_empty")]
    pub grants: Vec<Spanned<Entry>>,
}

/// What one `source grant` for each of the workloads would say.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    pub cluster: Option<Label>,
    pub workloads: Vec<Grantees>,
    pub paths: Vec<PathPattern>,
    pub role: Option<RoleName>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub require_enforced: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub images: Option<Vec<String>>,
    pub token_period: Option<String>,
}

/// A role as the files describe it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeclaredRole {
    pub grantees: Vec<Grantees>,
    pub paths: Vec<PathPattern>,
    pub demands: Demands,
    pub token_period: Option<u64>,
    /// `FILE:LINE` of its first grant.
    pub place: String,
    /// What each owner's files say of it.
    pub by_owner: Owners,
}

pub type DeclaredRoles = BTreeMap<RoleId, DeclaredRole>;

pub struct Files {
    /// An owner whose files have no grant is included, so that all of its grants can be pruned.
    pub owners: BTreeSet<Label>,
    pub roles: DeclaredRoles,
}

pub fn load(paths: &[PathBuf]) -> Result<Files> {
    let mut declarations = Declarations::default();
    for path in paths {
        declarations.add_file(&files::read_text_up_to(path, MAX_BYTES)?, path)?;
    }
    declarations.into_files()
}

impl DeclaredRole {
    pub fn workloads(&self) -> BTreeSet<String> {
        self.grantees.iter().flat_map(Grantees::patterns).collect()
    }

    pub fn path_texts(&self) -> BTreeSet<String> {
        self.paths.iter().map(ToString::to_string).collect()
    }
}

/// For each owner and role, the grants that name it.
#[derive(Default)]
struct Declarations(BTreeMap<Label, BTreeMap<RoleId, Vec<DeclaredRole>>>);

impl Declarations {
    fn add_file(&mut self, text: &str, path: &Path) -> Result<()> {
        let file: GrantsFile = files::parse_toml(text, path, VERSION)?;
        let line_ends = Vec::from_iter(text.match_indices('\n').map(|(offset, _)| offset));
        let roles = self.0.entry(file.owner).or_default();
        for entry in file.grants {
            let line = line_ends.partition_point(|end| *end < entry.span().start) + 1;
            let place = format!("{}:{line}", path.display());
            let parts = entry.into_inner().into_roles(file.cluster.as_ref(), &place);
            for (id, part) in parts.with_context(|| place.clone())? {
                roles.entry(id).or_default().push(part);
            }
        }
        Ok(())
    }

    fn into_files(self) -> Result<Files> {
        let owners = BTreeSet::from_iter(self.0.keys().cloned());
        let mut parts_by_role = BTreeMap::<RoleId, BTreeMap<Label, DeclaredRole>>::new();
        for (owner, roles) in self.0 {
            for (id, parts) in roles {
                let part = join(&id, &parts)?;
                parts_by_role
                    .entry(id)
                    .or_default()
                    .insert(owner.clone(), part);
            }
        }
        let mut roles = DeclaredRoles::new();
        for (id, parts) in parts_by_role {
            let role = join_owners(&id, parts)?;
            roles.insert(id, role);
        }
        Ok(Files { owners, roles })
    }
}

impl Entry {
    fn into_roles(
        self,
        files_cluster: Option<&Label>,
        place: &str,
    ) -> Result<Vec<(RoleId, DeclaredRole)>> {
        let cluster = self.cluster.as_ref().or(files_cluster);
        let cluster = cluster
            .context("this grant has no cluster. Set `cluster` in it, or at the top of the file")?;
        ensure!(
            !self.workloads.is_empty() && !self.paths.is_empty(),
            "this grant has no workload or no path. To take it away, delete it and pass --prune"
        );
        ensure!(
            self.images.as_ref().is_none_or(|images| !images.is_empty()),
            "an empty `images` would allow every image. Name one, or delete the line"
        );
        let images: Result<Vec<_>> = self
            .images
            .iter()
            .flatten()
            .map(|image| parse_image(image))
            .collect();
        let demands = Demands::new(
            self.require_enforced,
            &images.context("an image is misspelt")?,
        );
        let token_period = self
            .token_period
            .as_deref()
            .map(parse_token_period)
            .transpose()
            .context("token_period")?;
        let to_role = |grantees: Grantees| {
            let role = self.role.clone().unwrap_or_else(|| grantees.default_role());
            let declared = DeclaredRole {
                grantees: vec![grantees],
                paths: self.paths.clone(),
                demands: demands.clone(),
                token_period,
                place: place.into(),
                by_owner: Owners::new(),
            };
            (RoleId::new(cluster, &role), declared)
        };
        Ok(self.workloads.iter().cloned().map(to_role).collect())
    }
}

/// A setting that one owner makes holds for the parts of the others too.
pub fn join_owners(id: &RoleId, parts: BTreeMap<Label, DeclaredRole>) -> Result<DeclaredRole> {
    let require_enforced = parts.values().any(|part| part.demands.require_enforced);
    let mut all_images = parts.values().map(|part| &part.demands.images);
    let images = all_images.find(|images| !images.is_empty()).cloned();
    let token_period = parts.values().find_map(|part| part.token_period);

    let mut by_owner = Owners::new();
    let mut completed = Vec::new();
    for (owner, mut part) in parts {
        let named = Owned {
            workloads: part.workloads(),
            paths: part.path_texts(),
            demands: part.demands.clone(),
            token_period: part.token_period,
        };
        by_owner.insert(owner, named);
        part.demands.require_enforced = require_enforced;
        if part.demands.images.is_empty() {
            part.demands.images = images.clone().unwrap_or_default();
        }
        part.token_period = part.token_period.or(token_period);
        completed.push(part);
    }
    Ok(DeclaredRole {
        by_owner,
        ..join(id, &completed)?
    })
}

/// All who share a role get all of it, so its grants must agree. Otherwise the file would give more than a reviewer reads.
fn join(id: &RoleId, parts: &[DeclaredRole]) -> Result<DeclaredRole> {
    let first = parts.first().context("a role has no grant")?;
    let mut paths_by_workload = BTreeMap::<String, BTreeSet<&PathPattern>>::new();
    for part in parts {
        ensure!(
            part.demands == first.demands && part.token_period == first.token_period,
            "{}: require_enforced, images and token_period hold for the whole role {}, and {} has others. Make them \
             the same, or give one of the grants another `role`",
            part.place,
            id.role,
            first.place
        );
        for workload in part.workloads() {
            paths_by_workload
                .entry(workload)
                .or_default()
                .extend(&part.paths);
        }
    }
    ensure!(
        paths_by_workload.len() <= MAX_WORKLOADS_OF_A_ROLE,
        "{}: the role {} has more than {MAX_WORKLOADS_OF_A_ROLE} workloads. Use a pattern, or several roles",
        first.place,
        id.role
    );
    let all_paths = BTreeSet::from_iter(parts.iter().flat_map(|part| &part.paths));
    for (workload, paths) in &paths_by_workload {
        if let Some(path) = all_paths.difference(paths).next() {
            anyhow::bail!(
                "{}: {workload} would also read {path}, since all who share the role {} get all of its paths. Name \
                 that path for it too, or use another `role`",
                first.place,
                id.role
            );
        }
    }
    let grantees = BTreeSet::from_iter(parts.iter().flat_map(|part| &part.grantees));
    Ok(DeclaredRole {
        grantees: grantees.into_iter().cloned().collect(),
        paths: all_paths.into_iter().cloned().collect(),
        ..first.clone()
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const START: &str = "version = 1\nowner = 'shop'\ncluster = 'prod'\n";

    fn parse(text: &str) -> Result<DeclaredRoles> {
        let mut declarations = Declarations::default();
        declarations.add_file(text, Path::new("f"))?;
        Ok(declarations.into_files()?.roles)
    }

    fn grant(workloads: &str, path: &str, more: &str) -> String {
        format!("[[grant]]\nworkloads = [{workloads}]\npaths = ['{path}']\n{more}\n")
    }

    #[test]
    fn workloads_share_a_role_only_if_it_is_named() {
        let roles = |more| {
            let text = START.to_owned() + &grant("'a/b', 'c/d'", "kv/x", more);
            Vec::from_iter(parse(&text).unwrap().keys().map(ToString::to_string))
        };
        assert_eq!(roles(""), ["prod.a.b", "prod.c.d"]);
        assert_eq!(roles("role = 'both'"), ["prod.both"]);
    }

    #[test]
    fn a_file_that_would_give_more_than_it_says_is_refused_with_its_line() {
        let first = grant("'a/b'", "kv/x", "role = 'r'");
        for (second, words) in [
            (grant("'a/b'", "kv/y", "role = 'r'"), None),
            (
                grant("'c/d'", "kv/y", "role = 'r'"),
                Some("f:4: a/b would also read kv/y"),
            ),
            (
                grant("'a/b'", "kv/y", "role = 'r'\nrequire_enforced = true"),
                Some("f:8: require_enforced"),
            ),
            (
                grant("'c/d'", "kv/y", "images = []"),
                Some("f:8: an empty `images`"),
            ),
            (
                grant("'c/d'", "kv/y", "require-enforced = true"),
                Some("f:11: unknown field"),
            ),
            (
                grant("'c/d'", "sys/y", ""),
                Some("f:10: \"sys/y\" is not a usable"),
            ),
        ] {
            match (parse(&format!("{START}{first}{second}")), words) {
                (Ok(_), None) => {}
                (Err(error), Some(words)) => {
                    assert!(format!("{error:#}").starts_with(words), "{error:#}")
                }
                (outcome, _) => panic!("{second}: {outcome:?}"),
            }
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_file_that_is_accepted_gives_exactly_its_pairs_however_it_is_saved(
            grants in prop::collection::vec(("[ab]/[ab]", "kv/[xy]", "(role = '[rs]')?"), 0..5),
        ) {
            let text: String = grants.iter().map(|(workload, path, role)| grant(&format!("'{workload}'"), path, role)).collect();
            let text = format!("{START}{text}");
            let Ok(roles) = parse(&text) else { return Ok(()) };
            prop_assert_eq!(&roles, &parse(&format!("\u{feff}{}", text.replace('\n', " \r\n"))).unwrap());
            let mut given = BTreeSet::new();
            for role in roles.values() {
                for workload in role.workloads() {
                    given.extend(role.path_texts().into_iter().map(|path| (workload.clone(), path)));
                }
            }
            prop_assert_eq!(given, grants.into_iter().map(|(workload, path, _)| (workload, path)).collect::<BTreeSet<_>>());
        }
    }
}
