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
        if let Some(found) = self.compare(admin, path, fields).await? {
            return Ok(found);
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
            // Perhaps another import got there first, with the same values.
            Err(StoreError::Conflict) => Ok(self
                .compare(admin, path, fields)
                .await?
                .unwrap_or(Imported::Differs)),
            Err(error) => Err(error.into()),
            Ok(_) => Ok(Imported::Written),
        }
    }

    /// Nothing, if the path has never had a value.
    async fn compare(
        &self,
        admin: &Token,
        path: &str,
        fields: &Fields,
    ) -> Result<Option<Imported>, ReadError> {
        let stored = match self.read_secret(admin, path, Part::KeyValue).await {
            Ok(Some(stored)) => stored.fields,
            Ok(None) => return Err(StoreError::Foreign("it is not in a KV mount".into()).into()),
            Err(ReadError::Store(StoreError::NotFound)) => return Ok(None),
            Err(ReadError::Store(StoreError::Deleted)) => return Ok(Some(Imported::Differs)),
            Err(error) => return Err(error),
        };
        let is_same = fields
            .iter()
            .all(|(name, value)| stored.get(name) == Some(value));
        Ok(Some(if is_same {
            Imported::Same
        } else {
            Imported::Differs
        }))
    }
}
