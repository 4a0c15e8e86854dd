//! Admission injects the wrapper into pods that ask for it, refuses mistakes early, and guards injected pods.
//!
//! A new pod passes three steps:
//!
//! 1. [`wishes`] reads what the pod asks for. It does no I/O.
//! 2. [`plan`] resolves the wishes with the namespace's stand-ins and configs, and the images. It is the only step with I/O.
//! 3. [`patch`] turns the plan into a JSON patch. It does no I/O, and cannot fail.
//!
//! [`validate`] has the last word. It repeats steps 1 and 2 for a finished pod or a template, and it checks edits,
//! access, evictions and bindings.
//!
//! The S3 proxy passes the same steps, in a call of its own. Apart from them, [`pulls`] serves the stand-ins for a
//! pod's pull secrets, and [`shield`] serves shielded claims and their pods.
//!
//! A step imports only from earlier steps, and from these: [`pod`] has what all steps read alike in a pod, [`cluster`]
//! has the reads from the API server, and [`request`] and [`response`] have the `AdmissionReview`.

mod cluster;
#[cfg(test)]
pub mod fixtures;
mod patch;
mod plan;
mod pod;
mod pulls;
mod request;
mod response;
mod shield;
#[cfg(test)]
mod tests;
mod validate;
mod wishes;

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};

use cloudtaser_broker::NodeServices;
use cloudtaser_protocol::{Label, PublicKey, Refusal};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use self::cluster::Cluster;
use self::plan::Resolver;
use self::request::{Request, read_as};
use self::response::Approval;
use self::validate::Validator;
use self::wishes::{Subject, Wishes};
use crate::image_registry::Images;
use crate::settings::Settings;
use crate::stand_ins;

const OUT_OF_TIME: &str = "admission ran out of time, most likely at an image's registry. Try again, or set the container's `command`";

#[derive(Clone, Copy, Debug)]
pub enum Phase {
    Mutate,
    Pulls,
    S3Proxy,
    Shield,
    Validate,
}

pub struct Admission {
    settings: Arc<Settings>,
    cluster_key: PublicKey,
    cluster: Cluster,
    resolver: Arc<Resolver>,
    validator: Validator,
}

impl Admission {
    /// `link` tells how many Ports can deliver, or why none can.
    pub fn new(
        api: Client,
        namespace: &Label,
        settings: Settings,
        cluster_key: PublicKey,
        link: watch::Receiver<Result<usize, Refusal>>,
        node_services: Arc<NodeServices>,
        has_image_volumes: watch::Receiver<bool>,
    ) -> Result<Self> {
        let images = Images::new(api.clone(), namespace, &settings.registries)?;
        let cluster = Cluster::new(api);
        let settings = Arc::new(settings);
        let resolver = Arc::new(Resolver::new(
            cluster.clone(),
            images,
            settings.clone(),
            node_services,
            has_image_volumes,
        ));
        let validator = Validator::new(
            cluster.clone(),
            resolver.clone(),
            settings.clone(),
            cluster_key,
            link,
        );
        Ok(Self {
            settings,
            cluster_key,
            cluster,
            resolver,
            validator,
        })
    }

    /// Takes and returns an `AdmissionReview`. Returns nothing for a malformed one. Any other failure is a refusal.
    pub async fn answer(&self, phase: Phase, review: &[u8], deadline: Instant) -> Option<Vec<u8>> {
        let request = Request::parse(review)?;
        let namespace = request.namespace.as_str();
        let outcome = match timeout_at(deadline, self.review(phase, &request)).await {
            Ok(outcome) => outcome,
            Err(_) => {
                tracing::debug!(?phase, namespace, "a review ran out of time");
                Err(anyhow!(OUT_OF_TIME))
            }
        };
        // A refusal may quote the object, so its text goes to the API server alone.
        tracing::debug!(
            ?phase,
            namespace,
            allowed = outcome.is_ok(),
            "answered a review"
        );
        Some(response::encode(&request.uid, outcome))
    }

    async fn review(&self, phase: Phase, request: &Request) -> Result<Approval> {
        match phase {
            Phase::Mutate if request.creates_a_pod() => self.inject(request).await,
            Phase::Pulls if request.creates_a_pod() => pulls::serve(&self.cluster, request).await,
            Phase::S3Proxy if request.creates_a_pod() => self.add_s3_proxy(request).await,
            Phase::Mutate | Phase::Pulls | Phase::S3Proxy => Ok(Approval::default()),
            Phase::Shield => shield::serve(&self.cluster, &self.settings, request).await,
            Phase::Validate => self.validator.validate(request).await,
        }
    }

    async fn add_s3_proxy(&self, request: &Request) -> Result<Approval> {
        let pod: Pod = read_as(&request.object)?;
        let spec = pod.spec.as_ref().context("the pod has no spec")?;
        let Some(plan) = self
            .resolver
            .plan_s3_proxy(&pod.metadata, spec, Subject::UnfinishedPod)
            .await?
        else {
            return Ok(Approval::default());
        };
        let patch = patch::s3_proxy::build(
            &request.object,
            &pod.metadata,
            spec,
            &plan,
            &self.settings,
            self.cluster_key,
            Timestamp::now(),
        );
        Ok(Approval {
            patch,
            ..Approval::default()
        })
    }

    async fn inject(&self, request: &Request) -> Result<Approval> {
        let pod: Pod = read_as(&request.object)?;
        let spec = pod.spec.as_ref().context("the pod has no spec")?;
        let platforms = &self.settings.wrapper.platforms;

        let Some(wishes) = Wishes::read(&pod.metadata, spec, Subject::UnfinishedPod, platforms)?
        else {
            return Ok(Approval::default());
        };

        let mut warnings = Vec::new();
        let namespace = &request.namespace;
        let found = self.resolver.stand_ins(namespace, &wishes).await?;
        let resolving = self.resolver.plan_injection(
            namespace,
            &pod.metadata,
            spec,
            &wishes,
            &found,
            &mut warnings,
        );
        let injection = match resolving.await {
            Ok(Some(injection)) => injection,
            Ok(None) => return Ok(Approval::default()),
            Err(refusal) => {
                if !request.dry_run {
                    stand_ins::note_refusal(
                        self.cluster.api(),
                        &found,
                        &pod.metadata,
                        &format!("{refusal:#}"),
                    )
                    .await;
                }
                return Err(refusal);
            }
        };

        let patch = patch::build(
            &request.object,
            &pod.metadata,
            spec,
            &injection,
            &self.settings,
            self.cluster_key,
            Timestamp::now(),
        );
        Ok(Approval { patch, warnings })
    }
}
