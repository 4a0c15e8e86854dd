use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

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
    fn diff<'a>(
        &self,
        owner: &str,
        declared: Option<&'a DeclaredRole>,
        adopts: bool,
    ) -> RoleDiff<'a> {
        let stored = StoredRole {
            access: self.role.clone(),
            owners: self.owners.clone(),
            withdrawals: Vec::new(),
        };
        let intent = Intent {
            owner: &owner.parse().unwrap(),
            prunes: true,
            adopts,
        };
        RoleDiff::new("prod.r".parse().unwrap(), declared, stored, intent).unwrap()
    }

    fn apply(&mut self, owner: &str, declared: Option<&DeclaredRole>, adopts: bool) {
        let diff = self.diff(owner, declared, adopts);
        if let Some(grant) = diff.grant() {
            self.grant_by_hand(declared.unwrap());
            self.role.as_mut().unwrap().demands = grant.demands.clone();
        }
        let removal = diff.removal();
        if let Some(role) = &mut self.role {
            role.workloads
                .retain(|item| !removal.workloads.contains(item));
            role.paths.retain(|item| !removal.paths.contains(item));
        }
        self.role
            .take_if(|role| role.workloads.is_empty() || role.paths.is_empty());
        self.owners.insert(owner.parse().unwrap(), diff.new_owned);
        self.owners.retain(|_, owned| *owned != Owned::default());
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
    assert!(!model.diff("shop", Some(&file), false).has_drifted());
    model.grant_by_hand(&enforced(declared(&["a/b"], &["kv/hand"])));
    let diff = model.diff("shop", Some(&file), false);
    assert!(diff.has_drifted() && !diff.has_work());
    assert_eq!(
        diff.lines(),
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
        assert_eq!(model.diff("shop", Some(&file), adopts).has_work(), adopts);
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
            .removes_first()
    );
    assert!(
        !model
            .diff("shop", Some(&declared(&["a/b"], &["kv/y"])), false)
            .removes_first()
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
            prop_assert!(!model.diff(owners[index], file.as_ref(), false).has_work());
            files[index] = file;
            prop_assert!(files.iter().flatten().chain(&by_hand).all(|grant| model.gives(grant)));
        }
        owners.iter().for_each(|owner| model.apply(owner, None, false));
        // Deleting a grant never loosens what stays of its role.
        prop_assert_eq!(model.shown().replace(" enforced", ""), at_first.replace(" enforced", ""));
        prop_assert!(model.owners.is_empty());
    }
}
