//! A registry's `WWW-Authenticate: Bearer …`.

use reqwest::Url;

/// Where to ask for a token to pull with. Credentials go there, so it is HTTPS unless the registry itself is not.
pub fn token_url(challenge: &str, repository: &str, allows_http: bool) -> Option<Url> {
    let parameter = |name: &str| {
        challenge
            .split_once(&format!("{name}=\""))?
            .1
            .split('"')
            .next()
    };
    let mut url = Url::parse(parameter("realm")?)
        .ok()
        .filter(|realm| realm.scheme() == "https" || allows_http)?;
    url.query_pairs_mut()
        .append_pair("scope", &format!("repository:{repository}:pull"));
    url.query_pairs_mut()
        .extend_pairs(parameter("service").map(|service| ("service", service)));
    Some(url)
}
