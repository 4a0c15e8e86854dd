//! A reply as a template sees it, cut down to the parts that the template uses.

use std::collections::BTreeMap;

use cloudtaser_protocol::Secret;
use serde_json::value::RawValue;

use crate::error::{StoreError, parse_json};

/// A part that is deeper than this comes with all that is beside it. A template cannot read so deep a value anyway.
const MAX_DEPTH: usize = 64;

/// A JSON object with `Data`, `LeaseID`, `LeaseDuration` and `Renewable`.
pub struct Document(pub(crate) Secret);

impl Document {
    /// Each part is the names along its way. One that is missing is left out, for the template to notice.
    pub fn only(&self, parts: &[Vec<String>]) -> Result<Secret, StoreError> {
        let parts = Vec::from_iter(parts.iter().map(Vec::as_slice));
        let kept = keep(parse_json(self.0.expose())?, &parts, 0)?;
        Ok(kept.get().to_owned().into())
    }
}

fn keep(value: &RawValue, parts: &[&[String]], depth: usize) -> Result<Box<RawValue>, StoreError> {
    let is_wanted_whole = parts.iter().any(|part| part.is_empty());
    if is_wanted_whole || !value.get().starts_with('{') || depth == MAX_DEPTH {
        return Ok(value.to_owned());
    }
    let mut parts_by_name = BTreeMap::<&str, Vec<&[String]>>::new();
    for (name, rest) in parts.iter().filter_map(|part| part.split_first()) {
        parts_by_name.entry(name).or_default().push(rest);
    }
    let members: BTreeMap<String, &RawValue> = parse_json(value.get().as_bytes())?;
    let mut kept = BTreeMap::new();
    for (name, rests) in parts_by_name {
        if let Some(member) = members.get(name) {
            kept.insert(name, keep(member, &rests, depth + 1)?);
        }
    }
    // A condition is true of a map that has any member.
    if kept.is_empty() && !members.is_empty() {
        kept.insert("", RawValue::NULL.to_owned());
    }
    serde_json::value::to_raw_value(&kept).map_err(|_| StoreError::Malformed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_named_parts_stay_and_a_map_stays_as_true_as_it_was() {
        let json =
            r#"{"Data":{"a":1.50,"b":{"c":"x","d":"y"},"e":{},"f":[{"g":1}]},"LeaseID":"id"}"#;
        let document = Document(json.to_owned().into());
        for (parts, expected) in [
            ("", r#"{"":null}"#),
            (
                "Data.a Data.b.c Data.gone",
                r#"{"Data":{"a":1.50,"b":{"c":"x"}}}"#,
            ),
            ("Data.b Data.b.c", r#"{"Data":{"b":{"c":"x","d":"y"}}}"#),
            (
                "Data.b. Data.e. Data.f.",
                r#"{"Data":{"b":{"":null},"e":{},"f":[{"g":1}]}}"#,
            ),
        ] {
            let names = |part: &str| part.split('.').map(String::from).collect();
            let kept = document
                .only(&Vec::from_iter(parts.split_whitespace().map(names)))
                .unwrap();
            assert_eq!(kept.expose_text().unwrap(), expected);
        }
    }
}
