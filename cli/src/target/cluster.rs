//! The cluster, and CloudTaser's installation in it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use cloudtaser_kube_api::link::CloudTaserLink;
use cloudtaser_kube_api::{DEFAULT_NAMESPACE, call, kubeconfig};
use cloudtaser_protocol::text::shell_word;
use cloudtaser_protocol::{AuthPath, Label};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use kube::{Api, Client, Config, ResourceExt};
use serde::Deserialize;

use crate::plan::{Plan, PlanFile};

/// The name of its Deployment, its Service and its ConfigMap.
pub const OPERATOR: &str = "cloudtaser-operator";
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
    pub api: Client,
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
    pub wrapper: Wrapper,
    pub agent: Option<Agent>,
    pub direct: Option<Direct>,
}

#[derive(Deserialize)]
pub struct Wrapper {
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

impl Direct {
    pub fn auth_path(&self) -> Result<AuthPath> {
        Ok(self.auth_path.parse()?)
    }
}

impl Settings {
    pub fn of(config_map: &ConfigMap) -> Result<Self> {
        let text = config_map
            .data
            .as_ref()
            .and_then(|data| data.get("admission.json"));
        serde_json::from_str(text.map_or("", String::as_str))
            .context("the operator's ConfigMap is damaged")
    }
}

impl Cluster {
    pub async fn connect(options: ClusterOptions) -> Result<Self> {
        let config = kubeconfig::load(options.kubeconfig.clone(), options.context.clone()).await?;
        Ok(Self {
            api: kubeconfig::client_for(config.clone())?,
            config,
            options,
        })
    }

    /// A `target` command that works on the same cluster when it is pasted.
    pub fn command(&self, words: &str) -> String {
        format!("cloudtaser-cli target {words}{}", self.option_words())
    }

    pub fn kubectl(&self, words: &str) -> String {
        format!("kubectl{} {words}", self.option_words())
    }

    fn option_words(&self) -> String {
        let file = self
            .options
            .kubeconfig
            .iter()
            .map(|it| format!(" --kubeconfig {}", shell_word(&it.to_string_lossy())));
        file.chain(
            self.options
                .context
                .iter()
                .map(|it| format!(" --context {}", shell_word(it))),
        )
        .collect()
    }

    pub async fn installation(&self, given: &OperatorNamespace) -> Result<Installation> {
        let absent = || {
            format!(
                "CloudTaser is not installed there. Check the context, or run: {}",
                self.command("install")
            )
        };
        self.find_installation(given).await?.with_context(absent)
    }

    pub async fn find_installation(
        &self,
        given: &OperatorNamespace,
    ) -> Result<Option<Installation>> {
        let namespace = self.operator_namespace(given).await;
        let found =
            call(Api::<ConfigMap>::namespaced(self.api.clone(), &namespace).get_opt(OPERATOR))
                .await;
        let Some(found) = found.context("cannot read the operator's ConfigMap")? else {
            return Ok(None);
        };
        let label = |name| {
            found
                .labels()
                .get(&format!("app.kubernetes.io/{name}"))
                .cloned()
                .unwrap_or_default()
        };
        Ok(Some(Installation {
            release: label("instance"),
            version: label("version"),
            settings: Settings::of(&found)?,
            namespace,
        }))
    }

    pub async fn operator_namespace(&self, given: &OperatorNamespace) -> String {
        match &given.namespace {
            Some(namespace) => namespace.to_string(),
            None => self
                .namespace_of_the_webhook()
                .await
                .unwrap_or_else(|| DEFAULT_NAMESPACE.into()),
        }
    }

    async fn namespace_of_the_webhook(&self) -> Option<String> {
        let found = call(Api::<MutatingWebhookConfiguration>::all(self.api.clone()).get(WEBHOOK))
            .await
            .ok()?;
        Some(found.webhooks?.pop()?.client_config.service?.namespace)
    }

    pub async fn uid(&self) -> Option<String> {
        call(Api::<Namespace>::all(self.api.clone()).get_metadata("kube-system"))
            .await
            .ok()?
            .uid()
    }

    /// Staging and production tend to have Secrets of the same names.
    pub async fn load_plan(&self, file: &PlanFile) -> Result<Plan> {
        let plan = file.load()?;
        let is_another = self
            .uid()
            .await
            .zip(plan.cluster_uid.as_ref())
            .is_some_and(|(here, planned)| here != *planned);
        ensure!(
            !is_another,
            "{} was made for another cluster than {}. Pass --context",
            file.plan.display(),
            self.config.cluster_url
        );
        Ok(plan)
    }

    pub async fn link(&self, installation: &Installation) -> Result<Option<CloudTaserLink>> {
        call(Api::all(self.api.clone()).get_opt(&installation.namespace))
            .await
            .context("cannot read the CloudTaserLink")
    }
}

/// The chart's webhooks leave these out, whatever their labels.
pub fn is_never_injected(namespace: &str, operators: &str) -> bool {
    [operators, "kube-system"].contains(&namespace) || namespace.starts_with("gke-")
}
