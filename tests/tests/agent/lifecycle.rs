//! Restarts, upgrades, modes and the uninstall.

use std::fs;

use cloudtaser_kube_api::node::UNREADY_LABEL;
use cloudtaser_rig::lab::start_the_kubelet;
use serde_json::json;

use crate::channel::{HOST_PORT, call};
use crate::scene::{AGENT, EBPF, Scene, failed};
use crate::vectors::{PROTECTED, child};

/// Root on the node tries to read the protected app without pause while `disturb` runs, and never can.
fn stays_protected(scene: &Scene, disturb: impl FnOnce()) {
    let reader = format!(
        "until [ -e /srv/stop ]; do if true < /proc/{}/environ; then echo open; else echo denied; fi; sleep 0.05; done",
        child(scene, PROTECTED)
    );
    let start = "rm -f /srv/stop /srv/read; cat > /srv/reader; systemd-run --collect -p StandardOutput=file:/srv/read -p StandardError=null bash /srv/reader";
    scene.guest.feed(start, &reader).unwrap();
    disturb();
    assert_eq!(scene.node("touch /srv/stop; sort -u /srv/read"), "denied\n");
    assert!(!scene.can_read(&child(scene, PROTECTED)));
}

pub fn protection_holds_while_the_agent_is_killed_and_replaced(scene: &Scene) {
    let hooks = || scene.node("bpftool link show | grep -c '^[0-9]*: tracing'");
    let before = hooks();
    stays_protected(scene, || {
        let old = scene.node("pgrep -f '^[^ ]*cloudtaser-node-agent '");
        scene.node(&format!("kill -KILL {old}"));
        // A child that is born while no agent runs.
        scene.node("pkill -xf 'sleep 3000001'");
        assert!(!scene.can_read(&scene.process("sleep 3000001")));
        scene.wait(
            &format!("kubectl logs {AGENT} --previous > /dev/null && kubectl logs {AGENT}"),
            "the agent is ready",
        );
        scene.upgrade(
            "--set ebpf.resources.limits.memory=300Mi,operator.registries.readPullSecrets=false",
        );
    });
    scene.node_is("Ready", "Enforced");
    assert_eq!(hooks(), before, "an earlier agent's programs were left");
}

pub fn protected_pods_come_back_after_a_reboot(scene: &Scene) {
    // It shuns a node whose agent is not ready, whenever that began.
    let mut shunning = scene.pod(
        "shunning",
        json!({ EBPF: "false" }),
        &[("app", "exec sleep inf")],
    );
    let term =
        json!({ "matchExpressions": [{ "key": UNREADY_LABEL, "operator": "DoesNotExist" }] });
    shunning["spec"]["affinity"] = json!({ "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": [term] } } });
    shunning["spec"]["restartPolicy"] = "Always".into();
    scene.create(&shunning);
    scene.wait("kubectl -n demo get pod shunning", "1/1");

    scene.guest.reset().unwrap();
    scene.wait("kubectl get node guest --show-labels", UNREADY_LABEL);
    start_the_kubelet(&scene.guest).unwrap();
    scene.wait(
        "kubectl -n demo get pod shunning -o jsonpath={.status.reason}",
        "NodeAffinity",
    );
    scene.node_is("Ready", "Enforced");
    assert!(!scene.can_read(&child(scene, PROTECTED)));
    scene.wait("kubectl -n demo get pod protected", "1/1");
    scene.sh("kubectl -n demo delete pod shunning --wait=false");
}

pub fn a_restarted_container_is_protected_again(scene: &Scene) {
    let old = child(scene, PROTECTED);
    scene.node(&format!("kill -KILL $(ps -o ppid= -p {old})"));
    scene.wait_on_node(&format!("pgrep -xf 'sleep 1000001' | grep -vx {old}"), "\n");
    assert!(!scene.can_read(&child(scene, PROTECTED)));
}

pub fn audit_mode_reports_allows_and_never_counts_as_enforced(scene: &Scene) {
    let mut promised = scene.pod("promised", json!({}), &[("app", "exec sleep 4000001")]);
    promised["spec"]["restartPolicy"] = "Always".into();
    scene.create(&promised);
    let old = scene.process("sleep 4000001");
    // A pod that was promised protection keeps it, through a restart too.
    stays_protected(scene, || scene.upgrade("--set ebpf.enforceMode=false"));
    scene.node_is("Ready", "AuditOnly");
    assert_eq!(scene.node_status()["vectors"][0]["state"], "audited");
    assert!(!scene.node("/srv/intruder node").contains("=open"));
    scene.node(&format!("kill -KILL {old}"));
    assert!(
        !scene.can_read(
            scene
                .wait_on_node(&format!("pgrep -xf 'sleep 4000001' | grep -vx {old}"), "\n")
                .trim()
        )
    );
    assert_eq!(scene.record_of("promised")["enforced"], false);
    let insisting = scene.pod("insisting", json!({ EBPF: "true" }), &[("app", "true")]);
    assert_has!(
        failed(scene.kubectl("create -f -", &insisting)),
        "only audits"
    );
    scene.create(&scene.pod("audited", json!({}), &[("app", "exec sleep 5000001")]));
    assert!(scene.can_read(&scene.process("sleep 5000001")));
    assert_eq!(scene.record_of("audited")["enforced"], false);
    let log = scene.sh("cloudtaser-cli target why audited -n demo");
    assert_has!(
        log,
        "ebpf_agent_connected: OK",
        "ebpf_enforce_mode: FAIL (",
        "ebpf_lsm_enforce: FAIL ("
    );
    assert_has!(
        scene.wait(
            "kubectl -n demo describe pod audited",
            "MemoryAccessAudited"
        ),
        "audit mode allowed proc_environ by \"cat\""
    );
    scene.sh("kubectl -n demo delete pod audited promised --wait=false");
}

