//! Which headers pass between a client and the backend. Any other stays behind.

use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};

use super::error::{Error, Result};
use super::etag;

pub const METADATA_PREFIX: &str = "x-amz-meta-";
/// They describe an object, and come back with it.
pub const OF_CONTENT: [&str; 6] = [
    "cache-control",
    "content-disposition",
    "content-encoding",
    "content-language",
    "content-type",
    "expires",
];
/// Each is the start of a name.
pub const OF_STORAGE: [&str; 7] = [
    "x-amz-acl",
    "x-amz-grant-",
    "x-amz-object-lock-",
    "x-amz-server-side-encryption",
    "x-amz-storage-class",
    "x-amz-tagging",
    "x-amz-website-redirect-location",
];
const OF_ANY_REQUEST: [&str; 5] = [
    "x-amz-bypass-governance-retention",
    "x-amz-expected-bucket-owner",
    "x-amz-if-match-last-modified-time",
    "x-amz-mfa",
    "x-amz-request-payer",
];
/// To ignore one of these would change what the request means.
const REFUSED: [&str; 4] = [
    "x-amz-if-match-size",
    "x-amz-meta-snowball-auto-extract",
    "x-amz-rename-source",
    "x-amz-write-offset-bytes",
];
const CLIENTS_OWN_KEY: [&str; 2] = [
    "x-amz-copy-source-server-side-encryption-customer-",
    "x-amz-server-side-encryption-customer-",
];
/// They are about the stored bytes.
const NOT_FOR_CLIENTS: [&str; 4] = [
    METADATA_PREFIX,
    "x-amz-checksum-",
    "x-amz-mp-parts-count",
    "x-amz-object-size",
];

pub trait Headers {
    /// A value that is not UTF-8 counts as absent.
    fn text(&self, name: &str) -> Option<&str>;
    fn set(&mut self, name: &str, value: impl AsRef<[u8]>) -> Result<()>;
    fn starting_with(&self, starts: &[&str]) -> HeaderMap;
}

impl Headers for HeaderMap {
    fn text(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.get(name)?.as_bytes()).ok()
    }

    fn set(&mut self, name: &str, value: impl AsRef<[u8]>) -> Result<()> {
        let (Ok(name), Ok(value)) = (
            HeaderName::try_from(name),
            HeaderValue::from_bytes(value.as_ref()),
        ) else {
            return Err(Error::invalid_argument(
                "A header would have a character that HTTP does not allow.",
            ));
        };
        // The map's own limit is far above the headers of one request, but not above the parameters of one URL.
        self.try_insert(name, value)
            .map_err(|_| Error::invalid_argument("There are too many headers."))?;
        Ok(())
    }

    fn starting_with(&self, starts: &[&str]) -> HeaderMap {
        let chosen = self
            .iter()
            .filter(|(name, _)| starts_with_any(name, starts));
        chosen
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect()
    }
}

pub fn check_supported(headers: &HeaderMap) -> Result<()> {
    // S3 also answers 400 where it cannot take such a key.
    if headers
        .keys()
        .any(|name| starts_with_any(name, &CLIENTS_OWN_KEY))
    {
        return Err(Error::invalid_argument(
            "The encryption proxy takes no key from a client, since that would reach the bucket's provider. Turn SSE-C off.",
        ));
    }
    match headers.keys().find(|name| starts_with_any(name, &REFUSED)) {
        Some(name) => Err(Error::not_implemented(format!("the header {name}"))),
        None => Ok(()),
    }
}

pub fn for_any_request(of_client: &HeaderMap) -> HeaderMap {
    of_client.starting_with(&OF_ANY_REQUEST)
}

/// With `x-amz-copy-source-` as the prefix, these are a copy's conditions on its source.
pub fn conditions(of_client: &HeaderMap, prefix: &str) -> Result<HeaderMap> {
    let mut conditions = HeaderMap::new();
    for name in [
        "if-match",
        "if-none-match",
        "if-modified-since",
        "if-unmodified-since",
    ] {
        match of_client.get(format!("{prefix}{name}")) {
            Some(etags) if name.ends_with("match") => conditions.set(
                name,
                etag::for_backend(&String::from_utf8_lossy(etags.as_bytes())),
            )?,
            Some(time) => conditions.set(name, time)?,
            None => {}
        }
    }
    Ok(conditions)
}

pub fn for_a_new_object(of_client: &HeaderMap) -> Result<HeaderMap> {
    let mut headers = of_client.starting_with(&OF_CONTENT);
    headers.extend(of_client.starting_with(&OF_STORAGE));
    headers.extend(for_any_request(of_client));
    if let Some(encodings) = of_client
        .text("content-encoding")
        .filter(|list| list.contains("aws-chunked"))
    {
        let others = Vec::from_iter(
            encodings
                .split(',')
                .map(str::trim)
                .filter(|name| *name != "aws-chunked"),
        );
        headers.remove("content-encoding");
        if !others.is_empty() {
            headers.set("content-encoding", others.join(", "))?;
        }
    }
    Ok(headers)
}

pub fn for_client(of_backend: &HeaderMap) -> Result<HeaderMap> {
    let mut headers = of_backend.starting_with(&OF_CONTENT);
    for (name, value) in &of_backend.starting_with(&["x-amz-", "last-modified", "retry-after"]) {
        if !starts_with_any(name, &NOT_FOR_CLIENTS) {
            headers.append(name, value.clone());
        }
    }
    if let Some(etag) = of_backend.text("etag") {
        headers.set("etag", etag::for_client(etag))?;
    }
    Ok(headers)
}

fn starts_with_any(name: &HeaderName, starts: &[&str]) -> bool {
    starts.iter().any(|start| name.as_str().starts_with(start))
}
