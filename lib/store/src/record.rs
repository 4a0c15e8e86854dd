//! Versioned JSON records in the registry's KV v2 mount, written with check-and-set.

use cloudtaser_protocol::REGISTRY_MOUNT;
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::client::{Reply, Request, parse};
use crate::{ReadFrom, Store, StoreError, Token};

/// The version of a record that a write must still find. The default is "never written".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Revision(pub u64);

impl Store {
    pub async fn read_record(
        &self,
        token: &Token,
        name: &str,
        from: ReadFrom,
    ) -> Result<(Option<Value>, Revision), StoreError> {
        #[derive(Deserialize)]
        struct Version {
            data: Value,
            metadata: Metadata,
        }
        #[derive(Deserialize)]
        struct Metadata {
            #[serde(alias = "current_version")]
            version: Revision,
        }

        let path = format!("{REGISTRY_MOUNT}/data/{name}");
        match self
            .read_from(from, Request::new(Method::GET, &path, Some(token)))
            .await
        {
            Ok(reply) => {
                let version = parse::<Reply<Version>>(&reply)?.data;
                Ok((Some(version.data), version.metadata.version))
            }
            Err(StoreError::NotFound) => Ok((None, Revision::default())),
            // After `bao kv delete`, the next write has to name the deleted version.
            Err(StoreError::Deleted) => {
                let metadata: Metadata = self
                    .get(token, &format!("{REGISTRY_MOUNT}/metadata/{name}"))
                    .await?;
                Ok((None, metadata.version))
            }
            Err(error) => Err(error),
        }
    }

    /// Fails with [`StoreError::Conflict`] unless the record is still at `read_at`.
    pub async fn write_record(
        &self,
        token: &Token,
        name: &str,
        record: Value,
        read_at: Revision,
    ) -> Result<(), StoreError> {
        let body = json!({ "data": record, "options": { "cas": read_at.0 } });
        self.post(token, &format!("{REGISTRY_MOUNT}/data/{name}"), &body)
            .await
            .map(drop)
    }

    pub async fn list_records(
        &self,
        token: &Token,
        folder: &str,
    ) -> Result<Vec<String>, StoreError> {
        self.list(token, &format!("{REGISTRY_MOUNT}/metadata/{folder}"))
            .await
    }
}
