//! One HTTP request to the store, and what its status means.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use cloudtaser_protocol::Secret;
use cloudtaser_protocol::text::{clipped, root_cause, trim};
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use parking_lot::Mutex;
use reqwest::header::{DATE, HeaderMap, HeaderValue};
use reqwest::{Method, StatusCode, Url, dns, redirect};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use tokio::sync::Semaphore;
use zeroize::Zeroizing;

use crate::error::{Explanation, unless_absent};
use crate::lease::{RENEW_LEASE, RENEW_TOKEN};
use crate::secret::MountCache;
use crate::{StoreError, tls};

/// Twice the largest delivery, since JSON escapes take room.
pub(crate) const MAX_REPLY_BYTES: usize = 2 * cloudtaser_protocol::limits::MAX_DELIVERY_BYTES;
/// Requests at once. The store's rate limit counts all pods as one client, so a burst queues here.
const MAX_CONCURRENT_REQUESTS: usize = 64;
/// Beside those, so that no rollout makes a lease lapse.
const MAX_CONCURRENT_RENEWALS: usize = 16;

pub(crate) const NOT_IN_THE_ROLE: &str = " not authorized";

#[derive(PartialEq)]
pub struct Settings {
    pub address: String,
    /// Replaces the system's roots.
    pub ca_pem: Option<String>,
    pub namespace: Option<String>,
    /// The name in the store's certificate, where that is not the address's.
    pub tls_server_name: Option<String>,
    /// A certificate chain and its key, for a store that asks clients for one.
    pub client_identity_pem: Option<Secret>,
    pub proxy: Proxy,
    pub timeout: Duration,
}

#[derive(PartialEq)]
pub enum Proxy {
    None,
    /// `HTTPS_PROXY` and `NO_PROXY`, except for a store on loopback.
    FromEnvironment,
    Url(String),
}

/// A store token.
#[derive(Clone, Debug, Deserialize)]
pub struct Token(pub Secret);

pub struct Store {
    http: reqwest::Client,
    base: Url,
    slots: Semaphore,
    renewal_slots: Semaphore,
    clock_ahead: Mutex<Option<i64>>,
    pub(crate) mounts: MountCache,
}

/// The `data` of a reply.
#[derive(Deserialize)]
pub(crate) struct Reply<T> {
    pub data: T,
}

