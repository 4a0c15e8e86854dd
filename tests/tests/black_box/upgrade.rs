//! The latest release's programs beside today's, as hosts and pods are upgraded in turn.

use std::fs;

use cloudtaser_rig::eu::{EuHost, RelayHost};
use cloudtaser_rig::operator::Operator;
use cloudtaser_rig::process::search_path;
use cloudtaser_rig::shell::{Shell, printed_command};
use cloudtaser_rig::store::{Storage, Store};
use cloudtaser_rig::system::System;
use cloudtaser_rig::{free_address, until};
use serde_json::json;

use crate::modes::Served;
use crate::rotation::ANNOUNCE;
use crate::support::app::{App, Running};
use crate::support::database::{Database, renewed_at};
use crate::support::pki::Pki;
use crate::support::versions::{Installed, OPERATOR, PORT, RELAY, Version};
use crate::support::{Rig, activate, kubernetes, succeeded, unique};

/// Everything in the store, on the hosts and in the cluster is written by the programs that are installed.
fn set_up_by(installed: &Installed) -> Rig {
    let folder = tempfile::tempdir().unwrap();
    let path = installed.search_path();
    let shell_of = |host| {
        Shell::new(host, &folder.path().join(host))
            .unwrap()
            .with("PATH", &path)
    };
    let store = Store::start(&folder.path().join("store"), Storage::Memory).unwrap();
    let relay = RelayHost::start_from(&shell_of("relay"), free_address()).unwrap();
    let mut eu = EuHost::bootstrap(
        &folder.path().join("eu"),
        &store,
        &[("PATH", path.to_str().unwrap())],
    )
    .unwrap();
    eu.shell = eu.shell.with("PATH", &path);
    eu.add_relay(&relay).unwrap();
    let token = eu.introduce("prod").unwrap();
    let port = eu.start_port().unwrap();
    let operator = Operator::start_from(
        kubernetes(),
        &shell_of("operator"),
        &unique("operator"),
        free_address(),
        &[],
    )
    .unwrap();
    succeeded(activate(&operator, &token));
    let system = System {
        cluster: "prod".into(),
        operator,
        port,
        relay,
        eu,
        store,
    };
    Rig::of(system, folder)
}

/// Two apps under one version of the wrapper, which run from the first mix to the last.
struct Witnesses {
    watching: App,
    watching_process: Running,
    leased: App,
    leased_process: Running,
    database_users: Vec<String>,
}

impl Witnesses {
    fn start(rig: &Rig, database: &Database, version: Version) -> Self {
        let watching = App {
            version,
            ..rig.plain_app()
        }
        .with("ROTATION", "restart");
        let leased = App {
            version,
            ..database.app(rig, 30, 7200)
        }
        .with("ENV_MAP", "username=PW")
        .with("ROTATION", "restart");
        let mut watching_process = watching.script(ANNOUNCE);
        let mut leased_process = leased.script(ANNOUNCE);
        watching_process.prints("started");
        leased_process.prints("started");
        let database_users = database.users_of(&leased);
        Self {
            watching,
            watching_process,
            leased,
            leased_process,
            database_users,
        }
    }

    fn are_served(&mut self, rig: &Rig, database: &Database, mix: &str) {
        let last_renewal = renewed_at(rig, &self.leased);
        let value = unique("value");
        rig.store
            .put(&self.watching.paths, json!({ "PW": value }))
            .unwrap();
        assert_eq!(
            self.watching_process.next_line(),
            format!("started {value}"),
            "{mix}"
        );

        let new_start = self.watching.with("ROTATION", "none");
        let ran = new_start.script("echo $PW").finish();
        assert_eq!(
            (ran.status, ran.stdout.trim()),
            (Some(0), value.as_str()),
            "{mix}: {}",
            ran.stderr
        );
        let ran = new_start
            .with("SECRET_PATHS", "secret/data/other/db")
            .script("echo $PW")
            .finish();
        assert_eq!((ran.status, ran.stdout.as_str()), (Some(125), ""), "{mix}");
        assert_has!(ran.stderr, "cloudtaser-cli source grant prod");

        until("a renewal", || {
            renewed_at(rig, &self.leased) != last_renewal
        })
        .unwrap();
        assert_eq!(
            database.users_of(&self.leased),
            self.database_users,
            "{mix}"
        );
    }
}

