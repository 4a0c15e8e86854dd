//! The lab with its guest, and the pods that the steps share.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::ensure;
use cloudtaser_rig::guest::Guest;
use cloudtaser_rig::lab::registries::BUSYBOX;
use cloudtaser_rig::lab::{Kind, Lab};
use cloudtaser_rig::process::Daemon;
use cloudtaser_rig::shell::{Ran, Shell};
use cloudtaser_rig::{CHART, eventually_within};
use serde_json::{Value, json};

pub use crate::checks::*;

pub const PATH: &str = "secret/data/demo/db";
pub const EBPF: &str = "cloudtaser.io/ebpf";
pub const AGENT: &str = "-n cloudtaser-system daemonset/cloudtaser-ebpf";
/// Everything is several times slower under emulation.
const PATIENCE: Duration = Duration::from_secs(480);

pub struct Scene {
    pub workstation: Shell,
    pub guest: Guest,
    pub marker: String,
    pub lab: Lab,
    _supervisor: Daemon,
}

impl Scene {
    pub fn set_up(boot_options: Option<&str>) -> Self {
        let lab = Lab::of_kind(
            tempfile::tempdir().unwrap().keep(),
            Kind::Guest(boot_options.map(Into::into)),
        );
        let supervisor = lab.start_tethered().unwrap();
        lab.wait_until_ready().unwrap();
        let (workstation, guest) = (
            lab.workstation().unwrap().with("CHART", CHART),
            lab.guest().unwrap(),
        );
        let scene = Self {
            workstation,
            guest,
            marker: unique("marker"),
            lab,
            _supervisor: supervisor,
        };
        scene
            .workstation
            .feed(
                &format!("bao write {PATH} -"),
                &json!({ "data": { "PW": scene.marker } }).to_string(),
            )
            .unwrap();
        scene.sh("kubectl label namespace demo cloudtaser.io/allow-exec=true");
        scene.sh(concat!(
            "cc -static -O1 -pthread -o intruder '",
            env!("CARGO_MANIFEST_DIR"),
            "/tests/agent/intruder.c'"
        ));
        scene
            .guest
            .install(&scene.workstation.folder.join("intruder"), "/srv/intruder")
            .unwrap();
        scene
    }

    /// At the workstation.
    #[track_caller]
    pub fn sh(&self, line: &str) -> String {
        succeeded(self.workstation.attempt(line, "").unwrap())
    }

    /// As root on the guest.
    #[track_caller]
    pub fn node(&self, line: &str) -> String {
        succeeded(self.guest.attempt(line, "").unwrap())
    }

    pub fn kubectl(&self, words: &str, input: &Value) -> Ran {
        self.workstation
            .attempt(&format!("kubectl -n demo {words}"), &input.to_string())
            .unwrap()
    }

    /// Repeats `look` until what it returns has `text`.
    #[track_caller]
    pub fn wait_for(&self, text: &str, look: impl Fn() -> Ran) -> String {
        let shown = eventually_within(PATIENCE, Duration::from_secs(1), text, || {
            let ran = look();
            ensure!(ran.stdout.contains(text), "{ran:?}");
            Ok(ran.stdout)
        });
        let state =
            "kubectl get cloudtasernodes,pods -A -o wide; kubectl -n demo get events | tail -n 20";
        let state = || {
            self.workstation
                .attempt(
                    &format!(
                        "{state}; kubectl logs {AGENT} --tail 20; tail -n 60 \"$CLOUDTASER_LAB/guest/console.log\""
                    ),
                    "",
                )
                .unwrap()
                .stdout
        };
        shown.unwrap_or_else(|error| panic!("{error:#}\n{}", state()))
    }

    #[track_caller]
    pub fn wait(&self, line: &str, text: &str) -> String {
        self.wait_for(text, || self.workstation.attempt(line, "").unwrap())
    }

    #[track_caller]
    pub fn wait_on_node(&self, line: &str, text: &str) -> String {
        self.wait_for(text, || self.guest.attempt(line, "").unwrap())
    }

    /// Waits until the node's condition has this reason, and returns its message.
    #[track_caller]
    pub fn node_is(&self, condition: &str, reason: &str) -> String {
        let query = format!(
            r#"{{range .status.conditions[?(@.type=="{condition}")]}}{{.reason}}: {{.message}}{{end}}"#
        );
        self.wait(
            &format!("kubectl get cloudtasernode guest -o jsonpath='{query}'"),
            &format!("{reason}: "),
        )
    }

    pub fn node_status(&self) -> Value {
        serde_json::from_str(&self.sh("kubectl get cloudtasernode guest -o jsonpath={.status}"))
            .unwrap()
    }

    /// An injected pod on the guest, with one container for each script. They share the node's /srv.
    pub fn pod(&self, name: &str, annotations: Value, scripts: &[(&str, &str)]) -> Value {
        let mut all = json!({
            "secretstore.cloudtaser.io/inject": "true",
            "secretstore.cloudtaser.io/secret-paths": PATH,
            "cloudtaser.io/start-deadline": "10m",
        });
        all.as_object_mut()
            .unwrap()
            .extend(annotations.as_object().unwrap().clone());
        let mounts = json!([{ "name": "srv", "mountPath": "/srv" }]);
        let container = |(name, script): &(&str, &str)| json!({ "name": name, "image": BUSYBOX, "command": ["sh", "-c", script], "volumeMounts": mounts });
        json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name, "annotations": all },
            "spec": {
                "restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "nodeSelector": { "rig": "guest" },
                "containers": Vec::from_iter(scripts.iter().map(container)),
                "volumes": [{ "name": "srv", "hostPath": { "path": "/srv" } }],
            },
        })
    }

    #[track_caller]
    pub fn create(&self, object: &Value) {
        // Admission may be restarting.
        self.wait_for("created", || self.kubectl("create -f -", object));
    }

    /// Waits for the one process on the guest with this whole command line.
    #[track_caller]
    pub fn process(&self, command: &str) -> String {
        self.wait_on_node(&format!("pgrep -xf '{command}'"), "\n")
            .trim()
            .into()
    }

    pub fn can_read(&self, process: &str) -> bool {
        let ran = self
            .guest
            .attempt(&format!("cat /proc/{process}/environ"), "")
            .unwrap();
        assert!(
            ran.stdout.contains(&self.marker) != ran.stderr.contains("Permission denied"),
            "{ran:?}"
        );
        ran.status == Some(0)
    }

    /// The Port's latest record about the pod.
    pub fn record_of(&self, pod: &str) -> Value {
        let records = self.sh("cloudtaser-cli source audit --json");
        records
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap())
            .rfind(|record| record["pod"] == pod)
            .unwrap()
    }

    /// Upgrades the chart to the lab's values and these, and waits until only new pods are left.
    pub fn upgrade(&self, settings: &str) {
        self.sh(&format!(
            r#"helm upgrade cloudtaser "$CHART" -n cloudtaser-system -f "$CLOUDTASER_LAB_VALUES" {settings}"#
        ));
        self.sh(
            "kubectl -n cloudtaser-system rollout status deploy/cloudtaser-operator --timeout 240s",
        );
        self.sh(&format!("kubectl rollout status {AGENT} --timeout 240s"));
        self.wait("kubectl -n cloudtaser-system get pods -o jsonpath='[{.items[*].metadata.deletionTimestamp}]'", "[]");
    }
}

/// The intruder's output, by vector.
pub fn outcomes(printed: &str) -> BTreeMap<&str, &str> {
    printed
        .lines()
        .map(|line| line.split_once('=').unwrap())
        .collect()
}
