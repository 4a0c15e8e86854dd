//! The validating phase: it sends each request to its check. The API server calls it after every mutating webhook.

mod access;
mod edits;
mod new_pod;
mod nodes;
mod outages;
mod rollout;
mod template;

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use cloudtaser_kube_api::annotations::{ONLY_FOR_PULLS, STAND_INS};
use cloudtaser_kube_api::config::CloudTaserConfig;
use cloudtaser_kube_api::enrols;
use cloudtaser_kube_api::stand_in::CloudTaserSecret;
use cloudtaser_protocol::{PublicKey, Refusal};
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use tokio::sync::watch;

use self::outages::Outages;
use self::template::Template;
use crate::admission::cluster::Cluster;
use crate::admission::plan::{PodPlan, Resolver, choose_store};
use crate::admission::request::{Request, read_as};
use crate::admission::response::Approval;
use crate::admission::wishes::{Subject, Wishes};
use crate::settings::Settings;
use crate::stand_ins;

pub struct Validator {
    cluster: Cluster,
    resolver: Arc<Resolver>,
    settings: Arc<Settings>,
    cluster_key: PublicKey,
    outages: Outages,
}

impl Validator {
    pub fn new(
        cluster: Cluster,
        resolver: Arc<Resolver>,
        settings: Arc<Settings>,
        cluster_key: PublicKey,
        link: watch::Receiver<Result<usize, Refusal>>,
    ) -> Self {
        let outages = Outages {
            cluster: cluster.clone(),
            link,
            agent_is_on: settings.agent.is_some(),
        };
        Self {
            cluster,
            resolver,
            settings,
            cluster_key,
            outages,
        }
    }

    pub async fn validate(&self, request: &Request) -> Result<Approval> {
        let resource = request.resource.resource.as_str();
        let sub_resource = request.sub_resource.as_str();
        let operation = request.operation.as_str();
        let namespace = request.namespace.as_str();
        let name = request.name.as_str();
        let mut warnings = Vec::new();
        match (resource, sub_resource, operation) {
            ("pods", "", "CREATE") => self.check_new_pod(request, &mut warnings).await?,
            ("pods", "" | "status", "UPDATE") => {
                let old = read_as(&request.old_object)?;
                let new = read_as(&request.object)?;
                edits::check(&old, &new, self.cluster_key)?;
            }
            ("pods", "exec" | "attach", _) => {
                if let Some(pod) = self.cluster.pod(namespace, name).await? {
                    access::check(&self.cluster, namespace, &pod, sub_resource).await?;
                }
            }
            ("pods", "portforward", _) => {
                // It reaches loopback, where a sidecar gives out objects in the clear.
                if let Some(pod) = self
                    .cluster
                    .pod(namespace, name)
                    .await?
                    .filter(access::has_s3_sidecar)
                {
                    access::check(&self.cluster, namespace, &pod, "port-forward").await?;
                }
            }
            ("pods", "ephemeralcontainers", _) => {
                let pod = read_as(&request.object)?;
                access::check(&self.cluster, namespace, &pod, "an ephemeral container").await?;
            }
            ("pods", "eviction", _) => self.outages.check_eviction(namespace, name).await?,
            ("pods", "binding", _) | ("bindings", "", _) => {
                let binding = read_as(&request.object)?;
                nodes::check_binding(&self.cluster, namespace, name, &binding).await?;
            }
            ("cloudtaserconfigs", "", _) => self.check_config(request)?,
            ("cloudtasersecrets", "", _) => self.check_stand_in(request, &mut warnings).await?,
            (_, "", "CREATE" | "UPDATE") => self.check_workload(request, &mut warnings).await?,
            _ => bail!("this request is not one that the chart sends here"),
        }
        Ok(Approval {
            warnings,
            ..Approval::default()
        })
    }

