//! What was withdrawn stays withdrawn: through a restore of the store, a restart of the Port, damage and rewrites.

use std::fs;

use cloudtaser_protocol::SecretKey;
use cloudtaser_rig::shell::printed_command;
use cloudtaser_rig::store::{Storage, program};
use cloudtaser_rig::{eventually, until};
use serde_json::{Value, json};

use crate::support::app::App;
use crate::support::client::log_in;
use crate::support::{Rig, activate, succeeded};

const PROD: &str = "cloudtaser-registry/data/clusters/prod";

pub fn back_up(rig: &Rig) {
    rig.eu
        .admin
        .run(&format!(
            "{} operator raft snapshot save backup",
            store_variables()
        ))
        .unwrap();
}

/// Returns once the Port reads the restored store.
pub fn restore(rig: &Rig) {
    rig.store
        .put("kv/after-the-backup", json!({ "a": 1 }))
        .unwrap();
    rig.eu
        .admin
        .run(&format!(
            "{} operator raft snapshot restore backup",
            store_variables()
        ))
        .unwrap();
    let is_restored = || {
        rig.store
            .request(
                &rig.store.root_token,
                "GET",
                "kv/after-the-backup",
                String::new(),
            )
            .unwrap()
            .0
            == 404
    };
    until("the restore", is_restored).unwrap();
}

fn store_variables() -> String {
    format!(
        "VAULT_ADDR=$BAO_ADDR VAULT_CACERT=$BAO_CACERT VAULT_TOKEN=$BAO_TOKEN {}",
        program()
    )
}

fn is_served(app: &App) -> bool {
    app.with("START_DEADLINE", "1s").start().finish().status == Some(0)
}

fn in_new_cluster(rig: &Rig, name: &str, app: &App) -> (App, cloudtaser_rig::operator::Operator) {
    let operator = rig.new_cluster(&[]);
    succeeded(activate(
        &operator,
        &rig.eu.introduce(&format!("{name} --replace")).unwrap(),
    ));
    rig.eu
        .grant(&format!("{name} {} {}", app.workload(), app.paths))
        .unwrap();
    (app.presenting(&operator, &app.token), operator)
}

#[test]
fn a_restored_store_gives_nothing_back_until_it_is_reapplied_or_accepted() {
    let rig = Rig::with_store(Storage::Raft, |_| Vec::new());
    let [kept, removed, narrowed, stricter] = [(); 4].map(|()| rig.plain_app());
    let beside = narrowed.with("SECRET_PATHS", &format!("{}2", narrowed.paths));
    rig.store
        .put(&format!("{}2", narrowed.paths), json!({ "PW": "plain" }))
        .unwrap();
    rig.eu
        .grant(&format!("prod {} {}2", narrowed.workload(), narrowed.paths))
        .unwrap();
    let [revoked, suspended, replaced] =
        ["revoked", "suspended", "replaced"].map(|name| in_new_cluster(&rig, name, &kept));
    let stolen = SecretKey::generate();
    rig.source(&format!("ports add {}", stolen.public()));
    let thief_logs_in = || {
        log_in(
            &rig.store,
            &stolen,
            "port",
            json!({ "aud": "cloudtaser-registry", "sub": "port" }),
        )
        .is_some()
    };
    let withdrawn = [
        &removed,
        &narrowed,
        &stricter,
        &revoked.0,
        &suspended.0,
        &replaced.0,
    ];
    withdrawn.iter().for_each(|app| app.is_served());
    back_up(&rig);

    rig.source(&format!("grants remove prod {}", removed.workload()));
    rig.source(&format!(
        "grants remove prod {} 'secret/data/{}/*'",
        narrowed.workload(),
        narrowed.pod.namespace
    ));
    rig.eu
        .grant(&format!(
            "prod {} {} --require-enforced",
            stricter.workload(),
            stricter.paths
        ))
        .unwrap();
    rig.source(&format!("ports remove {} --stolen", stolen.public()));
    let successor = eventually("the Port to log in again", || {
        anyhow::ensure!(is_served(&kept));
        Ok(in_new_cluster(&rig, "replaced", &kept))
    });
    let successor = successor.unwrap();
    rig.source("clusters revoke revoked");
    rig.source("clusters suspend suspended");
    suspended.1.wait_for("Ready", "ClusterSuspended").unwrap();
    let holds = || {
        for app in [&kept, &beside, &successor.0] {
            app.is_served();
        }
        assert_eq!(withdrawn.map(is_served), [false; 6]);
        assert!(
            !rig.operator.link().unwrap()["status"]["accepted"]
                .to_string()
                .contains(&stolen.public().to_string())
        );
    };

    restore(&rig);
    let shown = rig.port_shows("the store was restored");
    holds();
    assert!(
        thief_logs_in(),
        "only an administrator can change whom the store trusts"
    );
    let recorded = rig.source("audit --result failed");
    assert_has!(
        recorded,
        "revocation of revoked",
        "suspension of suspended",
        "replacement of replaced",
        "stolen Port",
        removed.workload()
    );
    fs::remove_file(rig.eu.shell.folder.join("registry-cache.json")).unwrap();
    rig.port.restart().unwrap();
    holds();
    assert_has!(rig.source_error("status"), "the store was restored");

    let reapply = printed_command(&shown, "cloudtaser-cli source restore reapply").unwrap();
    assert_has!(
        rig.eu.admin.run(reapply).unwrap(),
        "The store has them again"
    );
    assert!(!thief_logs_in());
    assert_has!(
        rig.source_error(&format!("ports add {}", stolen.public())),
        "removed as stolen"
    );
    rig.port_is_fine();
    // Now the store alone sees to it.
    rig.port.kill();
    rig.eu.shell.run("rm withdrawals.json").unwrap();
    rig.port.restart().unwrap();
    holds();

    restore(&rig);
    rig.port_shows("the store was restored");
    assert_has!(rig.source_error("restore accept"), "nothing was changed");
    rig.source("restore accept --yes");
    for app in withdrawn {
        until("what the backup allowed", || is_served(app)).unwrap();
    }
    rig.port_is_fine();
}

