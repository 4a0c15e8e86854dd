//! Keeps a protected pod off every node whose agent is not ready. This only saves it from waiting there: the broker
//! asks the agent itself before any secret is released.

use anyhow::{Context, Result, anyhow, bail, ensure};
use cloudtaser_kube_api::annotations::{EBPF, Enforcement, enforcement_of, is_ours};
use cloudtaser_kube_api::call;
use cloudtaser_kube_api::node::{CloudTaserNode, UNREADY_LABEL};
use k8s_openapi::api::core::v1::{Binding, NodeSelectorRequirement, Pod, PodSpec};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::Admission;
use super::review::Verdict;

impl Admission {
    /// What a pod gets, from what it asks for and what the chart offers.
    pub(super) fn enforcement(&self, asked: Option<Enforcement>) -> Result<Enforcement> {
        let offered = match &self.settings.agent {
            None => Enforcement::Off,
            Some(agent) if agent.enforce => Enforcement::Required,
            Some(_) => Enforcement::Audit,
        };
        match (asked.unwrap_or(offered), offered) {
            (Enforcement::Required | Enforcement::Audit, Enforcement::Off) => {
                bail!(
                    "annotation {EBPF}: the node agent is off, so no node enforces. Remove it, or set ebpf.enabled=true"
                )
            }
            (Enforcement::Required, Enforcement::Audit) => {
                bail!(
                    "annotation {EBPF}: the node agent only audits. Remove it, or set ebpf.enforceMode=true"
                )
            }
            (wanted, _) => Ok(wanted),
        }
    }

    /// Only the pool's own labels must be present, so an autoscaler can tell from a template that a new node will do.
    pub(super) fn add_affinity(&self, spec: &PodSpec, verdict: &mut Verdict) {
        let demand = |key: &str, operator: &str, values| NodeSelectorRequirement {
            key: key.into(),
            operator: operator.into(),
            values,
        };
        let pool = self
            .settings
            .agent
            .iter()
            .flat_map(|agent| &agent.node_selector);
        let mut demands: Vec<_> = pool
            .map(|(key, value)| demand(key, "In", Some(vec![value.clone()])))
            .collect();
        demands.push(demand(UNREADY_LABEL, "DoesNotExist", None));

        const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
        let ours = json!({ "nodeSelectorTerms": [{ "matchExpressions": demands }] });
        let Some(affinity) = &spec.affinity else {
            return verdict.add(
                "/spec/affinity".into(),
                json!({ "nodeAffinity": { REQUIRED: ours } }),
            );
        };
        let Some(nodes) = &affinity.node_affinity else {
            return verdict.add(
                "/spec/affinity/nodeAffinity".into(),
                json!({ REQUIRED: ours }),
            );
        };
        let path = format!("/spec/affinity/nodeAffinity/{REQUIRED}");
        let Some(required) = &nodes.required_during_scheduling_ignored_during_execution else {
            return verdict.add(path, ours);
        };
        // A node needs to meet only one term, so each gets the demands.
        for (index, term) in required.node_selector_terms.iter().enumerate() {
            let missing = demands.iter().filter(|it| {
                !term
                    .match_expressions
                    .iter()
                    .flatten()
                    .any(|own| own == *it)
            });
            let path = format!("{path}/nodeSelectorTerms/{index}/matchExpressions");
            verdict.append(
                &path,
                term.match_expressions.is_some(),
                missing.map(|it| json!(it)).collect(),
            );
        }
    }

    /// The scheduler's own bindings come here too. It tries a refused pod again, so the pod waits.
    pub(super) async fn check_binding(
        &self,
        namespace: &str,
        name: &str,
        binding: &Binding,
    ) -> Result<()> {
        // The API server copies these into the pod, and no review of the pod sees that.
        let keys = [&binding.metadata.annotations, &binding.metadata.labels]
            .into_iter()
            .flatten()
            .flatten();
        for (key, _) in keys {
            ensure!(
                !is_ours(key),
                "a binding cannot set {key} on its pod. Put it in the pod's template"
            );
        }
        let pod =
            call(Api::<Pod>::namespaced(self.api.clone(), namespace).get_metadata_opt(name)).await;
        match pod
            .context("cannot read the pod")?
            .map(|pod| enforcement_of(pod.annotations()))
        {
            None | Some(Enforcement::Off) => Ok(()),
            Some(_) => {
                self.check_node(binding.target.name.as_deref().unwrap_or_default())
                    .await
            }
        }
    }

    pub(super) async fn check_node(&self, node: &str) -> Result<()> {
        let resources = Api::<CloudTaserNode>::all(self.api.clone());
        let resource = match super::review::is_name(node) && !node.is_empty() {
            true => call(resources.get_opt(node))
                .await
                .context("cannot read the node's CloudTaserNode")?,
            false => None,
        };
        let ready = resource
            .ok_or("it is not in the agent's pool, ebpf.nodeSelector".into())
            .and_then(|it| it.is_ready());
        ready.map_err(|why| {
            anyhow!("the node {node} cannot protect this pod: {why}. Choose another, or set {EBPF}: \"false\"")
        })
    }
}
