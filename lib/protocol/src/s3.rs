//! What admission and the S3 proxy agree on. The annotation `s3.cloudtaser.io/backend-ca` becomes the variable
//! `CLOUDTASER_S3_BACKEND_CA`, and so on.

use std::time::Duration;

use crate::Invalid;
use crate::text::trim;
use crate::transit::TransitKey;

pub const CONTAINER: &str = "cloudtaser-s3-proxy";
pub const DEFAULT_PORT: u16 = 7848;
pub const METRICS_PORT: u16 = 7847;
pub const DEFAULT_REGION: &str = "us-east-1";
const MAX_KEYS: usize = 8;

/// How long data keys stay usable after the Port last confirmed the grant.
pub const LONGEST_KEY_LIFETIME: Duration = Duration::from_secs(300);
const SHORTEST_KEY_LIFETIME: Duration = Duration::from_secs(5);

/// Returns `https://HOST[:PORT]`, without the scheme's usual port, which clients do not sign.
pub fn parse_backend(text: &str) -> Result<String, Invalid> {
    let text = trim(text).trim_end_matches('/').to_ascii_lowercase();
    let (scheme, address) = text.split_once("://").unwrap_or_default();
    let is_address = !address.is_empty()
        && address
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || ".-_:[]".contains(c));
    match scheme {
        "https" if is_address => Ok(text.trim_end_matches(":443").into()),
        "http" if is_address => Ok(text.trim_end_matches(":80").into()),
        _ => Err(Invalid(
            "write it like https://s3.us-east-1.amazonaws.com, with no bucket and no path".into(),
        )),
    }
}

/// The first is for new objects.
pub fn parse_keys(text: &str) -> Result<Vec<TransitKey>, Invalid> {
    let keys: Vec<TransitKey> = list(text).map(str::parse).collect::<Result<_, _>>()?;
    if keys.is_empty() || keys.len() > MAX_KEYS {
        return Err(Invalid(format!(
            "name 1 to {MAX_KEYS} Transit keys, like transit/keys/NAME"
        )));
    }
    Ok(keys)
}

pub fn parse_key_lifetime(text: &str) -> Result<Duration, Invalid> {
    match humantime::parse_duration(trim(text)) {
        Ok(lifetime) if (SHORTEST_KEY_LIFETIME..=LONGEST_KEY_LIFETIME).contains(&lifetime) => {
            Ok(lifetime)
        }
        _ => Err(Invalid("write a time from 5s to 5m".into())),
    }
}

/// A region, a bucket or a domain.
pub fn parse_name(text: &str) -> Result<String, Invalid> {
    let name = trim(text);
    let is_plain = name
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || ".-_".contains(c));
    if !is_plain || name.len() > 100 || !name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        return Err(Invalid(
            "a name has up to 100 letters, digits and .-_".into(),
        ));
    }
    Ok(name.into())
}

pub fn parse_names(text: &str) -> Result<Vec<String>, Invalid> {
    list(text).map(parse_name).collect()
}

pub fn parse_upload_prefix(text: &str) -> Result<String, Invalid> {
    let prefix = trim(text);
    if prefix.len() < 2 || prefix.len() > 200 || !prefix.ends_with('/') || prefix.starts_with('/') {
        return Err(Invalid("write it like team/.uploads/".into()));
    }
    Ok(prefix.into())
}

fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', '\n'])
        .map(trim)
        .filter(|entry| !entry.is_empty())
}
