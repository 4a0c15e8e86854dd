//! What the patch makes of a pod.

use cloudtaser_kube_api::annotations::{EBPF, EXEC_MODE, FILES, INJECTED_LABEL, SECRET_PATHS};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use crate::admission::fixtures::{self, PATH, agent, pod, settings, typed, wishes};
use crate::admission::wishes::Subject;

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

/// Applies the patch to the pod's JSON, as the API server does.
async fn patched_with(pod: &Value, overrides: Value) -> Value {
    let wishes = wishes(pod, Subject::UnfinishedPod).unwrap().unwrap();
    let read = typed(pod);
    let spec = read.spec.unwrap();
    let resolver = fixtures::resolver(settings(overrides.clone()));
    let injection = resolver
        .plan_injection("team", &read.metadata, &spec, &wishes, &[], &mut Vec::new())
        .await;
    let injection = injection.unwrap().unwrap();
    let now = Timestamp::from_second(1005).unwrap();
    let patch = super::build(
        pod,
        &read.metadata,
        &spec,
        &injection,
        &settings(overrides),
        fixtures::cluster_key(),
        now,
    );
    let mut pod = pod.clone();
    json_patch::patch(&mut pod, &patch).unwrap();
    pod
}

async fn patched(pod: &Value) -> Value {
    patched_with(pod, json!({})).await
}

fn app_pod() -> Value {
    pod(&[(SECRET_PATHS, PATH)], &["app"])
}

fn names(list: &Value) -> Vec<&str> {
    let entries = list.as_array().unwrap();
    entries
        .iter()
        .map(|entry| entry["name"].as_str().unwrap())
        .collect()
}

fn setting<'a>(container: &'a Value, name: &str) -> &'a Value {
    let name = format!("CLOUDTASER_WRAPPER_{name}");
    let mut variables = container["env"].as_array().unwrap().iter();
    &variables.find(|variable| variable["name"] == name).unwrap()["value"]
}

#[tokio::test]
async fn the_wrapper_goes_in_front_of_the_app() {
    let pod = patched(&app_pod()).await;
    let app = &pod["spec"]["containers"][0];
    assert_eq!(app["command"], json!(["/cloudtaser/wrapper"]));
    assert_eq!(app["args"], json!(["--", "/app"]));
    assert_eq!(setting(app, "SECRET_PATHS"), PATH);
    assert_eq!(setting(app, "BROKER"), "broker.test:7843");
    assert_eq!(names(&pod["spec"]["initContainers"]), ["cloudtaser-init"]);
    assert_eq!(
        names(&pod["spec"]["volumes"]),
        ["cloudtaser", "cloudtaser-identity", "cloudtaser-run"]
    );
    assert_eq!(pod["metadata"]["labels"][INJECTED_LABEL], "true");
}

#[tokio::test]
async fn a_field_that_our_types_lack_stays_with_its_entry() {
    let mut pod = pod(
        &[
            (SECRET_PATHS, PATH),
            (FILES, "secret/data/app#key=/keys/key"),
        ],
        &["app"],
    );
    let variable = json!({ "name": "URL", "value": "$(PASSWORD)", "future": 1 });
    let init = json!({ "name": "theirs", "image": "theirs", "future": 2 });
    pod["spec"]["containers"][0]["env"] = json!([variable]);
    pod["spec"]["containers"][0]["future"] = json!(3);
    pod["spec"]["initContainers"] = json!([init]);
    pod["spec"]["future"] = json!(4);
    pod["spec"]["affinity"]["nodeAffinity"][REQUIRED] =
        json!({ "nodeSelectorTerms": [{ "future": 5 }] });

    let spec = &patched(&pod).await["spec"];
    assert_eq!(
        names(&spec["initContainers"]),
        ["cloudtaser-init", "cloudtaser-files-app", "theirs"]
    );
    assert_eq!(spec["initContainers"][2], init);
    assert_eq!(
        spec["containers"][0]["env"][0]["name"],
        "CLOUDTASER_WRAPPER_TEMPLATE_0"
    );
    assert_eq!(spec["containers"][0]["env"][1], variable);
    assert_eq!(spec["containers"][0]["future"], 3);
    assert_eq!(spec["future"], 4);
    assert_eq!(
        spec["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"][0]["future"],
        5
    );
}

#[tokio::test]
async fn a_second_call_changes_nothing() {
    let pod = pod(
        &[
            (SECRET_PATHS, PATH),
            (FILES, "secret/data/app#key=/keys/key"),
        ],
        &["a", "b"],
    );
    let once = patched_with(&pod, agent(true)).await;
    assert_eq!(patched_with(&once, agent(true)).await, once);
}

#[tokio::test]
async fn a_second_call_gets_ahead_of_a_mesh_and_bypasses_it() {
    let mut pod = patched(&app_pod()).await;
    let redirector = json!({ "name": "istio-init", "args": ["-o", "80"] });
    pod["spec"]["initContainers"]
        .as_array_mut()
        .unwrap()
        .insert(0, redirector);
    let init_containers = &patched(&pod).await["spec"]["initContainers"];
    assert_eq!(names(init_containers), ["cloudtaser-init", "istio-init"]);
    assert_eq!(init_containers[1]["args"], json!(["-o", "80,7843"]));
}

