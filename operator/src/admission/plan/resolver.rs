//! Looks up what a plan depends on: stand-ins, configs, LimitRanges, the namespace's labels, the broker's address, and images.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use cloudtaser_broker::NodeServices;
use cloudtaser_kube_api::config::ConfigSpec;
use cloudtaser_kube_api::pod::{containers, uses_cluster_dns};
use cloudtaser_kube_api::stand_in::CloudTaserSecret;
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{Container, LimitRangeItem, PodSpec, ResourceRequirements};
use kube::api::ObjectMeta;
use tokio::net::lookup_host;
use tokio::sync::watch;
use tokio::time::timeout;

use super::capabilities::{self, CapabilityPlan};
use super::config::{self, ConfigChoice};
use super::injection::Injection;
use super::pod_plan::PodPlan;
use super::s3_proxy::S3Plan;
use super::secrets::Plan;
use super::target::{ImageFacts, Target};
use super::wrapper_source::WrapperSource;
use crate::admission::cluster::Cluster;
use crate::admission::pod::{check_can_be_injected, platform};
use crate::admission::wishes::{Subject, Wishes};
use crate::image_registry::{Images, Inspected, Wanted};
use crate::settings::Settings;

/// It is short, because a pod can do without this look-up.
const STOP_SIGNAL_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Resolver {
    cluster: Cluster,
    images: Images,
    settings: Arc<Settings>,
    node_services: Arc<NodeServices>,
    /// Whether the chart allows them, and every node can mount one.
    has_image_volumes: watch::Receiver<bool>,
}

impl Resolver {
    pub fn new(
        cluster: Cluster,
        images: Images,
        settings: Arc<Settings>,
        node_services: Arc<NodeServices>,
        has_image_volumes: watch::Receiver<bool>,
    ) -> Self {
        Self {
            cluster,
            images,
            settings,
            node_services,
            has_image_volumes,
        }
    }

    /// The stand-ins that the pod refers to.
    pub async fn stand_ins(
        &self,
        namespace: &str,
        wishes: &Wishes,
    ) -> Result<Vec<CloudTaserSecret>> {
        self.cluster
            .stand_ins(namespace, &wishes.secret_names)
            .await
    }

    /// Decides which containers get which secrets. Returns nothing for a pod that only refers to plain Secrets.
    pub async fn plan(
        &self,
        namespace: &str,
        metadata: &ObjectMeta,
        spec: &PodSpec,
        wishes: &Wishes,
        found: &[CloudTaserSecret],
        warnings: &mut Vec<String>,
    ) -> Result<Option<Plan>> {
        if !wishes.opts_in {
            if found.is_empty() && !wishes.has_served_stand_ins {
                tracing::debug!(namespace, "none of a pod's Secrets has a stand-in");
                return Ok(None);
            }
            check_can_be_injected(metadata, spec, &self.settings.wrapper.platforms)?;
        }
        let pod_plan = self.pod_plan(metadata, spec, wishes).await?;
        let config = if wishes.opts_in {
            let configs = self.cluster.configs(namespace).await?;
            config::choose(namespace, configs, wishes.config.as_deref())?
        } else {
            // A pod that has only stand-ins must not get the paths of its namespace's config too.
            ConfigChoice::Found(ConfigSpec::default())
        };
        Plan::new(
            wishes,
            spec,
            pod_plan,
            config,
            found,
            &self.settings,
            warnings,
        )
        .map(Some)
    }

    /// Returns nothing for a pod that does not ask for the S3 proxy.
    pub async fn plan_s3_proxy(
        &self,
        metadata: &ObjectMeta,
        spec: &PodSpec,
        subject: Subject,
    ) -> Result<Option<S3Plan>> {
        let Some((wished, wishes)) = Wishes::read_for_s3_proxy(metadata, spec, subject)? else {
            return Ok(None);
        };
        check_can_be_injected(metadata, spec, &self.settings.wrapper.platforms)?;
        let pod_plan = self.pod_plan(metadata, spec, &wishes).await?;
        S3Plan::new(&wished, spec, pod_plan).map(Some)
    }

    async fn pod_plan(
        &self,
        metadata: &ObjectMeta,
        spec: &PodSpec,
        wishes: &Wishes,
    ) -> Result<PodPlan> {
        let mut pod_plan = PodPlan::new(wishes, metadata, spec, &self.settings)?;
        if wishes.subject != Subject::Template && !uses_cluster_dns(spec) {
            // The pod keeps its own resolvers, which may not know the Service. So it gets the Service's address.
            pod_plan.broker = look_up_broker(&pod_plan.broker).await?;
            tracing::debug!(
                broker = pod_plan.broker,
                "a pod with its own DNS gets the broker's address"
            );
        }
        Ok(pod_plan)
    }

