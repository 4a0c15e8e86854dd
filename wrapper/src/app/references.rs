//! `$(NAME)` references to secrets, which the kubelet could not resolve. Admission lists them in the settings.

use std::collections::BTreeMap;

use cloudtaser_protocol::launch::{self, ARGUMENT_NAMES, SEPARATOR, TEMPLATE};
use cloudtaser_protocol::wire::Variable;

use crate::Failure;

/// Far over what one variable may hold. It stops templates that double each other.
const MAX_VALUE_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct References {
    /// In the order of the container's `env`.
    templates: BTreeMap<usize, Template>,
    argument_names: Vec<String>,
}

struct Template {
    name: String,
    start: Vec<u8>,
    rest: Vec<Reference>,
}

struct Reference {
    name: String,
    from_kubelet: Vec<u8>,
    text_after: Vec<u8>,
}

impl References {
    /// Returns whether the setting is one of these.
    pub fn take_setting(&mut self, setting: &str, value: &[u8]) -> Result<bool, Failure> {
        let parts: Vec<_> = value.split(|byte| char::from(*byte) == SEPARATOR).collect();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        if setting == ARGUMENT_NAMES {
            self.argument_names = parts.into_iter().map(text).collect();
            return Ok(true);
        }
        let Some(place) = setting
            .strip_prefix(TEMPLATE)
            .and_then(|place| place.parse().ok())
        else {
            return Ok(false);
        };
        let Some(([name, start], (rest, []))) = parts
            .split_first_chunk()
            .map(|(head, rest)| (head, rest.as_chunks()))
        else {
            return Err(
                "a variable that refers to a secret also holds the character U+001F. Remove it"
                    .into(),
            );
        };
        let reference = |[name, from_kubelet, after]: &[&[u8]; 3]| Reference {
            name: text(name),
            from_kubelet: from_kubelet.to_vec(),
            text_after: after.to_vec(),
        };
        self.templates.insert(
            place,
            Template {
                name: text(name),
                start: start.to_vec(),
                rest: rest.iter().map(reference).collect(),
            },
        );
        Ok(true)
    }

    /// Adds the variables that are made from secrets. A secret's own text is never searched for references.
    pub fn resolve(&self, mut secrets: Vec<Variable>) -> Result<Vec<Variable>, Failure> {
        let delivered: BTreeMap<&str, &[u8]> = secrets
            .iter()
            .filter_map(|secret| Some((secret.name.as_str(), secret.value.as_ref()?.expose())))
            .collect();
        let mut derived = BTreeMap::<String, Vec<u8>>::new();
        for Template { name, start, rest } in self.templates.values() {
            let (mut value, mut holds_secret) = (start.clone(), false);
            for reference in rest {
                let known = delivered
                    .get(reference.name.as_str())
                    .copied()
                    .or_else(|| Some(derived.get(&reference.name)?));
                holds_secret |= known.is_some();
                value.extend(
                    [
                        known.unwrap_or(&reference.from_kubelet),
                        &reference.text_after,
                    ]
                    .concat(),
                );
                value.truncate(MAX_VALUE_BYTES);
            }
            // Otherwise the kubelet's own result stands, also where it replaces an earlier entry of this name.
            derived.remove(name);
            if holds_secret && !delivered.contains_key(name.as_str()) {
                derived.insert(name.clone(), value);
            }
        }
        if let Some(name) = self
            .argument_names
            .iter()
            .find(|name| delivered.contains_key(name.as_str()) || derived.contains_key(*name))
        {
            return Err(launch::in_arguments(name).into());
        }
        secrets.extend(derived.into_iter().map(|(name, value)| Variable {
            name,
            value: Some(value.into()),
            ..Variable::default()
        }));
        Ok(secrets)
    }
}