    /// Makes sure that no pod which opted in starts without the wrapper, whatever other webhooks have done to it.
    async fn check_new_pod(&self, request: &Request, warnings: &mut Vec<String>) -> Result<()> {
        let pod: Pod = read_as(&request.object)?;
        let spec = pod.spec.as_ref().context("the pod has no spec")?;
        if let Some(plan) = self
            .resolver
            .plan_s3_proxy(&pod.metadata, spec, Subject::FinishedPod)
            .await?
        {
            new_pod::check_has_s3_proxy(&pod, spec, &plan)?;
            self.check_own_node(spec, &plan.pod).await?;
        }
        let platforms = &self.settings.wrapper.platforms;
        let Some(wishes) = Wishes::read(&pod.metadata, spec, Subject::FinishedPod, platforms)?
        else {
            return Ok(());
        };
        let namespace = &request.namespace;
        let found = self.resolver.stand_ins(namespace, &wishes).await?;
        let Some(plan) = self
            .resolver
            .plan(namespace, &pod.metadata, spec, &wishes, &found, warnings)
            .await?
        else {
            return Ok(());
        };
        new_pod::check_follows_plan(&pod, spec, &plan)?;
        self.check_own_node(spec, &plan.pod).await
    }

    /// A pod that names its node gets no binding, so its node is checked here.
    async fn check_own_node(&self, spec: &PodSpec, plan: &PodPlan) -> Result<()> {
        if plan.is_protected()
            && let Some(node) = &spec.node_name
            && !node.is_empty()
        {
            nodes::check_can_protect(&self.cluster, node).await?;
        }
        Ok(())
    }

    /// Reports a mistake when the workload is applied, and not when its next pod is made.
    async fn check_workload(&self, request: &Request, warnings: &mut Vec<String>) -> Result<()> {
        let Some(template) = Template::find_in(&request.object)? else {
            tracing::debug!(
                namespace = request.namespace,
                "the object has no pod template"
            );
            return Ok(());
        };
        let metadata = &template.metadata;
        let spec = &template.spec;
        template.check_s3_proxy_is_not_misplaced()?;
        self.resolver
            .plan_s3_proxy(metadata, spec, Subject::Template)
            .await?;
        let platforms = &self.settings.wrapper.platforms;
        let Some(wishes) = Wishes::read(metadata, spec, Subject::Template, platforms)? else {
            return template.check_opt_in_is_not_misplaced();
        };
        if !wishes.opts_in {
            template.check_opt_in_is_not_misplaced()?;
        }
        let namespace = &request.namespace;
        let found = self.resolver.stand_ins(namespace, &wishes).await?;
        let Some(plan) = self
            .resolver
            .plan(namespace, metadata, spec, &wishes, &found, warnings)
            .await?
        else {
            return Ok(());
        };
        template.check_no_added_container_gets_secrets(&wishes, &plan)?;
        rollout::check(&self.cluster, &self.outages, request, &plan).await
    }

    /// The namespace is labelled before its first stand-in is stored, so no later pod passes admission by.
    async fn check_stand_in(&self, request: &Request, warnings: &mut Vec<String>) -> Result<()> {
        let namespace = request.namespace.as_str();
        let stand_in: CloudTaserSecret = read_as(&request.object)?;
        stand_in.check()?;
        let labels = self.cluster.namespace_labels(namespace).await?;
        let is_for_pulls = stand_in.spec.is_for_pulls();
        if is_for_pulls {
            self.check_can_serve_pulls(&request.name)?;
        } else if !enrols(&labels) {
            warnings.push(stand_ins::not_enrolled(namespace));
        }
        let value = if is_for_pulls { ONLY_FOR_PULLS } else { "true" };
        let is_labelled = labels
            .get(STAND_INS)
            .is_some_and(|present| is_for_pulls || present == value);
        if !request.dry_run && !is_labelled {
            let labelling = stand_ins::label_namespace(self.cluster.api(), namespace, value);
            labelling
                .await
                .context("cannot label the namespace as one with stand-ins")?;
        }
        Ok(())
    }

    fn check_can_serve_pulls(&self, name: &String) -> Result<()> {
        ensure!(
            !self.settings.wrapper.pull_secrets.contains(name),
            "{name} is in the chart's imagePullSecrets, and CloudTaser's own images must not need a stand-in. Use another name"
        );
        ensure!(
            self.settings.direct_store().is_none(),
            "spec.type: in direct mode no stand-in serves a pull. Use a pull secret"
        );
        ensure!(
            self.settings.node_service,
            "spec.type: pulls need the node service. Set the chart's node.enabled=true, or use a pull secret"
        );
        Ok(())
    }

    fn check_config(&self, request: &Request) -> Result<()> {
        let config: CloudTaserConfig = read_as(&request.object)?;
        config.spec.check()?;
        choose_store(&self.settings, config.spec.vault_address.as_deref())?;
        Ok(())
    }
}
