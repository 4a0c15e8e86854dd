//! The decisions of planning, given what the resolver would have looked up.

use anyhow::Result;
use cloudtaser_kube_api::annotations::{
    CONFIG, EBPF, ENV_MAP, Enforcement, FILES, REPLACE_FOLDERS, ROTATION, SECRET_PATHS,
};
use cloudtaser_kube_api::config::CloudTaserConfig;
use cloudtaser_protocol::launch::Rotation;
use serde_json::{Value, json};

use super::capabilities::{self, CapabilityPlan};
use super::target::ImageFacts;
use super::{Plan, PodPlan, Target, Wrapping, config};
use crate::admission::fixtures::{PATH, agent, assert_refused, pod, settings, typed, wishes};
use crate::admission::wishes::Subject;
use crate::image_registry::Inspected;

fn plan_as(
    subject: Subject,
    pod: &Value,
    configs: Vec<CloudTaserConfig>,
    overrides: Value,
) -> Result<Plan> {
    let wishes = wishes(pod, subject)?.unwrap();
    let pod = typed(pod);
    let spec = pod.spec.unwrap();
    let settings = settings(overrides);
    let pod_plan = PodPlan::new(&wishes, &pod.metadata, &spec, &settings)?;
    let choice = config::choose("team", configs, wishes.config.as_deref())?;
    Plan::new(
        &wishes,
        &spec,
        pod_plan,
        choice,
        &[],
        &settings,
        &mut Vec::new(),
    )
}

fn plan(pod: &Value, configs: Vec<CloudTaserConfig>) -> Result<Plan> {
    plan_as(Subject::FinishedPod, pod, configs, json!({}))
}

fn config_named(name: &str, spec: Value) -> CloudTaserConfig {
    CloudTaserConfig::new(name, serde_json::from_value(spec).unwrap())
}

fn first_path<'a>(plan: &'a Plan, container: &str) -> &'a str {
    plan.containers[container].selection.paths()[0].as_str()
}

#[test]
fn a_containers_paths_win_over_the_pods_and_those_over_the_configs() {
    let configs = || {
        vec![config_named(
            "only",
            json!({ "secretPaths": ["kv/data/config"] }),
        )]
    };
    let own_key = format!("{SECRET_PATHS}.a");
    let own = (own_key.as_str(), "kv/data/own");

    let planned = plan(&pod(&[own], &["a", "b"]), configs()).unwrap();
    assert_eq!(first_path(&planned, "a"), "kv/data/own");
    assert_eq!(first_path(&planned, "b"), "kv/data/config");

    let planned = plan(
        &pod(&[own, (SECRET_PATHS, "kv/data/pod")], &["a", "b"]),
        configs(),
    )
    .unwrap();
    assert_eq!(first_path(&planned, "a"), "kv/data/own");
    assert_eq!(first_path(&planned, "b"), "kv/data/pod");
}

#[test]
fn a_pod_does_not_go_on_without_an_env_map_that_it_might_have_meant() {
    let configs = || {
        vec![
            config_named("a", json!({ "envMap": "x=X" })),
            config_named("b", json!({})),
        ]
    };
    let without_map = pod(&[(SECRET_PATHS, PATH)], &["app"]);
    assert_refused(
        plan(&without_map, configs()),
        "several CloudTaserConfigs (a, b)",
    );

    let with_map = pod(&[(SECRET_PATHS, PATH), (ENV_MAP, "y=Y")], &["app"]);
    assert!(plan(&with_map, configs()).is_ok());
}

#[test]
fn a_missing_config_refuses_a_pod_and_leaves_a_template_unresolved() {
    let pod = pod(&[(CONFIG, "later")], &["app"]);
    assert_refused(
        plan(&pod, Vec::new()),
        "no CloudTaserConfig named \"later\"",
    );
    let template = plan_as(Subject::Template, &pod, Vec::new(), json!({})).unwrap();
    assert!(template.unresolved.is_some());
}

#[test]
fn the_pods_files_do_not_widen_what_single_containers_get() {
    let own_key = format!("{SECRET_PATHS}.app");
    let files = (FILES, "secret/data/app#key=/keys/key");
    let planned = plan(
        &pod(&[(&own_key, PATH), files], &["app", "logs"]),
        Vec::new(),
    )
    .unwrap();
    assert_eq!(Vec::from_iter(planned.containers.keys()), ["app"]);

    let wider = pod(&[(&own_key, "secret/data/other"), files], &["app"]);
    assert_refused(
        plan(&wider, Vec::new()),
        "not among this container's own paths",
    );
}

#[test]
fn secret_files_hide_a_volumes_data_only_if_the_pod_says_so() {
    let mut pod = pod(&[(FILES, "secret/data/app#key=/data/keys/key")], &["app"]);
    assert!(plan(&pod, Vec::new()).unwrap().containers["app"].folders[0].keeps_image_files);

    pod["spec"]["volumes"] =
        json!([{ "name": "data", "persistentVolumeClaim": { "claimName": "data" } }]);
    pod["spec"]["containers"][0]["volumeMounts"] =
        json!([{ "name": "data", "mountPath": "/data" }]);
    assert_refused(
        plan(&pod, Vec::new()),
        "would hide what the volume data has",
    );

    pod["metadata"]["annotations"][REPLACE_FOLDERS] = json!("/data/keys");
    assert!(plan(&pod, Vec::new()).unwrap().containers["app"].folders[0].is_read_only);
}

