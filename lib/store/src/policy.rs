//! Reads, changes and writes the policies that CloudTaser makes.
//!
//! These calls are written by hand. vaultrs only types the older `sys/policy`, for which an administrator's token would
//! need other rights, and its types have neither check-and-set nor the fields that a write must keep.

use std::collections::{BTreeMap, BTreeSet};

use cloudtaser_protocol::PathPattern;
use cloudtaser_protocol::call::Operation;
use cloudtaser_protocol::transit::operation_paths;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tracing::debug;

use crate::client::Store;
use crate::error::{StoreError, none_if_not_found};
use crate::names::{RENEW_LEASE, RENEW_TOKEN, REVOKE_TOKEN};
use crate::request::{Request, Token};

const POLICIES: &str = "sys/policies/acl";
/// The part of the default policy that a workload needs. The rest of it, such as `lookup-self`, is left out.
const TOKEN_AND_LEASE_PATHS: [&str; 3] = [RENEW_TOKEN, REVOKE_TOKEN, RENEW_LEASE];
/// With this version, OpenBao refuses the write if the policy exists.
const MUST_BE_NEW: i64 = -1;

pub(crate) struct Policy {
    pub name: String,
    rules: Rules,
    /// Fields such as `expiration`, which are kept because a write resets whatever it leaves out.
    other_fields: Map<String, Value>,
    /// The version that a write must still find. Vault has none.
    version: Option<i64>,
}

#[derive(Deserialize)]
struct StoredPolicy {
    policy: String,
    version: Option<i64>,
    #[serde(flatten)]
    other_fields: Map<String, Value>,
}

/// A policy's text in its JSON form, where a path is a string and can never be syntax.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Rules {
    path: BTreeMap<String, Rule>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    capabilities: BTreeSet<String>,
}

impl Store {
    /// A policy that does not exist is empty. One that is not in our JSON form is [`StoreError::Foreign`].
    pub(crate) async fn read_policy(
        &self,
        admin: &Token,
        name: &str,
    ) -> Result<Policy, StoreError> {
        let stored = self.read(Request::get(admin, policy_path(name))).await;
        match none_if_not_found(stored)? {
            Some(stored) => Policy::from_stored(name, stored),
            None => Ok(Policy::new(name)),
        }
    }

