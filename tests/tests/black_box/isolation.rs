//! One user's trouble stays theirs: a large registry, a quota, a slow database, a clock and a flood.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, thread};

use cloudtaser_protocol::SecretKey;
use cloudtaser_rig::until;
use jiff::Timestamp;
use rustix::process::Signal;
use serde_json::json;

use crate::rotation::ANNOUNCE;
use crate::support::app::App;
use crate::support::client::Caller;
use crate::support::database::{Database, renewed_at};
use crate::support::{Rig, activate, compile, error_of, shown_by, succeeded};

const CHANGES: &str = "cloudtaser-registry/data/changes";

fn set_quota(rig: &Rig, per_second: u32) {
    rig.store
        .admin(
            "POST",
            "sys/quotas/rate-limit/all",
            json!({ "rate": per_second }),
        )
        .unwrap();
}

/// Runs `work` while `crowd` threads each repeat `noise`.
fn beside<T>(crowd: usize, noise: impl Fn(usize) + Sync, work: impl FnOnce() -> T) -> T {
    let is_over = AtomicBool::new(false);
    let outcome = thread::scope(|scope| {
        for number in 0..crowd {
            let is_over = &is_over;
            let noise = &noise;
            scope.spawn(move || {
                while !is_over.load(Ordering::Relaxed) {
                    noise(number);
                }
            });
        }
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        is_over.store(true, Ordering::Relaxed);
        outcome
    });
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

#[test]
#[ignore = "needs --full"]
fn with_a_thousand_clusters_a_far_store_and_a_quota_starts_work_and_a_suspension_holds_in_five_seconds()
 {
    let (rig, front) = Rig::behind_a_front();
    let app = rig.plain_app();
    let other = rig.new_cluster(&[]);
    succeeded(activate(&other, &rig.eu.introduce("other").unwrap()));
    rig.eu
        .grant(&format!("other {} 'kv/*'", app.workload()))
        .unwrap();
    let many = Vec::from_iter((0..30).map(|n| format!("kv/many-{n}")));
    many.iter().for_each(|path| {
        rig.store
            .put(path, json!({ path.replace(['-', '/'], "_"): 1 }))
            .unwrap()
    });
    let greedy = app
        .presenting(&other, &app.token)
        .with("SECRET_PATHS", &many.join(","))
        .with("START_DEADLINE", "1s");
    let mut record = rig
        .store
        .admin("GET", "cloudtaser-registry/data/clusters/prod", "")
        .unwrap()["data"]["data"]
        .take();
    rig.port.kill();
    for number in 2..1000 {
        record["cluster"]["identity"]["key"] = json!(SecretKey::generate().public());
        record["cluster"]["introduced_by"] = json!(SecretKey::generate().public());
        rig.store
            .admin(
                "POST",
                &format!("cloudtaser-registry/data/clusters/c{number}"),
                json!({ "data": record }),
            )
            .unwrap();
    }
    set_quota(&rig, 100);
    front.line.lock().unwrap().delay = Duration::from_millis(200);
    rig.port.restart().unwrap();

    app.is_served();
    rig.port.wait_for_log("clusters=1000", 1).unwrap();
    let wait_for_checks = |count| {
        let before = front.requests_for(CHANGES);
        until("the checks", || {
            front.requests_for(CHANGES) >= before + count
        })
        .unwrap();
    };
    wait_for_checks(2);
    front.requested.lock().unwrap().clear();
    wait_for_checks(3);
    let requested = front.requested.lock().unwrap().clone();
    // The slow sweep reads one record every fifth check.
    assert!(
        requested
            .iter()
            .filter(|path| path.contains("/data/clusters/"))
            .count()
            <= 2,
        "{requested:?}"
    );

    // Another cluster now asks for several times the quota.
    let mut running = app.with("ROTATION", "restart").script(ANNOUNCE);
    running.prints("started plain");
    let suspended_at = beside(
        4,
        |_| _ = greedy.start().finish(),
        || {
            (0..3).for_each(|_| app.is_served());
            beside(
                1,
                |_| _ = app.with("START_DEADLINE", "1s").start().finish(),
                || {
                    rig.source("clusters suspend prod");
                    let suspended_at = Timestamp::now();
                    running.retries("the EU side has suspended prod");
                    cloudtaser_host::note!(
                        "The suspension ended the watch after {:#}.",
                        Timestamp::now().duration_since(suspended_at)
                    );
                    wait_for_checks(3);
                    suspended_at
                },
            )
        },
    );
    for record in rig
        .eu
        .audit()
        .unwrap()
        .iter()
        .filter(|record| record["cluster"] == "prod" && record["result"] == "allowed")
    {
        let time: Timestamp = record["time"].as_str().unwrap().parse().unwrap();
        assert!(time < suspended_at + Duration::from_secs(5), "{record}");
    }
    assert!(
        !rig.port.log().contains("ERROR the store's rate limit"),
        "the registry stayed fresh: {}",
        rig.port.log()
    );
    running.stop();
}

#[test]
fn commands_wait_out_a_quota_and_status_names_one_that_fails_requests() {
    let rig = Rig::new();
    let app = rig.plain_app();
    let mut role = rig
        .store
        .admin(
            "GET",
            &format!("auth/cloudtaser/role/prod.{}.web", app.pod.namespace),
            "",
        )
        .unwrap()["data"]
        .take();
    for number in 0..500 {
        role["bound_claims"]["sub"] = format!("prod/other-{number}/web").into();
        rig.store
            .admin(
                "POST",
                &format!("auth/cloudtaser/role/prod.other-{number}.web"),
                &role,
            )
            .unwrap();
    }
    set_quota(&rig, 100);
    let ran = rig
        .eu
        .admin
        .attempt(
            &format!(
                "cloudtaser-cli source grants remove prod {}",
                app.workload()
            ),
            "",
        )
        .unwrap();
    assert_has!(ran.stderr, "Waiting for the store's rate limit");
    succeeded(ran);
    assert_has!(app.refused(), "has no grant");

    let starved = App::new(&rig.operator, "starved/web", "kv/scarce");
    let plain = rig.plain_app();
    rig.store
        .put("kv/scarce", json!({ "PW": "plain" }))
        .unwrap();
    rig.eu.grant("prod starved/web kv/scarce").unwrap();
    rig.store
        .admin(
            "POST",
            "sys/quotas/rate-limit/kv",
            json!({ "path": "kv/", "rate": 1, "interval": "1h" }),
        )
        .unwrap();
    starved.is_served();
    let mut waiting = starved.start();
    waiting.retries("rate limit");
    plain.is_served();
    rig.port_shows("failing at the store's rate limit");
    rig.port
        .wait_for_log("failing at the store's rate limit", 1)
        .unwrap();
    waiting.never_started();
}

#[test]
fn a_frozen_database_delays_only_those_who_use_it() {
    let rig = Rig::new().polling_each_second();
    let frozen = Database::start_at(&rig, "frozen");
    let healthy = Database::start_at(&rig, "healthy");
    let plain = rig.plain_app();
    let stuck = frozen.app(&rig, 12, 3600).with("ENV_MAP", "username=PW");
    let fine = healthy.app(&rig, 9, 3600).with("ENV_MAP", "username=PW");
    let replica = || {
        App::new(&rig.operator, &stuck.workload(), &stuck.paths)
            .with("ENV_MAP", "username=PW")
            .script(ANNOUNCE)
    };
    let mut all = Vec::from_iter((0..20).map(|_| replica()));
    all.extend([
        fine.script(ANNOUNCE),
        plain.with("ROTATION", "restart").script(ANNOUNCE),
    ]);
    all.iter_mut()
        .for_each(|running| _ = running.prints("started"));
    let user = healthy.users_of(&fine);

    frozen.wire.state().blocks_tcp = true;
    let waiting = Vec::from_iter((0..60).map(|_| replica()));
    // For longer than a copy of the registry or that lease would last.
    for _ in 0..4 {
        let before = renewed_at(&rig, &fine);
        until("a renewal", || {
            let ran = plain.start().finish();
            assert_eq!((ran.status, ran.stderr.as_str()), (Some(0), ""));
            renewed_at(&rig, &fine) != before
        })
        .unwrap();
    }
    rig.store.put(&plain.paths, json!({ "PW": "two" })).unwrap();
    assert_eq!(all.last_mut().unwrap().next_line(), "started two");
    assert_eq!(healthy.users_of(&fine), user);
    let cause = format!("does not answer in time for {}", stuck.paths);
    rig.port_shows(&cause);
    rig.port.wait_for_log(&cause, 1).unwrap();
    for mut running in all.into_iter().chain(waiting) {
        running.0.kill().unwrap();
        running.0.wait().unwrap();
    }
}

/// Adds the seconds in the file `offset` to the wall clock.
const CLOCK: &str = r#"
#define _GNU_SOURCE
#include <stdio.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = syscall(SYS_clock_gettime, clock, time);
    FILE *file = clock == CLOCK_REALTIME ? fopen("offset", "r") : NULL;
    long offset;
    if (file && fscanf(file, "%ld", &offset) == 1) time->tv_sec += offset;
    if (file) fclose(file);
    return result;
}"#;

