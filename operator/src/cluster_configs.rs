//! Copies each `ClusterCloudTaserConfig` into the namespaces that it selects.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cloudtaser_kube_api::cluster_config::{ClusterCloudTaserConfig, ClusterConfigStatus, READY};
use cloudtaser_kube_api::config::CloudTaserConfig;
use cloudtaser_kube_api::{CallError, call, condition, list_in_pages};
use cloudtaser_protocol::wire::DirectStore;
use futures::stream::{self, BoxStream, StreamExt};
use k8s_openapi::api::core::v1::Namespace;
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams, Preconditions};
use kube::core::{PartialObjectMeta, Selector, SelectorExt};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

/// A burst of changes makes one round.
const GATHER: Duration = Duration::from_millis(300);
const RETRY: Duration = Duration::from_secs(10);
/// The keys that were given, so that one which is no longer given is told from another tool's.
const GIVEN_KEYS: &str = "api.cloudtaser.io/copied-keys";

type Labels = BTreeMap<String, String>;

pub async fn run(api: Client, direct: Option<DirectStore>) {
    let changed = Notify::new();
    let all = [
        changes::<ClusterCloudTaserConfig>(&api),
        changes::<CloudTaserConfig>(&api),
        changes::<Namespace>(&api),
    ];
    let notice = async {
        let mut all = stream::select_all(all);
        while all.next().await.is_some() {
            changed.notify_one();
        }
    };
    let keep_up = async {
        let mut pause = Duration::MAX;
        loop {
            _ = timeout(pause, changed.notified()).await;
            sleep(GATHER).await;
            let done = round(&api, direct.as_ref())
                .await
                .inspect_err(|error| tracing::warn!("cannot copy cluster-wide configs: {error}"));
            pause = if done.is_ok_and(|done| done) {
                Duration::MAX
            } else {
                RETRY
            };
        }
    };
    tokio::join!(notice, keep_up);
}

fn changes<K>(api: &Client) -> BoxStream<'static, ()>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + std::fmt::Debug + Send + 'static,
{
    watcher(
        Api::<PartialObjectMeta<K>>::all(api.clone()),
        watcher::Config::default(),
    )
    .default_backoff()
    .map(drop)
    .boxed()
}

/// Returns whether nothing is left to try again.
async fn round(api: &Client, direct: Option<&DirectStore>) -> Result<bool, CallError> {
    let sources = Api::<ClusterCloudTaserConfig>::all(api.clone());
    let all = list_in_pages(&sources, ListParams::default(), Some).await?;
    if all.is_empty() {
        return Ok(true);
    }
    let staying = |it: Namespace| {
        it.meta()
            .deletion_timestamp
            .is_none()
            .then(|| (it.name_any(), it.labels().clone()))
    };
    let namespaces = list_in_pages(&Api::all(api.clone()), ListParams::default(), staying).await?;
    let mut is_done = true;
    for mut source in all
        .into_iter()
        .filter(|source| source.meta().deletion_timestamp.is_none())
    {
        let (status, has_faults) = spread(api, &source, &namespaces, direct).await?;
        is_done &= !has_faults;
        if source.status.replace(status.clone()) != Some(status) {
            is_done &=
                call(sources.replace_status(&source.name_any(), &PostParams::default(), &source))
                    .await
                    .is_ok();
        }
    }
    Ok(is_done)
}

