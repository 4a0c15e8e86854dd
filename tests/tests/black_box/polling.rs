//! What watching costs the store, and what a store that lags does to the watchers. A front counts the Port's requests
//! to the real store, and stands in for a standby that is behind.

use cloudtaser_rig::until;
use serde_json::json;

use crate::rotation::ANNOUNCE;
use crate::support::Rig;
use crate::support::app::App;
use crate::support::fake_store::FakeStore;

fn rig_behind_a_front() -> (Rig, FakeStore) {
    let (rig, front) = Rig::behind_a_front();
    (rig.polling_each_second(), front)
}

fn wait_for_polls(front: &FakeStore, path: &str, polls: usize) {
    let before = front.requests_for(path);
    until("the polls", || front.requests_for(path) >= before + polls).unwrap();
}

#[test]
#[ignore = "needs --full"]
fn two_hundred_pods_that_watch_one_path_cost_as_many_polls_as_one_pod() {
    let (rig, front) = rig_behind_a_front();
    let (lone, popular) = (rig.plain_app().with("ROTATION", "restart"), rig.plain_app());
    let workloads = [
        popular.workload(),
        format!("{}/other", popular.pod.namespace),
    ];
    rig.eu
        .grant(&format!("prod {} {}", workloads[1], popular.paths))
        .unwrap();
    let crowd = workloads
        .iter()
        .cycle()
        .take(200)
        .map(|workload| App::new(&rig.operator, workload, &popular.paths));
    let mut crowd =
        Vec::from_iter(crowd.map(|app| app.with("ROTATION", "restart").script(ANNOUNCE)));
    crowd
        .iter_mut()
        .for_each(|running| assert_eq!(running.next_line(), "started plain"));

    // The lone pod's polls are the clock.
    let clock = lone.script(ANNOUNCE);
    wait_for_polls(&front, &lone.paths, 2);
    let count = || {
        let requested = front.requested.lock().unwrap();
        let with = |part: &str| requested.iter().filter(|path| path.ends_with(part)).count();
        (with(&lone.paths), with(&popular.paths), with("/login"))
    };
    let before = count();
    wait_for_polls(&front, &lone.paths, 5);
    let after = count();
    assert!(
        (after.1 - before.1).abs_diff(after.0 - before.0) <= 2 && after.2 == before.2,
        "{before:?} {after:?}"
    );

    // They were all watching.
    rig.store
        .put(&popular.paths, json!({ "PW": "two" }))
        .unwrap();
    crowd
        .iter_mut()
        .for_each(|running| assert_eq!(running.next_line(), "started two"));
    crowd
        .into_iter()
        .chain([clock])
        .for_each(|running| _ = running.stop());
}

#[test]
fn a_stale_read_a_recreated_key_quick_writes_and_restarts_cause_no_flapping() {
    let (rig, front) = rig_behind_a_front();
    let app = rig.app(json!({ "PW": "first" }));
    let (path, write) = (&app.paths, |value: &str| {
        rig.store.put(&app.paths, json!({ "PW": value })).unwrap()
    });
    let mut running = app.with("ROTATION", "restart").script(ANNOUNCE);
    assert_eq!(running.next_line(), "started first");
    let stale = rig.store.admin("GET", path, "").unwrap().to_string();

    // The new key has version 1, as the old one had.
    rig.store
        .admin("DELETE", &path.replace("/data/", "/metadata/"), "")
        .unwrap();
    write("recreated");
    assert_eq!(running.next_line(), "started recreated");

    for _ in 0..2 {
        front.reply(path, "200 OK", &stale);
        wait_for_polls(&front, path, 3);
        front.pass_on(path);
        wait_for_polls(&front, path, 1);
    }
    (1..=10).for_each(|number| write(&format!("write-{number}")));
    assert_eq!(running.next_line(), "started write-10");

    // A change that nobody was there to see.
    for (daemon, value) in [
        (&rig.port, "without-port"),
        (&rig.operator.daemon, "without-broker"),
    ] {
        daemon.kill();
        write(value);
        daemon.restart().unwrap();
        assert_eq!(running.next_line(), format!("started {value}"));
    }
    wait_for_polls(&front, path, 3);
    assert_eq!(running.stop().stdout, "");
}

#[test]
fn an_app_goes_back_to_a_value_only_on_the_active_nodes_word() {
    let (rig, front) = rig_behind_a_front();
    for path in ["kv/unversioned", "secret/data/versioned"] {
        let write = |value: &str| rig.store.put(path, json!({ "PW": value })).unwrap();
        write("first");
        rig.eu.grant(&format!("prod lagging/web {path}")).unwrap();
        let mut running = App::new(&rig.operator, "lagging/web", path)
            .with("ROTATION", "restart")
            .script(ANNOUNCE);
        assert_eq!(running.next_line(), "started first");
        let stale = rig.store.admin("GET", path, "").unwrap().to_string();
        write("second");
        assert_eq!(running.next_line(), "started second");

        front.line.lock().unwrap().stale.insert(path.into(), stale);
        wait_for_polls(&front, path, 12);
        front.line.lock().unwrap().stale.clear();
        write("third");
        assert_eq!(running.next_line(), "started third");
        write("first");
        assert_eq!(running.next_line(), "started first");
        running.stop();
    }
}

#[test]
fn pods_that_start_together_share_logins_and_each_login_is_revoked() {
    let (rig, front) = Rig::behind_a_front();
    let first = rig.plain_app();
    let apps = [(); 16].map(|()| App::new(&rig.operator, &first.workload(), &first.paths));
    let logins_and_revocations =
        || ["auth/cloudtaser/login", "auth/token/revoke-self"].map(|path| front.requests_for(path));
    // From here on the Port knows that the path has no lease.
    first.is_served();
    until("the first revocation", || logins_and_revocations()[1] > 0).unwrap();
    let before = logins_and_revocations();

    front.line.lock().unwrap().delay = std::time::Duration::from_millis(600);
    for running in apps.each_ref().map(App::start) {
        assert_eq!(running.environment()["PW"], "plain");
    }
    let logins = logins_and_revocations()[0] - before[0];
    assert!(logins < apps.len() / 2, "{logins}");
    until("each revocation", || {
        logins_and_revocations()[1] - before[1] >= logins
    })
    .unwrap();
    let records = rig.eu.audit().unwrap();
    assert!(apps.iter().all(|app| {
        records
            .iter()
            .any(|record| record["pod"] == app.pod.name.as_str())
    }));
}
