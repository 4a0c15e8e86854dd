//! The cluster key is replaced under running pods, as `docs/guides/runbook.md` says.

use serde_json::{Value, json};

use crate::support::*;

#[test]
#[ignore = "needs --full"]
fn after_one_introduction_a_running_pod_trusts_the_new_key_and_still_rotates() {
    let team = team!(alone);
    team.put("db", json!({ "PW": "first" }));
    let spec = json!({ "containers": [script("app", "echo started $PW; exec sleep inf")], "restartPolicy": "Always" });
    team.create(&team.pod(json!({ "metadata": { "name": "old" }, "spec": spec })));
    team.wait_for_log("old -c app", "started first");

    team.sh("kubectl -n cloudtaser-system delete secret cloudtaser-cluster-key");
    team.sh(&format!("kubectl rollout restart {OPERATOR}"));
    team.wait_for_operator();
    team.wait("kubectl get cloudtaserlinks", "BindingInvalid");
    team.sh("cloudtaser-cli source introduce lab --replace | cloudtaser-cli target activate");
    team.put("db", json!({ "PW": "second" }));
    team.wait_for_log("old -c app", "started second");

    let operator = "--as system:serviceaccount:cloudtaser-system:cloudtaser-operator";
    // kubectl reads what it patches.
    team.kubectl("create role status --verb get --resource pods/status");
    team.kubectl("create rolebinding status --role status --serviceaccount cloudtaser-system:cloudtaser-operator");
    let set = |status: Value| {
        let patch = format!(
            "patch pod old --subresource status --patch-file /dev/stdin --dry-run=server {operator}"
        );
        team.try_kubectl(&patch, &json!({ "status": status }).to_string())
    };
    let condition = |kind: &str| json!({ "conditions": [{ "type": kind, "status": "False" }] });
    succeeded(set(condition("secrets.cloudtaser.io/app")));
    for status in [condition("Ready"), json!({ "message": "other" })] {
        assert_has!(failed(set(status)), "may only set its own conditions");
    }
    for change in ["label pod old new=label", "annotate pod old new=note"] {
        let attempt = |user| team.try_kubectl(&format!("{change} --dry-run=server {user}"), "");
        assert_has!(failed(attempt(operator)), "may only change the cluster key");
        succeeded(attempt(""));
    }
}
