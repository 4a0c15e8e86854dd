//! Versioned JSON records in the registry's KV v2 mount, written with check-and-set.

use cloudtaser_protocol::REGISTRY_MOUNT;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Store, StoreError, Token};

/// The version of a record that a write must still find. The default is "never written".
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Revision(u64);

impl Store {
    pub async fn read_record(
        &self,
        token: &Token,
        name: &str,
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

        match self
            .get::<Version>(token, &format!("{REGISTRY_MOUNT}/data/{name}"))
            .await
        {
            Ok(version) => Ok((Some(version.data), version.metadata.version)),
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

    /// Fails with a conflict ([`StoreError::is_conflict`]) unless the record is still at `read_at`.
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
