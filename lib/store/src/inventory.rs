//! Reading grants back, and taking them away. Roles that other tools wrote are shown too, since they grant as much.

use std::collections::BTreeSet;

use cloudtaser_protocol::{Label, PathPattern, covers, wildmatch};
use serde::Serialize;
use serde_json::{Value, json};

use crate::error::unless_absent;
use crate::grant::{Role, policy_of, role_path};
use crate::login::subject;
use crate::policy::POLICIES;
use crate::{AUTH_MOUNT, Demands, Store, StoreError, Token};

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

    fn store_role(&self) -> String {
        format!("{}.{}", self.cluster, self.role)
    }
}

impl Store {
    pub async fn grants(
        &self,
        admin: &Token,
        cluster: Option<&Label>,
    ) -> Result<Vec<Granted>, StoreError> {
        let mut grants = Vec::new();
        for name in self.list(admin, &format!("auth/{AUTH_MOUNT}/role")).await? {
            let Some((of, role)) = name
                .split_once('.')
                .filter(|(of, _)| cluster.is_none_or(|it| it.as_str() == *of))
            else {
                continue;
            };
            let Some(stored) = unless_absent(self.get::<Role>(admin, &role_path(&name)).await)?
            else {
                continue;
            };
            grants.push(
                self.granted(admin, of, role, workloads(&stored)?, &stored)
                    .await?,
            );
        }
        Ok(grants)
    }

    pub(crate) async fn granted(
        &self,
        admin: &Token,
        cluster: &str,
        role: &str,
        workloads: Vec<String>,
        stored: &Role,
    ) -> Result<Granted, StoreError> {
        let (mut paths, mut denied, mut other_policies) =
            (BTreeSet::new(), BTreeSet::new(), Vec::new());
        for policy in &stored.token_policies {
            match self.read_policy(admin, policy).await {
                Ok(policy) => {
                    _ = (
                        paths.extend(policy.readable()),
                        denied.extend(policy.denied()),
                    )
                }
                Err(StoreError::Foreign(_)) => other_policies.push(policy.clone()),
                Err(error) => return Err(error),
            }
        }
        Ok(Granted {
            cluster: cluster.into(),
            role: role.into(),
            workloads,
            paths: paths.difference(&denied).cloned().collect(),
            denied_paths: denied.into_iter().collect(),
            other_policies,
            demands: stored.demands()?,
        })
    }

    /// Takes a workload out of a role, and deletes a role that is left with none. Callers hold the registry's lock.
    pub async fn remove_workload(
        &self,
        admin: &Token,
        cluster: &Label,
        grant: &Granted,
        workload: &str,
    ) -> Result<(), StoreError> {
        let path = role_path(&grant.store_role());
        let mut role: Value = self.get(admin, &path).await?;
        let mut subjects = serde_json::from_value::<Role>(role.clone())
            .map_err(|_| StoreError::Malformed)?
            .subjects()?;
        if !subjects.remove(&subject(cluster, workload)) {
            return Ok(());
        }
        if subjects.is_empty() {
            return self.delete_grant(admin, grant).await;
        }
        // The whole role goes back, since the store resets some of the fields that a write leaves out.
        *role
            .pointer_mut("/bound_claims/sub")
            .ok_or(StoreError::Malformed)? = json!(subjects);
        self.post(admin, &path, &role).await
    }

    /// Takes paths out of a role's own policy, and deletes a role that is left with nothing. Returns those it found.
    pub async fn remove_paths(
        &self,
        admin: &Token,
        grant: &Granted,
        paths: &[PathPattern],
    ) -> Result<Vec<String>, StoreError> {
        let name = policy_of(&grant.store_role());
        let mut policy = self.read_policy(admin, &name).await?;
        let removed: Vec<_> = paths
            .iter()
            .map(PathPattern::to_string)
            .filter(|path| policy.disallow(path))
            .collect();
        if removed.is_empty() {
            return Ok(removed);
        }
        let role: Role = self.get(admin, &role_path(&grant.store_role())).await?;
        if policy.readable().next().is_none() && role.token_policies.iter().eq([&name]) {
            self.delete_grant(admin, grant).await?;
        } else {
            self.write_policy(admin, &name, &policy).await?;
        }
        Ok(removed)
    }

    /// The policy goes first. Left behind, its paths would come back with the next grant under this name.
    async fn delete_grant(&self, admin: &Token, grant: &Granted) -> Result<(), StoreError> {
        let policy = policy_of(&grant.store_role());
        if !grant.other_policies.contains(&policy) {
            self.delete(admin, &format!("{POLICIES}/{policy}")).await?;
        }
        self.delete(admin, &role_path(&grant.store_role())).await
    }
}

/// A role that binds no subject admits whichever workloads pass its other claims.
fn workloads(role: &Role) -> Result<Vec<String>, StoreError> {
    let subjects = role.subjects()?;
    if !subjects.is_empty() {
        return Ok(subjects
            .iter()
            .map(|it| {
                it.split_once('/')
                    .map_or(it.as_str(), |(_, rest)| rest)
                    .into()
            })
            .collect());
    }
    let or_any = |claim| {
        role.claim(claim).map(|all| {
            if all.is_empty() {
                ["*".to_owned()].into()
            } else {
                all
            }
        })
    };
    let (namespaces, accounts) = (or_any("namespace")?, or_any("service_account")?);
    Ok(namespaces
        .iter()
        .flat_map(|it| {
            accounts
                .iter()
                .map(move |account| format!("{it}/{account}"))
        })
        .collect())
}
