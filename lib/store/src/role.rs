//! A role of the JWT or the Kubernetes auth method, as it was read, to be changed and written back.

use std::collections::BTreeSet;

use cloudtaser_protocol::wildmatch;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::error::unless_absent;
use crate::{AUTH_MOUNT, Store, StoreError, Token};

/// What a role asks of a container, beside whose it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Demands {
    pub require_enforced: bool,
    /// Empty means any.
    pub images: Vec<String>,
}

impl Demands {
    pub fn are_met_by(&self, image: &str, is_enforced: bool) -> bool {
        let is_allowed =
            self.images.is_empty() || self.images.iter().any(|pattern| wildmatch(pattern, image));
        is_allowed && (is_enforced || !self.require_enforced)
    }

    /// Whether every container that meets `other` meets these.
    pub fn admit_all_of(&self, other: &Self) -> bool {
        let has_all_images = !other.images.is_empty()
            && other.images.iter().all(|image| self.images.contains(image));
        (self.images.is_empty() || has_all_images)
            && (other.require_enforced || !self.require_enforced)
    }
}

impl std::fmt::Display for Demands {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut parts = Vec::new();
        if self.require_enforced {
            parts.push("enforced".to_owned());
        }
        if !self.images.is_empty() {
            parts.push(format!("image {}", self.images.join(" or ")));
        }
        f.write_str(&parts.join(", "))
    }
}

/// All of its fields, since the store resets some of those that a write leaves out.
#[derive(Clone, Default, Deserialize)]
pub(crate) struct Role(Map<String, Value>);

impl Role {
    pub(crate) fn text(&self, field: &str) -> &str {
        self.0
            .get(field)
            .and_then(Value::as_str)
            .unwrap_or_default()
    }

    pub(crate) fn number(&self, field: &str) -> u64 {
        self.0
            .get(field)
            .and_then(Value::as_u64)
            .unwrap_or_default()
    }

    pub(crate) fn list(&self, field: &str) -> BTreeSet<String> {
        strings(self.0.get(field))
    }

    /// The values that a claim is bound to.
    pub(crate) fn claim(&self, name: &str) -> BTreeSet<String> {
        strings(
            self.0
                .get("bound_claims")
                .and_then(|claims| claims.get(name)),
        )
    }

    pub(crate) fn policies(&self) -> BTreeSet<String> {
        self.list("token_policies")
    }

    pub(crate) fn demands(&self) -> Demands {
        Demands {
            require_enforced: self.claim("enforced").iter().eq(["true"]),
            images: self.claim("image").into_iter().collect(),
        }
    }

    pub(crate) fn set(&mut self, field: &str, value: impl Serialize) {
        self.0.insert(field.to_owned(), json!(value));
    }

    pub(crate) fn add_to_list(&mut self, field: &str, items: impl IntoIterator<Item = String>) {
        let mut list = self.list(field);
        list.extend(items);
        self.set(field, list);
    }

    pub(crate) fn set_in_map(&mut self, field: &str, key: &str, value: impl Serialize) {
        let mut map = self
            .0
            .get(field)
            .and_then(Value::as_object)
            .cloned()
            .unwrap_or_default();
        map.insert(key.to_owned(), json!(value));
        self.set(field, map);
    }

    /// Adds enforcement if it is asked for, and replaces the images if any are given.
    pub(crate) fn demand(&mut self, demands: &Demands) {
        if demands.require_enforced {
            self.set_in_map("bound_claims", "enforced", "true");
        }
        if !demands.images.is_empty() {
            self.set_in_map("bound_claims", "image", &demands.images);
            self.set("bound_claims_type", "glob");
        }
    }

    /// Each is `NAMESPACE/SERVICE_ACCOUNT`, or a pattern with `*`.
    pub(crate) fn workloads(&self) -> Vec<String> {
        let accounts = self.list("bound_service_account_names");
        if !accounts.is_empty() {
            return pairs(&self.list("bound_service_account_namespaces"), &accounts);
        }
        let subjects = self.claim("sub");
        if !subjects.is_empty() {
            let without_cluster = |subject: &String| {
                subject
                    .split_once('/')
                    .map_or(subject.as_str(), |(_, rest)| rest)
                    .to_owned()
            };
            return subjects.iter().map(without_cluster).collect();
        }
        // A role that binds no subject admits whichever workloads pass its other claims.
        let [namespaces, accounts] =
            ["namespace", "service_account"].map(|name| match self.claim(name) {
                bound if bound.is_empty() => ["*".to_owned()].into(),
                bound => bound,
            });
        pairs(&namespaces, &accounts)
    }
}

fn strings(value: Option<&Value>) -> BTreeSet<String> {
    let text = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), String::from)
    };
    match value {
        None | Some(Value::Null) => BTreeSet::new(),
        Some(Value::Array(all)) => all.iter().map(text).collect(),
        Some(only) => [text(only)].into(),
    }
}

fn pairs(namespaces: &BTreeSet<String>, accounts: &BTreeSet<String>) -> Vec<String> {
    let mut pairs = Vec::new();
    for namespace in namespaces {
        pairs.extend(
            accounts
                .iter()
                .map(|account| format!("{namespace}/{account}")),
        );
    }
    pairs
}

pub(crate) fn role_path(store_role: &str) -> String {
    format!("auth/{AUTH_MOUNT}/role/{store_role}")
}

pub(crate) fn policy_of(store_role: &str) -> String {
    format!("cloudtaser.{store_role}")
}

impl Store {
    pub(crate) async fn read_role(
        &self,
        admin: &Token,
        path: &str,
    ) -> Result<Option<Role>, StoreError> {
        unless_absent(self.get(admin, path).await)
    }

    /// Roles have no check-and-set, so callers hold a lock.
    pub(crate) async fn write_role(
        &self,
        admin: &Token,
        path: &str,
        role: &Role,
    ) -> Result<(), StoreError> {
        self.post(admin, path, &json!(role.0)).await.map(drop)
    }
}
