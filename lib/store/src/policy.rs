//! The policies that CloudTaser writes.

use std::collections::{BTreeMap, BTreeSet};

use cloudtaser_protocol::PathPattern;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::error::unless_absent;
use crate::lease::{RENEW_LEASE, RENEW_TOKEN};
use crate::login::REVOKE_TOKEN;
use crate::{Store, StoreError, Token};

pub(crate) const POLICIES: &str = "sys/policies/acl";
/// What the default policy would give that a workload needs. The rest of it, such as `lookup-self`, is left out.
const SELF_SERVICE: [&str; 3] = [RENEW_TOKEN, REVOKE_TOKEN, RENEW_LEASE];
/// Has OpenBao refuse the write if the policy exists.
const MUST_BE_NEW: i64 = -1;

/// A policy as it was read, to be changed and written back.
pub(crate) struct Policy {
    pub name: String,
    rules: Rules,
    /// Such as `expiration`. A write resets whatever it leaves out.
    other_fields: Map<String, Value>,
    /// Vault has none.
    version: Option<i64>,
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

impl Rule {
    fn denies(&self) -> bool {
        self.capabilities.contains("deny")
    }

    fn lets_read(&self) -> bool {
        self.capabilities.contains("read") && !self.denies()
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

    pub(crate) fn allow(&mut self, path: &str, capabilities: &[&str]) {
        let rule = self.rules.path.entry(path.to_owned()).or_default();
        rule.capabilities
            .extend(capabilities.iter().map(ToString::to_string));
    }

    pub(crate) fn grant(&mut self, paths: &[PathPattern]) -> Result<(), StoreError> {
        for path in paths {
            if self.rules.path.get(path.as_str()).is_some_and(Rule::denies) {
                return Err(StoreError::Foreign(format!(
                    "the policy {} denies {path}, and a denial always wins. Remove that rule first",
                    self.name
                )));
            }
            self.allow(path.as_str(), &["read"]);
        }
        for path in SELF_SERVICE {
            self.allow(path, &["update"]);
        }
        Ok(())
    }

    /// Takes only the right to read. Other rights on the path are not ours.
    pub(crate) fn disallow(&mut self, path: &str) {
        if let Some(rule) = self.rules.path.get_mut(path) {
            rule.capabilities.remove("read");
            if rule.capabilities.is_empty() {
                self.rules.path.remove(path);
            }
        }
    }

    /// Denials stay, since taking one away would grant more.
    pub(crate) fn disallow_all(&mut self) {
        self.rules.path.retain(|_, rule| rule.denies());
    }

    pub(crate) fn readable(&self) -> Vec<String> {
        self.paths_where(Rule::lets_read)
    }

    pub(crate) fn denied(&self) -> Vec<String> {
        self.paths_where(Rule::denies)
    }

    pub(crate) fn is_a_grants(&self) -> bool {
        SELF_SERVICE
            .iter()
            .all(|path| self.rules.path.contains_key(*path))
    }

    fn paths_where(&self, holds: fn(&Rule) -> bool) -> Vec<String> {
        let found = self.rules.path.iter().filter(|(_, rule)| holds(rule));
        found.map(|(path, _)| path.clone()).collect()
    }
}

impl Store {
    /// On OpenBao it fails with a conflict if someone has changed the policy since it was read.
    pub(crate) async fn write_policy(
        &self,
        admin: &Token,
        policy: &Policy,
    ) -> Result<(), StoreError> {
        let mut body = policy.other_fields.clone();
        body.insert("policy".into(), format!("{:#}", json!(policy.rules)).into());
        body.extend(policy.version.map(|version| ("cas".into(), version.into())));
        self.post(admin, &format!("{POLICIES}/{}", policy.name), &body.into())
            .await
            .map(drop)
    }

    /// One that does not exist is empty.
    pub(crate) async fn read_policy(
        &self,
        admin: &Token,
        name: &str,
    ) -> Result<Policy, StoreError> {
        #[derive(Deserialize)]
        struct Stored {
            policy: String,
            version: Option<i64>,
            #[serde(flatten)]
            other_fields: Map<String, Value>,
        }

        let stored = self
            .get::<Stored>(admin, &format!("{POLICIES}/{name}"))
            .await;
        let Some(Stored {
            policy: text,
            version,
            mut other_fields,
        }) = unless_absent(stored)?
        else {
            return Ok(Policy::new(name));
        };
        let rules = serde_json::from_str(&text).map_err(|_| {
            StoreError::Foreign(format!(
                "the policy {name} was written by another tool, so it is left alone. Change it there: \
                 bao policy read {name}"
            ))
        })?;
        other_fields.retain(|field, _| field != "name" && field != "modified");
        Ok(Policy {
            name: name.to_owned(),
            rules,
            other_fields,
            version,
        })
    }
}
