//! Reads grants back from the store. Roles that other tools wrote are included, since they grant just as much.

use std::collections::BTreeSet;

use cloudtaser_protocol::{Label, RoleName, covers, wildmatch};
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::client::{CONCURRENT_READS, Store};
use crate::error::StoreError;
use crate::names::store_role;
use crate::request::Token;
use crate::role::{Demands, Role, RoleLocation};

/// Who can read what, under one role.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RoleAccess {
    pub cluster: String,
    pub role: String,
    /// Each is `NAMESPACE/SERVICE_ACCOUNT`, or a pattern with `*`.
    pub workloads: Vec<String>,
    pub paths: Vec<String>,
    pub denied_paths: Vec<String>,
    /// Policies that are not in our form, so their paths are not in the lists above.
    pub other_policies: Vec<String>,
    #[serde(flatten)]
    pub demands: Demands,
    /// In seconds.
    #[serde(skip)]
    pub token_period: u64,
    /// Rights and settings that no grant makes, such as `delete on secret/data/db`.
    #[serde(skip)]
    pub extras: Vec<String>,
}

impl RoleAccess {
    pub fn admits(&self, workload: &str) -> bool {
        self.workloads
            .iter()
            .any(|pattern| wildmatch(pattern, workload))
    }

    /// This errs towards yes, because the store takes the more specific of an allowing and a denying pattern.
    pub fn may_read(&self, path: &str) -> bool {
        let is_denied = self.denied_paths.iter().any(|denied| denied == path);
        let is_allowed = self.paths.iter().any(|pattern| covers(pattern, path));
        let has_unknown_paths = !self.other_policies.is_empty();
        (is_allowed || has_unknown_paths) && !is_denied
    }
}

impl Store {
    /// The roles for whose workloads `is_wanted` returns true. The policies of the other roles are not read.
    pub async fn grants(
        &self,
        admin: &Token,
        cluster: Option<&Label>,
        is_wanted: impl Fn(&[String]) -> bool,
    ) -> Result<Vec<RoleAccess>, StoreError> {
        let read_if_wanted = async |store_role: String| -> Result<Option<RoleAccess>, StoreError> {
            // Only the roles of clusters have a dot.
            let Some((its_cluster, name)) = store_role.split_once('.') else {
                return Ok(None);
            };
            if cluster.is_some_and(|wanted| wanted.as_str() != its_cluster) {
                return Ok(None);
            }
            let location = RoleLocation::jwt(&store_role);
            let Some(role) = self.read_role(admin, &location).await? else {
                return Ok(None);
            };
            if !is_wanted(&role.workloads()) {
                return Ok(None);
            }
            let granted = self.describe_role(admin, its_cluster, name, &role).await?;
            Ok(Some(granted))
        };
        let found: Vec<Option<RoleAccess>> = stream::iter(self.list_jwt_roles(admin).await?)
            .map(read_if_wanted)
            .buffered(CONCURRENT_READS)
            .try_collect()
            .await?;
        Ok(found.into_iter().flatten().collect())
    }

    pub async fn grant_under(
        &self,
        admin: &Token,
        cluster: &Label,
        role: &RoleName,
    ) -> Result<Option<RoleAccess>, StoreError> {
        let location = RoleLocation::jwt(&store_role(cluster, role));
        let Some(stored) = self.read_role(admin, &location).await? else {
            return Ok(None);
        };
        let granted = self
            .describe_role(admin, cluster.as_str(), role.as_str(), &stored)
            .await?;
        Ok(Some(granted))
    }

    /// Reads the role's policies, to say who can read what under it.
    pub(crate) async fn describe_role(
        &self,
        admin: &Token,
        cluster: &str,
        name: &str,
        role: &Role,
    ) -> Result<RoleAccess, StoreError> {
        let mut readable = BTreeSet::new();
        let mut denied = BTreeSet::new();
        let mut other_policies = Vec::new();
        let mut extras = role.extra_settings();
        for policy_name in role.policies() {
            match self.read_policy_if_ours(admin, &policy_name).await? {
                Some(policy) => {
                    readable.extend(policy.granted_paths());
                    denied.extend(policy.denied_paths());
                    extras.extend(policy.extra_rights());
                }
                None => other_policies.push(policy_name),
            }
        }
        Ok(RoleAccess {
            cluster: cluster.into(),
            role: name.into(),
            workloads: role.workloads(),
            paths: readable.difference(&denied).cloned().collect(),
            denied_paths: denied.into_iter().collect(),
            other_policies,
            demands: role.demands(),
            token_period: role.number("token_period"),
            extras,
        })
    }
}
