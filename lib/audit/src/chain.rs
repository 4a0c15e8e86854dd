//! A record's place in the chain: its number, its hash, and the hash of the record before it.

use std::fmt;
use std::str::FromStr;

use cloudtaser_protocol::Invalid;
use cloudtaser_protocol::text::{hex_digest, trim};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

const HASH_DIGITS: usize = 64;

/// One record, and through its hash all the records before it. It is written `NUMBER:HASH`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub seq: u64,
    pub hash: String,
}

/// The fields of a record that the chain needs. Records of older releases lack them.
#[derive(Deserialize)]
pub(crate) struct Chained {
    pub seq: u64,
    pub prev: String,
    pub time: Timestamp,
    pub request: String,
}

impl Position {
    /// What the first record follows.
    pub(crate) fn start() -> Self {
        Self {
            seq: 0,
            hash: "0".repeat(HASH_DIGITS),
        }
    }

    pub(crate) fn of_line(seq: u64, line: &[u8]) -> Self {
        Self {
            seq,
            hash: hex_digest(content_of(line)),
        }
    }

    pub(crate) fn next_seq(&self) -> u64 {
        self.seq.saturating_add(1)
    }
}

impl Chained {
    pub(crate) fn parse(line: &[u8]) -> Option<Self> {
        serde_json::from_slice(content_of(line)).ok()
    }

    pub(crate) fn previous(&self) -> Position {
        Position {
            seq: self.seq.saturating_sub(1),
            hash: self.prev.clone(),
        }
    }
}

/// A line without its ending and without a byte-order mark, which copying a log can change or add.
pub fn content_of(line: &[u8]) -> &[u8] {
    line.strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(line)
        .trim_ascii()
}

impl FromStr for Position {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if let Some((number, hash)) = trim(text).split_once(':')
            && let Ok(seq @ 1..) = number.parse()
            && hash.len() == HASH_DIGITS
            && hash.bytes().all(|digit| digit.is_ascii_hexdigit())
        {
            return Ok(Self {
                seq,
                hash: hash.to_ascii_lowercase(),
            });
        }
        Err(Invalid(
            "write it as `source audit verify` printed it: a number, ':' and 64 digits".into(),
        ))
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.seq, self.hash)
    }
}
