use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::source::grants::file::join_owners;

struct Seen {
    has_drifted: bool,
    has_work: bool,
    removes_first: bool,
    lines: Vec<String>,
    owned_meanwhile: Owned,
}

/// One role, changed as the store would change it.
#[derive(Default)]
struct Model {
    role: Option<RoleAccess>,
    owners: Owners,
}

fn declared(workloads: &[&str], paths: &[&str]) -> DeclaredRole {
    DeclaredRole {
        grantees: workloads.iter().map(|text| text.parse().unwrap()).collect(),
        paths: paths.iter().map(|text| text.parse().unwrap()).collect(),
        ..DeclaredRole::default()
    }
}

fn enforced(mut role: DeclaredRole) -> DeclaredRole {
    role.demands.require_enforced = true;
    role
}

impl Model {
    /// Calls `look` with the diff of one command, which names these owners' files.
    fn with_diff<T>(
        &self,
        files: &[(&str, Option<&DeclaredRole>)],
        adopts: bool,
        look: impl FnOnce(&RoleDiff<'_>) -> T,
    ) -> T {
        let stored = StoredRole {
            access: self.role.clone(),
            owners: self.owners.clone(),
            withdrawals: Vec::new(),
        };
        let intent = Intent {
            owners: &files
                .iter()
                .map(|(owner, _)| owner.parse().unwrap())
                .collect(),
            prunes: true,
            adopts,
        };
        let id = "prod.r".parse().unwrap();
        let parts = files
            .iter()
            .filter_map(|(owner, role)| Some((owner.parse().unwrap(), (*role)?.clone())));
        let declared = join_owners(&id, parts.collect()).ok();
        look(&RoleDiff::new(id, declared.as_ref(), stored, intent).unwrap())
    }

    fn diff(&self, owner: &str, declared: Option<&DeclaredRole>, adopts: bool) -> Seen {
        self.with_diff(&[(owner, declared)], adopts, |diff| Seen {
            has_drifted: diff.has_drifted(),
            has_work: diff.has_work(),
            removes_first: diff.removes_first(),
            lines: diff.lines(),
            owned_meanwhile: together(&diff.owners_meanwhile),
        })
    }

    fn apply(&mut self, owner: &str, declared: Option<&DeclaredRole>, adopts: bool) {
        self.apply_together(&[(owner, declared)], adopts);
    }

    /// Returns whether the role was changed.
    fn apply_together(&mut self, files: &[(&str, Option<&DeclaredRole>)], adopts: bool) -> bool {
        let (granted, removal, new_owners) = self.with_diff(files, adopts, |diff| {
            let granted = diff
                .grant()
                .map(|grant| (diff.declared.unwrap().clone(), grant.demands.clone()));
            (granted, diff.removal(), diff.new_owners.clone())
        });
        if let Some((declared, demands)) = &granted {
            self.grant_by_hand(declared);
            self.role.as_mut().unwrap().demands = demands.clone();
        }
        if let Some(role) = &mut self.role {
            role.workloads
                .retain(|item| !removal.workloads.contains(item));
            role.paths.retain(|item| !removal.paths.contains(item));
        }
        self.role
            .take_if(|role| role.workloads.is_empty() || role.paths.is_empty());
        self.owners.extend(new_owners);
        self.owners.retain(|_, owned| *owned != Owned::default());
        granted.is_some() || !removal.is_empty()
    }

    fn grant_by_hand(&mut self, grant: &DeclaredRole) {
        let role = self.role.get_or_insert_default();
        role.workloads =
            Vec::from_iter(&BTreeSet::from_iter(role.workloads.clone()) | &grant.workloads());
        role.paths = Vec::from_iter(&BTreeSet::from_iter(role.paths.clone()) | &grant.path_texts());
        role.demands.require_enforced |= grant.demands.require_enforced;
        role.token_period = TOKEN_PERIOD_SECONDS;
    }

    fn shown(&self) -> String {
        match &self.role {
            Some(role) => format!(
                "{} {} {}",
                role.workloads.join(","),
                role.paths.join(","),
                role.demands
            )
            .trim()
            .into(),
            None => String::new(),
        }
    }

    fn gives(&self, grant: &DeclaredRole) -> bool {
        self.role.as_ref().is_some_and(|role| {
            grant
                .workloads()
                .iter()
                .all(|item| role.workloads.contains(item))
                && grant
                    .path_texts()
                    .iter()
                    .all(|item| role.paths.contains(item))
                && role.demands.require_enforced >= grant.demands.require_enforced
        })
    }
}

#[test]
fn what_someone_added_by_hand_is_drift_and_outlives_the_file() {
    let mut model = Model::default();
    let file = declared(&["a/b"], &["kv/file"]);
    model.apply("shop", Some(&file), false);
    assert!(!model.diff("shop", Some(&file), false).has_drifted);
    model.grant_by_hand(&enforced(declared(&["a/b"], &["kv/hand"])));
    let diff = model.diff("shop", Some(&file), false);
    assert!(diff.has_drifted && !diff.has_work);
    assert_eq!(
        diff.lines,
        [
            "! path kv/hand  (from no file)",
            "! only if enforced  (from no file)"
        ]
    );
    model.apply("shop", None, false);
    assert_eq!(model.shown(), "a/b kv/hand enforced");
}

#[test]
fn what_the_store_had_first_is_only_pruned_once_it_is_adopted() {
    let file = enforced(declared(&["a/b"], &["kv/x"]));
    for (adopts, left) in [(false, "a/b kv/x enforced"), (true, "")] {
        let mut model = Model::default();
        model.grant_by_hand(&file);
        assert_eq!(model.diff("shop", Some(&file), adopts).has_work, adopts);
        model.apply("shop", Some(&file), adopts);
        model.apply("shop", None, false);
        assert_eq!(model.shown(), left);
    }
}

#[test]
fn a_file_takes_back_its_own_demand() {
    let mut model = Model::default();
    let file = declared(&["a/b"], &["kv/x"]);
    model.apply("shop", Some(&enforced(file.clone())), false);
    assert!(
        model
            .diff("shop", Some(&file), false)
            .owned_meanwhile
            .demands
            .require_enforced
    );
    model.apply("shop", Some(&file), false);
    assert_eq!(model.shown(), "a/b kv/x");
}

#[test]
fn a_newcomer_never_gets_a_path_that_is_about_to_go() {
    let mut model = Model::default();
    model.apply("shop", Some(&declared(&["a/b"], &["kv/x"])), false);
    assert!(
        model
            .diff("shop", Some(&declared(&["c/d"], &["kv/y"])), false)
            .removes_first
    );
    assert!(
        !model
            .diff("shop", Some(&declared(&["a/b"], &["kv/y"])), false)
            .removes_first
    );
}

#[test]
fn a_grant_moves_between_owners_without_leaving_the_store() {
    let file = enforced(declared(&["a/b"], &["kv/x"]));
    for (from, to) in [("one", "two"), ("two", "one")] {
        let mut model = Model::default();
        model.apply(from, Some(&file), false);
        assert!(!model.apply_together(&[(from, None), (to, Some(&file))], false));
        assert_eq!(Vec::from_iter(model.owners.keys().map(Label::as_str)), [to]);
        model.apply(to, Some(&declared(&["a/b"], &["kv/y"])), false);
        assert_eq!(model.shown(), "a/b kv/y");
    }
}

#[test]
fn a_grant_goes_once_all_its_owners_have_dropped_it_and_the_diff_says_so() {
    let file = declared(&["a/b"], &["kv/x"]);
    let mut model = Model::default();
    model.apply_together(&[("one", Some(&file)), ("two", Some(&file))], false);
    assert_eq!(
        model.diff("one", None, false).lines,
        ["= path kv/x  (stays for the owner two)"]
    );
    let both = [("one", None), ("two", None)];
    assert_eq!(
        model.with_diff(&both, false, |diff| diff.lines()),
        ["- workload a/b", "- path kv/x"]
    );
    model.apply_together(&both, false);
    assert_eq!(model.shown(), "");
}

#[test]
fn a_path_that_only_sharing_a_role_gives_is_refused_or_drift() {
    let (first, second) = (declared(&["a/b"], &["kv/x"]), declared(&["c/d"], &["kv/y"]));
    let parts = [("one", &first), ("two", &second)]
        .map(|(owner, role)| (owner.parse().unwrap(), role.clone()));
    let refusal = join_owners(&"prod.r".parse().unwrap(), parts.into()).unwrap_err();
    assert!(refusal.to_string().contains("a/b would also read kv/y"));

    let mut model = Model::default();
    model.apply("one", Some(&first), false);
    model.apply("two", Some(&second), false);
    let diff = model.diff("one", Some(&first), false);
    assert!(diff.has_drifted);
    assert_eq!(
        diff.lines,
        ["! a/b reads kv/y, since it shares the role  (from no file)"]
    );
}

fn any_role() -> impl Strategy<Value = DeclaredRole> {
    let workloads = prop::sample::subsequence(vec!["a/b", "c/d"], 1..=2);
    let paths = prop::sample::subsequence(vec!["kv/x", "kv/y", "kv/z"], 1..=3);
    (workloads, paths, any::<bool>()).prop_map(|(workloads, paths, is_enforced)| {
        let role = declared(&workloads, &paths);
        if is_enforced { enforced(role) } else { role }
    })
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn two_owners_never_cost_each_other_or_a_grant_by_hand_anything(
        by_hand in prop::option::of(any_role()),
        runs in prop::collection::vec((0..2usize, prop::option::of(any_role())), 1..8),
    ) {
        let owners = ["one", "two"];
        let mut model = Model::default();
        by_hand.iter().for_each(|grant| model.grant_by_hand(grant));
        let at_first = model.shown();
        let mut files = [None, None];
        for (index, file) in runs {
            model.apply(owners[index], file.as_ref(), false);
            prop_assert!(!model.diff(owners[index], file.as_ref(), false).has_work);
            files[index] = file;
            prop_assert!(files.iter().flatten().chain(&by_hand).all(|grant| model.gives(grant)));
        }
        owners.iter().for_each(|owner| model.apply(owner, None, false));
        // Deleting a grant never loosens what stays of its role.
        prop_assert_eq!(model.shown().replace(" enforced", ""), at_first.replace(" enforced", ""));
        prop_assert!(model.owners.is_empty());
    }
}
