//! Reads and writes the JSON records in the registry's KV v2 mount. Each write is a check-and-set.

use cloudtaser_protocol::REGISTRY_MOUNT;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tracing::debug;
use vaultrs::api::kv2::requests::{
    DeleteSecretMetadataRequest, DestroySecretVersionsRequest, ListSecretsRequest,
    ReadSecretMetadataRequest, ReadSecretRequest, SetSecretRequest, SetSecretRequestOptions,
};
use vaultrs::api::kv2::responses::ReadSecretResponse;

use crate::client::{ReadFrom, Store, parse_data};
use crate::error::StoreError;
use crate::request::{Request, Token};

/// The version of a record that a write must still find. The default is "never written".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Revision(pub u64);

impl Store {
    /// Returns the record's content, if it has any, and the revision that the next write has to name.
    pub async fn read_record(
        &self,
        token: &Token,
        name: &str,
        from: ReadFrom,
    ) -> Result<(Option<Value>, Revision), StoreError> {
        let endpoint = ReadSecretRequest {
            mount: REGISTRY_MOUNT.into(),
            path: name.into(),
            version: None,
        };
        match self.send_to(from, Request::typed(token, endpoint)?).await {
            Ok(body) => {
                let record: ReadSecretResponse = parse_data(&body)?;
                Ok((Some(record.data), Revision(record.metadata.version)))
            }
            Err(StoreError::NotFound) => Ok((None, Revision::default())),
            // After `bao kv delete`, the next write has to name the deleted version.
            Err(StoreError::Deleted) => {
                debug!(record = name, "the record's latest version is deleted");
                Ok((None, self.latest_revision(token, name).await?))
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
        // vaultrs takes 32 bits, which last for 136 years at one write a second.
        let cas = u32::try_from(read_at.0).map_err(|_| StoreError::Malformed)?;
        let endpoint = SetSecretRequest {
            mount: REGISTRY_MOUNT.into(),
            path: name.into(),
            data: record,
            options: Some(SetSecretRequestOptions { cas }),
        };
        self.execute(Request::typed(token, endpoint)?).await
    }

    /// The empty `folder` is the top of the registry.
    pub async fn list_records(
        &self,
        token: &Token,
        folder: &str,
    ) -> Result<Vec<String>, StoreError> {
        let endpoint = ListSecretsRequest {
            mount: REGISTRY_MOUNT.into(),
            path: folder.into(),
        };
        self.list(Request::typed(token, endpoint)?).await
    }

    /// Deletes the record with all its versions.
    pub(crate) async fn delete_record(&self, admin: &Token, name: &str) -> Result<(), StoreError> {
        let endpoint = DeleteSecretMetadataRequest {
            mount: REGISTRY_MOUNT.into(),
            path: name.into(),
        };
        self.execute(Request::typed(admin, endpoint)?).await
    }

    /// Erases every version of the record but the latest.
    pub async fn erase_record_history(&self, admin: &Token, name: &str) -> Result<(), StoreError> {
        let endpoint = ReadSecretMetadataRequest {
            mount: REGISTRY_MOUNT.into(),
            path: name.into(),
        };
        let metadata = self.read_typed(admin, endpoint).await?;
        let versions = Vec::from_iter(metadata.oldest_version.max(1)..metadata.current_version);
        if versions.is_empty() {
            return Ok(());
        }
        let endpoint = DestroySecretVersionsRequest {
            mount: REGISTRY_MOUNT.into(),
            path: name.into(),
            versions,
        };
        self.execute(Request::typed(admin, endpoint)?).await
    }

    async fn latest_revision(&self, token: &Token, name: &str) -> Result<Revision, StoreError> {
        let endpoint = ReadSecretMetadataRequest {
            mount: REGISTRY_MOUNT.into(),
            path: name.into(),
        };
        let metadata = self.read_typed(token, endpoint).await?;
        Ok(Revision(metadata.current_version))
    }
}