#[test]
fn no_command_builds_on_what_a_restore_has_brought_back() {
    let rig = Rig::with_store(Storage::Raft, |_| Vec::new());
    let [regranted, removed] = [(); 2].map(|()| rig.plain_app());
    let stolen = SecretKey::generate().public();
    rig.source(&format!("ports add {stolen}"));
    back_up(&rig);

    for app in [&regranted, &removed] {
        rig.source(&format!("grants remove prod {}", app.workload()));
    }
    let grant = |app: &App| format!("grant prod {} {}", app.workload(), app.paths);
    rig.source(&format!("{} --require-enforced", grant(&regranted)));
    rig.source(&format!("ports remove {stolen} --stolen"));
    let _first = in_new_cluster(&rig, "later", &removed);
    rig.source("clusters revoke later");
    let (later, _second) = in_new_cluster(&rig, "later", &removed);
    later.is_served();

    restore(&rig);
    crate::support::shown_by(
        &rig.eu.admin,
        "cloudtaser-cli source grants list",
        "The Ports uphold the demands",
    );
    crate::support::shown_by(
        &rig.eu.admin,
        "cloudtaser-cli source ports list",
        "stolen Port",
    );
    until("every row", || {
        rig.eu
            .admin
            .attempt("cloudtaser-cli source grants list", "")
            .unwrap()
            .stderr
            .contains(&removed.workload())
    })
    .unwrap();
    assert_eq!([&regranted, &removed].map(is_served), [false; 2]);
    assert_has!(
        rig.source_error(&grant(&removed)),
        "Nothing was granted",
        "restore reapply"
    );
    rig.port_shows("the store was restored");
    until("the Port to read that cluster", || {
        rig.source("audit --result failed")
            .contains("revocation of later")
    })
    .unwrap();
    assert_has!(rig.source_error("introduce later"), "restore reapply");
    let listed: Value = rig.source("clusters list --json").parse().unwrap();
    assert_eq!(
        [&listed[0]["name"], &listed[0]["state"]],
        ["later", "revoked"]
    );
    assert_has!(
        rig.source(&format!("ports remove {stolen}")),
        "The thief could read"
    );
    assert_has!(
        rig.source_error(&format!("ports add {stolen}")),
        "removed as stolen"
    );

    // A Port on a new host finds the rows that this one has put back.
    rig.port.kill();
    rig.eu
        .shell
        .run("rm withdrawals.json registry-cache.json")
        .unwrap();
    rig.port.restart().unwrap();
    rig.port_shows("the store was restored");
    rig.source("restore reapply");
    rig.source(&grant(&removed));
    until("the new grant", || is_served(&removed)).unwrap();
    assert!(!is_served(&regranted));
    rig.port_is_fine();
}

