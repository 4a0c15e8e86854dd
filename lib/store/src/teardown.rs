//! Undoes `source bootstrap` and `source grant`. Whatever someone else made stays, and so does a mount that holds it.

use cloudtaser_protocol::REGISTRY_MOUNT;
use serde::Serialize;
use tracing::debug;

use crate::client::Store;
use crate::error::StoreError;
use crate::mount::MountKind;
use crate::names::{
    AUTH_DESCRIPTION, AUTH_MOUNT, GRANT_POLICY_PREFIX, PORT_POLICY, PORT_ROLE,
    REGISTRY_DESCRIPTION, policy_of,
};
use crate::policy::policy_path;
use crate::request::Token;
use crate::role::RoleLocation;
use crate::trusted_keys::auth_config_path;

const NOT_OURS: &str = "another tool made or rewrote it";
const HOLDS_A_KEPT_OBJECT: &str = "it holds something that is kept";

/// What a teardown would remove, and what it would leave.
#[derive(Default)]
pub struct Footprint {
    /// The paths in the store's API of what is removed, for showing to the administrator.
    pub ours: Vec<String>,
    pub kept: Vec<KeptObject>,
    /// The objects at those paths, in the order of removal. Whatever lets a Port log in goes first.
    to_remove: Vec<Object>,
}

#[derive(Serialize)]
pub struct KeptObject {
    pub path: String,
    pub reason: &'static str,
}

#[derive(PartialEq)]
enum Object {
    TrustedKeys,
    Role(String),
    AuthMount,
    Policy(String),
    Record(String),
    RegistryMount,
}

impl Store {
    /// `own_records` are the names at the top of the registry that we write.
    pub async fn footprint(
        &self,
        admin: &Token,
        own_records: &[&str],
    ) -> Result<Footprint, StoreError> {
        let policies = self.policy_footprint(admin).await?;
        let mut footprint = self.auth_footprint(admin, &policies).await?;
        footprint.append(policies);
        footprint.append(self.registry_footprint(admin, own_records).await?);
        Ok(footprint)
    }

    /// A teardown that was interrupted can be repeated.
    pub async fn tear_down(&self, admin: &Token, footprint: &Footprint) -> Result<(), StoreError> {
        for object in &footprint.to_remove {
            debug!(path = ?object.path(), "removing an object from the store");
            match object {
                Object::TrustedKeys => self.distrust_all_ports(admin).await?,
                Object::Role(name) => self.delete_role(admin, &RoleLocation::jwt(name)).await?,
                Object::AuthMount => self.disable_auth_method(admin, AUTH_MOUNT).await?,
                Object::Policy(name) => self.delete_policy(admin, name).await?,
                Object::Record(name) => self.delete_record(admin, name).await?,
                Object::RegistryMount => self.disable_engine(admin, REGISTRY_MOUNT).await?,
            }
        }
        Ok(())
    }

    async fn policy_footprint(&self, admin: &Token) -> Result<Footprint, StoreError> {
        let mut footprint = Footprint::default();
        for name in self.list_policies(admin).await? {
            if name != PORT_POLICY && !name.starts_with(GRANT_POLICY_PREFIX) {
                continue;
            }
            let is_ours = match self.read_policy(admin, &name).await {
                Err(StoreError::Foreign(_)) => false,
                _ if name == PORT_POLICY => true,
                Ok(policy) => policy.is_from_a_grant(),
                Err(error) => return Err(error),
            };
            footprint.add(Object::Policy(name), is_ours);
        }
        Ok(footprint)
    }

