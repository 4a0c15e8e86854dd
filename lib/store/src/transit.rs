//! Makes Transit keys, and has them make and unwrap data keys.
//!
//! The calls are written by hand, since the types of vaultrs hold a data key in a `String`.

use cloudtaser_protocol::transit::{TransitKey, operation_paths};
use cloudtaser_protocol::{Secret, volume};
use data_encoding::BASE64;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::client::Store;
use crate::error::{StoreError, none_if_not_found};
use crate::request::{Request, Token};

const USUAL_TYPE: &str = "aes256-gcm96";
const SYMMETRIC_TYPES: [&str; 4] = [
    USUAL_TYPE,
    "aes128-gcm96",
    "chacha20-poly1305",
    "xchacha20-poly1305",
];

#[derive(Deserialize)]
pub struct KeySettings {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    derived: bool,
    #[serde(default)]
    pub exportable: bool,
    #[serde(default)]
    pub deletion_allowed: bool,
    pub latest_version: u32,
    pub min_decryption_version: u32,
}

pub struct DataKey {
    pub key: Secret,
    /// It is empty where the caller has given it.
    pub wrapped: String,
}

impl KeySettings {
    pub fn is_symmetric(&self) -> bool {
        SYMMETRIC_TYPES.contains(&self.kind.as_str())
    }

    /// Without `derived`, the store ignores the context, and would unwrap whatever else that key has encrypted.
    pub fn can_wrap_data_keys(&self) -> bool {
        self.is_symmetric() && self.derived
    }
}

impl Store {
    pub async fn transit_key(
        &self,
        token: &Token,
        key: &TransitKey,
    ) -> Result<Option<KeySettings>, StoreError> {
        none_if_not_found(self.read(Request::get(token, key.to_string())).await)
    }

    /// The store leaves a key that exists as it is.
    pub async fn create_transit_key(
        &self,
        admin: &Token,
        key: &TransitKey,
    ) -> Result<(), StoreError> {
        let settings = json!({ "type": USUAL_TYPE, "derived": true, "exportable": false, "allow_plaintext_backup": false });
        self.execute(Request::post(admin, key.to_string(), settings))
            .await
    }

    /// The caller has checked that the mount is a Transit engine. Without `wrapped`, the data key is a new one.
    pub async fn data_key(
        &self,
        token: &Token,
        key: &TransitKey,
        context: &str,
        wrapped: Option<&str>,
    ) -> Result<DataKey, StoreError> {
        #[derive(Deserialize)]
        struct Reply {
            plaintext: Secret,
            #[serde(default)]
            ciphertext: String,
        }

        let [to_make, to_unwrap] =
            operation_paths(key.path().as_str()).ok_or(StoreError::NotFound)?;
        let bits = if context.starts_with(volume::CONTEXT_PREFIX) {
            8 * volume::KEY_BYTES
        } else {
            256
        };
        let context = encoded(context);
        let request = match wrapped {
            None => Request::post(token, to_make, json!({ "context": context, "bits": bits })),
            Some(wrapped) => Request::post(
                token,
                to_unwrap,
                json!({ "context": context, "ciphertext": wrapped }),
            ),
        };
        let reply: Reply = self.read(request).await?;
        Ok(DataKey {
            key: Secret::from_base64(reply.plaintext.expose()).ok_or(StoreError::Malformed)?,
            wrapped: reply.ciphertext,
        })
    }

    /// Wraps the same data key under the key's latest version. The data key does not leave the store.
    pub async fn rewrap(
        &self,
        admin: &Token,
        key: &TransitKey,
        context: &str,
        wrapped: &str,
    ) -> Result<String, StoreError> {
        #[derive(Deserialize)]
        struct Reply {
            ciphertext: String,
        }

        let path = key.to_string();
        let (mount, name) = path.rsplit_once("/keys/").ok_or(StoreError::NotFound)?;
        let body = json!({ "context": encoded(context), "ciphertext": wrapped });
        let reply: Reply = self
            .read(Request::post(admin, format!("{mount}/rewrap/{name}"), body))
            .await?;
        Ok(reply.ciphertext)
    }
}

/// The prefix keeps a workload from unwrapping what another program has encrypted under this key.
fn encoded(context: &str) -> Value {
    BASE64
        .encode(format!("cloudtaser {context}").as_bytes())
        .into()
}
