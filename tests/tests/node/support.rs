//! The shared lab, and a team with a namespace of its own in it.

use std::ops::Deref;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, ensure};
use cloudtaser_rig::lab::Lab;
use cloudtaser_rig::lab::registries::BUSYBOX;
use cloudtaser_rig::process::Daemon;
use cloudtaser_rig::shell::{Ran, Shell};
use cloudtaser_rig::{CHART, PATIENCE, eventually, eventually_within};
use serde_json::{Value, json};

pub use crate::checks::*;
use crate::turns::Turn;

pub const INJECT: &str = "secretstore.cloudtaser.io/inject";
pub const PATHS: &str = "secretstore.cloudtaser.io/secret-paths";
pub const ENV_MAP: &str = "secretstore.cloudtaser.io/env-map";
pub const FILES: &str = "secretstore.cloudtaser.io/files";
pub const ROTATION: &str = "cloudtaser.io/rotation";
pub const CONTAINERS: &str = "secretstore.cloudtaser.io/containers";
pub const CONFIG: &str = "cloudtaser.io/config";
pub const COPY_STEP: &str = "cloudtaser.io/copy-step";
pub const OPERATOR: &str = "-n cloudtaser-system deploy/cloudtaser-operator";
/// Shows that the app has `PW` without printing it. See [`Team::proof`].
pub const PROVE: &str = "printf %s \"$PW\" | sha256sum";

/// A team in the lab, beside other tests.
macro_rules! team {
    () => {
        crate::support::Team::sharing()
    };
    (alone) => {
        crate::support::Team::alone()
    };
}

/// `scripts/test --full` runs the tests of workloads once more this way.
pub fn is_direct_run() -> bool {
    std::env::var_os("CLOUDTASER_TEST_DIRECT").is_some()
}

static LAB: LazyLock<(Lab, Daemon)> = LazyLock::new(|| {
    let lab = Lab::at(tempfile::tempdir().unwrap().keep());
    let supervisor = lab.start_tethered().unwrap();
    lab.wait_until_ready().unwrap();
    if is_direct_run() {
        lab.switch_to_direct_mode().unwrap();
    }
    (lab, supervisor)
});

/// An enrolled namespace whose default account may read `path`, where `PW` is `marker`.
pub struct Team {
    pub lab: &'static Lab,
    pub namespace: String,
    pub path: String,
    pub marker: String,
    shell: Shell,
    turn: Turn,
}

impl Deref for Team {
    type Target = Shell;

    fn deref(&self) -> &Shell {
        &self.shell
    }
}

impl Team {
    pub fn sharing() -> Self {
        Self::new(Turn::wait_to_share())
    }

    pub fn alone() -> Self {
        Self::new(Turn::wait_to_be_alone())
    }

    fn new(turn: Turn) -> Self {
        let (lab, namespace, marker) = (&LAB.0, unique("team"), unique("marker"));
        let shell = lab.workstation().unwrap().with("CHART", CHART);
        let team = Self {
            lab,
            path: format!("secret/data/{namespace}/db"),
            namespace,
            marker,
            shell,
            turn,
        };
        team.make_namespace(&team.namespace, true);
        team.put("db", json!({ "PW": team.marker }));
        team.grant(&format!("secret/data/{}/*", team.namespace));
        team
    }

    pub fn grant(&self, path: &str) {
        let mode = if is_direct_run() { "--direct" } else { "" };
        self.sh(&format!(
            "cloudtaser-cli source grant {mode} lab {}/default '{path}'",
            self.namespace
        ));
    }

    pub fn make_namespace(&self, name: &str, enrolled: bool) {
        let labels = if enrolled {
            json!({ "cloudtaser.io/inject": "true" })
        } else {
            json!({})
        };
        let namespace = json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": name, "labels": labels } });
        self.feed("kubectl apply -f -", &namespace.to_string())
            .unwrap();
        self.wait(
            &format!("kubectl -n {name} get serviceaccount default"),
            "default",
        );
    }

    pub fn put(&self, name: &str, fields: Value) -> String {
        let path = format!("secret/data/{}/{name}", self.namespace);
        self.feed(
            &format!("bao write {path} -"),
            &json!({ "data": fields }).to_string(),
        )
        .unwrap();
        path
    }

    #[track_caller]
    pub fn sh(&self, line: &str) -> String {
        self.run(line).unwrap_or_else(|error| panic!("{error:#}"))
    }

    /// kubectl in the team's namespace.
    pub fn try_kubectl(&self, words: &str, input: &str) -> Ran {
        self.attempt(&format!("kubectl -n {} {words}", self.namespace), input)
            .unwrap()
    }

