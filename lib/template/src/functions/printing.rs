//! Go's printing functions, and quoting. `gotmpl` has the former, but would print a missing field and has no limit.

use std::collections::BTreeMap;
use std::sync::Arc;

use gotmpl::Value;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use super::arguments::check_room;
use super::{Arguments, Outcome, text};
use crate::bytes;
use crate::error::Fault;
use crate::limits::{BYTES_FOR_A_MEMBER, MAX_WORK_BYTES};

/// All but the characters that RFC 3986 leaves unreserved.
const RESERVED_IN_URLS: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');
/// `gotmpl` allows a verb no greater width.
const MAX_WIDTH: usize = 65_535;

pub fn print(arguments: &Arguments<'_>) -> Outcome {
    call_built_in("print", &present(arguments)?)
}

pub fn println(arguments: &Arguments<'_>) -> Outcome {
    call_built_in("println", &present(arguments)?)
}

pub fn printf(arguments: &Arguments<'_>) -> Outcome {
    // Each verb can repeat the largest argument, and one with a width can pad each of its members.
    let has_members = arguments
        .values
        .iter()
        .any(|value| matches!(value, Value::List(_) | Value::Map(_)));
    let members = if has_members {
        arguments.largest_bytes / BYTES_FOR_A_MEMBER + 1
    } else {
        1
    };
    let mut most_bytes = 0usize;
    for verb in arguments.text(0)?.split('%').skip(1) {
        let is_padded = !verb.starts_with(|next: char| next.is_ascii_alphabetic());
        let padding = if is_padded { members * MAX_WIDTH } else { 0 };
        most_bytes = most_bytes.saturating_add(arguments.largest_bytes + padding);
    }
    if most_bytes > MAX_WORK_BYTES {
        return Err(Fault::too_large());
    }
    call_built_in("printf", &present(arguments)?)
}

pub fn html(arguments: &Arguments<'_>) -> Outcome {
    Ok(text(gotmpl::html_escape(&printed(arguments)?)))
}

pub fn js(arguments: &Arguments<'_>) -> Outcome {
    Ok(text(gotmpl::js_escape(&bytes::only_text(&printed(
        arguments,
    )?)?)))
}

/// As in a form, where a space is `+`.
pub fn urlquery(arguments: &Arguments<'_>) -> Outcome {
    Ok(text(percent_encoded(arguments)?.replace("%20", "+")))
}

/// For any part of a URL. In its user's name, its password or its path, a `+` would not be read as a space.
pub fn url_escape(arguments: &Arguments<'_>) -> Outcome {
    percent_encoded(arguments).map(text)
}

/// One word of a POSIX shell.
pub fn shell_quote(arguments: &Arguments<'_>) -> Outcome {
    let word = printed(arguments)?;
    if word.contains('\0') {
        return Err(Fault::because(
            "was given a NUL byte, which no shell can hold. Encode it with base64Encode",
        ));
    }
    check_room(word.matches('\'').count(), 4)?;
    Ok(text(format!("'{}'", word.replace('\'', r"'\''"))))
}

pub fn quote(arguments: &Arguments<'_>) -> Outcome {
    call_built_in(
        "printf",
        &[text("%q"), text(bytes::only_text(&printed(arguments)?)?)],
    )
}

/// As in Sprig, a quote within the text stays as it is.
pub fn single_quote(arguments: &Arguments<'_>) -> Outcome {
    Ok(text(format!("'{}'", printed(arguments)?)))
}

fn printed(arguments: &Arguments<'_>) -> Result<String, Fault> {
    Ok(arguments.value(0)?.to_string())
}

fn percent_encoded(arguments: &Arguments<'_>) -> Result<String, Fault> {
    Ok(percent_encode(&bytes::from_text(&printed(arguments)?), RESERVED_IN_URLS).to_string())
}

fn present(arguments: &Arguments<'_>) -> Result<Vec<Value>, Fault> {
    (0..arguments.values.len())
        .map(|index| arguments.value(index).cloned())
        .collect()
}

/// `gotmpl` only lets a template call its functions.
fn call_built_in(function: &str, values: &[Value]) -> Outcome {
    let mut action = format!("{{{{{function}");
    let mut data = BTreeMap::new();
    for (index, value) in values.iter().enumerate() {
        action += &format!(" .a{index}");
        data.insert(format!("a{index}").into(), value.clone());
    }
    match gotmpl::execute(&(action + "}}"), &Value::Map(Arc::new(data))) {
        Ok(printed) => Ok(text(printed)),
        // The error can quote a value.
        Err(_) => Err(Fault::because("cannot print its arguments")),
    }
}
