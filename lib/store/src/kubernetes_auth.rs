//! Direct mode: the store's Kubernetes auth method, its roles, and a pod's own login.

use std::collections::{BTreeMap, BTreeSet};

use cloudtaser_protocol::{AuthPath, POD_TOKEN_AUDIENCE, RoleName, Secret, Workload};
use reqwest::Method;
use serde_json::{Map, Value, json};

use crate::client::{Request, parse};
use crate::error::{NOT_IN_THE_ROLE, unless_absent};
use crate::grant::Place;
use crate::secret::MountInfo;
use crate::{Grant, GrantPlan, Granted, LoginError, Store, StoreError, Token};

const DESCRIPTION: &str = "CloudTaser: logins of pods in direct mode";

pub struct KubernetesMount {
    /// Empty before the set-up.
    pub api_server: String,
    pub is_ours: bool,
}

/// How the store has a cluster review a pod's token.
pub struct Reviewer {
    pub api_server: String,
    pub ca_pem: String,
    pub account: Workload,
    pub token: Secret,
    /// Of the same account, with a pod's audience. A login with it proves the whole set-up.
    pub probe: Secret,
}

impl Store {
    /// Whether the store is unsealed and serves, which takes no token.
    pub async fn check_health(&self) -> Result<(), StoreError> {
        let status: Value = parse(
            &self
                .send(Request::new(Method::GET, "sys/seal-status", None))
                .await?,
        )?;
        match status.get("sealed").and_then(Value::as_bool) {
            Some(false) => Ok(()),
            Some(true) => Err(StoreError::Sealed),
            None => Err(StoreError::Malformed),
        }
    }

    pub async fn login_as_pod(
        &self,
        mount: &AuthPath,
        role: &RoleName,
        token: &Secret,
    ) -> Result<Token, LoginError> {
        let login = self
            .log_in_at(
                &mount.to_string(),
                &role.to_string(),
                token.expose_text().unwrap_or_default(),
            )
            .await;
        login.map_err(|error| match error {
            error if error.says(&[&format!("invalid role name {:?}", role.as_str())]) => {
                LoginError::NoRole
            }
            error if error.says(&NOT_IN_THE_ROLE) => LoginError::NotBound,
            error => error.into(),
        })
    }

    pub async fn kubernetes_mounts(&self, admin: &Token) -> Result<Vec<AuthPath>, StoreError> {
        let all: BTreeMap<String, MountInfo> = self.get(admin, "sys/auth").await?;
        Ok(all
            .iter()
            .filter(|(_, it)| it.engine == "kubernetes")
            .filter_map(|(path, _)| path.parse().ok())
            .collect())
    }

    pub async fn kubernetes_mount(
        &self,
        admin: &Token,
        mount: &AuthPath,
    ) -> Result<Option<KubernetesMount>, StoreError> {
        match self.mounted(admin, "sys/auth", &mount.to_string()).await? {
            None => Ok(None),
            Some(found) if found.engine != "kubernetes" => Err(StoreError::Foreign(format!(
                "auth/{mount} is not a Kubernetes auth method. Choose another --auth-path"
            ))),
            Some(found) => {
                let config = unless_absent(
                    self.get::<Value>(admin, &format!("auth/{mount}/config"))
                        .await,
                )?;
                let api_server =
                    config.and_then(|it| it.get("kubernetes_host")?.as_str().map(Into::into));
                Ok(Some(KubernetesMount {
                    api_server: api_server.unwrap_or_default(),
                    is_ours: found.description == DESCRIPTION,
                }))
            }
        }
    }

    /// A reviewer's token cannot be read back, so the settings are first proved on a mount that nothing uses.
    pub async fn connect_cluster(
        &self,
        admin: &Token,
        mount: &AuthPath,
        to: &Reviewer,
    ) -> Result<(), LoginError> {
        // Its name is always the same, so that the next run removes one that an interrupted run left.
        let rehearsal = format!(
            "cloudtaser-rehearsal-{}",
            mount.to_string().replace('/', "-")
        );
        if self.mounted(admin, "sys/auth", &rehearsal).await?.is_none() {
            self.enable_kubernetes(admin, &rehearsal).await?;
        }
        let proved = self.configure_and_log_in(admin, &rehearsal, to).await;
        let removed = self.delete(admin, &format!("sys/auth/{rehearsal}")).await;
        proved.and(removed.map_err(Into::into))?;
        if self.kubernetes_mount(admin, mount).await?.is_none() {
            self.enable_kubernetes(admin, &mount.to_string()).await?;
        }
        self.configure_and_log_in(admin, &mount.to_string(), to)
            .await
    }

