//! Two pods that differ only in where their secret comes from, and the manual's list of what else may differ.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::ensure;
use cloudtaser_protocol::launch::file_capabilities;
use cloudtaser_rig::eventually_within;
use cloudtaser_rig::lab::registries::{OPEN, busybox, push};
use cloudtaser_rig::shell::Shell;
use serde_json::{Value, json};

use crate::checks::{merged, succeeded};

const MANUAL: &str = include_str!("../../../../docs/reference/differences.md");
const NET_BIND_SERVICE: u32 = 10;

/// Where the twins run.
pub struct Site<'a> {
    pub workstation: &'a Shell,
    /// Runs a line as root on the node.
    pub on_the_node: &'a dyn Fn(&str) -> String,
    pub node: &'a str,
    /// It is enrolled, and its default account may read `secret/data/NAMESPACE/*`.
    pub namespace: &'a str,
    /// For one wait, during which dozens of containers may start.
    pub patience: Duration,
}

/// By observation.
pub type Observed = BTreeMap<String, String>;

/// The wrapper's three places, each with a rotation that leads there in a bare pod.
pub const PLACES: [(&str, &str); 3] = [
    ("alone", "none"),
    ("beside", "signal"),
    ("behind", "restart"),
];

impl Site<'_> {
    /// `/probe`, and the same as `/probe-capable` with the file capability to bind a low port.
    pub fn push_the_probe(&self) -> String {
        let (name, program) = (
            format!("{OPEN}/{}/probe:1", self.namespace),
            format!("probe-{}", self.namespace),
        );
        let source = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/common/differential/probe.c"
        );
        self.workstation
            .run(&format!("cc -static -O1 -w -o {program} '{source}'"))
            .unwrap();
        let program = self.workstation.folder.join(program);

        let mut image = busybox(json!({})).unwrap();
        // An archive ends in two empty blocks.
        image.layer.truncate(image.layer.len() - 1024);
        let mut layer = tar::Builder::new(image.layer);
        layer.append_path_with_name(&program, "probe").unwrap();
        let mut effective = file_capabilities(1 << NET_BIND_SERVICE);
        effective[0] = 1;
        layer
            .append_pax_extensions([("SCHILY.xattr.security.capability", effective.as_slice())])
            .unwrap();
        layer
            .append_path_with_name(&program, "probe-capable")
            .unwrap();
        image.layer = layer.into_inner().unwrap();
        push(self.workstation, &[image], &name).unwrap();
        name
    }

    #[track_caller]
    pub fn kubectl(&self, words: &str, input: &Value) -> String {
        succeeded(
            self.workstation
                .attempt(
                    &format!("kubectl -n {} {words}", self.namespace),
                    &input.to_string(),
                )
                .unwrap(),
        )
    }

    /// In the store, and in a Kubernetes Secret.
    pub fn put(&self, name: &str, value: &str) {
        let fields = json!({ "PW": value, "key": value });
        let write = format!("bao write secret/data/{}/{name} -", self.namespace);
        self.workstation
            .feed(&write, &json!({ "data": fields }).to_string())
            .unwrap();
        let secret = json!({ "apiVersion": "v1", "kind": "Secret", "metadata": { "name": name }, "stringData": fields });
        self.kubectl("apply -f -", &secret);
    }

    /// The plain pod and the injected one. Each container has `PW` and, in each of `folders`, the file `key`. One whose
    /// name ends in a place has its wrapper there.
    pub fn twins(&self, name: &str, spec: Value, folders: &[(&str, Option<u32>)]) -> [Value; 2] {
        let path = format!("secret/data/{}/{name}", self.namespace);
        let common = json!({
            "hostname": "twin", "enableServiceLinks": false, "restartPolicy": "Never", "terminationGracePeriodSeconds": 1,
            "nodeSelector": { "kubernetes.io/hostname": self.node }, "volumes": [{ "name": "work", "emptyDir": {} }],
        });
        let pod = |kind: &str| json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": format!("{name}-{kind}") }, "spec": merged(common.clone(), spec.clone()) });
        let (mut plain, mut injected) = (pod("plain"), pod("injected"));

        let push = |list: &mut Value, item: Value| match list.as_array_mut() {
            Some(list) => list.push(item),
            None => *list = json!([item]),
        };
        let file = |(folder, mode): &(&str, Option<u32>)| {
            format!(
                "{path}#key={folder}/key{}",
                mode.map(|mode| format!(":{mode:o}")).unwrap_or_default()
            )
        };
        let with_mode = folders.iter().filter(|(_, mode)| mode.is_some());
        let mut annotations = json!({
            "secretstore.cloudtaser.io/inject": "true",
            "secretstore.cloudtaser.io/secret-paths": path,
            "secretstore.cloudtaser.io/env-map": "PW=PW",
            "secretstore.cloudtaser.io/files": Vec::from_iter(folders.iter().map(file)).join(","),
            "secretstore.cloudtaser.io/replace-folders": Vec::from_iter(with_mode.map(|(folder, _)| *folder)).join(","),
            "cloudtaser.io/start-deadline": "10m",
        });
        for (folder, mode) in folders {
            let items = json!([{ "key": "key", "path": "key", "mode": mode }]);
            push(
                &mut plain["spec"]["volumes"],
                json!({ "name": folder.trim_start_matches('/'), "secret": { "secretName": name, "items": items } }),
            );
        }
        for (number, container) in plain["spec"]["containers"]
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .enumerate()
        {
            for own in [&mut *container, &mut injected["spec"]["containers"][number]] {
                push(
                    &mut own["env"],
                    json!({ "name": "NUMBER", "value": number.to_string() }),
                );
                push(
                    &mut own["volumeMounts"],
                    json!({ "name": "work", "mountPath": "/work" }),
                );
            }
            push(
                &mut container["env"],
                json!({ "name": "PW", "valueFrom": { "secretKeyRef": { "name": name, "key": "PW" } } }),
            );
            for (folder, _) in folders {
                push(
                    &mut container["volumeMounts"],
                    json!({ "name": folder.trim_start_matches('/'), "mountPath": folder }),
                );
            }
            let own = container["name"].as_str().unwrap();
            if let Some((_, rotation)) = PLACES.iter().find(|(place, _)| own.ends_with(place)) {
                annotations[format!("cloudtaser.io/rotation.{own}")] = json!(rotation);
            }
        }
        injected["metadata"]["annotations"] = annotations;
        [plain, injected]
    }

    /// Returns their names.
    pub fn start(&self, name: &str, spec: Value, folders: &[(&str, Option<u32>)]) -> [String; 2] {
        self.put(name, "first");
        self.twins(name, spec, folders).map(|pod| self.create(&pod))
    }

    /// Returns its name.
    pub fn create(&self, pod: &Value) -> String {
        self.kubectl("create -f -", pod);
        pod["metadata"]["name"].as_str().unwrap().to_owned()
    }

    /// Repeats kubectl until what it prints has `text`.
    #[track_caller]
    pub fn wait(&self, words: &str, text: &str) -> String {
        let printed = eventually_within(self.patience, Duration::from_millis(500), text, || {
            let ran = self
                .workstation
                .attempt(&format!("kubectl -n {} {words}", self.namespace), "")?;
            ensure!(ran.stdout.contains(text), "{words}: {ran:?}");
            Ok(ran.stdout)
        });
        printed.unwrap_or_else(|error| {
            panic!(
                "{error:#}\n{}",
                self.kubectl("get pods,events", &Value::Null)
            )
        })
    }

    pub fn wait_for_log(&self, pod: &str, container: &str, line: &str) -> String {
        self.wait(&format!("logs {pod} -c {container}"), &format!("{line}\n"))
    }

    pub fn get(&self, pod: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get pod {pod} -o json"), &Value::Null))
            .unwrap()
    }
}

