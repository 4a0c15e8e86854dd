//! The plugin is killed, and the guest loses power.

use std::path::Path;

use cloudtaser_rig::lab::registries::{OPEN, from_packages, push};
use cloudtaser_rig::lab::start_the_kubelet;
use serde_json::{Value, json};

use crate::disks::{claim, pod};
use crate::scene::{Scene, merged};

const DAEMON_SET: &str = "-n cloudtaser-system daemonset/cloudtaser-node";

fn wait_for_rollout(scene: &Scene) {
    scene.wait(
        &format!("kubectl rollout status {DAEMON_SET} --timeout 20s"),
        "successfully",
    );
    scene.wait("kubectl -n cloudtaser-system get pods -o jsonpath='[{.items[*].metadata.deletionTimestamp}]'", "[]");
}

/// Waits for each of the plugin's deaths until `line` prints `words`. The kubelet's pauses would grow to two minutes, and a
/// restart ends them.
fn through_each_death(scene: &Scene, line: &str, words: &str) {
    let mut points = scene.node("ls /srv/points");
    loop {
        let shown = scene.wait_for("news", || {
            let mut ran = scene.workstation.attempt(line, "").unwrap();
            if ran.stdout.contains(words) || scene.node("ls /srv/points") != points {
                ran.stdout += "news";
            }
            ran
        });
        if shown.contains(words) {
            return;
        }
        points = scene.node("ls /srv/points");
        scene.node("systemctl restart kubelet");
    }
}

pub fn the_plugin_is_killed_at_each_step(scene: &Scene) {
    scene
        .guest
        .install(
            Path::new(concat!(
                env!("CARGO_MANIFEST_DIR"),
                "/tests/agent/killer.sh"
            )),
            "/srv/killer",
        )
        .unwrap();
    scene.node("cd /srv && cp /bin/busybox . && mkdir points tools && for tool in blkid cryptsetup losetup mke2fs resize2fs; do ln -s ../killer tools/$tool; done");
    let again_and_again = r#"while :; do PATH=/srv/tools /cloudtaser-volume-plugin "$@"; done"#;
    let plugin = json!({ "name": "volumes", "command": ["/srv/busybox", "sh", "-c", again_and_again, "sh"], "volumeMounts": [{ "name": "srv", "mountPath": "/srv" }] });
    let spec = json!({ "nodeSelector": { "rig": "guest" }, "terminationGracePeriodSeconds": 1, "containers": [plugin], "volumes": [{ "name": "srv", "hostPath": { "path": "/srv" } }] });
    scene
        .workstation
        .feed(
            &format!("kubectl patch {DAEMON_SET} --patch-file /dev/stdin"),
            &json!({ "spec": { "template": { "spec": spec } } }).to_string(),
        )
        .unwrap();
    wait_for_rollout(scene);

    scene.bind(&claim("killed"), "/dev/vde");
    scene.volumes("allow-format lab demo/killed");
    let formats = || {
        scene
            .sh("cloudtaser-cli source audit")
            .matches("claim=killed format")
            .count()
    };
    let mut formats_before_any_data = None;
    for (script, expected) in [
        ("echo first > /data/file", ""),
        ("cat /data/file; echo second >> /data/file", "first"),
    ] {
        scene.create(&pod("killed", "killed", script));
        through_each_death(
            scene,
            "kubectl -n demo logs killed -c app",
            &format!(
                "{expected}{}done",
                if expected.is_empty() { "" } else { "\n" }
            ),
        );
        assert_eq!(
            *formats_before_any_data.get_or_insert_with(formats),
            formats()
        );
        scene.sh("kubectl -n demo delete pod killed --wait=false");
        through_each_death(scene, "kubectl -n demo get pod killed 2>&1", "NotFound");
        scene.wait_until_nothing_is_open();
        let points = scene.node("ls /srv/points");
        cloudtaser_host::note!("        killed at {} points", points.lines().count());
        assert_has!(
            points,
            "after-cryptsetup-open-header1-mapped1-mounted0",
            "before-cryptsetup-close-header1",
            "losetup---detach"
        );
        assert_eq!(
            points.contains("after-mke2fs-header0"),
            expected.is_empty(),
            "{points}"
        );
        assert!(!points.contains("mke2fs-header1"), "{points}");
        scene.node("rm /srv/points/*");
    }

    scene.sh(&format!("kubectl rollout undo {DAEMON_SET}"));
    wait_for_rollout(scene);
    assert_has!(
        scene.with_claim("killed", "cat /data/file"),
        "first\nsecond"
    );
    scene.discard("killed", "vde");
}

