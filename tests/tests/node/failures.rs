//! A pod that gets no secret says why, where people look. And the lab's own commands.

use cloudtaser_rig::lab::FOLDER_VARIABLE;
use cloudtaser_rig::shell::{Shell, printed_command};
use serde_json::json;

use crate::support::*;

#[test]
fn describe_shows_a_refusal_as_a_termination_message_and_an_event() {
    let team = team!();
    let denied = format!("secret/data/{}", unique("denied"));
    team.sh(&format!(
        "echo '{{\"data\":{{\"PW\":\"x\"}}}}' | bao write {denied} -"
    ));
    let changes = json!({ "metadata": { "name": "denied", "annotations": { PATHS: denied } }, "spec": { "restartPolicy": "OnFailure" } });
    team.create(&team.pod(changes));
    let described = team.wait(
        &format!("kubectl -n {} describe pod denied", team.namespace),
        "SecretsNotDelivered",
    );
    let (state, events) = described.split_once("\nEvents:").unwrap();
    assert_has!(
        state,
        format!("[cloudtaser-wrapper] the store denied {denied}"),
        "125"
    );
    assert_has!(events, "Warning", format!("the store denied {denied}"));

    let command = printed_command(events, "cloudtaser-cli source grant").unwrap();
    team.why("denied", command.trim_end());
    team.sh(command);
    team.wait(
        &format!("kubectl -n {} get pod denied", team.namespace),
        "Completed",
    );
}

#[test]
fn each_part_that_is_stopped_is_named_and_running_apps_go_on() {
    let team = team!(alone);
    let outside = Shell::new("host", &team.folder)
        .unwrap()
        .with(FOLDER_VARIABLE, &team.lab.folder);
    let lab = |words: &str| outside.run(&format!("cloudtaser-rig lab {words}")).unwrap();
    lab("up");
    let ran = outside
        .attempt(
            "cloudtaser-rig lab run sh -c 'cat; bao status >/dev/null && helm list -A -q; exit 7'",
            "input\n",
        )
        .unwrap();
    assert_eq!(
        (ran.status, ran.stdout.as_str()),
        (Some(7), "input\ncloudtaser\n")
    );
    team.create(&team.pod(json!({ "metadata": { "name": "running" }, "spec": { "containers": [script("app", "echo up; exec sleep inf")] } })));
    team.wait_for_log("running -c app", "up\n");

    for (part, reason, cause) in [
        ("store", "StoreUnavailable", "the store does not answer"),
        ("port", "PortUnreachable", "no Port is reachable"),
        ("relay", "RelayUnreachable", "no link to the relay"),
    ] {
        lab(&format!("stop {part}"));
        team.wait("kubectl get cloudtaserlinks", reason);
        team.create(
            &team.pod(json!({ "metadata": { "name": part, "annotations": { "cloudtaser.io/start-deadline": "8s" } } })),
        );
        let events = format!(
            "kubectl -n {} get events --field-selector involvedObject.name={part}",
            team.namespace
        );
        assert_has!(
            team.wait(&events, "SecretsNotDelivered"),
            "gave up after 8s",
            cause
        );
        assert_has!(
            team.why(part, cause).to_lowercase(),
            format!("fail  {part}: ")
        );
        lab(&format!("start {part}"));
        lab(&format!("start {part}"));
        team.wait("kubectl get cloudtaserlinks", "True");
        assert!(!lab(&format!("logs {part}")).trim().is_empty());
    }
    team.is_served();
    assert_eq!(team.get("pod running")["status"]["phase"], "Running");
}
