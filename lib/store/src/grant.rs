//! Plans and writes a grant, which is one ordinary role and one ordinary policy in the store.
//!
//! The plan comes first, so that a command can show what the grant would open. The writes then come in an order that
//! is safe to stop in.

use cloudtaser_protocol::call::Operation;
use cloudtaser_protocol::transit::operation_paths;
use cloudtaser_protocol::{Grantees, Label, PathPattern, RoleName};
use tracing::debug;

use crate::client::Store;
use crate::engines::PathKind;
use crate::error::StoreError;
use crate::inventory::RoleAccess;
use crate::names::{WORKLOAD_AUDIENCE, policy_of, store_role, subject};
use crate::policy::Policy;
use crate::request::Token;
use crate::role::{Demands, Role, RoleLocation};

/// Without a period, a token outlives the deletion of its role by up to 32 days.
pub const TOKEN_PERIOD_SECONDS: u64 = 3600;

pub struct Grant<'a> {
    pub cluster: &'a Label,
    pub grantees: &'a [Grantees],
    pub role: &'a RoleName,
    pub paths: &'a [PathPattern],
    pub demands: &'a Demands,
    /// Otherwise a role that demands enforcement goes on doing so, and keeps its images unless others are given.
    pub replaces_demands: bool,
    /// In seconds. If it is given, it replaces the role's.
    pub token_period: Option<u64>,
}

impl Grant<'_> {
    /// Each is `NAMESPACE/SERVICE_ACCOUNT`, or a pattern with `*`.
    pub fn workloads(&self) -> Vec<String> {
        self.grantees.iter().flat_map(Grantees::patterns).collect()
    }
}

pub struct GrantPlan {
    /// The role as it is, if there is one.
    pub before: Option<RoleAccess>,
    pub after: RoleAccess,
    pub store_role: String,
    role_location: RoleLocation,
    role: Role,
    policy: Policy,
    /// Whether logins to the role already get that policy.
    is_policy_in_use: bool,
}

/// The names of a grant's objects in the store.
pub(crate) struct GrantObjects {
    /// How messages name the role.
    pub store_role: String,
    pub role_location: RoleLocation,
    pub policy_name: String,
}

impl Store {
    /// Plans to add the workloads and the paths to the role. It writes nothing.
    pub async fn plan_grant(
        &self,
        admin: &Token,
        grant: &Grant<'_>,
    ) -> Result<GrantPlan, StoreError> {
        let store_role = store_role(grant.cluster, grant.role);
        let objects = GrantObjects {
            role_location: RoleLocation::jwt(&store_role),
            policy_name: policy_of(&store_role),
            store_role,
        };
        let stored_role = self.read_role(admin, &objects.role_location).await?;
        let new_role = with_grantees_and_demands(stored_role.clone().unwrap_or_default(), grant);
        self.complete_plan(admin, grant, objects, stored_role, new_role)
            .await
    }

    /// Between the two writes, nobody can read what neither the old role nor the new one allows. The caller holds a
    /// lock from before the plan was made.
    pub async fn apply_grant(&self, admin: &Token, plan: &GrantPlan) -> Result<(), StoreError> {
        debug!(
            role = plan.store_role,
            plan.is_policy_in_use, "writing a grant"
        );
        let location = &plan.role_location;
        if plan.is_policy_in_use {
            // The role's new demands must hold before its new paths do.
            self.write_role(admin, location, &plan.role).await?;
            self.write_policy(admin, &plan.policy).await
        } else {
            // A policy that was left behind must lose its old paths before the role gets it.
            self.write_policy(admin, &plan.policy).await?;
            self.write_role(admin, location, &plan.role).await
        }
    }

