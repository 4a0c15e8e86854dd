//! Finds what reads a Secret through the API, and so gets nothing from a stand-in. In doubt a Secret counts as read.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use cloudtaser_kube_api::{OPERATOR_ACCOUNT, list_in_pages};
use k8s_openapi::api::core::v1::{PersistentVolume, ServiceAccount};
use k8s_openapi::api::networking::v1::Ingress;
use k8s_openapi::api::rbac::v1::{
    ClusterRole, ClusterRoleBinding, PolicyRule, Role, RoleBinding, Subject,
};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::copiers;
use crate::plan;
use crate::target::cluster::Cluster;

/// A field with one of these in its name, in any case, is taken to name a Secret.
const REFERRING_WORDS: [&str; 3] = ["secret", "credential", "certificateref"];

/// Why each Secret must stay, by `NAMESPACE/NAME`.
pub type Readers = BTreeMap<String, BTreeSet<String>>;

pub async fn find(cluster: &Cluster, secrets: &[&plan::Secret]) -> Result<Readers> {
    let mut readers = Readers::new();
    if !secrets.is_empty() {
        add_objects(cluster, secrets, &mut readers).await?;
        add_roles(cluster, secrets, &mut readers)
            .await
            .context("cannot list the roles and their bindings")?;
    }
    Ok(readers)
}

async fn add_objects(
    cluster: &Cluster,
    secrets: &[&plan::Secret],
    readers: &mut Readers,
) -> Result<()> {
    let mut by_name = BTreeMap::<&str, Vec<&plan::Secret>>::new();
    for secret in secrets {
        by_name.entry(&secret.name).or_default().push(secret);
    }
    for kind in other_kinds(cluster).await? {
        let add_object = |object: DynamicObject| {
            for reference in references_in(&object) {
                let named = by_name.get(reference.name.as_str()).into_iter().flatten();
                for secret in named.filter(|secret| reference.is_to(secret)) {
                    let reason = format!("the {} {} names it", kind.kind, object.name_any());
                    readers
                        .entry(secret.to_string())
                        .or_default()
                        .insert(reason);
                }
            }
            None::<()>
        };
        list_in_pages(
            &Api::all_with(cluster.client.clone(), &kind),
            ListParams::default(),
            add_object,
        )
        .await
        .with_context(|| format!("cannot list {} of {}", kind.plural, kind.api_version))?;
    }
    Ok(())
}

/// A service account that some rules let read Secrets.
struct Access<'a> {
    account: Subject,
    role: String,
    rules: &'a [PolicyRule],
    /// `None` stands for every namespace.
    namespace: Option<String>,
}

async fn add_roles(
    cluster: &Cluster,
    secrets: &[&plan::Secret],
    readers: &mut Readers,
) -> Result<()> {
    let all = ListParams::default;
    let of_role = |role: Role| {
        Some((
            (role.namespace(), role.name_any()),
            reading_rules(role.rules)?,
        ))
    };
    let of_cluster_role =
        |role: ClusterRole| Some(((None, role.name_any()), reading_rules(role.rules)?));
    let mut roles = BTreeMap::from_iter(list_in_pages(&cluster.api(), all(), of_role).await?);
    roles.extend(list_in_pages(&cluster.api(), all(), of_cluster_role).await?);

    let of_binding =
        |binding: RoleBinding| Some((binding.namespace(), binding.role_ref, binding.subjects?));
    let of_cluster_binding =
        |binding: ClusterRoleBinding| Some((None, binding.role_ref, binding.subjects?));
    let mut bindings = list_in_pages(&cluster.api(), all(), of_binding).await?;
    bindings.extend(list_in_pages(&cluster.api(), all(), of_cluster_binding).await?);

    for (namespace, role, subjects) in bindings {
        let roles_namespace = if role.kind == "Role" {
            namespace.clone()
        } else {
            None
        };
        let Some(rules) = roles.get(&(roles_namespace, role.name.clone())) else {
            continue;
        };
        for account in subjects {
            let access = Access {
                account,
                role: format!("{} {}", role.kind, role.name),
                rules,
                namespace: namespace.clone(),
            };
            for secret in secrets.iter().filter(|secret| access.is_meant_for(secret)) {
                let reason = format!(
                    "the service account {} may read it, by the {}",
                    access.account.name, access.role
                );
                readers
                    .entry(secret.to_string())
                    .or_default()
                    .insert(reason);
            }
        }
    }
    Ok(())
}

impl Access<'_> {
    /// Many controllers may read every Secret of the cluster. Those only count in their own namespace: elsewhere they
    /// read what some object names.
    fn is_meant_for(&self, secret: &plan::Secret) -> bool {
        let namespace = Some(secret.namespace.as_str());
        let reaches_namespace = self.namespace.is_none() || self.namespace.as_deref() == namespace;
        if self.account.kind != "ServiceAccount"
            || self.account.name == OPERATOR_ACCOUNT
            || !reaches_namespace
        {
            return false;
        }
        let is_near = self.namespace.is_some() || self.account.namespace.as_deref() == namespace;
        self.rules
            .iter()
            .any(|rule| match rule.resource_names.as_deref() {
                None | Some([]) => is_near,
                Some(names) => names.contains(&secret.name),
            })
    }
}

/// Returns nothing where no rule lets a Secret be read.
fn reading_rules(rules: Option<Vec<PolicyRule>>) -> Option<Vec<PolicyRule>> {
    let has_any = |list: &[String], wanted: &[&str]| {
        list.iter()
            .any(|entry| entry == "*" || wanted.contains(&entry.as_str()))
    };
    let mut rules = rules?;
    rules.retain(|rule| {
        has_any(rule.api_groups.as_deref().unwrap_or_default(), &[""])
            && has_any(rule.resources.as_deref().unwrap_or_default(), &["secrets"])
            && has_any(&rule.verbs, &["get", "list", "watch"])
    });
    if rules.is_empty() { None } else { Some(rules) }
}

