//! Every command that writes to the store: cut off after each of its requests, run with a token that lacks one right,
//! and run twice at once. Who can read what is then asked of the store itself.

use std::collections::BTreeSet;
use std::{fs, thread};

use cloudtaser_rig::shell::Ran;
use serde_json::{Value, json};

use crate::support::world::{Trial, World};
use crate::support::{error_of, is_full_run, kubernetes};

/// What sets the scene, and the command. `ID` is a name for one trial, `KEY` a Port's key, and `ONE` and `TWO` paths.
/// Each step is one of `cloudtaser-cli source`, or starts with `!` and is one of `World::prepare`.
const CASES: &[(&[&str], &str)] = &[
    (&[], "grant prod ID/a ONE --image one"),
    (
        &["grant prod ID/a ONE"],
        "grant prod ID/a TWO --require-enforced",
    ),
    (
        &["grant prod ID/a ONE --image one"],
        "grant prod ID/a TWO --image two --yes",
    ),
    (
        &["grant prod ID/a ONE"],
        "grant prod ID/b TWO --role ID.a --image two --yes",
    ),
    (
        &["grant prod ID/a ONE", "!delete the role"],
        "grant prod ID/a TWO",
    ),
    (
        &["grant prod ID/a ONE", "grants remove prod ID/a"],
        "grant prod ID/a TWO --require-enforced",
    ),
    (&[], "grant prod 'ID/*' ONE --role shared_ID"),
    (
        &["grant --direct near ID/a ONE"],
        "grant --direct near ID/b TWO --role ID.a --yes",
    ),
    (&["grant prod ID/a ONE TWO"], "grants remove prod ID/a ONE"),
    (&["grant prod ID/a ONE"], "grants remove prod ID/a ONE"),
    (
        &[
            "grant prod ID/a ONE --role shared_ID",
            "grant prod ID/b ONE --role shared_ID",
        ],
        "grants remove prod ID/a",
    ),
    (
        &["!plan", "grant prod ID/a ONE"],
        "apply-plan --require-enforced",
    ),
    (
        &["!file ID/a ONE", "grants apply g.toml", "!file ID/b TWO"],
        "grants apply g.toml --prune",
    ),
    (
        &["!file ID/a ONE", "grants apply g.toml", "!file ID/a TWO"],
        "grants apply g.toml --prune",
    ),
    (&["!plan"], "import-secrets < export"),
    (&[], "introduce ID"),
    (&["!cluster"], "clusters suspend ID"),
    (&["!cluster", "clusters suspend ID"], "clusters resume ID"),
    (&["!cluster"], "clusters revoke ID"),
    (&["!cluster"], "clusters approve ID"),
    (&[], "ports add KEY"),
    (&["ports add KEY"], "ports remove KEY"),
    (&["ports add KEY"], "ports remove KEY --stolen"),
    (&[], "ports rotate-ticket-key"),
    (&[], "relay add ID.invalid --key KEY --tenant eu"),
    (&["!relay"], "relay remove ID.invalid"),
    (
        &["grant prod ID/a ONE TWO", "!lost removal"],
        "restore reapply",
    ),
    (
        &["grant prod ID/a ONE TWO", "!lost removal"],
        "restore accept --yes",
    ),
    (&["!unmount"], "bootstrap"),
    (
        &["bootstrap", "!prod", "grant prod ID/a ONE"],
        "teardown --yes",
    ),
    (
        &[],
        "target connect --auth-path ID -n cloudtaser-interruptions",
    ),
];

