//! The program behind `scripts/demo`.

use std::fs;
use std::process::{Command, Stdio};

use cloudtaser_rig::process::build_folder;
use cloudtaser_rig::until;
use rustix::process::Signal;
use tempfile::TempDir;

use crate::support::app::Running;

fn demo(scratch: &TempDir, secrets: &str, command: &[&str]) -> Running {
    fs::write(scratch.path().join("secrets.json"), secrets).unwrap();
    let mut demo = Command::new(build_folder().unwrap().join("cloudtaser-rig"));
    demo.args(["demo", "--secrets", "secrets.json", "--"])
        .args(command)
        .current_dir(scratch)
        .env("TMPDIR", scratch.path());
    // The caller's own store and cluster must be left alone.
    demo.env("BAO_ADDR", "https://127.0.0.1:1")
        .env("VAULT_NAMESPACE", "x")
        .env("KUBECONFIG", "/nonexistent");
    Running(
        demo.stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap(),
    )
}

fn processes_under(scratch: &TempDir) -> usize {
    let folders = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| fs::read_link(entry.ok()?.path().join("cwd")).ok());
    folders.filter(|folder| folder.starts_with(scratch)).count()
}

#[test]
fn the_output_and_status_are_the_commands_and_nothing_is_left() {
    let scratch = TempDir::new().unwrap();
    let secrets = "\u{feff}{\r\n \"PW\": \"a=b, c\",\r\n \"BIG\": 12345678901234567890\r\n}\r\n";
    let mut running = demo(
        &scratch,
        secrets,
        &[
            "sh",
            "-c",
            r#"setsid sleep 600 & trap 'exit 7' TERM; echo "$PW|$BIG"; while :; do sleep 0.05; done"#,
        ],
    );
    assert_eq!(running.prints(""), "a=b, c|12345678901234567890");
    assert!(processes_under(&scratch) >= 5);
    running.signal(Signal::TERM);
    let ran = running.finish();
    assert_eq!((ran.status, ran.stdout.as_str()), (Some(7), ""));
    assert_has!(
        ran.stderr,
        "source bootstrap",
        "tenant add",
        "relay add",
        "source introduce",
        "target activate",
        "source grant"
    );
    assert!(!ran.stderr.contains("a=b, c"));
    assert_eq!(
        (
            processes_under(&scratch),
            fs::read_dir(&scratch).unwrap().count()
        ),
        (0, 1)
    );
}

#[test]
fn killing_it_outright_leaves_nothing_running() {
    let scratch = TempDir::new().unwrap();
    let mut running = demo(
        &scratch,
        r#"{"A":"1"}"#,
        &["sh", "-c", "echo ready; exec sleep 600"],
    );
    running.prints("ready");
    running.signal(Signal::KILL);
    running.finish();
    until("the daemons to end", || processes_under(&scratch) == 0).unwrap();
}

#[test]
fn a_file_that_is_no_json_object_is_refused_without_quoting_it() {
    for (secrets, cause) in [
        (r#"{"PW": hunter2}"#, "line 1 column"),
        (r#""hunter2""#, "one JSON object"),
        ("{}", "one field"),
    ] {
        let ran = demo(&TempDir::new().unwrap(), secrets, &["true"]).finish();
        assert_eq!(ran.status, Some(125));
        assert_has!(ran.stderr, "secrets.json", cause);
        assert!(!ran.stderr.contains("hunter2"));
    }
}
