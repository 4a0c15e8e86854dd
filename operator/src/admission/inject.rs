//! The patch that puts the wrapper into a pod. It adds only what is missing, so running it again changes nothing,
//! and a container that a later webhook adds is wrapped on the next call.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use cloudtaser_kube_api::annotations::{CLUSTER_KEY, EBPF, Enforcement, INJECTED_LABEL};
use cloudtaser_kube_api::call;
use cloudtaser_protocol::POD_TOKEN_AUDIENCE;
pub use cloudtaser_protocol::launch::COPY_STEP;
use cloudtaser_protocol::launch::{self, WRAPPER_PATH as WRAPPER};
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{Container, Namespace, Pod, PodSpec};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::plan::{Plan, Subject};
use super::review::Verdict;
use super::wrap::{Entrypoint, Target};
use super::{Admission, mesh, platform, run_volume};
use crate::registry::Wanted;

pub const WRAPPER_VOLUME: &str = "cloudtaser";
pub const WRAPPER_FOLDER: &str = "/cloudtaser";
pub const IDENTITY_VOLUME: &str = "cloudtaser-identity";
/// Not under /var/run, where an app's own read-only volume may be in the way.
pub const IDENTITY_FOLDER: &str = "/cloudtaser-identity";
/// The shortest that Kubernetes issues. The kubelet replaces the token in time.
const TOKEN_SECONDS: u32 = 600;
/// The user of the wrapper's image.
const NOT_ROOT: u32 = 65532;

/// A volume of the pod's own under one of our names would be taken for ours.
pub fn check_volumes(spec: &PodSpec) -> Result<()> {
    for volume in spec.volumes.iter().flatten() {
        let is_foreign = match volume.name.as_str() {
            WRAPPER_VOLUME | run_volume::NAME => volume
                .empty_dir
                .as_ref()
                .is_none_or(|it| it.medium.as_deref() != Some("Memory")),
            IDENTITY_VOLUME => volume.projected.is_none(),
            _ => false,
        };
        ensure!(
            !is_foreign,
            "the wrapper needs the volume name {}. Rename the pod's own",
            volume.name
        );
    }
    Ok(())
}

impl Admission {
    pub(super) async fn inject(
        &self,
        namespace: &str,
        pod: &Pod,
        verdict: &mut Verdict,
    ) -> Result<()> {
        let spec = pod.spec.as_ref().context("the pod has no spec")?;
        // Validation gives the plan's warnings, once.
        let (namespaces, mut unsaid) = (Api::<Namespace>::all(self.api.clone()), Vec::new());
        // Neither comes from a cache, which could miss an env-map that was applied just before the pod.
        let (plan, its_namespace) = tokio::join!(
            self.plan(
                namespace,
                &pod.metadata,
                spec,
                Subject::UnfinishedPod,
                &mut unsaid
            ),
            call(namespaces.get_metadata(namespace))
        );
        let Some(plan) = plan? else { return Ok(()) };
        let init = spec
            .init_containers
            .iter()
            .flatten()
            .enumerate()
            .map(|(n, it)| (format!("/spec/initContainers/{n}"), it));
        let all = init.chain(
            spec.containers
                .iter()
                .enumerate()
                .map(|(n, it)| (format!("/spec/containers/{n}"), it)),
        );
        let targets: Vec<_> = all
            .filter_map(|(path, container)| {
                Some(Target {
                    path,
                    container,
                    own: plan.containers.get(&container.name)?,
                })
            })
            .collect();
        let Some(first) = targets.first() else {
            return Ok(());
        };

        let images = try_join_all(
            targets
                .iter()
                .map(|target| self.inspect(namespace, spec, target.container, &plan)),
        )
        .await?;
        for (target, image) in targets.iter().zip(images) {
            self.wrap(target, image, &plan, verdict)
                .with_context(|| format!("container {}", target.container.name))?;
        }
        // After the containers, since this shifts the init containers' indices.
        self.add_copy_step(spec, first.container, verdict);
        self.add_volumes(spec, targets.iter().any(Target::writes), verdict);
        if plan.enforcement != Enforcement::Off {
            self.add_affinity(spec, verdict);
        }
        self.add_metadata(
            its_namespace
                .context("cannot read the pod's namespace")?
                .annotations(),
            pod,
            &plan,
            verdict,
        );
        Ok(())
    }

    async fn inspect(
        &self,
        namespace: &str,
        spec: &PodSpec,
        container: &Container,
        plan: &Plan,
    ) -> Result<Entrypoint> {
        if container
            .command
            .as_ref()
            .is_some_and(|command| !command.is_empty())
        {
            return Ok(Entrypoint::Replaced);
        }
        if plan.enforcement != Enforcement::Off {
            return Ok(Entrypoint::FromNode);
        }
        let (name, image) = (
            &container.name,
            container.image.as_deref().unwrap_or_default(),
        );
        let wanted = Wanted {
            image,
            namespace,
            pod: spec,
            allows: &|candidate| platform::allows(spec, candidate),
            preferred: &self.settings.wrapper.platforms,
        };
        let inspected = self.images.inspect(&wanted).await.map_err(|error| {
            anyhow::anyhow!("container {name}: cannot learn the entrypoint of {image}: {error:#}. Mend that, or set the container's `command`")
        })?;
        Ok(Entrypoint::FromRegistry(inspected))
    }

