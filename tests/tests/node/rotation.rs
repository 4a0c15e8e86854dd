//! Secrets change under real controllers, at the Port's default interval.

use std::collections::BTreeMap;

use cloudtaser_rig::certificates::Authority;
use cloudtaser_rig::lab::WORKSTATION_EU_ADDRESS;
use cloudtaser_rig::lab::registries::{OPEN, from_packages, push};
use cloudtaser_rig::postgresql::Postgresql;
use cloudtaser_rig::shell::Shell;
use serde_json::{Value, json};

use crate::support::*;

/// Answers with its value, takes a moment to start, and drops everything at a TERM.
const SERVER: &str = r#"trap exit TERM; [ "$PW" != broken ] || { sleep inf & wait; }
    echo "$PW" > /tmp/index.html; sleep 1; httpd -f -p 8080 -h /tmp & wait"#;
/// Prints each new answer once, and every failure.
const LOAD: &str = r#"until wget -qO /dev/null http://web:8080; do sleep 0.5; done 2> /dev/null
    while :; do said=$(timeout 30 wget -qO- http://web:8080 2>&1) || said="FAILED $said $RANDOM"
    [ -e "/tmp/$said" ] || { echo "$said"; touch "/tmp/$said"; }; usleep 50000; done"#;
const POD_STATES: &str = "{range .items[*]}{.metadata.name}:{.status.containerStatuses[0].ready}:{.metadata.deletionTimestamp} {end}";

fn servers(team: &Team, kind: &str, replicas: u32) -> Value {
    let probe = json!({ "readinessProbe": { "tcpSocket": { "port": 8080 }, "periodSeconds": 1 } });
    let spec = json!({ "containers": [merged(script("app", SERVER), probe)], "terminationGracePeriodSeconds": 30 });
    merged(
        workload(kind, &team.pod(json!({ "spec": spec }))),
        json!({ "spec": { "replicas": replicas } }),
    )
}

/// The names of the pods that are ready and staying, and how many others there are.
fn pods_of(team: &Team, kind: &str) -> (Vec<String>, usize) {
    let listed = team.kubectl(&format!(
        "get pods -l app={kind} -o jsonpath='{POD_STATES}'"
    ));
    let ready = Vec::from_iter(
        listed
            .split_whitespace()
            .filter_map(|line| line.strip_suffix(":true:"))
            .map(String::from),
    );
    let others = listed.split_whitespace().count() - ready.len();
    (ready, others)
}

/// Waits until all of the pods are ready, and none is one of `old`.
#[track_caller]
fn replaced(team: &Team, kind: &str, replicas: usize, old: &[String]) -> Vec<String> {
    team.wait_until(&format!("{replicas} new pods"), || {
        match pods_of(team, kind) {
            (ready, 0) if ready.len() == replicas && !ready.iter().any(|pod| old.contains(pod)) => {
                Some(ready)
            }
            _ => None,
        }
    })
}

#[test]
fn a_deployment_under_load_rotates_with_no_failed_request_and_stops_at_a_broken_value() {
    let team = team!();
    team.put("db", json!({ "PW": "first" }));
    team.create(&servers(&team, "Deployment", 3));
    team.kubectl("expose deployment deployment --name web --port 8080");
    let first = replaced(&team, "deployment", 3, &[]);
    let load = json!({ "metadata": { "name": "load", "annotations": null }, "spec": { "containers": [script("app", LOAD)] } });
    team.create(&team.pod(load));
    team.wait_for_log("load", "first");

    team.put("db", json!({ "PW": "second" }));
    team.wait_for_log("load", "second");
    let second = replaced(&team, "deployment", 3, &first);
    assert_has!(
        team.kubectl("get events"),
        "SecretsRotated",
        "there are new values for PW"
    );

    team.put("db", json!({ "PW": "broken" }));
    team.wait(
        &format!("kubectl -n {} get events", team.namespace),
        "Readiness probe failed: dial tcp",
    );
    team.wait_until("each replica to have asked", || {
        second
            .iter()
            .all(|pod| {
                team.kubectl(&format!("logs {pod} -c app"))
                    .contains("asks to be replaced")
            })
            .then_some(())
    });
    let stuck = team.wait_until("the new pod", || {
        Some(pods_of(&team, "deployment")).filter(|pods| pods.1 > 0)
    });
    assert_eq!(stuck, (second.clone(), 1));
    assert_eq!(
        team.get("deployment deployment")["metadata"]["generation"],
        3,
        "one restart for each change"
    );

    team.put("db", json!({ "PW": "mended" }));
    team.wait_for_log("load", "mended");
    assert_eq!(team.kubectl("logs load"), "first\nsecond\nmended\n");
}

#[test]
fn other_controllers_pods_are_replaced_in_turn_and_on_delete_is_respected() {
    let team = team!();
    team.put("db", json!({ "PW": "first" }));
    team.create(&servers(&team, "ReplicaSet", 2));
    team.create(&merged(
        servers(&team, "StatefulSet", 1),
        json!({ "spec": { "updateStrategy": { "type": "OnDelete" } } }),
    ));
    let (first, held) = (
        replaced(&team, "replicaset", 2, &[]),
        replaced(&team, "statefulset", 1, &[]),
    );

    team.put("db", json!({ "PW": "broken" }));
    team.wait_until("a pod with the broken value", || {
        let listed = team.kubectl("get pods -l app=replicaset -o name");
        let new = listed
            .lines()
            .find(|pod| !first.iter().any(|old| pod.ends_with(old)))?;
        team.try_kubectl(&format!("logs {new} -c app"), "")
            .stdout
            .contains("Protection score")
            .then_some(())
    });
    team.put("db", json!({ "PW": "second" }));
    team.wait_until("both to be replaced", || {
        let (ready, _) = pods_of(&team, "replicaset");
        assert!(!ready.is_empty(), "both went at once");
        (ready.len() == 2 && !ready.iter().any(|pod| first.contains(pod))).then_some(())
    });
    team.wait(
        &format!("kubectl -n {} describe pod {}", team.namespace, held[0]),
        "has the strategy OnDelete",
    );
    assert_eq!(
        team.get("statefulset statefulset")["metadata"]["generation"],
        1
    );
}

#[test]
fn a_stateful_set_and_a_daemon_set_roll_by_their_own_strategy() {
    let team = team!();
    team.put("db", json!({ "PW": "first" }));
    team.create(&servers(&team, "StatefulSet", 2));
    team.create(&merged(
        servers(&team, "DaemonSet", 1),
        json!({ "spec": { "replicas": null } }),
    ));
    // A StatefulSet's new pods have the old names.
    let answers = || {
        let listed = team.kubectl(
            "get pods -o jsonpath='{range .items[*]}{.metadata.uid}@{.status.podIP} {end}'",
        );
        let ask = |pod: &str| {
            let (uid, address) = pod.split_once('@')?;
            Some((
                uid.to_owned(),
                team.run(&format!("curl -fsm 2 http://{address}:8080"))
                    .ok()?,
            ))
        };
        BTreeMap::from_iter(listed.split_whitespace().filter_map(ask))
    };
    let all_have = |value: &str| {
        team.wait_until(value, || {
            Some(answers()).filter(|all| all.values().map(|answer| answer.trim()).eq([value; 3]))
        })
    };
    let first = all_have("first");
    team.put("db", json!({ "PW": "second" }));
    assert!(
        all_have("second")
            .keys()
            .all(|uid| !first.contains_key(uid))
    );
    for kind in ["statefulset", "daemonset"] {
        assert_eq!(
            team.get(&format!("{kind} {kind}"))["metadata"]["generation"],
            2,
            "one restart"
        );
    }
}

#[test]
fn a_lease_near_its_maximum_age_gets_a_new_pod_and_the_old_user_is_dropped() {
    let team = team!();
    let (mount, address) = (
        unique("database"),
        format!("{WORKSTATION_EU_ADDRESS}:5432").parse().unwrap(),
    );
    team.lab.join_workstations_network().unwrap();
    let database = Postgresql::start(
        &Shell::new("database", &team.folder.join(&mount)).unwrap(),
        address,
    )
    .unwrap();
    let write = |path: &str, body: &Value| {
        team.feed(&format!("bao write {path} -"), &body.to_string())
            .unwrap()
    };
    write(
        &format!("sys/mounts/{mount}"),
        &json!({ "type": "database" }),
    );
    write(&format!("{mount}/config/main"), &database.connection);
    // Its replacement is due after 30 s, and is then given as long again.
    write(
        &format!("{mount}/roles/web"),
        &Postgresql::role("web", 60, 61),
    );
    team.grant(&format!("{mount}/creds/web"));
    let annotations = json!({ PATHS: format!("{mount}/creds/web"), ENV_MAP: "username=PW" });
    let template =
        json!({ "spec": { "template": { "metadata": { "annotations": annotations } } } });
    team.create(&merged(servers(&team, "Deployment", 1), template));

    let user_of = |pod: &str| {
        let address = team.kubectl(&format!("get pod {pod} -o jsonpath={{.status.podIP}}"));
        team.sh(&format!("curl -fs http://{address}:8080"))
            .trim()
            .to_owned()
    };
    let first = replaced(&team, "deployment", 1, &[]);
    let old = user_of(&first[0]);
    assert!(database.users_of("web").unwrap().contains(&old));
    let new = user_of(&replaced(&team, "deployment", 1, &first)[0]);
    assert_ne!(new, old);
    assert!(database.users_of("web").unwrap().contains(&new));
    team.wait_until("the old user to be dropped", || {
        (!database.users_of("web").unwrap().contains(&old)).then_some(())
    });
}

#[test]
fn the_operator_can_restart_an_injected_workload_and_change_nothing_else() {
    let team = team!();
    let injected = servers(&team, "Deployment", 0);
    team.create(&injected);
    team.create(&merged(
        injected,
        json!({ "metadata": { "name": "plain" }, "spec": { "template": { "metadata": { "annotations": null } } } }),
    ));
    let template = |changes: Value| json!({ "spec": { "template": changes } });
    let restart = template(
        json!({ "metadata": { "annotations": { "kubectl.kubernetes.io/restartedAt": "now" } } }),
    );
    let patch = |name: &str, patch: &Value, user: &str| {
        team.try_kubectl(
            &format!("patch deployment {name} --dry-run=server --patch-file /dev/stdin {user}"),
            &patch.to_string(),
        )
    };
    let operator = "--as system:serviceaccount:cloudtaser-system:cloudtaser-operator";
    succeeded(patch("deployment", &restart, operator));
    for (name, change) in [
        ("plain", restart),
        (
            "deployment",
            template(json!({ "spec": { "containers": [{ "name": "app", "image": "other" }] } })),
        ),
        (
            "deployment",
            template(json!({ "metadata": { "annotations": { PATHS: "secret/data/other" } } })),
        ),
        (
            "deployment",
            template(json!({ "metadata": { "labels": { "new": "label" } } })),
        ),
        ("deployment", json!({ "spec": { "replicas": 5 } })),
        ("deployment", json!({ "spec": { "paused": true } })),
        (
            "deployment",
            json!({ "metadata": { "labels": { "new": "label" } } }),
        ),
        (
            "deployment",
            json!({ "metadata": { "annotations": { "new": "annotation" } } }),
        ),
    ] {
        assert_has!(
            failed(patch(name, &change, operator)),
            "may only change when an injected workload was restarted"
        );
        succeeded(patch(name, &change, ""));
    }
}

#[test]
fn what_runs_to_completion_is_not_rotated_unless_it_asks() {
    let team = team!();
    let rotations = |restart_policy: &str, annotations: Value| {
        let sidecar = merged(
            script("sidecar", "true"),
            json!({ "restartPolicy": "Always" }),
        );
        let spec = json!({ "restartPolicy": restart_policy, "initContainers": [script("migrate", "true"), sidecar] });
        let pod = team.admitted(
            &team.pod(json!({ "metadata": { "annotations": annotations }, "spec": spec })),
        );
        let [migrate, sidecar] = pod["spec"]["initContainers"]
            .as_array()
            .unwrap()
            .last_chunk()
            .unwrap();
        let containers = [migrate, sidecar, &pod["spec"]["containers"][0]];
        containers.map(|container| setting(container, "ROTATION").unwrap_or("none").to_owned())
    };
    assert_eq!(
        rotations("Always", json!({})),
        ["none", "restart", "restart"]
    );
    assert_eq!(rotations("OnFailure", json!({})), ["none", "none", "none"]);
    let asked = json!({ ROTATION: "signal", format!("{ROTATION}.sidecar"): "none" });
    assert_eq!(rotations("Never", asked), ["none", "none", "signal"]);
}

pub const NGINX_FILES: &str = r#"
mkdir -p var/log/nginx && rm -rf usr/lib/postgresql
cat > etc/nginx/nginx.conf <<'END'
pid /dev/shm/pid; error_log stderr; daemon off; events {}
http {
  access_log off; client_body_temp_path /dev/shm/a; proxy_temp_path /dev/shm/b; fastcgi_temp_path /dev/shm/c;
  uwsgi_temp_path /dev/shm/d; scgi_temp_path /dev/shm/e;
  server { listen 8443 ssl; ssl_certificate /etc/tls/tls.crt; ssl_certificate_key /etc/tls/tls.key; return 200 welcome; }
}
END"#;

#[test]
fn nginx_on_a_read_only_root_takes_a_new_certificate_by_signal() {
    let team = team!();
    let (image, config) = (
        format!("{OPEN}/debian/nginx:tls"),
        json!({ "Cmd": ["/usr/sbin/nginx"], "User": "999" }),
    );
    push(
        &team,
        &[from_packages("servers", NGINX_FILES, config).unwrap()],
        &image,
    )
    .unwrap();
    let issue = || {
        let authority = Authority::new().unwrap();
        let identity = authority.issue(&["web.example".into()]).unwrap();
        let path = team.put(
            "tls",
            json!({ "certificate": identity.certificate, "key": identity.key }),
        );
        let file = team.folder.join(unique("ca"));
        std::fs::write(&file, authority.pem()).unwrap();
        (path, file.display().to_string(), identity.key)
    };
    let (path, first, _) = issue();
    let files = format!("{path}#certificate=/etc/tls/tls.crt, {path}#key=/etc/tls/tls.key");
    let container = json!({ "name": "nginx", "image": image, "securityContext": { "readOnlyRootFilesystem": true } });
    let metadata = json!({ "name": "nginx", "annotations": { PATHS: null, FILES: files, ROTATION: "signal" } });
    team.create(&team.pod(json!({ "metadata": metadata, "spec": { "containers": [container] } })));
    let address = team.wait(
        &format!(
            "kubectl -n {} get pod nginx -o jsonpath={{.status.podIP}}",
            team.namespace
        ),
        "10.",
    );
    let ask = |authority: &str| {
        format!(
            "curl -sS --cacert {authority} --resolve web.example:8443:{address} https://web.example:8443"
        )
    };
    team.wait(&ask(&first), "welcome");

    let (_, second, key) = issue();
    team.wait(&ask(&second), "welcome");
    team.wait(&ask(&first), "certificate");
    assert_eq!(
        team.get("pod nginx")["status"]["containerStatuses"][0]["restartCount"],
        0
    );

    let node = team.lab.node().unwrap();
    let search = "grep -rlsF -D skip --exclude-dir=rootfs -f - /var/lib/containerd/*.bolt /var/lib/kubelet /var/log | xargs stat -fc %T | uniq";
    assert_eq!(
        node.feed(search, key.lines().nth(2).unwrap()).unwrap(),
        "tmpfs\n"
    );
}
