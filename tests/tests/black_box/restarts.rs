//! Each daemon can die at any time, and service returns with no command typed.

use std::fs;

use crate::support::Rig;

#[test]
fn each_daemon_can_be_killed_alone() {
    let rig = Rig::new();
    let app = rig.plain_app();
    for daemon in [&rig.port, &rig.relay.daemon, &rig.operator.daemon] {
        daemon.kill();
        let waiting = app.start();
        daemon.restart().unwrap();
        assert_eq!(waiting.environment()["PW"], "plain");
    }
}

#[test]
fn all_three_can_be_killed_and_come_back_in_any_order() {
    let rig = Rig::new();
    let app = rig.plain_app();
    let port = (&rig.port, "read the registry");
    let relay = (&rig.relay.daemon, "the relay is listening");
    let operator = (&rig.operator.daemon, "the broker is listening");
    for order in [
        [port, relay, operator],
        [port, operator, relay],
        [relay, port, operator],
        [relay, operator, port],
        [operator, port, relay],
        [operator, relay, port],
    ] {
        order.iter().for_each(|(daemon, _)| daemon.kill());
        for (daemon, started) in order {
            let before = daemon.log().matches(started).count();
            daemon.restart().unwrap();
            daemon.wait_for_log(started, before + 1).unwrap();
        }
        app.is_served();
    }
}

#[test]
fn a_stopped_port_is_named_until_the_deadline_passes() {
    let rig = Rig::new();
    let app = rig.plain_app();
    rig.port.signal(rustix::process::Signal::TERM).unwrap();
    rig.operator.wait_for("Ready", "PortUnreachable").unwrap();
    let ran = app.with("START_DEADLINE", "5s").start().finish();
    assert_eq!((ran.status, ran.stdout.as_str()), (Some(125), ""));
    assert_has!(
        ran.stderr,
        "gave up after 5s: ",
        "Port",
        "\n  On the EU host, check that the Port runs"
    );
}

#[test]
fn nothing_is_delivered_that_cannot_be_recorded() {
    let rig = Rig::new();
    let app = rig.plain_app();
    fs::remove_file(rig.eu.audit_file()).unwrap();
    fs::create_dir(rig.eu.audit_file()).unwrap();
    let mut waiting = app.start();
    waiting.retries("cannot write its audit log");
    rig.operator.wait_for("Ready", "AuditUnavailable").unwrap();
    fs::remove_dir(rig.eu.audit_file()).unwrap();
    assert_eq!(waiting.environment()["PW"], "plain");
    assert_eq!(rig.eu.audit().unwrap().len(), 1);
}
