//! The cluster that a `target` command works on, and CloudTaser's installation in it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use cloudtaser_kube_api::link::CloudTaserLink;
use cloudtaser_kube_api::{DEFAULT_NAMESPACE, call, kubeconfig};
use cloudtaser_protocol::text::shell_word;
use cloudtaser_protocol::{AuthPath, Label};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use kube::{Api, Client, Config, Resource, ResourceExt};
use serde::Deserialize;
use tracing::debug;

use crate::plan::{Plan, PlanFile};

/// The name of the operator's Deployment, Service and ConfigMap.
pub const OPERATOR: &str = "cloudtaser-operator";
/// The name of both webhook configurations.
pub const WEBHOOK: &str = "cloudtaser-operator-webhook";

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterOptions {
    /// [default: KUBECONFIG, or ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use [default: the current one]
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,
}

#[derive(Default, clap::Args)]
pub struct OperatorNamespace {
    /// The operator's namespace [default: where it is installed, or cloudtaser-system]
    #[arg(long, short)]
    pub namespace: Option<Label>,
}

pub struct Cluster {
    pub client: Client,
    pub config: Config,
    pub options: ClusterOptions,
}

pub struct Installation {
    pub namespace: String,
    /// Helm's name for it.
    pub release: String,
    pub version: String,
    pub settings: Settings,
}

/// What commands need of the settings that the chart renders for the operator. A newer chart may have more.
#[derive(Deserialize)]
pub struct Settings {
    #[serde(default, rename = "nodeService")]
    pub node_service: bool,
    pub wrapper: Wrapper,
    pub agent: Option<Agent>,
    pub direct: Option<Direct>,
    pub shield: Option<Shield>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Wrapper {
    #[serde(default)]
    pub pull_secrets: Vec<String>,
    pub platforms: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Agent {
    pub node_selector: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Direct {
    pub addresses: Vec<String>,
    auth_path: String,
}

#[derive(Deserialize)]
pub struct Shield {
    /// The volume plugin's.
    pub image: String,
}

impl Cluster {
    pub async fn connect(options: ClusterOptions) -> Result<Self> {
        let config = kubeconfig::load(options.kubeconfig.clone(), options.context.clone()).await?;
        let client = kubeconfig::client_for(config.clone())?;
        Ok(Self {
            client,
            config,
            options,
        })
    }

    /// The objects of a kind in the whole cluster.
    pub fn api<K: Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    /// The objects of a kind in one namespace.
    pub fn api_in<K>(&self, namespace: &str) -> Api<K>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// A `target` command that works on the same cluster when the user pastes it.
    pub fn command(&self, words: &str) -> String {
        format!("cloudtaser-cli target {words}{}", self.option_words())
    }

    /// As [`Self::command`], for `kubectl`.
    pub fn kubectl(&self, words: &str) -> String {
        format!("kubectl{} {words}", self.option_words())
    }

    fn option_words(&self) -> String {
        let mut words = String::new();
        if let Some(file) = &self.options.kubeconfig {
            words += &format!(" --kubeconfig {}", shell_word(&file.to_string_lossy()));
        }
        if let Some(context) = &self.options.context {
            words += &format!(" --context {}", shell_word(context));
        }
        words
    }

    /// Fails if CloudTaser is not installed.
    pub async fn installation(&self, given: &OperatorNamespace) -> Result<Installation> {
        self.find_installation(given).await?.with_context(|| {
            if let Some(namespace) = &given.namespace {
                return format!("CloudTaser is not installed in {namespace}. Here -n names the operator's namespace: leave it out, or check the context");
            }
            format!(
                "CloudTaser is not installed there. Check the context, or run: {}",
                self.command("install")
            )
        })
    }

    pub async fn find_installation(
        &self,
        given: &OperatorNamespace,
    ) -> Result<Option<Installation>> {
        let namespace = self.operator_namespace(given).await;
        let config_map = call(self.api_in::<ConfigMap>(&namespace).get_opt(OPERATOR))
            .await
            .context("cannot read the operator's ConfigMap")?;
        let Some(config_map) = config_map else {
            debug!(%namespace, "the operator has no ConfigMap there");
            return Ok(None);
        };
        let label = |key: &str| config_map.labels().get(key).cloned().unwrap_or_default();
        Ok(Some(Installation {
            namespace,
            release: label("app.kubernetes.io/instance"),
            version: label("app.kubernetes.io/version"),
            settings: Settings::of(&config_map)?,
        }))
    }

    pub async fn operator_namespace(&self, given: &OperatorNamespace) -> String {
        if let Some(namespace) = &given.namespace {
            return namespace.to_string();
        }
        self.namespace_of_the_webhook()
            .await
            .unwrap_or_else(|| DEFAULT_NAMESPACE.into())
    }

    async fn namespace_of_the_webhook(&self) -> Option<String> {
        match call(self.api::<MutatingWebhookConfiguration>().get(WEBHOOK)).await {
            Ok(configuration) => {
                let webhook = configuration.webhooks?.pop()?;
                Some(webhook.client_config.service?.namespace)
            }
            Err(error) => {
                debug!(
                    status = error.status,
                    "cannot read the webhook's configuration"
                );
                None
            }
        }
    }

    /// The UID of the namespace `kube-system`, which stands for the cluster. Not every user may read it.
    pub async fn uid(&self) -> Option<String> {
        match call(self.api::<Namespace>().get_metadata("kube-system")).await {
            Ok(namespace) => namespace.uid(),
            Err(error) => {
                debug!(status = error.status, "cannot read the cluster's UID");
                None
            }
        }
    }

    /// Refuses a plan of another cluster, since staging and production tend to have Secrets of the same names.
    pub async fn load_plan(&self, file: &PlanFile) -> Result<Plan> {
        let plan = file.load()?;
        if let Some(uid) = self.uid().await
            && let Some(planned_uid) = &plan.cluster_uid
        {
            ensure!(
                uid == *planned_uid,
                "{} was made for another cluster than {}. Pass --context",
                file.plan.display(),
                self.config.cluster_url
            );
        }
        Ok(plan)
    }

    pub async fn link(&self, installation: &Installation) -> Result<Option<CloudTaserLink>> {
        call(
            self.api::<CloudTaserLink>()
                .get_opt(&installation.namespace),
        )
        .await
        .context("cannot read the CloudTaserLink")
    }
}

impl Settings {
    pub fn of(config_map: &ConfigMap) -> Result<Self> {
        let text = config_map
            .data
            .as_ref()
            .and_then(|data| data.get("admission.json"));
        let text = text.map(String::as_str).unwrap_or_default();
        serde_json::from_str(text).context("the operator's ConfigMap is damaged")
    }

    /// Returns `None` unless the chart is in direct mode.
    pub fn auth_path(&self) -> Result<Option<AuthPath>> {
        match &self.direct {
            Some(direct) => Ok(Some(direct.auth_path.parse()?)),
            None => Ok(None),
        }
    }
}

/// The chart's webhooks leave these namespaces out, whatever their labels.
pub fn is_never_injected(namespace: &str, operator_namespace: &str) -> bool {
    namespace == operator_namespace || namespace == "kube-system" || namespace.starts_with("gke-")
}
