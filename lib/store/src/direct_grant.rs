//! Plans and reads the grants of direct mode, whose roles belong to the Kubernetes auth method.

use std::collections::BTreeSet;

use cloudtaser_protocol::{AuthPath, POD_TOKEN_AUDIENCE, RoleName};

use crate::client::Store;
use crate::error::StoreError;
use crate::grant::{Grant, GrantObjects, GrantPlan};
use crate::inventory::RoleAccess;
use crate::request::Token;
use crate::role::{Role, RoleLocation};

impl Store {
    /// As [`Store::plan_grant`]. The store sees no image and no agent, so the grant's demands cannot be written.
    pub async fn plan_direct_grant(
        &self,
        admin: &Token,
        mount: &AuthPath,
        grant: &Grant<'_>,
    ) -> Result<GrantPlan, StoreError> {
        let mount = mount.to_string();
        let location = RoleLocation::kubernetes(&mount, grant.role.as_str());
        let stored_role = self.read_role(admin, &location).await?;
        if let Some(role) = &stored_role {
            check_role_is_ours(role, &location)?;
        }
        let new_role = with_grantees(stored_role.clone().unwrap_or_default(), grant);
        check_admits_no_others(&new_role, stored_role.as_ref(), grant)?;

        let mount_in_name = mount.replace('/', ":");
        let objects = GrantObjects {
            store_role: location.path(),
            role_location: location,
            policy_name: format!("cloudtaser-direct.{}@{mount_in_name}", grant.role),
        };
        self.complete_plan(admin, grant, objects, stored_role, new_role)
            .await
    }

    pub async fn direct_grant(
        &self,
        admin: &Token,
        mount: &AuthPath,
        role: &RoleName,
    ) -> Result<Option<RoleAccess>, StoreError> {
        let mount = mount.to_string();
        let location = RoleLocation::kubernetes(&mount, role.as_str());
        let Some(stored) = self.read_role(admin, &location).await? else {
            return Ok(None);
        };
        let granted = self
            .describe_role(admin, &mount, role.as_str(), &stored)
            .await?;
        Ok(Some(granted))
    }
}

fn check_role_is_ours(role: &Role, location: &RoleLocation) -> Result<(), StoreError> {
    let selector = role.text("bound_service_account_namespace_selector");
    if role.text("audience") != POD_TOKEN_AUDIENCE || !selector.is_empty() {
        return Err(StoreError::Foreign(format!(
            "{} has another audience or a namespace selector, so it is left alone. Use another --role",
            location.path()
        )));
    }
    Ok(())
}

fn with_grantees(mut role: Role, grant: &Grant<'_>) -> Role {
    role.set("audience", POD_TOKEN_AUDIENCE);
    for grantees in grant.grantees {
        role.add_to_list(
            "bound_service_account_namespaces",
            grantees.namespaces.clone(),
        );
        role.add_to_list(
            "bound_service_account_names",
            [grantees.service_account.clone()],
        );
    }
    role
}

/// A Kubernetes role has one list of namespaces and one of service accounts, and admits every pairing of the two.
fn check_admits_no_others(
    new_role: &Role,
    stored_role: Option<&Role>,
    grant: &Grant<'_>,
) -> Result<(), StoreError> {
    let mut intended = BTreeSet::from_iter(grant.workloads());
    if let Some(role) = stored_role {
        intended.extend(role.workloads());
    }
    if BTreeSet::from_iter(new_role.workloads()) != intended {
        return Err(StoreError::Foreign(format!(
            "the role {} would admit each of its namespaces with each of its service accounts, which is more than \
             was granted. Use another --role",
            grant.role
        )));
    }
    Ok(())
}
