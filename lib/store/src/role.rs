//! Reads, changes and writes a role of the JWT or the Kubernetes auth method.

use std::collections::BTreeSet;
use std::fmt;

use cloudtaser_protocol::image::grant_patterns;
use cloudtaser_protocol::wildmatch;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use vaultrs::api::auth::kubernetes::requests::{
    DeleteKubernetesRoleRequest, ReadKubernetesRoleRequest,
};
use vaultrs::api::auth::oidc::requests::{DeleteRoleRequest, ListRolesRequest, ReadRoleRequest};

use crate::client::Store;
use crate::error::{StoreError, none_if_not_found};
use crate::names::{AUTH_MOUNT, WORKLOAD_AUDIENCE};
use crate::request::{Request, Token};

/// A role with all its fields, since the store resets some of those that a write leaves out.
///
/// The role types of vaultrs would drop each field that they do not know. They also cannot bind a claim to a list of
/// values, and the one for reading a Kubernetes role lacks `audience`.
#[derive(Clone, Default, Deserialize)]
pub(crate) struct Role(Map<String, Value>);

pub(crate) enum RoleLocation {
    /// In the auth mount that trusts the Ports.
    Jwt {
        name: String,
    },
    Kubernetes {
        mount: String,
        name: String,
    },
}

/// What a role asks of a container, besides that it belongs to one of the role's workloads.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Demands {
    pub require_enforced: bool,
    /// Patterns of the allowed images. If there is none, every image is allowed.
    pub images: Vec<String>,
}

impl Store {
    pub(crate) async fn read_role(
        &self,
        admin: &Token,
        location: &RoleLocation,
    ) -> Result<Option<Role>, StoreError> {
        let mount = location.mount().to_owned();
        let name = location.name().to_owned();
        let request = match location {
            RoleLocation::Jwt { .. } => Request::typed(admin, ReadRoleRequest { mount, name })?,
            RoleLocation::Kubernetes { .. } => {
                Request::typed(admin, ReadKubernetesRoleRequest { mount, name })?
            }
        };
        none_if_not_found(self.read(request).await)
    }

    /// Roles have no check-and-set, so the caller holds a lock. [`Role`] says why this call is written by hand.
    pub(crate) async fn write_role(
        &self,
        admin: &Token,
        location: &RoleLocation,
        role: &Role,
    ) -> Result<(), StoreError> {
        self.execute(Request::post(admin, location.path(), json!(role.0)))
            .await
    }

    pub(crate) async fn delete_role(
        &self,
        admin: &Token,
        location: &RoleLocation,
    ) -> Result<(), StoreError> {
        let mount = location.mount().to_owned();
        let name = location.name().to_owned();
        let request = match location {
            RoleLocation::Jwt { .. } => Request::typed(admin, DeleteRoleRequest { mount, name })?,
            RoleLocation::Kubernetes { .. } => {
                Request::typed(admin, DeleteKubernetesRoleRequest { mount, name })?
            }
        };
        self.execute(request).await
    }

    pub(crate) async fn list_jwt_roles(&self, admin: &Token) -> Result<Vec<String>, StoreError> {
        let endpoint = ListRolesRequest {
            mount: AUTH_MOUNT.into(),
        };
        self.list(Request::typed(admin, endpoint)?).await
    }
}

impl RoleLocation {
    pub(crate) fn jwt(name: &str) -> Self {
        Self::Jwt { name: name.into() }
    }

    pub(crate) fn kubernetes(mount: &str, name: &str) -> Self {
        Self::Kubernetes {
            mount: mount.into(),
            name: name.into(),
        }
    }

    pub(crate) fn path(&self) -> String {
        format!("auth/{}/role/{}", self.mount(), self.name())
    }

    fn mount(&self) -> &str {
        match self {
            Self::Jwt { .. } => AUTH_MOUNT,
            Self::Kubernetes { mount, .. } => mount,
        }
    }

    fn name(&self) -> &str {
        match self {
            Self::Jwt { name } | Self::Kubernetes { name, .. } => name,
        }
    }
}

impl Role {
    /// The workloads that the role admits. Each is `NAMESPACE/SERVICE_ACCOUNT`, or a pattern with `*`.
    pub(crate) fn workloads(&self) -> Vec<String> {
        // Only a role of the Kubernetes auth method has this field.
        let accounts = self.list("bound_service_account_names");
        if !accounts.is_empty() {
            return all_pairs(&self.list("bound_service_account_namespaces"), &accounts);
        }
        let subjects = self.bound_claim("sub");
        if !subjects.is_empty() {
            return subjects
                .iter()
                .map(|subject| without_cluster(subject).to_owned())
                .collect();
        }
        // A role that binds no subject admits whichever workloads pass its other claims.
        all_pairs(
            &self.bound_claim_or_any("namespace"),
            &self.bound_claim_or_any("service_account"),
        )
    }

    pub(crate) fn policies(&self) -> BTreeSet<String> {
        self.list("token_policies")
    }

    pub(crate) fn demands(&self) -> Demands {
        Demands {
            require_enforced: self.bound_claim("enforced").iter().eq(["true"]),
            images: self.bound_claim("image").into_iter().collect(),
        }
    }

    /// Where the role is looser than a grant makes it, in words.
    pub(crate) fn extra_settings(&self) -> Vec<String> {
        let mut audiences = self.list("bound_audiences");
        audiences.remove(WORKLOAD_AUDIENCE);
        let mut extras =
            Vec::from_iter(audiences.iter().map(|name| format!("the audience {name}")));
        if self.0.get("token_no_default_policy") == Some(&Value::Bool(false)) {
            extras.push("the store's default policy".into());
        }
        extras
    }