    /// The part of planning that both auth methods share. `new_role` is `stored_role` with the grant's workloads and
    /// demands.
    pub(crate) async fn complete_plan(
        &self,
        admin: &Token,
        grant: &Grant<'_>,
        objects: GrantObjects,
        stored_role: Option<Role>,
        mut new_role: Role,
    ) -> Result<GrantPlan, StoreError> {
        let mut policy = self.read_policy(admin, &objects.policy_name).await?;
        let is_policy_in_use = new_role.policies().contains(&policy.name);
        if !is_policy_in_use {
            // The paths of a role that was deleted must not come back.
            policy.keep_only_denials();
        }
        let is_certificate = |kind| matches!(kind, PathKind::Certificate(_));
        let certificates = self
            .paths_of_kind(admin, grant.paths, is_certificate)
            .await?;
        policy.grant(grant.paths, &certificates)?;
        // In direct mode the pod holds the token, and could unwrap anything with it.
        if matches!(objects.role_location, RoleLocation::Jwt { .. }) {
            let is_key = |kind| kind == PathKind::TransitKey;
            for key in self.paths_of_kind(admin, grant.paths, is_key).await? {
                policy.grant_data_keys(key);
            }
        }

        new_role.add_to_list("token_policies", [objects.policy_name]);
        if stored_role.is_none() {
            new_role.set("token_no_default_policy", true);
        }
        set_token_period(&mut new_role, grant.token_period);

        let before = match &stored_role {
            Some(role) => {
                let cluster = grant.cluster.as_str();
                let name = grant.role.as_str();
                Some(self.describe_role(admin, cluster, name, role).await?)
            }
            None => None,
        };
        let other_policies = match &before {
            Some(before) => before.other_policies.clone(),
            None => Vec::new(),
        };
        let after = RoleAccess {
            cluster: grant.cluster.to_string(),
            role: grant.role.to_string(),
            workloads: new_role.workloads(),
            paths: policy.granted_paths(),
            denied_paths: policy.denied_paths(),
            other_policies,
            demands: new_role.demands(),
            token_period: new_role.number("token_period"),
            extras: [new_role.extra_settings(), policy.extra_rights()].concat(),
        };
        Ok(GrantPlan {
            before,
            after,
            store_role: objects.store_role,
            role_location: objects.role_location,
            role: new_role,
            policy,
            is_policy_in_use,
        })
    }

    /// A path only counts if the store shows its mount's engine. In a KV mount, `update` would overwrite it.
    async fn paths_of_kind<'a>(
        &self,
        admin: &Token,
        paths: &'a [PathPattern],
        is_wanted: fn(PathKind) -> bool,
    ) -> Result<Vec<&'a PathPattern>, StoreError> {
        let mut found = Vec::new();
        for path in paths {
            if Operation::suggested_by(path.as_str()).is_none()
                && operation_paths(path.as_str()).is_none()
            {
                continue;
            }
            match self.mount_of(admin, path.as_str()).await {
                Ok(mount) if mount.kind_of(path.as_str()).is_ok_and(is_wanted) => found.push(path),
                Ok(_) | Err(StoreError::Denied) => {
                    debug!(%path, "a path is not of the kind that is looked for")
                }
                Err(error) => return Err(error),
            }
        }
        Ok(found)
    }
}

fn with_grantees_and_demands(mut role: Role, grant: &Grant<'_>) -> Role {
    role.set("role_type", "jwt");
    role.set("user_claim", "sub");
    role.add_to_list("bound_audiences", [WORKLOAD_AUDIENCE.to_owned()]);
    for claim in ["cluster", "namespace", "service_account"] {
        role.set_in_map("claim_mappings", claim, claim);
    }

    // Binding `sub` admits exact pairs. Lists of namespaces and service accounts would admit every pairing.
    let mut subjects = role.bound_claim("sub");
    for pattern in grant.workloads() {
        subjects.insert(subject(grant.cluster, pattern));
    }
    role.bind_claim("sub", subjects);
    role.bind_claim("cluster", grant.cluster);
    if grant
        .workloads()
        .iter()
        .any(|pattern| pattern.contains('*'))
    {
        role.set("bound_claims_type", "glob");
    }

    if grant.replaces_demands {
        role.drop_demands();
    }
    role.add_demands(grant.demands);
    role
}

fn set_token_period(role: &mut Role, asked_seconds: Option<u64>) {
    if let Some(seconds) = asked_seconds {
        role.set("token_period", seconds);
    } else if role.number("token_period") == 0 {
        role.set("token_period", TOKEN_PERIOD_SECONDS);
    }
}
