//! `target connect`: Kubernetes auth in the store, for direct mode.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use cloudtaser_host::{files, note, say};
use cloudtaser_kube_api::{DEFAULT_NAMESPACE, call};
use cloudtaser_protocol::text::{printable, shell_word, tidy_lines, trim, without_spaces};
use cloudtaser_protocol::{AuthPath, POD_TOKEN_AUDIENCE, Workload};
use cloudtaser_store::certificate_as_pem;
use cloudtaser_store::{KubernetesMount, LoginError, Reviewer, Token};
use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::{Namespace, Secret, ServiceAccount};
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding};
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::cluster::{Cluster, OperatorNamespace};
use crate::secret_input;
use crate::store_options::{self, StoreOptions};

const REVIEWER: &str = "cloudtaser-token-reviewer";
/// For the controller manager to fill in the reviewer's token.
const TOKEN_WAIT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    operator: OperatorNamespace,
    /// With a Port, the store never calls the cluster, and `target activate` takes this command's place
    #[arg(long, value_parser = ["direct"])]
    mode: Option<String>,
    /// Where to mount Kubernetes auth, one for each cluster [default: the chart's, or kubernetes]
    #[arg(long, value_name = "PATH")]
    auth_path: Option<AuthPath>,
    /// The API server's URL, as the store reaches it [default: the kubeconfig's]
    #[arg(long, value_name = "URL")]
    kubernetes_host: Option<String>,
    /// The API server's CA, as PEM [default: the kubeconfig's and the cluster's own]
    #[arg(long, value_name = "FILE")]
    kubernetes_ca_cert: Option<PathBuf>,
    /// Go ahead although the mount is another tool's, or calls another API server. Its roles then hold for this one
    #[arg(long)]
    replace: bool,
    /// An admin token, or - for standard input. Every user of this host can read an argument
    #[arg(long, value_name = "TOKEN", conflicts_with = "token_file")]
    secretstore_token: Option<String>,
    #[command(flatten)]
    store: StoreOptions,
}

pub async fn run(cluster: &Cluster, arguments: Arguments) -> Result<()> {
    let installation = cluster.find_installation(&arguments.operator).await?;
    let direct = installation
        .as_ref()
        .and_then(|it| it.settings.direct.as_ref());
    let of_the_chart = direct.map(|direct| direct.auth_path()).transpose()?;
    let mount = arguments
        .auth_path
        .clone()
        .or(of_the_chart.clone())
        .map_or_else(|| "kubernetes".parse(), Ok)?;
    // The address never comes from the chart: the cluster must not choose where an admin token goes.
    let settings = arguments.store.settings(None)?;
    ensure!(
        settings.namespace.is_none(),
        "direct mode uses only the store's root namespace. Unset BAO_NAMESPACE"
    );
    let (store, admin) = (store_options::connect(&settings)?, arguments.admin_token()?);

    let api_server = arguments
        .kubernetes_host
        .clone()
        .unwrap_or_else(|| cluster.config.cluster_url.to_string());
    let api_server = trim(&api_server).trim_end_matches('/').to_owned();
    ensure!(
        api_server.starts_with("https://"),
        "the API server's URL must start with https://. Pass --kubernetes-host"
    );
    if let Some(KubernetesMount {
        api_server: other,
        is_ours,
    }) = store.kubernetes_mount(&admin, &mount).await?
    {
        let whose = if is_ours {
            ""
        } else {
            "was made by another tool, and "
        };
        ensure!(
            other.is_empty()
                || is_ours && other.trim_end_matches('/') == api_server
                || arguments.replace,
            "auth/{mount} {whose}is for the API server {}, so nothing was changed.\n  Choose another --auth-path, or pass --replace.",
            printable(&other)
        );
    }
    let namespace = installation
        .as_ref()
        .map(|it| it.namespace.clone())
        .or(arguments.operator.namespace.map(|it| it.to_string()));
    let mut reviewer = reviewer(
        cluster,
        namespace.as_deref().unwrap_or(DEFAULT_NAMESPACE),
        api_server,
    )
    .await?;
    if let Some(file) = &arguments.kubernetes_ca_cert {
        reviewer.ca_pem = tidy_lines(&files::read_text(file)?).to_string();
    }
    store.connect_cluster(&admin, &mount, &reviewer).await.map_err(|error| match error {
        LoginError::NotBound => anyhow!(
            "the store could not have {} review a token, so auth/{mount} is as it was.\n  Let the store reach that \
             address, or pass --kubernetes-host and --kubernetes-ca-cert. The store's log has the cause.",
            reviewer.api_server
        ),
        other => other.into(),
    })?;

    say!("auth/{mount} accepts this cluster's pods, and a login has proved it.");
    if of_the_chart.as_ref() != Some(&mount) {
        let ca = if settings.ca_pem.is_some() {
            " --secretstore-ca-cert FILE"
        } else {
            ""
        };
        let options = format!(
            "--secretstore-address {} --auth-path {mount}{ca}",
            shell_word(&settings.address)
        );
        say!(
            "\nThe chart does not use it yet:\n  {}",
            cluster.command(&format!("install --mode direct {options}"))
        );
    }
    say!("\nNext, with your own service account and path:");
    say!(
        "  cloudtaser-cli source grant --direct --auth-path {mount} {} default/default secret/data/myapp/config",
        mount.cluster()
    );
    Ok(())
}

