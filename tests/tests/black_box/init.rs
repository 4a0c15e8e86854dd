//! The wrapper as an init. Where tini defines what is right, each case runs under tini too.

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpListener;

use cloudtaser_rig::process::static_wrapper;
use cloudtaser_rig::{eventually, free_address};
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};

use crate::support::app::{App, Running, read_until};
use crate::support::{Rig, shared};

const INITS: [&[&str]; 2] = [&["WRAPPER", "--"], &["tini", "--"]];
const AS_PROCESS_1: &[&str] = &[
    "unshare",
    "--user",
    "--map-root-user",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
];
const UNTIL_A_TRAP: &str = "echo ready; while :; do sleep 0.05; done";

/// With nothing to watch, the wrapper would become the app.
fn watching() -> App {
    shared().plain_app().with("ROTATION", "restart")
}

fn script(app: &App, init: &[&str], script: &str) -> Running {
    app.spawn(&[init, &["sh", "-c", script]].concat())
}

/// The process that `unshare` forked.
fn process_1(running: &Running) -> Pid {
    let children = format!("/proc/{0}/task/{0}/children", running.0.id());
    Pid::from_raw(
        eventually("the fork", || {
            Ok(fs::read_to_string(&children)?.trim().parse()?)
        })
        .unwrap(),
    )
    .unwrap()
}

#[test]
fn the_exit_status_is_the_apps() {
    let app = watching();
    for init in INITS {
        for (ending, status) in [
            ("exit 0", 0),
            ("exit 42", 42),
            ("kill -9 $$", 137),
            ("kill -PIPE $$", 141),
        ] {
            let ran = script(&app, init, ending).finish();
            assert_eq!(ran.status, Some(status), "{init:?} {ending}");
        }
    }
}

#[test]
fn signals_are_passed_on() {
    let app = watching();
    let named = [
        Signal::TERM,
        Signal::INT,
        Signal::QUIT,
        Signal::HUP,
        Signal::USR1,
        Signal::WINCH,
    ]
    .map(Signal::as_raw);
    // A shell cannot trap what it inherited as ignored, so the app is not one.
    let trap = "import signal, sys, time\nsignal.signal(int(sys.argv[1]), lambda *_: sys.exit(7))\nprint('ready', flush=True)\ntime.sleep(90)";
    for init in INITS {
        // 37 is the real-time signal that stops systemd.
        for signal in named.into_iter().chain([37]) {
            let mut running =
                app.spawn(&[init, &["python3", "-c", trap, &signal.to_string()]].concat());
            running.prints("ready");
            shared()
                .eu
                .shell
                .run(&format!("kill -{signal} {}", running.0.id()))
                .unwrap();
            assert_eq!(running.finish().status, Some(7), "{init:?} {signal}");
        }
    }
}

#[test]
fn as_process_1_it_reaps_orphans_and_lets_term_through_to_a_handler() {
    let app = watching();
    // The orphan stays in /proc, as a zombie, until its new parent reaps it.
    let orphan = "orphan=$(sh -c 'sleep 0.1 >/dev/null & echo $!'); while [ -e /proc/$orphan ]; do sleep 0.05; done";
    for init in INITS {
        let mut running = script(
            &app,
            &[AS_PROCESS_1, init].concat(),
            &format!("{orphan}; trap 'exit 7' TERM; {UNTIL_A_TRAP}"),
        );
        running.prints("ready");
        kill_process(process_1(&running), Signal::TERM).unwrap();
        assert_eq!(running.finish().status, Some(7), "{init:?}");
    }
}

#[test]
fn an_init_of_the_images_own_gets_the_signals_that_it_waits_for() {
    let words = [AS_PROCESS_1, &["WRAPPER", "tini", "--"]].concat();
    let mut running = script(&watching(), &words, "echo ready; exec sleep inf");
    running.prints("ready");
    kill_process(process_1(&running), Signal::TERM).unwrap();
    assert_eq!(running.finish().status, Some(143));
}

#[test]
fn term_during_the_fetch_ends_it_at_once_even_as_process_1() {
    let silent = TcpListener::bind(free_address()).unwrap();
    let app = watching()
        .with("BROKER", &silent.local_addr().unwrap().to_string())
        .with("START_DEADLINE", "24h");
    let running = script(&app, &[AS_PROCESS_1, &["WRAPPER"]].concat(), "echo started");
    let _fetch_under_way = silent.accept().unwrap();
    kill_process(process_1(&running), Signal::TERM).unwrap();
    let ran = running.finish();
    // Any time-out would have logged a retry.
    assert_eq!(
        (ran.status, ran.stdout + &ran.stderr),
        (Some(143), String::new())
    );

    let ran = app.with("START_DEADLINE", "200ms").start().finish();
    assert_eq!(ran.status, Some(125));
    assert_has!(
        ran.stderr,
        "gave up after 200ms: no answer came through the broker"
    );
}

