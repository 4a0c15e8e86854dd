//! Direct mode: the store's Kubernetes auth method, its roles, and a pod's own login.

use std::collections::{BTreeMap, BTreeSet};

use cloudtaser_protocol::{
    AuthPath, Grantees, POD_TOKEN_AUDIENCE, RoleName, Secret, Workload, random_bytes,
};
use reqwest::Method;
use serde_json::{Value, json};

use crate::client::NOT_IN_THE_ROLE;
use crate::error::unless_absent;
use crate::grant::Role;
use crate::secret::MountInfo;
use crate::{Grant, GrantOutcome, Granted, LoginError, Store, StoreError, Token};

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
        let status: Value = crate::client::parse(
            &self
                .send(Method::GET, "sys/seal-status", None, None)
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
            error if error.mentions("invalid role name") => LoginError::NoRole,
            error if error.mentions(NOT_IN_THE_ROLE) => LoginError::NotBound,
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
        let rehearsal = format!(
            "cloudtaser-rehearsal-{:08x}",
            u32::from_be_bytes(random_bytes())
        );
        self.enable_kubernetes(admin, &rehearsal).await?;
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
    }

    async fn configure_and_log_in(
        &self,
        admin: &Token,
        mount: &str,
        to: &Reviewer,
    ) -> Result<(), LoginError> {
        // It gives no policy. Its '_' keeps it apart from every default role.
        const PROBE: &str = "cloudtaser_probe";
        let config = json!({
            "kubernetes_host": to.api_server,
            "kubernetes_ca_cert": to.ca_pem,
            "token_reviewer_jwt": to.token.expose_text(),
            "disable_local_ca_jwt": true,
        });
        self.post(admin, &format!("auth/{mount}/config"), &config)
            .await?;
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

    /// As [`Store::grant`]. The store sees no image and no agent, so the grant's demands cannot be written.
    pub async fn grant_directly(
        &self,
        admin: &Token,
        mount: &AuthPath,
        grant: &Grant<'_>,
    ) -> Result<GrantOutcome, StoreError> {
        let path = format!("auth/{mount}/role/{}", grant.role);
        let policy_name = format!(
            "cloudtaser-direct.{}@{}",
            grant.role,
            mount.to_string().replace('/', ":")
        );
        let stored = unless_absent(self.get::<Role>(admin, &path).await)?;
        let is_new = stored.is_none();
        let mut role = match stored {
            Some(role)
                if role.audience == POD_TOKEN_AUDIENCE
                    && role.bound_service_account_namespace_selector.is_empty() =>
            {
                role
            }
            Some(_) => {
                return Err(StoreError::Foreign(format!(
                    "{path} has another audience or a namespace selector, so it is left alone. Use another --role"
                )));
            }
            None => Role::default(),
        };
        if !role.admit(grant.grantees) {
            return Err(StoreError::Foreign(format!(
                "the role {} would admit each of its namespaces with each of its service accounts, which is more than \
                 was granted. Use another --role",
                grant.role
            )));
        }
        let policy = self
            .add_to_policy(admin, &policy_name, grant.paths, is_new)
            .await?;
        role.token_policies.insert(policy_name);
        let written = json!({
            "bound_service_account_namespaces": role.bound_service_account_namespaces,
            "bound_service_account_names": role.bound_service_account_names,
            "audience": POD_TOKEN_AUDIENCE,
            "token_policies": role.token_policies,
            "token_no_default_policy": true,
            "token_period": role.period_after(grant),
        });
        self.post(admin, &path, &written).await?;
        let workloads = role.pairs().into_iter().collect();
        Ok(GrantOutcome {
            store_role: path,
            workloads,
            paths: policy.readable().collect(),
            demands: role.demands()?,
        })
    }

    pub async fn direct_grant(
        &self,
        admin: &Token,
        mount: &AuthPath,
        role: &RoleName,
    ) -> Result<Option<Granted>, StoreError> {
        let Some(stored) = unless_absent(
            self.get::<Role>(admin, &format!("auth/{mount}/role/{role}"))
                .await,
        )?
        else {
            return Ok(None);
        };
        let workloads = stored.pairs().into_iter().collect();
        self.granted(
            admin,
            &mount.to_string(),
            &role.to_string(),
            workloads,
            &stored,
        )
        .await
        .map(Some)
    }
}

impl Role {
    fn pairs(&self) -> BTreeSet<String> {
        let (namespaces, accounts) = (
            &self.bound_service_account_namespaces,
            &self.bound_service_account_names,
        );
        namespaces
            .iter()
            .flat_map(|it| {
                accounts
                    .iter()
                    .map(move |account| format!("{it}/{account}"))
            })
            .collect()
    }

    /// Returns whether the two lists then admit nobody else.
    fn admit(&mut self, grantees: &Grantees) -> bool {
        let mut wanted = self.pairs();
        wanted.extend(grantees.patterns());
        self.bound_service_account_namespaces
            .extend(grantees.namespaces.clone());
        self.bound_service_account_names
            .insert(grantees.service_account.clone());
        self.pairs() == wanted
    }
}