impl World {
    fn check(&self, case: (&[&str], &str)) {
        let trial = self.begin(case);
        let before = self.facts(&trial);
        self.front.requested.lock().unwrap().clear();
        self.front.line.lock().unwrap().written.clear();
        crate::support::succeeded(self.run(&trial));
        let requests = self.front.requested.lock().unwrap().len();
        let written = BTreeSet::from_iter(
            self.front
                .line
                .lock()
                .unwrap()
                .written
                .iter()
                .map(|path| path.replace(&trial.id, "ID")),
        );
        let asked = self.facts(&trial);
        let changes_no_access =
            ["ports rotate-ticket-key", "restore accept --yes"].contains(&case.1);
        assert_eq!(before == asked, changes_no_access, "{}: {asked:?}", case.1);
        assert_eq!(self.leftovers(&trial), [""; 0], "{}", case.1);

        let check_and_finish = |trial: &Trial, mishap: &str, ran: Ran| {
            let context = format!("`{}`, {mishap}: {ran:?}", case.1);
            let now = self.facts(trial);
            assert_eq!(
                Vec::from_iter(now.difference(&(&before | &asked))),
                [""; 0],
                "{context}"
            );
            assert!(ran.status != Some(0) || now == asked, "{context}");
            self.let_locks_lapse();
            let again = self.run(trial);
            // A removal that has nothing left to do fails.
            let had_finished = now == asked && again.stderr.to_lowercase().contains("nothing was");
            assert!(
                again.status == Some(0) || had_finished,
                "{context}, and then {again:?}"
            );
            assert_eq!(
                (self.facts(trial), self.leftovers(trial)),
                (asked.clone(), Vec::new()),
                "{context}"
            );
        };
        for cut in 1..=requests {
            let trial = self.begin(case);
            self.front.line.lock().unwrap().requests_left = Some(cut);
            let ran = self.run(&trial);
            self.front.line.lock().unwrap().requests_left = None;
            check_and_finish(&trial, &format!("cut after request {cut}"), ran);
        }
        for path in written {
            let trial = self.begin(case);
            // These end in a number that differs from trial to trial.
            let varying = [".lock@", "/withdrawals/", "/owners/"]
                .iter()
                .find_map(|mark| Some(format!("{}{mark}*", path.split_once(mark)?.0)));
            let token = self.shell.folder.join("token");
            fs::write(
                &token,
                self.token_without(&varying.unwrap_or(path.replace("ID", &trial.id))),
            )
            .unwrap();
            let ran = self.run(&trial);
            fs::write(&token, &self.store.root_token).unwrap();
            check_and_finish(&trial, &format!("with no right to write {path}"), ran);
        }
        let trial = self.begin(case);
        let both = thread::scope(|scope| {
            [(); 2]
                .map(|()| scope.spawn(|| self.run(&trial)))
                .map(|run| run.join().unwrap())
        });
        let ran = both
            .into_iter()
            .max_by_key(|ran| ran.status == Some(0))
            .unwrap();
        check_and_finish(&trial, "twice at once", ran);
    }
}

#[test]
fn no_command_gives_more_than_it_names_wherever_it_stops_and_running_it_again_finishes_it() {
    let namespace = "cloudtaser-interruptions";
    kubernetes()
        .api(
            "POST",
            "/api/v1/namespaces",
            json!({ "metadata": { "name": namespace } }),
        )
        .unwrap();
    crate::direct::make_reviewer(namespace);
    // All the cases take minutes.
    let one_in = if is_full_run() { 1 } else { 6 };
    let cases = std::sync::Mutex::new(CASES.iter().step_by(one_in));
    let next = || cases.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while let Some(case) = next() {
                    World::new().check(*case);
                }
            });
        }
    });
}

#[test]
fn a_command_says_what_it_waits_for_and_a_removal_of_nothing_fails() {
    let world = World::new();
    let trial = world.begin((&[], "grant prod ID/a ONE"));
    let until = jiff::Timestamp::now() + std::time::Duration::from_secs(5);
    world
        .store
        .admin(
            "POST",
            "cloudtaser-registry/data/locks/admin",
            json!({ "data": { "format": 1, "until": until } }),
        )
        .unwrap();
    let ran = world.run(&trial);
    assert_eq!(ran.status, Some(0));
    assert_has!(ran.stderr, "Waiting for another command");

    for words in [
        "ports remove KEY",
        "ports remove KEY --stolen",
        "relay remove typo.invalid",
        "grants remove prod ID/typo",
    ] {
        assert_has!(
            error_of(&world.shell, &trial.line(words)).to_lowercase(),
            "nothing was"
        );
    }
    // A policy that `source grant` did not make gives this one.
    let rules = json!({ "path": { "kv/theirs": { "capabilities": ["read"] } } }).to_string();
    world
        .store
        .admin(
            "POST",
            "sys/policies/acl/theirs",
            json!({ "policy": rules }),
        )
        .unwrap();
    let role = json!({ "role_type": "jwt", "token_policies": ["theirs", format!("cloudtaser.prod.{}.a", trial.id)] });
    world
        .store
        .admin(
            "POST",
            &format!("auth/cloudtaser/role/prod.{}.a", trial.id),
            role,
        )
        .unwrap();
    assert_has!(
        error_of(
            &world.shell,
            &trial.line("grants remove prod ID/a kv/theirs")
        ),
        "nothing was removed"
    );
}

