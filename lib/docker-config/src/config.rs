//! A Docker configuration's entries.

use std::collections::BTreeMap;

use cloudtaser_protocol::Secret;
use cloudtaser_protocol::text::trim;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::name::ImageName;
use crate::pattern::{fits, is_docker_hubs_default, normalised};

/// Go's decoder ignores the case of these names, and some tools write them with capitals.
#[derive(Deserialize)]
pub struct DockerConfig {
    #[serde(alias = "Auths")]
    auths: BTreeMap<String, Entry>,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(alias = "Auth")]
    auth: Option<Secret>,
    #[serde(alias = "Username")]
    username: Option<Secret>,
    #[serde(alias = "Password")]
    password: Option<Secret>,
}

#[derive(Debug, PartialEq)]
pub struct Credential {
    /// The images that it is for.
    pub pattern: String,
    /// Some registries take a token here.
    pub username: Secret,
    pub password: Secret,
}

/// Each text follows the name of what holds the configuration. None quotes it.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Unusable {
    #[error("is not a Docker configuration")]
    Malformed,
    #[error(
        "has no password in its entry for this image. Docker leaves that out where a credential helper keeps it"
    )]
    NoPassword,
}

impl DockerConfig {
    pub fn parse(json: &[u8]) -> Result<Self, Unusable> {
        parse_json(json)
    }

    /// What is under `auths`, which is also the whole of the older `.dockercfg`.
    pub fn parse_entries(json: &[u8]) -> Result<Self, Unusable> {
        Ok(Self {
            auths: parse_json(json)?,
        })
    }

    pub fn of_one_registry(registry: &str, username: Secret, password: Secret) -> Self {
        let entry = Entry {
            auth: None,
            username: Some(username),
            password: Some(password),
        };
        Self {
            auths: BTreeMap::from([(registry.into(), entry)]),
        }
    }

    /// Whether it has an entry for the image, usable or not.
    pub fn is_for(&self, image: &ImageName) -> bool {
        !self.entries_for(image).is_empty()
    }

    /// In the order in which to try them, which has the narrowest first.
    pub fn credentials_for(&self, image: &ImageName) -> Result<Vec<Credential>, Unusable> {
        let entries = self.entries_for(image);
        let mut credentials = Vec::new();
        for (pattern, entry) in &entries {
            if let Some((username, password)) = entry.username_and_password() {
                credentials.push(Credential {
                    pattern: pattern.clone(),
                    username,
                    password,
                });
            }
        }
        if credentials.is_empty() && !entries.is_empty() {
            return Err(Unusable::NoPassword);
        }
        Ok(credentials)
    }

    fn entries_for(&self, image: &ImageName) -> Vec<(String, &Entry)> {
        let mut entries = Vec::from_iter(
            self.auths
                .iter()
                .map(|(key, entry)| (normalised(key), entry)),
        );
        if entries.iter().any(|(pattern, _)| fits(pattern, image)) {
            entries.retain(|(pattern, _)| fits(pattern, image));
        } else {
            entries.retain(|(pattern, _)| is_docker_hubs_default(pattern, image));
        }
        entries.sort_by(|(one, _), (other, _)| other.cmp(one));
        entries
    }
}

impl Entry {
    fn username_and_password(&self) -> Option<(Secret, Secret)> {
        if let Some(auth) = self.auth.as_ref().filter(|auth| !auth.expose().is_empty()) {
            let decoded = Secret::from_base64(auth.expose())?;
            let (username, password) = decoded.expose_text()?.split_once(':')?;
            return Some((username.to_owned().into(), password.to_owned().into()));
        }
        Some((
            self.username.clone().unwrap_or_default(),
            self.password.clone()?,
        ))
    }
}

/// serde's error goes no further, since it can quote a password.
fn parse_json<T: DeserializeOwned>(json: &[u8]) -> Result<T, Unusable> {
    let text = str::from_utf8(json).map_err(|_| Unusable::Malformed)?;
    serde_json::from_str(trim(text)).map_err(|_| Unusable::Malformed)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn users_for(image: &str, auths: &Value) -> Result<Vec<String>, Unusable> {
        let as_saved = format!("\u{feff}{:#}\n", json!({ "auths": auths })).replace('\n', "\r\n");
        let credentials = DockerConfig::parse(as_saved.as_bytes())?
            .credentials_for(&ImageName::parse(image).unwrap())?;
        let users = credentials
            .iter()
            .map(|credential| credential.username.expose_text().unwrap().to_owned());
        Ok(users.collect())
    }

    #[test]
    fn the_narrowest_entry_comes_first_whatever_its_spelling() {
        let auths = json!({
            // wide:1:2
            "reg.example": { "auth": "d2lkZToxOjI=" },
            "https://reg.example/v2/team": { "auth": "", "Username": "narrow", "Password": "2" },
            "other.example": { "username": "other", "password": "3" },
        });
        assert_eq!(
            users_for("reg.example/team/app", &auths).unwrap(),
            ["narrow", "wide"]
        );
        assert_eq!(users_for("third.example/app", &auths).unwrap(), [""; 0]);
    }

    #[test]
    fn docker_hubs_login_only_serves_where_nothing_else_fits() {
        let auths = json!({
            "https://index.docker.io/v1/": { "username": "login", "password": "1" },
            "docker.io/team": { "username": "team", "password": "2" },
        });
        assert_eq!(users_for("team/app", &auths).unwrap(), ["team"]);
        assert_eq!(users_for("nginx", &auths).unwrap(), ["login"]);
        assert_eq!(users_for("quay.example/app", &auths).unwrap(), [""; 0]);
    }

    #[test]
    fn an_entry_that_a_helper_keeps_is_named() {
        assert_eq!(
            users_for("reg.example/app", &json!({ "reg.example": {} })),
            Err(Unusable::NoPassword)
        );
    }
}
