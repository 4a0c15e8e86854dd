//! Finds the credentials that fit an image: in the pod's pull secrets, its service account's, and the operator's own.

use std::collections::BTreeMap;
use std::fmt;

use cloudtaser_docker_config::{CONFIG_KEY, DockerConfig, ImageName, Unusable};
use cloudtaser_kube_api::call;
use cloudtaser_kube_api::is_url_safe_name;
use cloudtaser_protocol::{Label, Secret};
use futures::future::join_all;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{self as core, PodSpec, ServiceAccount};
use kube::{Api, Client};

use crate::settings::Registries;

const MAX_PULL_SECRETS: usize = 32;
const MAX_CREDENTIALS: usize = 32;

/// `user:password`.
#[derive(Clone, PartialEq)]
pub struct Credential(pub Secret);

pub struct PullSecrets {
    api: Client,
    operators_secret: Option<SecretName>,
    reads_pods_secrets: bool,
}

#[derive(Default)]
pub struct FoundCredentials {
    /// These are in the order in which to try them.
    pub credentials: Vec<Credential>,
    /// Says which pull secrets could not be used, for the message if no credential works.
    pub notes: String,
}

#[derive(Clone, PartialEq)]
struct SecretName {
    namespace: String,
    name: String,
}

#[derive(Debug)]
enum UnusableSecret {
    Unreadable,
    Missing,
    Content(Unusable),
}

impl PullSecrets {
    pub fn new(api: Client, operators_namespace: &Label, settings: &Registries) -> Self {
        let operators_secret = match settings.credentials_secret.as_str() {
            "" => None,
            name => Some(SecretName {
                namespace: operators_namespace.to_string(),
                name: name.into(),
            }),
        };
        Self {
            api,
            operators_secret,
            reads_pods_secrets: settings.read_pull_secrets,
        }
    }

    pub async fn credentials_for(
        &self,
        image: &ImageName,
        namespace: &str,
        pod: &PodSpec,
    ) -> FoundCredentials {
        let mut secrets = Vec::new();
        if self.reads_pods_secrets {
            let account = self.read_service_account(namespace, pod).await;
            secrets = pull_secrets_of(namespace, pod, &account);
        }
        secrets.extend(self.operators_secret.clone());

        let reads: Vec<_> = secrets.iter().map(|secret| self.read(secret)).collect();
        let contents = join_all(reads).await;
        let mut found = FoundCredentials::default();
        for (secret, content) in secrets.iter().zip(contents) {
            match content.and_then(|config| fitting_credentials(&config, image)) {
                Ok(credentials) => found.credentials.extend(credentials),
                Err(why) => found.notes += &format!("; the pull secret {} {why}", secret.name),
            }
        }
        found.credentials.dedup();
        found.credentials.truncate(MAX_CREDENTIALS);
        found
    }

    /// An account that cannot be read counts as one without pull secrets.
    async fn read_service_account(&self, namespace: &str, pod: &PodSpec) -> ServiceAccount {
        let name = pod.service_account_name.as_deref().unwrap_or("default");
        let accounts = Api::<ServiceAccount>::namespaced(self.api.clone(), namespace);
        match call(accounts.get(name)).await {
            Ok(account) => account,
            Err(error) => {
                tracing::debug!(
                    namespace,
                    status = error.status,
                    "cannot read a pod's service account"
                );
                ServiceAccount::default()
            }
        }
    }

    async fn read(
        &self,
        SecretName { namespace, name }: &SecretName,
    ) -> Result<DockerConfig, UnusableSecret> {
        let secrets = Api::<core::Secret>::namespaced(self.api.clone(), namespace);
        match call(secrets.get_opt(name)).await {
            Ok(Some(secret)) => {
                parse_config(&secret.data.unwrap_or_default()).map_err(UnusableSecret::Content)
            }
            Ok(None) => Err(UnusableSecret::Missing),
            Err(error) => {
                // Only the status is logged, since the message of a parse error can quote the Secret.
                tracing::debug!(
                    namespace,
                    name,
                    status = error.status,
                    "cannot read a pull secret"
                );
                Err(UnusableSecret::Unreadable)
            }
        }
    }
}

