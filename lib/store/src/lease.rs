//! Renewing a workload's token and its leases. The store may grant less time than was asked for.

use std::time::Duration;

use cloudtaser_protocol::wire::Lease;
use reqwest::Method;
use serde::Deserialize;
use serde_json::json;

use crate::client::parse;
use crate::{Store, StoreError, Token};

pub(crate) const RENEW_TOKEN: &str = "auth/token/renew-self";
pub(crate) const RENEW_LEASE: &str = "sys/leases/renew";

#[derive(Debug)]
pub enum RenewError {
    /// It has expired or was revoked.
    Gone,
    Store(StoreError),
}

#[derive(Deserialize)]
struct Renewed {
    lease_duration: u64,
}

impl Store {
    /// Returns how long it now has.
    pub async fn renew_token(&self, token: &Token) -> Result<Duration, RenewError> {
        #[derive(Deserialize)]
        struct Reply {
            auth: Renewed,
        }

        let reply = self
            .send(Method::POST, RENEW_TOKEN, Some(token), None)
            .await?;
        Ok(Duration::from_secs(
            parse::<Reply>(&reply)?.auth.lease_duration,
        ))
    }

    /// Asks for its first duration again, and returns how long it now has.
    pub async fn renew_lease(&self, token: &Token, lease: &Lease) -> Result<Duration, RenewError> {
        let body = json!({ "lease_id": lease.id, "increment": lease.seconds });
        let reply = self
            .send(Method::POST, RENEW_LEASE, Some(token), Some(&body))
            .await?;
        Ok(Duration::from_secs(
            parse::<Renewed>(&reply)?.lease_duration,
        ))
    }
}

impl From<StoreError> for RenewError {
    fn from(error: StoreError) -> Self {
        let words = [
            "lease not found",
            "lease expired",
            "invalid lease",
            "past the max TTL",
            "token not found",
        ];
        if error == StoreError::Denied || words.iter().any(|it| error.mentions(it)) {
            Self::Gone
        } else {
            Self::Store(error)
        }
    }
}