    /// Adds enforcement if it is asked for, and replaces the images if any are given.
    pub(crate) fn add_demands(&mut self, demands: &Demands) {
        if demands.require_enforced {
            self.bind_claim("enforced", "true");
        }
        if !demands.images.is_empty() {
            self.bind_claim("image", &demands.images);
            self.set("bound_claims_type", "glob");
        }
    }

    pub(crate) fn drop_demands(&mut self) {
        if let Some(Value::Object(claims)) = self.0.get_mut("bound_claims") {
            claims.remove("enforced");
            claims.remove("image");
        }
    }

    /// The values that a claim is bound to.
    pub(crate) fn bound_claim(&self, name: &str) -> BTreeSet<String> {
        let claims = self.0.get("bound_claims");
        as_strings(claims.and_then(|claims| claims.get(name)))
    }

    pub(crate) fn bind_claim(&mut self, name: &str, values: impl Serialize) {
        self.set_in_map("bound_claims", name, values);
    }

    /// Empty if the role has no such text.
    pub(crate) fn text(&self, field: &str) -> &str {
        self.0.get(field).and_then(Value::as_str).unwrap_or("")
    }

    /// Zero if the role has no such number.
    pub(crate) fn number(&self, field: &str) -> u64 {
        self.0.get(field).and_then(Value::as_u64).unwrap_or(0)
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
        let mut map = match self.0.get(field) {
            Some(Value::Object(map)) => map.clone(),
            _ => Map::new(),
        };
        map.insert(key.to_owned(), json!(value));
        self.set(field, map);
    }

    fn list(&self, field: &str) -> BTreeSet<String> {
        as_strings(self.0.get(field))
    }

    fn bound_claim_or_any(&self, name: &str) -> BTreeSet<String> {
        let values = self.bound_claim(name);
        if values.is_empty() {
            return BTreeSet::from(["*".to_owned()]);
        }
        values
    }
}

impl Demands {
    /// `images` are as an administrator names them.
    pub fn new(require_enforced: bool, images: &[String]) -> Self {
        let patterns = BTreeSet::from_iter(images.iter().flat_map(|image| grant_patterns(image)));
        Self {
            require_enforced,
            images: patterns.into_iter().collect(),
        }
    }

    /// The images that [`Self::new`] was given. It returns `None` for patterns that another tool wrote.
    pub fn images_as_named(&self) -> Option<Vec<String>> {
        let mut shortest_first = self.images.clone();
        shortest_first.sort_by_key(String::len);
        let mut named = Vec::new();
        let mut covered = BTreeSet::new();
        for image in shortest_first {
            if !covered.contains(&image) {
                covered.extend(grant_patterns(&image));
                named.push(image);
            }
        }
        named.sort();
        if covered.iter().eq(&self.images) {
            Some(named)
        } else {
            None
        }
    }

    pub fn are_met_by(&self, image: &str, is_enforced: bool) -> bool {
        let allows_image =
            self.images.is_empty() || self.images.iter().any(|pattern| wildmatch(pattern, image));
        allows_image && (is_enforced || !self.require_enforced)
    }

    /// Whether every container that meets `other` also meets these.
    pub(crate) fn admit_all_of(&self, other: &Self) -> bool {
        let allows_its_images = if self.images.is_empty() {
            true
        } else if other.images.is_empty() {
            false
        } else {
            other.images.iter().all(|image| self.images.contains(image))
        };
        allows_its_images && (other.require_enforced || !self.require_enforced)
    }
}

impl fmt::Display for Demands {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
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

/// The store takes a single value in place of a list, and values that are not strings.
fn as_strings(value: Option<&Value>) -> BTreeSet<String> {
    let as_string = |value: &Value| match value {
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    match value {
        None | Some(Value::Null) => BTreeSet::new(),
        Some(Value::Array(items)) => items.iter().map(as_string).collect(),
        Some(single) => BTreeSet::from([as_string(single)]),
    }
}

fn without_cluster(subject: &str) -> &str {
    match subject.split_once('/') {
        Some((_cluster, workload)) => workload,
        None => subject,
    }
}

fn all_pairs(namespaces: &BTreeSet<String>, accounts: &BTreeSet<String>) -> Vec<String> {
    let mut pairs = Vec::new();
    for namespace in namespaces {
        for account in accounts {
            pairs.push(format!("{namespace}/{account}"));
        }
    }
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_workloads_of_each_form_of_role_are_listed() {
        let workloads = |fields: Value| Role::deserialize(fields).unwrap().workloads();
        let by_subject = json!({ "bound_claims": { "sub": ["prod/shop/web", "prod/bank/*"] } });
        assert_eq!(workloads(by_subject), ["bank/*", "shop/web"]);
        let by_namespace = json!({ "bound_claims": { "namespace": "shop" } });
        assert_eq!(workloads(by_namespace), ["shop/*"]);
        let of_kubernetes = json!({
            "bound_service_account_namespaces": ["a", "b"],
            "bound_service_account_names": ["x", "y"],
        });
        assert_eq!(workloads(of_kubernetes), ["a/x", "a/y", "b/x", "b/y"]);
    }

    #[test]
    fn adding_demands_keeps_the_rest_of_the_role() {
        let stored =
            json!({ "unknown": 1, "bound_claims": { "enforced": "true", "image": "old" } });
        let mut role = Role::deserialize(stored).unwrap();
        role.add_demands(&Demands {
            require_enforced: false,
            images: vec!["new".into()],
        });
        assert_eq!(role.demands().to_string(), "enforced, image new");
        assert_eq!(role.number("unknown"), 1);
    }
}
