//! A grant is one role and one policy: ordinary store objects. It is planned first, so that what it would open can be
//! shown, and then written in an order that is safe to stop in.

use cloudtaser_protocol::image::spellings;
use cloudtaser_protocol::{Grantees, Label, PathPattern, RoleName, includes, wildmatch};

use crate::login::{WORKLOAD_AUDIENCE, store_role, subject};
use crate::policy::Policy;
use crate::role::{Role, policy_of, role_path};
use crate::{Demands, Granted, Store, StoreError, Token};

/// Without a period, a token outlives the deletion of its role by up to 32 days.
const TOKEN_PERIOD_SECONDS: u64 = 3600;

pub struct Grant<'a> {
    pub cluster: &'a Label,
    pub grantees: &'a Grantees,
    pub role: &'a RoleName,
    pub paths: &'a [PathPattern],
    /// Once set on a role, it stays.
    pub require_enforced: bool,
    /// If any are given, they replace the role's. Each may have `*`.
    pub images: &'a [String],
    /// In seconds. If it is given, it replaces the role's.
    pub token_period: Option<u64>,
}

pub struct GrantPlan {
    /// The role as it is, if there is one.
    pub before: Option<Granted>,
    pub after: Granted,
    pub store_role: String,
    role_path: String,
    role: Role,
    policy: Policy,
    /// Whether logins to the role already get that policy.
    is_policy_in_use: bool,
}

/// Access that a grant would give without naming it, since those who share a role share all of it.
#[derive(Clone, PartialEq, Eq)]
pub enum SideEffect {
    /// One who joins the role gets a path that it already has.
    PathForNewcomer {
        workload: String,
        path: String,
    },
    PolicyForNewcomer {
        workload: String,
        policy: String,
    },
    /// One who is in the role gets a new path.
    PathForMember {
        workload: String,
        path: String,
    },
    ImagesForMember {
        workload: String,
    },
    /// An image that the role did not allow gets a path that it already has.
    PathForImages {
        path: String,
    },
}

impl GrantPlan {
    pub fn side_effects(&self, grant: &Grant<'_>) -> Vec<SideEffect> {
        let Some(before) = &self.before else {
            return Vec::new();
        };
        let named = grant.grantees.patterns();
        let is_named = |path: &str| grant.paths.iter().any(|wide| includes(wide.as_str(), path));
        let is_there = |path: &str| before.paths.iter().any(|wide| includes(wide, path));
        let mut effects = Vec::new();
        for workload in named.iter().filter(|workload| !before.admits(workload)) {
            for path in before.paths.iter().filter(|path| !is_named(path)) {
                effects.push(SideEffect::PathForNewcomer {
                    workload: workload.clone(),
                    path: path.clone(),
                });
            }
            for policy in &before.other_policies {
                effects.push(SideEffect::PolicyForNewcomer {
                    workload: workload.clone(),
                    policy: policy.clone(),
                });
            }
        }
        if !before.demands.admit_all_of(&self.after.demands) {
            let unnamed = before.paths.iter().filter(|path| !is_named(path));
            effects.extend(unnamed.map(|path| SideEffect::PathForImages { path: path.clone() }));
        }
        for workload in &self.after.workloads {
            if named.iter().any(|pattern| wildmatch(pattern, workload)) {
                continue;
            }
            for path in grant.paths.iter().filter(|path| !is_there(path.as_str())) {
                effects.push(SideEffect::PathForMember {
                    workload: workload.clone(),
                    path: path.to_string(),
                });
            }
            if !before.demands.admit_all_of(&self.after.demands) {
                effects.push(SideEffect::ImagesForMember {
                    workload: workload.clone(),
                });
            }
        }
        effects
    }
}