    fn add_copy_step(&self, spec: &PodSpec, like: &Container, verdict: &mut Verdict) {
        let first = "/spec/initContainers/0".to_owned();
        match spec
            .init_containers
            .as_ref()
            .map(|all| all.iter().position(|container| container.name == COPY_STEP))
        {
            Some(Some(0)) => {}
            Some(Some(place)) => verdict.move_to(format!("/spec/initContainers/{place}"), first),
            Some(None) => verdict.add(first, self.copy_step(spec, like)),
            None => verdict.add(
                "/spec/initContainers".into(),
                json!([self.copy_step(spec, like)]),
            ),
        }
    }

    /// It asks for what one of the pod's own containers asks for. Since it runs alone and first, the pod then needs
    /// no more quota, stays within its LimitRange and keeps its QoS class.
    fn copy_step(&self, spec: &PodSpec, like: &Container) -> Value {
        let cpu_and_memory = |all: Option<BTreeMap<String, Quantity>>| {
            all.into_iter()
                .flatten()
                .filter(|(name, _)| ["cpu", "memory"].contains(&name.as_str()))
                .collect::<BTreeMap<_, _>>()
        };
        let resources = like.resources.clone().unwrap_or_default();
        // A fixed user only where the pod's would be root: OpenShift assigns users, and refuses others.
        let user = (spec.security_context.as_ref().and_then(|it| it.run_as_user) == Some(0))
            .then_some(NOT_ROOT);
        json!({
            "name": COPY_STEP,
            "image": self.settings.wrapper.image,
            "imagePullPolicy": self.settings.wrapper.pull_policy,
            "command": self.settings.direct_store().map(|_| [format!("/{}", launch::DIRECT_WRAPPER_NAME)]),
            "args": ["--install", WRAPPER],
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "resources": { "requests": cpu_and_memory(resources.requests), "limits": cpu_and_memory(resources.limits) },
            "volumeMounts": [{ "name": WRAPPER_VOLUME, "mountPath": WRAPPER_FOLDER }],
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": user,
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": { "drop": ["ALL"] },
                "seccompProfile": { "type": "RuntimeDefault" },
            },
        })
    }

    fn add_volumes(&self, spec: &PodSpec, any_writes: bool, verdict: &mut Verdict) {
        let cluster_key = json!({ "path": "cluster-key", "fieldRef": { "fieldPath": format!("metadata.annotations['{CLUSTER_KEY}']") } });
        let identity = json!([
            { "serviceAccountToken": { "path": "token", "audience": POD_TOKEN_AUDIENCE, "expirationSeconds": TOKEN_SECONDS } },
            { "downwardAPI": { "items": [cluster_key] } },
        ]);
        let volumes = [
            (
                WRAPPER_VOLUME,
                json!({ "name": WRAPPER_VOLUME, "emptyDir": { "medium": "Memory", "sizeLimit": "16Mi" } }),
            ),
            (
                IDENTITY_VOLUME,
                json!({ "name": IDENTITY_VOLUME, "projected": { "sources": identity } }),
            ),
        ];
        let volumes = volumes
            .into_iter()
            .chain(any_writes.then(|| (run_volume::NAME, run_volume::volume())));
        let missing =
            volumes.filter(|(name, _)| !spec.volumes.iter().flatten().any(|it| it.name == *name));
        verdict.append(
            "/spec/volumes",
            spec.volumes.is_some(),
            missing.map(|(_, volume)| volume).collect(),
        );

        let listed = |name: &&String| {
            spec.image_pull_secrets
                .iter()
                .flatten()
                .any(|it| it.name == **name)
        };
        let missing = self
            .settings
            .wrapper
            .pull_secrets
            .iter()
            .filter(|name| !listed(name))
            .map(|name| json!({ "name": name }));
        verdict.append(
            "/spec/imagePullSecrets",
            spec.image_pull_secrets.is_some(),
            missing.collect(),
        );
    }

    fn add_metadata(
        &self,
        of_the_namespace: &BTreeMap<String, String>,
        pod: &Pod,
        plan: &Plan,
        verdict: &mut Verdict,
    ) {
        let exclusions = mesh::exclusions(
            pod.annotations(),
            of_the_namespace,
            self.settings.broker_port,
        );
        let enforcement = (plan.enforcement != Enforcement::Off)
            .then(|| (EBPF, plan.enforcement.as_str().into()));
        for (key, value) in exclusions
            .into_iter()
            .chain([(CLUSTER_KEY, self.cluster_key.to_string())])
            .chain(enforcement)
        {
            if pod.annotations().get(key) != Some(&value) {
                verdict.set_key("/metadata/annotations", key, &value);
            }
        }
        if pod.metadata.labels.is_none() {
            verdict.add("/metadata/labels".into(), json!({}));
        }
        if !pod.labels().contains_key(INJECTED_LABEL) {
            verdict.set_key("/metadata/labels", INJECTED_LABEL, "true");
        }
    }
}