const FILES_OF_THE_IMAGE: &str = r#"
echo 'postgres:x:999:999::/tmp:/bin/sh' > etc/passwd && ln -s "$(ls usr/lib/postgresql)" usr/lib/postgresql/current
"#;
const START: &str = "[ -e /data/pg/PG_VERSION ] || initdb --auth trust --data-checksums -D /data/pg; chmod 700 /data/pg; exec postgres -D /data/pg -k /tmp";
const PSQL: &str = "psql -h /tmp -At -v ON_ERROR_STOP=1";

fn database(claim: &str) -> Value {
    let mut pod = merged(
        pod("postgres", claim, START),
        json!({ "spec": { "terminationGracePeriodSeconds": 60 } }),
    );
    pod["spec"]["containers"][0]["image"] = format!("{OPEN}/debian/postgres:shielded").into();
    pod
}

pub fn postgresql_keeps_each_committed_row(scene: &Scene) {
    let config = json!({ "Env": ["PATH=/usr/lib/postgresql/current/bin:/usr/bin:/bin"], "StopSignal": "SIGINT" });
    push(
        &scene.workstation,
        &[from_packages("servers", FILES_OF_THE_IMAGE, config).unwrap()],
        &format!("{OPEN}/debian/postgres:shielded"),
    )
    .unwrap();
    let query = |sql: &str| format!("kubectl -n demo exec postgres -c app -- {PSQL} -c \"{sql}\"");
    let has_rows = |count: usize| {
        let sql = format!(
            "select 'has ' || count(*) || ' rows' from t where n <= {count} and text = '{}'",
            scene.marker
        );
        scene.wait(&query(&sql), &format!("has {count} rows"));
    };
    scene.bind(&claim("postgres"), "/dev/vde");
    scene.volumes("allow-format lab demo/postgres");
    scene.create(&database("postgres"));
    scene.wait("kubectl -n demo get pod postgres", "Running");
    scene.wait(&query("select 'up'"), "up");
    scene.sh(&query(&format!("create table t (n serial, text text default '{}'); insert into t select from generate_series(1, 1000); checkpoint", scene.marker)));

    scene.delete("pod postgres");
    scene.create(&database("postgres"));
    has_rows(1000);

    scene.guest.grow_disk("vde", "700M").unwrap();
    scene.wait("kubectl -n demo exec postgres -c app -- df -m /data | awk 'NR > 1 && $2 > 600 {print \"grown\"}'", "grown");

    // Each number is printed outside the guest, after its commit.
    let inserts = format!(
        "yes 'insert into t default values returning n;' | kubectl -n demo exec -i postgres -c app -- {PSQL} -q"
    );
    scene.start_in_background("inserts", &inserts);
    scene.wait("cat inserts.log", "\n1500\n");
    scene.guest.cut_power().unwrap();
    let printed = scene.sh("cat inserts.log");
    let committed = printed
        .lines()
        .filter_map(|line| line.parse::<usize>().ok())
        .max()
        .unwrap();
    cloudtaser_host::note!("        the power went after row {committed}");
    scene.on_disks("cp vde snapshot");
    start_the_kubelet(&scene.guest).unwrap();
    has_rows(committed);

    scene.guest.reboot().unwrap();
    start_the_kubelet(&scene.guest).unwrap();
    has_rows(committed);
    scene.delete("pod postgres");
    assert!(!scene.disk_shows_marker("vde") && !scene.disk_shows_marker("snapshot"));

    // As in a rebuilt cluster: another disk, another claim, and nothing left of the first but the EU's record.
    scene.discard("postgres", "vde");
    scene.guest.grow_disk("vdf", "700M").unwrap();
    scene.on_disks("dd if=snapshot of=vdf bs=1M conv=notrunc,sparse && rm snapshot");
    scene.bind(&claim("restored"), "/dev/vdf");
    scene.create(&database("restored"));
    has_rows(committed);
    scene.delete("pod postgres");
    scene.discard("restored", "vdf");
}