impl Store {
    /// Adds the workload and the paths to the role. It only reads.
    pub async fn plan_grant(
        &self,
        admin: &Token,
        grant: &Grant<'_>,
    ) -> Result<GrantPlan, StoreError> {
        let store_role = store_role(grant.cluster, grant.role);
        let path = role_path(&store_role);
        let stored = self.read_role(admin, &path).await?;
        let mut role = stored.clone().unwrap_or_default();
        role.set("role_type", "jwt");
        role.set("user_claim", "sub");
        role.add_to_list("bound_audiences", [WORKLOAD_AUDIENCE.to_owned()]);
        for claim in ["cluster", "namespace", "service_account"] {
            role.set_in_map("claim_mappings", claim, claim);
        }

        // Binding `sub` admits exact pairs. Lists of namespaces and service accounts would admit every pairing.
        let mut subjects = role.claim("sub");
        subjects.extend(
            grant
                .grantees
                .patterns()
                .iter()
                .map(|pattern| subject(grant.cluster, pattern)),
        );
        role.set_in_map("bound_claims", "sub", subjects);
        role.set_in_map("bound_claims", "cluster", grant.cluster);
        if grant.grantees.to_string().contains('*') {
            role.set("bound_claims_type", "glob");
        }
        role.demand(&Demands {
            require_enforced: grant.require_enforced,
            images: grant
                .images
                .iter()
                .flat_map(|image| spellings(image))
                .collect(),
        });
        let place = Place {
            policy: policy_of(&store_role),
            store_role,
            role_path: path,
        };
        self.plan_with(admin, grant, place, stored, role).await
    }

    /// The part that both auth methods share. `role` is `stored` with the grant's workloads and demands.
    pub(crate) async fn plan_with(
        &self,
        admin: &Token,
        grant: &Grant<'_>,
        place: Place,
        stored: Option<Role>,
        mut role: Role,
    ) -> Result<GrantPlan, StoreError> {
        let mut policy = self.read_policy(admin, &place.policy).await?;
        let is_policy_in_use = role.policies().contains(&policy.name);
        if !is_policy_in_use {
            // The paths of a role that was deleted must not come back.
            policy.disallow_all();
        }
        policy.grant(grant.paths)?;

        role.add_to_list("token_policies", [place.policy]);
        let before = match &stored {
            Some(stored) => Some(
                self.granted(admin, grant.cluster.as_str(), grant.role.as_str(), stored)
                    .await?,
            ),
            None => {
                role.set("token_no_default_policy", true);
                None
            }
        };
        match grant.token_period {
            Some(seconds) => role.set("token_period", seconds),
            None if role.number("token_period") == 0 => {
                role.set("token_period", TOKEN_PERIOD_SECONDS)
            }
            None => {}
        }
        let after = Granted {
            cluster: grant.cluster.to_string(),
            role: grant.role.to_string(),
            workloads: role.workloads(),
            paths: policy.readable(),
            denied_paths: policy.denied(),
            other_policies: before
                .as_ref()
                .map(|before| before.other_policies.clone())
                .unwrap_or_default(),
            demands: role.demands(),
        };
        Ok(GrantPlan {
            before,
            after,
            store_role: place.store_role,
            role_path: place.role_path,
            role,
            policy,
            is_policy_in_use,
        })
    }

    /// Between the two writes, nobody can read what neither the old role nor the new one allows. Callers hold a lock
    /// from before the plan was made.
    pub async fn apply_grant(&self, admin: &Token, plan: &GrantPlan) -> Result<(), StoreError> {
        if plan.is_policy_in_use {
            // The role's new demands must hold before its new paths do.
            self.write_role(admin, &plan.role_path, &plan.role).await?;
            self.write_policy(admin, &plan.policy).await
        } else {
            // A policy that was left behind must lose its old paths before the role gets it.
            self.write_policy(admin, &plan.policy).await?;
            self.write_role(admin, &plan.role_path, &plan.role).await
        }
    }
}

/// The names of a grant's objects in the store.
pub(crate) struct Place {
    pub store_role: String,
    pub role_path: String,
    pub policy: String,
}
