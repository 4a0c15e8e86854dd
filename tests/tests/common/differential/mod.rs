//! The differential suite: one probe program in two pods, one with a Kubernetes Secret and one injected. What differs
//! must be exactly what `docs/reference/differences.md` lists. It runs on the lab's node, and again on the one with the agent.

mod stand_ins;
mod twins;

use serde_json::{Value, json};
pub use stand_ins::each_kind_of_reference_to_a_stand_in;
pub use twins::Site;
use twins::{Comparison, Observed, PLACES, observed_in};

use crate::checks::{failed, merged};

fn container(image: &str, name: &str, words: &[&str]) -> Value {
    json!({ "name": name, "image": image, "command": words })
}

fn name_of(container: &Value) -> &str {
    container["name"].as_str().unwrap()
}

pub fn the_process_and_its_files(site: &Site) {
    let image = site.push_the_probe();
    let locked = json!({ "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "seccompProfile": { "type": "RuntimeDefault" } });
    let binding = json!({ "runAsUser": 1000, "capabilities": { "drop": ["ALL"], "add": ["NET_BIND_SERVICE"] } });
    // Each with its conditions in the manual's words.
    let contexts = [
        ("root", "/probe", json!({}), vec!["writable root"]),
        (
            "bare-root",
            "/probe",
            merged(
                locked.clone(),
                json!({ "capabilities": { "drop": ["ALL"] } }),
            ),
            vec![],
        ),
        (
            "user",
            "/probe",
            json!({ "runAsUser": 1000, "runAsGroup": 2000 }),
            vec!["not root", "own group", "writable root"],
        ),
        (
            "capable",
            "/probe-capable",
            merged(locked, binding),
            vec!["not root"],
        ),
    ];
    let with_default_capabilities = [(
        "capable",
        "/probe-capable",
        json!({ "runAsUser": 1000, "allowPrivilegeEscalation": false }),
        vec!["not root", "writable root"],
    )];
    let low_ports = json!([{ "name": "net.ipv4.ip_unprivileged_port_start", "value": "1024" }]);
    let pods = [
        (
            "looking",
            json!({ "sysctls": low_ports }),
            "no fsGroup",
            &PLACES[..],
            &contexts[..],
        ),
        (
            "defaults",
            json!({ "sysctls": low_ports }),
            "no fsGroup",
            &PLACES[..1],
            &with_default_capabilities,
        ),
        (
            "grouped",
            json!({ "sysctls": low_ports, "fsGroup": 3000, "supplementalGroups": [4000] }),
            "fsGroup",
            &PLACES[1..2],
            &contexts,
        ),
    ];

    let mut started = Vec::new();
    for (name, of_the_pod, grouping, places, contexts) in pods {
        let mut cases = Vec::new();
        for (kind, program, context, conditions) in contexts {
            for (place, _) in places {
                // glibc takes the last two from a program that has capabilities.
                let variables = json!([{ "name": "EMPTY", "value": "" }, { "name": "TMPDIR", "value": "/work" }, { "name": "LD_LIBRARY_PATH", "value": "/work" }]);
                let own =
                    json!({ "securityContext": context, "env": variables, "workingDir": "/work" });
                let container = container(
                    &image,
                    &format!("{kind}-{place}"),
                    &[program, "look", "a b", ""],
                );
                cases.push((
                    merged(container, own),
                    [conditions.as_slice(), &[place, grouping]].concat(),
                ));
            }
        }
        let spec = json!({ "securityContext": of_the_pod, "containers": Vec::from_iter(cases.iter().map(|(container, _)| container)) });
        // Without a group of its own, only root could read a narrower one.
        let mode = if grouping == "fsGroup" { 0o600 } else { 0o644 };
        started.push((
            site.start(name, spec, &[("/secrets", Some(mode)), ("/keys", None)]),
            cases,
        ));
    }

    let mut comparison = Comparison::of(&["process", "files"]);
    for (twins, cases) in started {
        for (container, conditions) in cases {
            let observed = twins
                .each_ref()
                .map(|pod| observed_in(&site.wait_for_log(pod, name_of(&container), "done")));
            // The plain pod shows that these can be told apart.
            let may_bind = ["root-", "capable-"]
                .iter()
                .any(|kind| name_of(&container).starts_with(kind));
            assert_eq!(observed[0]["process.low_port"] == "works", may_bind);
            assert_eq!(observed[0]["process.log"], "works");
            assert_eq!(observed[0]["files.copy"], "firstfirst..data/key");
            comparison.add(&conditions, &observed);
        }
        site.kubectl(
            &format!("delete pod {} --wait=false", twins.join(" ")),
            &Value::Null,
        );
    }
    comparison.finish();
}

pub fn every_signal_that_can_be_caught(site: &Site) {
    let image = site.push_the_probe();
    let containers = PLACES.map(|(place, _)| container(&image, place, &["/probe", "signals"]));
    let twins = site.start("signalled", json!({ "containers": containers }), &[]);
    let mut comparison = Comparison::of(&["signals"]);
    for ((place, _), letter) in PLACES.into_iter().zip('A'..) {
        let observed = twins.each_ref().map(|pod| {
            site.wait_for_log(pod, place, "ready");
            let query = format!(r#"get pod {pod} -o jsonpath='{{.status.containerStatuses[?(@.name=="{place}")].containerID}}'"#);
            let id = site.wait(&query, "containerd://").replace("containerd://", "");
            // From outside, as the runtime sends them. 32 and 33 are the C library's own.
            (site.on_the_node)(&format!(
                r#"first=$(ctr -n k8s.io task ls | awk '$1 == "{id}" {{ print $2 }}')
                for signal in $(seq -w 64 | grep -vx '09\|19\|32\|33'); do
                    kill -${{signal#0}} $first
                    timeout 20 sh -c "until [ -e /proc/$first/root/dev/shm/caught-{letter}-$signal ]; do sleep 0.01; done"
                done"#
            ));
            observed_in(&site.wait_for_log(pod, place, "done"))
        });
        assert_eq!(observed[0]["signals.caught"].matches(": 1").count(), 60);
        comparison.add(&[place], &observed);
    }
    site.kubectl(
        &format!("delete pod {} --wait=false", twins.join(" ")),
        &Value::Null,
    );
    comparison.finish();
}

pub fn how_the_app_and_its_children_end(site: &Site) {
    let image = site.push_the_probe();
    let by_itself = ["exits", "crashes", "signals-itself"];
    let when_stopped = ["ignores", "spins", "handles", "waits", "changes-user"];
    let mut containers = Vec::new();
    for (place, _) in &PLACES[1..] {
        for how in by_itself.iter().chain(&when_stopped) {
            let context = json!({ "securityContext": { "capabilities": { "drop": ["KILL"] } } });
            containers.push(merged(
                container(&image, &format!("{how}-{place}"), &["/probe", "end", how]),
                context,
            ));
        }
        // Its worker hears of no stop, and has the whole grace period.
        let shell = "sh -c 'trap \"echo told > /dev/termination-log\" TERM; echo ready; while sleep 1; do :; done'; echo done";
        containers.push(container(
            &image,
            &format!("shell-{place}"),
            &["sh", "-c", shell],
        ));
    }
    let twins = site.start(
        "ending",
        json!({ "containers": containers, "terminationGracePeriodSeconds": 15 }),
        &[],
    );

    for pod in &twins {
        for name in containers.iter().map(name_of) {
            if !by_itself.iter().any(|how| name.starts_with(how)) {
                site.wait_for_log(pod, name, "ready");
            }
        }
    }
    // The finalizer keeps the last status.
    let finalize = |finalizers: Value| {
        for pod in &twins {
            site.kubectl(
                &format!("patch pod {pod} --type merge --patch-file /dev/stdin"),
                &json!({ "metadata": { "finalizers": finalizers } }),
            );
        }
    };
    finalize(json!(["example.com/kept"]));
    site.kubectl(
        &format!("delete pod {} --wait=false", twins.join(" ")),
        &Value::Null,
    );
    let ended = twins.each_ref().map(|pod| {
        site.wait(
            &format!("get pod {pod} -o jsonpath={{.status.phase}}"),
            "Failed",
        );
        site.get(pod)
    });
    finalize(Value::Null);

    let mut comparison = Comparison::of(&["end"]);
    for name in containers.iter().map(name_of) {
        let (how, place) = name.rsplit_once('-').unwrap();
        let observed = ended.each_ref().map(|pod| {
            let mut statuses = pod["status"]["containerStatuses"]
                .as_array()
                .unwrap()
                .iter();
            let end =
                &statuses.find(|status| status["name"] == name).unwrap()["state"]["terminated"];
            Observed::from([(
                format!("end.{}", how.replace('-', "_")),
                format!("{} {} {}", end["exitCode"], end["reason"], end["message"]),
            )])
        });
        let of_plain = observed[0].values().next().unwrap();
        assert_eq!(
            of_plain.starts_with("137 "),
            ["ignores", "spins", "shell"].contains(&how),
            "{name}: {of_plain}"
        );
        comparison.add(&[place], &observed);
    }
    comparison.finish();
}

pub fn the_events_of_a_rotation(site: &Site) {
    let image = site.push_the_probe();
    let spec = json!({ "containers": [container(&image, "beside", &["/probe", "rotations"])] });
    let twins = site.start("rotated", spec, &[("/secrets", Some(0o644))]);
    for (round, value) in ["second", "third", "fourth"].into_iter().enumerate() {
        for pod in &twins {
            site.wait_for_log(pod, "beside", &format!("watching {round}"));
        }
        site.put("rotated", value);
        // The kubelet would otherwise look once a minute.
        site.wait(
            &format!(
                "annotate pod {} --overwrite look=$(date +%s%N) && kubectl -n {} logs {0}",
                twins[0], site.namespace
            ),
            value,
        );
    }
    let observed = twins
        .each_ref()
        .map(|pod| observed_in(&site.wait_for_log(pod, "beside", "done")));
    assert_has!(
        observed[0]["rotation.of_the_file"],
        "then second",
        "then third",
        "then fourth"
    );
    site.kubectl(
        &format!("delete pod {} --wait=false", twins.join(" ")),
        &Value::Null,
    );
    let mut comparison = Comparison::of(&["rotation"]);
    comparison.add(&["beside"], &observed);
    comparison.finish();
}

pub fn probes_hooks_and_conditions(site: &Site) {
    let image = site.push_the_probe();
    let hook = |name: &str| json!({ "exec": { "command": ["/probe", "hook", name] } });
    let probe = |name: &str| {
        merged(
            hook(name),
            json!({ "periodSeconds": 5, "timeoutSeconds": 60 }),
        )
    };
    let mut containers = Vec::new();
    for (place, _) in &PLACES[1..] {
        for user in [0, 1000] {
            let own = json!({
                "securityContext": { "runAsUser": user }, "workingDir": "/work",
                "livenessProbe": probe("liveness"), "readinessProbe": probe("readiness"),
                "lifecycle": { "postStart": hook("post_start"), "preStop": hook("pre_stop") },
            });
            containers.push(merged(
                container(&image, &format!("as-{user}-{place}"), &["/probe"]),
                own,
            ));
        }
    }
    containers[0]["startupProbe"] = probe("startup");
    site.put("probed", "first");
    let mut twins = site.twins(
        "probed",
        json!({ "containers": containers, "terminationGracePeriodSeconds": 600 }),
        &[],
    );
    twins[1]["metadata"]["annotations"]["cloudtaser.io/copy-step"] = "true".into();
    let twins = twins.map(|pod| site.create(&pod));

    let mut comparison = Comparison::of(&["hooks", "status"]);
    let statuses = twins.each_ref().map(|pod| {
        site.wait(
            &format!(
                r#"get pod {pod} -o jsonpath='{{.status.conditions[?(@.type=="Ready")].status}}'"#
            ),
            "True",
        );
        for name in containers.iter().map(name_of) {
            site.wait(&format!("logs {pod} -c {name}"), "hooks.liveness=");
        }
        let pod = site.get(pod);
        let each = |list: &str, fields: &[&str]| {
            let all = pod["status"][list].as_array().into_iter().flatten();
            json!(Vec::from_iter(all.map(|item| Vec::from_iter(
                fields.iter().map(|field| &item[field])
            ))))
            .to_string()
        };
        let warnings = format!(
            "get events -o name --field-selector type=Warning,involvedObject.uid={}",
            pod["metadata"]["uid"].as_str().unwrap()
        );
        Observed::from([
            ("status.phase".into(), pod["status"]["phase"].to_string()),
            (
                "status.conditions".into(),
                each("conditions", &["type", "status"]),
            ),
            (
                "status.containers".into(),
                each(
                    "containerStatuses",
                    &["name", "started", "ready", "restartCount"],
                ),
            ),
            (
                "status.init_containers".into(),
                each("initContainerStatuses", &["name"]),
            ),
            (
                "status.warnings".into(),
                site.kubectl(&warnings, &Value::Null),
            ),
        ])
    });
    comparison.add(&["copy step"], &statuses);

    site.kubectl(
        &format!("delete pod {} --wait=false", twins.join(" ")),
        &Value::Null,
    );
    for name in containers.iter().map(name_of) {
        let observed = twins.each_ref().map(|pod| {
            let log = site.wait(&format!("logs {pod} -c {name}"), "hooks.pre_stop=");
            let mut lines = Vec::from_iter(log.lines());
            lines.sort();
            lines.dedup();
            observed_in(&lines.join("\n"))
        });
        assert_has!(observed[0]["hooks.post_start"], "first as");
        comparison.add(&[name.rsplit('-').next().unwrap()], &observed);
    }
    site.kubectl(
        &format!(
            "delete pod {} --grace-period 1 --wait=false",
            twins.join(" ")
        ),
        &Value::Null,
    );
    comparison.finish();
}

/// A quota counts a pod as the scheduler does, and one with no room says what it counted.
pub fn resources_as_the_cluster_counts_them(site: &Site) {
    let amounts = |cpu: &str, memory: &str| json!({ "cpu": cpu, "memory": memory });
    let with = |name: &str, resources: Value| json!({ "name": name, "image": "app", "command": ["app"], "resources": resources });
    let burstable =
        json!({ "requests": amounts("200m", "100Mi"), "limits": amounts("1", "400Mi") });
    let storing = json!({ "limits": merged(amounts("2", "1Gi"), json!({ "ephemeral-storage": "10Mi", "hugepages-2Mi": "4Mi", "example.com/gpu": "1" })) });
    let specs = [
        json!({ "containers": [with("app", json!({}))] }),
        json!({ "containers": [with("app", json!({ "requests": amounts("1m", "4Mi") }))] }),
        json!({ "containers": [with("app", burstable.clone()), with("other", json!({}))] }),
        json!({ "containers": [with("app", storing)] }),
        json!({ "initContainers": [with("first", json!({ "limits": amounts("3", "2Gi") }))], "containers": [with("app", burstable)] }),
    ];
    let range = json!({
        "type": "Container", "min": amounts("1m", "4Mi"), "maxLimitRequestRatio": amounts("500", "100"),
        "default": merged(amounts("500m", "300Mi"), json!({ "ephemeral-storage": "1Gi" })),
    });
    let narrow = json!({ "type": "Container", "min": amounts("150m", "80Mi"), "maxLimitRequestRatio": amounts("5", "4"), "default": amounts("300m", "90Mi") });

    let mut comparison = Comparison::of(&["resources"]);
    for limits in [json!([]), json!([range]), json!([narrow])] {
        site.kubectl("apply -f -", &json!({ "apiVersion": "v1", "kind": "LimitRange", "metadata": { "name": "range" }, "spec": { "limits": limits } }));
        let names = ["cpu", "memory", "ephemeral-storage"]
            .map(|name| [format!("requests.{name}"), format!("limits.{name}")])
            .concat();
        let names = names.into_iter().chain(
            ["requests.hugepages-2Mi", "requests.example.com/gpu", "pods"].map(String::from),
        );
        let hard = Value::from_iter(names.map(|name| (name, "0")));
        let twins = specs
            .each_ref()
            .map(|spec| site.twins("counted", spec.clone(), &[("/keys", None)]));
        let try_one = |pod: &Value| {
            let line = format!(
                "kubectl -n {} create --dry-run=server -o jsonpath={{.status.qosClass}} -f -",
                site.namespace
            );
            site.workstation.attempt(&line, &pod.to_string()).unwrap()
        };
        // The API server hears of a range a moment later.
        cloudtaser_rig::until("the range", || {
            let admitted = site.kubectl("create --dry-run=server -o json -f -", &twins[0][0]);
            limits[0]["default"]["memory"]
                .as_str()
                .is_none_or(|default| admitted.contains(default))
        })
        .unwrap();
        let classes = twins
            .each_ref()
            .map(|twins| twins.each_ref().map(|pod| try_one(pod).stdout));

        site.kubectl("apply -f -", &json!({ "apiVersion": "v1", "kind": "ResourceQuota", "metadata": { "name": "none" }, "spec": { "hard": hard } }));
        cloudtaser_rig::until("the quota", || {
            try_one(&twins[3][0]).stderr.contains("exceeded quota")
        })
        .unwrap();
        for (twins, classes) in twins.iter().zip(classes) {
            let observed = [0, 1].map(|twin| {
                let refusal = failed(try_one(&twins[twin]));
                let counted = refusal.split_once("is forbidden: ").unwrap().1;
                // The rest is what other pods use, or the containers that lack a resource.
                let counted = counted
                    .split(", used: ")
                    .next()
                    .unwrap()
                    .split(" for: ")
                    .next()
                    .unwrap();
                let counted = if counted.starts_with('[') {
                    "outside the range"
                } else {
                    counted
                };
                Observed::from([
                    ("resources.class".into(), classes[twin].clone()),
                    ("resources.counted".into(), counted.into()),
                ])
            });
            comparison.add(&[], &observed);
        }
        site.kubectl("delete quota none", &Value::Null);
        cloudtaser_rig::until("the quota to go", || {
            try_one(&twins[3][0]).status == Some(0)
        })
        .unwrap();
    }
    site.kubectl("delete limitrange range", &Value::Null);
    comparison.finish();
}