    /// Makes the plan, and adds all else that the patch needs. Returns nothing if no container is to be injected yet.
    pub async fn plan_injection<'a>(
        &self,
        namespace: &str,
        metadata: &ObjectMeta,
        spec: &'a PodSpec,
        wishes: &Wishes,
        found: &[CloudTaserSecret],
        warnings: &mut Vec<String>,
    ) -> Result<Option<Injection<'a>>> {
        // Validation makes the same plan and gives its warnings, so that the user sees each of them once.
        let mut left_to_validation = Vec::new();
        let (plan, container_limits) = tokio::join!(
            self.plan(
                namespace,
                metadata,
                spec,
                wishes,
                found,
                &mut left_to_validation
            ),
            self.container_limits(namespace, spec)
        );
        let Some(plan) = plan? else {
            return Ok(None);
        };
        let pod_plan = plan.pod;
        let mut targets = Target::all_in(spec, plan.containers);
        if targets.is_empty() && plan.stand_ins.is_empty() {
            tracing::debug!(
                namespace,
                "the pod has none of the containers to inject yet"
            );
            return Ok(None);
        }

        let look_ups = targets
            .iter()
            .map(|target| self.image_facts(namespace, spec, target, &pod_plan));
        let images = try_join_all(look_ups).await?;
        let capabilities = self
            .plan_capabilities(namespace, metadata, spec, &targets, warnings)
            .await?;
        for (target, image) in targets.iter_mut().zip(images) {
            let keeps_capabilities = capabilities == CapabilityPlan::Keep
                && capabilities::are_at_risk(spec, target.container);
            target
                .plan_wrapping(&pod_plan, image, keeps_capabilities, warnings)
                .with_context(|| format!("container {}", target.container.name))?;
        }
        let may_mount_image = *self.has_image_volumes.borrow() && !wishes.wants_copy_step;
        let wrapper_source = WrapperSource::choose(spec, &pod_plan, &targets, may_mount_image);
        tracing::debug!(namespace, containers = targets.len(), enforcement = ?pod_plan.enforcement, ?capabilities, ?wrapper_source, "planned an injection");
        Ok(Some(Injection {
            wrapper_source,
            pod: pod_plan,
            targets,
            stand_ins: plan.stand_ins,
            opens_low_ports: capabilities == CapabilityPlan::OpenLowPorts,
            container_limits: container_limits?,
        }))
    }

    /// Our init containers name only the resources that the pod names. If it names none, no LimitRange matters.
    async fn container_limits(
        &self,
        namespace: &str,
        spec: &PodSpec,
    ) -> Result<Vec<LimitRangeItem>> {
        let mut resources = containers(spec).filter_map(|container| container.resources.as_ref());
        if resources.all(|named| *named == ResourceRequirements::default()) {
            return Ok(Vec::new());
        }
        self.cluster.container_limits(namespace).await
    }

    async fn image_facts(
        &self,
        namespace: &str,
        spec: &PodSpec,
        target: &Target<'_>,
        pod_plan: &PodPlan,
    ) -> Result<ImageFacts> {
        let container = target.container;
        let has_command = container
            .command
            .as_ref()
            .is_some_and(|command| !command.is_empty());
        if pod_plan.is_protected() {
            // The node's agent tells the wrapper both the entrypoint and the stop signal.
            return Ok(if has_command {
                ImageFacts::NotNeeded
            } else {
                ImageFacts::LeftToTheNode
            });
        }
        if !platform::asks_for_a_node_without_daemon_sets(spec)
            && self.node_services.can_run().await
        {
            return Ok(if !has_command {
                ImageFacts::LeftToTheNode
            } else if target.needs_stop_signal_of_image(pod_plan) {
                ImageFacts::StopSignalLeftToTheNode
            } else {
                ImageFacts::NotNeeded
            });
        }
        if !has_command {
            return match self.inspect(namespace, spec, container).await {
                Ok(image) => Ok(ImageFacts::Inspected(image)),
                Err(error) => Err(anyhow!(
                    "container {}: cannot learn the entrypoint of {}: {error:#}. Mend that, or set the container's `command`",
                    container.name,
                    container.image.as_deref().unwrap_or_default()
                )),
            };
        }
        if !target.needs_stop_signal_of_image(pod_plan) {
            return Ok(ImageFacts::NotNeeded);
        }
        match timeout(
            STOP_SIGNAL_TIMEOUT,
            self.inspect(namespace, spec, container),
        )
        .await
        {
            Ok(Ok(image)) => Ok(ImageFacts::StopSignal(image.stop_signal)),
            Ok(Err(_)) => {
                // The error may quote the image registry's reply.
                tracing::debug!(namespace, "the look-up of an image's stop signal failed");
                Ok(ImageFacts::StopSignalUnknown)
            }
            Err(_) => {
                tracing::debug!(
                    namespace,
                    "the look-up of an image's stop signal ran out of time"
                );
                Ok(ImageFacts::StopSignalUnknown)
            }
        }
    }

    async fn inspect(
        &self,
        namespace: &str,
        spec: &PodSpec,
        container: &Container,
    ) -> Result<Inspected> {
        let wanted = Wanted {
            image: container.image.as_deref().unwrap_or_default(),
            namespace,
            pod: spec,
            allows: &|candidate| platform::allows(spec, candidate),
            preferred: &self.settings.wrapper.platforms,
        };
        self.images.inspect(&wanted).await
    }

    async fn plan_capabilities(
        &self,
        namespace: &str,
        metadata: &ObjectMeta,
        spec: &PodSpec,
        targets: &[Target<'_>],
        warnings: &mut Vec<String>,
    ) -> Result<CapabilityPlan> {
        let mut at_risk = Vec::new();
        for target in targets {
            if target.is_new() && capabilities::are_at_risk(spec, target.container) {
                at_risk.push(target.container);
            }
        }
        if at_risk.is_empty() {
            return Ok(CapabilityPlan::ChangeNothing);
        }
        let namespace_labels = self.cluster.namespace_labels(namespace).await?;
        Ok(capabilities::plan(
            metadata,
            spec,
            &at_risk,
            &namespace_labels,
            warnings,
        ))
    }
}

/// Takes the lowest address, so that every replica and both phases choose the same one.
async fn look_up_broker(name: &str) -> Result<String> {
    let failure = || {
        format!(
            "the operator cannot look up {name} for a pod with its own DNS. Check the cluster's DNS"
        )
    };
    let addresses = lookup_host(name).await.with_context(failure)?;
    let lowest = addresses.min().with_context(failure)?;
    Ok(lowest.to_string())
}
