//! Version 1 of a volume's LUKS2 header: its fixed parameters, and our token. It does no I/O.

use cloudtaser_protocol::transit::is_wrapped_key;
use cloudtaser_protocol::volume::{KEY_BYTES, VolumeId};
use serde::Deserialize;
use serde_json::{Value, json};

/// The encrypted data starts here.
pub const HEADER_BYTES: u64 = 16 << 20;
pub const CIPHER: &str = "aes-xts-plain64";
/// With this size, a snapshot also opens on a disk that has no smaller sectors.
pub const SECTOR_BYTES: u64 = 4096;
/// The least that cryptsetup takes. The passphrase has 512 random bits, so stretching it adds nothing.
pub const ITERATIONS: u32 = 1000;

const TOKEN_TYPE: &str = "cloudtaser";
const FORMAT: u32 = 1;

/// With this and the store, a volume opens even where the EU has lost its record.
#[derive(Debug, PartialEq, Deserialize)]
pub struct Token {
    pub volume: VolumeId,
    /// The Transit key's path.
    pub key: String,
    pub wrapped_key: String,
}

impl Token {
    pub fn to_json(&self) -> String {
        let token = json!({ "type": TOKEN_TYPE, "keyslots": ["0"], "format": FORMAT, "volume": self.volume, "key": self.key, "wrapped_key": self.wrapped_key });
        token.to_string()
    }

    /// Takes a header's metadata, and says what is wrong with one that we have not written.
    ///
    /// Whoever can write to the disk can put the null cipher there, for the data or for a key slot with a key of their own.
    pub fn from_metadata(metadata: &str) -> Result<Self, &'static str> {
        let metadata: Value = serde_json::from_str(metadata).map_err(|_| "is unreadable")?;
        let has = |pointer: &str, expected: Value| metadata.pointer(pointer) == Some(&expected);
        if !has("/tokens/0/type", json!(TOKEN_TYPE)) {
            return Err("is not CloudTaser's");
        }
        if !has("/tokens/0/format", json!(FORMAT)) {
            return Err("is of a later release");
        }
        let segment = json!({ "type": "crypt", "offset": HEADER_BYTES.to_string(), "size": "dynamic", "iv_tweak": "0", "encryption": CIPHER, "sector_size": SECTOR_BYTES });
        let is_as_written = has("/segments", json!({ "0": segment }))
            && has("/keyslots/0/type", json!("luks2"))
            && has("/keyslots/0/key_size", json!(KEY_BYTES))
            && has(
                "/keyslots/0/af",
                json!({ "type": "luks1", "stripes": 4000, "hash": "sha256" }),
            )
            && has("/keyslots/0/area/encryption", json!(CIPHER))
            && has("/keyslots/0/area/key_size", json!(KEY_BYTES))
            && has("/keyslots/0/kdf/type", json!("pbkdf2"))
            && has("/keyslots/0/kdf/hash", json!("sha256"))
            && has("/keyslots/0/kdf/iterations", json!(ITERATIONS))
            && has("/digests/0/iterations", json!(ITERATIONS))
            && has(
                "/config",
                json!({ "json_size": "12288", "keyslots_size": "16744448" }),
            );
        let token = metadata
            .pointer("/tokens/0")
            .and_then(|token| Self::deserialize(token).ok());
        match token {
            Some(token) if is_as_written && is_wrapped_key(&token.wrapped_key) => Ok(token),
            _ => Err("has been altered"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_format_is_read_and_no_other_cipher_or_layout() {
        let golden: Value =
            serde_json::from_str(include_str!("../../tests/golden/1/volumes.json")).unwrap();
        let header = &golden["header"];
        let token = Token::from_metadata(&header.to_string()).unwrap();
        assert_eq!(
            serde_json::from_str::<Value>(&token.to_json()).unwrap(),
            header["tokens"]["0"]
        );
        for (pointer, value) in [
            ("/segments/0/encryption", json!("cipher_null-ecb")),
            ("/keyslots/0/area/encryption", json!("cipher_null-ecb")),
            ("/keyslots/0/af/stripes", json!(1)),
            ("/keyslots/0/kdf/type", json!("argon2id")),
            ("/segments/0/offset", json!("0")),
            (
                "/config",
                json!({ "json_size": "12288", "keyslots_size": "16744448", "flags": ["allow-discards"] }),
            ),
            ("/tokens/0/volume", json!("../roster")),
        ] {
            let mut altered = header.clone();
            *altered.pointer_mut(pointer).unwrap() = value;
            assert_eq!(
                Token::from_metadata(&altered.to_string()),
                Err("has been altered"),
                "{pointer}"
            );
        }
    }
}
