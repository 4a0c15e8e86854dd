//! What `source bootstrap` makes in the store. Every step can be repeated.

use std::collections::BTreeMap;

use cloudtaser_protocol::text::without_spaces;
use cloudtaser_protocol::{PublicKey, REGISTRY_MOUNT};
use serde::Deserialize;
use serde_json::json;

use crate::error::unless_absent;
use crate::lease::RENEW_TOKEN;
use crate::login::REVOKE_TOKEN;
use crate::login::{ISSUER, PORT_ROLE, REGISTRY_AUDIENCE};
use crate::policy::Policy;
use crate::secret::MountInfo;
use crate::{AUTH_MOUNT, MountKind, PORT_TOKEN_LIFETIME, Store, StoreError, Token};

pub(crate) const PORT_POLICY: &str = "cloudtaser-port";
/// By these, a teardown tells our mounts from ones that were there before.
pub(crate) const AUTH_DESCRIPTION: &str = "CloudTaser: logins signed by a Port";
pub(crate) const REGISTRY_DESCRIPTION: &str =
    "CloudTaser: the records of clusters, Ports and relays";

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
            self.post(admin, &format!("sys/auth/{AUTH_MOUNT}"), &mount)
                .await?;
        }
        if registry.is_none() {
            let mount = json!({ "type": "kv", "options": { "version": "2" }, "description": REGISTRY_DESCRIPTION });
            self.post(admin, &format!("sys/mounts/{REGISTRY_MOUNT}"), &mount)
                .await?;
        }

        let mut policy = Policy::default();
        policy.allow(
            &format!("{REGISTRY_MOUNT}/data/*"),
            &["create", "read", "update"],
        );
        policy.allow(&format!("{REGISTRY_MOUNT}/metadata/*"), &["list", "read"]);
        policy.allow(REVOKE_TOKEN, &["update"]);
        policy.allow(RENEW_TOKEN, &["update"]);
        self.write_policy(admin, PORT_POLICY, &policy).await?;
        let role = json!({
            "role_type": "jwt",
            "user_claim": "sub",
            "bound_subject": PORT_ROLE,
            "bound_audiences": [REGISTRY_AUDIENCE],
            "token_policies": [PORT_POLICY],
            "token_no_default_policy": true,
            "token_ttl": PORT_TOKEN_LIFETIME.as_secs(),
            "token_max_ttl": PORT_TOKEN_LIFETIME.as_secs(),
        });
        self.post(admin, &format!("auth/{AUTH_MOUNT}/role/{PORT_ROLE}"), &role)
            .await
    }

    /// Adds a Port's key to those that the auth mount trusts.
    pub async fn trust_port(&self, admin: &Token, key: PublicKey) -> Result<(), StoreError> {
        self.set_trust(admin, key, true).await.map(drop)
    }

    /// The mount needs one key, so the last stays, and then this returns false.
    pub async fn distrust_port(&self, admin: &Token, key: PublicKey) -> Result<bool, StoreError> {
        self.set_trust(admin, key, false).await
    }

    /// Ends every login that any Port has made, and the leases that hang on them.
    pub async fn revoke_all_logins(&self, admin: &Token) -> Result<(), StoreError> {
        self.post(
            admin,
            &format!("sys/leases/revoke-prefix/auth/{AUTH_MOUNT}/login"),
            &json!({ "sync": true }),
        )
        .await
    }

    async fn set_trust(
        &self,
        admin: &Token,
        key: PublicKey,
        is_trusted: bool,
    ) -> Result<bool, StoreError> {
        #[derive(Deserialize)]
        struct Config {
            jwt_validation_pubkeys: Option<Vec<String>>,
        }

        let path = format!("auth/{AUTH_MOUNT}/config");
        let config = unless_absent(self.get::<Config>(admin, &path).await)?;
        let mut keys = config
            .and_then(|config| config.jwt_validation_pubkeys)
            .unwrap_or_default();
        let pem = key
            .to_pem()
            .map_err(|error| StoreError::Settings(error.to_string()))?;
        keys.retain(|known| without_spaces(known) != without_spaces(&pem));
        keys.extend(is_trusted.then_some(pem));
        if keys.is_empty() {
            return Ok(false);
        }
        let config = json!({ "jwt_validation_pubkeys": keys, "jwt_supported_algs": ["EdDSA"], "bound_issuer": ISSUER });
        self.post(admin, &path, &config).await.map(|()| true)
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
