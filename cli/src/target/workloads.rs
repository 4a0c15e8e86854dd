//! One type for every kind of object that makes pods, and for a bare pod.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result};
use cloudtaser_kube_api::{CallError, call, list_in_pages, pulls};
use cloudtaser_protocol::Label;
use k8s_openapi::api::core::v1::{
    LocalObjectReference, Pod, PodSpec, PodTemplateSpec, ServiceAccount,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, OwnerReference};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, PostParams};
use kube::core::Selector;
use kube::{Api, Client, ResourceExt};
use serde::Deserialize;
use serde_json::{Value, json};
use tracing::debug;

/// A field selector for the pods that have not ended.
pub const NOT_ENDED: &str = "status.phase!=Succeeded,status.phase!=Failed";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Deployment,
    StatefulSet,
    DaemonSet,
    CronJob,
    Job,
    ReplicaSet,
    ReplicationController,
    Pod,
}

pub struct Workload {
    pub kind: Kind,
    pub namespace: Label,
    pub object: DynamicObject,
    /// The annotations of its pods.
    pub annotations: BTreeMap<String, String>,
    pub pod: PodSpec,
}

/// Lists the workloads that can still make or run a pod, without those that another workload controls. It holds only
/// what `keep` makes of each. Each pod's spec has the pull secrets that its service account would give it.
pub async fn list<T>(
    client: &Client,
    namespace: Option<&Label>,
    mut keep: impl FnMut(Workload) -> Option<T>,
) -> Result<Vec<T>> {
    let accounts_pull_secrets = pull_secrets_by_account(client, namespace).await;
    let mut all = Vec::new();
    for kind in Kind::ALL {
        let keep_object = |object| {
            let mut workload = Workload::from_object(kind, object)?;
            if workload.has_ended() || workload.controller().is_some_and(is_workload) {
                return None;
            }
            if kind != Kind::Pod && pulls::secrets_named_in(&workload.pod).next().is_none() {
                let account = format!("{}/{}", workload.namespace, workload.service_account());
                workload.pod.image_pull_secrets = accounts_pull_secrets.get(&account).cloned();
            }
            keep(workload)
        };
        let found = list_in_pages(
            &kind.api(client, namespace),
            ListParams::default(),
            keep_object,
        )
        .await
        .with_context(|| format!("cannot list {}s", kind.name()))?;
        all.extend(found);
    }
    Ok(all)
}

/// By `NAMESPACE/NAME`. A user who may not list them still gets the workloads.
async fn pull_secrets_by_account(
    client: &Client,
    namespace: Option<&Label>,
) -> BTreeMap<String, Vec<LocalObjectReference>> {
    let accounts = match namespace {
        Some(namespace) => Api::namespaced(client.clone(), namespace.as_str()),
        None => Api::all(client.clone()),
    };
    let keep = |account: ServiceAccount| {
        Some((
            format!("{}/{}", account.namespace()?, account.name_any()),
            account.image_pull_secrets?,
        ))
    };
    match list_in_pages(&accounts, ListParams::default(), keep).await {
        Ok(found) => found.into_iter().collect(),
        Err(error) => {
            debug!(
                status = error.status,
                "the service accounts' pull secrets are not known"
            );
            BTreeMap::new()
        }
    }
}

/// A custom kind can have the name of a built-in one.
fn is_workload(owner: &OwnerReference) -> bool {
    Kind::from_name(&owner.kind)
        .is_some_and(|kind| kind.resource().api_version == owner.api_version)
}

impl Kind {
    pub const ALL: [Self; 8] = [
        Self::Deployment,
        Self::StatefulSet,
        Self::DaemonSet,
        Self::CronJob,
        Self::Job,
        Self::ReplicaSet,
        Self::ReplicationController,
        Self::Pod,
    ];

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Deployment => "Deployment",
            Self::StatefulSet => "StatefulSet",
            Self::DaemonSet => "DaemonSet",
            Self::CronJob => "CronJob",
            Self::Job => "Job",
            Self::ReplicaSet => "ReplicaSet",
            Self::ReplicationController => "ReplicationController",
            Self::Pod => "Pod",
        }
    }

    pub fn resource(self) -> ApiResource {
        let group = match self {
            Self::Deployment | Self::StatefulSet | Self::DaemonSet | Self::ReplicaSet => "apps",
            Self::CronJob | Self::Job => "batch",
            Self::ReplicationController | Self::Pod => "",
        };
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", self.name()))
    }

    /// Whether its pods follow a changed template.
    pub fn rolls_its_pods(self) -> bool {
        matches!(
            self,
            Self::Deployment | Self::StatefulSet | Self::DaemonSet | Self::CronJob
        )
    }

    /// The fields that lead from the object to its pod template.
    pub fn template_path(self) -> &'static [&'static str] {
        match self {
            Self::Pod => &[],
            Self::CronJob => &["spec", "jobTemplate", "spec", "template"],
            _ => &["spec", "template"],
        }
    }

    /// [`Self::template_path`] as a JSON pointer.
    pub fn template_pointer(self) -> String {
        self.template_path()
            .iter()
            .map(|field| format!("/{field}"))
            .collect()
    }

    pub fn api(self, client: &Client, namespace: Option<&Label>) -> Api<DynamicObject> {
        match namespace {
            Some(namespace) => {
                Api::namespaced_with(client.clone(), namespace.as_str(), &self.resource())
            }
            None => Api::all_with(client.clone(), &self.resource()),
        }
    }

    pub async fn find(
        self,
        client: &Client,
        namespace: &Label,
        name: &str,
    ) -> Result<Option<Workload>> {
        let object = call(self.api(client, Some(namespace)).get_opt(name)).await?;
        Ok(object.and_then(|object| Workload::from_object(self, object)))
    }

    pub async fn get(self, client: &Client, namespace: &Label, name: &str) -> Result<Workload> {
        let object = call(self.api(client, Some(namespace)).get(name)).await?;
        Workload::from_object(self, object).context("it has no pod template")
    }
}

