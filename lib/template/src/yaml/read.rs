//! Turns the first document of a text into a value. The parser of `libyaml-safer` panics on some texts, so this uses
//! another.

use std::collections::BTreeMap;
use std::sync::Arc;

use gotmpl::Value;
use granit_parser::{Event, Parser, ScalarStyle, StrInput};

use super::scalar;
use crate::bytes;
use crate::error::Fault;
use crate::limits::MAX_DEPTH;

const MERGE_KEY: &str = "<<";
/// Each merge copies a map, so a few lines could otherwise ask for very many copies.
const MAX_MERGED_MEMBERS: usize = 100_000;

pub fn parse(text: &str) -> Result<Value, Fault> {
    let mut reader = Reader {
        events: Parser::new_from_str(text),
        anchors: BTreeMap::new(),
        merged_members: 0,
    };
    Ok(reader.next_value(0)?.unwrap_or(Value::Nil))
}

struct Reader<'a> {
    events: Parser<'a, StrInput<'a>>,
    anchors: BTreeMap<usize, Value>,
    merged_members: usize,
}

impl Reader<'_> {
    /// Returns nothing at the end of a list, a map or the text.
    fn next_value(&mut self, depth: usize) -> Result<Option<Value>, Fault> {
        if depth > MAX_DEPTH {
            return Err(Fault::too_deep());
        }
        while let Some(event) = self.events.next() {
            // The error can quote the text.
            let (event, _position) = event.map_err(|_| not_yaml())?;
            let (value, anchor) = match event {
                Event::Scalar(text, style, anchor, tag) => {
                    let is_tagged_as_string =
                        tag.is_some_and(|tag| tag.is_yaml_core_schema_tag("str"));
                    let mut resolved = None;
                    if style == ScalarStyle::Plain && !is_tagged_as_string {
                        resolved = scalar::resolve(&text);
                    }
                    (
                        resolved.unwrap_or_else(|| {
                            Value::String(bytes::to_text(text.as_bytes()).into())
                        }),
                        anchor,
                    )
                }
                Event::SequenceStart(_, anchor, _) => (self.list(depth)?, anchor),
                Event::MappingStart(_, anchor, _) => (self.map(depth)?, anchor),
                Event::Alias(anchor) => {
                    return self
                        .anchors
                        .get(&anchor)
                        .cloned()
                        .ok_or_else(not_yaml)
                        .map(Some);
                }
                Event::SequenceEnd | Event::MappingEnd => return Ok(None),
                _ => continue,
            };
            self.anchors.insert(anchor, value.clone());
            return Ok(Some(value));
        }
        Ok(None)
    }

    fn list(&mut self, depth: usize) -> Result<Value, Fault> {
        let mut items = Vec::new();
        while let Some(item) = self.next_value(depth + 1)? {
            items.push(item);
        }
        Ok(Value::List(items.into()))
    }

    fn map(&mut self, depth: usize) -> Result<Value, Fault> {
        let mut members = BTreeMap::new();
        while let Some(key) = self.next_value(depth + 1)? {
            let member = self.next_value(depth + 1)?.ok_or_else(not_yaml)?;
            match key {
                Value::List(_) | Value::Map(_) => return Err(not_yaml()),
                Value::String(name) if &*name == MERGE_KEY => self.merge(&member, &mut members)?,
                name => _ = members.insert(name.to_string().into(), member),
            }
        }
        Ok(Value::Map(Arc::new(members)))
    }

    fn merge(
        &mut self,
        merged: &Value,
        members: &mut BTreeMap<Arc<str>, Value>,
    ) -> Result<(), Fault> {
        let maps = match merged {
            Value::List(maps) => maps,
            one => std::slice::from_ref(one),
        };
        for map in maps {
            let Value::Map(map) = map else {
                return Err(not_yaml());
            };
            self.merged_members += map.len() + 1;
            if self.merged_members > MAX_MERGED_MEMBERS {
                return Err(Fault::too_large());
            }
            for (name, member) in map.iter() {
                members
                    .entry(name.clone())
                    .or_insert_with(|| member.clone());
            }
        }
        Ok(())
    }
}

fn not_yaml() -> Fault {
    Fault::because("was given text that is not YAML with plain keys. Correct the value")
}
