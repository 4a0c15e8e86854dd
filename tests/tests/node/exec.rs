//! Exec for one workload and a limited time, with and without its secrets.

use serde_json::json;

use crate::support::*;

#[test]
fn a_window_opens_one_workload_and_an_exec_with_secrets_is_recorded() {
    let team = team!();
    let namespace = &team.namespace;
    let pod = team.pod_of(json!([script("app", "echo up; exec sleep inf")]));
    for kind in ["Deployment", "StatefulSet"] {
        team.create(&workload(kind, &pod));
    }
    for name in ["deployment/deployment", "statefulset/statefulset"] {
        team.wait_for_log(&format!("{name} -c app"), "up");
    }
    let exec = |workload: &str, words: &str| {
        team.try_kubectl(&format!("exec -i {workload} -c app -- {words}"), PROVE)
    };
    let allow = |options: &str| {
        team.sh(&format!(
            "cloudtaser-cli target allow-exec deploy/deployment -n {namespace} {options}"
        ))
    };
    let with_secrets = || exec("deploy/deployment", "/cloudtaser/wrapper --exec sh");
    assert_has!(
        failed(exec("deploy/deployment", "true")),
        "target allow-exec deployment/deployment"
    );
    assert_has!(
        error_of(
            &team,
            &format!("cloudtaser-cli target allow-exec deploy/typo -n {namespace}")
        ),
        "These have: deployment/deployment"
    );

    allow("");
    assert_ne!(succeeded(exec("deploy/deployment", "sh")), team.proof());
    assert_has!(
        failed(exec("statefulset/statefulset", "true")),
        "exec is refused"
    );
    assert_has!(
        with_secrets().stderr,
        "gets no secrets at present",
        "--with-secrets"
    );

    allow("--with-secrets");
    assert_eq!(succeeded(with_secrets()), team.proof());
    // Without the agent, a second wrapper is served too. It is not recorded as the app.
    assert_eq!(
        succeeded(exec("deploy/deployment", "/cloudtaser/wrapper sh")),
        team.proof()
    );
    let records = team.sh(&format!(
        "cloudtaser-cli source audit --workload {namespace}"
    ));
    assert_eq!(
        (
            records.matches("allowed exec").count(),
            records.matches("allowed delivery").count()
        ),
        (2, 2),
        "{records}"
    );

    allow("--end");
    failed(exec("deploy/deployment", "true"));
    allow("--for 8s");
    succeeded(exec("deploy/deployment", "true"));
    team.wait(
        &format!("kubectl -n {namespace} exec deploy/deployment -c app -- true"),
        "exec is refused",
    );
}
