//! Taking workloads or paths out of a role. It is planned first, so that it can be recorded before it is done.

use cloudtaser_protocol::{Label, RoleName};

use crate::login::{store_role, subject};
use crate::policy::{POLICIES, Policy};
use crate::role::{Role, policy_of, role_path};
use crate::{Demands, Store, StoreError, Token};

/// Workloads and paths, spelt as they were granted.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Removal {
    pub workloads: Vec<String>,
    pub paths: Vec<String>,
}

impl Removal {
    pub fn is_empty(&self) -> bool {
        self.workloads.is_empty() && self.paths.is_empty()
    }
}

pub struct RemovalPlan {
    /// What the role really loses. If that leaves it nobody or nothing, this is all that it had.
    pub lost: Removal,
    /// The paths that stay in its own policy.
    pub kept_paths: Vec<String>,
    store_role: String,
    /// Absent where there is nothing to write.
    role: Option<Role>,
    policy: Option<Policy>,
    deletes_role: bool,
    deletes_policy: bool,
}

impl Store {
    /// It only reads.
    pub async fn plan_removal(
        &self,
        admin: &Token,
        cluster: &Label,
        role: &RoleName,
        wanted: &Removal,
    ) -> Result<RemovalPlan, StoreError> {
        let store_role = store_role(cluster, role);
        let own_policy = match self.read_policy(admin, &policy_of(&store_role)).await {
            Err(StoreError::Foreign(_)) => None,
            policy => Some(policy?),
        };
        let mut plan = RemovalPlan {
            lost: Removal::default(),
            kept_paths: Vec::new(),
            role: None,
            policy: None,
            deletes_role: false,
            deletes_policy: false,
            store_role,
        };
        let Some(mut role) = self.read_role(admin, &role_path(&plan.store_role)).await? else {
            // A removal that was stopped after the role had gone left it.
            plan.deletes_policy = own_policy.is_some_and(|policy| policy.is_a_grants());
            return Ok(plan);
        };

        let mut subjects = role.claim("sub");
        let leaving = wanted
            .workloads
            .iter()
            .filter(|workload| subjects.remove(&subject(cluster, workload)));
        plan.lost.workloads = leaving.cloned().collect();
        let paths = own_policy
            .as_ref()
            .map(Policy::readable)
            .unwrap_or_default();
        (plan.lost.paths, plan.kept_paths) = paths
            .iter()
            .cloned()
            .partition(|path| wanted.paths.contains(path));

        let has_nobody = !plan.lost.workloads.is_empty() && subjects.is_empty();
        let has_nothing = !plan.lost.paths.is_empty()
            && plan.kept_paths.is_empty()
            && role.policies().iter().eq([&policy_of(&plan.store_role)]);
        if has_nobody || has_nothing {
            plan.lost = Removal {
                workloads: role.workloads(),
                paths,
            };
            plan.kept_paths.clear();
            plan.deletes_role = true;
            plan.deletes_policy = own_policy.is_some();
            return Ok(plan);
        }
        if !plan.lost.workloads.is_empty() {
            role.set_in_map("bound_claims", "sub", subjects);
            plan.role = Some(role);
        }
        if !plan.lost.paths.is_empty()
            && let Some(mut policy) = own_policy
        {
            for path in &plan.lost.paths {
                policy.disallow(path);
            }
            plan.policy = Some(policy);
        }
        Ok(plan)
    }

    /// Callers hold the registry's lock from before the plan was made.
    pub async fn apply_removal(&self, admin: &Token, plan: &RemovalPlan) -> Result<(), StoreError> {
        if let Some(role) = &plan.role {
            self.write_role(admin, &role_path(&plan.store_role), role)
                .await?;
        }
        if let Some(policy) = &plan.policy {
            self.write_policy(admin, policy).await?;
        }
        // The role goes first. Without the policy's denials, its other policies would give more.
        if plan.deletes_role {
            self.delete(admin, &role_path(&plan.store_role)).await?;
        }
        if plan.deletes_policy {
            self.delete(
                admin,
                &format!("{POLICIES}/{}", policy_of(&plan.store_role)),
            )
            .await?;
        }
        Ok(())
    }

    /// Has a role make these demands again, if it exists. Callers hold the registry's lock.
    pub async fn restore_demands(
        &self,
        admin: &Token,
        cluster: &Label,
        role: &RoleName,
        demands: &Demands,
    ) -> Result<(), StoreError> {
        let path = role_path(&store_role(cluster, role));
        let Some(mut role) = self.read_role(admin, &path).await? else {
            return Ok(());
        };
        role.demand(demands);
        self.write_role(admin, &path, &role).await
    }
}