impl Arguments {
    fn admin_token(&self) -> Result<Token> {
        let token = match self.secretstore_token.as_deref() {
            None => return self.store.admin_token(),
            Some("-") => secret_input::from_file(Path::new("-"))?,
            Some(token) => {
                note!(
                    "Warning: the token is in this host's process list and shell history. `--secretstore-token -` reads standard input."
                );
                token.to_owned().into()
            }
        };
        ensure!(
            !trim(&token).is_empty(),
            "--secretstore-token is empty. Give an admin token"
        );
        Ok(Token(without_spaces(&token).as_bytes().to_vec().into()))
    }
}

/// An account that may review tokens. The usual `system:auth-delegator` could also ask who may do what.
async fn reviewer(cluster: &Cluster, namespace: &str, api_server: String) -> Result<Reviewer> {
    let (api, name) = (&cluster.api, &format!("{namespace}-token-reviewer"));
    let (accounts, secrets) = (
        Api::<ServiceAccount>::namespaced(api.clone(), namespace),
        Api::<Secret>::namespaced(api.clone(), namespace),
    );
    apply(&Api::<Namespace>::all(api.clone()), namespace, json!({})).await?;
    apply(
        &accounts,
        REVIEWER,
        json!({ "automountServiceAccountToken": false }),
    )
    .await?;
    let rule = json!({ "apiGroups": ["authentication.k8s.io"], "resources": ["tokenreviews"], "verbs": ["create"] });
    apply(
        &Api::<ClusterRole>::all(api.clone()),
        name,
        json!({ "rules": [rule] }),
    )
    .await?;
    let binding = json!({
        "roleRef": { "apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name },
        "subjects": [{ "kind": "ServiceAccount", "name": REVIEWER, "namespace": namespace }],
    });
    apply(&Api::<ClusterRoleBinding>::all(api.clone()), name, binding).await?;

    // Only a token of this kind does not expire.
    let metadata = json!({ "name": REVIEWER, "annotations": { "kubernetes.io/service-account.name": REVIEWER } });
    apply(
        &secrets,
        REVIEWER,
        json!({ "type": "kubernetes.io/service-account-token", "metadata": metadata }),
    )
    .await?;
    let started = Instant::now();
    let (token, own_ca) = loop {
        let mut data = call(secrets.get(REVIEWER)).await?.data.unwrap_or_default();
        if let Some(token) = data.remove("token") {
            break (
                token.0.into(),
                String::from_utf8(data.remove("ca.crt").unwrap_or_default().0)?,
            );
        }
        ensure!(
            started.elapsed() < TOKEN_WAIT,
            "the Secret {namespace}/{REVIEWER} has got no token. Check the controller manager"
        );
        tokio::time::sleep(Duration::from_millis(200)).await;
    };
    let spec = TokenRequestSpec {
        audiences: vec![POD_TOKEN_AUDIENCE.into()],
        expiration_seconds: Some(600),
        bound_object_ref: None,
    };
    let probe = call(accounts.create_token_request(
        REVIEWER,
        &PostParams::default(),
        &TokenRequest {
            spec,
            ..Default::default()
        },
    ))
    .await?;
    Ok(Reviewer {
        api_server,
        ca_pem: cluster
            .config
            .root_cert
            .iter()
            .flatten()
            .map(|der| certificate_as_pem(der))
            .chain([own_ca])
            .collect(),
        account: Workload::new(namespace, REVIEWER)?,
        token,
        probe: probe
            .status
            .context("the API server issued no token")?
            .token
            .into(),
    })
}

async fn apply<K>(api: &Api<K>, name: &str, mut object: Value) -> Result<()>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + std::fmt::Debug,
{
    if let Some(fields) = object.as_object_mut() {
        fields.extend([
            ("apiVersion".into(), json!(K::api_version(&()))),
            ("kind".into(), json!(K::kind(&()))),
        ]);
        fields.entry("metadata").or_insert(json!({ "name": name }));
    }
    let applied = call(api.patch(
        name,
        &PatchParams::apply("cloudtaser-cli").force(),
        &Patch::Apply(object),
    ))
    .await;
    applied
        .map(drop)
        .with_context(|| format!("cannot write the {} {name}", K::kind(&())))
}
