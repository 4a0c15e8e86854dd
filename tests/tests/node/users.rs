//! `target workloads`.

use serde_json::{Value, json};

use crate::support::*;

fn workloads(team: &Team, options: &str) -> cloudtaser_rig::shell::Ran {
    team.attempt(
        &format!(
            "cloudtaser-cli target workloads -n {} {options}",
            team.namespace
        ),
        "",
    )
    .unwrap()
}

/// It handles the rotation's signal, and ends at once when it is stopped.
fn server(team: &Team, annotations: Value) -> Value {
    let app = script(
        "app",
        &format!("trap : HUP; trap exit TERM; {PROVE}; while sleep 0.2; do :; done"),
    );
    merged(
        team.pod_with(annotations),
        json!({ "spec": { "containers": [app] } }),
    )
}

#[test]
fn it_lists_who_uses_a_path_and_waits_until_a_rotation_has_reached_them() {
    let team = team!();
    let other = team.put("other", json!({ "PW": "other" }));
    team.create(&workload(
        "Deployment",
        &server(&team, json!({ ENV_MAP: "PW=PW" })),
    ));
    team.create(&workload(
        "StatefulSet",
        &server(&team, json!({ PATHS: other })),
    ));
    team.create(&merged(
        workload("CronJob", &team.pod(json!({}))),
        json!({ "spec": { "suspend": true } }),
    ));
    team.kubectl("rollout status deployment/deployment statefulset/statefulset --timeout 90s");

    let path = format!("--path {}", team.path);
    team.put("db", json!({ "PW": team.marker, "unused": "new" }));
    let listed = json_of(workloads(&team, &format!("{path} --json")));
    let rows = listed.as_array().unwrap().iter().map(|row| {
        json!([
            row["workload"],
            row["paths"],
            row["enforced"],
            row["current"]
        ])
    });
    assert_eq!(
        Value::from_iter(rows),
        json!([
            ["cronjob/cronjob", [team.path], "no", true],
            ["deployment/deployment", [team.path], "no", true]
        ])
    );
    assert_has!(
        succeeded(workloads(&team, "")),
        "statefulset/statefulset",
        "yes, 1 of 1",
        "no pod runs"
    );
    assert_has!(
        failed(workloads(&team, "--path secret/data/typo --wait")),
        "nothing to wait for"
    );

    // No wrapper has heard of this change yet when the command starts.
    let old_pod = listed[1]["pods"][0]["name"].as_str().unwrap();
    team.put("db", json!({ "PW": "new" }));
    succeeded(workloads(&team, &format!("{path} --wait")));
    let running = team.kubectl("get pods -l app=deployment -o jsonpath='{.items[?(@.status.phase==\"Running\")].metadata.name}'");
    assert!(!running.contains(old_pod), "{running}");
}

#[test]
fn an_app_that_keeps_an_old_value_is_never_called_current() {
    let team = team!();
    for (name, rotation) in [("signalled", "signal"), ("unwatched", "none")] {
        team.create(&merged(
            server(&team, json!({ ROTATION: rotation })),
            json!({ "metadata": { "name": name } }),
        ));
        team.wait_for_log(&format!("{name} -c app"), &team.proof());
    }
    team.put("db", json!({ "PW": "new" }));
    team.wait_for_log(
        "signalled -c app",
        "its variables only change when it restarts",
    );
    assert_has!(
        failed(workloads(&team, "--wait --timeout 15s")),
        "signalled: container app: there are new values for PW",
        "unwatched: the container app cannot be asked",
        "2 pods may still use an old value"
    );
    let earlier = json_of(workloads(&team, "--json --changed-at 1h"));
    assert_eq!(
        [&earlier[0]["current"], &earlier[1]["current"]],
        [false, true]
    );
}
