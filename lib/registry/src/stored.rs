//! A record as JSON: its format's version, and the fields that a later release has added to it.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::RegistryError;

/// The version of every record's format.
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    format: u32,
    #[serde(flatten)]
    record: T,
}

pub(crate) fn encode(record: &impl Serialize) -> Value {
    json!(Stored {
        format: FORMAT,
        record
    })
}

/// A record that does not exist is empty.
pub(crate) fn decode<T: Default + DeserializeOwned>(
    name: &str,
    stored: Option<&Value>,
) -> Result<T, RegistryError> {
    let Some(stored) = stored else {
        return Ok(T::default());
    };
    let damaged = || RegistryError::Damaged(name.to_owned());
    match Stored::<()>::deserialize(stored)
        .map_err(|_| damaged())?
        .format
    {
        FORMAT => T::deserialize(stored).map_err(|_| damaged()),
        0 => Err(damaged()),
        newer => Err(RegistryError::TooNew(name.to_owned(), newer)),
    }
}

/// Copies into `new` what `stored` has and `understood`, which is this release's reading of it, lacks.
pub(crate) fn keep_unknown_fields(stored: &Value, understood: &Value, new: &mut Value) {
    match (stored, understood, new) {
        (Value::Object(stored), Value::Object(understood), Value::Object(new)) => {
            for (name, field) in stored {
                match (understood.get(name), new.get_mut(name)) {
                    (None, None) => _ = new.insert(name.clone(), field.clone()),
                    (Some(understood), Some(new)) => keep_unknown_fields(field, understood, new),
                    _ => {}
                }
            }
        }
        // An item of a list has no name, so it is known by what is in it.
        (Value::Array(stored), _, Value::Array(new)) => {
            for item in new {
                let Some(fields) = item.as_object() else {
                    continue;
                };
                let is_same = |other: &&Value| {
                    fields
                        .iter()
                        .all(|(name, field)| other.get(name) == Some(field))
                };
                if let Some(whole) = stored.iter().find(is_same) {
                    *item = whole.clone();
                }
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_fields_stay_at_every_depth_and_removed_ones_go() {
        let stored = json!({ "x": 1, "gone": 1, "inner": { "a": 1, "y": 2 }, "list": [{ "a": 1 }, { "a": 2, "z": 3 }] });
        let understood =
            json!({ "gone": 1, "inner": { "a": 1 }, "list": [{ "a": 1 }, { "a": 2 }] });
        let mut new = json!({ "inner": { "a": 5 }, "list": [{ "a": 2 }, { "a": 4 }] });
        keep_unknown_fields(&stored, &understood, &mut new);
        assert_eq!(
            new,
            json!({ "x": 1, "inner": { "a": 5, "y": 2 }, "list": [{ "a": 2, "z": 3 }, { "a": 4 }] })
        );
    }
}
