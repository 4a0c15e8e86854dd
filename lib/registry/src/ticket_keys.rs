//! The keys that seal tickets. They are no part of a [`Snapshot`](crate::Snapshot), which is also written to disk.

use cloudtaser_protocol::{Secret, random_bytes};
use data_encoding::HEXLOWER;
use serde::{Deserialize, Serialize};

use crate::stored::encode;
use crate::{Registry, RegistryError};

pub(crate) const RECORD: &str = "tickets";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Record {
    keys: Vec<String>,
}

/// A lease ticket is sealed once, so it opens until this many later keys have been made.
const MAX_KEYS: usize = 8;

impl Registry<'_> {
    /// Makes a new key the one that seals.
    pub async fn rotate_ticket_key(&self) -> Result<(), RegistryError> {
        self.update(RECORD, |record: &mut Record| {
            record
                .keys
                .insert(0, HEXLOWER.encode(&random_bytes::<32>()));
            record.keys.truncate(MAX_KEYS);
        })
        .await
    }

    /// Whatever state the record is in. The next Port that needs a key makes one.
    pub async fn discard_ticket_keys(&self) -> Result<(), RegistryError> {
        self.update_json(RECORD, |_| Ok((Some(encode(&Record::default())), ())))
            .await
    }

    /// The first seals, and each of them opens. The first Port that needs one makes it.
    pub async fn ticket_keys(&self) -> Result<Vec<Secret>, RegistryError> {
        let keys = self.update(RECORD, |record: &mut Record| {
            record.keys.extend(
                record
                    .keys
                    .is_empty()
                    .then(|| HEXLOWER.encode(&random_bytes::<32>())),
            );
            record
                .keys
                .iter()
                .map(|key| HEXLOWER.decode(key.as_bytes()).ok().map(Secret::from))
                .collect::<Option<_>>()
        });
        keys.await?
            .ok_or_else(|| RegistryError::Damaged(RECORD.into()))
    }
}
