//! Reads the objects of a namespace that a workload's change depends on. It looks at values only to see which are text
//! and which refer to the store, and keeps none.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use anyhow::{Context, Result, bail, ensure};
use cloudtaser_kube_api::config::{CloudTaserConfig, ConfigSpec};
use cloudtaser_kube_api::{call, is_url_safe_name};
use cloudtaser_protocol::Label;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tracing::debug;

use super::{references, store_reference};
use crate::plan;
use crate::target::workloads::Workload;

const READS_AT_ONCE: usize = 16;
/// These owners of a Secret only copy values from elsewhere, so the store can take their place.
const COPYING_OWNERS: [&str; 4] = [
    "ExternalSecret",
    "SealedSecret",
    "SopsSecret",
    "VaultStaticSecret",
];

#[derive(Default)]
pub struct NamespaceObjects {
    /// The Secrets that exist, each as the plan would list it, or why it has to stay.
    pub secrets: BTreeMap<String, Result<plan::Secret, String>>,
    pub config_maps: BTreeMap<String, ConfigMapKeys>,
    /// The `CloudTaserConfig` that a pod gets without naming it.
    pub default_config: Option<ConfigSpec>,
    /// The other injectors' paths, as a plan has corrected them.
    pub planned_paths: BTreeSet<String>,
}

pub struct ConfigMapKeys {
    pub keys: BTreeSet<String>,
    pub has_store_references: bool,
}

impl NamespaceObjects {
    /// Reads what these workloads name. Each Secret gets the path `path_prefix/NAMESPACE/NAME`.
    pub async fn load(
        client: &Client,
        namespace: &Label,
        workloads: &[Workload],
        path_prefix: &str,
    ) -> Result<Self> {
        let mut secret_names = BTreeSet::new();
        let mut config_map_names = BTreeSet::new();
        for workload in workloads {
            secret_names.extend(references::secrets_for_containers(&workload.pod));
            secret_names.extend(references::pull_secrets(&workload.pod));
            config_map_names.extend(references::config_maps(&workload.pod));
        }
        let as_entry = |secret: Secret| {
            plan_entry(&secret, namespace, path_prefix).map_err(|why| why.to_string())
        };

        let default_config = read_default_config(client, namespace).await?;
        let secrets = read_each(client, namespace, secret_names, as_entry).await?;
        let config_maps = read_each(client, namespace, config_map_names, ConfigMapKeys::of).await?;
        Ok(Self {
            secrets,
            config_maps,
            default_config,
            planned_paths: BTreeSet::new(),
        })
    }

    /// Returns `None` for an optional Secret that does not exist.
    pub fn secret(&self, name: &str, is_optional: Option<bool>) -> Result<Option<&plan::Secret>> {
        match self.secrets.get(name) {
            Some(Ok(secret)) => Ok(Some(secret)),
            Some(Err(why)) => bail!("its Secret {name} {why}"),
            None if is_optional == Some(true) => Ok(None),
            None => bail!("its Secret {name} does not exist"),
        }
    }
}

impl ConfigMapKeys {
    fn of(config_map: ConfigMap) -> Self {
        let data = config_map.data.unwrap_or_default();
        Self {
            has_store_references: data.values().any(|value| store_reference::refers(value)),
            keys: data.into_keys().collect(),
        }
    }
}

/// Returns `None` for a value that a variable could not hold. The store gets such a value in base64.
pub fn as_text(value: &[u8]) -> Option<&str> {
    match str::from_utf8(value) {
        Ok(text) if !text.contains('\0') => Some(text),
        _ => None,
    }
}

async fn read_default_config(client: &Client, namespace: &Label) -> Result<Option<ConfigSpec>> {
    let api = Api::<CloudTaserConfig>::namespaced(client.clone(), namespace.as_str());
    let configs = match call(api.list(&Default::default())).await {
        Ok(list) => list.items,
        Err(error) if error.status == Some(404) => {
            debug!("the cluster does not know CloudTaserConfigs, so none applies");
            return Ok(None);
        }
        Err(error) => return Err(error).context("cannot list the CloudTaserConfigs"),
    };
    Ok(CloudTaserConfig::choose(&configs, None).map(|config| config.spec.clone()))
}

