//! Writing a secret that is not there yet.

use std::collections::BTreeMap;

use serde_json::json;

use crate::{Fields, MountKind, Part, ReadError, Store, StoreError, Token};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Imported {
    Written,
    /// The path has these fields with these values already, and perhaps more.
    Same,
    /// The path has, or once had, something else, which stays.
    Differs,
}

impl Store {
    /// KV v1 has no check-and-set, so there a write that comes between the look and ours would be lost.
    pub async fn import(
        &self,
        admin: &Token,
        path: &str,
        fields: &Fields,
    ) -> Result<Imported, ReadError> {
        match self.read_secret(admin, path, Part::KeyValue).await {
            Err(ReadError::Store(StoreError::NotFound)) => {}
            Ok(Some(stored))
                if fields
                    .iter()
                    .all(|(name, value)| stored.fields.get(name) == Some(value)) =>
            {
                return Ok(Imported::Same);
            }
            Ok(Some(_)) | Err(ReadError::Store(StoreError::Deleted)) => {
                return Ok(Imported::Differs);
            }
            Ok(None) => return Err(StoreError::Foreign("it is not in a KV mount".into()).into()),
            Err(error) => return Err(error),
        }
        let data = BTreeMap::from_iter(
            fields
                .iter()
                .map(|(name, value)| (name, value.expose_text())),
        );
        let body = match self.mount_of(admin, path).await?.kind {
            MountKind::Kv2 => json!({ "data": data, "options": { "cas": 0 } }),
            _ => json!(data),
        };
        match self.post(admin, path, &body).await {
            Err(error) if error.is_conflict() => Ok(Imported::Differs),
            written => Ok(written.map(|()| Imported::Written)?),
        }
    }
}
