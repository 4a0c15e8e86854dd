//! The credentials that fit an image: the pod's pull secrets, its service account's, and the operator's own.

use std::collections::BTreeMap;

use cloudtaser_kube_api::call;
use cloudtaser_protocol::text::trim;
use cloudtaser_protocol::{Label, Secret};
use data_encoding::BASE64_MIME;
use futures::future::join_all;
use k8s_openapi::api::core::v1::{self as core, PodSpec, ServiceAccount};
use kube::{Api, Client};
use serde::Deserialize;

use super::name::ImageName;
use super::pattern::fits;
use crate::admission::is_name;
use crate::settings::Registries;

const MAX_PULL_SECRETS: usize = 32;

/// `user:password`.
#[derive(Clone, PartialEq)]
pub struct Credential(pub Secret);

pub struct Keyring {
    api: Client,
    /// The operator's own pull secret: its namespace and name.
    own: Option<(String, String)>,
    read_pull_secrets: bool,
}

#[derive(Deserialize)]
struct Entry {
    auth: Option<Secret>,
    username: Option<String>,
    password: Option<Secret>,
}

impl Keyring {
    pub fn new(api: Client, namespace: &Label, settings: &Registries) -> Self {
        let own = Some(settings.credentials_secret.clone()).filter(|name| !name.is_empty());
        Self {
            api,
            own: own.map(|name| (namespace.to_string(), name)),
            read_pull_secrets: settings.read_pull_secrets,
        }
    }

    /// Also returns notes on the pull secrets that could not be used, for the message if nothing works.
    pub async fn for_image(
        &self,
        image: &ImageName,
        namespace: &str,
        pod: &PodSpec,
    ) -> (Vec<Credential>, String) {
        let mut names = Vec::new();
        if self.read_pull_secrets {
            // Kubernetes copies the account's into a pod only if the pod has none of its own.
            let accounts = Api::<ServiceAccount>::namespaced(self.api.clone(), namespace);
            let account =
                call(accounts.get(pod.service_account_name.as_deref().unwrap_or("default")))
                    .await
                    .unwrap_or_default();
            for secret in pod
                .image_pull_secrets
                .iter()
                .chain(&account.image_pull_secrets)
                .flatten()
                .take(MAX_PULL_SECRETS)
            {
                let place = (namespace.to_owned(), secret.name.clone());
                // The API server does not check these names, and each becomes part of a URL.
                if !names.contains(&place) && is_name(&secret.name) {
                    names.push(place);
                }
            }
        }
        names.extend(self.own.clone());

        let (mut credentials, mut notes) = (Vec::new(), String::new());
        let reads: Vec<_> = names
            .iter()
            .map(|(namespace, name)| self.read(namespace, name))
            .collect();
        for (entries, (_, name)) in join_all(reads).await.into_iter().zip(&names) {
            match entries {
                Ok(entries) => {
                    // The longest of two patterns that fit comes first.
                    let fitting = entries
                        .into_iter()
                        .rev()
                        .filter(|(pattern, _)| fits(pattern, image));
                    credentials.extend(fitting.filter_map(|(_, entry)| entry.credential()));
                }
                Err(why) => notes += &format!("; the pull secret {name} {why}"),
            }
        }
        credentials.dedup();
        credentials.truncate(MAX_PULL_SECRETS);
        (credentials, notes)
    }

    async fn read(
        &self,
        namespace: &str,
        name: &str,
    ) -> Result<BTreeMap<String, Entry>, &'static str> {
        #[derive(Deserialize)]
        struct DockerConfig {
            auths: BTreeMap<String, Entry>,
        }

        let secret =
            call(Api::<core::Secret>::namespaced(self.api.clone(), namespace).get_opt(name)).await;
        let data = secret
            .map_err(|_| "cannot be read")?
            .ok_or("does not exist")?
            .data
            .unwrap_or_default();
        let text = |key| data.get(key).map(|bytes| String::from_utf8_lossy(&bytes.0));
        let entries = match (text(".dockerconfigjson"), text(".dockercfg")) {
            (Some(config), _) => serde_json::from_str(trim(&config))
                .map(|config: DockerConfig| config.auths)
                .ok(),
            (None, legacy) => legacy.and_then(|config| serde_json::from_str(trim(&config)).ok()),
        };
        entries.ok_or("is not a Docker configuration")
    }
}

impl Entry {
    fn credential(self) -> Option<Credential> {
        let pair = match self.auth.filter(|auth| !auth.expose().is_empty()) {
            Some(auth) => BASE64_MIME.decode(auth.expose()).ok()?,
            None => [self.username?.as_bytes(), b":", self.password?.expose()].concat(),
        };
        Some(Credential(pair.into()))
    }
}
