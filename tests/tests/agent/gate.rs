//! No secret before the protection, and none for any other process.

use cloudtaser_rig::lab::registries::{self, CREDENTIALS, PRIVATE};
use serde_json::{Value, json};

use crate::scene::{EBPF, PATH, Scene, succeeded};

pub fn a_second_process_with_the_pods_token_gets_nothing(scene: &Scene) {
    let second = |pod, role| {
        scene.kubectl(
            &format!(
                "exec {pod} -c app -- env CLOUDTASER_WRAPPER_ROLE={role} /cloudtaser/wrapper env"
            ),
            &Value::Null,
        )
    };
    let refused = second("protected", "");
    assert_eq!((refused.status, refused.stdout.as_str()), (Some(125), ""));
    assert_has!(
        refused.stderr,
        "does not come from the wrapper that is the first process"
    );
    assert_has!(succeeded(second("twin", "")), scene.marker);
    assert_has!(
        second("twin", "strict").stderr,
        "has no grant under the role strict that allows an unenforced container"
    );

    // Only a window gives an exec the secrets, and never those that demand the agent.
    let exec = |role| {
        let words = format!(
            "exec protected -c app -- env CLOUDTASER_WRAPPER_ROLE={role} /cloudtaser/wrapper --exec env"
        );
        scene.kubectl(&words, &Value::Null)
    };
    assert_has!(exec("").stderr, "gets no secrets at present");
    scene.sh("cloudtaser-cli target allow-exec pod/protected -n demo --with-secrets");
    assert_has!(succeeded(exec("")), scene.marker);
    assert_has!(exec("strict").stderr, "allows an unenforced container");
    scene.sh("cloudtaser-cli target allow-exec pod/protected -n demo --end");
}

/// Also by an agent that did not see the pod start.
pub fn only_the_keeper_is_served_once_the_app_is_process_1(scene: &Scene) {
    let path = "secret/data/demo/rotating";
    let put = |value: &str| scene.sh(&format!("bao kv put secret/demo/rotating PW={value}"));
    put("first");
    // At USR1 the app becomes a wrapper, which is then its container's first process.
    let again = format!(
        "CLOUDTASER_WRAPPER_BROKER=cloudtaser-operator.cloudtaser-system.svc:7843 CLOUDTASER_WRAPPER_CONTAINER=app \
         CLOUDTASER_WRAPPER_CLUSTER_KEY_FILE=/cloudtaser-identity/cluster-key CLOUDTASER_WRAPPER_TOKEN_FILE=/cloudtaser-identity/token \
         CLOUDTASER_WRAPPER_SECRET_PATHS={PATH} exec /cloudtaser/wrapper env"
    );
    let app = format!(
        "load() {{ echo pid $$$$ has $(cat /etc/secrets/pw); }}; trap load HUP; trap '{again}' USR1; load; while sleep 1; do :; done"
    );
    let pods = [("kept", "true"), ("kept-twin", "false")].map(|(name, is_protected)| {
        let annotations = json!({
            EBPF: is_protected, "cloudtaser.io/rotation": "signal",
            "secretstore.cloudtaser.io/secret-paths": path, "secretstore.cloudtaser.io/files": format!("{path}#PW=/etc/secrets/pw"),
        });
        scene.create(&scene.pod(name, annotations, &[("app", &app)]));
        name
    });
    let logs =
        |pod: &str, text: &str| scene.wait(&format!("kubectl -n demo logs {pod} -c app"), text);
    for pod in pods {
        logs(pod, "pid 1 has first");
    }
    scene.node("pkill -KILL -f '^[^ ]*cloudtaser-node-agent '");
    put("second");
    logs("kept", "pid 1 has second");

    for pod in pods {
        scene.sh(&format!(
            "kubectl -n demo exec {pod} -c app -- kill -USR1 1"
        ));
    }
    assert!(
        !logs(
            "kept",
            "does not come from the wrapper that is the first process"
        )
        .contains(&scene.marker)
    );
    logs("kept-twin", &scene.marker);
    scene.sh("kubectl -n demo delete pod kept kept-twin --wait=false");
    scene.node_is("Ready", "Enforced");
}