#[test]
fn direct_grants_made_at_once_all_hold() {
    let world = World::new();
    let grant = |n| {
        world.shell.run(&format!(
            "cloudtaser-cli source grant --direct near shop/sa{n} kv/p{n} --role team --yes"
        ))
    };
    let plain = |n| {
        world.shell.run(&format!(
            "cloudtaser-cli source grant --direct near shop/web kv/p{n}"
        ))
    };
    thread::scope(|scope| (0..6).for_each(|n| _ = scope.spawn(move || plain(n).unwrap())));
    let printed = plain(0).unwrap();
    assert!(
        (0..6).all(|n| printed.contains(&format!("  kv/p{n}\n"))),
        "{printed}"
    );
    thread::scope(|scope| (0..6).for_each(|n| _ = scope.spawn(move || grant(n).unwrap())));
    let printed = grant(0).unwrap();
    assert!(
        (0..6).all(|n| printed.contains(&format!("  kv/p{n}\n"))
            && printed.contains(&format!("shop/sa{n}"))),
        "{printed}"
    );
    assert!(!world.list("sys/policies/acl").concat().contains("lock"));
}

#[test]
fn on_openbao_an_edit_keeps_the_fields_that_it_does_not_own() {
    let world = World::new();
    let trial = world.begin((&["grant prod ID/a ONE TWO"], "grants remove prod ID/a ONE"));
    let id = &trial.id;
    let policy = format!("sys/policies/acl/cloudtaser.prod.{id}.a");
    let text = world.read(&policy)["policy"].as_str().unwrap().replacen(
        r#""read""#,
        r#""read", "list""#,
        1,
    );
    let theirs = [
        (
            policy.clone(),
            json!({ "expiration": "2099-01-01T00:00:00Z", "cas_required": true, "allow_slashes_in_identity_templates": true }),
        ),
        (
            format!("auth/cloudtaser/role/prod.{id}.a"),
            json!({ "token_no_default_policy": false, "bound_audiences": ["cloudtaser-workload", "x"], "clock_skew_leeway": 5 }),
        ),
        (
            "auth/cloudtaser/config".into(),
            json!({ "default_role": "port" }),
        ),
        (
            "sys/policies/acl/cloudtaser-port".into(),
            json!({ "expiration": "2099-01-01T00:00:00Z" }),
        ),
    ];
    for (path, fields) in &theirs {
        let mut stored = world.read(path);
        stored
            .as_object_mut()
            .unwrap()
            .extend(fields.as_object().unwrap().clone());
        stored["cas"] = stored["version"].clone();
        if *path == policy {
            stored["policy"] = text.clone().into();
        }
        world.store.admin("POST", path, stored).unwrap();
    }
    for words in [
        "grants remove prod ID/a ONE",
        "grant prod ID/a kv/three",
        "ports add KEY",
        "ports remove KEY",
        "bootstrap",
    ] {
        world.shell.run(&trial.line(words)).unwrap();
    }
    for (path, fields) in &theirs {
        let stored = world.read(path);
        fields
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(name, value)| assert_eq!(stored[name], *value, "{path}"));
    }
    let rules: Value = world.read(&policy)["policy"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    assert_eq!(
        rules["path"][format!("secret/data/{id}/one")]["capabilities"],
        json!(["list"])
    );
}
