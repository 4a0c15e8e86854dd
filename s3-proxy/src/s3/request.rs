//! A client's request, with its bucket and key in either addressing style.

use cloudtaser_protocol::s3::parse_name;
use hyper::{HeaderMap, Method, Uri};

use super::error::{Error, Result};
use super::headers::Headers;
use super::query::{self, Query};

const MAX_KEY_BYTES: usize = 1024;
const MAX_PARAMETERS: usize = 128;

#[derive(Clone, Default)]
pub struct Head {
    pub method: Method,
    /// As the client has signed it, and decoded.
    pub path: String,
    pub target: Target,
    pub query: Query,
    pub headers: HeaderMap,
    is_virtual_hosted: bool,
}

/// Either may be empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Target {
    pub bucket: String,
    pub key: String,
}

impl Head {
    /// A host that ends in one of the domains starts with its bucket.
    pub fn parse(
        method: Method,
        uri: &Uri,
        headers: HeaderMap,
        domains: &[String],
    ) -> Result<Self> {
        let path = query::decode(uri.path())?;
        let host = headers.text("host").unwrap_or_default();
        let host = host.rsplit_once(':').map_or(host, |(host, _port)| host);
        let in_host = domains
            .iter()
            .filter_map(|domain| host.strip_suffix(domain.as_str())?.strip_suffix('.'))
            .min_by_key(|bucket| bucket.len());
        let is_a_domain = domains.iter().any(|domain| domain == host);
        let target = match in_host {
            Some(bucket) if !is_a_domain => Target::parse(&format!("{bucket}{path}"))?,
            _ => Target::parse(&path)?,
        };
        let query = Query::parse(uri.query().unwrap_or_default())?;
        if query.0.len() > MAX_PARAMETERS {
            return Err(Error::invalid_argument(format!(
                "The URL has over {MAX_PARAMETERS} parameters."
            )));
        }
        let is_virtual_hosted = in_host.is_some();
        Ok(Self {
            method,
            path,
            target,
            query,
            headers,
            is_virtual_hosted,
        })
    }

    /// For a request that the proxy makes of itself.
    pub fn internal(method: Method, target: &Target, headers: HeaderMap) -> Self {
        Self {
            method,
            target: target.clone(),
            headers,
            ..Self::default()
        }
    }

    pub fn path_with_bucket(&self) -> String {
        if self.is_virtual_hosted || self.target.key.is_empty() && !self.target.bucket.is_empty() {
            format!("/{}", self.target.name())
        } else {
            self.path.clone()
        }
    }
}

impl Target {
    /// Takes `BUCKET/KEY`, perhaps after a slash.
    pub fn parse(path: &str) -> Result<Self> {
        let path = path.strip_prefix('/').unwrap_or(path);
        let (bucket, key) = path.split_once('/').unwrap_or((path, ""));
        if !path.is_empty() && parse_name(bucket).ok().as_deref() != Some(bucket) {
            return Err(Error::bad_request(
                "InvalidBucketName",
                "The bucket's name is not valid.",
            ));
        }
        if key.len() > MAX_KEY_BYTES {
            return Err(Error::bad_request(
                "KeyTooLongError",
                format!("The key is over {MAX_KEY_BYTES} bytes."),
            ));
        }
        Ok(Self {
            bucket: bucket.into(),
            key: key.into(),
        })
    }

    pub fn with_key(&self, key: impl Into<String>) -> Self {
        Self {
            bucket: self.bucket.clone(),
            key: key.into(),
        }
    }

    /// MinIO takes `/a` for `a`.
    pub fn plain_key(&self) -> &str {
        self.key.trim_start_matches('/')
    }

    pub fn name(&self) -> String {
        format!("{}/{}", self.bucket, self.key)
    }
}
