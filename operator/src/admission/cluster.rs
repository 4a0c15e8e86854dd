//! Every call that admission makes to the API server, except for the pull secrets that the image registry's client reads.
//!
//! Nothing comes from a cache, which could miss a config's env-map that was applied a moment before its pod.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use cloudtaser_kube_api::config::CloudTaserConfig;
use cloudtaser_kube_api::node::CloudTaserNode;
use cloudtaser_kube_api::shield::is_shielded;
use cloudtaser_kube_api::stand_in::CloudTaserSecret;
use cloudtaser_kube_api::{call, is_url_safe_name, list_in_pages};
use cloudtaser_protocol::volume::is_claim_name;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{
    LimitRange, LimitRangeItem, Namespace, PersistentVolumeClaim, Pod,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::{ListParams, ObjectMeta};
use kube::{Api, Client};

/// A small page is enough: as a rule the first node is ready, and the pods of a workload all fare alike.
const PAGE_SIZE: u32 = 20;
const CONCURRENT_READS: usize = 16;

#[derive(Clone)]
pub struct Cluster {
    api: Client,
}

impl Cluster {
    pub fn new(api: Client) -> Self {
        Self { api }
    }

    pub async fn configs(&self, namespace: &str) -> Result<Vec<CloudTaserConfig>> {
        let configs = Api::<CloudTaserConfig>::namespaced(self.api.clone(), namespace);
        let listed = call(configs.list(&ListParams::default()))
            .await
            .context("cannot read the CloudTaserConfigs")?;
        Ok(listed.items)
    }

    /// Those of `names` that are stand-ins. Each is read by its name, so the namespace's others cost nothing.
    pub async fn stand_ins(
        &self,
        namespace: &str,
        names: &BTreeSet<String>,
    ) -> Result<Vec<CloudTaserSecret>> {
        let stand_ins = &Api::<CloudTaserSecret>::namespaced(self.api.clone(), namespace);
        let mut reads = Vec::new();
        for name in names {
            // The API server does not check the name in a volume, and no object could have any other.
            if is_url_safe_name(name)
                && name.starts_with(|first: char| first.is_ascii_alphanumeric())
            {
                reads.push(call(stand_ins.get_opt(name)));
            }
        }
        let found: Vec<_> = stream::iter(reads)
            .buffered(CONCURRENT_READS)
            .try_collect()
            .await
            .context("cannot read the CloudTaserSecrets")?;
        Ok(found.into_iter().flatten().collect())
    }

    /// Those of `names` that exist.
    pub async fn claims(
        &self,
        namespace: &str,
        names: &BTreeSet<String>,
    ) -> Result<Vec<ObjectMeta>> {
        let claims = &Api::<PersistentVolumeClaim>::namespaced(self.api.clone(), namespace);
        let reads = Vec::from_iter(
            names
                .iter()
                .filter(|name| is_claim_name(name))
                .map(|name| call(claims.get_metadata_opt(name))),
        );
        let found: Vec<_> = stream::iter(reads)
            .buffered(CONCURRENT_READS)
            .try_collect()
            .await
            .context("cannot read the PersistentVolumeClaims")?;
        Ok(found
            .into_iter()
            .flatten()
            .map(|claim| claim.metadata)
            .collect())
    }

    /// The names that `is_wanted` among the namespace's claims that are not shielded.
    pub async fn plain_claims(
        &self,
        namespace: &str,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<String>> {
        let claims = Api::<PersistentVolumeClaim>::namespaced(self.api.clone(), namespace);
        let name_if_wanted = |claim: PersistentVolumeClaim| {
            let is_plain = !is_shielded(&claim.metadata);
            claim
                .metadata
                .name
                .filter(|name| is_plain && is_wanted(name))
        };
        list_in_pages(&claims, ListParams::default(), name_if_wanted)
            .await
            .context("cannot list the PersistentVolumeClaims")
    }

    /// The names that `is_wanted` among the namespace's pods that have not started.
    pub async fn pending_pods(
        &self,
        namespace: &str,
        is_wanted: impl Fn(&Pod) -> bool,
    ) -> Result<Vec<String>> {
        let pending = ListParams::default().fields("status.phase=Pending");
        let name_if_wanted = |pod: Pod| {
            if is_wanted(&pod) {
                pod.metadata.name
            } else {
                None
            }
        };
        list_in_pages(&self.pods(namespace), pending, name_if_wanted)
            .await
            .context("cannot list the pending pods")
    }

    pub fn api(&self) -> &Client {
        &self.api
    }

    /// What the namespace's LimitRanges demand of each container.
    pub async fn container_limits(&self, namespace: &str) -> Result<Vec<LimitRangeItem>> {
        let ranges = Api::<LimitRange>::namespaced(self.api.clone(), namespace);
        let listed = call(ranges.list(&ListParams::default()))
            .await
            .context("cannot read the LimitRanges")?;
        let limits = listed
            .into_iter()
            .filter_map(|range| range.spec)
            .flat_map(|spec| spec.limits);
        Ok(limits.filter(|limit| limit.type_ == "Container").collect())
    }

    pub async fn namespace_labels(&self, namespace: &str) -> Result<BTreeMap<String, String>> {
        let namespaces = Api::<Namespace>::all(self.api.clone());
        let found = call(namespaces.get_metadata(namespace))
            .await
            .context("cannot read the pod's namespace")?;
        Ok(found.metadata.labels.unwrap_or_default())
    }

    pub async fn pod(&self, namespace: &str, name: &str) -> Result<Option<Pod>> {
        call(self.pods(namespace).get_opt(name))
            .await
            .context("cannot read the pod")
    }

    pub async fn pod_metadata(&self, namespace: &str, name: &str) -> Result<Option<ObjectMeta>> {
        let found = call(self.pods(namespace).get_metadata_opt(name))
            .await
            .context("cannot read the pod")?;
        Ok(found.map(|pod| pod.metadata))
    }

    /// Only the first page of the pods that match.
    pub async fn first_pods_matching(
        &self,
        namespace: &str,
        selector: LabelSelector,
    ) -> Result<Vec<Pod>> {
        let matching = ListParams::default()
            .labels_from(&selector.try_into()?)
            .limit(PAGE_SIZE);
        let listed = call(self.pods(namespace).list(&matching))
            .await
            .context("cannot list the workload's pods")?;
        Ok(listed.items)
    }

    /// A pod's author may have chosen `name`, so it is checked before it goes into a URL.
    pub async fn node(&self, name: &str) -> Result<Option<CloudTaserNode>> {
        if name.is_empty() || !is_url_safe_name(name) {
            return Ok(None);
        }
        call(self.nodes().get_opt(name))
            .await
            .context("cannot read the node's CloudTaserNode")
    }

    pub async fn has_a_ready_node(&self) -> Result<bool> {
        let nodes = self.nodes();
        let mut page = ListParams::default().limit(PAGE_SIZE);
        loop {
            let listed = call(nodes.list(&page))
                .await
                .context("cannot list the CloudTaserNodes")?;
            if listed.iter().any(|node| node.is_ready().is_ok()) {
                return Ok(true);
            }
            match listed.metadata.continue_ {
                Some(token) if !token.is_empty() => page.continue_token = Some(token),
                _ => return Ok(false),
            }
        }
    }

    fn pods(&self, namespace: &str) -> Api<Pod> {
        Api::namespaced(self.api.clone(), namespace)
    }

    fn nodes(&self) -> Api<CloudTaserNode> {
        Api::all(self.api.clone())
    }
}