/// The host service runs a copy of the agent with one instruction changed: a call that only `attach` makes.
pub fn a_program_that_the_verifier_rejects_is_a_gap_with_its_reason(scene: &Scene) {
    let file = scene
        .workstation
        .folder
        .join("programs/cloudtaser-node-agent");
    let (mut program, call_to_task_pt_regs) =
        (fs::read(&file).unwrap(), [0x85, 0, 0, 0, 175, 0, 0, 0]);
    let place = program
        .windows(8)
        .position(|instruction| instruction == call_to_task_pt_regs)
        .unwrap();
    program[place + 5] = 0x7f;
    fs::write(&file, program).unwrap();
    scene.node("rm /usr/bin/cloudtaser-node-agent");
    scene
        .guest
        .install(&file, "/usr/bin/cloudtaser-node-agent")
        .unwrap();
    let restart = |options: &str| {
        scene.node(&format!(
            "echo 'OPTIONS=--port={HOST_PORT} {options}' > /etc/cloudtaser-node-agent/options"
        ));
        scene.node("systemctl restart cloudtaser-node-agent");
        call(scene, HOST_PORT, "/readyz", "--cert operator.pem")
    };

    assert_has!(
        restart(""),
        r#""enforcement_gaps":["ptrace","process_vm_readv","process_vm_writev","pidfd_getfd"]"#,
        " 503"
    );
    assert_eq!(call(scene, HOST_PORT, "/healthz", ""), " 503");
    scene.wait(
        "kubectl get cloudtasernodes -o wide",
        "would not load the program attach",
    );
    assert_has!(
        scene.node_is("Ready", "AgentNotReady"),
        "invalid func",
        "ebpf.acceptedGaps"
    );
    assert_eq!(scene.node_status()["kernelTier"], 2);
    // The last agent's program stays in its place.
    assert!(
        !scene
            .node(&format!(
                "/srv/intruder try {0} {0} /proc/{0}",
                child(scene, PROTECTED)
            ))
            .contains("=open")
    );

    assert_has!(restart("--fail-closed=false"), "pidfd_getfd", " 200");
    scene.node_is("Ready", "GapsTolerated");
    let accepted = [
        "ptrace",
        "process_vm_readv",
        "process_vm_writev",
        "pidfd_getfd",
    ]
    .map(|vector| format!("--accept-gap={vector}"));
    assert_has!(
        restart(&accepted.join(" ")),
        r#""enforcement_gaps":[]"#,
        " 200"
    );
    scene.node_is("Ready", "Enforced");
}

pub fn the_daemon_set_takes_the_node_back(scene: &Scene) {
    scene.node(
        "dpkg --purge cloudtaser-node-agent && test ! -e /sys/fs/bpf/cloudtaser -a ! -e /etc/cloudtaser-node-agent",
    );
    assert!(scene.can_read(&child(scene, PROTECTED)));
    scene.sh(r#"kubectl patch cloudtasernode guest --type merge -p '{"spec": {"address": null}}'"#);
    scene.upgrade("");
    scene.sh(&format!(
        "kubectl label node guest cloudtaser.io/host-agent- && kubectl rollout status {AGENT} --timeout 240s"
    ));
    scene.node_is("Ready", "Enforced");
    a_restarted_container_is_protected_again(scene);
}

pub fn the_uninstall_leaves_no_pin(scene: &Scene) {
    scene.node("ls /sys/fs/bpf/cloudtaser/v1/attach");
    scene.sh("helm uninstall cloudtaser -n cloudtaser-system --timeout 240s");
    // The kernel lets go of the programs one by one.
    let ours = "bpftool prog show | grep ': lsm ' | grep -v restrict_files";
    scene.wait_on_node(&format!("{ours} || echo none"), "none");
    assert!(!scene.node("ls /sys/fs/bpf").contains("cloudtaser"));
    assert!(scene.can_read(&child(scene, PROTECTED)));
    assert_eq!(
        scene.node("/srv/intruder node"),
        "proc_kcore=open\ndev_mem=open\n"
    );
}