impl Workload {
    /// Returns `None` for an object without a usable pod template.
    pub fn from_object(kind: Kind, mut object: DynamicObject) -> Option<Self> {
        object.metadata.managed_fields = None;
        let template = object.data.pointer(&kind.template_pointer())?;
        let Ok(template) = PodTemplateSpec::deserialize(template) else {
            // The parser's error could quote a variable's value.
            debug!(
                kind = kind.name(),
                name = object.name_any(),
                "its pod template cannot be read"
            );
            return None;
        };
        let annotations = match kind {
            Kind::Pod => object.metadata.annotations.clone(),
            _ => template.metadata.and_then(|metadata| metadata.annotations),
        };
        Some(Self {
            kind,
            namespace: object.namespace()?.parse().ok()?,
            annotations: annotations.unwrap_or_default(),
            pod: template.spec?,
            object,
        })
    }

    pub fn name(&self) -> String {
        self.object.name_any()
    }

    /// The value at a JSON pointer, or null.
    pub fn field(&self, pointer: &str) -> &Value {
        self.object.data.pointer(pointer).unwrap_or(&Value::Null)
    }

    pub fn service_account(&self) -> &str {
        match self.pod.service_account_name.as_deref() {
            None | Some("") => "default",
            Some(name) => name,
        }
    }

    pub fn template(&self) -> &Value {
        self.field(&self.kind.template_pointer())
    }

    pub fn controller(&self) -> Option<&OwnerReference> {
        self.object
            .owner_references()
            .iter()
            .find(|owner| owner.controller == Some(true))
    }

    /// A CronJob has none.
    pub fn selector(&self) -> Option<Selector> {
        let selector = self.object.data.pointer("/spec/selector")?;
        let parsed = LabelSelector::deserialize(selector)
            .ok()
            .and_then(|selector| selector.try_into().ok());
        if parsed.is_none() {
            tracing::debug!(%selector, "a workload's selector is unreadable");
        }
        parsed
    }

    pub fn is_updated_by_hand(&self) -> bool {
        let partition = self.field("/spec/updateStrategy/rollingUpdate/partition");
        self.field("/spec/paused") == true
            || self.field("/spec/updateStrategy/type") == "OnDelete"
            || partition.as_i64().unwrap_or(0) > 0
    }

    /// Whether a restart replaces its pods, and nothing undoes that.
    pub fn can_be_restarted(&self) -> bool {
        let has_pods_to_roll = self.kind.rolls_its_pods() && self.kind != Kind::CronJob;
        has_pods_to_roll && self.controller().is_none() && !self.is_updated_by_hand()
    }

    /// Whether every pod is of the present template, and available.
    pub fn is_rolled_out(&self) -> bool {
        let count = |name: &str| self.field(&format!("/status/{name}")).as_i64().unwrap_or(0);
        let all_are = |wanted: i64, names: &[&str]| names.iter().all(|name| count(name) == wanted);
        let replicas = self.field("/spec/replicas").as_i64().unwrap_or(1);
        let has_wanted_pods = match self.kind {
            Kind::CronJob => return true,
            // The templates of a Job and of a ReplicaSet do not roll, so neither counts updated pods.
            Kind::Job => return count("active") + count("succeeded") > 0,
            Kind::ReplicaSet => all_are(replicas, &["availableReplicas", "replicas"]),
            Kind::DaemonSet => all_are(
                count("desiredNumberScheduled"),
                &[
                    "updatedNumberScheduled",
                    "numberAvailable",
                    "currentNumberScheduled",
                ],
            ),
            _ => all_are(
                replicas,
                &["updatedReplicas", "availableReplicas", "replicas"],
            ),
        };
        let status_is_current =
            Some(count("observedGeneration")) >= self.object.metadata.generation;
        status_is_current && has_wanted_pods
    }

