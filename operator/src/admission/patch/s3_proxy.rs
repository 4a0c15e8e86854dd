//! Adds the S3 proxy to a pod, and points the pod's SDKs at it.

use cloudtaser_host::logging::LEVEL_VARIABLE;
use cloudtaser_kube_api::pod::containers;
use cloudtaser_protocol::launch::S3_PROXY_PATH;
use cloudtaser_protocol::s3::CONTAINER;
use cloudtaser_protocol::{PublicKey, random_bytes};
use json_patch::Patch;
use k8s_openapi::api::core::v1::{Container, PodSpec};
use k8s_openapi::jiff::Timestamp;
use kube::api::ObjectMeta;
use serde_json::{Value, json};

use super::builder::{Location, PatchBuilder};
use super::{affinity, mesh, metadata, steps, volumes};
use crate::admission::plan::s3_proxy::{
    ENDPOINT_VARIABLE, S3Plan, SETTING_PREFIX, is_set_up, proxy_in,
};
use crate::admission::pod::layout::{
    IDENTITY_FOLDER, IDENTITY_VOLUME, has_volume, init_containers, is_our_step,
};
use crate::settings::Settings;

const LOCAL_ACCESS_KEY: &str = "cloudtaser";
/// The proxy waits out an outage, and a restart would not shorten it.
const STARTUP_PROBES: i32 = 24 * 3600;

pub fn build(
    pod_json: &Value,
    pod_metadata: &ObjectMeta,
    spec: &PodSpec,
    plan: &S3Plan,
    settings: &Settings,
    cluster_key: PublicKey,
    now: Timestamp,
) -> Patch {
    let mut patch = PatchBuilder::default();
    mesh::bypass_proxy(&mut patch, pod_metadata, spec, &[], settings.broker_port);
    match proxy_in(spec) {
        Some(proxy) if is_set_up(proxy) => {}
        Some(proxy) => set_up_own_container(&mut patch, spec, proxy, plan, settings),
        None => add_sidecar(&mut patch, spec, plan, settings),
    }
    if !has_volume(spec, IDENTITY_VOLUME) {
        // The wrapper's injection comes later, and then finds the volume as it may need it.
        patch.append(
            Location::spec().at("volumes"),
            spec.volumes.as_deref(),
            vec![volumes::identity_volume(spec, true)],
        );
    }
    steps::add_pull_secrets(&mut patch, spec, &settings.wrapper);
    affinity::add(&mut patch, pod_json, &plan.pod, settings, now);
    metadata::add_for_any_asker(&mut patch, pod_metadata, &plan.pod, cluster_key);
    patch.finish()
}

fn add_sidecar(patch: &mut PatchBuilder, spec: &PodSpec, plan: &S3Plan, settings: &Settings) {
    // It only opens this pod's loopback. Its use is that a request which the app is tricked into cannot be signed.
    let secret_key = format!("{:032x}", u128::from_be_bytes(random_bytes()));
    let [access_key_variable, secret_key_variable] = &plan.access_key_variables;
    for container in containers(spec).filter(|container| plan.clients.contains(&container.name)) {
        let mut variables = vec![
            variable(
                ENDPOINT_VARIABLE,
                &format!("http://127.0.0.1:{}", plan.port),
            ),
            variable(access_key_variable, LOCAL_ACCESS_KEY),
            variable(secret_key_variable, &secret_key),
        ];
        if may_have_an_http_proxy(container) {
            // The SDK would send it the content in the clear. The kubelet leaves a name that is not set as it is.
            variables.push(variable("NO_PROXY", "127.0.0.1,$(NO_PROXY),$(no_proxy)"));
            variables.push(variable("no_proxy", "$(NO_PROXY)"));
        }
        patch.append(
            location_of(spec, container).at("env"),
            container.env.as_deref(),
            variables,
        );
    }

    let mut variables = settings_of(plan);
    variables.push(variable(
        &format!("{SETTING_PREFIX}LOCAL_CLIENT"),
        &format!("{LOCAL_ACCESS_KEY}:{secret_key}"),
    ));
    if let Some(level) = log_level_in(spec) {
        variables.push(variable(LEVEL_VARIABLE, level));
    }
    let sidecar = json!({
        "name": CONTAINER,
        "image": settings.s3_proxy.image,
        "imagePullPolicy": settings.s3_proxy.pull_policy,
        "command": [S3_PROXY_PATH],
        "args": ["serve"],
        "restartPolicy": "Always",
        "env": variables,
        "ports": [{ "name": "s3-metrics", "containerPort": plan.metrics_port.parse::<u16>().ok(), "protocol": "TCP" }],
        "startupProbe": { "exec": { "command": [S3_PROXY_PATH, "probe", plan.port] }, "periodSeconds": 1, "timeoutSeconds": 10, "failureThreshold": STARTUP_PROBES },
        "resources": settings.s3_proxy.resources,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [volumes::read_only_mount(IDENTITY_VOLUME, IDENTITY_FOLDER)],
        "securityContext": security_context(spec),
    });
    let list = Location::spec().at("initContainers");
    if spec.init_containers.is_none() {
        patch.add(list.clone(), json!([]));
    }
    // The pod's own init containers may need it too.
    let our_steps = init_containers(spec)
        .iter()
        .take_while(|container| is_our_step(&container.name));
    patch.add(list.at(our_steps.count()), sidecar);
}