    async fn enable_kubernetes(&self, admin: &Token, mount: &str) -> Result<(), StoreError> {
        let method = json!({ "type": "kubernetes", "description": DESCRIPTION });
        self.post(admin, &format!("sys/auth/{mount}"), &method)
            .await
            .map(drop)
    }

    async fn configure_and_log_in(
        &self,
        admin: &Token,
        mount: &str,
        to: &Reviewer,
    ) -> Result<(), LoginError> {
        // It gives no policy. Its '_' keeps it apart from every default role.
        const PROBE: &str = "cloudtaser_probe";
        let config_path = format!("auth/{mount}/config");
        let mut config = unless_absent(self.get::<Map<String, Value>>(admin, &config_path).await)?
            .unwrap_or_default();
        // Settings such as `pem_keys` are not ours, and a write resets what it leaves out. For another API server they
        // would be wrong.
        if config.get("kubernetes_host").and_then(Value::as_str) != Some(&to.api_server) {
            config.clear();
        }
        config.remove("token_reviewer_jwt_set");
        config.insert("kubernetes_host".into(), json!(to.api_server));
        config.insert("kubernetes_ca_cert".into(), json!(to.ca_pem));
        config.insert("token_reviewer_jwt".into(), json!(to.token.expose_text()));
        config.insert("disable_local_ca_jwt".into(), json!(true));
        self.post(admin, &config_path, &config.into()).await?;
        let role = json!({
            "bound_service_account_namespaces": [to.account.namespace()],
            "bound_service_account_names": [to.account.service_account()],
            "audience": POD_TOKEN_AUDIENCE,
            "token_no_default_policy": true,
            "token_max_ttl": 10,
        });
        let path = format!("auth/{mount}/role/{PROBE}");
        self.post(admin, &path, &role).await?;
        let login = self
            .log_in_at(mount, PROBE, to.probe.expose_text().unwrap_or_default())
            .await;
        self.delete(admin, &path).await?;
        login.map(drop).map_err(|error| {
            if error == StoreError::Denied {
                LoginError::NotBound
            } else {
                error.into()
            }
        })
    }

    /// As [`Store::plan_grant`]. The store sees no image and no agent, so the grant's demands cannot be written.
    pub async fn plan_direct_grant(
        &self,
        admin: &Token,
        mount: &AuthPath,
        grant: &Grant<'_>,
    ) -> Result<GrantPlan, StoreError> {
        let path = format!("auth/{mount}/role/{}", grant.role);
        let stored = self.read_role(admin, &path).await?;
        let mut wanted = BTreeSet::from_iter(grant.grantees.patterns());
        if let Some(role) = &stored {
            if role.text("audience") != POD_TOKEN_AUDIENCE
                || !role
                    .text("bound_service_account_namespace_selector")
                    .is_empty()
            {
                return Err(StoreError::Foreign(format!(
                    "{path} has another audience or a namespace selector, so it is left alone. Use another --role"
                )));
            }
            wanted.extend(role.workloads());
        }
        let mut role = stored.clone().unwrap_or_default();
        role.set("audience", POD_TOKEN_AUDIENCE);
        role.add_to_list(
            "bound_service_account_namespaces",
            grant.grantees.namespaces.clone(),
        );
        role.add_to_list(
            "bound_service_account_names",
            [grant.grantees.service_account.clone()],
        );
        if BTreeSet::from_iter(role.workloads()) != wanted {
            return Err(StoreError::Foreign(format!(
                "the role {} would admit each of its namespaces with each of its service accounts, which is more than \
                 was granted. Use another --role",
                grant.role
            )));
        }
        let place = Place {
            policy: format!(
                "cloudtaser-direct.{}@{}",
                grant.role,
                mount.to_string().replace('/', ":")
            ),
            store_role: path.clone(),
            role_path: path,
        };
        self.plan_with(admin, grant, place, stored, role).await
    }

    pub async fn direct_grant(
        &self,
        admin: &Token,
        mount: &AuthPath,
        role: &RoleName,
    ) -> Result<Option<Granted>, StoreError> {
        match self
            .read_role(admin, &format!("auth/{mount}/role/{role}"))
            .await?
        {
            Some(stored) => self
                .granted(admin, &mount.to_string(), role.as_str(), &stored)
                .await
                .map(Some),
            None => Ok(None),
        }
    }
}
