//! Reads the revisions that Helm keeps in Secrets. They have each value that a chart was given or made, and they have the
//! hooks, whose pods do not exist between two upgrades.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use anyhow::{Context, Result};
use cloudtaser_host::note;
use cloudtaser_kube_api::list_in_pages;
use cloudtaser_protocol::Label;
use data_encoding::BASE64;
use flate2::read::GzDecoder;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{DynamicObject, ListParams};
use kube::{Api, Client, ResourceExt};
use serde::Deserialize;
use serde_json::Value;
use tracing::debug;

use super::namespace_objects::read_each;
use crate::plan;
use crate::target::workloads::{Kind, Workload};

/// A revision is at most 1 MiB once it is compressed.
const MAX_BYTES: u64 = 64 << 20;
/// A shorter value counts only as a whole, or a user name would be found everywhere.
const MIN_BYTES_OF_A_PART: usize = 8;

/// It holds values, so it cannot be printed, and the allocator wipes it.
pub struct Revision {
    /// That of its Secret.
    name: String,
    is_deployed: bool,
    hooks: Vec<String>,
    /// Each text among the values that it was given, and each value of the Secrets that it made.
    values: Vec<Vec<u8>>,
}

#[derive(Deserialize)]
struct Release {
    #[serde(default)]
    config: Value,
    #[serde(default)]
    manifest: String,
    hooks: Option<Vec<Hook>>,
}

#[derive(Deserialize)]
struct Hook {
    manifest: String,
}

pub async fn read(client: &Client, namespace: &Label) -> Result<Vec<Revision>> {
    let secrets = Api::<Secret>::namespaced(client.clone(), namespace.as_str());
    let of_helm = ListParams::default().fields("type=helm.sh/release.v1");
    let keep = |secret: Secret| {
        let revision = Revision::of(&secret);
        if revision.is_none() {
            note!(
                "Warning: Helm's {namespace}/{} is unreadable, so it may hold any value.",
                secret.name_any()
            );
        }
        revision
    };
    match list_in_pages(&secrets, of_helm, keep).await {
        Err(error) if error.status == Some(403) => {
            note!(
                "Warning: the Secrets in {namespace} cannot be listed, so Helm's history and hooks are not searched."
            );
            Ok(Vec::new())
        }
        listed => listed.context("cannot list Helm's releases"),
    }
}

pub fn hooks(revisions: &[Revision], namespace: &Label) -> Vec<Workload> {
    let deployed = revisions.iter().filter(|revision| revision.is_deployed);
    let as_workload = |manifest: &String| {
        let mut object: DynamicObject = serde_json::from_value(parse_yaml(manifest)?)
            // The error can quote the hook, which can hold a value.
            .inspect_err(|_| debug!("a hook of a Helm release is no Kubernetes object"))
            .ok()?;
        let kind = Kind::from_name(&object.types.as_ref()?.kind)?;
        object
            .metadata
            .namespace
            .get_or_insert_with(|| namespace.to_string());
        Workload::from_object(kind, object).filter(|hook| hook.namespace == *namespace)
    };
    deployed
        .flat_map(|revision| &revision.hooks)
        .filter_map(as_workload)
        .collect()
}

/// Sets each Secret's `helm_history`.
pub async fn note_survivors(
    client: &Client,
    namespace: &Label,
    revisions: &[Revision],
    secrets: &mut BTreeMap<String, plan::Secret>,
) -> Result<()> {
    if revisions.is_empty() {
        return Ok(());
    }
    let holders_of = |secret: Secret| {
        let holders = revisions
            .iter()
            .filter(|revision| revision.has_a_value_of(&secret));
        BTreeSet::from_iter(holders.map(|revision| revision.name.clone()))
    };
    for (name, holders) in read_each(
        client,
        namespace,
        secrets.keys().cloned().collect(),
        holders_of,
    )
    .await?
    {
        if let Some(secret) = secrets.get_mut(&name) {
            secret.helm_history = holders;
        }
    }
    Ok(())
}

impl Revision {
    /// Helm stores JSON, compressed, in base64.
    fn of(secret: &Secret) -> Option<Self> {
        let compressed = BASE64
            .decode(&secret.data.as_ref()?.get("release")?.0)
            .ok()?;
        let mut json = Vec::new();
        GzDecoder::new(compressed.as_slice())
            .take(MAX_BYTES)
            .read_to_end(&mut json)
            .ok()?;
        let release: Release = serde_json::from_slice(&json).ok()?;
        let hooks = Vec::from_iter(
            release
                .hooks
                .into_iter()
                .flatten()
                .map(|hook| hook.manifest),
        );

        let mut values = Vec::new();
        collect_texts(&release.config, &mut values);
        let documents = release
            .manifest
            .split("\n---")
            .chain(hooks.iter().map(String::as_str));
        for document in documents
            .filter(|document| document.contains("Secret"))
            .filter_map(parse_yaml)
        {
            if document.get("kind").is_some_and(|kind| kind == "Secret") {
                collect_texts(
                    document.get("stringData").unwrap_or(&Value::Null),
                    &mut values,
                );
                let mut encoded = Vec::new();
                collect_texts(document.get("data").unwrap_or(&Value::Null), &mut encoded);
                values.extend(
                    encoded
                        .iter()
                        .filter_map(|text| BASE64.decode(text.trim_ascii()).ok()),
                );
            }
        }
        Some(Self {
            name: secret.name_any(),
            is_deployed: secret
                .labels()
                .get("status")
                .is_some_and(|status| status == "deployed"),
            hooks,
            values,
        })
    }

    fn has_a_value_of(&self, secret: &Secret) -> bool {
        let mut wanted = secret
            .data
            .iter()
            .flatten()
            .map(|(_, value)| value.0.as_slice());
        wanted.any(|wanted| self.values.iter().any(|kept| holds(kept, wanted)))
    }
}

fn holds(kept: &[u8], wanted: &[u8]) -> bool {
    if wanted.len() < MIN_BYTES_OF_A_PART {
        return !wanted.is_empty() && kept == wanted;
    }
    kept.windows(wanted.len()).any(|window| window == wanted)
}

/// The parsers limit how deep a value nests, and so this recursion.
fn collect_texts(value: &Value, texts: &mut Vec<Vec<u8>>) {
    match value {
        Value::String(text) => texts.push(text.clone().into_bytes()),
        Value::Array(entries) => entries.iter().for_each(|entry| collect_texts(entry, texts)),
        Value::Object(members) => members
            .values()
            .for_each(|member| collect_texts(member, texts)),
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

/// Helm's parser takes a repeated key, which some charts have. The error could quote a value.
fn parse_yaml(document: &str) -> Option<Value> {
    let options =
        serde_saphyr::options! { duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins };
    let parsed = serde_saphyr::from_str_with_options(document, options).ok();
    if parsed.is_none() {
        debug!("a document of a Helm release is unreadable");
    }
    parsed
}