fn set_up_own_container(
    patch: &mut PatchBuilder,
    spec: &PodSpec,
    proxy: &Container,
    plan: &S3Plan,
    settings: &Settings,
) {
    let location = location_of(spec, proxy);
    patch.add(location.at("image"), settings.s3_proxy.image.as_str());
    patch.add(
        location.at("imagePullPolicy"),
        settings.s3_proxy.pull_policy.as_str(),
    );
    patch.add(location.at("command"), json!([S3_PROXY_PATH]));
    if proxy.args.as_ref().is_none_or(Vec::is_empty) {
        patch.add(location.at("args"), json!(["serve"]));
    }
    if proxy.security_context.is_none() {
        patch.add(location.at("securityContext"), security_context(spec));
    }
    patch.append(location.at("env"), proxy.env.as_deref(), settings_of(plan));
    let mount = volumes::read_only_mount(IDENTITY_VOLUME, IDENTITY_FOLDER);
    patch.append(
        location.at("volumeMounts"),
        proxy.volume_mounts.as_deref(),
        vec![mount],
    );
}

/// A sidecar has no `env` that a user could edit, so it takes the level of the first container that sets one.
fn log_level_in(spec: &PodSpec) -> Option<&str> {
    containers(spec)
        .flat_map(|container| container.env.iter().flatten())
        .filter(|variable| variable.name == LEVEL_VARIABLE)
        .find_map(|variable| variable.value.as_deref())
}

fn may_have_an_http_proxy(container: &Container) -> bool {
    let is_proxy = |name: &str| {
        ["all_proxy", "http_proxy", "https_proxy"].contains(&name.to_ascii_lowercase().as_str())
    };
    container.env_from.is_some()
        || container
            .env
            .iter()
            .flatten()
            .any(|variable| is_proxy(&variable.name))
}

fn security_context(spec: &PodSpec) -> Value {
    let Some(model) = spec.containers.first() else {
        return Value::Null;
    };
    steps::security_context_like(spec, model, &[])
}

fn location_of(spec: &PodSpec, container: &Container) -> Location {
    let index_in = |list: &[Container]| list.iter().position(|other| other.name == container.name);
    match index_in(init_containers(spec)) {
        Some(index) => Location::spec().at("initContainers").at(index),
        None => Location::spec()
            .at("containers")
            .at(index_in(&spec.containers).unwrap_or_default()),
    }
}

fn settings_of(plan: &S3Plan) -> Vec<Value> {
    plan.settings
        .iter()
        .map(|(name, value)| variable(name, value))
        .collect()
}

fn variable(name: &str, value: &str) -> Value {
    json!({ "name": name, "value": value })
}
