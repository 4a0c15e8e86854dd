//! Protected pods land only where an agent is ready.

use serde_json::{Value, json};

use crate::scene::{AGENT, EBPF, Scene, failed, succeeded};

pub fn a_new_node_is_held_until_its_agent_has_proved_every_vector(scene: &Scene) {
    scene.node_is("AgentConnected", "Authenticated");
    let status = scene.node_status();
    let states = Vec::from_iter(
        status["vectors"]
            .as_array()
            .unwrap()
            .iter()
            .map(|vector| &vector["state"]),
    );
    assert_eq!(states, ["enforced"; 18], "{status:#}");
    assert_eq!(
        [&status["kernelTier"], &status["confidentialVM"]],
        [&json!(1), &json!("none")]
    );
    assert_eq!(status["kernel"], scene.node("uname -r").trim());
    cloudtaser_host::note!(
        "        on Linux {}, {}",
        status["kernel"],
        status["runtime"]
    );
    // The kubelet registered with the taint.
    assert_has!(scene.node("cat /etc/kubelet.json"), "startup-taint");
    scene.wait(
        "kubectl get node guest -o jsonpath='[{.spec.taints}]'",
        "[]",
    );
    assert_eq!(
        scene
            .sh("kubectl get cloudtasernodes -o name")
            .lines()
            .count(),
        1
    );
    assert_has!(
        scene.node("grep CapEff /proc/$(pgrep -f '^[^ ]*cloudtaser-node-agent ')/status"),
        "000000c000000000"
    );
}

pub fn nothing_gets_a_protected_pod_onto_another_node(scene: &Scene) {
    let pod = |name: &str, protected: bool, field: &str, value: &str| {
        let mut pod = scene.pod(
            name,
            json!({ EBPF: protected.to_string() }),
            &[("app", "true")],
        );
        pod["spec"]["nodeSelector"] = json!({});
        pod["spec"][field] = value.into();
        pod
    };
    let placed = |protected, node| {
        scene.kubectl(
            "create --dry-run=server -f -",
            &pod("placed", protected, "nodeName", node),
        )
    };
    assert_has!(
        failed(placed(true, "node1")),
        "the node node1 cannot protect this pod"
    );
    succeeded(placed(true, "guest"));
    succeeded(placed(false, "node1"));

    for (name, protected) in [("unbound", true), ("unbound-twin", false)] {
        scene.create(&pod(name, protected, "schedulerName", "nobody"));
        let mut binding = json!({ "apiVersion": "v1", "kind": "Binding", "metadata": { "name": name }, "target": { "name": "node1" } });
        for route in [format!("pods/{name}/binding"), "bindings".into()] {
            let bound = scene.kubectl(
                &format!("create --raw '/api/v1/namespaces/demo/{route}?dryRun=All' -f -"),
                &binding,
            );
            assert_eq!(
                bound.stderr.contains("cannot protect this pod"),
                protected,
                "{bound:?}"
            );
            assert_eq!(bound.status == Some(0), !protected, "{bound:?}");
        }
        let route =
            format!("create --raw '/api/v1/namespaces/demo/pods/{name}/binding?dryRun=All' -f -");
        binding["target"]["name"] = "guest".into();
        succeeded(scene.kubectl(&route, &binding));
        binding["metadata"]["annotations"] = json!({ EBPF: "false" });
        assert_has!(
            failed(scene.kubectl(&route, &binding)),
            "a binding cannot set"
        );
    }
    assert_has!(
        failed(scene.kubectl(
            &format!("annotate --overwrite pod unbound {EBPF}=false"),
            &Value::Null
        )),
        "cannot be changed"
    );

    // The pool's label alone, on a node with no agent. (The other label keeps the DaemonSet off this machine.)
    scene.sh("kubectl label node node1 cloudtaser.io/host-agent=true && kubectl label node node1 rig=guest");
    let mut waiting = pod("waiting", true, "restartPolicy", "Never");
    waiting["spec"]["nodeSelector"] = json!({ "kubernetes.io/hostname": "node1" });
    let own = json!([{ "matchExpressions": [{ "key": "rig", "operator": "Exists" }] }, { "matchFields": [{ "key": "metadata.name", "operator": "In", "values": ["node1"] }] }]);
    waiting["spec"]["affinity"] = json!({ "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": own } } });
    scene.create(&waiting);
    scene.wait(
        "kubectl get node node1 --show-labels",
        "cloudtaser.io/agent-unready-since=",
    );
    scene.wait("kubectl -n demo describe pod waiting", "FailedScheduling");
    let admitted = scene
        .sh("kubectl -n demo get pod waiting -o jsonpath='[{.spec.nodeName}] {.spec.affinity}'");
    assert!(
        admitted.starts_with("[] ") && admitted.matches("agent-unready").count() == 4,
        "{admitted}"
    );
    assert_has!(failed(placed(true, "node1")), "does not answer");
    scene.sh(
        "kubectl -n demo delete pod waiting unbound unbound-twin && kubectl label node node1 rig-",
    );
}

pub fn a_node_without_bpf_lsm_gets_no_pod_and_no_secret(scene: &Scene) {
    scene.wait(
        &format!("kubectl logs {AGENT}"),
        "BPF LSM is not active on this node. Boot it with lsm=",
    );
    scene.create(&scene.pod("waiting", json!({}), &[("app", "echo $PW")]));
    scene.wait("kubectl -n demo describe pod waiting", "FailedScheduling");

    // Even with every gate that the chart has opened, and admission out of the way.
    scene.upgrade("--set ebpf.requireLSM=false,ebpf.failClosedOnEnforcementGap=false");
    scene.node_is("AgentConnected", "Authenticated");
    assert_has!(
        scene.node_is("Ready", "AgentNotReady"),
        "Boot it with lsm=",
        ",bpf"
    );
    assert_eq!(scene.node_status()["kernelTier"], 3);
    assert_has!(
        scene.sh("kubectl get node guest -o jsonpath={.spec.taints}"),
        "startup-taint"
    );
    scene.sh("kubectl label namespace demo cloudtaser.io/inject-");
    // The kubelet would hold the pod to its affinity, so a copy goes without.
    let mut copy: Value =
        serde_json::from_str(&scene.sh("kubectl -n demo get pod waiting -o json")).unwrap();
    copy["metadata"] = json!({ "name": "forced", "annotations": copy["metadata"]["annotations"] });
    (copy["spec"]["affinity"], copy["spec"]["nodeName"]) = (Value::Null, "guest".into());
    scene.create(&copy);
    let cause = "the node guest cannot protect this pod: BPF LSM is not active";
    let log = scene.wait("kubectl -n demo logs forced -c app", cause);
    assert!(
        !log.contains(&scene.marker)
            && scene
                .sh("cloudtaser-cli source audit --workload demo")
                .is_empty()
    );
}
