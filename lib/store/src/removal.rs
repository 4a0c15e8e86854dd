//! Takes workloads or paths out of a role. The plan comes first, so that a command can record it before it is done.

use cloudtaser_protocol::{Label, RoleName};
use tracing::debug;

use crate::client::Store;
use crate::error::StoreError;
use crate::names::{policy_of, store_role, subject};
use crate::policy::Policy;
use crate::request::Token;
use crate::role::{Demands, Role, RoleLocation};

/// Workloads and paths, spelt as they were granted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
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
    /// What the role really loses. If that leaves it no workload or no path, this is all that it had.
    pub lost: Removal,
    /// The paths that stay in the role's own policy.
    pub kept_paths: Vec<String>,
    store_role: String,
    action: Action,
}

enum Action {
    Nothing,
    /// Each of the two is `None` if it stays as it is.
    Rewrite {
        role: Option<Role>,
        policy: Option<Policy>,
    },
    /// The role's policy stays, since another tool wrote it.
    DeleteRole,
    DeleteRoleAndPolicy,
    /// An earlier removal was stopped after it had deleted the role.
    DeletePolicy,
}

impl Store {
    /// It writes nothing.
    pub async fn plan_removal(
        &self,
        admin: &Token,
        cluster: &Label,
        role: &RoleName,
        wanted: &Removal,
    ) -> Result<RemovalPlan, StoreError> {
        let store_role = store_role(cluster, role);
        let own_policy = self
            .read_policy_if_ours(admin, &policy_of(&store_role))
            .await?;
        let location = RoleLocation::jwt(&store_role);
        match self.read_role(admin, &location).await? {
            Some(role) => Ok(plan_for_role(cluster, store_role, role, own_policy, wanted)),
            None => Ok(plan_for_missing_role(store_role, own_policy)),
        }
    }

    /// The caller holds the registry's lock from before the plan was made.
    pub async fn apply_removal(&self, admin: &Token, plan: &RemovalPlan) -> Result<(), StoreError> {
        let location = RoleLocation::jwt(&plan.store_role);
        let policy_name = policy_of(&plan.store_role);
        match &plan.action {
            Action::Nothing => {}
            Action::Rewrite { role, policy } => {
                if let Some(role) = role {
                    self.write_role(admin, &location, role).await?;
                }
                if let Some(policy) = policy {
                    self.write_policy(admin, policy).await?;
                }
            }
            Action::DeleteRole => self.delete_role(admin, &location).await?,
            Action::DeleteRoleAndPolicy => {
                // The role goes first. Without the policy's denials, its other policies would give more.
                self.delete_role(admin, &location).await?;
                self.delete_policy(admin, &policy_name).await?;
            }
            Action::DeletePolicy => self.delete_policy(admin, &policy_name).await?,
        }
        Ok(())
    }

    /// Has a role make these demands again, if it exists. The caller holds the registry's lock.
    pub async fn restore_demands(
        &self,
        admin: &Token,
        cluster: &Label,
        role: &RoleName,
        demands: &Demands,
    ) -> Result<(), StoreError> {
        let location = RoleLocation::jwt(&store_role(cluster, role));
        let Some(mut role) = self.read_role(admin, &location).await? else {
            return Ok(());
        };
        role.add_demands(demands);
        self.write_role(admin, &location, &role).await
    }
}

fn plan_for_role(
    cluster: &Label,
    store_role: String,
    mut role: Role,
    own_policy: Option<Policy>,
    wanted: &Removal,
) -> RemovalPlan {
    let mut lost = Removal::default();
    let mut kept_subjects = role.bound_claim("sub");
    for workload in &wanted.workloads {
        if kept_subjects.remove(&subject(cluster, workload)) {
            lost.workloads.push(workload.clone());
        }
    }
    let mut kept_paths = Vec::new();
    for path in granted_paths(own_policy.as_ref()) {
        if wanted.paths.contains(&path) {
            lost.paths.push(path);
        } else {
            kept_paths.push(path);
        }
    }

    let has_only_own_policy = role.policies().iter().eq([&policy_of(&store_role)]);
    let loses_last_workload = !lost.workloads.is_empty() && kept_subjects.is_empty();
    let loses_last_path = !lost.paths.is_empty() && kept_paths.is_empty() && has_only_own_policy;
    if loses_last_workload || loses_last_path {
        debug!(
            role = store_role,
            loses_last_workload, loses_last_path, "the whole role is to go"
        );
        return plan_to_delete_role(store_role, &role, own_policy);
    }

    let mut new_role = None;
    if !lost.workloads.is_empty() {
        role.bind_claim("sub", kept_subjects);
        new_role = Some(role);
    }
    let mut new_policy = None;
    if !lost.paths.is_empty()
        && let Some(mut policy) = own_policy
    {
        for path in &lost.paths {
            policy.remove_grant(path);
        }
        new_policy = Some(policy);
    }
    RemovalPlan {
        lost,
        kept_paths,
        store_role,
        action: Action::Rewrite {
            role: new_role,
            policy: new_policy,
        },
    }
}