#[test]
fn with_everything_down_the_app_runs_on_and_its_exit_is_noticed() {
    let rig = Rig::new();
    let mut running = script(
        &rig.plain_app().with("ROTATION", "signal"),
        INITS[0],
        "echo ready; read line; echo $line $PW; exit 3",
    );
    running.prints("ready");
    drop(rig);
    writeln!(running.0.stdin.as_mut().unwrap(), "still").unwrap();
    let ran = running.finish();
    assert_eq!(
        (ran.status, ran.stdout.as_str()),
        (Some(3), "still plain\n")
    );
}

#[test]
fn the_app_inherits_what_it_would_without_the_wrapper() {
    let app = watching();
    // The last seven digits of a mask are the first 28 signals. glibc itself changes two later ones.
    let report = [
        "sh",
        "-c",
        r#"printf '[%s]' "$0" "$@"; ls /proc/self/fd; grep -E '^Sig(Blk|Ign)' /proc/self/status | cut -c18-"#,
    ];
    let command = [&report[..], &["zero", "", "a b", "--help", "$(PW)"]].concat();
    assert_eq!(
        app.spawn(&[&["WRAPPER"], &command[..]].concat())
            .finish()
            .stdout,
        app.spawn(&command).finish().stdout
    );
}

#[test]
fn a_terminal_works_and_one_ctrl_c_arrives_once() {
    let mut terminal =
        File::from(openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap());
    grantpt(&terminal).and(unlockpt(&terminal)).unwrap();
    let device = ptsname(&terminal, Vec::new())
        .unwrap()
        .into_string()
        .unwrap();
    let device = || {
        File::options()
            .read(true)
            .write(true)
            .open(&device)
            .unwrap()
    };
    let app = format!(
        "read line </dev/tty; echo got $line $PW; n=0; trap 'n=$((n+1)); echo interrupted' INT; trap 'exit $n' TERM; {UNTIL_A_TRAP}"
    );
    let mut command = watching().command(&[
        "env",
        "--default-signal=INT",
        "setsid",
        "--ctty",
        "WRAPPER",
        "sh",
        "-c",
        &app,
    ]);
    let running = Running(
        command
            .stdin(device())
            .stdout(device())
            .stderr(device())
            .spawn()
            .unwrap(),
    );
    drop(command);

    terminal.write_all(b"typed\n").unwrap();
    read_until(&terminal, |line| line == "got typed plain");
    read_until(&terminal, |line| line == "ready");
    // The wrapper is held until the app has handled the terminal's own signal, so a second one would be counted.
    running.signal(Signal::STOP);
    terminal.write_all(b"\x03").unwrap();
    read_until(&terminal, |line| line.contains("interrupted"));
    running.signal(Signal::TERM);
    running.signal(Signal::CONT);
    assert_eq!(running.finish().status, Some(1));
}

#[test]
fn a_command_that_cannot_run_fails_with_the_reserved_status() {
    let (rig, app) = (shared(), watching());
    for command in ["no-such-program", "/etc/passwd"] {
        let ran = app.spawn(&["WRAPPER", command]).finish();
        assert_eq!(ran.status, Some(125));
        assert_has!(
            ran.stderr,
            format!("[cloudtaser-wrapper] cannot run {command:?}")
        );
    }
    assert!(
        rig.eu
            .audit()
            .unwrap()
            .iter()
            .all(|record| record["pod_uid"] != app.pod.uid),
        "nothing was fetched"
    );
}

#[test]
fn it_is_one_static_file_within_its_budget_that_needs_nothing_from_the_image() {
    let wrapper = static_wrapper().unwrap();
    assert!(fs::metadata(&wrapper).unwrap().len() <= 4_500_000);

    let (rig, app, image) = (shared(), watching(), tempfile::TempDir::new().unwrap());
    fs::copy(&wrapper, image.path().join("wrapper")).unwrap();
    fs::copy(
        rig.operator.shell.folder.join("cluster-key"),
        image.path().join("key"),
    )
    .unwrap();
    fs::write(image.path().join("token"), &app.token).unwrap();
    fs::create_dir(image.path().join("etc")).unwrap();
    fs::write(
        image.path().join("etc/hosts"),
        format!("{} broker\n", rig.operator.broker.ip()),
    )
    .unwrap();
    // With the image's own choice of modules, the name would not resolve.
    fs::write(
        image.path().join("etc/nsswitch.conf"),
        "hosts: systemd [UNAVAIL=return] files\n",
    )
    .unwrap();
    let app = app
        .with("CLUSTER_KEY_FILE", "/key")
        .with("TOKEN_FILE", "/token");
    let app = app.with("BROKER", &format!("broker:{}", rig.operator.broker.port()));
    let root = format!("--root={}", image.path().display());
    let ran = app
        .spawn(&[
            "unshare",
            "--user",
            "--map-root-user",
            &root,
            "/wrapper",
            "/wrapper",
            "--version",
        ])
        .finish();
    assert_has!(crate::support::succeeded(ran), "cloudtaser-wrapper ");
    assert!(
        rig.eu
            .audit()
            .unwrap()
            .iter()
            .any(|record| record["pod_uid"] == app.pod.uid && record["result"] == "allowed")
    );
}
