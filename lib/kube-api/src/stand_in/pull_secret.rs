//! Checks a stand-in for a pull secret.

use std::collections::BTreeSet;

use cloudtaser_docker_config::{
    CONFIG_KEY, PASSWORD_KEY, REGISTRY_KEY, SECRET_TYPE, USERNAME_KEY, normalised,
};
use cloudtaser_protocol::stand_ins::{Entry, KeyOrigin};
use cloudtaser_protocol::wire::{Pull, PullKey};
use cloudtaser_protocol::{Invalid, SecretPath, image};

use super::{StandInSpec, non_empty};

const KEYS: [&str; 4] = [CONFIG_KEY, REGISTRY_KEY, USERNAME_KEY, PASSWORD_KEY];

/// Checks the parts of a spec that concern pulls. Returns nothing for a stand-in of another type.
pub(super) fn source_of(
    spec: &StandInSpec,
    path: Option<&SecretPath>,
    entries: &[Entry],
) -> Result<Option<Pull>, Invalid> {
    let registry = non_empty(spec.registry.as_deref()).unwrap_or_default();
    if !spec.is_for_pulls() {
        if non_empty(spec.secret_type.as_deref())
            .is_some_and(|name| !name.eq_ignore_ascii_case("Opaque"))
        {
            return Err(Invalid(format!(
                "spec.type: only {SECRET_TYPE} has a meaning here. Leave any other out"
            )));
        }
        if !registry.is_empty() {
            return Err(Invalid(format!(
                "spec.registry: it is only for a pull secret. Set spec.type: {SECRET_TYPE}"
            )));
        }
        return Ok(None);
    }
    if !registry.is_empty() && !image::is_grantable(&normalised(registry)) {
        return Err(Invalid(
            "spec.registry: write it like registry.example.eu, perhaps with a port and a path"
                .into(),
        ));
    }
    let mut paths = BTreeSet::from_iter(path);
    let mut keys = Vec::new();
    for entry in entries {
        let key = &entry.key;
        let KeyOrigin::Field { path, field } = &entry.origin else {
            return Err(Invalid(format!(
                "spec.keys.{key}: a pull secret has no template or certificate. Name a field"
            )));
        };
        if !KEYS.contains(&key.as_str()) {
            return Err(Invalid(format!(
                "spec.keys.{key}: a pull secret has no such key. Name one of {}",
                KEYS.join(", ")
            )));
        }
        paths.insert(path);
        keys.push(PullKey {
            key: key.clone(),
            field: field.clone(),
            base64: entry.base64,
        });
    }
    let [path] = Vec::from_iter(paths)[..] else {
        return Err(Invalid(
            "spec.keys: a pull secret's keys are all in one path. Make a stand-in for each path"
                .into(),
        ));
    };
    Ok(Some(Pull {
        image: String::new(),
        path: path.to_string(),
        registry: registry.into(),
        keys,
    }))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn check(mut spec: Value) -> Result<Option<Pull>, String> {
        let fields = spec.as_object_mut().unwrap();
        fields.entry("type").or_insert(SECRET_TYPE.into());
        let stand_in = from_value::<StandInSpec>(spec)
            .unwrap()
            .check("pull")
            .map_err(|error| error.to_string())?;
        Ok(stand_in.pull().cloned())
    }

    #[test]
    fn a_pull_secret_has_one_path_and_only_its_own_keys() {
        let renamed =
            json!({ "keys": { ".dockerconfigjson": { "path": "kv/a", "field": "config" } } });
        assert_eq!(check(renamed).unwrap().unwrap().path, "kv/a");
        assert_eq!(check(json!({ "type": "Opaque", "path": "kv/a" })), Ok(None));
        for (spec, place) in [
            (json!({ "type": "docker", "path": "kv/a" }), "spec.type"),
            (
                json!({ "type": "", "path": "kv/a", "registry": "r.example" }),
                "spec.registry",
            ),
            (
                json!({ "path": "kv/a", "registry": "r.example, s.example" }),
                "spec.registry",
            ),
            (
                json!({ "path": "kv/a", "keys": { "token": {} } }),
                "spec.keys.token",
            ),
            (
                json!({ "path": "kv/a", "keys": { "password": { "template": "x" } } }),
                "spec.keys.password",
            ),
            (
                json!({ "path": "kv/a", "keys": { "password": { "path": "kv/b" } } }),
                "spec.keys:",
            ),
        ] {
            assert!(check(spec).unwrap_err().starts_with(place), "{place}");
        }
    }
}
