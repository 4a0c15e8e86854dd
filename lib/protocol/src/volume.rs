//! The names of Volume Shield that the cluster, the node and the EU side agree on.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::text::clipped;
use crate::{Invalid, Label};

/// The CSI driver's name.
pub const DRIVER: &str = "shield.cloudtaser.io";
/// The attribute of our inline volume that names the pod's volume with the claim.
pub const POD_VOLUME_ATTRIBUTE: &str = "claimVolume";
/// With a volume's id after it, this is the context of its key.
pub const CONTEXT_PREFIX: &str = "volume:";
/// AES-256 in XTS mode takes two keys.
pub const KEY_BYTES: usize = 64;
/// In its own image.
pub const PLUGIN_PATH: &str = "/cloudtaser-volume-plugin";

const MAX_CLAIM_NAME_BYTES: usize = 253;

/// The UID of the claim that a volume was formatted for. Its snapshots and clones keep it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct VolumeId(String);

/// `NAMESPACE/NAME`
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClaimName {
    namespace: Label,
    name: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Filesystem {
    #[default]
    Ext4,
    Xfs,
}

impl VolumeId {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Its key only unwraps under this.
    pub fn context(&self) -> String {
        format!("{CONTEXT_PREFIX}{self}")
    }
}

impl FromStr for VolumeId {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let has_the_groups = text.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
        if !has_the_groups
            || !text
                .bytes()
                .all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
        {
            return Err(Invalid(format!(
                "{:?} is no volume's id. That is a UUID, as `source volumes list` shows it",
                clipped(text, 64)
            )));
        }
        Ok(Self(text.to_ascii_lowercase()))
    }
}

impl TryFrom<String> for VolumeId {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        text.parse()
    }
}

impl fmt::Display for VolumeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for ClaimName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (namespace, name) = text.split_once('/').unwrap_or_default();
        match namespace.parse() {
            Ok(namespace) if is_claim_name(name) => Ok(Self {
                namespace,
                name: name.into(),
            }),
            _ => Err(Invalid(format!(
                "{:?} is no claim. Write it like NAMESPACE/CLAIM, in lower case",
                clipped(text, 320)
            ))),
        }
    }
}

impl fmt::Display for ClaimName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// It then is one segment of a URL's path.
pub fn is_claim_name(name: &str) -> bool {
    let is_allowed = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
    let is_label =
        |label: &str| !label.is_empty() && !label.starts_with('-') && label.bytes().all(is_allowed);
    name.len() <= MAX_CLAIM_NAME_BYTES && name.split('.').all(is_label)
}

impl Filesystem {
    /// As the kernel and `blkid` spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ext4 => "ext4",
            Self::Xfs => "xfs",
        }
    }
}

impl FromStr for Filesystem {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let known = [Self::Ext4, Self::Xfs]
            .into_iter()
            .find(|known| known.name().eq_ignore_ascii_case(text));
        known.ok_or_else(|| Invalid(format!("{:?} is neither ext4 nor xfs", clipped(text, 64))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_adds_a_segment_to_a_records_path() {
        assert!("shop/data-db.0".parse::<ClaimName>().is_ok());
        for text in [
            "shop",
            "shop/",
            "/a",
            "shop/..",
            "shop/a/b",
            "shop/a?b",
            "shop/a..b",
            "shop/-a",
        ] {
            assert!(text.parse::<ClaimName>().is_err(), "{text}");
        }
        let id = "0A1b2c3d-0000-4000-8000-00000000000f";
        assert_eq!(id.parse::<VolumeId>().unwrap().as_str(), id.to_lowercase());
        for text in [
            "",
            "../../aa-0000-4000-8000-00000000000f",
            &format!("{id}-"),
        ] {
            assert!(text.parse::<VolumeId>().is_err(), "{text}");
        }
    }
}
