//! Has a PKI role sign a key or issue one.
//!
//! The call is written by hand. The types of vaultrs have no path with an issuer, and hold the key in a `String`.

use std::collections::BTreeMap;

use cloudtaser_protocol::Secret;
use cloudtaser_protocol::call::Call;
use cloudtaser_protocol::wire::KeyDemand;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use crate::client::Store;
use crate::engines::PathKind;
use crate::error::{StoreError, parse_json};
use crate::queues::Queue;
use crate::request::{Request, Token};

const KEY_ALGORITHMS: [&str; 3] = ["rsa", "ec", "ed25519"];
const KEY_TOO_SHORT: &str = "role requires a minimum of a 0-bit key, but CSR's key is 0 bits";

pub struct Certificate {
    /// The `data` of the reply, as JSON.
    pub data: Secret,
    pub serial_number: String,
    /// By the store's clock.
    pub seconds_left: u64,
    /// The role has `generate_lease`, so the certificate is revoked with the token that asked for it.
    pub has_lease: bool,
}

impl Certificate {
    pub fn data_without_private_key(&self) -> Result<Secret, StoreError> {
        let mut fields: BTreeMap<&str, &RawValue> = parse_json(self.data.expose())?;
        fields.remove("private_key");
        let json = serde_json::to_vec(&fields).map_err(|_| StoreError::Malformed)?;
        Ok(json.into())
    }
}

#[derive(Debug)]
pub enum IssueError {
    /// The path is no role's `sign` or `issue` in a PKI mount, so nothing was sent.
    NotARole,
    NeedsAnotherKey(KeyDemand),
    Store(StoreError),
}

impl From<StoreError> for IssueError {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

impl Store {
    /// This is the only place where a workload's request becomes a write. The store names the mount anew each time.
    pub async fn issue_certificate(
        &self,
        token: &Token,
        call: &Call,
    ) -> Result<Certificate, IssueError> {
        #[derive(Deserialize)]
        struct Reply<'a> {
            #[serde(borrow)]
            data: &'a RawValue,
            #[serde(default)]
            lease_id: String,
        }
        #[derive(Deserialize)]
        struct Data {
            serial_number: String,
            expiration: i64,
        }

        let path = call.path.as_str();
        let mount = self.mount_of(token, path).await?;
        if !matches!(mount.kind_of(path), Ok(PathKind::Certificate(_))) {
            return Err(IssueError::NotARole);
        }
        let request = Request::post(token, path, json!(call.parameters))
            .in_queue(Queue::Engine { path: path.into() });
        let body = self
            .send(request)
            .await
            .map_err(|error| match key_demand_in(&error) {
                Some(demand) => IssueError::NeedsAnotherKey(demand),
                None => IssueError::Store(error),
            })?;

        let reply: Reply<'_> = parse_json(&body)?;
        let data: Data = parse_json(reply.data.get().as_bytes())?;
        let seconds_left = data.expiration.saturating_sub(self.now().as_second());
        Ok(Certificate {
            data: reply.data.get().to_owned().into(),
            serial_number: data.serial_number,
            seconds_left: seconds_left.try_into().unwrap_or(0),
            has_lease: !reply.lease_id.is_empty(),
        })
    }

    /// Whether the role gives its certificates leases. It is false if the token may not read the role.
    pub async fn role_generates_leases(
        &self,
        token: &Token,
        mount_path: &str,
        role: &str,
    ) -> Result<bool, StoreError> {
        #[derive(Deserialize)]
        struct Role {
            #[serde(default)]
            generate_lease: bool,
        }

        match self
            .read::<Role>(Request::get(token, format!("{mount_path}roles/{role}")))
            .await
        {
            Ok(role) => Ok(role.generate_lease),
            Err(StoreError::Denied | StoreError::NotFound) => Ok(false),
            Err(error) => Err(error),
        }
    }
}

/// A workload may not read its role, so only the store's refusal tells which keys that signs.
fn key_demand_in(error: &StoreError) -> Option<KeyDemand> {
    for algorithm in KEY_ALGORITHMS {
        if error.has_message(&[&format!("role requires keys of type {algorithm}")]) {
            return Some(KeyDemand {
                algorithm: algorithm.into(),
                least_bits: 0,
            });
        }
    }
    let least_bits = *error.numbers_in_message(KEY_TOO_SHORT)?.first()?;
    Some(KeyDemand {
        algorithm: String::new(),
        least_bits,
    })
}
