//! A URL's query, and its percent-encoding as Signature Version 4 demands it.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::error::{Error, Result};

const IN_A_VALUE: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');
const IN_A_PATH: &AsciiSet = &IN_A_VALUE.remove(b'/');

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Query(pub Vec<(String, String)>);

impl Query {
    pub fn parse(text: &str) -> Result<Self> {
        let mut pairs = Vec::new();
        for pair in text.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            pairs.push((decode_form(name)?, decode_form(value)?));
        }
        Ok(Self(pairs))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        let (_, value) = self.0.iter().find(|(present, _)| present == name)?;
        Some(value)
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn number(&self, name: &str) -> Result<Option<u64>> {
        let parsed = self.get(name).map(str::parse).transpose();
        parsed.map_err(|_| Error::invalid_argument(format!("{name} is no number.")))
    }

    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.remove(name);
        self.0.push((name.into(), value.to_string()));
    }

    pub fn remove(&mut self, name: &str) {
        self.0.retain(|(present, _)| present != name);
    }

    pub fn canonical(&self) -> String {
        let mut pairs = Vec::from_iter(
            self.0
                .iter()
                .map(|(name, value)| (encode(name), encode(value))),
        );
        pairs.sort();
        Vec::from_iter(pairs.iter().map(|(name, value)| format!("{name}={value}"))).join("&")
    }
}

pub fn encode(value: &str) -> String {
    utf8_percent_encode(value, IN_A_VALUE).to_string()
}

pub fn encode_path(path: &str) -> String {
    utf8_percent_encode(path, IN_A_PATH).to_string()
}

pub fn decode(text: &str) -> Result<String> {
    let decoded = percent_decode_str(text).decode_utf8();
    Ok(decoded
        .map_err(|_| Error::bad_request("InvalidURI", "The URL is not UTF-8."))?
        .into())
}

/// In a query and in a listing, a plus stands for a space.
pub fn decode_form(text: &str) -> Result<String> {
    decode(&text.replace('+', " "))
}
