//! Reads and writes JSON as Go does.

use std::collections::BTreeMap;
use std::sync::Arc;

use gotmpl::Value;
use serde_json::value::RawValue;

use crate::bytes;
use crate::error::Fault;
use crate::limits::MAX_DEPTH;

/// Vault Agent holds a number from the store as its exact text, and still writes it as a number in JSON and YAML.
/// `gotmpl` has no such type, so these strings are told from others by their addresses.
#[derive(Default)]
pub struct Numbers(BTreeMap<usize, Arc<str>>);

#[derive(Clone, Copy)]
pub struct Style {
    pub is_indented: bool,
    pub escapes_html: bool,
}

impl Numbers {
    pub fn contains(&self, text: &Arc<str>) -> bool {
        self.0.contains_key(&text.as_ptr().addr())
    }

    fn add(&mut self, text: &str) -> Value {
        let text = Arc::<str>::from(text);
        self.0.insert(text.as_ptr().addr(), text.clone());
        Value::String(text)
    }
}

/// For what the store has sent.
pub fn parse_reply(json: &[u8], numbers: &mut Numbers) -> Result<Value, Fault> {
    parse_value(parse_outer(json)?, 0, &mut |number| numbers.add(number))
}

/// For `parseJSON`. A whole number stays exact, where Go would make a float of it.
pub fn parse(json: &[u8]) -> Result<Value, Fault> {
    let mut as_number = |text: &str| match text.parse() {
        Ok(whole) => Value::Int(whole),
        Err(_) => Value::Float(text.parse().unwrap_or(f64::NAN)),
    };
    parse_value(parse_outer(json)?, 0, &mut as_number)
}

pub fn write(value: &Value, numbers: &Numbers, style: Style) -> Result<String, Fault> {
    let mut writer = Writer {
        json: String::new(),
        numbers,
        style,
        depth: 0,
    };
    writer.value(value)?;
    Ok(writer.json)
}

/// Level by level, since only a raw value keeps a number's text.
fn parse_value(
    raw: &RawValue,
    depth: usize,
    as_number: &mut dyn FnMut(&str) -> Value,
) -> Result<Value, Fault> {
    if depth > MAX_DEPTH {
        return Err(Fault::too_deep());
    }
    let json = raw.get();
    Ok(match json.as_bytes().first() {
        Some(b'{') => {
            let mut members = BTreeMap::new();
            for (name, member) in
                serde_json::from_str::<BTreeMap<String, &RawValue>>(json).map_err(not_json)?
            {
                members.insert(
                    bytes::to_text(name.as_bytes()).into(),
                    parse_value(member, depth + 1, as_number)?,
                );
            }
            Value::Map(Arc::new(members))
        }
        Some(b'[') => {
            let mut items = Vec::new();
            for item in serde_json::from_str::<Vec<&RawValue>>(json).map_err(not_json)? {
                items.push(parse_value(item, depth + 1, as_number)?);
            }
            Value::List(items.into())
        }
        Some(b'"') => {
            let text: String = serde_json::from_str(json).map_err(not_json)?;
            Value::String(bytes::to_text(text.as_bytes()).into())
        }
        Some(b't') => Value::Bool(true),
        Some(b'f') => Value::Bool(false),
        Some(b'n') => Value::Nil,
        _ => as_number(json),
    })
}

fn parse_outer(json: &[u8]) -> Result<&RawValue, Fault> {
    serde_json::from_slice(json).map_err(not_json)
}

/// The error can quote the text.
fn not_json(_: serde_json::Error) -> Fault {
    Fault::because("was given text that is not JSON. Correct the value")
}

struct Writer<'a> {
    json: String,
    numbers: &'a Numbers,
    style: Style,
    depth: usize,
}

impl Writer<'_> {
    fn value(&mut self, value: &Value) -> Result<(), Fault> {
        match value {
            Value::Nil => self.json += "null",
            Value::String(text) if self.numbers.contains(text) => self.json += text,
            Value::String(text) => self.string(text)?,
            Value::List(items) => {
                self.members(['[', ']'], items.iter().map(|item| (None, item)))?
            }
            Value::Map(members) => self.members(
                ['{', '}'],
                members.iter().map(|(name, member)| (Some(name), member)),
            )?,
            Value::Float(number) if !number.is_finite() => {
                return Err(Fault::because(
                    "was given a number that JSON cannot hold. Correct the value",
                ));
            }
            other => self.json += &other.to_string(),
        }
        Ok(())
    }

    fn members<'v>(
        &mut self,
        [opening, closing]: [char; 2],
        members: impl Iterator<Item = (Option<&'v Arc<str>>, &'v Value)>,
    ) -> Result<(), Fault> {
        self.json.push(opening);
        self.depth += 1;
        let mut is_empty = true;
        for (name, member) in members {
            if !is_empty {
                self.json.push(',');
            }
            is_empty = false;
            self.new_line();
            if let Some(name) = name {
                self.string(name)?;
                self.json += if self.style.is_indented { ": " } else { ":" };
            }
            self.value(member)?;
        }
        self.depth -= 1;
        if !is_empty {
            self.new_line();
        }
        self.json.push(closing);
        Ok(())
    }

    fn new_line(&mut self) {
        if self.style.is_indented {
            self.json.push('\n');
            self.json += &"  ".repeat(self.depth);
        }
    }

    fn string(&mut self, text: &str) -> Result<(), Fault> {
        let quoted = serde_json::to_string(&bytes::only_text(text)?).map_err(not_json)?;
        for character in quoted.chars() {
            let is_html = self.style.escapes_html && "<>&".contains(character);
            if is_html || matches!(character, '\u{2028}' | '\u{2029}') {
                self.json += &format!("\\u{:04x}", u32::from(character));
            } else {
                self.json.push(character);
            }
        }
        Ok(())
    }
}
