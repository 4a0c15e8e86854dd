//! `target install` and `uninstall`, and a cluster that changes to direct mode and back.

use cloudtaser_rig::lab::API_SERVER_GROUP;
use cloudtaser_rig::shell::printed_command;
use serde_json::json;

use crate::support::*;

const INSTALL: &str = r#"cloudtaser-cli target install -f "$CLOUDTASER_LAB_VALUES""#;
const ADDRESS: &str = "cloudtaser.io/secretstore-address";

#[test]
#[ignore = "needs --full"]
fn an_uninstall_asks_and_an_install_checks_first_and_can_choose_either_mode() {
    let team = team!(alone);
    team.create(&workload("CronJob", &team.pod(json!({}))));
    let unconfirmed = team
        .attempt("cloudtaser-cli target uninstall", "yes\n")
        .unwrap();
    assert_has!(
        unconfirmed.stdout,
        "would no longer start",
        format!("CronJob {}/cronjob", team.namespace)
    );
    assert_has!(failed(unconfirmed), "nothing was removed");
    team.kubectl("delete cronjob cronjob");
    team.sh("cloudtaser-cli target uninstall --yes && cloudtaser-cli target uninstall");
    assert_has!(
        error_of(&team, "cloudtaser-cli target status"),
        "is not installed"
    );

    assert_has!(
        team.refusal(&team.pod(json!({}))),
        "would start without its secrets",
        "cloudtaser-cli target install"
    );
    team.sh("cloudtaser-cli target uninstall --purge --yes");
    team.wait_until("the guard to go", || {
        (team.dry_run(&team.pod(json!({}))).status == Some(0)).then_some(())
    });

    assert_has!(
        error_of(&team, &format!("{INSTALL} --set ebpf.enabled=true")),
        "nothing was installed"
    );
    for (kernel, may_qualify) in [
        ("5.14.21-150500-default", false),
        ("5.14.0-570.el9_6.x86_64", true),
        ("5.15.0", true),
    ] {
        let about = json!({ "operatingSystem": "linux", "architecture": "amd64", "kernelVersion": kernel, "containerRuntimeVersion": "containerd://2.0.0" });
        team.create(&json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": "older", "labels": { "rig": "guest", "kubernetes.io/os": "linux" } }, "status": { "nodeInfo": about } }));
        let checked = team
            .attempt(&format!("{INSTALL} --set ebpf.enabled=true,ebpf.image.repository=example/agent --dry-run"), "")
            .unwrap();
        team.sh("kubectl delete node older");
        assert_eq!(
            (
                checked.status == Some(0),
                checked.stdout.contains("needs Linux 5.15")
            ),
            (may_qualify, !may_qualify),
            "{checked:?}"
        );
    }
    let rehearsal = team
        .attempt(&format!("{INSTALL} --dry-run --json"), "")
        .unwrap();
    assert_has!(rehearsal.stderr, "Deployment cloudtaser-operator");
    assert_eq!(
        (json_of(rehearsal)["ok"].take(), team.sh("helm list -A -q")),
        (json!(true), String::new())
    );
    assert_has!(
        team.sh(&format!("{INSTALL} --context rig 2>&1")),
        "Waiting for the operator",
        "target validate --context rig"
    );
    team.wait_for_operator();
    team.is_served();
    assert_has!(
        error_of(&team, "cloudtaser-cli target install -n other"),
        "is installed in cloudtaser-system"
    );

    assert_has!(
        team.lab.switch_to_direct_mode().unwrap(),
        "target connect",
        "a login has proved it"
    );
    team.wait_for_operator();
    team.sh(&format!(
        "cloudtaser-cli source grant --direct lab {}/default {}",
        team.namespace, team.path
    ));
    let named = team.complete(&team.pod_with(json!({ ADDRESS: team.sh("printf $BAO_ADDR/") })));
    assert_eq!(team.output(&named, "app"), team.proof());
    assert!(!team.sh(r#"cat "$CLOUDTASER_LAB_AUDIT""#).contains(&named));
    let elsewhere = "https://elsewhere.example";
    for object in [
        team.pod_with(json!({ ADDRESS: elsewhere })),
        config("other", json!({ "vaultAddress": elsewhere })),
    ] {
        assert_has!(
            team.refusal(&object),
            "a store that is not allowed",
            "allowedAddresses"
        );
    }
    team.wait(
        "cloudtaser-cli target status --json",
        "pods read it directly",
    );
    let validated = team
        .attempt(
            &format!("cloudtaser-cli target validate --secretstore-address {elsewhere}"),
            "",
        )
        .unwrap();
    assert_has!(validated.stdout, "the chart allows only");

    team.sh("cloudtaser-cli target install --mode port");
    team.sh("kubectl delete clusterrole,clusterrolebinding cloudtaser-system-token-reviewer");

    team.wait_for_operator();
    let through_the_port = team.complete(&team.pod_with(json!({ ADDRESS: elsewhere })));
    assert_has!(team.sh(r#"cat "$CLOUDTASER_LAB_AUDIT""#), through_the_port);
}

#[test]
#[ignore = "needs --full"]
fn an_install_that_does_not_work_says_so_and_its_printed_command_mends_it() {
    let team = team!(alone);
    // As the firewall of a private cluster does. With no enrolled namespace, the install has to make one for its trial.
    let node = team.lab.node().unwrap();
    node.run(&format!(
        "nft 'add table ip firewall; add chain ip firewall out {{ type filter hook output priority 0; }}; \
         add rule ip firewall out meta skgid {API_SERVER_GROUP} tcp dport 9444 drop'"
    ))
    .unwrap();
    let enrolled = team
        .sh("kubectl get namespaces -l cloudtaser.io/inject -o name")
        .replace('\n', " ");
    team.sh(&format!("kubectl label {enrolled} cloudtaser.io/inject-"));
    let blocked = team
        .attempt(
            &format!(
                "{INSTALL} --set operator.webhook.port=9444,operator.webhook.timeoutSeconds=2"
            ),
            "",
        )
        .unwrap();
    node.run("nft delete table ip firewall").unwrap();
    team.sh(&format!(
        "kubectl label {enrolled} cloudtaser.io/inject=true"
    ));
    let blocked = failed(blocked);
    assert_has!(blocked, "admission does not work");
    assert!(!blocked.contains("Installed."));
    assert_has!(
        team.sh(&format!(
            "{} 2>&1",
            printed_command(&blocked, "cloudtaser-cli target install").unwrap()
        )),
        "Admission has answered",
        "Installed."
    );

    // This label keeps the DaemonSet off the machine, so no agent ever answers.
    team.sh("kubectl label node node1 cloudtaser.io/host-agent=true && kubectl label node node1 rig=guest");
    let stopped = team
        .attempt("cloudtaser-cli target install --set ebpf.enabled=true,ebpf.image.repository=example/agent", "")
        .unwrap();
    team.sh("kubectl label node node1 rig-");
    let stopped = failed(stopped);
    assert_has!(
        stopped,
        "no node qualifies (node node1: ",
        "Either mend a node"
    );
    assert_has!(
        team.sh(&format!(
            "{} 2>&1",
            printed_command(&stopped, "cloudtaser-cli target install").unwrap()
        )),
        "Installed."
    );
    team.upgrade("");
    team.sh("kubectl delete cloudtasernode node1 --ignore-not-found && kubectl label node node1 cloudtaser.io/agent-unready-since- cloudtaser.io/host-agent-");
    assert!(
        !team
            .sh("kubectl get namespaces --field-selector status.phase=Active")
            .contains("cloudtaser-trial-")
    );
}
