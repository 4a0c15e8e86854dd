//! An injected pod keeps to its namespace's rules, and asks nothing of its image.

use cloudtaser_images::Image;
use cloudtaser_rig::lab::registries::{OPEN, push};
use cloudtaser_rig::process::image_root;
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_scratch_image_works_under_pod_security_restricted_and_again_after_a_restart() {
    let team = team!();
    team.sh(&format!(
        "kubectl label namespace {} pod-security.kubernetes.io/enforce=restricted",
        team.namespace
    ));
    let root = image_root("busybox").unwrap();
    let program = ["bin/busybox", "usr/bin/busybox"]
        .map(|path| root.join(path))
        .into_iter()
        .find(|file| file.exists())
        .unwrap();
    let name = format!("{OPEN}/{}/scratch:1", team.namespace);
    push(
        &team,
        &[Image::of_program(
            &program,
            "busybox",
            &cloudtaser_images::Build::native(&program),
        )
        .unwrap()],
        &name,
    )
    .unwrap();

    // It fails on its first run, and the restart must bring the secret again.
    let run = "printf %s \"$PW\" | /busybox sha256sum; /busybox id -u; /busybox env | /busybox grep -c CLOUDTASER; \
               /busybox mkdir /state/ran 2>/dev/null && exit 1; exit 0";
    let locked = json!({ "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": { "drop": ["ALL"] } });
    let container = json!({
        "name": "app", "image": name, "args": ["sh", "-c", run], "securityContext": locked,
        "volumeMounts": [{ "name": "state", "mountPath": "/state" }],
    });
    let spec = json!({
        "containers": [container], "restartPolicy": "OnFailure", "automountServiceAccountToken": false,
        "volumes": [{ "name": "state", "emptyDir": {} }],
        "securityContext": { "runAsUser": 12345, "runAsNonRoot": true, "seccompProfile": { "type": "RuntimeDefault" } },
    });
    assert_has!(team.refusal(&team.pod(json!({}))), "violates PodSecurity");
    let pod = team.complete(&team.pod(json!({ "spec": spec })));
    assert_eq!(
        team.get(&format!("pod {pod}"))["status"]["containerStatuses"][0]["restartCount"],
        1
    );
    assert_has!(
        team.output(&pod, "app"),
        format!("{}12345\n0\n", team.proof())
    );
}

#[test]
fn the_copy_step_costs_no_quota_and_fits_a_small_limit() {
    let team = team!();
    let quota = json!({ "limits.cpu": "100m", "limits.memory": "24Mi", "requests.cpu": "100m", "requests.memory": "24Mi" });
    team.create(&json!({ "apiVersion": "v1", "kind": "ResourceQuota", "metadata": { "name": "exact" }, "spec": { "hard": quota } }));
    team.wait(
        &format!(
            "kubectl -n {} get quota exact -o jsonpath={{.status.used}}",
            team.namespace
        ),
        "limits.cpu",
    );
    let limits = json!({ "cpu": "100m", "memory": "24Mi" });
    let sized = team.pod_of(json!([merged(
        script("app", PROVE),
        json!({ "resources": { "limits": limits } })
    )]));
    let sized = merged(sized, with_copy_step());
    assert_eq!(team.admitted(&sized)["status"]["qosClass"], "Guaranteed");
    assert_has!(team.refusal(&team.pod(json!({}))), "failed quota");

    let range = json!({ "limits": [{ "type": "Container", "default": limits, "min": limits }] });
    team.create(
        &json!({ "apiVersion": "v1", "kind": "LimitRange", "metadata": { "name": "defaults" }, "spec": range }),
    );
    cloudtaser_rig::until("the defaults", || {
        team.dry_run(&team.pod(json!({}))).status == Some(0)
    })
    .unwrap();
    let pod = team.complete(&team.pod(with_copy_step()));
    assert_eq!(team.output(&pod, "app"), team.proof());
}

#[test]
fn a_pod_that_runs_as_root_keeps_its_class_and_has_no_sidecar() {
    let team = team!();
    let as_root = json!({ "spec": { "securityContext": { "runAsUser": 0 } } });
    let pod = team.complete(&team.pod(merged(as_root, with_copy_step())));
    let pod = team.get(&format!("pod {pod}"));
    assert_eq!(
        (
            &pod["status"]["qosClass"],
            pod["spec"]["containers"].as_array().unwrap().len()
        ),
        (&json!("BestEffort"), 1)
    );
    let volume = pod["spec"]["volumes"]
        .as_array()
        .unwrap()
        .iter()
        .find(|volume| volume["name"] == "cloudtaser")
        .unwrap();
    assert_eq!(volume["emptyDir"]["medium"], "Memory");
}

#[test]
fn where_the_copy_step_may_have_no_capability_a_low_port_can_be_bound_all_the_same() {
    let team = team!();
    let context = json!({
        "runAsUser": 1000, "runAsNonRoot": true, "allowPrivilegeEscalation": false, "seccompProfile": { "type": "RuntimeDefault" },
        "capabilities": { "drop": ["ALL"], "add": ["NET_BIND_SERVICE"] },
    });
    let pod = || {
        team.pod_of(json!([merged(
            script("app", "httpd -p 80 && echo bound"),
            json!({ "securityContext": context })
        )]))
    };
    let closed = json!({ "spec": { "securityContext": { "sysctls": [{ "name": "net.ipv4.ip_unprivileged_port_start", "value": "1024" }] } } });
    let has_capability = |pod: Value| team.admitted(&pod).to_string().contains("SETFCAP");
    assert!(has_capability(merged(pod(), closed.clone())));
    assert!(!has_capability(pod()));
    let adding_none = merged(
        script("app", "true"),
        json!({ "securityContext": { "allowPrivilegeEscalation": false } }),
    );
    assert!(!has_capability(team.pod_of(json!([adding_none]))));
    let on_openshift =
        json!({ "metadata": { "annotations": { "openshift.io/scc": "restricted-v2" } } });
    assert!(!has_capability(merged(
        merged(pod(), closed.clone()),
        on_openshift
    )));

    team.sh(&format!(
        "kubectl label namespace {} pod-security.kubernetes.io/enforce=restricted",
        team.namespace
    ));
    assert_has!(
        team.dry_run(&merged(pod(), closed.clone())).stderr,
        "becomes 0, in place of NET_BIND_SERVICE"
    );
    for pod in [pod(), merged(pod(), closed)] {
        assert_eq!(team.output(&team.complete(&pod), "app"), "bound\n");
    }
}
