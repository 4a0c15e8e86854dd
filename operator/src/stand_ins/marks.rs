//! Keeps a namespace's label and annotation [`STAND_INS`], and its annotation [`PULL_STAND_INS`]. By these the API server
//! knows, without the operator, which pods must not get a Secret.

use std::collections::BTreeMap;
use std::time::Duration;

use cloudtaser_kube_api::annotations::{ONLY_FOR_PULLS, STAND_INS};
use cloudtaser_kube_api::stand_in::CloudTaserSecret;
use cloudtaser_kube_api::{CallError, call};
use cloudtaser_protocol::node::PULL_STAND_INS;
use k8s_openapi::api::core::v1::Namespace;
use kube::api::{ObjectMeta, Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};
use tokio::time::Instant;

/// Admission sets the label a moment before the first stand-in is stored, so the label stays this long without one.
const LABEL_GRACE: Duration = Duration::from_secs(5);
/// All of an object's annotations may have 256 KiB.
const MAX_LIST_BYTES: usize = 192 * 1024;
const MAX_PULL_LIST_BYTES: usize = 16 * 1024;

#[derive(Default)]
pub struct Marks {
    /// Since when each labelled namespace has been seen with no stand-in.
    empty_since: BTreeMap<String, Instant>,
}

pub async fn label_namespace(api: &Client, namespace: &str, value: &str) -> Result<(), CallError> {
    patch(api, namespace, json!({ "labels": { STAND_INS: value } })).await
}

impl Marks {
    /// Returns the pause after which the label may go.
    pub async fn update(
        &mut self,
        api: &Client,
        namespace: &ObjectMeta,
        stand_ins: &BTreeMap<String, CloudTaserSecret>,
    ) -> Result<Option<Duration>, CallError> {
        let name = namespace.name.as_deref().unwrap_or_default();
        let present = |map: &Option<BTreeMap<String, String>>, key| map.as_ref()?.get(key).cloned();
        let mut label = present(&namespace.labels, STAND_INS);
        let all = Vec::from_iter(stand_ins.keys().map(String::as_str));
        let for_pulls = stand_ins
            .iter()
            .filter(|(_, stand_in)| stand_in.spec.is_for_pulls());
        let for_pulls = Vec::from_iter(for_pulls.map(|(name, _)| name.as_str()));
        let list = list_of(name, &all, MAX_LIST_BYTES);
        let pull_list = list_of(name, &for_pulls, MAX_PULL_LIST_BYTES);
        let mut pause = None;
        if !stand_ins.is_empty() {
            self.forget(name);
            label = Some(
                if for_pulls == all {
                    ONLY_FOR_PULLS
                } else {
                    "true"
                }
                .into(),
            );
        } else if label.is_some() {
            let since = self
                .empty_since
                .entry(name.into())
                .or_insert_with(Instant::now);
            pause = LABEL_GRACE.checked_sub(since.elapsed());
            if pause.is_none() {
                self.forget(name);
                label = None;
            }
        }
        if label != present(&namespace.labels, STAND_INS)
            || list != present(&namespace.annotations, STAND_INS)
            || pull_list != present(&namespace.annotations, PULL_STAND_INS)
        {
            tracing::debug!(
                namespace = name,
                stand_ins = stand_ins.len(),
                "updating a namespace's marks"
            );
            patch(
                api,
                name,
                json!({ "labels": { STAND_INS: label }, "annotations": { STAND_INS: list, PULL_STAND_INS: pull_list } }),
            )
            .await?;
        }
        Ok(pause)
    }

    pub fn forget(&mut self, namespace: &str) {
        self.empty_since.remove(namespace);
    }
}

fn list_of(namespace: &str, names: &[&str], max_bytes: usize) -> Option<String> {
    if names.is_empty() {
        return None;
    }
    let mut list = names.join(",");
    if list.len() > max_bytes {
        tracing::warn!(
            "{namespace} has more stand-ins than its annotation can list, so some are unguarded after an uninstall"
        );
        let end = list.get(..max_bytes).and_then(|start| start.rfind(','));
        list.truncate(end.unwrap_or(0));
    }
    Some(list)
}

async fn patch(api: &Client, namespace: &str, metadata: Value) -> Result<(), CallError> {
    let namespaces = Api::<Namespace>::all(api.clone());
    let patch = Patch::Merge(json!({ "metadata": metadata }));
    call(namespaces.patch_metadata(namespace, &PatchParams::default(), &patch)).await?;
    Ok(())
}
