//! The kubelet's formats for a credential provider: its settings, its request, and the response.

use std::collections::BTreeMap;

use cloudtaser_protocol::Secret;
use cloudtaser_protocol::wire::RegistryCredential;
use data_encoding::BASE64URL_NOPAD;
use serde::{Deserialize, Serialize};
use serde_json::json;
use zeroize::Zeroizing;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    /// In full, and without a tag or a digest.
    pub image: String,
    pub service_account_token: Secret,
}

#[derive(Serialize)]
struct Login<'a> {
    username: &'a str,
    password: &'a str,
}

impl Request {
    /// serde's error goes no further, since it can quote the token.
    pub fn parse(json: &[u8]) -> Option<Self> {
        serde_json::from_slice(json).ok()
    }

    /// Nothing here checks the token. The broker and the Port do.
    pub fn pod_uid(&self) -> Option<String> {
        let payload = self
            .service_account_token
            .expose_text()?
            .split('.')
            .nth(1)?;
        let claims: serde_json::Value =
            serde_json::from_slice(&BASE64URL_NOPAD.decode(payload.as_bytes()).ok()?).ok()?;
        Some(claims.pointer("/kubernetes.io/pod/uid")?.as_str()?.into())
    }
}

/// The kubelet is told to keep nothing, so the Port decides and records each pull, and a new password counts at once.
pub fn response(credentials: &[RegistryCredential]) -> Zeroizing<String> {
    let mut auth = BTreeMap::new();
    for (number, credential) in credentials.iter().enumerate() {
        // Two stand-ins can have the same pattern. The kubelet reads a key as a URL, and drops the fragment.
        let key = format!("{}#{number}", credential.pattern);
        auth.insert(
            key,
            Login {
                username: text_of(&credential.username),
                password: text_of(&credential.password),
            },
        );
    }
    let response = json!({
        "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
        "kind": "CredentialProviderResponse",
        "cacheKeyType": "Image",
        "cacheDuration": "0s",
        "auth": auth,
    });
    Zeroizing::new(response.to_string())
}

/// The patterns of the images for which these settings have the kubelet call a provider.
pub fn registries_in(settings: &str) -> serde_json::Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Settings {
        providers: Vec<Provider>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Provider {
        match_images: Vec<String>,
    }

    let settings: Settings = serde_json::from_str(cloudtaser_protocol::text::trim(settings))?;
    Ok(settings
        .providers
        .into_iter()
        .flat_map(|provider| provider.match_images)
        .collect())
}

fn text_of(secret: &Option<Secret>) -> &str {
    secret
        .as_ref()
        .and_then(Secret::expose_text)
        .unwrap_or_default()
}