    /// As [`Self::read_policy`], but returns `None` for a policy that another tool wrote.
    pub(crate) async fn read_policy_if_ours(
        &self,
        admin: &Token,
        name: &str,
    ) -> Result<Option<Policy>, StoreError> {
        match self.read_policy(admin, name).await {
            Ok(policy) => Ok(Some(policy)),
            Err(StoreError::Foreign(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// On OpenBao this fails with a conflict if someone has changed the policy since it was read.
    pub(crate) async fn write_policy(
        &self,
        admin: &Token,
        policy: &Policy,
    ) -> Result<(), StoreError> {
        let request = Request::post(admin, policy_path(&policy.name), policy.to_body());
        self.execute(request).await
    }

    pub(crate) async fn delete_policy(&self, admin: &Token, name: &str) -> Result<(), StoreError> {
        self.execute(Request::delete(admin, policy_path(name)))
            .await
    }

    pub(crate) async fn list_policies(&self, admin: &Token) -> Result<Vec<String>, StoreError> {
        self.list(Request::list(admin, POLICIES)).await
    }
}

impl Policy {
    pub(crate) fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            rules: Rules::default(),
            other_fields: Map::new(),
            version: Some(MUST_BE_NEW),
        }
    }

    /// Adds the capabilities to any that the path already has.
    pub(crate) fn add_rule(&mut self, path: &str, capabilities: &[&str]) {
        let rule = self.rules.path.entry(path.to_owned()).or_default();
        rule.capabilities
            .extend(capabilities.iter().map(ToString::to_string));
    }

    /// Lets a workload read the paths, and look after its own token and leases. Of those among `certificates` it may only
    /// ask for a certificate, which the store counts as an update.
    pub(crate) fn grant(
        &mut self,
        paths: &[PathPattern],
        certificates: &[&PathPattern],
    ) -> Result<(), StoreError> {
        for path in paths {
            if self.rules.path.get(path.as_str()).is_some_and(Rule::denies) {
                return Err(StoreError::Foreign(format!(
                    "the policy {} denies {path}, and a denial always wins. Remove that rule first",
                    self.name
                )));
            }
            let capability = if certificates.contains(&path) {
                "update"
            } else {
                "read"
            };
            self.add_rule(path.as_str(), &[capability]);
        }
        for path in TOKEN_AND_LEASE_PATHS {
            self.add_rule(path, &["update"]);
        }
        Ok(())
    }

    /// The right to read the key stands for these in every list of paths.
    pub(crate) fn grant_data_keys(&mut self, key: &PathPattern) {
        for path in operation_paths(key.as_str()).into_iter().flatten() {
            self.add_rule(&path, &["update"]);
        }
    }

    /// Any other right on the path stays, since we did not give it.
    pub(crate) fn remove_grant(&mut self, path: &str) {
        for operation in operation_paths(path).into_iter().flatten() {
            if let Some(rule) = self.rules.path.get_mut(&operation) {
                rule.capabilities.remove("update");
                if rule.capabilities.is_empty() {
                    self.rules.path.remove(&operation);
                }
            }
        }
        if let Some(rule) = self.rules.path.get_mut(path) {
            rule.capabilities.remove("read");
            if Operation::suggested_by(path).is_some() {
                rule.capabilities.remove("update");
            }
            if rule.capabilities.is_empty() {
                self.rules.path.remove(path);
            }
        }
    }

    /// Denials stay, since taking one away would grant more.
    pub(crate) fn keep_only_denials(&mut self) {
        self.rules.path.retain(|_, rule| rule.denies());
    }

    pub(crate) fn granted_paths(&self) -> Vec<String> {
        self.paths_where(Rule::is_granted)
    }

    pub(crate) fn denied_paths(&self) -> Vec<String> {
        self.paths_where(|rule, _| rule.denies())
    }

    /// What it allows that [`Self::grant`] never does, in words.
    pub(crate) fn extra_rights(&self) -> Vec<String> {
        let granted = self.granted_paths();
        let for_data_keys = BTreeSet::from_iter(
            granted
                .iter()
                .filter_map(|path| operation_paths(path))
                .flatten(),
        );
        let mut extras = Vec::new();
        for (path, rule) in self.rules.path.iter().filter(|(_, rule)| !rule.denies()) {
            let may_update = TOKEN_AND_LEASE_PATHS.contains(&path.as_str())
                || for_data_keys.contains(path)
                || Operation::suggested_by(path).is_some();
            let is_usual = |right: &&str| *right == "read" || (*right == "update" && may_update);
            let rights = rule.capabilities.iter().map(String::as_str);
            let others = Vec::from_iter(rights.filter(|right| !is_usual(right)));
            if !others.is_empty() {
                extras.push(format!("{} on {path}", others.join(", ")));
            }
        }
        extras
    }

    /// Whether it has the rules that [`Self::grant`] always adds.
    pub(crate) fn is_from_a_grant(&self) -> bool {
        TOKEN_AND_LEASE_PATHS
            .iter()
            .all(|path| self.rules.path.contains_key(*path))
    }

    fn paths_where(&self, condition: fn(&Rule, &str) -> bool) -> Vec<String> {
        let rules = self.rules.path.iter();
        let matching = rules.filter(|(path, rule)| condition(rule, path));
        matching.map(|(path, _)| path.clone()).collect()
    }

    fn from_stored(name: &str, stored: StoredPolicy) -> Result<Self, StoreError> {
        let Ok(rules) = serde_json::from_str(&stored.policy) else {
            debug!(policy = ?name, "the policy is not in our JSON form");
            return Err(StoreError::Foreign(format!(
                "the policy {name} was written by another tool, so it is left alone. Change it there: \
                 bao policy read {name}"
            )));
        };
        // The store sets these two itself.
        let mut other_fields = stored.other_fields;
        other_fields.remove("name");
        other_fields.remove("modified");
        Ok(Self {
            name: name.to_owned(),
            rules,
            other_fields,
            version: stored.version,
        })
    }

    fn to_body(&self) -> Value {
        let indented_rules = format!("{:#}", json!(self.rules));
        let mut body = self.other_fields.clone();
        body.insert("policy".into(), indented_rules.into());
        if let Some(version) = self.version {
            body.insert("cas".into(), version.into());
        }
        body.into()
    }
}

impl Rule {
    fn denies(&self) -> bool {
        self.capabilities.contains("deny")
    }

    fn is_granted(&self, path: &str) -> bool {
        let gives_certificates =
            self.capabilities.contains("update") && Operation::suggested_by(path).is_some();
        (self.capabilities.contains("read") || gives_certificates) && !self.denies()
    }
}

pub(crate) fn policy_path(name: &str) -> String {
    format!("{POLICIES}/{name}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(stored: Value) -> Result<Policy, StoreError> {
        Policy::from_stored("p", StoredPolicy::deserialize(stored).unwrap())
    }

    #[test]
    fn a_write_keeps_unknown_fields_and_names_the_version_that_was_read() {
        let stored = json!({ "policy": r#"{"path":{}}"#, "version": 3, "name": "p", "modified": "x", "expiration": "y" });
        let expected = json!({ "policy": "{\n  \"path\": {}\n}", "cas": 3, "expiration": "y" });
        assert_eq!(read(stored).unwrap().to_body(), expected);
    }

    #[test]
    fn a_policy_with_anything_that_we_would_lose_is_foreign() {
        for text in [
            r#"path "kv/a" { capabilities = ["read"] }"#,
            r#"{"path":{"kv/a":{"capabilities":["read"],"max_wrapping_ttl":"1m"}}}"#,
        ] {
            let outcome = read(json!({ "policy": text }));
            assert!(matches!(outcome, Err(StoreError::Foreign(_))), "{text}");
        }
    }

    #[test]
    fn a_denial_outlasts_the_other_rules_and_stops_a_grant() {
        let mut policy = Policy::new("p");
        policy.add_rule("kv/denied", &["deny"]);
        policy.grant(&["kv/a".parse().unwrap()], &[]).unwrap();
        assert_eq!(policy.granted_paths(), ["kv/a"]);
        policy.keep_only_denials();
        assert!(policy.granted_paths().is_empty());
        assert!(policy.grant(&["kv/denied".parse().unwrap()], &[]).is_err());
    }
}