/// Holds only what `keep` makes of each object, and leaves out those that do not exist.
pub async fn read_each<K, T>(
    client: &Client,
    namespace: &Label,
    names: BTreeSet<String>,
    keep: impl Fn(K) -> T,
) -> Result<BTreeMap<String, T>>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + DeserializeOwned
        + Debug,
{
    let api = Api::<K>::namespaced(client.clone(), namespace.as_str());
    // The API server does not check the name in a volume.
    let names = names.into_iter().filter(|name| is_url_safe_name(name));
    let read = async |name: String| {
        let found = call(api.get_opt(&name))
            .await
            .with_context(|| format!("cannot read the {} {namespace}/{name}", K::kind(&())))?;
        anyhow::Ok(found.map(|object| (name, keep(object))))
    };
    let found: Vec<_> = stream::iter(names)
        .map(read)
        .buffer_unordered(READS_AT_ONCE)
        .try_collect()
        .await?;
    Ok(found.into_iter().flatten().collect())
}

/// The Secret as the plan lists it. An error says why it has to stay, in words that follow the Secret's name.
fn plan_entry(secret: &Secret, namespace: &Label, path_prefix: &str) -> Result<plan::Secret> {
    ensure!(
        secret.type_.as_deref() != Some("kubernetes.io/service-account-token"),
        "is a token that the cluster issues"
    );
    ensure!(
        !secret
            .annotations()
            .contains_key("cert-manager.io/certificate-name"),
        "is renewed by cert-manager, so a copy would expire"
    );
    let mut keys = BTreeSet::new();
    let mut binary_keys = BTreeSet::new();
    for (key, value) in secret.data.iter().flatten() {
        keys.insert(key.clone());
        let Some(text) = as_text(&value.0) else {
            binary_keys.insert(key.clone());
            continue;
        };
        ensure!(
            !store_reference::refers(text),
            "holds references for Bank-Vaults. Put them into the pod's env"
        );
    }
    let written_by = match secret.owner_references().first() {
        None => None,
        Some(owner) if COPYING_OWNERS.contains(&owner.kind.as_str()) => {
            Some(format!("{}/{}", owner.kind.to_lowercase(), owner.name))
        }
        Some(owner) => bail!(
            "is written by the {} {}, and a copy would not follow",
            owner.kind,
            owner.name
        ),
    };
    let name = secret.name_any();
    Ok(plan::Secret {
        namespace: namespace.clone(),
        path: Some(format!("{path_prefix}/{namespace}/{name}")),
        name,
        revision: secret.resource_version(),
        keys,
        binary_keys,
        pull_secret: false,
        has_stand_in: false,
        allow_in_arguments: BTreeSet::new(),
        written_by,
        must_stay: BTreeSet::new(),
        helm_history: BTreeSet::new(),
        note: None,
        in_store: None,
    })
}

#[cfg(test)]
mod tests {
    use data_encoding::BASE64;
    use serde_json::json;

    use super::*;

    fn entry(owner_kind: Option<&str>, value: &[u8]) -> Result<plan::Secret> {
        let owner = owner_kind
            .map(|kind| [json!({ "apiVersion": "v1", "kind": kind, "name": "db", "uid": "1" })]);
        let secret = json!({
            "metadata": { "name": "db", "ownerReferences": owner },
            "data": { "key": BASE64.encode(value) },
        });
        plan_entry(
            &serde_json::from_value(secret)?,
            &"shop".parse()?,
            "kv/data",
        )
    }

    #[test]
    fn a_value_that_is_no_text_is_marked() {
        let text = entry(None, b"text").unwrap();
        assert_eq!(text.path.unwrap(), "kv/data/shop/db");
        assert!(text.binary_keys.is_empty());
        assert!(entry(None, b"a\0b").unwrap().binary_keys.contains("key"));
        assert!(entry(None, b"\xff").unwrap().binary_keys.contains("key"));
    }

    #[test]
    fn a_secret_stays_if_a_copy_of_it_would_be_wrong() {
        assert!(
            entry(Some("ExternalSecret"), b"text")
                .unwrap()
                .written_by
                .is_some()
        );
        assert!(entry(Some("PostgresCluster"), b"text").is_err());
        assert!(entry(None, b"vault:kv/data/db#key").is_err());
    }
}