impl Store {
    pub fn new(settings: &Settings) -> Result<Self, StoreError> {
        let mut base = base_url(&settings.address)?;
        let host = base
            .host_str()
            .unwrap_or_default()
            .trim_matches(['[', ']'])
            .to_owned();
        let builder = reqwest::Client::builder()
            .tls_backend_preconfigured(tls::client_config(settings)?)
            .default_headers(headers(settings.namespace.as_deref())?)
            .redirect(redirect::Policy::custom(follow_standby))
            .timeout(settings.timeout);
        let on_loopback =
            host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback());
        let mut builder = match &settings.proxy {
            Proxy::FromEnvironment if !on_loopback => builder,
            Proxy::FromEnvironment | Proxy::None => builder.no_proxy(),
            Proxy::Url(url) => {
                builder.proxy(reqwest::Proxy::all(url).map_err(|_| bad("the proxy is not a URL"))?)
            }
        };
        if let Some(name) = &settings.tls_server_name {
            base.set_host(Some(name))
                .map_err(|_| bad("the TLS server name is not a host name"))?;
            let name = base
                .domain()
                .ok_or_else(|| bad("the TLS server name must be a name, not an address"))?;
            builder = builder.dns_resolver(Arc::new(Alias {
                name: name.to_owned(),
                host,
            }));
        }
        let http = builder.build().map_err(|error| bad(&root_cause(&error)))?;
        let (slots, renewal_slots) = (
            Semaphore::new(MAX_CONCURRENT_REQUESTS),
            Semaphore::new(MAX_CONCURRENT_RENEWALS),
        );
        Ok(Self {
            http,
            base,
            slots,
            renewal_slots,
            clock_ahead: Mutex::default(),
            mounts: MountCache::default(),
        })
    }

    /// No setting turns the check of a certificate off, so this is whether there is one to check.
    pub fn verifies_tls(&self) -> bool {
        self.base.scheme() == "https"
    }

    /// Seconds that the store's clock was ahead of this host's, by the date on its latest reply.
    pub fn clock_ahead(&self) -> Option<i64> {
        *self.clock_ahead.lock()
    }

    pub(crate) async fn get<T: DeserializeOwned>(
        &self,
        token: &Token,
        path: &str,
    ) -> Result<T, StoreError> {
        Ok(parse::<Reply<T>>(&self.send(Method::GET, path, Some(token), None).await?)?.data)
    }

    pub(crate) async fn post(
        &self,
        token: &Token,
        path: &str,
        body: &Value,
    ) -> Result<(), StoreError> {
        self.send(Method::POST, path, Some(token), Some(body))
            .await
            .map(drop)
    }

    pub(crate) async fn delete(&self, token: &Token, path: &str) -> Result<(), StoreError> {
        self.send(Method::DELETE, path, Some(token), None)
            .await
            .map(drop)
    }

    /// The names in a folder. Those of folders end in '/'.
    pub(crate) async fn list(
        &self,
        token: &Token,
        folder: &str,
    ) -> Result<Vec<String>, StoreError> {
        #[derive(Deserialize)]
        struct Listing {
            keys: Vec<String>,
        }

        // An empty folder is a 404.
        let listing = self.get::<Listing>(token, &format!("{folder}/")).await;
        Ok(unless_absent(listing)?
            .map(|listing| listing.keys)
            .unwrap_or_default())
    }

    /// Returns the body of a successful reply. A `path` that ends in '/' is listed.
    pub(crate) async fn send(
        &self,
        method: Method,
        path: &str,
        token: Option<&Token>,
        body: Option<&Value>,
    ) -> Result<Zeroizing<Vec<u8>>, StoreError> {
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().push("v1").extend(path.split('/'));
        }
        if path.ends_with('/') {
            url.set_query(Some("list=true"));
        }
        let mut request = self.http.request(method, url);
        if let Some(token) = token {
            let mut value = HeaderValue::from_bytes(token.0.expose())
                .map_err(|_| bad("the token is not plain text"))?;
            value.set_sensitive(true);
            request = request.header("X-Vault-Token", value);
        }
        if let Some(body) = body {
            request = request.json(body);
        }

        let slots = if [RENEW_TOKEN, RENEW_LEASE].contains(&path) {
            &self.renewal_slots
        } else {
            &self.slots
        };
        let _slot = slots.acquire().await;
        let mut response = request.send().await.map_err(transport_fault)?;
        let date = response
            .headers()
            .get(DATE)
            .and_then(|date| DateTimeParser::new().parse_timestamp(date).ok());
        *self.clock_ahead.lock() = date.map(|date| date.as_second() - Timestamp::now().as_second());
        let mut reply = Zeroizing::new(Vec::new());
        while let Some(chunk) = response.chunk().await.map_err(transport_fault)? {
            if reply.len() + chunk.len() > MAX_REPLY_BYTES {
                return Err(StoreError::TooLarge);
            }
            reply.extend_from_slice(&chunk);
        }
        if response.status().is_success() {
            Ok(reply)
        } else {
            Err(failure(response.status(), &reply))
        }
    }
}

/// serde's errors quote what they could not read, so they are dropped.
pub(crate) fn parse<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, StoreError> {
    serde_json::from_slice(body).map_err(|_| StoreError::Malformed)
}

fn bad(message: &str) -> StoreError {
    StoreError::Settings(message.to_owned())
}