/// The kinds besides pods that can name a Secret. That is every custom kind too, such as Gateways.
async fn other_kinds(cluster: &Cluster) -> Result<Vec<ApiResource>> {
    let mut kinds = list_in_pages(&cluster.api(), ListParams::default(), kind_defined_by)
        .await
        .context("cannot list the cluster's custom kinds")?;
    kinds.extend([
        ApiResource::erase::<Ingress>(&()),
        ApiResource::erase::<ServiceAccount>(&()),
        ApiResource::erase::<PersistentVolume>(&()),
    ]);
    Ok(kinds)
}

fn kind_defined_by(definition: CustomResourceDefinition) -> Option<ApiResource> {
    let spec = definition.spec;
    if spec.group == "api.cloudtaser.io" || copiers::KINDS.contains(&spec.names.kind.as_str()) {
        return None;
    }
    // The stored version is preferred, since reading it needs no conversion.
    let served = spec.versions.iter().filter(|version| version.served);
    let version = served.max_by_key(|version| version.storage)?;
    let kind = GroupVersionKind::gvk(&spec.group, &version.name, &spec.names.kind);
    Some(ApiResource::from_gvk_with_plural(&kind, &spec.names.plural))
}

/// Text that may be the name of a Secret.
struct Reference {
    /// `None` stands for any namespace.
    namespace: Option<String>,
    name: String,
    /// It ends up in pods' `imagePullSecrets`, where a stand-in serves.
    is_for_pulls: bool,
}

impl Reference {
    fn is_to(&self, secret: &plan::Secret) -> bool {
        let namespace_fits = self
            .namespace
            .as_ref()
            .is_none_or(|namespace| namespace == secret.namespace.as_str());
        namespace_fits && self.name == secret.name && !(self.is_for_pulls && secret.pull_secret)
    }
}

/// What the fields above a value say about it.
#[derive(Clone, Copy)]
struct Scope<'a> {
    names_a_secret: bool,
    is_for_pulls: bool,
    namespace: Option<&'a str>,
}

fn references_in(object: &DynamicObject) -> Vec<Reference> {
    let scope = Scope {
        names_a_secret: false,
        is_for_pulls: false,
        namespace: object.metadata.namespace.as_deref(),
    };
    let mut found = Vec::new();
    collect_references(&json!(object.metadata.annotations), scope, &mut found);
    collect_references(&object.data, scope, &mut found);
    found
}

fn collect_references(value: &Value, scope: Scope<'_>, found: &mut Vec<Reference>) {
    match value {
        Value::String(text) if scope.names_a_secret => found.push(match text.split_once('/') {
            Some((namespace, name)) => Reference {
                namespace: Some(namespace.into()),
                name: name.into(),
                is_for_pulls: scope.is_for_pulls,
            },
            None => Reference {
                namespace: scope.namespace.map(Into::into),
                name: text.clone(),
                is_for_pulls: scope.is_for_pulls,
            },
        }),
        Value::Array(items) => {
            for item in items {
                collect_references(item, scope, found);
            }
        }
        Value::Object(fields) => {
            let text_of = |name: &str| fields.get(name).and_then(Value::as_str);
            let all_name_a_secret = scope.names_a_secret || text_of("kind") == Some("Secret");
            let namespace = text_of("namespace").or(scope.namespace);
            // A status only reports, as Argo CD's does of every object that it has applied.
            for (name, field) in fields.iter().filter(|(name, _)| *name != "status") {
                let name = name.to_lowercase();
                let names_a_secret =
                    all_name_a_secret || REFERRING_WORDS.iter().any(|word| name.contains(word));
                collect_references(
                    field,
                    Scope {
                        names_a_secret,
                        is_for_pulls: scope.is_for_pulls || name == "imagepullsecrets",
                        namespace,
                    },
                    found,
                );
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether an object of `namespace` with these fields keeps the Secret `shop/db` in use.
    fn keeps_in_use(namespace: Option<&str>, mut object: Value) -> bool {
        let secret = json!({ "namespace": "shop", "name": "db", "path": "kv/data/db", "keys": [] });
        let secret = serde_json::from_value(secret).unwrap();
        object["metadata"] = json!({ "namespace": namespace });
        let references = references_in(&serde_json::from_value(object).unwrap());
        references.iter().any(|reference| reference.is_to(&secret))
    }

    #[test]
    fn only_a_field_that_is_about_secrets_names_one() {
        let in_shop = |object| keeps_in_use(Some("shop"), object);
        assert!(in_shop(
            json!({ "spec": { "tls": [{ "secretName": "db" }] } })
        ));
        assert!(in_shop(
            json!({ "spec": { "from": { "kind": "Secret", "name": "db" } } })
        ));
        assert!(!in_shop(json!({ "spec": { "serviceName": "db" } })));
        assert!(!in_shop(json!({ "status": { "secretName": "db" } })));
    }

    #[test]
    fn a_reference_is_to_its_own_namespace_unless_it_names_another() {
        assert!(!keeps_in_use(Some("edge"), json!({ "secretName": "db" })));
        assert!(keeps_in_use(
            Some("edge"),
            json!({ "secretName": "shop/db" })
        ));
        assert!(keeps_in_use(
            Some("edge"),
            json!({ "certificateRefs": [{ "name": "db", "namespace": "shop" }] })
        ));
        assert!(keeps_in_use(None, json!({ "secretName": "db" })));
    }
}
