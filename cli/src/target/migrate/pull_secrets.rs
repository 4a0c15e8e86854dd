//! Decides which pull secrets get a stand-in, and gives those that are the same in several namespaces one path.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use cloudtaser_docker_config::{CONFIG_KEY, DockerConfig, ImageName, SECRET_TYPE, fits};
use cloudtaser_host::output::counted;
use cloudtaser_kube_api::node_service::provider_settings_of;
use cloudtaser_kube_api::pulls::images_in;
use cloudtaser_kube_api::stand_in::CloudTaserSecret;
use cloudtaser_protocol::Label;
use cloudtaser_protocol::text::hex_digest;
use k8s_openapi::api::core::v1::{PodSpec, Secret};

use super::namespace_objects::read_each;
use super::references;
use crate::plan::{self, Plan};
use crate::target::cluster::{Cluster, Installation};
use crate::target::diagnose::providers;
use crate::target::node_services;
use crate::target::workloads::Workload;

/// No namespace can have this name.
const SHARED_FOLDER: &str = "_shared";

#[derive(Default)]
pub struct PullSecrets {
    /// The registries of each node. It is empty unless every node is set up for pulls.
    nodes: BTreeSet<Vec<String>>,
    for_our_images: Vec<String>,
    /// Each `NAMESPACE/NAME`, by a digest of its value that goes no further.
    by_value: BTreeMap<String, BTreeSet<String>>,
}

impl PullSecrets {
    /// A user who may not see the node services gets a plan that moves no pull secret.
    pub async fn for_nodes_of(cluster: &Cluster, installation: &Installation) -> Self {
        let pods = node_services::pods(cluster, installation)
            .await
            .unwrap_or_default();
        let mut nodes = BTreeSet::from_iter(
            pods.iter()
                .filter_map(provider_settings_of)
                .map(|settings| settings.registries),
        );
        // A rollout would not show a node that lacks the provider, since the images are there already.
        if installation.settings.direct.is_some()
            || !providers::serve_every_node(cluster, installation).await
        {
            nodes.clear();
        }
        Self {
            nodes,
            for_our_images: installation.settings.wrapper.pull_secrets.clone(),
            ..Self::default()
        }
    }

    /// Marks those that can move. In `secrets`, an error says why one has to stay.
    pub async fn choose(
        &mut self,
        cluster: &Cluster,
        namespace: &Label,
        workloads: &[Workload],
        existing: &BTreeMap<String, CloudTaserSecret>,
        secrets: &mut BTreeMap<String, Result<plan::Secret, String>>,
    ) -> Result<()> {
        let names = workloads
            .iter()
            .flat_map(|workload| references::pull_secrets(&workload.pod));
        for (name, live) in read_each(
            &cluster.client,
            namespace,
            names.collect(),
            |secret: Secret| secret,
        )
        .await?
        {
            let config = live
                .data
                .unwrap_or_default()
                .remove(CONFIG_KEY)
                .map(|config| config.0);
            if let Some(config) = &config {
                self.by_value
                    .entry(hex_digest(config))
                    .or_default()
                    .insert(format!("{namespace}/{name}"));
            }
            let Some(entry) = secrets.get_mut(&name) else {
                continue;
            };
            let Ok(secret) = entry else { continue };
            let users = workloads
                .iter()
                .filter(|workload| references::pull_secrets(&workload.pod).contains(&name));
            let movable = match existing.get(&name) {
                Some(stand_in) if stand_in.spec.is_for_pulls() => Ok(()),
                Some(_) => Err(anyhow::anyhow!(
                    "its stand-in lacks spec.type: {SECRET_TYPE}"
                )),
                None if self.for_our_images.contains(&name) => Err(anyhow::anyhow!(
                    "CloudTaser's own images are pulled with it"
                )),
                None => self.check_can_move(config.as_deref(), users),
            };
            let is_used_by_containers = workloads
                .iter()
                .any(|workload| references::secrets_for_containers(&workload.pod).contains(&name));
            match movable {
                Ok(()) => secret.pull_secret = true,
                Err(why) if is_used_by_containers => {
                    _ = secret
                        .must_stay
                        .insert(format!("the kubelet pulls images with it, and {why}"))
                }
                Err(why) => *entry = Err(format!("is a pull secret, and {why}")),
            }
        }
        Ok(())
    }

    pub fn join_equal_ones(self, plan: &mut Plan, path_prefix: &str) {
        let mut groups =
            Vec::from_iter(self.by_value.into_values().filter(|names| names.len() > 1));
        // The digests' order would differ after each change of a password.
        groups.sort();
        let mut taken = BTreeMap::<String, usize>::new();
        for names in groups {
            let same = format!(
                "{} hold the same value",
                counted(names.len(), "pull secret")
            );
            let mut path = None;
            for secret in plan
                .secrets
                .iter_mut()
                .filter(|secret| secret.pull_secret && names.contains(&secret.to_string()))
            {
                if secret.path.is_none() {
                    continue;
                }
                if path.is_none() {
                    let count = taken.entry(secret.name.clone()).or_default();
                    *count += 1;
                    let suffix = if *count > 1 {
                        format!("_{count}")
                    } else {
                        String::new()
                    };
                    path = Some(format!(
                        "{path_prefix}/{SHARED_FOLDER}/{}{suffix}",
                        secret.name
                    ));
                    secret.note = Some(format!(
                        "{same}, so they share one path. A ClusterCloudTaserSecret would serve new namespaces too"
                    ));
                }
                secret.path.clone_from(&path);
            }
            for obstacle in &mut plan.cannot_move {
                if obstacle.kind == "Secret"
                    && names.contains(&format!("{}/{}", obstacle.namespace, obstacle.name))
                {
                    obstacle.reason += &format!(". {same}");
                }
            }
        }
    }

    fn check_can_move<'a>(
        &self,
        config: Option<&[u8]>,
        users: impl Iterator<Item = &'a Workload>,
    ) -> Result<()> {
        let Some(Ok(config)) = config.map(DockerConfig::parse) else {
            bail!("it has no Docker configuration in {CONFIG_KEY}");
        };
        let mut lacking = BTreeSet::new();
        let users = Vec::from_iter(users);
        if let Some(user) = users
            .iter()
            .find(|user| may_be_needed_by_the_provider(&user.pod))
        {
            bail!(
                "{user} may be a part of the cluster's network or DNS, without which no stand-in serves a pull"
            );
        }
        for (_, image) in users.iter().flat_map(|workload| images_in(&workload.pod)) {
            let Ok(image) = ImageName::parse(image) else {
                continue;
            };
            let is_asked_about =
                |registries: &Vec<String>| registries.iter().any(|pattern| fits(pattern, &image));
            if config.is_for(&image)
                && (self.nodes.is_empty() || !self.nodes.iter().all(is_asked_about))
            {
                lacking.insert(image.registry);
            }
        }
        let registries = if lacking.is_empty() {
            "REGISTRY".into()
        } else {
            Vec::from_iter(lacking.clone()).join(",")
        };
        ensure!(
            lacking.is_empty() && !self.nodes.is_empty(),
            "not every node is set up for it. See `target validate`, and: cloudtaser-cli target setup-nodes --platform PLATFORM --registry {registries}"
        );
        Ok(())
    }
}

fn may_be_needed_by_the_provider(pod: &PodSpec) -> bool {
    let class = pod.priority_class_name.as_deref().unwrap_or_default();
    pod.host_network == Some(true) || class.starts_with("system-")
}
