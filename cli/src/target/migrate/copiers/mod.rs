//! Converts the objects that copy a Secret from a store: External Secrets' and the Vault Secrets Operator's. The stand-in
//! then reads the same paths, and nothing is copied.

mod external_secrets;
mod vault_static_secrets;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use cloudtaser_kube_api::list_in_pages;
use cloudtaser_kube_api::stand_in::{KeySpec, StandInSpec};
use cloudtaser_protocol::Label;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::{Api, Client, ResourceExt};
use regex::Regex;
use serde_json::Value;
use tracing::debug;

use crate::plan;

/// These kinds name a Secret only to write it.
pub const KINDS: [&str; 3] = [
    "ExternalSecret",
    "ClusterExternalSecret",
    "VaultStaticSecret",
];

/// `secrets` is by name, and an error there says why that Secret has to stay.
pub async fn convert(
    client: &Client,
    namespace: &Label,
    secrets: &mut BTreeMap<String, Result<plan::Secret, String>>,
) -> Result<()> {
    for object in list(
        client,
        namespace,
        external_secrets::GROUP,
        external_secrets::VERSIONS,
        "ExternalSecret",
    )
    .await?
    {
        let target = text_at(&object.data, "/spec/target/name")
            .map_or_else(|| object.name_any(), String::from);
        if let Some(entry) = secrets.get_mut(&target)
            && let Ok(secret) = entry
        {
            let converted =
                external_secrets::convert(client, namespace, &object.data, &secret.keys).await;
            apply(
                entry,
                format!("externalsecret/{}", object.name_any()),
                converted,
            );
        }
    }
    for object in list(
        client,
        namespace,
        "secrets.hashicorp.com",
        &["v1beta1"],
        "VaultStaticSecret",
    )
    .await?
    {
        let target = text_at(&object.data, "/spec/destination/name").unwrap_or_default();
        if let Some(entry) = secrets.get_mut(target)
            && let Ok(secret) = entry
        {
            secret.keys.remove(vault_static_secrets::RAW_KEY);
            let converted = vault_static_secrets::convert(&object.data, &secret.keys);
            apply(
                entry,
                format!("vaultstaticsecret/{}", object.name_any()),
                converted.map(Some),
            );
        }
    }
    Ok(())
}

/// `converted` is `None` where the values come from another kind of store, and so are copied.
fn apply(
    entry: &mut Result<plan::Secret, String>,
    writer: String,
    converted: Result<Option<StandInSpec>>,
) {
    let Ok(secret) = entry else {
        return;
    };
    if let Err(why) = converted.and_then(|spec| use_paths(secret, spec)) {
        *entry = Err(format!("is written by {writer}, and {why:#}"));
        return;
    }
    secret.written_by = Some(writer);
}

fn use_paths(secret: &mut plan::Secret, spec: Option<StandInSpec>) -> Result<()> {
    if spec.is_none() {
        secret.note =
            Some("it comes from another kind of store, and the copy does not follow that".into());
        return Ok(());
    }
    secret.in_store = spec;
    secret.path = None;
    // The store has the newer values in any case.
    secret.revision = None;
    let stand_in = secret.stand_in()?;
    for key in &secret.keys {
        ensure!(
            stand_in.entry(key).is_some(),
            "its key {key} comes from elsewhere"
        );
    }
    Ok(())
}

/// A cluster that lacks the kind has none. `versions` has the newest first.
async fn list(
    client: &Client,
    namespace: &Label,
    group: &str,
    versions: &[&str],
    kind: &str,
) -> Result<Vec<DynamicObject>> {
    for version in versions {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        let api = Api::namespaced_with(client.clone(), namespace.as_str(), &resource);
        match list_in_pages(&api, ListParams::default(), Some).await {
            // A user without the right gets 403 whether or not the kind exists. Such a Secret is then copied.
            Err(error) if matches!(error.status, Some(403 | 404)) => {
                debug!(kind, version, status = error.status, "cannot list a kind")
            }
            listed => return listed.with_context(|| format!("cannot list the {kind}s")),
        }
    }
    Ok(Vec::new())
}

/// The name in a Go template that only prints one value. `reference` matches that, with the name in some group.
fn sole_reference(template: &str, reference: &str) -> Result<Option<String>> {
    let pattern = Regex::new(&format!(
        r"^\{{\{{-?\s*(?:{reference})\s*(?:\|\s*toString\s*)?-?\}}\}}$"
    ))?;
    let Some(groups) = pattern.captures(template) else {
        return Ok(None);
    };
    Ok(groups
        .iter()
        .skip(1)
        .flatten()
        .next()
        .map(|name| name.as_str().to_owned()))
}

fn key_at(path: &str, field: &str) -> KeySpec {
    KeySpec {
        path: Some(path.into()),
        field: Some(field.into()),
        ..KeySpec::default()
    }
}

/// Empty text counts as absent.
fn text_at<'a>(object: &'a Value, pointer: &str) -> Option<&'a str> {
    object
        .pointer(pointer)?
        .as_str()
        .filter(|text| !text.is_empty())
}

fn list_at<'a>(object: &'a Value, pointer: &str) -> &'a [Value] {
    object
        .pointer(pointer)
        .and_then(Value::as_array)
        .map(Vec::as_slice)
        .unwrap_or_default()
}