    #[track_caller]
    pub fn kubectl(&self, words: &str) -> String {
        succeeded(self.try_kubectl(words, ""))
    }

    /// What the app printed. The wrapper may have had to wait first, for a status or for the link.
    #[track_caller]
    pub fn output(&self, pod: &str, container: &str) -> String {
        let log = without_score(&self.kubectl(&format!("logs {pod} -c {container}")));
        log.split_inclusive('\n')
            .filter(|line| !line.starts_with("[cloudtaser-wrapper] retrying"))
            .collect()
    }

    pub fn get(&self, object: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {object} -o json"))).unwrap()
    }

    #[track_caller]
    pub fn create(&self, object: &Value) {
        succeeded(self.try_kubectl("create -f -", &object.to_string()));
    }

    /// Takes the object through admission, and stores nothing.
    pub fn dry_run(&self, object: &Value) -> Ran {
        self.try_kubectl("create --dry-run=server -o json -f -", &object.to_string())
    }

    #[track_caller]
    pub fn admitted(&self, object: &Value) -> Value {
        serde_json::from_str(&succeeded(self.dry_run(object))).unwrap()
    }

    #[track_caller]
    pub fn refusal(&self, object: &Value) -> String {
        failed(self.dry_run(object))
    }

    /// Repeats a line until what it prints has `text`, and returns that.
    #[track_caller]
    pub fn wait(&self, line: &str, text: &str) -> String {
        self.wait_for(&format!("{text:?} from `{line}`"), || {
            let ran = self.attempt(line, "")?;
            let all = ran.stdout + &ran.stderr;
            ensure!(all.contains(text), "it printed: {all}");
            Ok(all)
        })
    }

    /// Repeats `look` until it finds something.
    #[track_caller]
    pub fn wait_until<T>(&self, what: &str, mut look: impl FnMut() -> Option<T>) -> T {
        self.wait_for(what, || look().context("it did not happen"))
    }

    #[track_caller]
    fn wait_for<T>(&self, what: &str, attempt: impl FnMut() -> anyhow::Result<T>) -> T {
        // Each attempt starts a program, so the pause leaves the cores to the lab.
        match eventually_within(PATIENCE, Duration::from_millis(400), what, attempt) {
            Ok(found) => found,
            Err(error) => panic!(
                "{error:#}\n{}",
                self.try_kubectl("get pods,events", "").stdout
            ),
        }
    }

    #[track_caller]
    pub fn wait_for_log(&self, what: &str, text: &str) -> String {
        self.wait(&format!("kubectl -n {} logs {what}", self.namespace), text)
    }

    /// Runs a pod to its successful end.
    #[track_caller]
    pub fn complete(&self, pod: &Value) -> String {
        self.create(pod);
        let name = pod["metadata"]["name"].as_str().unwrap();
        self.wait(
            &format!(
                "kubectl -n {} get pod {name} -o jsonpath={{.status.phase}}",
                self.namespace
            ),
            "Succeeded",
        );
        name.into()
    }

    /// Repeats a query of an object until its answer has `text`.
    #[track_caller]
    pub fn wait_at(&self, object: &str, query: &str, text: &str) -> String {
        self.wait(
            &format!(
                "kubectl -n {} get {object} -o jsonpath='{query}'",
                self.namespace
            ),
            text,
        )
    }

    /// What [`PROVE`] prints.
    pub fn proof(&self) -> String {
        self.with("PW", &self.marker).run(PROVE).unwrap()
    }

    #[track_caller]
    pub fn is_served(&self) {
        let name = self.complete(&self.pod(json!({})));
        assert_eq!(self.output(&name, "app"), self.proof());
    }

    /// The files that hold `text`, among all that the lab and its node keep.
    pub fn files_on_the_node_with(&self, text: &str) -> String {
        let node = self.lab.node().unwrap().with("LAB", &self.lab.folder);
        let search = r#"grep -rlsF -D skip --exclude-dir=rootfs -f - "$LAB" /run /var/lib/cloudtaser-node /var/lib/cni /var/lib/containerd /var/lib/kubelet /var/log"#;
        node.attempt(search, text).unwrap().stdout
    }

    /// Waits until `target why` says this about the pod.
    #[track_caller]
    pub fn why(&self, pod: &str, cause: &str) -> String {
        self.wait(
            &format!("cloudtaser-cli target why {pod} -n {}", self.namespace),
            cause,
        )
    }