#[tokio::test]
async fn a_copy_of_an_injected_pod_gets_the_settings_of_its_annotations() {
    let mut copy = patched(&app_pod()).await;
    copy["metadata"]["annotations"][SECRET_PATHS] = json!("secret/data/other");
    let app = &patched(&copy).await["spec"]["containers"][0];
    assert_eq!(setting(app, "SECRET_PATHS"), "secret/data/other");
    assert_eq!(app["args"], json!(["--", "/app"]));
}

#[tokio::test]
async fn an_exec_probe_goes_through_the_wrapper_if_that_stays() {
    let mut pod = app_pod();
    pod["spec"]["containers"][0]["livenessProbe"] = json!({ "exec": { "command": ["/check"] } });
    let app = &patched(&pod).await["spec"]["containers"][0];
    assert_eq!(
        app["livenessProbe"]["exec"]["command"],
        json!(["/cloudtaser/wrapper", "--declared", "LIVENESS"])
    );
    assert_eq!(setting(app, "DECLARED_LIVENESS"), "/check");

    pod["metadata"]["annotations"][EXEC_MODE] = json!("true");
    let app = &patched(&pod).await["spec"]["containers"][0];
    assert_eq!(app["livenessProbe"]["exec"]["command"], json!(["/check"]));
}

#[tokio::test]
async fn a_containers_own_startup_probe_also_waits_out_the_start_deadline() {
    let mut pod = app_pod();
    pod["spec"]["containers"][0]["startupProbe"] =
        json!({ "tcpSocket": { "port": 80 }, "periodSeconds": 5, "failureThreshold": 2 });
    let app = &patched(&pod).await["spec"]["containers"][0];
    assert_eq!(app["startupProbe"]["failureThreshold"], 2 + 13);
}

#[tokio::test]
async fn a_protected_pod_avoids_nodes_whose_agent_was_unready_before_it_was_made() {
    let pod = patched_with(&app_pod(), agent(true)).await;
    assert_eq!(pod["metadata"]["annotations"][EBPF], "true");
    let required = &pod["spec"]["affinity"]["nodeAffinity"][REQUIRED];
    let terms = &required["nodeSelectorTerms"];
    assert_eq!(terms[0]["matchExpressions"][2]["key"], "pool");
    assert_eq!(terms[0]["matchExpressions"][3]["operator"], "DoesNotExist");
    assert_eq!(terms[1]["matchExpressions"][3]["values"], json!(["1000"]));
}

fn with_image_volumes() -> Value {
    json!({ "wrapper": { "image": "wrapper", "pullPolicy": "Never", "pullSecrets": [], "platforms": ["linux/amd64"], "imageVolume": true } })
}

#[tokio::test]
async fn an_image_volume_replaces_the_copy_step_and_no_other_step() {
    let mounted = patched_with(&app_pod(), with_image_volumes()).await;
    assert_eq!(mounted["spec"]["initContainers"], Value::Null);
    assert_eq!(
        mounted["spec"]["volumes"][0]["image"],
        json!({ "reference": "wrapper", "pullPolicy": "Never" })
    );
    assert_eq!(patched_with(&mounted, with_image_volumes()).await, mounted);

    let with_files = pod(&[(FILES, "secret/data/app#key=/etc/app/key")], &["app"]);
    let mounted = patched_with(&with_files, with_image_volumes()).await;
    assert_eq!(
        names(&mounted["spec"]["initContainers"]),
        ["cloudtaser-files-app"]
    );
    // As when a node joins that cannot mount it, between two calls.
    let copied = patched(&mounted).await;
    assert_eq!(copied["spec"], patched(&with_files).await["spec"]);
}

#[tokio::test]
async fn a_pod_keeps_the_copy_step_if_it_asks_or_the_image_would_not_do() {
    let annotated = |key| pod(&[(SECRET_PATHS, PATH), (key, "true")], &["app"]);
    let mut sandboxed = app_pod();
    sandboxed["spec"]["runtimeClassName"] = json!("gvisor");
    let mut with_own_users = app_pod();
    with_own_users["spec"]["hostUsers"] = json!(false);
    let mut with_hook = app_pod();
    with_hook["spec"]["containers"][0]["lifecycle"] =
        json!({ "postStart": { "exec": { "command": ["true"] } } });
    let has_it_already = patched(&app_pod()).await;
    for pod in [
        annotated("cloudtaser.io/copy-step"),
        annotated("cloudtaser.io/interposer"),
        sandboxed,
        with_own_users,
        with_hook,
        has_it_already,
    ] {
        let pod = patched_with(&pod, with_image_volumes()).await;
        assert_eq!(names(&pod["spec"]["initContainers"]), ["cloudtaser-init"]);
        assert_eq!(pod["spec"]["volumes"][0]["emptyDir"]["medium"], "Memory");
    }
}