#[test]
#[ignore = "needs --full"]
fn in_every_mix_with_the_latest_release_pods_start_rotate_and_keep_their_leases() {
    use Version::{Release, Today};

    let installed = Installed::release();
    let rig = set_up_by(&installed).polling_each_second();
    let database = Database::start(&rig);
    let mut witnesses = [Release, Today].map(|version| Witnesses::start(&rig, &database, version));
    let daemon_of = |program| match program {
        PORT => &rig.port,
        RELAY => &rig.relay.daemon,
        _ => &rig.operator.daemon,
    };
    let version_of = |program| {
        let running =
            fs::read_link(format!("/proc/{}/exe", daemon_of(program).pid().unwrap())).unwrap();
        let is_running =
            |version: &Version| version.program(program).canonicalize().unwrap() == running;
        [Release, Today].into_iter().find(is_running).unwrap()
    };

    // One daemon changes at each step. The first changes nothing, and together they pass through all eight mixes.
    let steps = [
        (PORT, Release),
        (OPERATOR, Today),
        (RELAY, Today),
        (OPERATOR, Release),
        (PORT, Today),
        (RELAY, Release),
        (OPERATOR, Today),
        (RELAY, Today),
    ];
    let mut mixes = Vec::new();
    for (program, version) in steps {
        installed.install(program, version);
        daemon_of(program).stop().unwrap();
        daemon_of(program).restart().unwrap();
        let step = format!("after {program} became {version:?}, following {mixes:?}");
        for of_one_wrapper in &mut witnesses {
            of_one_wrapper.are_served(&rig, &database, &step);
        }
        let mix = [PORT, RELAY, OPERATOR].map(version_of);
        assert!(!mixes.contains(&mix), "{mix:?} came twice");
        mixes.push(mix);
    }

    for Witnesses {
        leased,
        leased_process,
        watching_process,
        ..
    } in witnesses
    {
        assert_eq!(watching_process.stop().stdout, "");
        assert_eq!(leased_process.stop().stdout, "", "the app was restarted");
        until("the revocation", || database.users_of(&leased).is_empty()).unwrap();
    }
}

#[test]
#[ignore = "needs --full"]
fn the_latest_releases_port_serves_beside_a_new_one_and_all_that_it_stored_opens() {
    let installed = Installed::release();
    installed.install(RELAY, Version::Today);
    installed.install(OPERATOR, Version::Today);
    let rig = set_up_by(&installed).polling_each_second();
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

    // The old Port knows no stand-in, whether or not the container has annotations too.
    let standing_in = plain.with_stand_in(&[("PW", "KEY")], "none");
    let with_a_stand_in = |app: &App| crate::stand_ins::start(app, "echo $KEY").finish();
    for app in [
        &standing_in,
        &standing_in.with("SECRET_PATHS", &plain.paths),
    ] {
        assert_has!(
            with_a_stand_in(app).stderr,
            "knows no stand-ins",
            "Upgrade the Port"
        );
    }

    let signing = Pki::start(&rig).role("web", json!({}));
    let certified = Served::new(&plain, crate::certificates::spec(&signing, json!({})));
    assert_has!(
        certified.refused(),
        format!(
            "the Port {} knows no certificates",
            rig.port_key().public().fingerprint()
        ),
        "Upgrade the Port"
    );

    let (new, new_port) = rig.second_port();
    let new_admin = new.admin.with("PATH", search_path().unwrap());
    new_admin
        .run("cloudtaser-cli source grant prod 'late-*/web' kv/common")
        .unwrap();
    // The broker now chooses the Port that can.
    new_admin
        .run(&format!(
            "cloudtaser-cli source grant prod {} {signing}",
            plain.workload()
        ))
        .unwrap();
    for _ in 0..8 {
        assert_has!(
            certified.output_of("cat $KEYS/tls.crt"),
            "BEGIN CERTIFICATE"
        );
    }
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
    assert_eq!(with_a_stand_in(&standing_in).stdout, "plain\n");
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
