//! The policies that CloudTaser writes.

use std::collections::{BTreeMap, BTreeSet};

use cloudtaser_protocol::PathPattern;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::error::unless_absent;
use crate::lease::{RENEW_LEASE, RENEW_TOKEN};
use crate::login::REVOKE_TOKEN;
use crate::{Store, StoreError, Token};

pub(crate) const POLICIES: &str = "sys/policies/acl";
/// What the default policy would give that a workload needs. The rest of it, such as `lookup-self`, is left out.
const SELF_SERVICE: [&str; 3] = [RENEW_TOKEN, REVOKE_TOKEN, RENEW_LEASE];

/// A policy in its JSON form, where a path is a string and can never be syntax.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Policy {
    path: BTreeMap<String, Rule>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    capabilities: BTreeSet<String>,
}

impl Rule {
    fn lets_read(&self) -> bool {
        self.capabilities.contains("read") && !self.capabilities.contains("deny")
    }
}

impl Policy {
    pub(crate) fn allow(&mut self, path: &str, capabilities: &[&str]) {
        let rule = self.path.entry(path.to_owned()).or_default();
        rule.capabilities
            .extend(capabilities.iter().map(ToString::to_string));
    }

    /// Returns whether the path could be read. A denial stays, since taking it away would grant more.
    pub(crate) fn disallow(&mut self, path: &str) -> bool {
        self.path.get(path).is_some_and(Rule::lets_read) && self.path.remove(path).is_some()
    }

    pub(crate) fn readable(&self) -> impl Iterator<Item = String> {
        self.path
            .iter()
            .filter(|(_, rule)| rule.lets_read())
            .map(|(path, _)| path.clone())
    }

    pub(crate) fn denied(&self) -> impl Iterator<Item = String> {
        self.path
            .iter()
            .filter(|(_, rule)| rule.capabilities.contains("deny"))
            .map(|(path, _)| path.clone())
    }

    pub(crate) fn is_a_grants(&self) -> bool {
        SELF_SERVICE
            .iter()
            .all(|path| self.path.contains_key(*path))
    }
}

impl Store {
    pub(crate) async fn add_to_policy(
        &self,
        admin: &Token,
        name: &str,
        paths: &[PathPattern],
        is_for_a_new_role: bool,
    ) -> Result<Policy, StoreError> {
        let mut policy = self.read_policy(admin, name).await?;
        // The paths of a role that was deleted must not come back.
        policy
            .path
            .retain(|_, rule| !(is_for_a_new_role && rule.lets_read()));
        for path in paths {
            if policy
                .path
                .get(path.as_str())
                .is_some_and(|rule| rule.capabilities.contains("deny"))
            {
                return Err(StoreError::Foreign(format!(
                    "the policy {name} denies {path}, and a denial always wins. Remove that rule first"
                )));
            }
            policy.allow(path.as_str(), &["read"]);
        }
        for path in SELF_SERVICE {
            policy.allow(path, &["update"]);
        }
        self.write_policy(admin, name, &policy)
            .await
            .map(|()| policy)
    }

    pub(crate) async fn write_policy(
        &self,
        admin: &Token,
        name: &str,
        policy: &Policy,
    ) -> Result<(), StoreError> {
        let text = format!("{:#}", json!(policy));
        self.post(
            admin,
            &format!("{POLICIES}/{name}"),
            &json!({ "policy": text }),
        )
        .await
    }

    pub(crate) async fn read_policy(
        &self,
        admin: &Token,
        name: &str,
    ) -> Result<Policy, StoreError> {
        #[derive(Deserialize)]
        struct Stored {
            policy: String,
        }

        let Some(stored) = unless_absent(
            self.get::<Stored>(admin, &format!("{POLICIES}/{name}"))
                .await,
        )?
        else {
            return Ok(Policy::default());
        };
        serde_json::from_str(&stored.policy).map_err(|_| {
            StoreError::Foreign(format!(
                "the policy {name} was written by another tool, so it is left alone. Change it there: \
                 bao policy read {name}"
            ))
        })
    }
}
