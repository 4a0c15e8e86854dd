//! Fetches a cluster's signing keys from its issuer, where that is a public HTTPS URL, as on managed clusters.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cloudtaser_protocol::limits::MAX_SIGNING_KEYS_BYTES;
use cloudtaser_protocol::text::{clipped, printable, root_cause};
use parking_lot::Mutex;
use reqwest::{Client, StatusCode, Url, redirect};
use serde_json::Value;

const DEADLINE: Duration = Duration::from_secs(4);
/// Only a cluster's own DNS knows these.
const PRIVATE_NAMES: [&str; 5] = [
    ".svc",
    ".local",
    ".internal",
    ".localhost",
    "kubernetes.default",
];

/// When it was made, and the keys or why there are none.
type Attempt = Option<(Instant, Result<String, String>)>;

/// By URL. Only the issuers of introduced clusters get here.
#[derive(Default)]
pub struct Issuers(Mutex<BTreeMap<Url, Arc<tokio::sync::Mutex<Attempt>>>>);

impl Issuers {
    /// A failure is remembered like a success, so no caller can make the Port ask more often.
    pub async fn keys_of(&self, issuer: &str, no_older_than: Duration) -> Option<String> {
        let issuer = public_url(issuer)?;
        let last = self.0.lock().entry(issuer.clone()).or_default().clone();
        let mut last = last.lock().await;
        if last
            .as_ref()
            .is_none_or(|(at, _)| at.elapsed() >= no_older_than)
        {
            let fetched = fetch(&issuer)
                .await
                .map_err(|error| printable(&clipped(&root_cause(&*error), 300)));
            if let Some(why) = fetched
                .as_ref()
                .err()
                .filter(|_| last.as_ref().is_none_or(|it| it.1 != fetched))
            {
                tracing::warn!(%issuer, "cannot fetch the signing keys: {why}");
            }
            *last = Some((Instant::now(), fetched));
        }
        last.as_ref()?.1.clone().ok()
    }
}

fn public_url(issuer: &str) -> Option<Url> {
    let url = Url::parse(issuer)
        .ok()
        .filter(|url| url.scheme() == "https" && !url.authority().contains('@'))?;
    let is_private =
        |name: &str| !name.contains('.') || PRIVATE_NAMES.iter().any(|end| name.ends_with(end));
    let is_private = match url
        .host_str()?
        .trim_matches(['[', ']'])
        .parse()
        .map(|it: IpAddr| it.to_canonical())
    {
        Ok(IpAddr::V4(address)) => address.is_private() || address.is_link_local(),
        Ok(IpAddr::V6(address)) => address.is_unique_local() || address.is_unicast_link_local(),
        Err(_) => is_private(url.domain()?.trim_end_matches('.')),
    };
    (!is_private).then_some(url)
}

async fn fetch(issuer: &Url) -> Result<String> {
    _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let client = Client::builder()
        .redirect(redirect::Policy::none())
        .timeout(DEADLINE)
        .build()?;
    let base = issuer.as_str().trim_end_matches('/');
    let discovery = document(
        &client,
        format!("{base}/.well-known/openid-configuration").parse()?,
    )
    .await?;
    let place: Url = discovery
        .get("jwks_uri")
        .and_then(Value::as_str)
        .context("it names no jwks_uri")?
        .parse()?;
    ensure!(
        place.as_str().starts_with(&format!("{base}/")),
        "its jwks_uri is not under the issuer's own URL"
    );
    let keys = document(&client, place).await?;
    ensure!(
        keys.get("keys")
            .and_then(Value::as_array)
            .is_some_and(|keys| !keys.is_empty()),
        "it lists no key"
    );
    Ok(keys.to_string())
}

async fn document(client: &Client, url: Url) -> Result<Value> {
    let (mut response, mut body) = (client.get(url).send().await?, Vec::new());
    ensure!(
        response.status() == StatusCode::OK,
        "it answered {}",
        response.status()
    );
    while let Some(chunk) = response.chunk().await? {
        body.extend(chunk);
        ensure!(
            body.len() <= MAX_SIGNING_KEYS_BYTES,
            "its reply is over {MAX_SIGNING_KEYS_BYTES} bytes"
        );
    }
    Ok(serde_json::from_slice(&body)?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_public_https_issuer_is_asked() {
        let private = [
            "https://kubernetes.default.svc",
            "https://kubernetes.default.svc.cluster.local.",
            "https://api",
            "api",
        ];
        let addresses = [
            "https://10.96.0.1",
            "https://[::ffff:172.16.0.1]",
            "https://[fd00::1]",
            "https://[fe80::1]",
        ];
        for issuer in private
            .into_iter()
            .chain(addresses)
            .chain(["http://oidc.example.eu", "https://user@oidc.example.eu"])
        {
            assert_eq!(super::public_url(issuer), None, "{issuer}");
        }
        assert!(super::public_url("https://oidc.example.eu/id/1234").is_some());
    }
}
