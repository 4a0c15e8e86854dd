//! Reading what the BPF programs write.

use std::ffi::CStr;

use cloudtaser_control::{Attempt, Target};
use cloudtaser_protocol::text::printable;

use crate::vectors::Vector;

/// `struct attempt` in `bpf/family.h`.
pub struct Seen {
    pub family: u64,
    pub attempt: Attempt,
}

/// Every field of the programs' records is 64 bits wide.
pub fn words(bytes: &[u8]) -> Vec<u64> {
    bytes
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(u64::from_ne_bytes)
        .collect()
}

pub fn parse(record: &[u8]) -> Option<Seen> {
    let (numbers, reader) = record.split_last_chunk::<16>()?;
    let &[family, vector, denied, target_pid, reader_pid, reader_uid] = words(numbers).as_slice()
    else {
        return None;
    };
    let attempt = Attempt {
        time: jiff::Timestamp::now(),
        vector: Vector::all().nth(vector.try_into().ok()?)?.name(),
        denied: denied != 0,
        reader: printable(&CStr::from_bytes_until_nul(reader).ok()?.to_string_lossy()),
        reader_pid,
        reader_uid,
        target: Target::Node,
        target_pid,
    };
    Some(Seen { family, attempt })
}