    /// Asks the API server, in a dry run, to make a pod of the template. Returns why it would refuse.
    pub async fn pod_refusal(&self, client: &Client) -> Option<String> {
        let error = self.try_pod(client).await?.err()?;
        if !is_about_the_template(&error) {
            debug!(workload = %self, status = error.status, "the dry run says nothing about the template");
            return None;
        }
        Some(error.message)
    }

    /// The pod that the API server would make of the template, from a dry run.
    pub async fn try_pod(&self, client: &Client) -> Option<Result<Pod, CallError>> {
        let pod = self.trial_pod()?;
        let pods = Kind::Pod.api(client, Some(&self.namespace));
        let dry_run = PostParams {
            dry_run: true,
            ..Default::default()
        };
        match call(pods.create(&dry_run, &pod)).await {
            Ok(made) => made.try_parse().ok().map(Ok),
            Err(error) => Some(Err(error)),
        }
    }

    /// A pod as the workload's controller would make it.
    fn trial_pod(&self) -> Option<DynamicObject> {
        let mut pod = self.template().clone();
        let metadata = json!({
            "generateName": "cloudtaser-trial-",
            "labels": pod.pointer("/metadata/labels"),
            "annotations": self.annotations,
        });
        pod.as_object_mut()?.insert("metadata".into(), metadata);

        // A StatefulSet's controller adds a volume for each claim template.
        let spec = pod.get_mut("spec")?.as_object_mut()?;
        let volumes = spec.entry("volumes").or_insert(json!([])).as_array_mut()?;
        if let Some(claims) = self.field("/spec/volumeClaimTemplates").as_array() {
            for claim in claims {
                let name = claim.pointer("/metadata/name");
                volumes.retain(|volume| volume.get("name") != name);
                volumes
                    .push(json!({ "name": name, "persistentVolumeClaim": { "claimName": name } }));
            }
        }
        serde_json::from_value(pod).ok()
    }

    fn has_ended(&self) -> bool {
        match self.kind {
            Kind::Pod => matches!(
                self.field("/status/phase").as_str(),
                Some("Succeeded" | "Failed")
            ),
            Kind::Job => {
                let conditions = self.field("/status/conditions").as_array();
                conditions.is_some_and(|conditions| conditions.iter().any(ends_a_job))
            }
            Kind::ReplicaSet => self.controller().is_some() && self.field("/spec/replicas") == 0,
            _ => false,
        }
    }
}

fn ends_a_job(condition: &Value) -> bool {
    condition["status"] == "True"
        && (condition["type"] == "Complete" || condition["type"] == "Failed")
}

/// A full quota, or a user who may not make pods, says nothing about a template. The API server gives those the same
/// status as a webhook's refusal, so only its words tell them apart.
fn is_about_the_template(error: &CallError) -> bool {
    error.status.is_some()
        && !error.message.contains("exceeded quota")
        && !error.message.contains("cannot create resource")
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}/{}", self.kind.name(), self.namespace, self.name())
    }
}

#[cfg(test)]
impl Workload {
    /// `shop/web`, at its second generation.
    pub fn example(kind: Kind, spec: Value, status: Value) -> Self {
        let metadata = json!({ "namespace": "shop", "name": "web", "generation": 2 });
        let object = json!({ "metadata": metadata, "spec": spec, "status": status });
        Self::from_object(kind, serde_json::from_value(object).unwrap()).unwrap()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn template() -> Value {
        json!({ "spec": { "containers": [{ "name": "app" }] } })
    }

    #[test]
    fn a_deployment_is_rolled_out_once_a_current_status_counts_only_new_pods() {
        let is_rolled_out = |generation: i64, all_pods: i64| {
            let spec = json!({ "replicas": 2, "template": template() });
            let status = json!({
                "observedGeneration": generation, "updatedReplicas": 2, "availableReplicas": 2, "replicas": all_pods,
            });
            Workload::example(Kind::Deployment, spec, status).is_rolled_out()
        };
        assert!(is_rolled_out(2, 2));
        assert!(!is_rolled_out(1, 2));
        assert!(!is_rolled_out(2, 3));
    }

    #[test]
    fn a_trial_pod_has_the_volumes_of_the_claim_templates() {
        let spec = json!({ "template": template(), "volumeClaimTemplates": [{ "metadata": { "name": "data" } }] });
        let pod = Workload::example(Kind::StatefulSet, spec, json!({}))
            .trial_pod()
            .unwrap();
        let volume = json!({ "name": "data", "persistentVolumeClaim": { "claimName": "data" } });
        assert_eq!(pod.data["spec"]["volumes"], json!([volume]));
    }

    #[test]
    fn a_full_quota_and_silence_are_not_held_against_a_template() {
        let counts = |status, message: &str| {
            is_about_the_template(&CallError {
                status,
                message: message.into(),
            })
        };
        assert!(counts(Some(403), "admission webhook denied the request"));
        assert!(!counts(
            Some(403),
            "pods \"web\" is forbidden: exceeded quota: small"
        ));
        assert!(!counts(None, "the API server did not answer in time"));
    }
}
