//! What `source bootstrap` makes in the store. Every step can be repeated.

use std::collections::BTreeMap;

use cloudtaser_protocol::text::without_spaces;
use cloudtaser_protocol::{PublicKey, REGISTRY_MOUNT};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::error::unless_absent;
use crate::lease::{LOOK_UP_LEASE, RENEW_TOKEN};
use crate::login::REVOKE_TOKEN;
use crate::login::{ISSUER, PORT_ROLE, REGISTRY_AUDIENCE};
use crate::role::role_path;
use crate::secret::MountInfo;
use crate::{AUTH_MOUNT, MountKind, PORT_TOKEN_LIFETIME, Store, StoreError, Token};

pub(crate) const PORT_POLICY: &str = "cloudtaser-port";
/// By these, a teardown tells our mounts from ones that were there before.
pub(crate) const AUTH_DESCRIPTION: &str = "CloudTaser: logins signed by a Port";
pub(crate) const REGISTRY_DESCRIPTION: &str =
    "CloudTaser: the records of clusters, Ports and relays";

/// How a key stands with the auth mount.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trust {
    None,
    Alone,
    AmongOthers,
}

struct TrustedKeys {
    /// As PEM.
    keys: Vec<String>,
    /// The rest of the mount's settings. A write resets whatever it leaves out.
    other_fields: Map<String, Value>,
}

impl TrustedKeys {
    fn remove(&mut self, key: PublicKey) -> Result<Trust, StoreError> {
        let pem = without_spaces(&pem_of(key)?);
        let removed = self
            .keys
            .extract_if(.., |known| without_spaces(known) == pem)
            .count();
        Ok(match (removed, self.keys.len()) {
            (0, _) => Trust::None,
            (_, 0) => Trust::Alone,
            _ => Trust::AmongOthers,
        })
    }
}

fn pem_of(key: PublicKey) -> Result<String, StoreError> {
    key.to_pem()
        .map_err(|error| StoreError::Settings(error.to_string()))
}

impl Store {
    /// Makes the auth mount, the registry's mount and the Port's role. Nothing is made if either name is taken.
    pub async fn prepare(&self, admin: &Token) -> Result<(), StoreError> {
        let auth = self.mounted(admin, "sys/auth", AUTH_MOUNT).await?;
        let registry = self.mounted(admin, "sys/mounts", REGISTRY_MOUNT).await?;
        if auth.as_ref().is_some_and(|mount| mount.engine != "jwt") {
            return Err(in_the_way(
                &format!("auth/{AUTH_MOUNT}"),
                "a JWT auth method",
            ));
        }
        if registry
            .as_ref()
            .is_some_and(|mount| mount.kind() != MountKind::Kv2)
        {
            return Err(in_the_way(REGISTRY_MOUNT, "a KV v2 mount"));
        }
        if auth.is_none() {
            let mount = json!({ "type": "jwt", "description": AUTH_DESCRIPTION });
            self.mount_unless_raced(admin, "sys/auth", AUTH_MOUNT, &mount)
                .await?;
        }
        if registry.is_none() {
            let mount = json!({ "type": "kv", "options": { "version": "2" }, "description": REGISTRY_DESCRIPTION });
            self.mount_unless_raced(admin, "sys/mounts", REGISTRY_MOUNT, &mount)
                .await?;
        }

        let mut policy = self.read_policy(admin, PORT_POLICY).await?;
        policy.allow(
            &format!("{REGISTRY_MOUNT}/data/*"),
            &["create", "read", "update"],
        );
        policy.allow(&format!("{REGISTRY_MOUNT}/metadata/*"), &["list", "read"]);
        policy.allow(REVOKE_TOKEN, &["update"]);
        policy.allow(RENEW_TOKEN, &["update"]);
        policy.allow(LOOK_UP_LEASE, &["update"]);
        match self.write_policy(admin, &policy).await {
            // Another bootstrap has just written the same.
            Ok(()) | Err(StoreError::Conflict) => {}
            Err(error) => return Err(error),
        }

        let path = role_path(PORT_ROLE);
        let mut role = self.read_role(admin, &path).await?.unwrap_or_default();
        role.set("role_type", "jwt");
        role.set("user_claim", "sub");
        role.set("bound_subject", PORT_ROLE);
        role.set("bound_audiences", [REGISTRY_AUDIENCE]);
        role.add_to_list("token_policies", [PORT_POLICY.to_owned()]);
        role.set("token_no_default_policy", true);
        role.set("token_ttl", PORT_TOKEN_LIFETIME.as_secs());
        role.set("token_max_ttl", PORT_TOKEN_LIFETIME.as_secs());
        self.write_role(admin, &path, &role).await
    }