/// A log's lines of the form `GROUP.NAME=VALUE`, sorted within each name unless their order is the point.
pub fn observed_in(log: &str) -> Observed {
    let mut by_name = BTreeMap::<&str, Vec<&str>>::new();
    for (name, value) in log
        .lines()
        .filter(|line| !line.starts_with('['))
        .filter_map(|line| line.split_once('='))
    {
        by_name.entry(name).or_default().push(value);
    }
    let joined = |(name, mut values): (&str, Vec<&str>)| {
        if !name.starts_with("rotation.") {
            values.sort();
        }
        (name.to_owned(), values.join("\n"))
    };
    by_name.into_iter().map(joined).collect()
}

/// Holds the twins to the manual's rows for some groups: each row differs where it says, and nothing else does.
pub struct Comparison {
    /// Each an observation, and the conditions under which it differs.
    rows: Vec<(&'static str, Vec<&'static str>)>,
    unseen: BTreeSet<usize>,
    faults: Vec<String>,
}

impl Comparison {
    pub fn of(groups: &[&str]) -> Self {
        let row = |line: &'static str| {
            let mut cells = line.strip_prefix("| `")?.split(" | ");
            let name = cells.next()?.strip_suffix('`')?;
            let conditions = cells
                .next()?
                .split(", ")
                .filter(|condition| *condition != "always");
            groups
                .contains(&name.split_once('.')?.0)
                .then(|| (name, conditions.collect()))
        };
        let rows = Vec::from_iter(MANUAL.lines().filter_map(row));
        Self {
            unseen: (0..rows.len()).collect(),
            rows,
            faults: Vec::new(),
        }
    }

    pub fn add(&mut self, conditions: &[&str], [plain, injected]: &[Observed; 2]) {
        assert!(
            !plain.is_empty(),
            "nothing was observed under {conditions:?}"
        );
        for name in BTreeSet::from_iter(plain.keys().chain(injected.keys())) {
            let applies = |(own, needed): &(&str, Vec<&str>)| {
                own == name
                    && needed
                        .iter()
                        .all(|condition| conditions.contains(condition))
            };
            let listed =
                Vec::from_iter((0..self.rows.len()).filter(|row| applies(&self.rows[*row])));
            self.unseen.retain(|row| !listed.contains(row));
            let [of_plain, of_injected] =
                [plain, injected].map(|all| all.get(name).map_or("(nothing)", String::as_str));
            match (of_plain == of_injected, listed.is_empty()) {
                (false, true) => self.faults.push(format!("{name} differs under {conditions:?}.\nPlain:\n{of_plain}\nInjected:\n{of_injected}")),
                (true, false) => self.faults.push(format!("{name} is listed, and is the same under {conditions:?}")),
                _ => {}
            }
        }
    }

    #[track_caller]
    pub fn finish(mut self) {
        self.faults.extend(
            self.unseen
                .iter()
                .map(|row| format!("no case has the row {:?}", self.rows[*row])),
        );
        assert!(self.faults.is_empty(), "{}", self.faults.join("\n\n"));
    }
}