    /// An annotated pod whose one container runs [`PROVE`], with `changes` merged in.
    pub fn pod(&self, changes: Value) -> Value {
        let pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": { "name": unique("pod"), "annotations": { INJECT: "true", PATHS: self.path } },
            "spec": { "restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "containers": [script("app", PROVE)] },
        });
        merged(pod, changes)
    }

    pub fn pod_with(&self, annotations: Value) -> Value {
        self.pod(json!({ "metadata": { "annotations": annotations } }))
    }

    pub fn pod_of(&self, containers: Value) -> Value {
        self.pod(json!({ "spec": { "containers": containers } }))
    }

    /// Upgrades the chart to the lab's values and these, and waits until only new replicas are left.
    #[track_caller]
    pub fn upgrade(&self, settings: &str) {
        self.sh(&format!(
            r#"helm upgrade --install cloudtaser "$CHART" -n cloudtaser-system -f "$CLOUDTASER_LAB_VALUES" {settings}"#
        ));
        self.wait_for_operator();
    }

    #[track_caller]
    pub fn wait_for_operator(&self) {
        self.sh(&format!("kubectl rollout status {OPERATOR} --timeout 90s"));
        self.sh("kubectl -n cloudtaser-system rollout status daemonsets -l app.kubernetes.io/name=cloudtaser-node --timeout 90s");
        let leaving = "kubectl -n cloudtaser-system get pods -o jsonpath='[{.items[*].metadata.deletionTimestamp}]'";
        self.wait(leaving, "[]");
        eventually("admission", || {
            ensure_admitted(self.dry_run(&self.pod(json!({}))))
        })
        .unwrap();
    }
}

fn ensure_admitted(ran: Ran) -> anyhow::Result<()> {
    ensure!(ran.status == Some(0), "{}", ran.stderr);
    Ok(())
}

impl Drop for Team {
    fn drop(&mut self) {
        if let Turn::Alone = self.turn {
            use cloudtaser_rig::lab::Part::{Port, Relay, Store};
            [Store, Relay, Port]
                .into_iter()
                .for_each(|part| self.lab.start(part).unwrap());
            self.upgrade("");
            self.lab.close_the_route_to_the_store().unwrap();
            if is_direct_run() {
                self.lab.switch_to_direct_mode().unwrap();
            }
        }
        // The namespace stays, so that the search for planted values covers what it left.
        _ = self.try_kubectl(
            "delete deployments,replicasets,statefulsets,daemonsets,cronjobs,jobs,pods --all --wait=false",
            "",
        );
    }
}

pub fn script(name: &str, script: &str) -> Value {
    json!({ "name": name, "image": BUSYBOX, "command": ["sh", "-c", script] })
}

/// A controller of the given kind around a pod.
pub fn workload(kind: &str, pod: &Value) -> Value {
    let name = kind.to_lowercase();
    let labels = json!({ "app": name });
    let restart = if kind.ends_with("Job") {
        "Never"
    } else {
        "Always"
    };
    let metadata = json!({ "labels": labels, "annotations": pod["metadata"]["annotations"] });
    let template = json!({ "metadata": metadata, "spec": merged(pod["spec"].clone(), json!({ "restartPolicy": restart })) });
    let (version, spec) = match kind {
        "Job" => ("batch/v1", json!({ "template": template })),
        "CronJob" => (
            "batch/v1",
            json!({ "schedule": "* * * * *", "jobTemplate": { "spec": { "template": template } } }),
        ),
        "ReplicationController" => ("v1", json!({ "selector": labels, "template": template })),
        _ => (
            "apps/v1",
            json!({ "selector": { "matchLabels": labels }, "template": template }),
        ),
    };
    json!({ "apiVersion": version, "kind": kind, "metadata": { "name": name }, "spec": spec })
}

pub fn config(name: &str, spec: Value) -> Value {
    json!({ "apiVersion": "api.cloudtaser.io/v1alpha1", "kind": "CloudTaserConfig", "metadata": { "name": name }, "spec": spec })
}

/// A wrapper's setting in an admitted container.
pub fn setting<'a>(container: &'a Value, name: &str) -> Option<&'a str> {
    let variable = container["env"]
        .as_array()?
        .iter()
        .find(|variable| variable["name"] == format!("CLOUDTASER_WRAPPER_{name}"))?;
    Some(variable["value"].as_str().unwrap_or_default())
}

pub fn stand_in(name: &str, spec: Value) -> Value {
    json!({ "apiVersion": "api.cloudtaser.io/v1alpha1", "kind": "CloudTaserSecret", "metadata": { "name": name }, "spec": spec })
}

pub fn with_copy_step() -> Value {
    json!({ "metadata": { "annotations": { COPY_STEP: "true" } } })
}