    async fn mount_unless_raced(
        &self,
        admin: &Token,
        table: &str,
        name: &str,
        mount: &Value,
    ) -> Result<(), StoreError> {
        match self.post(admin, &format!("{table}/{name}"), mount).await {
            Err(StoreError::Rejected { .. })
                if self.mounted(admin, table, name).await?.is_some() =>
            {
                Ok(())
            }
            mounted => mounted.map(drop),
        }
    }

    /// Adds a Port's key to those that the auth mount trusts.
    pub async fn trust_port(&self, admin: &Token, key: PublicKey) -> Result<(), StoreError> {
        let mut trust = self.read_trust(admin).await?;
        trust.remove(key)?;
        trust.keys.push(pem_of(key)?);
        self.write_trust(admin, trust).await
    }

    pub async fn trust_in(&self, admin: &Token, key: PublicKey) -> Result<Trust, StoreError> {
        self.read_trust(admin).await?.remove(key)
    }

    /// Returns how the key stood. The mount needs one key, so the only one stays.
    pub async fn distrust_port(&self, admin: &Token, key: PublicKey) -> Result<Trust, StoreError> {
        let mut trust = self.read_trust(admin).await?;
        let before = trust.remove(key)?;
        if before == Trust::AmongOthers {
            self.write_trust(admin, trust).await?;
        }
        Ok(before)
    }

    /// Ends every login that any Port has made, and the leases that hang on them.
    pub async fn revoke_all_logins(&self, admin: &Token) -> Result<(), StoreError> {
        let path = format!("sys/leases/revoke-prefix/auth/{AUTH_MOUNT}/login");
        self.post(admin, &path, &json!({ "sync": true }))
            .await
            .map(drop)
    }

    async fn read_trust(&self, admin: &Token) -> Result<TrustedKeys, StoreError> {
        let config = self
            .get::<Map<String, Value>>(admin, &format!("auth/{AUTH_MOUNT}/config"))
            .await;
        let mut other_fields = unless_absent(config)?.unwrap_or_default();
        let keys = other_fields
            .remove("jwt_validation_pubkeys")
            .unwrap_or_default();
        let keys = Option::deserialize(keys).map_err(|_| StoreError::Malformed)?;
        Ok(TrustedKeys {
            keys: keys.unwrap_or_default(),
            other_fields,
        })
    }

    async fn write_trust(&self, admin: &Token, trust: TrustedKeys) -> Result<(), StoreError> {
        let mut config = trust.other_fields;
        config.insert("jwt_validation_pubkeys".into(), json!(trust.keys));
        config.insert("jwt_supported_algs".into(), json!(["EdDSA"]));
        config.insert("bound_issuer".into(), json!(ISSUER));
        self.post(admin, &format!("auth/{AUTH_MOUNT}/config"), &config.into())
            .await
            .map(drop)
    }

    pub(crate) async fn mounted(
        &self,
        admin: &Token,
        table: &str,
        name: &str,
    ) -> Result<Option<MountInfo>, StoreError> {
        let mut mounts: BTreeMap<String, MountInfo> = self.get(admin, table).await?;
        Ok(mounts.remove(&format!("{name}/")))
    }
}

fn in_the_way(path: &str, expected: &str) -> StoreError {
    StoreError::Foreign(format!(
        "the store already has {path}/, and it is not {expected}. Move it with `bao secrets move` or `bao auth move`"
    ))
}
