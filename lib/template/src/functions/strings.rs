//! Functions of text and lists. The text that they work on comes last, so that it can be piped in.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use gotmpl::Value;

use super::arguments::{check_room, wrong_type};
use super::{Arguments, Outcome, text};
use crate::bytes;
use crate::error::Fault;
use crate::limits::BYTES_FOR_A_MEMBER;

/// Text is counted in bytes.
pub fn len(arguments: &Arguments<'_>) -> Outcome {
    let length = match arguments.value(0)? {
        Value::String(text) => bytes::from_text(text).len(),
        other => other
            .len()
            .ok_or_else(|| wrong_type(0, "text, a list or a map"))?,
    };
    Ok(Value::Int(length.try_into().unwrap_or(i64::MAX)))
}

/// Text is cut by bytes.
pub fn slice(arguments: &Arguments<'_>) -> Outcome {
    let out_of_range = || Fault::because("was given a place past the end. Check the `len` first");
    let place = |index: usize, default: usize| {
        if index >= arguments.values.len() {
            return Ok(default);
        }
        usize::try_from(arguments.integer(index)?).map_err(|_| out_of_range())
    };
    if let Value::List(items) = arguments.value(0)? {
        let part = items.get(place(1, 0)?..place(2, items.len())?);
        return Ok(Value::List(part.ok_or_else(out_of_range)?.into()));
    }
    let whole = arguments.bytes(0)?;
    let part = whole.get(place(1, 0)?..place(2, whole.len())?);
    Ok(text(bytes::to_text(part.ok_or_else(out_of_range)?)))
}

pub fn contains(arguments: &Arguments<'_>) -> Outcome {
    Ok(holds(arguments.values.get(1), arguments.value(0)?))
}

pub fn is_in(arguments: &Arguments<'_>) -> Outcome {
    Ok(holds(arguments.values.first(), arguments.value(1)?))
}

pub fn has_prefix(arguments: &Arguments<'_>) -> Outcome {
    Ok(Value::Bool(
        arguments.text(1)?.starts_with(arguments.text(0)?),
    ))
}

pub fn has_suffix(arguments: &Arguments<'_>) -> Outcome {
    Ok(Value::Bool(
        arguments.text(1)?.ends_with(arguments.text(0)?),
    ))
}

pub fn default(arguments: &Arguments<'_>) -> Outcome {
    match arguments.values.get(1) {
        Some(given) if given.is_truthy() => Ok(given.clone()),
        _ => arguments.value(0).cloned(),
    }
}

/// An empty line stays empty.
pub fn indent(arguments: &Arguments<'_>) -> Outcome {
    let spaces =
        usize::try_from(arguments.integer(0)?).map_err(|_| wrong_type(0, "a number from 0"))?;
    let lines = arguments.text(1)?.split_inclusive('\n');
    check_room(lines.clone().count(), spaces)?;
    let mut indented = String::new();
    for line in lines {
        if line != "\n" {
            indented += &" ".repeat(spaces);
        }
        indented += line;
    }
    Ok(text(indented))
}

pub fn join(arguments: &Arguments<'_>) -> Outcome {
    let separator = arguments.text(0)?;
    let items = arguments.list(1)?.iter().map(Value::as_str);
    let pieces: Vec<&str> = items
        .collect::<Option<_>>()
        .ok_or_else(|| wrong_type(1, "a list of texts"))?;
    check_room(pieces.len(), separator.len())?;
    Ok(text(pieces.join(separator)))
}

pub fn replace_all(arguments: &Arguments<'_>) -> Outcome {
    let old = arguments.text(0)?;
    let new = arguments.text(1)?;
    let whole = arguments.text(2)?;
    check_room(whole.matches(old).count(), new.len())?;
    Ok(text(whole.replace(old, new)))
}

pub fn split(arguments: &Arguments<'_>) -> Outcome {
    let pieces = pieces(arguments.text(1)?, arguments.text(0)?)?;
    Ok(Value::List(pieces.into_iter().map(text).collect()))
}

pub fn split_to_map(arguments: &Arguments<'_>) -> Outcome {
    let mut members = BTreeMap::new();
    for piece in pieces(arguments.text(2)?, arguments.text(0)?)? {
        if let Some((name, value)) = piece.split_once(arguments.text(1)?) {
            members.insert(name.into(), text(value));
        }
    }
    Ok(Value::Map(Arc::new(members)))
}

pub fn to_lower(arguments: &Arguments<'_>) -> Outcome {
    let lower = arguments
        .text(0)?
        .chars()
        .filter_map(|letter| letter.to_lowercase().next());
    Ok(text(String::from_iter(lower)))
}

pub fn to_upper(arguments: &Arguments<'_>) -> Outcome {
    Ok(text(String::from_iter(
        arguments.text(0)?.chars().map(upper),
    )))
}

/// The first letter of each word. As in Unicode's rules, `_` and a mark between two letters do not end a word.
pub fn to_title(arguments: &Arguments<'_>) -> Outcome {
    let mut titled = String::new();
    let mut is_in_a_word = false;
    let mut follows_a_mark = false;
    for character in arguments.text(0)?.chars() {
        let is_a_mark = "'.:\u{2019}".contains(character);
        if character.is_alphabetic() {
            titled.push(if is_in_a_word {
                character
            } else {
                upper(character)
            });
            is_in_a_word = true;
        } else {
            titled.push(character);
            is_in_a_word &=
                character.is_numeric() || character == '_' || (is_a_mark && !follows_a_mark);
        }
        follows_a_mark = is_a_mark;
    }
    Ok(text(titled))
}

pub fn trim(arguments: &Arguments<'_>) -> Outcome {
    let unwanted = BTreeSet::from_iter(arguments.text(0)?.chars());
    Ok(text(
        arguments
            .text(1)?
            .trim_matches(|character| unwanted.contains(&character)),
    ))
}

pub fn trim_prefix(arguments: &Arguments<'_>) -> Outcome {
    let whole = arguments.text(1)?;
    Ok(text(
        whole.strip_prefix(arguments.text(0)?).unwrap_or(whole),
    ))
}

pub fn trim_suffix(arguments: &Arguments<'_>) -> Outcome {
    let whole = arguments.text(1)?;
    Ok(text(
        whole.strip_suffix(arguments.text(0)?).unwrap_or(whole),
    ))
}

pub fn trim_space(arguments: &Arguments<'_>) -> Outcome {
    Ok(text(arguments.text(0)?.trim()))
}

fn holds(whole: Option<&Value>, part: &Value) -> Value {
    Value::Bool(match (whole, part) {
        (Some(Value::List(items)), _) => items.contains(part),
        (Some(Value::String(whole)), Value::String(part)) => whole.contains(&**part),
        _ => false,
    })
}

/// Vault Agent trims the text first. With no separator, each character is a piece.
fn pieces<'a>(whole: &'a str, separator: &str) -> Result<Vec<&'a str>, Fault> {
    let whole = whole.trim();
    check_room(whole.matches(separator).count(), BYTES_FOR_A_MEMBER)?;
    let keeps_empty_pieces = !whole.is_empty() && !separator.is_empty();
    Ok(whole
        .split(separator)
        .filter(|piece| keeps_empty_pieces || !piece.is_empty())
        .collect())
}

/// Go leaves a letter alone whose upper case is several, such as ß.
fn upper(letter: char) -> char {
    let mut upper = letter.to_uppercase();
    match (upper.next(), upper.next()) {
        (Some(only), None) => only,
        _ => letter,
    }
}
