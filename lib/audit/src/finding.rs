//! The first thing that is wrong with a log.

use std::fmt;

use cloudtaser_protocol::PublicKey;
use cloudtaser_protocol::text::{clipped, printable};
use jiff::Timestamp;
use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Finding {
    /// The record does not fit its own signature, or the hash that the next record has of it.
    Changed {
        record: RecordName,
    },
    /// The records were changed together with their hashes, and only the checkpoint that ends them shows it.
    Rewritten {
        first: u64,
        last: u64,
    },
    Missing {
        first: u64,
        last: u64,
    },
    /// `record` belongs where `found` stands, and comes later.
    Reordered {
        record: RecordName,
        found: u64,
    },
    /// A record with this number stands earlier in the log too.
    Repeated {
        record: RecordName,
    },
    /// A record that has no place in the chain follows this one.
    Inserted {
        after: u64,
    },
    /// No checkpoint follows these records at the log's end.
    Unsigned {
        first: u64,
        last: u64,
    },
    UnknownSigner {
        record: RecordName,
        signer: PublicKey,
    },
    /// The chain is whole, but it is not the one that was noted earlier.
    Replaced {
        seq: u64,
    },
    /// The record that was noted earlier cannot be compared.
    NotedRecordDeleted {
        seq: u64,
    },
}

/// What a person needs to find a record. After a change, its time and id are whatever the line now says.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct RecordName {
    pub seq: u64,
    pub time: Timestamp,
    pub request: String,
}

impl fmt::Display for RecordName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let request = printable(&clipped(&self.request, 32));
        write!(
            f,
            "record {} ({:.3}, request {request})",
            self.seq, self.time
        )
    }
}

impl Finding {
    /// The first record from which the rest of the log can be checked, if that is of any use.
    pub(crate) fn resume_from(&self) -> Option<u64> {
        let last_affected = match self {
            Self::Changed { record } | Self::Repeated { record } => record.seq,
            Self::Rewritten { last, .. } | Self::Missing { last, .. } => *last,
            Self::Reordered { found, .. } => *found,
            // Records from before the chain are passed over from any start but the first.
            Self::Inserted { after } => (*after).max(1),
            Self::Unsigned { .. }
            | Self::UnknownSigner { .. }
            | Self::Replaced { .. }
            | Self::NotedRecordDeleted { .. } => return None,
        };
        last_affected.checked_add(1)
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Changed { record } => write!(f, "{record} was changed"),
            Self::Rewritten { first, last } => write!(
                f,
                "at least one of records {first} to {last} was changed, together with their hashes"
            ),
            Self::Missing { first, last } if first == last => {
                write!(f, "record {first} is missing")
            }
            Self::Missing { first, last } => write!(f, "records {first} to {last} are missing"),
            Self::Reordered { record, found } => write!(
                f,
                "{record} was reordered: it belongs before record {found}"
            ),
            Self::Repeated { record } => write!(
                f,
                "{record} repeats an earlier number. It was inserted, or a power cut interrupted a write"
            ),
            Self::Inserted { after: 0 } => write!(
                f,
                "an unchained record is dated after the chain's start. It was inserted, or an older release of the Port wrote it"
            ),
            Self::Inserted { after } => write!(
                f,
                "an unchained record follows record {after}. It was inserted, or an older release of the Port wrote it"
            ),
            Self::Unsigned { first, last } => write!(
                f,
                "no checkpoint covers the log's end, from record {first} to {last}. They were added or changed, or the log was cut short"
            ),
            Self::UnknownSigner { record, signer } => write!(
                f,
                "{record} is signed by the key with the fingerprint {}, which was not given. If you know that it was this Port's, add: --key {signer}",
                signer.fingerprint()
            ),
            Self::Replaced { seq } => write!(
                f,
                "record {seq} is not the one that was noted, so someone with the Port's key has rewritten the log up to there"
            ),
            Self::NotedRecordDeleted { seq } => write!(
                f,
                "record {seq} was noted, but the Port has deleted it or --from leaves it out. Use a later checkpoint"
            ),
        }
    }
}
