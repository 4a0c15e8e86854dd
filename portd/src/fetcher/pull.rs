//! Turns a secret into the credentials for one image. Those for other registries stay in the EU.

use std::collections::BTreeMap;

use cloudtaser_docker_config::{
    CONFIG_KEY, DockerConfig, ImageName, PASSWORD_KEY, REGISTRY_KEY, USERNAME_KEY, Unusable,
};
use cloudtaser_protocol::text::trim;
use cloudtaser_protocol::wire::{
    Delivery, FetchRequest, Pull, PullReply, RegistryCredential, WantedField,
};
use cloudtaser_protocol::{Reason, Refusal, Secret};

/// `bao kv put PATH @config.json` makes a field of each member of the configuration.
const ENTRIES_FIELD: &str = "auths";
/// The kubelet tries each in turn.
const MAX_CREDENTIALS: usize = 8;
const MAX_CREDENTIAL_BYTES: usize = 12 * 1024;
const FORMS: &str = "Store a Docker configuration in the field .dockerconfigjson, or the fields registry, username and password.";

pub fn image_of(pull: &Pull) -> Result<ImageName, Refusal> {
    ImageName::parse(&pull.image).map_err(|error| Reason::Malformed.refuse(error, ""))
}

/// This needs no read, which could mint credentials.
pub fn is_for_another_registry(pull: &Pull, image: &ImageName) -> bool {
    let named = DockerConfig::of_one_registry(&pull.registry, Secret::default(), Secret::default());
    !pull.registry.is_empty() && !named.is_for(image)
}

pub fn request_for(pull: &Pull) -> FetchRequest {
    let every_field = WantedField {
        path: pull.path.clone(),
        ..WantedField::default()
    };
    FetchRequest {
        wanted_fields: vec![every_field],
        renews: true,
        ..FetchRequest::default()
    }
}

pub fn reply_from(
    delivery: Delivery,
    pull: &Pull,
    image: &ImageName,
) -> Result<PullReply, Refusal> {
    let keys = keys_of(delivery, pull)?;
    let fitting = config_in(&keys, pull)?
        .credentials_for(image)
        .map_err(|why| unusable(pull, &why))?;
    let mut credentials = Vec::new();
    for found in fitting.into_iter().take(MAX_CREDENTIALS) {
        if found.pattern.len() + found.username.expose().len() + found.password.expose().len()
            > MAX_CREDENTIAL_BYTES
        {
            let message = format!(
                "a credential in {} is over the limit of {MAX_CREDENTIAL_BYTES} bytes",
                pull.path
            );
            return Err(Reason::TooLarge.refuse(message, FORMS));
        }
        credentials.push(RegistryCredential {
            pattern: found.pattern,
            username: Some(found.username),
            password: Some(found.password),
        });
    }
    Ok(PullReply { credentials })
}

/// Each field under its own name, and then those that the stand-in renames.
fn keys_of(delivery: Delivery, pull: &Pull) -> Result<BTreeMap<String, Secret>, Refusal> {
    let fields = BTreeMap::from_iter(
        delivery
            .variables
            .into_iter()
            .map(|field| (field.name, field.value.unwrap_or_default())),
    );
    let mut keys = fields.clone();
    for wanted in &pull.keys {
        let place = format!("the field {:?} in {}", wanted.field, pull.path);
        let Some(mut value) = fields.get(&wanted.field).cloned() else {
            return Err(Reason::FieldMissing.refuse(
                format!("{place} is missing"),
                "Add it, or correct the stand-in.",
            ));
        };
        if wanted.base64 {
            value = Secret::from_base64(value.expose()).ok_or_else(|| {
                Reason::FieldUnusable.refuse(
                    format!("{place} is not base64"),
                    "Correct it, or the stand-in.",
                )
            })?;
        }
        keys.insert(wanted.key.clone(), value);
    }
    Ok(keys)
}

fn config_in(keys: &BTreeMap<String, Secret>, pull: &Pull) -> Result<DockerConfig, Refusal> {
    if let Some(config) = keys.get(CONFIG_KEY) {
        return DockerConfig::parse(config.expose()).map_err(|why| unusable(pull, &why));
    }
    if let Some(entries) = keys.get(ENTRIES_FIELD) {
        return DockerConfig::parse_entries(entries.expose()).map_err(|why| unusable(pull, &why));
    }
    // A value that came from a file ends in a line break.
    let text_of = |key: &str| match keys.get(key).and_then(Secret::expose_text) {
        Some(text) => Ok(text
            .trim_start_matches('\u{feff}')
            .trim_end_matches(['\r', '\n'])),
        None => Err(Reason::FieldMissing.refuse(
            format!("{} has neither the field {CONFIG_KEY} nor {key}", pull.path),
            FORMS,
        )),
    };
    let registry = match pull.registry.as_str() {
        "" => trim(text_of(REGISTRY_KEY)?),
        named => named,
    };
    let username = trim(text_of(USERNAME_KEY)?).to_owned().into();
    let password = text_of(PASSWORD_KEY)?.to_owned().into();
    Ok(DockerConfig::of_one_registry(registry, username, password))
}

fn unusable(pull: &Pull, why: &Unusable) -> Refusal {
    Reason::FieldUnusable.refuse(format!("the secret at {} {why}", pull.path), FORMS)
}

#[cfg(test)]
mod tests {
    use cloudtaser_protocol::wire::{PullKey, Variable};

    use super::*;

    fn passwords(pull: &Pull, fields: &[(&str, &str)]) -> Result<Vec<String>, Reason> {
        let variables = fields.iter().map(|(name, value)| Variable {
            name: name.to_string(),
            value: Some(value.to_string().into()),
            ..Variable::default()
        });
        let delivery = Delivery {
            variables: variables.collect(),
            ..Delivery::default()
        };
        let reply = reply_from(
            delivery,
            pull,
            &ImageName::parse("reg.example/app").unwrap(),
        )
        .map_err(|refusal| refusal.reason())?;
        let passwords = reply
            .credentials
            .into_iter()
            .filter_map(|credential| credential.password);
        Ok(passwords
            .map(|password| password.expose_text().unwrap().into())
            .collect())
    }

    #[test]
    fn each_form_gives_only_the_images_password() {
        let entries = r#"{"reg.example":{"username":"u","password":"p"},"other.example":{"username":"u","password":"q"}}"#;
        let config = format!(r#"{{"auths":{entries}}}"#);
        for fields in [
            &[(".dockerconfigjson", config.as_str())][..],
            &[("auths", entries)],
            &[
                ("registry", "https://reg.example/\n"),
                ("username", "u"),
                ("password", "\u{feff}p\r\n"),
            ],
        ] {
            assert_eq!(passwords(&Pull::default(), fields).unwrap(), ["p"]);
        }
        assert_eq!(
            passwords(&Pull::default(), &[("username", "u"), ("password", "p")]),
            Err(Reason::FieldMissing)
        );
        assert_eq!(
            passwords(&Pull::default(), &[(".dockerconfigjson", "p")]),
            Err(Reason::FieldUnusable)
        );
    }

    #[test]
    fn a_stand_in_can_name_the_registry_and_rename_a_field() {
        let token = PullKey {
            key: "password".into(),
            field: "token".into(),
            base64: true,
        };
        let pull = Pull {
            registry: "*.example".into(),
            keys: vec![token],
            ..Pull::default()
        };
        assert_eq!(
            passwords(&pull, &[("username", "u"), ("token", "cA==")]).unwrap(),
            ["p"]
        );
        assert!(is_for_another_registry(
            &pull,
            &ImageName::parse("nginx").unwrap()
        ));
    }
}
