//! Step 3: turns a plan into the JSON patch that puts the wrapper into a pod.
//!
//! The patch adds only what is missing, so the API server can call admission again after other webhooks have run.

mod affinity;
pub mod builder;
mod capabilities;
mod container;
mod hooks;
mod mesh;
mod metadata;
mod resources;
pub mod s3_proxy;
pub mod shield;
mod stand_ins;
mod startup_probe;
mod steps;
#[cfg(test)]
mod tests;
mod volumes;

use cloudtaser_protocol::PublicKey;
use json_patch::Patch;
use k8s_openapi::api::core::v1::PodSpec;
use k8s_openapi::jiff::Timestamp;
use kube::api::ObjectMeta;
use serde_json::{Value, json};

use self::builder::{Location, PatchBuilder};
use crate::admission::plan::Injection;
use crate::settings::Settings;

/// `pod_metadata` and `spec` are read from `pod_json`.
pub fn build(
    pod_json: &Value,
    pod_metadata: &ObjectMeta,
    spec: &PodSpec,
    injection: &Injection<'_>,
    settings: &Settings,
    cluster_key: PublicKey,
    now: Timestamp,
) -> Patch {
    let mut patch = PatchBuilder::default();
    if !injection.targets.is_empty() {
        // This comes before the volumes' indices shift.
        volumes::replace_wrapper_volume(
            &mut patch,
            spec,
            injection.wrapper_source,
            &settings.wrapper,
        );
    }
    stand_ins::replace_volumes(&mut patch, pod_json, &injection.stand_ins.volumes);
    if injection.targets.is_empty() {
        // The pod's stand-ins are all in volumes that no container mounts.
        return patch.finish();
    }
    if pod_metadata.annotations.is_none() {
        patch.add(Location::metadata().at("annotations"), json!({}));
    }
    if injection.opens_low_ports {
        capabilities::open_low_ports(&mut patch, spec);
    }
    for target in &injection.targets {
        container::inject(&mut patch, target, &injection.pod);
    }
    mesh::bypass_proxy(
        &mut patch,
        pod_metadata,
        spec,
        &injection.targets,
        settings.broker_port,
    );
    // The steps come after every other change to a container, because they shift the init containers' indices.
    steps::add(&mut patch, spec, injection, &settings.wrapper);
    volumes::add(&mut patch, spec, injection, &settings.wrapper);
    steps::add_pull_secrets(&mut patch, spec, &settings.wrapper);
    affinity::add(&mut patch, pod_json, &injection.pod, settings, now);
    metadata::add(&mut patch, pod_metadata, injection, cluster_key);
    patch.finish()
}
