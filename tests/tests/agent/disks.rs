//! Shielded claims on the guest's disks, and pods of them.

use cloudtaser_rig::lab::registries::BUSYBOX;
use serde_json::{Value, json};

use crate::scene::Scene;

pub const KEY: &str = "transit/keys/db";
pub const SHIELD: &str = "cloudtaser.io/shield";
pub const PLUGIN: &str = "^/cloudtaser-volume-plugin serve";
/// Prints `none` where the plugin and the kubelet have left nothing open.
const LEFT_OPEN: &str = "{ dmsetup ls | grep cloudtaser; losetup --noheadings; grep volumeDevices /proc/mounts; } | grep . || echo none";

pub fn claim(name: &str) -> Value {
    let spec = json!({ "accessModes": ["ReadWriteOnce"], "storageClassName": name, "resources": { "requests": { "storage": "400Mi" } } });
    json!({ "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": { "name": name, "annotations": { SHIELD: KEY } }, "spec": spec })
}

/// It has the claim at /data, and is neither injected nor privileged.
pub fn pod(name: &str, claim: &str, script: &str) -> Value {
    let context = json!({ "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } });
    let container = json!({
        "name": "app", "image": BUSYBOX, "command": ["sh", "-ec", format!("{script}; echo done; exec sleep inf")],
        "volumeMounts": [{ "name": "data", "mountPath": "/data" }], "securityContext": context,
    });
    let spec = json!({
        "terminationGracePeriodSeconds": 1, "nodeSelector": { "rig": "guest" }, "containers": [container],
        "securityContext": { "runAsNonRoot": true, "runAsUser": 999, "runAsGroup": 999, "fsGroup": 2000, "seccompProfile": { "type": "RuntimeDefault" } },
        "volumes": [{ "name": "data", "persistentVolumeClaim": { "claimName": claim } }],
    });
    json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name }, "spec": spec })
}

impl Scene {
    /// A static volume for the claims of the class `name`.
    pub fn offer(&self, name: &str, path: &str, mode: &str) {
        let on_the_guest = json!({ "required": { "nodeSelectorTerms": [{ "matchExpressions": [{ "key": "rig", "operator": "In", "values": ["guest"] }] }] } });
        let spec = json!({
            "accessModes": ["ReadWriteOnce"], "storageClassName": name, "capacity": { "storage": "400Mi" }, "volumeMode": mode,
            "local": { "path": path }, "nodeAffinity": on_the_guest,
        });
        self.create(&json!({ "apiVersion": "v1", "kind": "PersistentVolume", "metadata": { "name": name }, "spec": spec }));
    }

    pub fn bind(&self, claim: &Value, path: &str) {
        let name = claim["metadata"]["name"].as_str().unwrap();
        self.offer(name, path, "Block");
        self.create(claim);
        self.wait(&format!("kubectl -n demo get pvc {name}"), "Bound");
    }

    pub fn volumes(&self, words: &str) -> String {
        self.sh(&format!("cloudtaser-cli source volumes {words}"))
    }

    /// Returns what it printed.
    #[track_caller]
    pub fn start(&self, pod: &Value) -> String {
        self.create(pod);
        self.log_of(pod["metadata"]["name"].as_str().unwrap())
    }

    #[track_caller]
    pub fn log_of(&self, pod: &str) -> String {
        let state = format!("cloudtaser-cli target why {pod} -n demo 2>&1 | grep -v '^done'");
        self.wait(
            &format!("kubectl -n demo logs {pod} -c app || {state}"),
            "done\n",
        )
    }

    /// Runs the script in a pod of the claim, and deletes that.
    #[track_caller]
    pub fn with_claim(&self, claim: &str, script: &str) -> String {
        let printed = self.start(&pod(claim, claim, script));
        self.delete(&format!("pod {claim}"));
        printed
    }

    /// Returns what `why` says of a pod of the claim, once that has `words`.
    #[track_caller]
    pub fn refusal_of(&self, claim: &str, words: &str) -> String {
        self.create(&pod(claim, claim, "true"));
        let why = self.wait(&format!("cloudtaser-cli target why {claim} -n demo"), words);
        self.delete(&format!("pod {claim}"));
        why
    }

    #[track_caller]
    pub fn delete(&self, objects: &str) {
        self.sh(&format!("kubectl -n demo delete {objects} --wait=false"));
        self.wait(
            &format!(
                "kubectl -n demo get {objects} --ignore-not-found -o name | grep . || echo gone"
            ),
            "gone",
        );
    }

    #[track_caller]
    pub fn wait_until_nothing_is_open(&self) {
        self.wait_on_node(LEFT_OPEN, "none");
    }

    /// Takes a claim and its static volume away, and blanks the disk.
    pub fn discard(&self, name: &str, disk: &str) {
        self.delete(&format!("pvc/{name} pv/{name}"));
        self.wait_until_nothing_is_open();
        self.on_disks(&format!(
            "fallocate --punch-hole --length $(stat -c %s {disk}) {disk}"
        ));
        self.node(&format!("blockdev --flushbufs /dev/{disk}"));
    }

    /// Runs a line outside the guest, where each disk is a file.
    #[track_caller]
    pub fn on_disks(&self, line: &str) -> String {
        self.workstation
            .with("DISK", self.guest.disk_file("vdb"))
            .run(&format!(r#"cd "$(dirname "$DISK")" && {line}"#))
            .unwrap()
    }

    /// At the workstation. Its output goes to `NAME.log` there, and it ends with the lab at the latest.
    pub fn start_in_background(&self, name: &str, line: &str) {
        self.sh(&format!(
            ": > {name}.log; {{ {line}; }} >> {name}.log 2>&1 < /dev/null &"
        ));
    }

    pub fn disk_shows_marker(&self, disk: &str) -> bool {
        self.on_disks(&format!(
            "grep --count --text --fixed-strings {} {disk} || [ $? = 1 ]",
            self.marker
        ))
        .trim()
            != "0"
    }
}
