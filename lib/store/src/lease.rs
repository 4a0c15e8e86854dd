//! Renewing a workload's token and its leases, finding them, and seeing them end.

use std::time::Duration;

use cloudtaser_protocol::wire::Lease;
use cloudtaser_protocol::{Label, RoleName, covers};
use futures::{StreamExt, TryStreamExt, stream};
use reqwest::Method;
use serde::Deserialize;
use serde_json::json;

use crate::client::{Reply, Request, parse};
use crate::login::store_role;
use crate::queues::Queue;
use crate::{AUTH_MOUNT, CONCURRENT_READS, Store, StoreError, Token};

pub(crate) const RENEW_TOKEN: &str = "auth/token/renew-self";
pub(crate) const RENEW_LEASE: &str = "sys/leases/renew";
pub(crate) const LOOK_UP_LEASE: &str = "sys/leases/lookup";

const GONE: [&str; 7] = [
    "lease not found",
    "lease expired",
    "lease is expired and has failed previous revocation attempts",
    "invalid lease",
    "past the max TTL, cannot renew",
    "failed to renew entry: past the max TTL, cannot renew",
    "token not found",
];

#[derive(Debug)]
pub enum RenewError {
    /// It has expired or was revoked.
    Gone,
    Store(StoreError),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LeaseState {
    Live,
    /// It has expired or was revoked, and the store has not yet managed to take its credentials back.
    Ending,
    Gone,
}

#[derive(Deserialize)]
struct Renewed {
    lease_duration: u64,
}

impl Store {
    /// Returns how long it now has.
    pub async fn renew_token(&self, token: &Token) -> Result<Duration, RenewError> {
        #[derive(Deserialize)]
        struct Renewal {
            auth: Renewed,
        }

        let request = Request::new(Method::POST, RENEW_TOKEN, Some(token));
        let reply = self.send(request.in_queue(Queue::TokenRenewals)).await?;
        Ok(Duration::from_secs(
            parse::<Renewal>(&reply)?.auth.lease_duration,
        ))
    }

    /// Asks for its first duration again, and returns how long it now has, which may be less.
    pub async fn renew_lease(&self, token: &Token, lease: &Lease) -> Result<Duration, RenewError> {
        let body = json!({ "lease_id": lease.id, "increment": lease.seconds });
        let request = Request::new(Method::POST, RENEW_LEASE, Some(token)).with_body(&body);
        let reply = self
            .send(request.in_queue(Queue::LeaseRenewals {
                path: lease.path.clone(),
            }))
            .await?;
        Ok(Duration::from_secs(
            parse::<Renewed>(&reply)?.lease_duration,
        ))
    }

    /// Revoking a token only marks its leases as expired, so this is how to tell that their credentials are gone.
    pub async fn lease_state(&self, token: &Token, id: &str) -> Result<LeaseState, StoreError> {
        #[derive(Deserialize)]
        struct Found {
            ttl: i64,
        }

        match self
            .post(token, LOOK_UP_LEASE, &json!({ "lease_id": id }))
            .await
        {
            Ok(reply) if parse::<Reply<Found>>(&reply)?.data.ttl > 0 => Ok(LeaseState::Live),
            Ok(_) => Ok(LeaseState::Ending),
            Err(error) if error.says(&["invalid lease"]) => Ok(LeaseState::Gone),
            Err(error) => Err(error),
        }
    }

    /// The ids of the leases of every path that `pattern` covers, whoever holds them.
    pub async fn leases_under(
        &self,
        admin: &Token,
        pattern: &str,
    ) -> Result<Vec<String>, StoreError> {
        let literal = pattern
            .split('/')
            .take_while(|segment| *segment != "+" && !segment.ends_with('*'));
        let mut folders = vec![Vec::from_iter(literal).join("/")];
        let mut ids = Vec::new();
        while let Some(folder) = folders.pop() {
            for name in self
                .list(admin, &format!("{LOOK_UP_LEASE}/{folder}"))
                .await?
            {
                match name.strip_suffix('/') {
                    Some(inner) => folders.push(format!("{folder}/{inner}")),
                    None if covers(pattern, &folder) => ids.push(format!("{folder}/{name}")),
                    None => {}
                }
            }
        }
        Ok(ids)
    }

    /// Revokes a role's tokens, and with them their leases, where `is_wanted` takes their `NAMESPACE/SERVICE_ACCOUNT`.
    /// The store has no index by role, so this looks at each of its tokens.
    pub async fn revoke_logins(
        &self,
        admin: &Token,
        cluster: &Label,
        role: &RoleName,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<(), StoreError> {
        #[derive(Deserialize)]
        struct Login {
            path: String,
            meta: Option<Metadata>,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Metadata {
            role: String,
            namespace: String,
            service_account: String,
        }

        let revoke_if_wanted = async |accessor: String| {
            let body = json!({ "accessor": accessor });
            let login = match self.post(admin, "auth/token/lookup-accessor", &body).await {
                Ok(reply) => parse::<Reply<Login>>(&reply)?.data,
                // It has ended since the listing.
                Err(StoreError::Rejected { status: 400, .. }) => return Ok(()),
                // A token that is being revoked is a 403 too. Without the right, every look-up is.
                Err(StoreError::Denied)
                    if self
                        .list(admin, "auth/token/accessors")
                        .await?
                        .iter()
                        .all(|known| *known != accessor) =>
                {
                    return Ok(());
                }
                Err(error) => return Err(error),
            };
            let holder = login.meta.unwrap_or_default();
            if login.path == format!("auth/{AUTH_MOUNT}/login")
                && holder.role == store_role(cluster, role)
                && is_wanted(&format!("{}/{}", holder.namespace, holder.service_account))
            {
                self.post(admin, "auth/token/revoke-accessor", &body)
                    .await?;
            }
            Ok(())
        };
        let accessors = self.list(admin, "auth/token/accessors").await?;
        stream::iter(accessors)
            .map(Ok)
            .try_for_each_concurrent(CONCURRENT_READS, revoke_if_wanted)
            .await
    }
}

impl From<StoreError> for RenewError {
    fn from(error: StoreError) -> Self {
        if error == StoreError::Denied || error.says(&GONE) {
            Self::Gone
        } else {
            Self::Store(error)
        }
    }
}