/// Kubernetes copies the account's pull secrets into a pod only if the pod has none of its own, so both are listed.
fn pull_secrets_of(namespace: &str, pod: &PodSpec, account: &ServiceAccount) -> Vec<SecretName> {
    let lists = pod
        .image_pull_secrets
        .iter()
        .chain(&account.image_pull_secrets);
    let mut secrets = Vec::new();
    for reference in lists.flatten().take(MAX_PULL_SECRETS) {
        let secret = SecretName {
            namespace: namespace.into(),
            name: reference.name.clone(),
        };
        // The API server does not check these names, and each becomes part of a URL.
        if is_url_safe_name(&secret.name) && !secrets.contains(&secret) {
            secrets.push(secret);
        }
    }
    secrets
}

fn parse_config(data: &BTreeMap<String, ByteString>) -> Result<DockerConfig, Unusable> {
    match (data.get(CONFIG_KEY), data.get(".dockercfg")) {
        (Some(config), _) => DockerConfig::parse(&config.0),
        (None, Some(entries)) => DockerConfig::parse_entries(&entries.0),
        (None, None) => Err(Unusable::Malformed),
    }
}

fn fitting_credentials(
    config: &DockerConfig,
    image: &ImageName,
) -> Result<Vec<Credential>, UnusableSecret> {
    let fitting = config
        .credentials_for(image)
        .map_err(UnusableSecret::Content)?;
    let joined = fitting
        .iter()
        .map(|found| [found.username.expose(), b":", found.password.expose()].concat());
    Ok(joined.map(|bytes| Credential(bytes.into())).collect())
}

/// Each text ends the sentence "the pull secret NAME …".
impl fmt::Display for UnusableSecret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unreadable => formatter.write_str("cannot be read"),
            Self::Missing => formatter.write_str("does not exist"),
            Self::Content(why) => why.fmt(formatter),
        }
    }
}

#[cfg(test)]
mod tests {
    use data_encoding::BASE64_MIME;
    use serde_json::{Value, from_value, json};

    use super::*;

    fn credentials_in(key: &str, content: Value) -> Vec<String> {
        let data = [(key.to_owned(), ByteString(content.to_string().into_bytes()))].into();
        let image = ImageName::parse("reg.example/team/app").unwrap();
        fitting_credentials(&parse_config(&data).unwrap(), &image)
            .unwrap()
            .iter()
            .map(|credential| credential.0.expose_text().unwrap().to_owned())
            .collect()
    }

    #[test]
    fn both_formats_give_the_fitting_credentials_with_the_narrowest_first() {
        let entries = json!({
            "reg.example": { "auth": BASE64_MIME.encode(b"wide:1") },
            "reg.example/team": { "auth": "", "username": "narrow", "password": "2" },
            "other.example": { "username": "other", "password": "3" },
        });
        let expected = ["narrow:2", "wide:1"];
        assert_eq!(
            credentials_in(".dockerconfigjson", json!({ "auths": entries })),
            expected
        );
        assert_eq!(credentials_in(".dockercfg", entries), expected);
    }

    #[test]
    fn the_pods_pull_secrets_come_first_and_each_valid_name_is_read_once() {
        let pod = json!({ "containers": [], "imagePullSecrets": [{ "name": "own" }, { "name": "../other" }] });
        let account = json!({ "imagePullSecrets": [{ "name": "shared" }, { "name": "own" }] });
        let secrets = pull_secrets_of(
            "shop",
            &from_value(pod).unwrap(),
            &from_value(account).unwrap(),
        );
        let names: Vec<_> = secrets.iter().map(|secret| secret.name.as_str()).collect();
        assert_eq!(names, ["own", "shared"]);
    }
}