pub fn what_was_attached_first_gets_nothing(scene: &Scene) {
    let kinds = ["hold", "trace", "profile"];
    let scripts = kinds.map(|kind| format!("echo started; exec sleep inf # {kind}"));
    scene.create(&scene.pod(
        "early",
        json!({}),
        &[0, 1, 2].map(|index| (kinds[index], scripts[index].as_str())),
    ));
    scene.sh("kubectl -n demo wait --for condition=PodScheduled pod/early");
    let checks_each_read = "test -e /sys/fs/bpf/cloudtaser/v1/use_file && echo yes || echo no";
    assert_eq!(scene.node(checks_each_read), "no\n");
    // With the agent frozen, the wrappers wait unprotected.
    let agent = scene.node("pgrep -f '^[^ ]*cloudtaser-node-agent '");
    scene.node(&format!("kill -STOP {agent}"));
    for kind in kinds {
        let wrapper = scene.process(&format!("/cloudtaser/wrapper -- .* # {kind}"));
        // Through the thread that fetches, which ends before the app starts.
        let thread = scene.wait_on_node(
            &format!("ls /proc/{wrapper}/task | grep -vx {wrapper}"),
            "\n",
        );
        let thread = thread.trim();
        let intruders = match kind {
            "hold" => ["mem", "environ"]
                .map(|file| (file, format!("/proc/{thread} {file}")))
                .to_vec(),
            _ => vec![(kind, thread.into())],
        };
        for (unit, target) in intruders {
            scene.node(&format!(
                "systemd-run --unit {unit} -p StandardOutput=file:/srv/{unit} /srv/intruder {kind} {target}"
            ));
            scene.wait_on_node(&format!("cat /srv/{unit}"), "before=open");
        }
    }
    // Nor could a pod start in the place of one that is evicted now.
    let eviction = json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": "protected" } });
    let evict = || {
        scene.kubectl(
            "create --raw '/api/v1/namespaces/demo/pods/protected/eviction?dryRun=All' -f - 2>&1",
            &eviction,
        )
    };
    scene.wait_for("no node's agent is ready", evict);
    scene.node(&format!("kill -CONT {agent}"));
    scene.wait_for("Success", evict);

    for kind in ["trace", "profile"] {
        let log = scene.wait(
            &format!("kubectl -n demo logs early -c {kind}"),
            "before it was protected",
        );
        assert!(!log.contains("started\n"), "{log}");
    }
    scene.wait("kubectl -n demo logs early -c hold", "started\n");
    scene.node("systemctl stop trace profile");
    for file in ["mem", "environ"] {
        assert_eq!(
            scene.wait_on_node(&format!("cat /srv/{file}"), "gone"),
            "before=open\nafter=denied\ngone\n"
        );
    }
    assert_eq!(scene.node(checks_each_read), "yes\n");
    scene.sh("kubectl -n demo delete pod early --timeout 120s");
    scene.wait_on_node(checks_each_read, "no");
    scene.node_is("Ready", "Enforced");
}

/// The last step took away the operator's right to read pull secrets.
pub fn the_entrypoint_comes_from_the_node(scene: &Scene) {
    let (name, (user, password)) = (
        format!("{PRIVATE}/shop/app:1"),
        CREDENTIALS.split_once(':').unwrap(),
    );
    let image = registries::busybox(
        json!({ "Entrypoint": ["sh", "-c", "echo \"$0 ${#PW}\""], "Cmd": ["$(from) the image"] }),
    );
    registries::push(&scene.workstation, &[image.unwrap()], &name).unwrap();
    scene.sh(&format!("kubectl -n demo create secret docker-registry pull --docker-server {PRIVATE} --docker-username {user} --docker-password {password}"));
    let mut pod = scene.pod("private", json!({}), &[]);
    pod["spec"]["imagePullSecrets"] = json!([{ "name": "pull" }]);
    pod["spec"]["containers"] = json!([{ "name": "cmd", "image": name }, { "name": "args", "image": name, "args": ["own"] }]);
    scene.create(&pod);
    scene.wait(
        "kubectl -n demo logs private -c cmd",
        &format!("$(from) the image {}\n", scene.marker.len()),
    );
    scene.wait(
        "kubectl -n demo logs private -c args",
        &format!("own {}\n", scene.marker.len()),
    );

    pod["metadata"]["name"] = "unprotected".into();
    pod["metadata"]["annotations"][EBPF] = "false".into();
    scene.create(&pod);
    scene.wait(
        "kubectl -n demo logs unprotected -c args",
        &format!("own {}\n", scene.marker.len()),
    );
}