#[test]
fn a_port_whose_clock_is_off_is_not_ready_and_not_chosen() {
    let rig = Rig::new();
    let app = rig.plain_app();
    let (second, port) = rig.second_port();
    drop(port);
    let shell = second
        .shell
        .with("LD_PRELOAD", compile(CLOCK, "-shared -fPIC"));
    let metrics = cloudtaser_rig::free_port();
    shell
        .run(&format!("sed -i '1i metrics_port = {metrics}' port.toml"))
        .unwrap();
    let port = shell.daemon_line("port", "cloudtaser-port run").unwrap();
    port.wait_for_log("read the registry", 2).unwrap();
    rig.wait_for_ports(2);

    let set_clock = |seconds: i32| {
        cloudtaser_host::files::write_public(&shell.folder.join("offset"), &seconds.to_string())
            .unwrap()
    };
    for seconds in [120, -180] {
        set_clock(seconds);
        rig.wait_for_ports(1);
        (0..10).for_each(|_| app.is_served());
        shown_by(
            &shell,
            "cloudtaser-cli source status",
            "the clocks of the Port and the store differ",
        );
        assert_has!(error_of(&shell, "cloudtaser-cli source status"), "NTP");
        let measured = rig
            .eu
            .shell
            .run(&format!("curl -s http://127.0.0.1:{metrics}/metrics"))
            .unwrap();
        let skew = measured
            .lines()
            .find_map(|line| line.strip_prefix("cloudtaser_port_store_clock_skew_seconds"))
            .unwrap();
        assert!(
            (skew.rsplit(' ').next().unwrap().parse::<i32>().unwrap() + seconds).abs() < 10,
            "{skew}"
        );
        assert_has!(measured.replace("{}", ""), "cloudtaser_port_ready 0");
        set_clock(0);
        rig.wait_for_ports(2);
    }
}

