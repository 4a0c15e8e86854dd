//! base64, SHA-256, JSON and YAML.

use std::sync::Arc;

use cloudtaser_protocol::text::hex_digest;
use data_encoding::{BASE64, BASE64URL, Encoding};
use gotmpl::Value;

use super::{Arguments, Outcome, text};
use crate::error::Fault;
use crate::{bytes, json, yaml};

pub fn base64_decode(arguments: &Arguments<'_>) -> Outcome {
    decode(&BASE64, arguments)
}

pub fn base64_encode(arguments: &Arguments<'_>) -> Outcome {
    Ok(text(BASE64.encode(&arguments.bytes(0)?)))
}

pub fn base64_url_decode(arguments: &Arguments<'_>) -> Outcome {
    decode(&BASE64URL, arguments)
}

pub fn base64_url_encode(arguments: &Arguments<'_>) -> Outcome {
    Ok(text(BASE64URL.encode(&arguments.bytes(0)?)))
}

pub fn sha256_hex(arguments: &Arguments<'_>) -> Outcome {
    Ok(text(hex_digest(&arguments.bytes(0)?)))
}

pub fn parse_json(arguments: &Arguments<'_>) -> Outcome {
    match arguments.bytes(0)?.as_slice() {
        [] => Ok(Value::Map(Arc::default())),
        json => json::parse(json),
    }
}

pub fn to_json(arguments: &Arguments<'_>) -> Outcome {
    write_json(
        arguments,
        json::Style {
            is_indented: false,
            escapes_html: true,
        },
    )
}

pub fn to_json_pretty(arguments: &Arguments<'_>) -> Outcome {
    write_json(
        arguments,
        json::Style {
            is_indented: true,
            escapes_html: true,
        },
    )
}

pub fn to_unescaped_json(arguments: &Arguments<'_>) -> Outcome {
    write_json(
        arguments,
        json::Style {
            is_indented: false,
            escapes_html: false,
        },
    )
}

pub fn to_unescaped_json_pretty(arguments: &Arguments<'_>) -> Outcome {
    write_json(
        arguments,
        json::Style {
            is_indented: true,
            escapes_html: false,
        },
    )
}

pub fn parse_yaml(arguments: &Arguments<'_>) -> Outcome {
    match arguments.text(0)? {
        "" => Ok(Value::Map(Arc::default())),
        text => yaml::parse(&bytes::only_text(text)?),
    }
}

pub fn to_yaml(arguments: &Arguments<'_>) -> Outcome {
    yaml::write(arguments.value(0)?, &arguments.run.inputs.numbers).map(text)
}

/// Go passes over line breaks.
fn decode(encoding: &Encoding, arguments: &Arguments<'_>) -> Outcome {
    let encoded = arguments.text(0)?.replace(['\r', '\n'], "");
    match encoding.decode(encoded.as_bytes()) {
        Ok(decoded) => Ok(text(bytes::to_text(&decoded))),
        Err(_) => Err(Fault::because(
            "was given text that is not base64 with padding. Correct the value",
        )),
    }
}

fn write_json(arguments: &Arguments<'_>, style: json::Style) -> Outcome {
    let json = json::write(arguments.value(0)?, &arguments.run.inputs.numbers, style)?;
    Ok(text(bytes::to_text(json.as_bytes())))
}