pub fn a_hundred_short_pods_are_each_protected_before_their_secret(scene: &Scene) {
    // Each app's first act is to have root on the node try to read it, and it fails unless that is denied.
    let script =
        "[ -n \"$PW\" ] && echo x > /srv/ask && [ \"$(cat /srv/answer)\" = denied ] # short";
    let answer = "while read x < /srv/ask; do process=$(pgrep -nf '^sh -c .* # short$'); \
        if true < /proc/$process/environ; then echo open; else echo denied; fi > /srv/answer; done";
    scene
        .guest
        .feed("mkfifo /srv/ask /srv/answer && cat > /srv/judge && systemd-run --unit judge bash /srv/judge", answer)
        .unwrap();
    let mut pod = scene.pod(
        "",
        json!({ "cloudtaser.io/secretstore-role": "strict" }),
        &[("app", &script.replace("$(", "$$("))],
    );
    pod["metadata"].as_object_mut().unwrap().remove("name");
    let template = json!({ "metadata": pod["metadata"], "spec": pod["spec"] });
    let spec =
        json!({ "completions": 100, "parallelism": 1, "backoffLimit": 0, "template": template });
    scene.create(&json!({ "apiVersion": "batch/v1", "kind": "Job", "metadata": { "name": "short" }, "spec": spec }));
    for done in 1..=100 {
        let progress = "kubectl -n demo get job short -o jsonpath='{.status.succeeded}'";
        scene.wait(
            &format!("[ 0$({progress}) -ge {done} ] && echo reached"),
            "reached",
        );
    }
    scene.sh("kubectl -n demo delete job short --wait=false");
}

pub fn direct_mode_has_the_same_gate_and_protection(scene: &Scene) {
    scene.node_is("AgentConnected", "Authenticated");
    scene.sh("cloudtaser-cli target install --set shield.enabled=false");
    scene.lab.switch_to_direct_mode().unwrap();
    scene.sh(&format!(
        "cloudtaser-cli source grant --direct lab demo/default {PATH}"
    ));
    for (name, seconds, is_protected) in
        [("direct", 400_001, true), ("direct-twin", 400_002, false)]
    {
        let script = format!("sleep {seconds} & wait");
        scene.create(&scene.pod(
            name,
            json!({ EBPF: is_protected.to_string() }),
            &[("app", &script)],
        ));
        assert_eq!(
            scene.can_read(&scene.process(&format!("sleep {seconds}"))),
            !is_protected
        );
        let second = scene.kubectl(
            &format!("exec {name} -c app -- /cloudtaser/wrapper env"),
            &Value::Null,
        );
        assert_eq!(
            second
                .stderr
                .contains("does not come from the wrapper that is the first process"),
            is_protected
        );

        assert_eq!(
            second.stdout.contains(&scene.marker),
            !is_protected,
            "{}",
            second.stderr
        );
    }
    assert_has!(
        scene.sh("cloudtaser-cli target why direct -n demo"),
        "vault_tls_verified: OK",
        "ebpf_lsm_enforce: OK"
    );
    assert_has!(
        scene
            .workstation
            .attempt("cloudtaser-cli target validate", "")
            .unwrap()
            .stdout,
        "ok    node guest: mode enforce, tier 1"
    );
}
