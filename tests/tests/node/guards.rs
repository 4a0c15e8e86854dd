//! An injected pod stays as it was admitted, and people stay out of it.

use serde_json::json;

use crate::support::*;

/// Starts the pods `injected` and `plain`.
fn start_both(team: &Team) {
    let pod = team.pod_of(json!([script("app", "echo up; exec sleep inf")]));
    team.create(&merged(
        pod.clone(),
        merged(
            with_copy_step(),
            json!({ "metadata": { "name": "injected" } }),
        ),
    ));
    team.create(&merged(
        pod,
        json!({ "metadata": { "name": "plain", "annotations": null } }),
    ));
    team.kubectl("wait --for condition=Ready pod --all --timeout 90s");
}

#[test]
fn the_wrapper_and_its_settings_cannot_be_edited_away() {
    let team = team!();
    start_both(&team);
    let through_status =
        json!({ "metadata": { "annotations": { "cloudtaser.io/cluster-key": "other" } } });
    for (edit, cause) in [
        (
            format!("annotate pod/POD {INJECT}=false --overwrite"),
            "cannot be changed",
        ),
        (format!("annotate pod/POD {PATHS}-"), "cannot be changed"),
        (
            "annotate pod/POD cloudtaser.io/cluster-key=other --overwrite".into(),
            "cannot be changed",
        ),
        (
            format!("patch pod/POD --subresource status --type merge -p '{through_status}'"),
            "cannot be changed",
        ),
        (
            "label pod/POD cloudtaser.io/injected=no --overwrite".into(),
            "cannot be changed",
        ),
        (
            "set image pod/POD app=lab/pause:1".into(),
            "the image of the injected container app",
        ),
    ] {
        assert_has!(
            failed(team.try_kubectl(&edit.replace("POD", "injected"), "")),
            cause
        );
        team.kubectl(&edit.replace("POD", "plain"));
    }
    assert_has!(
        failed(team.try_kubectl("set image pod/injected cloudtaser-init=lab/pause:1", "")),
        "cloudtaser-init"
    );
    assert_has!(
        failed(team.try_kubectl(&format!("annotate pod/plain {INJECT}=true --overwrite"), "")),
        "only injected when it is made"
    );
    team.kubectl("annotate pod/injected note=fine");
    team.kubectl("label pod/injected tier=fine");
}

#[test]
fn exec_attach_and_debug_are_refused_on_injected_pods_unless_the_namespace_allows_them() {
    let team = team!();
    start_both(&team);
    let entries = [
        "kubectl -n NAMESPACE exec POD -c app -- true",
        "timeout 3 kubectl -n NAMESPACE attach POD -c app; [ $? = 124 ]",
        "kubectl -n NAMESPACE debug POD --image lab/busybox:1 --profile general -- true",
    ];
    let line = |entry: &str, pod: &str| {
        entry
            .replace("NAMESPACE", &team.namespace)
            .replace("POD", pod)
    };
    let mut fix = String::new();
    for entry in entries {
        // Without the time limit, which only ends an attach that got through.
        fix = error_of(
            &team,
            line(entry, "injected")
                .trim_start_matches("timeout 3 ")
                .split(';')
                .next()
                .unwrap(),
        );
        assert_has!(fix, "holds secrets");
        team.sh(&line(entry, "plain"));
    }
    team.kubectl("logs injected -c app");
    team.sh(cloudtaser_rig::shell::printed_command(&fix, "kubectl label namespace").unwrap());
    for entry in entries {
        cloudtaser_rig::eventually("the label to count", || team.run(&line(entry, "injected")))
            .unwrap();
    }
}
