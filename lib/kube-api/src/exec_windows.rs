//! The workloads of a namespace that people may enter for a time.
//!
//! They are listed in an annotation of the namespace, so opening one takes the same right as opening all of them.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::jiff::Timestamp;
use kube::{Api, Client};
use serde::{Deserialize, Serialize};

use crate::pod::workload_name;
use crate::{CallError, call};

pub const ANNOTATION: &str = "cloudtaser.io/exec-windows";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct ExecWindows {
    version: u32,
    /// By names such as `deployment/web`.
    pub workloads: BTreeMap<String, Window>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Window {
    pub until: Timestamp,
    /// Whether a command may also get the container's secrets.
    #[serde(default)]
    pub secrets: bool,
}

impl ExecWindows {
    /// Only those that are open at `now`. An annotation that cannot be read opens nothing.
    pub fn of(namespace: &ObjectMeta, now: Timestamp) -> Self {
        let text = namespace
            .annotations
            .as_ref()
            .and_then(|annotations| annotations.get(ANNOTATION));
        let mut workloads = match text.map(|text| serde_json::from_str(text)) {
            Some(Ok(Self {
                version: VERSION,
                workloads,
            })) => workloads,
            Some(_) => {
                tracing::debug!(
                    namespace = namespace.name,
                    "the annotation {ANNOTATION} cannot be read"
                );
                BTreeMap::new()
            }
            None => BTreeMap::new(),
        };
        workloads.retain(|_, window| now < window.until);
        Self {
            version: VERSION,
            workloads,
        }
    }

    /// The window of the pod's workload and that of the pod itself count together.
    pub fn for_pod(&self, pod: &ObjectMeta) -> Option<Window> {
        let names = [
            workload_name(pod),
            format!("pod/{}", pod.name.as_deref().unwrap_or_default()),
        ];
        let windows = names.iter().filter_map(|name| self.workloads.get(name));
        windows.max_by_key(|window| window.secrets).copied()
    }
}

pub async fn open_window(
    api: &Client,
    namespace: &str,
    pod: &ObjectMeta,
) -> Result<Option<Window>, CallError> {
    let found = call(Api::<Namespace>::all(api.clone()).get_metadata(namespace)).await?;
    Ok(ExecWindows::of(&found.metadata, Timestamp::now()).for_pod(pod))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_window_opens_one_workload_until_its_time() {
        let windows = json!({ "version": 1, "workloads": { "statefulset/db": { "until": "2026-01-01T00:00:00Z" } } });
        let is_open = |annotation: String, owner: &str, now: &str| {
            let namespace =
                serde_json::from_value(json!({ "annotations": { ANNOTATION: annotation } }))
                    .unwrap();
            let owner = json!({ "apiVersion": "apps/v1", "kind": "StatefulSet", "name": owner, "uid": "1", "controller": true });
            let pod = serde_json::from_value(json!({ "name": "db-0", "ownerReferences": [owner] }))
                .unwrap();
            ExecWindows::of(&namespace, now.parse().unwrap())
                .for_pod(&pod)
                .is_some()
        };
        assert!(is_open(windows.to_string(), "db", "2025-12-31T23:59:59Z"));
        assert!(!is_open(windows.to_string(), "db", "2026-01-01T00:00:00Z"));
        assert!(!is_open(
            windows.to_string(),
            "other",
            "2025-12-31T23:59:59Z"
        ));
        assert!(!is_open("true".into(), "db", "2025-12-31T23:59:59Z"));
    }
}
