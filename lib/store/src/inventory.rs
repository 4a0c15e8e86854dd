//! Reading grants back. Roles that other tools wrote are shown too, since they grant as much.

use std::collections::BTreeSet;

use cloudtaser_protocol::{Label, RoleName, covers, wildmatch};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use crate::login::store_role;
use crate::role::{Role, role_path};
use crate::{AUTH_MOUNT, CONCURRENT_READS, Demands, Store, StoreError, Token};

/// Who can read what, under one role.
#[derive(Clone, Serialize)]
pub struct Granted {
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
}

impl Granted {
    pub fn admits(&self, workload: &str) -> bool {
        self.workloads
            .iter()
            .any(|pattern| wildmatch(pattern, workload))
    }

    /// It errs towards yes: of an allowing and a denying pattern, the store takes the more specific.
    pub fn may_read(&self, path: &str) -> bool {
        let allowed = !self.other_policies.is_empty()
            || self.paths.iter().any(|pattern| covers(pattern, path));
        allowed && !self.denied_paths.iter().any(|denied| denied == path)
    }
}

impl Store {
    /// The roles for whose workloads `is_wanted` holds. The policies of the others are not read.
    pub async fn grants(
        &self,
        admin: &Token,
        cluster: Option<&Label>,
        is_wanted: impl Fn(&[String]) -> bool,
    ) -> Result<Vec<Granted>, StoreError> {
        let read = async |name: String| {
            let Some((of_cluster, role)) = name.split_once('.') else {
                return Ok(None);
            };
            if cluster.is_some_and(|wanted| wanted.as_str() != of_cluster) {
                return Ok(None);
            }
            match self.read_role(admin, &role_path(&name)).await? {
                Some(stored) if is_wanted(&stored.workloads()) => self
                    .granted(admin, of_cluster, role, &stored)
                    .await
                    .map(Some),
                _ => Ok(None),
            }
        };
        let names = self.list(admin, &format!("auth/{AUTH_MOUNT}/role")).await?;
        let found: Vec<_> = stream::iter(names)
            .map(read)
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
    ) -> Result<Option<Granted>, StoreError> {
        match self
            .read_role(admin, &role_path(&store_role(cluster, role)))
            .await?
        {
            Some(stored) => self
                .granted(admin, cluster.as_str(), role.as_str(), &stored)
                .await
                .map(Some),
            None => Ok(None),
        }
    }

    pub(crate) async fn granted(
        &self,
        admin: &Token,
        cluster: &str,
        role: &str,
        stored: &Role,
    ) -> Result<Granted, StoreError> {
        let mut paths = BTreeSet::new();
        let mut denied = BTreeSet::new();
        let mut other_policies = Vec::new();
        for name in stored.policies() {
            match self.read_policy(admin, &name).await {
                Ok(policy) => {
                    paths.extend(policy.readable());
                    denied.extend(policy.denied());
                }
                Err(StoreError::Foreign(_)) => other_policies.push(name),
                Err(error) => return Err(error),
            }
        }
        Ok(Granted {
            cluster: cluster.into(),
            role: role.into(),
            workloads: stored.workloads(),
            paths: paths.difference(&denied).cloned().collect(),
            denied_paths: denied.into_iter().collect(),
            other_policies,
            demands: stored.demands(),
        })
    }
}