fn base_url(address: &str) -> Result<Url, StoreError> {
    // The address is not echoed, since a URL can hold a password.
    match Url::parse(trim(address)) {
        Ok(url) if url.scheme() == "http" => Err(bad(
            "the store's address is http://, and secrets are only read over verified TLS. Use its https:// address",
        )),
        Ok(url)
            if url.scheme() == "https"
                && url.authority().find('@').is_none()
                && url.query().is_none() =>
        {
            Ok(url)
        }
        _ => Err(bad(
            "the store's address is not a plain URL. Write it like https://bao.example.eu:8200",
        )),
    }
}

fn headers(namespace: Option<&str>) -> Result<HeaderMap, StoreError> {
    let mut headers = HeaderMap::new();
    // An agent or proxy in front of the store can require this.
    headers.insert("X-Vault-Request", HeaderValue::from_static("true"));
    if let Some(namespace) = namespace {
        let value = HeaderValue::from_str(namespace)
            .map_err(|_| bad("the store namespace must be printable ASCII"))?;
        headers.insert("X-Vault-Namespace", value);
    }
    Ok(headers)
}

/// A standby that does not forward requests sends a 307 to the same path on the active node. The token goes along,
/// so nothing else is followed.
fn follow_standby(attempt: redirect::Attempt<'_>) -> redirect::Action {
    let to = attempt.url();
    let same_request = attempt
        .previous()
        .iter()
        .all(|earlier| earlier.path() == to.path());
    if !(attempt.status() == StatusCode::TEMPORARY_REDIRECT
        && to.scheme() == "https"
        && same_request)
    {
        attempt.stop()
    } else if attempt.previous().len() > 1 {
        // While the leader changes, each can name another. That passes.
        attempt.error("its nodes disagree on which is the active one")
    } else {
        attempt.follow()
    }
}

fn transport_fault(error: reqwest::Error) -> StoreError {
    match tls::certificate_fault(&error) {
        Some(fault) => StoreError::Untrusted(fault),
        None if error.is_timeout() => StoreError::Unreachable("the request timed out".into()),
        None => StoreError::Unreachable(root_cause(&error)),
    }
}

fn failure(status: StatusCode, body: &[u8]) -> StoreError {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Failure {
        errors: Vec<String>,
        data: Option<Remains>,
    }
    /// A deleted KV v2 version is a 404 that still has its metadata.
    #[derive(Deserialize)]
    struct Remains {
        metadata: Option<IgnoredAny>,
    }

    let failure: Failure = parse(body).unwrap_or_default();
    let explanation = clipped(&failure.errors.join("; "), 1024).into_owned();
    match status.as_u16() {
        // Kubernetes auth says so of an account that its role is not for.
        403 if !explanation.ends_with(NOT_IN_THE_ROLE) => StoreError::Denied,
        404 if failure.data.is_some_and(|data| data.metadata.is_some()) => StoreError::Deleted,
        404 => StoreError::NotFound,
        429 => StoreError::RateLimited,
        503 if explanation.contains("sealed") => StoreError::Sealed,
        // 412 comes from a Vault standby that has not caught up.
        status @ (412 | 500..) => StoreError::Unavailable(status),
        // A new KV v2 mount answers 400 for a moment.
        400 if explanation.contains("non-versioned to versioned") => StoreError::Unavailable(400),
        status => StoreError::Rejected {
            status,
            explanation: Explanation(explanation),
        },
    }
}

/// Connects to `host` when asked for `name`, so that TLS sends and verifies `name`.
struct Alias {
    name: String,
    host: String,
}

impl dns::Resolve for Alias {
    fn resolve(&self, asked: dns::Name) -> dns::Resolving {
        let host = if asked.as_str() == self.name {
            self.host.clone()
        } else {
            asked.as_str().to_owned()
        };
        Box::pin(
            async move { Ok(Box::new(tokio::net::lookup_host((host, 0)).await?) as dns::Addrs) },
        )
    }
}
