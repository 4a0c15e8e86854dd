//! `source audit`, and the log's rotation.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::app::App;
use crate::support::{Rig, error_of, failed, succeeded};

fn found(rig: &Rig, filters: &str) -> Vec<Value> {
    let printed = rig
        .eu
        .shell
        .run(&format!("cloudtaser-cli source audit --json {filters}"))
        .unwrap();
    printed
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[test]
fn each_filter_picks_its_records() {
    let rig = Rig::new();
    let (first, second) = (rig.plain_app(), rig.plain_app());
    first.is_served();
    second.is_served();
    let refusal = App::new(&rig.operator, &first.workload(), "kv/other").refused();
    let all = rig.eu.audit().unwrap();
    let [_introduction, of_first, of_second, refused] = &all[..] else {
        panic!("{all:?}")
    };
    let (namespace, time) = (&first.pod.namespace, of_second["time"].as_str().unwrap());
    for (filters, expected) in [
        (String::new(), all.iter().collect()),
        ("--cluster prod --since 1h".into(), all.iter().collect()),
        ("--cluster other".into(), vec![]),
        (format!("--workload {namespace}"), vec![of_first, refused]),
        (
            format!("--workload {} --result allowed", first.workload()),
            vec![of_first],
        ),
        (format!("--path {}", second.paths), vec![of_second]),
        ("--path 'secret/+/team-*'".into(), vec![of_first, of_second]),
        ("--result refused".into(), vec![refused]),
        (
            format!("--request {}", rig.record_of(&refusal)["request"]),
            vec![refused],
        ),
        (format!("--since {time}"), vec![of_second, refused]),
        (
            format!("--since 2020-01-01 --until {time} --workload {namespace}"),
            vec![of_first],
        ),
    ] {
        assert_eq!(
            Vec::from_iter(&found(&rig, &filters)),
            expected,
            "{filters}"
        );
    }
    let shown = rig
        .eu
        .shell
        .run("cloudtaser-cli source audit --result refused")
        .unwrap();
    assert_has!(
        shown,
        format!("Z refused delivery prod {} pod=", first.workload()),
        "PathDenied: the store denied"
    );
    assert_has!(
        error_of(
            &rig.eu.shell,
            "cloudtaser-cli source audit --since yesterday"
        ),
        "write it like 90m"
    );
}

#[test]
fn a_follower_loses_nothing_to_rotation_and_older_files_are_archived() {
    let rig = Rig::new();
    let (app, folder) = (rig.plain_app(), &rig.eu.shell.folder);
    let settings = fs::read_to_string(folder.join("port.toml")).unwrap();
    fs::write(
        folder.join("port.toml"),
        format!("audit_max_megabytes = 1\naudit_keep_files = 2\n{settings}"),
    )
    .unwrap();
    rig.port.signal(Signal::HUP).unwrap();
    rig.port.wait_for_log("reloaded the settings", 1).unwrap();

    let follower = rig
        .eu
        .shell
        .daemon_line("follower", "cloudtaser-cli source audit --follow")
        .unwrap();
    for round in 1..=3 {
        // As a power cut might leave it, and enough to fill the file.
        rig.eu
            .shell
            .run("head -c 1048576 /dev/zero >> audit.jsonl")
            .unwrap();
        app.is_served();
        follower.wait_for_log("allowed delivery", round).unwrap();
    }
    cloudtaser_rig::until("the oldest file to be archived", || {
        rig.eu.shell.run("echo audit.*").unwrap()
            == "audit.jsonl audit.jsonl.000002 audit.jsonl.000003\n"
    })
    .unwrap();
    assert_eq!(follower.log().matches("allowed ").count(), 4);
    let ran = rig
        .eu
        .shell
        .attempt("cloudtaser-cli source audit", "")
        .unwrap();
    assert_eq!(ran.stdout.lines().count(), 4);
    assert_has!(ran.stderr, "Skipped 3 lines");
    assert_has!(rig.source("audit verify"), "Checked 4 records");
}

#[test]
fn verify_names_the_first_record_that_was_tampered_with() {
    let rig = Rig::new();
    let (app, shell) = (rig.plain_app(), &rig.eu.shell);
    app.is_served();
    rig.port.restart().unwrap();
    app.is_served();
    app.is_served();
    let passed = shell.run("cloudtaser-cli source audit verify").unwrap();
    assert_has!(passed, "Checked 4 records", "Root on the Port's host");
    let checkpoint = passed.lines().last().unwrap();

    let key = rig.port_key().public();
    let of_copy = |edit: &str, options: &str| {
        let line = format!(
            "sed '{edit}' audit.jsonl > copy && cloudtaser-cli source audit verify copy {options}"
        );
        shell.attempt(&line, "").unwrap()
    };
    let options = format!("--key {key} {checkpoint}");
    succeeded(of_copy("s/$/\\r/", &options));
    for (edit, finding) in [
        ("2s/team-/maet-/", "record 2 ("),
        ("3d", "record 3 is missing"),
        ("2{h;d};3G", "was reordered"),
        ("$d", "record 4 is missing"),
    ] {
        assert_has!(failed(of_copy(edit, &options)), finding);
    }
    let stranger = cloudtaser_protocol::SecretKey::generate().public();
    assert_has!(
        failed(of_copy("", &format!("--key {stranger}"))),
        "which was not given"
    );

    // The manual's lines need no part of this product.
    let by_hand = cloudtaser_rig::manual::blocks("reference/audit.md", Some("Verifying"), "sh")
        .unwrap()
        .pop()
        .unwrap();
    fs::write(shell.folder.join("port.pem"), key.to_pem().unwrap()).unwrap();
    assert_has!(
        shell.run(&format!("set -e\n{by_hand}")).unwrap(),
        "Verified Successfully"
    );
}