#[test]
fn removals_go_on_working_when_more_were_made_than_the_registry_keeps() {
    let rig = Rig::new();
    let app = rig.plain_app();
    let workload = app.workload();
    for round in 0..8 {
        let paths = Vec::from_iter((0..150).map(|n| format!("kv/{round}/{n:0>460}"))).join(" ");
        fs::write(rig.eu.shell.folder.join("paths"), paths).unwrap();
        rig.source(&format!("grant prod {workload} $(cat paths)"));
        rig.source(&format!("grants remove prod {workload} $(cat paths)"));
    }
    app.is_served();
    rig.source(&format!("grants remove prod {workload}"));
    assert!(!is_served(&app));
    let remembers = |text: &str| {
        fs::read_to_string(rig.eu.shell.folder.join("withdrawals.json"))
            .unwrap()
            .contains(text)
    };
    until("the oldest to be forgotten", || {
        remembers(&format!("workload {workload}")) && !remembers("kv/0/")
    })
    .unwrap();
    assert!(remembers("kv/7/"));
    rig.port_is_fine();
    assert!(!rig.source("audit").contains("restore"));
}

#[test]
fn a_rewrite_keeps_unknown_fields_and_neither_it_nor_a_revocation_lifts_a_suspension() {
    let rig = Rig::new();
    let app = rig.plain_app();
    let stored = |path| rig.store.admin("GET", path, "").unwrap()["data"]["data"].take();
    let write = |path, record: &Value| {
        rig.store
            .admin("POST", path, json!({ "data": record }))
            .unwrap()
    };
    let mut record = stored(PROD);
    record["later"] = json!({ "a": [1] });
    record["cluster"]["identity"]["later"] = 2.into();
    write(PROD, &record);
    let roster = "cloudtaser-registry/data/roster";
    let mut listed = stored(roster);
    listed["relays"][0]["later"] = 3.into();
    write(roster, &listed);

    rig.source(&format!("ports add {}", SecretKey::generate().public()));
    rig.source("clusters suspend prod");
    assert_eq!(
        [
            &stored(PROD)["later"],
            &stored(PROD)["cluster"]["identity"]["later"],
            &stored(roster)["relays"][0]["later"]
        ],
        [&record["later"], &json!(2), &json!(3)]
    );
    rig.operator.wait_for("Ready", "ClusterSuspended").unwrap();

    // As `bao kv rollback` does.
    write(PROD, &record);
    rig.port_shows("has lost the suspension of prod");
    assert!(!is_served(&app));
    rig.source("restore reapply");
    assert_has!(rig.source("clusters revoke prod"), "stays suspended");
    assert_eq!(stored(PROD)["later"], record["later"]);
    let activated = activate(&rig.operator, &rig.eu.introduce("prod").unwrap());
    assert_has!(activated.stderr, "has suspended prod");
    assert!(stored(PROD)["suspended_at"].is_string() && !is_served(&app));
    rig.source("clusters resume prod");
    rig.operator.wait_for("Ready", "Ready").unwrap();
    app.is_served();
}

#[test]
fn a_damaged_record_is_named_and_its_cluster_can_still_be_cut_off_or_replaced() {
    let rig = Rig::new();
    let app = rig.plain_app();
    let whole = rig.store.admin("GET", PROD, "").unwrap()["data"]["data"].take();
    let write = |record: &Value| {
        rig.store
            .admin("POST", PROD, json!({ "data": record }))
            .unwrap()
    };
    let state = || rig.source("clusters list --json").parse::<Value>().unwrap()[0]["state"].take();
    let damaged = json!({ "format": 1, "cluster": 7 });

    write(&damaged);
    assert_eq!(state(), "unreadable");
    until("a refusal", || !is_served(&app)).unwrap();
    rig.port_shows("clusters/prod is damaged");
    rig.source("clusters suspend prod");
    rig.source(&format!("grants list prod --workload {}", app.workload()));
    until("the Port to hear of it", || {
        rig.eu
            .shell
            .run("grep -q '\"suspended_at\":\"' withdrawals.json")
            .is_ok()
    })
    .unwrap();
    write(&whole);
    rig.port_shows("has lost the suspension of prod");
    rig.source("clusters resume prod");
    app.is_served();

    for record in [
        &damaged,
        &json!({ "format": 2 }),
        &json!({ "nothing": "of ours" }),
    ] {
        write(record);
        rig.source("clusters revoke prod");
        assert_eq!(state(), "revoked");
    }
    write(&damaged);
    assert_has!(rig.source_error("introduce prod"), "is damaged");
    let token = rig.eu.introduce("prod --replace").unwrap();
    rig.source("restore accept --yes");
    succeeded(activate(&rig.operator, &token));
    app.is_served();

    rig.port.kill();
    rig.eu.shell.run("echo '{' > withdrawals.json").unwrap();
    rig.port.restart().unwrap();
    rig.port_shows("could not read its record of withdrawals");
    app.is_served();
}
