//! `target install` and `uninstall`, and a cluster that changes to direct mode and back.

use serde_json::json;

use crate::support::*;

const INSTALL: &str = r#"cloudtaser-cli target install -f "$CLOUDTASER_LAB_VALUES""#;
const ADDRESS: &str = "cloudtaser.io/secretstore-address";

#[test]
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
        error_of(&team, &format!("{INSTALL} --set ebpf.enabled=true")),
        "nothing was installed"
    );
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