fn plan_to_delete_role(store_role: String, role: &Role, own_policy: Option<Policy>) -> RemovalPlan {
    let action = match own_policy {
        Some(_) => Action::DeleteRoleAndPolicy,
        None => Action::DeleteRole,
    };
    RemovalPlan {
        lost: Removal {
            workloads: role.workloads(),
            paths: granted_paths(own_policy.as_ref()),
        },
        kept_paths: Vec::new(),
        store_role,
        action,
    }
}

fn plan_for_missing_role(store_role: String, own_policy: Option<Policy>) -> RemovalPlan {
    let action = match own_policy {
        Some(policy) if policy.is_from_a_grant() => Action::DeletePolicy,
        _ => Action::Nothing,
    };
    RemovalPlan {
        lost: Removal::default(),
        kept_paths: Vec::new(),
        store_role,
        action,
    }
}

fn granted_paths(policy: Option<&Policy>) -> Vec<String> {
    policy.map(Policy::granted_paths).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWN_POLICY: &str = "cloudtaser.prod.shared";

    /// The role has the workloads `shop/a` and `shop/b`, and its own policy has the paths `kv/a` and `kv/b`.
    fn plan(policies: &[&str], workloads: &[&str], paths: &[&str]) -> RemovalPlan {
        let mut role = Role::default();
        role.bind_claim("sub", ["prod/shop/a", "prod/shop/b"]);
        role.set("token_policies", policies);
        let mut policy = Policy::new(OWN_POLICY);
        policy.add_rule("kv/a", &["read"]);
        policy.add_rule("kv/b", &["read"]);
        let wanted = Removal {
            workloads: workloads.iter().map(ToString::to_string).collect(),
            paths: paths.iter().map(ToString::to_string).collect(),
        };
        let cluster = "prod".parse().unwrap();
        plan_for_role(&cluster, "prod.shared".into(), role, Some(policy), &wanted)
    }

    #[test]
    fn a_role_loses_only_what_it_has_and_keeps_the_rest() {
        let plan = plan(&[OWN_POLICY], &["shop/a", "shop/x"], &["kv/a", "kv/x"]);
        assert_eq!(plan.lost.workloads, ["shop/a"]);
        assert_eq!(plan.lost.paths, ["kv/a"]);
        let Action::Rewrite { role, policy } = plan.action else {
            panic!("the role is not rewritten");
        };
        assert_eq!(role.unwrap().workloads(), ["shop/b"]);
        assert_eq!(policy.unwrap().granted_paths(), ["kv/b"]);
    }

    /// A role that bound no subject would admit every workload.
    #[test]
    fn a_role_goes_with_its_last_workload() {
        let plan = plan(&[OWN_POLICY], &["shop/a", "shop/b"], &[]);
        assert!(matches!(plan.action, Action::DeleteRoleAndPolicy));
        assert_eq!(plan.lost.paths, ["kv/a", "kv/b"]);
    }

    #[test]
    fn a_role_goes_with_its_last_path_unless_it_has_another_policy() {
        let alone = plan(&[OWN_POLICY], &[], &["kv/a", "kv/b"]);
        assert!(matches!(alone.action, Action::DeleteRoleAndPolicy));
        let with_other = plan(&[OWN_POLICY, "theirs"], &[], &["kv/a", "kv/b"]);
        assert!(matches!(
            with_other.action,
            Action::Rewrite { role: None, .. }
        ));
    }
}
