//! Transit keys, which wrap the data keys of objects and volumes.

use std::fmt;
use std::str::FromStr;

use crate::text::clipped;
use crate::{Invalid, SecretPath};

/// An object has room for no longer a path.
const MAX_PATH_BYTES: usize = 200;
/// With a bucket's name after it, this is the context of that bucket's data keys.
pub const S3_CONTEXT_PREFIX: &str = "s3:";
pub const MAX_CONTEXT_BYTES: usize = 128;
const MAX_WRAPPED_BYTES: usize = 255;

/// A path like `transit/keys/NAME`. Only the store knows whether its mount is a Transit engine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TransitKey(SecretPath);

impl TransitKey {
    pub fn path(&self) -> &SecretPath {
        &self.0
    }
}

/// For the path of a key, or a pattern of those: the paths that make and that unwrap its data keys.
pub fn operation_paths(key: &str) -> Option<[String; 2]> {
    let (folder, name) = key.rsplit_once('/')?;
    let mount = folder.strip_suffix("/keys")?;
    Some([
        format!("{mount}/datakey/plaintext/{name}"),
        format!("{mount}/decrypt/{name}"),
    ])
}

/// The version of the Transit key in a text like `vault:v3:…`.
pub fn version_of(wrapped_key: &str) -> Option<u32> {
    let (version, _) = wrapped_key.strip_prefix("vault:v")?.split_once(':')?;
    version.parse().ok()
}

/// Whether a peer's text has the form of a wrapped key.
pub fn is_wrapped_key(text: &str) -> bool {
    text.len() <= MAX_WRAPPED_BYTES
        && version_of(text).is_some()
        && text.bytes().all(|byte| byte.is_ascii_graphic())
}

impl FromStr for TransitKey {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if operation_paths(text).is_none() || text.len() > MAX_PATH_BYTES {
            return Err(Invalid(format!(
                "{:?} is no Transit key. Write it like transit/keys/NAME, in at most {MAX_PATH_BYTES} bytes",
                clipped(text, MAX_PATH_BYTES)
            )));
        }
        let path: SecretPath = text.parse()?;
        path.check_not_reserved()?;
        Ok(Self(path))
    }
}

impl fmt::Display for TransitKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
