//! Undoing `source bootstrap` and `source grant`. Whatever someone else made stays, and so does a mount that holds it.

use cloudtaser_protocol::{REGISTRY_MOUNT, SecretKey};
use serde::Serialize;
use serde_json::{Value, json};

use crate::error::unless_absent;
use crate::login::{ISSUER, PORT_ROLE};
use crate::policy::POLICIES;
use crate::role::{policy_of, role_path};
use crate::setup::{AUTH_DESCRIPTION, PORT_POLICY, REGISTRY_DESCRIPTION};
use crate::{AUTH_MOUNT, MountKind, Store, StoreError, Token};

/// Both hold paths of the store's API.
#[derive(Default, Serialize)]
pub struct Footprint {
    /// In the order of removal: the ways in go first.
    pub ours: Vec<String>,
    pub kept: Vec<Kept>,
}

#[derive(Serialize)]
pub struct Kept {
    pub path: String,
    pub reason: &'static str,
}

const NOT_OURS: &str = "another tool made or rewrote it";

impl Store {
    /// `own_records` are the names at the top of the registry that we write.
    pub async fn footprint(
        &self,
        admin: &Token,
        own_records: &[&str],
    ) -> Result<Footprint, StoreError> {
        let mut policies = Footprint::default();
        for name in self.list(admin, POLICIES).await? {
            if name == PORT_POLICY || name.starts_with(&policy_of("")) {
                let ours = match self.read_policy(admin, &name).await {
                    Err(StoreError::Foreign(_)) => false,
                    policy => name == PORT_POLICY || policy?.is_a_grants(),
                };
                policies.add(format!("{POLICIES}/{name}"), ours);
            }
        }
        let mut parts = vec![self.auth_footprint(admin, &policies).await?];
        parts.extend([policies, self.registry_footprint(admin, own_records).await?]);
        let (ours, kept): (Vec<_>, Vec<_>) =
            parts.into_iter().map(|part| (part.ours, part.kept)).unzip();
        Ok(Footprint {
            ours: ours.concat(),
            kept: kept.into_iter().flatten().collect(),
        })
    }

    /// One that was interrupted can be repeated.
    pub async fn tear_down(&self, admin: &Token, footprint: &Footprint) -> Result<(), StoreError> {
        for path in &footprint.ours {
            if *path == trusted_keys() {
                // The store insists on one key, so it gets one whose private half nobody has.
                let nobody = SecretKey::generate()
                    .public()
                    .to_pem()
                    .map_err(|_| StoreError::Malformed)?;
                self.post(
                    admin,
                    path,
                    &json!({ "jwt_validation_pubkeys": [nobody], "bound_issuer": "" }),
                )
                .await?;
            } else {
                self.delete(admin, path).await?;
            }
        }
        Ok(())
    }

    async fn auth_footprint(
        &self,
        admin: &Token,
        policies: &Footprint,
    ) -> Result<Footprint, StoreError> {
        let mut found = Footprint::default();
        let mount = self.mounted(admin, "sys/auth", AUTH_MOUNT).await?;
        let Some(mount) = mount.filter(|mount| mount.engine == "jwt") else {
            return Ok(found);
        };
        // Even where the mount has to stay, the Ports' keys must stop opening it.
        let config = unless_absent(self.get::<Value>(admin, &trusted_keys()).await)?;
        found.ours.extend(
            config
                .filter(|it| it.get("bound_issuer") == Some(&ISSUER.into()))
                .map(|_| trusted_keys()),
        );
        for name in self.list(admin, &format!("auth/{AUTH_MOUNT}/role")).await? {
            let role = self
                .read_role(admin, &role_path(&name))
                .await?
                .unwrap_or_default();
            let policy = if name == PORT_ROLE {
                PORT_POLICY.into()
            } else {
                policy_of(&name)
            };
            let has_our_policy = policies.ours.contains(&format!("{POLICIES}/{policy}"));
            found.add(
                role_path(&name),
                has_our_policy && role.policies().contains(&policy),
            );
        }
        found.add_mount(
            format!("sys/auth/{AUTH_MOUNT}"),
            mount.description == AUTH_DESCRIPTION,
        );
        Ok(found)
    }

    async fn registry_footprint(
        &self,
        admin: &Token,
        own_records: &[&str],
    ) -> Result<Footprint, StoreError> {
        let mut found = Footprint::default();
        let mount = self.mounted(admin, "sys/mounts", REGISTRY_MOUNT).await?;
        let Some(mount) = mount.filter(|mount| mount.kind() == MountKind::Kv2) else {
            return Ok(found);
        };
        let top = format!("{REGISTRY_MOUNT}/metadata");
        for name in self.list(admin, &top).await? {
            let ours = own_records.contains(&name.as_str());
            match name.strip_suffix('/').filter(|_| ours) {
                Some(folder) => {
                    for record in self.list(admin, &format!("{top}/{folder}")).await? {
                        found.add(format!("{top}/{folder}/{record}"), !record.ends_with('/'));
                    }
                }
                None => found.add(format!("{top}/{name}"), ours),
            }
        }
        found.add_mount(
            format!("sys/mounts/{REGISTRY_MOUNT}"),
            mount.description == REGISTRY_DESCRIPTION,
        );
        Ok(found)
    }
}

fn trusted_keys() -> String {
    format!("auth/{AUTH_MOUNT}/config")
}

impl Footprint {
    fn add(&mut self, path: String, ours: bool) {
        if ours {
            self.ours.push(path)
        } else {
            self.kept.push(Kept {
                path,
                reason: NOT_OURS,
            })
        }
    }

    /// After its contents.
    fn add_mount(&mut self, path: String, ours: bool) {
        if ours && !self.kept.is_empty() {
            return self.kept.push(Kept {
                path,
                reason: "it holds something that is kept",
            });
        }
        self.add(path, ours);
    }
}
