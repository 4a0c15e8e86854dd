//! `source grants apply` and `export`.

use std::fs;

use cloudtaser_rig::manual::blocks;
use cloudtaser_rig::shell::Ran;
use cloudtaser_rig::store::Storage;

use crate::support::app::App;
use crate::support::database::Database;
use crate::support::{Rig, failed, succeeded};

fn file(owner: &str, grants: &[(&str, &str, &str)]) -> String {
    let mut text = format!("version = 1\nowner = '{owner}'\ncluster = 'prod'\n");
    for (workload, path, more) in grants {
        text += &format!("\n[[grant]]\nworkloads = ['{workload}']\npaths = ['{path}']\n{more}\n");
    }
    text
}

fn apply(rig: &Rig, text: &str, options: &str) -> Ran {
    fs::write(rig.eu.admin.folder.join("grants.toml"), text).unwrap();
    rig.eu
        .admin
        .attempt(
            &format!("cloudtaser-cli source grants apply grants.toml {options}"),
            "",
        )
        .unwrap()
}

fn app(rig: &Rig, workload: &str, path: &str) -> App {
    rig.store.put(path, r#"{"PW":"plain"}"#).unwrap();
    App::new(&rig.operator, workload, path)
}

#[test]
fn a_file_gives_its_grants_and_a_prune_takes_only_its_owners() {
    let (rig, front) = Rig::behind_a_front();
    let [own, by_hand, of_another] =
        ["own", "hand", "other"].map(|name| app(&rig, "shop/web", &format!("secret/data/{name}")));
    let shared = app(&rig, "team-a/default", "secret/data/smtp");
    let shop = file(
        "shop",
        &[
            ("shop/web", &own.paths, ""),
            ("team-*/default", &shared.paths, ""),
        ],
    );

    let drift = apply(&rig, &shop, "--dry-run");
    assert_has!(
        drift.stdout,
        "prod, role shop.web:\n  + workload shop/web\n  + path secret/data/own\n"
    );
    assert_has!(failed(drift), "differs from the files in 2 roles");
    own.refused();
    succeeded(apply(&rig, &shop, ""));
    own.is_served();
    cloudtaser_rig::until("the shared grant", || {
        shared.start().finish().status == Some(0)
    })
    .unwrap();

    front.line.lock().unwrap().written.clear();
    let as_saved = format!("\u{feff}{}\r\n\r\n", shop.replace('\n', " \r\n"));
    assert_has!(
        succeeded(apply(&rig, &as_saved, "--dry-run --prune")),
        "The store matches"
    );
    assert_has!(
        succeeded(apply(&rig, &as_saved, "--prune")),
        "Changed 0 of 2 roles"
    );
    let written = front.line.lock().unwrap().written.clone();
    assert!(
        written
            .iter()
            .all(|path| path.starts_with("auth/") && !path.contains("/role/")),
        "{written:?}"
    );

    succeeded(apply(
        &rig,
        &file("platform", &[("shop/web", &of_another.paths, "")]),
        "",
    ));
    succeeded(apply(&rig, &shop, "--dry-run"));
    rig.source(&format!("grant prod shop/web {}", by_hand.paths));
    let drift = apply(&rig, &shop, "--dry-run");
    assert_has!(drift.stdout, "! path secret/data/hand");
    failed(drift);

    let empty = file("shop", &[]);
    assert_has!(
        succeeded(apply(&rig, &empty, "")),
        "- path secret/data/own  (stays without --prune)"
    );
    own.is_served();
    succeeded(apply(&rig, &empty, "--prune"));
    own.refused();
    shared.refused();
    by_hand.is_served();
    of_another.is_served();
    succeeded(apply(&rig, &empty, "--dry-run"));
}

#[test]
fn a_right_or_a_setting_that_was_added_by_hand_is_drift() {
    let rig = Rig::new();
    let shop = file("shop", &[("shop/web", "secret/data/db", "")]);
    succeeded(apply(&rig, &shop, ""));
    succeeded(apply(&rig, &shop, "--dry-run"));
    let loosen = r#"bao policy read cloudtaser.prod.shop.web | sed 's/"read"/"read", "delete"/' |
        bao policy write cloudtaser.prod.shop.web -"#;
    rig.eu.admin.run(loosen).unwrap();
    rig.source("grant prod shop/web secret/data/db --token-period 20h");
    let drift = apply(&rig, &shop, "--dry-run");
    assert_has!(drift.stdout, "! delete on secret/data/db");
    assert_has!(drift.stdout, "! token period: 72000 s");
    failed(drift);
    assert_has!(
        rig.source("grants export"),
        "it also has delete on secret/data/db"
    );
}

#[test]
fn a_mistake_anywhere_changes_nothing_and_a_side_effect_needs_consent() {
    let rig = Rig::new();
    let good = ("shop/web", "secret/data/db", "");
    for (bad, words) in [
        (
            ("a/b", "secret/db", ""),
            "grants.toml:10: secret/db was not granted",
        ),
        (
            ("a/b", "secret/data/db", "cluster = 'typo'"),
            "grants.toml:10: no cluster is named typo",
        ),
        (
            ("A/b", "secret/data/db", ""),
            "grants.toml:11: \"A\" is not a valid name",
        ),
    ] {
        assert_has!(failed(apply(&rig, &file("shop", &[good, bad]), "")), words);
    }
    assert_eq!(rig.source("grants list --json").trim(), "[]");

    rig.source("grant prod bank/web secret/data/bank --role both");
    let joining = file("shop", &[("shop/web", "secret/data/db", "role = 'both'")]);
    assert_has!(
        failed(apply(&rig, &joining, "")),
        "shop/web would also read secret/data/bank",
        "nothing was granted"
    );
    succeeded(apply(&rig, &joining, "--yes"));
    succeeded(apply(&rig, &file("shop", &[]), "--prune"));
    let left = rig.source("grants list");
    assert!(
        left.contains("bank/web") && !left.contains("shop/web") && !left.contains("data/db"),
        "{left}"
    );
}

#[test]
fn demands_follow_the_file_and_a_prune_ends_leases() {
    let rig = Rig::new();
    let web = app(&rig, "shop/web", "secret/data/db");
    for (terms, is_served) in [
        ("images = ['example/other']", false),
        ("images = ['example/app:1']", true),
        ("require_enforced = true", false),
        ("", true),
    ] {
        succeeded(apply(
            &rig,
            &file("shop", &[("shop/web", &web.paths, terms)]),
            "--yes",
        ));
        assert_eq!(web.start().finish().status == Some(0), is_served, "{terms}");
    }

    let database = Database::start(&rig);
    let leased = database.app(&rig, 600, 600);
    succeeded(apply(
        &rig,
        &file("db", &[(&leased.workload(), &leased.paths, "")]),
        "--adopt",
    ));
    let mut running = leased.script("echo up; exec sleep inf");
    running.prints("up");
    assert_eq!(database.users_of(&leased).len(), 1);
    assert_has!(
        succeeded(apply(&rig, &file("db", &[]), "--prune")),
        "revoked 1 lease"
    );
    assert_eq!(database.users_of(&leased), [""; 0]);
    running.stop();
}

#[test]
fn an_export_has_no_drift_and_makes_the_same_grants_again() {
    let rig = Rig::new();
    let example = &blocks("guides/grants-as-code.md", Some("The file"), "toml").unwrap()[0];
    succeeded(apply(&rig, &example.replace("prod-us", "prod"), ""));
    for grant in [
        "a,b/web 'secret/data/it'\\''s \"x\"' --token-period 4h",
        "c/web secret/data/x --require-enforced --image example/web:4 --image example/web:5@sha256:ab",
        "d/web secret/data/x --role both",
        "e/api secret/data/x --role both",
    ] {
        rig.source(&format!("grant prod {grant}"));
    }
    let (listed, exported) = (
        rig.source("grants list --json"),
        rig.source("grants export --owner shop"),
    );
    assert_has!(exported, "a,b/web", "token_period = \"4h\"");
    let unadopted = apply(&rig, &exported, "--dry-run");
    assert_has!(
        unadopted.stderr,
        "In 3 roles, the store had a grant before a file named it"
    );
    succeeded(unadopted);

    succeeded(apply(&rig, &exported, "--adopt"));
    succeeded(apply(&rig, &file("shop", &[]), "--prune"));
    assert_eq!(rig.source("grants list --json").trim(), "[]");
    succeeded(apply(&rig, &exported, ""));
    assert_eq!(
        (
            rig.source("grants list --json"),
            rig.source("grants export --owner shop")
        ),
        (listed, exported)
    );
}

#[test]
#[ignore = "needs --full"]
fn five_thousand_grants_apply_diff_and_prune_with_a_progress_bar() {
    let rig = Rig::with_store(Storage::Raft, |_| Vec::new());
    let names = Vec::from_iter(
        (0..5000).map(|n| (format!("team-{n}/web"), format!("secret/data/team-{n}/*"))),
    );
    let grants = Vec::from_iter(
        names
            .iter()
            .map(|(workload, path)| (workload.as_str(), path.as_str(), "")),
    );
    let last = app(&rig, "team-4999/web", "secret/data/team-4999/db");
    fs::write(
        rig.eu.admin.folder.join("grants.toml"),
        file("platform", &grants),
    )
    .unwrap();
    let in_a_terminal = "python3 -c 'import pty, sys; pty.spawn(sys.argv[1:])' cloudtaser-cli source grants apply grants.toml";
    let shown = rig
        .eu
        .admin
        .with("TERM", "xterm")
        .run(in_a_terminal)
        .unwrap();
    assert!(
        shown.contains("Applying [") && shown.contains("Changed 5000 of 5000"),
        "{}",
        shown.lines().last().unwrap()
    );
    last.is_served();

    let commits = || {
        rig.store.admin("GET", "sys/leader", "").unwrap()["raft_committed_index"]
            .as_u64()
            .unwrap()
    };
    rig.port.stop().unwrap();
    let before = commits();
    assert_has!(
        succeeded(apply(&rig, &file("platform", &grants), "--prune")),
        "Changed 0 of 5000"
    );
    assert_eq!(commits(), before);
    rig.port.restart().unwrap();

    let few = file("platform", &grants[..10]);
    assert_has!(
        failed(apply(&rig, &few, "--dry-run --prune")),
        "in 4990 roles"
    );
    assert_has!(
        succeeded(apply(&rig, &few, "--prune")),
        "Changed 4990 of 5000"
    );
    last.refused();
    assert_eq!(rig.source("grants list").lines().count(), 11);
    rig.port_is_fine();
}
