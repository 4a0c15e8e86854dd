//! A table that is too large for one record. OpenBao takes 1,000 JSON strings in a request and 1 MiB in an entry, so a
//! table is spread over 16 records, and each holds its rows as one string of JSON.

use std::collections::BTreeMap;
use std::fmt;

use aws_lc_rs::digest::{SHA256, digest};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Value, json};

use crate::stored::keep_unknown_fields;

const PAGES: u8 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PageNumber(u8);

impl PageNumber {
    pub(crate) fn of(key: &str) -> Self {
        Self(
            digest(&SHA256, key.as_bytes())
                .as_ref()
                .first()
                .map_or(0, |byte| byte % PAGES),
        )
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        (0..PAGES).map(Self).find(|page| page.to_string() == text)
    }
}

impl fmt::Display for PageNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}", self.0)
    }
}

/// A row of a kind that only a later release knows is passed over, and kept.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Page {
    #[serde(serialize_with = "as_text", deserialize_with = "from_text")]
    rows: BTreeMap<String, Value>,
    /// A withdrawal of this round or an earlier one, if it is not here, was dropped to make room and is not lost.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forgotten_until: Option<i64>,
}

impl Page {
    pub(crate) fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        T::deserialize(self.rows.get(key)?).ok()
    }

    pub(crate) fn all<T: DeserializeOwned>(&self) -> BTreeMap<String, T> {
        self.rows
            .keys()
            .filter_map(|key| Some((key.clone(), self.get(key)?)))
            .collect()
    }

    pub(crate) fn set<T: Serialize + DeserializeOwned>(&mut self, key: &str, row: &T) {
        let mut new = json!(row);
        if let Some(stored) = self.rows.get(key) {
            keep_unknown_fields(stored, &json!(self.get::<T>(key)), &mut new);
        }
        self.rows.insert(key.to_owned(), new);
    }

    /// Returns about how many bytes that has freed.
    pub(crate) fn remove(&mut self, key: &str) -> usize {
        self.rows
            .remove(key)
            .map_or(0, |row| key.len() + row.to_string().len())
    }

    pub(crate) fn bytes(&self) -> usize {
        json!(self.rows).to_string().len()
    }
}

fn as_text<S: Serializer>(
    rows: &BTreeMap<String, Value>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&json!(rows))
}

fn from_text<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeMap<String, Value>, D::Error> {
    serde_json::from_str(&String::deserialize(deserializer)?).map_err(D::Error::custom)
}