#[test]
fn a_flood_of_refusals_costs_no_delivery_its_record_and_status_warns_first() {
    let rig = Rig::new();
    let app = rig.plain_app();
    let set = |settings: &str| {
        let reloads = rig.port.log().matches("reloaded the settings").count();
        let file = rig.eu.shell.folder.join("port.toml");
        fs::write(
            &file,
            format!("{settings}\n{}", fs::read_to_string(&file).unwrap()),
        )
        .unwrap();
        rig.port.signal(Signal::HUP).unwrap();
        rig.port
            .wait_for_log("reloaded the settings", reloads + 1)
            .unwrap();
    };
    set("audit_max_megabytes = 1\naudit_keep_files = 1");
    app.is_served();
    let strangers = Vec::from_iter((0..4).map(|_| App::new(&rig.operator, "flood/web", "kv/x")));
    let flood = |number: usize| {
        let Ok(mut caller) = Caller::try_new(&rig.operator, &strangers[number]) else {
            return;
        };
        let path = || {
            format!(
                "kv/{}",
                String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(500))
            )
        };
        caller.request.paths = std::iter::repeat_with(path).take(128).collect();
        assert!(caller.fetch().is_err());
    };
    let deliveries = || {
        rig.source(&format!(
            "audit --workload {} --result allowed",
            app.workload()
        ))
        .lines()
        .count()
    };
    beside(strangers.len(), flood, || {
        // It takes a thousand refusals, each with a handshake of its own.
        let rotated = || rig.eu.shell.run("ls audit.jsonl.00000[3-9]");
        cloudtaser_rig::eventually_within(
            Duration::from_secs(300),
            Duration::from_millis(200),
            "the third rotation",
            rotated,
        )
        .unwrap();
        app.is_served();
    });
    assert_eq!(deliveries(), 2);

    let refusals = || rig.source("audit --workload flood").lines().count();
    until("the archive", || {
        rig.eu
            .shell
            .run("ls -d audit-archive/000002-*[0-9]")
            .is_ok()
    })
    .unwrap();
    let recorded = refusals();
    set("audit_cluster_megabytes = 4");
    assert_has!(
        rig.port_shows("the audit records of prod are outgrowing their room"),
        "namespace flood"
    );
    assert_eq!(refusals(), recorded);
    rig.eu
        .shell
        .run("sed -i /^audit_cluster/d port.toml")
        .unwrap();
    set("audit_cluster_megabytes = 1");
    until("refusals to go", || refusals() < recorded).unwrap();
    assert_eq!(deliveries(), 2);
}
