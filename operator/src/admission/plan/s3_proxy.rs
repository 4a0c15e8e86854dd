//! Plans a pod's S3 proxy: a sidecar on loopback, or the pod's own container of that name.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use cloudtaser_kube_api::annotations::s3::{PREFIX, S3Annotations};
use cloudtaser_kube_api::expansion::escape;
use cloudtaser_kube_api::pod::containers;
use cloudtaser_protocol::s3::{CONTAINER, DEFAULT_PORT, METRICS_PORT};
use k8s_openapi::api::core::v1::{Container, PodSpec};

use super::pod_plan::PodPlan;
use crate::admission::pod::layout::{IDENTITY_FOLDER, is_our_step};
use crate::admission::pod::mesh::is_mesh_container;

pub const SETTING_PREFIX: &str = "CLOUDTASER_S3_";
pub const ENDPOINT_VARIABLE: &str = "AWS_ENDPOINT_URL_S3";
const ACCESS_KEY_VARIABLES: [&str; 2] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];

pub struct S3Plan {
    pub pod: PodPlan,
    /// The proxy's variables.
    pub settings: BTreeMap<String, String>,
    pub port: String,
    pub metrics_port: String,
    /// The containers to point at a sidecar, by name. It is empty where the proxy is the pod's own container.
    pub clients: Vec<String>,
    pub access_key_variables: [String; 2],
}

impl S3Plan {
    pub fn new(wished: &S3Annotations, spec: &PodSpec, pod: PodPlan) -> Result<Self> {
        ensure!(
            !pod.is_direct(),
            "the S3 proxy needs a Port, and this cluster is in direct mode"
        );
        let or_default = |name: &str, default: &dyn ToString| {
            wished
                .settings
                .get(name)
                .cloned()
                .unwrap_or_else(|| default.to_string())
        };
        let mut plan = Self {
            port: or_default("port", &DEFAULT_PORT),
            metrics_port: or_default("metrics-port", &METRICS_PORT),
            settings: BTreeMap::new(),
            clients: Vec::new(),
            access_key_variables: wished
                .access_key_variables
                .clone()
                .unwrap_or_else(|| ACCESS_KEY_VARIABLES.map(String::from)),
            pod,
        };
        let mut settings = wished.settings.clone();
        settings.insert("broker".into(), plan.pod.broker.clone());
        settings.insert(
            "cluster-key-file".into(),
            format!("{IDENTITY_FOLDER}/cluster-key"),
        );
        settings.insert("token-file".into(), format!("{IDENTITY_FOLDER}/token"));
        settings.insert("metrics-port".into(), plan.metrics_port.clone());
        settings.extend(
            plan.pod
                .role
                .as_ref()
                .map(|role| ("role".into(), role.to_string())),
        );
        for (name, value) in settings {
            plan.settings.insert(
                format!(
                    "{SETTING_PREFIX}{}",
                    name.to_ascii_uppercase().replace('-', "_")
                ),
                escape(&value),
            );
        }

        ensure!(
            spec.host_network != Some(true) || wished.has("clients"),
            "with hostNetwork the whole node could use this pod's S3 proxy. Use a Deployment of the proxy"
        );
        ensure!(
            plan.port != plan.metrics_port,
            "{PREFIX}port and {PREFIX}metrics-port must differ"
        );
        match proxy_in(spec) {
            Some(proxy) if is_set_up(proxy) => {}
            Some(proxy) => ensure!(
                wished.has("clients")
                    || proxy
                        .args
                        .iter()
                        .flatten()
                        .next()
                        .is_some_and(|command| command != "serve"),
                "the container {CONTAINER} needs {PREFIX}clients and {PREFIX}tls to serve, or `args` such as [encrypt, BUCKET]"
            ),
            None => plan.choose_clients(wished, spec)?,
        }
        Ok(plan)
    }

    fn choose_clients(&mut self, wished: &S3Annotations, spec: &PodSpec) -> Result<()> {
        ensure!(
            !wished.has("clients"),
            "{PREFIX}clients is for a pod that has a container named {CONTAINER}"
        );
        let candidates = Vec::from_iter(containers(spec).filter(|container| {
            !is_mesh_container(&container.name) && !is_our_step(&container.name)
        }));
        if let Some(unknown) = wished
            .containers
            .iter()
            .flatten()
            .find(|name| !candidates.iter().any(|container| container.name == **name))
        {
            bail!("{PREFIX}containers names {unknown:?}, which the pod does not have");
        }
        for container in candidates {
            if wished
                .containers
                .as_ref()
                .is_some_and(|names| !names.contains(&container.name))
            {
                continue;
            }
            let is_ours = |name: &String| {
                name == ENDPOINT_VARIABLE || self.access_key_variables.contains(name)
            };
            if let Some(own) = container
                .env
                .iter()
                .flatten()
                .find(|variable| is_ours(&variable.name))
            {
                bail!(
                    "the container {} sets {}, which the S3 proxy needs. Take that out. If other services need those keys, name two \
                     other variables in {PREFIX}access-key-variables",
                    container.name,
                    own.name
                );
            }
            self.clients.push(container.name.clone());
        }
        Ok(())
    }
}

pub fn proxy_in(spec: &PodSpec) -> Option<&Container> {
    containers(spec).find(|container| container.name == CONTAINER)
}

/// By an earlier call, or in the pod that this one is a copy of.
pub fn is_set_up(proxy: &Container) -> bool {
    proxy
        .env
        .iter()
        .flatten()
        .any(|variable| variable.name.strip_prefix(SETTING_PREFIX) == Some("BROKER"))
}