    async fn auth_footprint(
        &self,
        admin: &Token,
        policies: &Footprint,
    ) -> Result<Footprint, StoreError> {
        let mut footprint = Footprint::default();
        let mount = match self.find_auth_method(admin, AUTH_MOUNT).await? {
            Some(mount) if mount.engine == "jwt" => mount,
            _ => return Ok(footprint),
        };
        // Even where the mount has to stay, the Ports' keys must stop opening it.
        if self.trusts_any_port(admin).await? {
            footprint.add_to_remove(Object::TrustedKeys);
        }
        for name in self.list_jwt_roles(admin).await? {
            let is_ours = self.is_role_ours(admin, &name, policies).await?;
            footprint.add(Object::Role(name), is_ours);
        }
        footprint.add_mount(Object::AuthMount, mount.description == AUTH_DESCRIPTION);
        Ok(footprint)
    }

    /// A role is ours if it uses the policy that we would name after it, and that policy is ours.
    async fn is_role_ours(
        &self,
        admin: &Token,
        name: &str,
        policies: &Footprint,
    ) -> Result<bool, StoreError> {
        let Some(role) = self.read_role(admin, &RoleLocation::jwt(name)).await? else {
            return Ok(false);
        };
        let own_policy = if name == PORT_ROLE {
            PORT_POLICY.to_owned()
        } else {
            policy_of(name)
        };
        let uses_own_policy = role.policies().contains(&own_policy);
        Ok(uses_own_policy && policies.to_remove.contains(&Object::Policy(own_policy)))
    }

    async fn registry_footprint(
        &self,
        admin: &Token,
        own_records: &[&str],
    ) -> Result<Footprint, StoreError> {
        let mut footprint = Footprint::default();
        let mount = match self.find_engine(admin, REGISTRY_MOUNT).await? {
            Some(mount) if mount.engine_kind() == MountKind::Kv2 => mount,
            _ => return Ok(footprint),
        };
        for name in self.list_records(admin, "").await? {
            let is_ours = own_records.contains(&name.as_str());
            if name == "volumes/" {
                footprint.add_to_keep(
                    Object::Record(name),
                    "it has the keys of shielded volumes, to restore a header from",
                );
            } else if is_ours && let Some(folder) = name.strip_suffix('/') {
                for record in self.list_records(admin, folder).await? {
                    // We make no folder inside a folder.
                    let is_folder = record.ends_with('/');
                    footprint.add(Object::Record(format!("{folder}/{record}")), !is_folder);
                }
            } else {
                footprint.add(Object::Record(name), is_ours);
            }
        }
        let is_mount_ours = mount.description == REGISTRY_DESCRIPTION;
        footprint.add_mount(Object::RegistryMount, is_mount_ours);
        Ok(footprint)
    }
}

impl Footprint {
    fn add(&mut self, object: Object, is_ours: bool) {
        if is_ours {
            self.add_to_remove(object);
        } else {
            self.add_to_keep(object, NOT_OURS);
        }
    }

    /// The footprint must already have the mount's contents, and nothing else.
    fn add_mount(&mut self, mount: Object, is_ours: bool) {
        if is_ours && !self.kept.is_empty() {
            self.add_to_keep(mount, HOLDS_A_KEPT_OBJECT);
        } else {
            self.add(mount, is_ours);
        }
    }

    fn add_to_remove(&mut self, object: Object) {
        self.ours.push(object.path());
        self.to_remove.push(object);
    }

    fn add_to_keep(&mut self, object: Object, reason: &'static str) {
        let path = object.path();
        self.kept.push(KeptObject { path, reason });
    }

    fn append(&mut self, other: Self) {
        self.ours.extend(other.ours);
        self.kept.extend(other.kept);
        self.to_remove.extend(other.to_remove);
    }
}

impl Object {
    fn path(&self) -> String {
        match self {
            Self::TrustedKeys => auth_config_path(),
            Self::Role(name) => RoleLocation::jwt(name).path(),
            Self::AuthMount => format!("sys/auth/{AUTH_MOUNT}"),
            Self::Policy(name) => policy_path(name),
            Self::Record(name) => format!("{REGISTRY_MOUNT}/metadata/{name}"),
            Self::RegistryMount => format!("sys/mounts/{REGISTRY_MOUNT}"),
        }
    }
}
