//! Writes a value as YAML. Vault Agent's emitter and this one are both ports of libyaml, so they fold and quote alike.

use std::cmp::Ordering;

use gotmpl::Value;
use libyaml_safer::{Emitter, Encoding, Event, MappingStyle, ScalarStyle, SequenceStyle};

use super::scalar;
use crate::bytes;
use crate::error::Fault;
use crate::json::Numbers;

pub fn write(value: &Value, numbers: &Numbers) -> Result<String, Fault> {
    let mut events = vec![
        Event::stream_start(Encoding::Utf8),
        Event::document_start(None, &[], true),
    ];
    add_value(value, numbers, &mut events)?;
    events.extend([Event::document_end(true), Event::stream_end()]);

    let mut yaml = Vec::new();
    let mut emitter = Emitter::new();
    emitter.set_output_string(&mut yaml);
    emitter.set_unicode(true);
    for event in events {
        emitter
            .emit(event)
            .map_err(|_| Fault::because("was given a value that YAML cannot hold"))?;
    }
    drop(emitter);
    // libyaml marks the end of a text that closes with kept line breaks, and Go's port of it does not.
    let without_mark = yaml.strip_suffix(b"\n...\n").unwrap_or(&yaml);
    Ok(bytes::to_text(without_mark).trim().to_owned())
}

fn add_value(value: &Value, numbers: &Numbers, events: &mut Vec<Event>) -> Result<(), Fault> {
    match value {
        Value::List(items) => {
            events.push(Event::sequence_start(
                None,
                None,
                true,
                SequenceStyle::Block,
            ));
            for item in items.iter() {
                add_value(item, numbers, events)?;
            }
            events.push(Event::sequence_end());
        }
        Value::Map(members) => {
            events.push(Event::mapping_start(None, None, true, MappingStyle::Block));
            let mut members = Vec::from_iter(members.iter());
            members.sort_by(|(one, _), (other, _)| natural_order(one, other));
            for (name, member) in members {
                events.push(string(name)?);
                add_value(member, numbers, events)?;
            }
            events.push(Event::mapping_end());
        }
        Value::String(text) if !numbers.contains(text) => events.push(string(text)?),
        Value::Nil => events.push(scalar_in(ScalarStyle::Plain, "null")),
        other => events.push(scalar_in(ScalarStyle::Plain, &other.to_string())),
    }
    Ok(())
}

fn string(text: &str) -> Result<Event, Fault> {
    let text = bytes::only_text(text)?;
    let style = if text.contains('\n') {
        ScalarStyle::Literal
    } else if scalar::needs_quotes(&text) {
        ScalarStyle::DoubleQuoted
    } else {
        ScalarStyle::Plain
    };
    Ok(scalar_in(style, &text))
}

fn scalar_in(style: ScalarStyle, text: &str) -> Event {
    Event::scalar(None, None, text, true, true, style)
}

/// One piece of a key. Signs come first, then numbers by their values, and then letters.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Piece<'a> {
    Sign(char),
    Number {
        significant_digits: usize,
        digits: &'a str,
    },
    Letter(char),
}

fn natural_order(one: &str, other: &str) -> Ordering {
    pieces(one).cmp(pieces(other))
}

fn pieces(mut rest: &str) -> impl Iterator<Item = Piece<'_>> {
    std::iter::from_fn(move || {
        let after_digits = rest.trim_start_matches(|character: char| character.is_ascii_digit());
        let digits = rest.strip_suffix(after_digits)?;
        if !digits.is_empty() {
            rest = after_digits;
            let digits = digits.trim_start_matches('0');
            return Some(Piece::Number {
                significant_digits: digits.len(),
                digits,
            });
        }
        let mut characters = rest.chars();
        let first = characters.next()?;
        rest = characters.as_str();
        Some(if first.is_alphabetic() {
            Piece::Letter(first)
        } else {
            Piece::Sign(first)
        })
    })
}