async fn spread(
    api: &Client,
    source: &ClusterCloudTaserConfig,
    namespaces: &[(String, Labels)],
    direct: Option<&DirectStore>,
) -> Result<(ClusterConfigStatus, bool), CallError> {
    let (spec, before) = (&source.spec, source.status.clone().unwrap_or_default());
    let ready = |holds, why| {
        vec![condition(
            READY,
            holds,
            why,
            &source.metadata,
            &before.conditions,
        )]
    };
    let selector = Selector::try_from(spec.namespace_selector.clone())
        .map_err(|it| format!("spec.namespaceSelector: {it}"));
    let store = direct
        .zip(spec.template.vault_address.as_ref())
        .map_or(Ok(""), |(direct, named)| direct.choose(named));
    let selector = match spec
        .template
        .check()
        .and(store)
        .map_err(|it| it.0.replacen("spec.", "spec.template.", 1))
        .and(selector)
    {
        Ok(selector) => selector,
        Err(mistake) => {
            return Ok((
                ClusterConfigStatus {
                    conditions: ready(false, ("Invalid", mistake)),
                    ..before.clone()
                },
                false,
            ));
        }
    };
    let namesakes = ListParams::default().fields(&format!("metadata.name={}", source.name_any()));
    let by_namespace = |config: CloudTaserConfig| Some((config.namespace()?, config));
    let mut present =
        BTreeMap::from_iter(list_in_pages(&Api::all(api.clone()), namesakes, by_namespace).await?);

    let (had_one, mut status, mut fault) = (
        BTreeSet::from_iter(&before.namespaces),
        ClusterConfigStatus::default(),
        None,
    );
    for (namespace, labels) in namespaces {
        let (configs, matches) = (
            Api::<CloudTaserConfig>::namespaced(api.clone(), namespace),
            selector.matches(labels),
        );
        let (name, options) = (source.name_any(), PostParams::default());
        let is_listed = match present.remove(namespace) {
            Some(other)
                if !other
                    .owner_references()
                    .iter()
                    .any(|owner| Some(&owner.uid) == source.meta().uid.as_ref()) =>
            {
                status.conflicts.extend(matches.then(|| namespace.clone()));
                Ok(false)
            }
            Some(_) if !spec.sync => Ok(true),
            Some(copy) if !matches => {
                let only_this = DeleteParams::default().preconditions(Preconditions {
                    uid: copy.uid(),
                    resource_version: None,
                });
                call(configs.delete(&name, &only_this)).await.map(|_| false)
            }
            Some(copy) => match up_to_date(copy.clone(), source) {
                wanted if wanted.metadata == copy.metadata && wanted.spec == copy.spec => Ok(true),
                wanted => call(configs.replace(&name, &options, &wanted))
                    .await
                    .map(|_| true),
            },
            None if !spec.sync && had_one.contains(namespace) => Ok(true),
            None if matches => {
                let owner_references = source.controller_owner_ref(&()).map(|owner| vec![owner]);
                let metadata = ObjectMeta {
                    name: Some(name),
                    owner_references,
                    ..ObjectMeta::default()
                };
                let copy = CloudTaserConfig {
                    metadata,
                    spec: Default::default(),
                    status: None,
                };
                call(configs.create(&options, &up_to_date(copy, source)))
                    .await
                    .map(|_| true)
            }
            None => Ok(false),
        };
        match is_listed {
            Ok(is_listed) => status
                .namespaces
                .extend(is_listed.then(|| namespace.clone())),
            Err(error) => {
                _ = fault.get_or_insert(format!("cannot write the copy in {namespace}: {error}"))
            }
        }
    }
    status.conditions = match (fault.clone(), status.conflicts.first()) {
        (Some(fault), _) => ready(false, ("WriteFailed", fault)),
        (None, Some(first)) => ready(
            false,
            (
                "Conflict",
                format!(
                    "{first} has another config of this name. See status.conflicts, and rename one."
                ),
            ),
        ),
        (None, None) => ready(
            true,
            (
                "Copied",
                format!("Namespaces with a copy: {}.", status.namespaces.len()),
            ),
        ),
    };
    Ok((status, fault.is_some()))
}

/// Labels and annotations of other tools stay.
fn up_to_date(mut copy: CloudTaserConfig, source: &ClusterCloudTaserConfig) -> CloudTaserConfig {
    let spec = &source.spec;
    let given_before = copy
        .annotations()
        .get(GIVEN_KEYS)
        .and_then(|keys| serde_json::from_str(keys).ok());
    let [old_labels, old_annotations]: [BTreeSet<String>; 2] = given_before.unwrap_or_default();
    let merged = |present: &Labels, old: BTreeSet<String>, given: &Labels| {
        let others = present
            .clone()
            .into_iter()
            .filter(|(key, _)| !old.contains(key));
        Some(Labels::from_iter(others.chain(given.clone()))).filter(|all| !all.is_empty())
    };
    copy.metadata.labels = merged(copy.labels(), old_labels, &spec.labels);
    copy.metadata.annotations = merged(copy.annotations(), old_annotations, &spec.annotations);
    let given = [&spec.labels, &spec.annotations].map(|all| Vec::from_iter(all.keys()));
    copy.annotations_mut()
        .insert(GIVEN_KEYS.into(), serde_json::json!(given).to_string());
    CloudTaserConfig {
        spec: spec.template.clone(),
        ..copy
    }
}
