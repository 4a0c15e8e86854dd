//! A grant is one role and one policy: ordinary store objects.

use std::collections::BTreeSet;

use cloudtaser_protocol::image::spellings;
use cloudtaser_protocol::{Grantees, Label, PathPattern, RoleName};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::error::unless_absent;
use crate::login::{WORKLOAD_AUDIENCE, store_role, subject};
use crate::{AUTH_MOUNT, Store, StoreError, Token};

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

/// The role after a grant was added to it.
pub struct GrantOutcome {
    pub store_role: String,
    /// Each is `NAMESPACE/SERVICE_ACCOUNT`.
    pub workloads: Vec<String>,
    pub paths: Vec<String>,
    pub demands: Demands,
}

/// What a role asks of a container, beside whose it is.
#[derive(Clone, Serialize)]
pub struct Demands {
    pub require_enforced: bool,
    /// Empty means any.
    pub images: Vec<String>,
}

impl std::fmt::Display for Demands {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let images =
            (!self.images.is_empty()).then(|| format!("image {}", self.images.join(" or ")));
        f.write_str(
            &Vec::from_iter(
                self.require_enforced
                    .then(|| "enforced".into())
                    .into_iter()
                    .chain(images),
            )
            .join(", "),
        )
    }
}

/// The parts of an existing role that a grant adds to or keeps.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Role {
    bound_claims: Option<Map<String, Value>>,
    bound_claims_type: Option<String>,
    pub token_policies: BTreeSet<String>,
    token_period: u64,
    /// These four are of a Kubernetes auth role.
    pub audience: String,
    pub bound_service_account_namespace_selector: String,
    pub bound_service_account_namespaces: BTreeSet<String>,
    pub bound_service_account_names: BTreeSet<String>,
}

impl Role {
    pub(crate) fn period_after(&self, grant: &Grant<'_>) -> u64 {
        grant
            .token_period
            .or(Some(self.token_period).filter(|it| *it > 0))
            .unwrap_or(TOKEN_PERIOD_SECONDS)
    }

    pub(crate) fn subjects(&self) -> Result<BTreeSet<String>, StoreError> {
        self.claim("sub")
    }

    pub(crate) fn demands(&self) -> Result<Demands, StoreError> {
        let images = self.claim("image")?.into_iter().collect();
        Ok(Demands {
            require_enforced: self.claim("enforced")?.iter().eq(["true"]),
            images,
        })
    }

    /// The values that a claim is bound to.
    pub(crate) fn claim(&self, name: &str) -> Result<BTreeSet<String>, StoreError> {
        match self
            .bound_claims
            .as_ref()
            .and_then(|claims| claims.get(name))
        {
            Some(Value::String(only)) => Ok([only.clone()].into()),
            Some(list) => BTreeSet::deserialize(list).map_err(|_| StoreError::Malformed),
            None => Ok(BTreeSet::new()),
        }
    }
}

pub(crate) fn role_path(store_role: &str) -> String {
    format!("auth/{AUTH_MOUNT}/role/{store_role}")
}

pub(crate) fn policy_of(store_role: &str) -> String {
    format!("cloudtaser.{store_role}")
}

impl Store {
    /// Adds the workload and the paths to the role, and takes nothing away. Callers hold the registry's lock, since
    /// roles and policies have no check-and-set.
    pub async fn grant(
        &self,
        admin: &Token,
        grant: &Grant<'_>,
    ) -> Result<GrantOutcome, StoreError> {
        let store_role = store_role(grant.cluster, grant.role);
        let (role_path, policy_name) = (role_path(&store_role), policy_of(&store_role));
        let role: Option<Role> = unless_absent(self.get(admin, &role_path).await)?;
        let policy = self
            .add_to_policy(admin, &policy_name, grant.paths, role.is_none())
            .await?;
        let mut role = role.unwrap_or_default();

        // Binding `sub` admits exact pairs. Lists of namespaces and service accounts would admit every pairing.
        let mut subjects = role.subjects()?;
        let claims = role.bound_claims.get_or_insert_default();
        subjects.extend(
            grant
                .grantees
                .patterns()
                .iter()
                .map(|pattern| subject(grant.cluster, pattern)),
        );
        if grant.grantees.to_string().contains('*') {
            role.bound_claims_type = Some("glob".into());
        }
        claims.insert("sub".into(), json!(subjects));
        claims.insert("cluster".into(), json!(grant.cluster));
        claims.extend(
            grant
                .require_enforced
                .then(|| ("enforced".into(), json!("true"))),
        );
        if !grant.images.is_empty() {
            claims.insert(
                "image".into(),
                grant
                    .images
                    .iter()
                    .flat_map(|image| spellings(image))
                    .collect(),
            );
            role.bound_claims_type = Some("glob".into());
        }
        role.token_policies.insert(policy_name);
        let demands = role.demands()?;
        let role = json!({
            "role_type": "jwt",
            "user_claim": "sub",
            "bound_audiences": [WORKLOAD_AUDIENCE],
            "bound_claims": role.bound_claims,
            "bound_claims_type": role.bound_claims_type.as_deref().unwrap_or("string"),
            "claim_mappings": { "cluster": "cluster", "namespace": "namespace", "service_account": "service_account" },
            "token_policies": role.token_policies,
            "token_no_default_policy": true,
            "token_period": role.period_after(grant),
        });
        self.post(admin, &role_path, &role).await?;

        let workload = |subject: &String| {
            subject
                .split_once('/')
                .map(|(_cluster, workload)| workload.to_owned())
        };
        Ok(GrantOutcome {
            store_role,
            workloads: subjects.iter().filter_map(workload).collect(),
            paths: policy.readable().collect(),
            demands,
        })
    }
}
