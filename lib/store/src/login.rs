//! Logging in with a JWT that the Port signs: as itself for the registry, or as a workload for its secrets.

use std::time::Duration;

use cloudtaser_protocol::{Label, RoleName, SecretKey, Workload};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::client::{Request, parse};
use crate::queues::Queue;
use crate::{AUTH_MOUNT, Store, StoreError, Token};

pub(crate) const REVOKE_TOKEN: &str = "auth/token/revoke-self";
pub(crate) const ISSUER: &str = "cloudtaser-port";
/// Separate audiences keep a workload's JWT from opening the registry, whatever a role says.
pub(crate) const REGISTRY_AUDIENCE: &str = "cloudtaser-registry";
pub(crate) const WORKLOAD_AUDIENCE: &str = "cloudtaser-workload";
/// The Port's role and subject. It has no dot or slash, so it is no cluster's role and no workload's subject.
pub(crate) const PORT_ROLE: &str = "port";

/// How long the token from [`Store::login_as_port`] lives.
pub const PORT_TOKEN_LIFETIME: Duration = Duration::from_secs(600);
const JWT_LIFETIME_SECONDS: u64 = 60;

const KEY_NOT_TRUSTED: [&str; 3] = [
    "error validating token: error verifying token signature: no known key successfully validated the token signature",
    "error validating token: invalid issuer (iss) claim",
    "could not load configuration",
];
const CLOCK_SKEW: [&str; 3] = [
    "error validating token: invalid not before (nbf) claim: token not yet valid",
    "error validating token: invalid expiration time (exp) claim: token is expired",
    "error validating token: invalid issued at (iat) claim: token issued in the future",
];

/// What the Port has verified about a workload.
pub struct WorkloadClaims<'a> {
    pub cluster: &'a Label,
    pub workload: &'a Workload,
    pub image: &'a str,
    pub enforced: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LoginError {
    #[error("the store has no such role")]
    NoRole,
    #[error("the role is bound to others")]
    NotBound,
    /// The store checks claims in any order, so with this and the next the role may also be bound to others.
    #[error("the role demands another image")]
    OtherImage,
    #[error("the role demands an enforced container")]
    NotEnforced,
    #[error("the store has no auth/{AUTH_MOUNT} in the namespace {0:?}")]
    NoMount(String),
    #[error("the store does not trust the Port's key")]
    KeyNotTrusted,
    #[error("the clocks of the Port and the store differ by more than a minute")]
    ClockSkew,
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl LoginError {
    /// Whether this role is not for this container, so that another role may be.
    pub fn is_no_grant(&self) -> bool {
        matches!(
            self,
            Self::NoRole | Self::NotBound | Self::OtherImage | Self::NotEnforced
        )
    }
}

/// The role's name in the store.
pub(crate) fn store_role(cluster: &Label, role: &RoleName) -> String {
    format!("{cluster}.{role}")
}

/// One store entity per service account. A coarser subject lets one namespace's login redirect another's templated
/// policy, and a finer one leaves an entity per pod for ever.
pub(crate) fn subject(cluster: &Label, workload: impl std::fmt::Display) -> String {
    format!("{cluster}/{workload}")
}

impl Store {
    pub async fn login_as_port(&self, key: &SecretKey) -> Result<Token, LoginError> {
        let login = self
            .login(
                key,
                PORT_ROLE,
                REGISTRY_AUDIENCE,
                json!({ "sub": PORT_ROLE }),
            )
            .await;
        login.map_err(|error| match error {
            // Without the mount, the login path is an ordinary one that needs a token.
            LoginError::Store(error)
                if matches!(error, StoreError::Denied | StoreError::NotFound)
                    || error.says(&["missing client token"]) =>
            {
                LoginError::NoMount(self.namespace().unwrap_or("root").to_owned())
            }
            error => error,
        })
    }

    pub async fn login_as_workload(
        &self,
        key: &SecretKey,
        role: &RoleName,
        who: &WorkloadClaims<'_>,
    ) -> Result<Token, LoginError> {
        let claims = json!({
            "sub": subject(who.cluster, who.workload),
            "cluster": who.cluster,
            "namespace": who.workload.namespace(),
            "service_account": who.workload.service_account(),
            "image": who.image,
            "enforced": who.enforced.to_string(),
        });
        let login = self
            .login(
                key,
                &store_role(who.cluster, role),
                WORKLOAD_AUDIENCE,
                claims,
            )
            .await;
        login.map_err(|error| match error {
            // A role can bind much else, such as other claims or an address.
            LoginError::Store(StoreError::Rejected { status: 400, .. } | StoreError::Denied) => {
                LoginError::NotBound
            }
            error => error,
        })
    }

    pub async fn revoke(&self, token: &Token) -> Result<(), StoreError> {
        let request = Request::new(Method::POST, REVOKE_TOKEN, Some(token));
        self.send(request.in_queue(Queue::Revocations))
            .await
            .map(drop)
    }

    async fn login(
        &self,
        key: &SecretKey,
        role: &str,
        audience: &str,
        claims: Value,
    ) -> Result<Token, LoginError> {
        self.log_in_at(AUTH_MOUNT, role, &sign(key, audience, claims)?)
            .await
            .map_err(|error| explain(error, role))
    }

    pub(crate) async fn log_in_at(
        &self,
        mount: &str,
        role: &str,
        jwt: &str,
    ) -> Result<Token, StoreError> {
        #[derive(Deserialize)]
        struct Login {
            auth: Auth,
        }
        #[derive(Deserialize)]
        struct Auth {
            client_token: Token,
        }

        let body = json!({ "role": role, "jwt": jwt });
        let path = format!("auth/{mount}/login");
        let request = Request::new(Method::POST, &path, None).with_body(&body);
        let reply = self.send(request.in_queue(Queue::Logins)).await?;
        Ok(parse::<Login>(&reply)?.auth.client_token)
    }
}

fn sign(key: &SecretKey, audience: &str, claims: Value) -> Result<String, StoreError> {
    #[derive(serde::Serialize)]
    struct Claims<'a> {
        iss: &'a str,
        aud: &'a str,
        iat: u64,
        nbf: u64,
        exp: u64,
        #[serde(flatten)]
        about: Value,
    }

    let now = jsonwebtoken::get_current_timestamp();
    let claims = Claims {
        iss: ISSUER,
        aud: audience,
        iat: now,
        nbf: now,
        exp: now + JWT_LIFETIME_SECONDS,
        about: claims,
    };
    let der = key
        .to_der()
        .map_err(|error| StoreError::Settings(error.to_string()))?;
    jsonwebtoken::encode(
        &Header::new(Algorithm::EdDSA),
        &claims,
        &EncodingKey::from_ed_der(der.expose()),
    )
    .map_err(|error| StoreError::Settings(format!("cannot sign with the Port's key: {error}")))
}

fn explain(error: StoreError, role: &str) -> LoginError {
    let differs = |claim: &str| {
        error.says(&[&format!("error validating claims: claim {claim:?} does not match any associated bound claim values")])
    };
    if error.says(&KEY_NOT_TRUSTED) {
        LoginError::KeyNotTrusted
    } else if error.says(&CLOCK_SKEW) {
        LoginError::ClockSkew
    } else if error.says(&[&format!("role {role:?} could not be found")]) {
        LoginError::NoRole
    } else if differs("image") {
        LoginError::OtherImage
    } else if differs("enforced") {
        LoginError::NotEnforced
    } else {
        LoginError::Store(error)
    }
}
