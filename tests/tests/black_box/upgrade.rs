//! The latest release's Port and CLI beside today's, as hosts are upgraded in turn.

use std::path::Path;

use cloudtaser_rig::eu::{EuHost, RelayHost};
use cloudtaser_rig::operator::Operator;
use cloudtaser_rig::process::search_path;
use cloudtaser_rig::shell::{Shell, printed_command};
use cloudtaser_rig::store::{Storage, Store};
use cloudtaser_rig::system::System;
use cloudtaser_rig::until;
use serde_json::json;

use crate::rotation::ANNOUNCE;
use crate::support::app::App;
use crate::support::database::Database;
use crate::support::{Rig, activate, kubernetes, succeeded, unique};

/// The `PATH` of a host that runs that release.
fn path_of_release(folder: &Path) -> String {
    let build = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/build-previous");
    let programs = Shell::new("build", folder)
        .unwrap()
        .for_cargo()
        .run(build)
        .unwrap();
    format!("{}:{}", programs.trim(), search_path().unwrap().display())
}

/// Everything in the store and on the host is written by that release.
fn set_up_by_release(folder: tempfile::TempDir, path: &str) -> Rig {
    let store = Store::start(&folder.path().join("store"), Storage::Memory).unwrap();
    let relay = RelayHost::start(&folder.path().join("relay")).unwrap();
    let mut eu = EuHost::bootstrap(&folder.path().join("eu"), &store, &[("PATH", path)]).unwrap();
    eu.shell = eu.shell.with("PATH", path);
    eu.add_relay(&relay).unwrap();
    let token = eu.introduce("prod").unwrap();
    let port = eu.start_port().unwrap();
    let operator = Operator::start(
        kubernetes(),
        &folder.path().join("operator"),
        &unique("operator"),
        &[],
    )
    .unwrap();
    succeeded(activate(&operator, &token));
    Rig::of(
        System {
            cluster: "prod".into(),
            operator,
            port,
            relay,
            eu,
            store,
        },
        folder,
    )
}

#[test]
#[ignore = "needs --full"]
fn the_latest_releases_port_serves_beside_a_new_one_and_all_that_it_stored_opens() {
    let folder = tempfile::tempdir().unwrap();
    let path = path_of_release(folder.path());
    let rig = set_up_by_release(folder, &path).polling_each_second();
    let database = Database::start(&rig);
    let plain = rig.plain_app();
    let leased = database
        .app(&rig, 30, 7200)
        .with("ENV_MAP", "username=PW")
        .with("ROTATION", "restart");
    let mut running = [
        leased.script(ANNOUNCE),
        plain.with("ROTATION", "restart").script(ANNOUNCE),
    ];
    running
        .iter_mut()
        .for_each(|running| _ = running.prints("started"));
    let user = database.users_of(&leased);
    rig.eu.grant("prod 'early-*/web' kv/common").unwrap();
    rig.store
        .put("kv/common", json!({ "PW": "plain" }))
        .unwrap();

    let (new, new_port) = rig.second_port();
    let new_admin = new.admin.with("PATH", search_path().unwrap());
    new_admin
        .run("cloudtaser-cli source grant prod 'late-*/web' kv/common")
        .unwrap();
    let shared = ["early-a/web", "late-a/web"]
        .map(|workload| App::new(&rig.operator, workload, "kv/common"));
    let delivers = |host: &EuHost, app: &App| {
        let count = || {
            host.audit()
                .unwrap()
                .iter()
                .filter(|record| record["pod_uid"] == app.pod.uid && record["result"] == "allowed")
                .count()
        };
        let before = count();
        until("a delivery by that Port", || {
            app.start().finish().status == Some(0) && count() > before
        })
        .unwrap();
    };
    for host in [&rig.eu, &new] {
        [&plain, &shared[0], &shared[1]]
            .iter()
            .for_each(|app| delivers(host, app));
    }
    for admin in [&rig.eu.admin, &new_admin] {
        let printed = admin
            .run("cloudtaser-cli source clusters suspend prod")
            .unwrap();
        rig.operator.wait_for("Ready", "ClusterSuspended").unwrap();
        admin
            .run(printed_command(&printed, "cloudtaser-cli source clusters resume").unwrap())
            .unwrap();
        rig.wait_for_ports(2);
    }

    // The first host's turn. The tickets are those that its old Port sealed.
    rig.port.stop().unwrap();
    let upgraded = rig.eu.shell.with("PATH", search_path().unwrap());
    let _port = upgraded.daemon_line("port", "cloudtaser-port run").unwrap();
    rig.wait_for_ports(2);
    new_port.stop().unwrap();
    let renewals = rig.records(&leased, "renewal").len();
    delivers(&rig.eu, &shared[0]);
    rig.operator.daemon.restart().unwrap();
    until("a renewal", || {
        rig.records(&leased, "renewal").len() > renewals
    })
    .unwrap();
    rig.store.put(&plain.paths, json!({ "PW": "two" })).unwrap();
    assert_eq!(running[1].next_line(), "started two");
    assert_eq!(database.users_of(&leased), user);
    cloudtaser_rig::eventually("no fault", || upgraded.run("cloudtaser-cli source status"))
        .unwrap();
    assert_has!(
        upgraded.run("cloudtaser-cli source audit").unwrap(),
        "allowed introduction prod"
    );

    // The upgrade step.
    let revocations = || {
        Vec::from_iter(
            rig.records(&leased, "revocation")
                .iter()
                .map(|record| record["reason"].clone()),
        )
    };
    running
        .into_iter()
        .for_each(|running| assert_eq!(running.stop().stdout, ""));
    until("a record", || {
        revocations() == [json!("RevocationUnconfirmed")]
    })
    .unwrap();
    rig.eu
        .admin
        .with("PATH", search_path().unwrap())
        .run("cloudtaser-cli source bootstrap")
        .unwrap();
    succeeded(leased.start().finish());
    until("a confirmed one", || {
        revocations().get(1).is_some_and(|reason| reason.is_null())
    })
    .unwrap();
}
