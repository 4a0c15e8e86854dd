//! Learns an image's entrypoint from its image registry.
//!
//! A pod's author chooses the image registry, so nothing that it sends is trusted. `oci-client` supplies the formats:
//! indexes, manifests, configurations, tokens and media types. It does not make the requests or parse the names, and
//! `client`, `challenge` and `ImageName` each say why.

mod cache;
mod challenge;
mod client;
mod credentials;
mod documents;
mod image;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use cloudtaser_docker_config::ImageName;
use cloudtaser_protocol::Label;
use k8s_openapi::api::core::v1::PodSpec;

use self::cache::{Cache, CacheKey};
use self::client::{LookupError, Repository};
use self::credentials::PullSecrets;
use self::documents::Command;
use self::image::{Image, Platforms, read_image};
use crate::settings::Registries;

/// An image to look up, and the pod that it is for.
pub struct Wanted<'a> {
    pub image: &'a str,
    pub namespace: &'a str,
    pub pod: &'a PodSpec,
    /// Whether the pod can be scheduled on `os/architecture`.
    pub allows: &'a (dyn Fn(&str) -> bool + Sync),
    /// The platforms that have a wrapper.
    pub preferred: &'a [String],
}

pub struct Inspected {
    /// The image's name with the digest that was read, so that the pod runs that very image.
    pub pinned: String,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub stop_signal: Option<i32>,
    pub warning: Option<String>,
}

pub struct Images {
    http: reqwest::Client,
    mirrors: BTreeMap<String, String>,
    pull_secrets: PullSecrets,
    cache: Cache,
}

struct Found {
    image: Arc<Image>,
    warning: Option<String>,
}

impl Images {
    pub fn new(api: kube::Client, namespace: &Label, settings: &Registries) -> Result<Self> {
        Ok(Self {
            http: client::http_client(&settings.ca_cert)?,
            mirrors: settings.mirrors.clone(),
            pull_secrets: PullSecrets::new(api, namespace, settings),
            cache: Cache::default(),
        })
    }

    pub async fn inspect(&self, wanted: &Wanted<'_>) -> Result<Inspected> {
        let name = ImageName::parse(wanted.image)?;
        let platforms = Platforms::new(wanted.allows, wanted.preferred);
        let key = CacheKey {
            namespace: wanted.namespace.into(),
            image: wanted.image.into(),
            platforms: platforms.with_wrapper.clone(),
        };
        let cached = self.cache.get(&key);
        let Found { image, mut warning } = self.find(&name, wanted, &platforms, cached).await?;
        self.cache.insert(key, image.clone());

        let command = common_command(&image)?;
        if !platforms.has_wrapper_for(&image) {
            warning = Some(format!(
                "{} is only for {}, and the wrapper only for {}. The pod will not start.",
                wanted.image,
                image.platform_list(),
                wanted.preferred.join(", ")
            ));
        }
        let pinned = match name.digest {
            Some(_) => wanted.image.to_owned(),
            None => format!("{}@{}", wanted.image, image.digest),
        };
        Ok(Inspected {
            pinned,
            entrypoint: command.effective_entrypoint(),
            cmd: command.cmd.clone().unwrap_or_default(),
            stop_signal: command.stop_signal,
            warning,
        })
    }

    /// Decides between the cached image and the image registry's answer.
    async fn find(
        &self,
        name: &ImageName,
        wanted: &Wanted<'_>,
        platforms: &Platforms<'_>,
        cached: Option<Arc<Image>>,
    ) -> Result<Found> {
        // A digest always names the same image.
        if name.digest.is_some()
            && let Some(image) = cached
        {
            tracing::debug!(image = wanted.image, "took an image from the cache");
            return Ok(Found {
                image,
                warning: None,
            });
        }
        let fetched = self.fetch(name, wanted, platforms, cached.as_ref()).await;
        match (fetched, cached) {
            (Ok(image), _) => Ok(Found {
                image,
                warning: None,
            }),
            // Nodes may well have the image, so an outage of the image registry need not stop its pods.
            (Err(LookupError::Unreachable(why)), Some(image)) => {
                tracing::debug!(
                    image = wanted.image,
                    "took an image from the cache, since its registry is down"
                );
                let warning = format!("{why}, so {} is taken as it was last seen.", wanted.image);
                Ok(Found {
                    image,
                    warning: Some(warning),
                })
            }
            (Err(error), _) => bail!(error),
        }
    }

    /// Tries each credential that fits, as the kubelet does, and then none.
    async fn fetch(
        &self,
        name: &ImageName,
        wanted: &Wanted<'_>,
        platforms: &Platforms<'_>,
        cached: Option<&Arc<Image>>,
    ) -> Result<Arc<Image>, LookupError> {
        let found = self
            .pull_secrets
            .credentials_for(name, wanted.namespace, wanted.pod)
            .await;
        let credential_count = found.credentials.len();
        for credential in found.credentials.into_iter().map(Some).chain([None]) {
            let is_anonymous = credential.is_none();
            let repository = Repository::new(&self.http, name, &self.mirrors, credential);
            match read_if_changed(repository, platforms, cached).await {
                Err(LookupError::Denied) => {
                    tracing::debug!(
                        image = wanted.image,
                        is_anonymous,
                        "the image registry denied a look-up"
                    );
                }
                outcome => return outcome,
            }
        }
        Err(LookupError::Other(anyhow!(
            "{} has no such image, or denies it (credentials tried: {credential_count}{})",
            name.registry,
            found.notes
        )))
    }
}

async fn read_if_changed(
    mut repository: Repository<'_>,
    platforms: &Platforms<'_>,
    cached: Option<&Arc<Image>>,
) -> Result<Arc<Image>, LookupError> {
    // Docker Hub counts a GET of a manifest against its rate limit, and not a HEAD.
    if let Some(cached) = cached
        && repository.current_digest().await?.as_ref() == Some(&cached.digest)
    {
        tracing::debug!(digest = cached.digest, "a tag still names the cached image");
        return Ok(cached.clone());
    }
    Ok(Arc::new(read_image(repository, platforms).await?))
}

/// The pod has no node yet, so every platform that it can run on must have the same command.
fn common_command(image: &Image) -> Result<&Command> {
    let mut commands = image.commands.values();
    let Some(first) = commands.next() else {
        bail!("it has no image for a platform that the pod can run on");
    };
    ensure!(
        commands.all(|other| other == first),
        "its entrypoint differs between {}, and the pod has no nodeSelector for kubernetes.io/arch",
        image.platform_list()
    );
    Ok(first)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn image_with(entrypoints: &[(&str, &str)]) -> Image {
        let commands = entrypoints.iter().map(|(platform, program)| {
            let command = Command {
                entrypoint: Some(vec![program.to_string()]),
                ..Command::default()
            };
            (platform.to_string(), command)
        });
        Image {
            digest: String::new(),
            commands: commands.collect(),
        }
    }

    #[test]
    fn the_platforms_must_agree_on_the_command() {
        let agreeing = image_with(&[("linux/amd64", "app"), ("linux/arm64", "app")]);
        assert_eq!(
            common_command(&agreeing).unwrap().effective_entrypoint(),
            ["app"]
        );
        let differing = image_with(&[("linux/amd64", "app"), ("linux/arm64", "other")]);
        let error = common_command(&differing).unwrap_err().to_string();
        assert!(error.contains("differs between linux/amd64, linux/arm64"));
        assert!(common_command(&image_with(&[])).is_err());
    }
}