#[test]
fn a_pod_may_ask_for_less_enforcement_than_the_chart_offers_and_not_for_more() {
    let enforcement = |wished: &[(&str, &str)], overrides| {
        let pod = pod(&[&[(SECRET_PATHS, PATH)], wished].concat(), &["app"]);
        plan_as(Subject::FinishedPod, &pod, Vec::new(), overrides).map(|plan| plan.pod.enforcement)
    };
    assert_eq!(
        enforcement(&[], agent(true)).unwrap(),
        Enforcement::Required
    );
    assert_eq!(
        enforcement(&[(EBPF, "false")], agent(true)).unwrap(),
        Enforcement::Off
    );
    assert_refused(enforcement(&[(EBPF, "true")], agent(false)), "only audits");
    assert_refused(
        enforcement(&[(EBPF, "audit")], json!({})),
        "the node agent is off",
    );
}

#[test]
fn the_pods_rotation_does_not_reach_an_init_step() {
    let mut pod = pod(
        &[(SECRET_PATHS, PATH), (ROTATION, "signal")],
        &["migrate", "app"],
    );
    let migrate = pod["spec"]["containers"].as_array_mut().unwrap().remove(0);
    pod["spec"]["initContainers"] = json!([migrate]);
    let planned = plan(&pod, Vec::new()).unwrap();
    assert_eq!(
        planned.containers["migrate"].lifecycle.rotation,
        Rotation::None
    );
    assert_eq!(
        planned.containers["app"].lifecycle.rotation,
        Rotation::Signal
    );
}

#[test]
fn a_command_must_not_refer_to_a_secret_even_through_a_variable() {
    let mut pod = pod(
        &[(SECRET_PATHS, PATH), (ENV_MAP, "password=PASSWORD")],
        &["app"],
    );
    pod["spec"]["containers"][0]["env"] = json!([{ "name": "URL", "value": "db://$(PASSWORD)" }]);
    assert!(plan(&pod, Vec::new()).is_ok());
    pod["spec"]["containers"][0]["args"] = json!(["$(URL)"]);
    assert_refused(plan(&pod, Vec::new()), "the command refers to $(URL)");
}

fn wrapping_from_image(
    own_arguments: &[&str],
    entrypoint: &[&str],
    cmd: &[&str],
) -> Result<Wrapping> {
    let mut pod = pod(&[(SECRET_PATHS, PATH)], &["app"]);
    pod["spec"]["containers"][0] = json!({ "name": "app", "image": "app", "args": own_arguments });
    let planned = plan(&pod, Vec::new())?;
    let spec = typed(&pod).spec.unwrap();
    let image = ImageFacts::Inspected(Inspected {
        pinned: "app@digest".into(),
        entrypoint: entrypoint.iter().map(ToString::to_string).collect(),
        cmd: cmd.iter().map(ToString::to_string).collect(),
        stop_signal: None,
        warning: None,
    });
    let mut target = Target::all_in(&spec, planned.containers).remove(0);
    target.plan_wrapping(&planned.pod, image, false, &mut Vec::new())?;
    Ok(target.wrapping.unwrap())
}

#[test]
fn an_images_words_are_escaped_and_the_pods_are_not() {
    let from_image = wrapping_from_image(&[], &["/sh", "$(A)"], &["$(B)"]).unwrap();
    assert_eq!(from_image.command, ["/sh", "$$(A)", "$$(B)"]);
    assert_eq!(from_image.pinned_image.unwrap(), "app@digest");

    let with_arguments = wrapping_from_image(&["$(C)"], &["/sh"], &["$(B)"]).unwrap();
    assert_eq!(with_arguments.command, ["/sh", "$(C)"]);
    assert_refused(
        wrapping_from_image(&[], &[], &[]),
        "neither ENTRYPOINT nor CMD",
    );
}

#[test]
fn a_restricted_namespace_gets_a_sysctl_in_place_of_a_capability() {
    let mut pod = pod(&[], &["app"]);
    let only_binding = json!({ "drop": ["ALL"], "add": ["NET_BIND_SERVICE"] });
    pod["spec"]["containers"][0]["securityContext"] =
        json!({ "allowPrivilegeEscalation": false, "capabilities": only_binding });
    let pod = typed(&pod);
    let spec = pod.spec.unwrap();
    let container = &spec.containers[0];
    assert!(capabilities::are_at_risk(&spec, container));
    for (level, expected) in [
        ("baseline", CapabilityPlan::Keep),
        ("restricted", CapabilityPlan::OpenLowPorts),
    ] {
        let labels = [("pod-security.kubernetes.io/enforce".into(), level.into())].into();
        assert_eq!(
            capabilities::plan(&pod.metadata, &spec, &[container], &labels, &mut Vec::new()),
            expected
        );
    }
}
