//! The header that makes a stored object one of ours.

use cloudtaser_object_format::{Description, FormatError, Header};
use hyper::HeaderMap;

use super::Proxy;
use crate::eu::data_keys::Keys;
use crate::s3::error::{Error, NOT_AUTHENTIC, Result};
use crate::s3::headers::{Headers, METADATA_PREFIX};
use crate::s3::request::Target;

pub const HEADER: &str = "x-amz-meta-cloudtaser";
/// S3's limit for all metadata, which our one entry then is.
const MAX_HEADER_BYTES: usize = 2048 - HEADER.len();

pub fn header_in(of_backend: &HeaderMap) -> Result<Header> {
    let Some(text) = of_backend.get(HEADER) else {
        return Err(Error::forbidden(
            NOT_AUTHENTIC,
            "The stored object is not encrypted. If it is from before the proxy, run the proxy's `encrypt`.",
        ));
    };
    Ok(Header::parse(text.as_bytes())?)
}

pub async fn open(proxy: &Proxy, header: &Header, target: &Target) -> Result<(Keys, Description)> {
    let keys = proxy.keys.for_stored(&header.envelope).await?;
    let mut buckets = [&target.bucket].into_iter().chain(&proxy.former_buckets);
    let description = buckets.find_map(|bucket| {
        header
            .open(&keys.object, &format!("{bucket}/{}", target.plain_key()))
            .ok()
    });
    Ok((keys, description.ok_or(FormatError::NotAuthentic)?))
}

pub fn seal(description: &Description, keys: &Keys, target: &Target) -> Result<String> {
    let text = description.seal(
        &keys.object,
        &format!("{}/{}", target.bucket, target.plain_key()),
    )?;
    if text.len() > MAX_HEADER_BYTES {
        let excess = (text.len() - MAX_HEADER_BYTES) * 3 / 4 + 1;
        return Err(Error::bad_request(
            "MetadataTooLarge",
            format!("Once encrypted, the metadata is {excess} bytes over S3's limit."),
        ));
    }
    Ok(text)
}

pub fn metadata_in(headers: &HeaderMap) -> Vec<(String, Vec<u8>)> {
    let mut metadata = Vec::new();
    for name in headers.keys() {
        if let Some(short) = name.as_str().strip_prefix(METADATA_PREFIX) {
            let values = Vec::from_iter(headers.get_all(name).iter().map(|value| value.as_bytes()));
            metadata.push((short.into(), values.join(&b',')));
        }
    }
    metadata
}

pub fn add_metadata(description: &Description, headers: &mut HeaderMap) -> Result<()> {
    for (name, value) in &description.metadata {
        headers.set(&format!("{METADATA_PREFIX}{name}"), value)?;
    }
    Ok(())
}
