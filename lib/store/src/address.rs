//! The store's address and namespace as people paste them, each brought to one spelling.

use cloudtaser_protocol::text::trim;
use reqwest::Url;

use crate::StoreError;

/// The address below which `/v1/` starts. Two spellings of one store give the same text.
pub fn clean_address(address: &str) -> Result<String, StoreError> {
    Ok(base_url(address)?.as_str().trim_end_matches('/').to_owned())
}

/// Nothing for the root.
pub fn clean_namespace(namespace: &str) -> Option<String> {
    match trim(namespace).trim_matches('/') {
        "" | "root" => None,
        name => Some(name.to_owned()),
    }
}

/// An error does not echo the address, since a URL can hold a password.
pub(crate) fn base_url(address: &str) -> Result<Url, StoreError> {
    let refuse = |message: &str| StoreError::Settings(message.to_owned());
    let not_plain = || {
        refuse("the store's address is not a plain URL. Write it like https://bao.example.eu:8200")
    };
    let mut url = Url::parse(trim(address)).map_err(|_| not_plain())?;
    if url.scheme() == "http" {
        return Err(refuse(
            "the store's address is http://, and secrets are only read over verified TLS. Use its https:// address",
        ));
    }
    if url.query_pairs().any(|(name, _)| name == "namespace") {
        return Err(refuse(
            "the store's address has a namespace in it. Write it like https://bao.example.eu:8200, and set BAO_NAMESPACE",
        ));
    }

    // Any other path is kept, since a proxy may serve the store below one.
    let path = format!("{}/", url.path().trim_end_matches('/'));
    if path.starts_with("/ui/") || path.starts_with("/v1/sys/") {
        url.set_path("");
        url.set_query(None);
    } else {
        url.set_path(
            path.strip_suffix("v1/")
                .filter(|rest| rest.ends_with('/'))
                .unwrap_or(&path),
        );
    }
    url.set_fragment(None);
    if url.scheme() != "https" || url.authority().contains('@') || url.query().is_some() {
        return Err(not_plain());
    }
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_browser_or_a_script_shows_is_the_same_store() {
        for typed in [
            "",
            "/",
            "/v1",
            "/v1/",
            "/v1/sys/health",
            "/ui",
            "/ui/vault/auth?with=token#top",
        ] {
            let cleaned = clean_address(&format!(" HTTPS://Bao.Example.EU:443{typed}\r\n"));
            assert_eq!(cleaned.unwrap(), "https://bao.example.eu", "{typed}");
        }
        assert_eq!(
            clean_address("https://proxy/baov1/v1").unwrap(),
            "https://proxy/baov1"
        );
        for typed in [
            "http://bao",
            "bao:8200",
            "https://me:pw@bao",
            "https://bao?x",
            "https://bao/ui/?namespace=a",
        ] {
            assert!(clean_address(typed).is_err(), "{typed}");
        }
    }
}
