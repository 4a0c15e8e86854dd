//! Walks a log's chain, and stops at the first record that is not as the Port wrote it.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use cloudtaser_protocol::PublicKey;
use jiff::Timestamp;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::chain::{Chained, Position, content_of};
use crate::checkpoint::Signature;
use crate::deletions::{Hole, notes_in};
use crate::finding::{Finding, RecordName};
use crate::layout::{archive_folder, batches};
use crate::reader::Reader;

/// A valid checkpoint vouches for all that precedes it, so only one in this many is checked until one fails.
const MAX_UNCHECKED_CHECKPOINTS: usize = 1024;

#[derive(Default)]
pub struct Expectations {
    /// The keys that the Port has had.
    pub keys: Vec<PublicKey>,
    /// The first record to check.
    pub from: Option<u64>,
    /// Records that the log must still have, exactly as they were noted elsewhere.
    pub noted: Vec<Position>,
}

#[derive(Debug, Default, Serialize)]
pub struct Verification {
    /// Those that were read before any finding.
    pub records: u64,
    /// By the Port itself, for their age or for want of room.
    pub deleted_records: u64,
    /// From before the chain's start. Nothing shows whether they were changed.
    pub unchained_records: u64,
    pub damaged_lines: u64,
    pub last: Option<Position>,
    pub finding: Option<Finding>,
    /// The first record from which the rest can be checked, after a finding.
    #[serde(skip)]
    pub resume_from: Option<u64>,
}

/// A running Port may be halfway through a write or a deletion, so a finding only counts if a second reading has one too.
pub fn verify(log: &Path, expectations: &Expectations) -> io::Result<Verification> {
    let first_reading = Verifier::new(log, expectations)?.run()?;
    if first_reading.finding.is_none() {
        return Ok(first_reading);
    }
    Verifier::new(log, expectations)?.run()
}

struct Verifier<'a> {
    expectations: &'a Expectations,
    reader: Reader,
    holes: Holes,
    /// Where the chain has got to. With `from`, it is absent until that record has been read.
    position: Option<Position>,
    /// The record at that position, unless the position ends a hole or a checkpoint vouches for it.
    unsigned_record: Option<RecordName>,
    /// The first record that no checkpoint follows yet.
    first_unsigned: Option<u64>,
    unchecked: Vec<Checkpoint>,
    latest_unchained: Option<Timestamp>,
    is_at_end: bool,
    totals: Verification,
}

struct Checkpoint {
    /// The first record of the write that it ends.
    first: u64,
    record: RecordName,
    signature: Signature,
}

#[derive(Deserialize)]
struct Dated {
    time: Timestamp,
}

enum Stop {
    Found(Finding),
    Failed(io::Error),
}

impl<'a> Verifier<'a> {
    fn new(log: &Path, expectations: &'a Expectations) -> io::Result<Self> {
        let starts_late = expectations.from.is_some_and(|from| from > 1);
        Ok(Self {
            expectations,
            reader: Reader::new(log),
            holes: Holes::of(log)?,
            position: if starts_late {
                None
            } else {
                Some(Position::start())
            },
            unsigned_record: None,
            first_unsigned: None,
            unchecked: Vec::new(),
            latest_unchained: None,
            is_at_end: false,
            totals: Verification::default(),
        })
    }

    fn run(mut self) -> io::Result<Verification> {
        let outcome = self.check_all();
        // The checkpoints that wait are earlier in the log, so their finding comes first.
        match self.check_signatures().and(outcome) {
            Ok(()) => self.totals.last = self.position.filter(|position| position.seq > 0),
            Err(Stop::Found(finding)) => {
                self.totals.resume_from = match &finding {
                    Finding::Missing { .. } if self.is_at_end => None,
                    Finding::Repeated { .. } => self.position.as_ref().map(Position::next_seq),
                    other => other.resume_from(),
                };
                self.totals.finding = Some(finding);
            }
            Err(Stop::Failed(error)) => return Err(error),
        }
        Ok(self.totals)
    }

    fn check_all(&mut self) -> Result<(), Stop> {
        while let Some(line) = self.reader.next_line()? {
            match Chained::parse(&line) {
                Some(record) => self.check_record(&record, &line)?,
                None => self.check_other_line(&line)?,
            }
        }
        // A copy may have lost its last newline. A line that the Port is still writing does not parse.
        let unfinished = self.reader.take_unfinished_line();
        if let Some(record) = Chained::parse(&unfinished) {
            self.check_record(&record, &unfinished)?;
        }
        self.is_at_end = true;
        self.check_end()
    }

    /// Any JSON counts as a record here, so that nothing which a search would show can pass as damage.
    fn check_other_line(&mut self, line: &[u8]) -> Result<(), Finding> {
        let content = content_of(line);
        if content.is_empty() {
            return Ok(());
        }
        if serde_json::from_slice::<IgnoredAny>(content).is_err() {
            self.totals.damaged_lines += 1;
            return Ok(());
        }
        match &self.position {
            Some(position) if position.seq > 0 => {
                return Err(Finding::Inserted {
                    after: position.seq,
                });
            }
            Some(_) => {
                self.totals.unchained_records += 1;
                let time = serde_json::from_slice(content)
                    .ok()
                    .map(|Dated { time }| time);
                self.latest_unchained = self.latest_unchained.max(time);
            }
            None => {}
        }
        Ok(())
    }

    fn check_record(&mut self, record: &Chained, line: &[u8]) -> Result<(), Stop> {
        if self.position.is_none() && Some(record.seq) < self.expectations.from {
            return Ok(());
        }
        if self.latest_unchained.take() > Some(record.time) {
            return Err(Finding::Inserted { after: 0 }.into());
        }
        self.bridge_holes_before(record.seq)?;
        let position = self.position.clone().unwrap_or_else(|| record.previous());
        let name = name_of(record);
        let follows = record.prev == position.hash;
        let has_next_number = record.seq == position.next_seq();
        match (follows, has_next_number) {
            (true, true) => {}
            (true, false) => {
                let record = RecordName {
                    seq: position.next_seq(),
                    ..name
                };
                return Err(Finding::Changed { record }.into());
            }
            (false, true) => {
                let record = match self.unsigned_record.take() {
                    Some(earlier) if !self.has_only_a_wrong_link(record, line, &position)? => {
                        earlier
                    }
                    _ => name,
                };
                return Err(Finding::Changed { record }.into());
            }
            (false, false) if record.seq <= position.seq => {
                return Err(Finding::Repeated { record: name }.into());
            }
            (false, false) => {
                return Err(self.explain_jump(position.next_seq(), record.seq)?.into());
            }
        }

        let first = *self.first_unsigned.get_or_insert(record.seq);
        match Signature::of_line(line) {
            Some(signature) => self.add_checkpoint(Checkpoint {
                first,
                record: name,
                signature,
            })?,
            None => self.unsigned_record = Some(name),
        }
        self.totals.records += 1;
        Ok(self.advance_to(Position::of_line(record.seq, line))?)
    }

    /// Tells a change of a record's `prev` from a change of the record before it: with the right `prev`, this one would
    /// fit its signature or its successor.
    fn has_only_a_wrong_link(
        &mut self,
        record: &Chained,
        line: &[u8],
        before: &Position,
    ) -> io::Result<bool> {
        let link = |hash: &str| format!(r#""prev":"{hash}""#);
        let mended =
            String::from_utf8_lossy(line).replacen(&link(&record.prev), &link(&before.hash), 1);
        if let Some(signature) = Signature::of_line(mended.as_bytes()) {
            return Ok(signature.is_valid());
        }
        let next = self
            .reader
            .next_line()?
            .and_then(|line| Chained::parse(&line));
        Ok(next
            .is_some_and(|next| next.prev == Position::of_line(record.seq, mended.as_bytes()).hash))
    }

    fn add_checkpoint(&mut self, checkpoint: Checkpoint) -> Result<(), Stop> {
        let Checkpoint {
            record, signature, ..
        } = &checkpoint;
        if !self.expectations.keys.contains(&signature.signer) {
            let record = record.clone();
            if !signature.is_valid() {
                return Err(Finding::Changed { record }.into());
            }
            return Err(Finding::UnknownSigner {
                record,
                signer: signature.signer,
            }
            .into());
        }
        self.unsigned_record = None;
        self.first_unsigned = None;
        self.unchecked.push(checkpoint);
        if self.unchecked.len() >= MAX_UNCHECKED_CHECKPOINTS {
            self.check_signatures()?;
        }
        Ok(())
    }

    fn check_signatures(&mut self) -> Result<(), Stop> {
        let checkpoints = std::mem::take(&mut self.unchecked);
        if checkpoints
            .last()
            .is_none_or(|last| last.signature.is_valid())
        {
            return Ok(());
        }
        let last_seq = checkpoints.last().map(|last| last.record.seq);
        let Some(Checkpoint { first, record, .. }) = checkpoints
            .into_iter()
            .find(|checkpoint| !checkpoint.signature.is_valid())
        else {
            return Ok(());
        };
        // Where the next record does not follow it, only the checkpoint itself was changed.
        let chain_goes_on = last_seq > Some(record.seq);
        if first < record.seq && chain_goes_on {
            return Err(Finding::Rewritten {
                first,
                last: record.seq,
            }
            .into());
        }
        Err(Finding::Changed { record }.into())
    }

    /// Follows the Port's own deletions, for as long as they end before that record.
    fn bridge_holes_before(&mut self, seq: u64) -> Result<(), Stop> {
        while let Some(position) = self.position.clone()
            && position.next_seq() < seq
            && let Some(hole) = self
                .holes
                .take_after(position.seq, &self.expectations.keys)?
        {
            if hole.after != position {
                return match self.unsigned_record.take() {
                    Some(record) => Err(Finding::Changed { record }.into()),
                    None => Err(Finding::Rewritten {
                        first: position.seq,
                        last: position.next_seq(),
                    }
                    .into()),
                };
            }
            // A note is signed without regard to the records before it, so it does not vouch for them.
            self.unsigned_record = None;
            self.totals.deleted_records += hole.last.seq - position.seq;
            self.advance_to(hole.last)?;
        }
        Ok(())
    }

    fn advance_to(&mut self, position: Position) -> Result<(), Finding> {
        let passed = self.position.as_ref().map_or(0, |before| before.seq);
        for noted in &self.expectations.noted {
            if noted.seq == position.seq && noted.hash != position.hash {
                return Err(Finding::Replaced { seq: noted.seq });
            }
            if passed < noted.seq && noted.seq < position.seq {
                return Err(Finding::NotedRecordDeleted { seq: noted.seq });
            }
        }
        self.position = Some(position);
        Ok(())
    }

    /// Reads on, to tell a record that was moved from one that is gone.
    fn explain_jump(&mut self, expected: u64, found: u64) -> io::Result<Finding> {
        while let Some(line) = self.reader.next_line()? {
            if let Some(record) = Chained::parse(&line)
                && record.seq == expected
            {
                return Ok(Finding::Reordered {
                    record: name_of(&record),
                    found,
                });
            }
        }
        Ok(Finding::Missing {
            first: expected,
            last: found - 1,
        })
    }

    fn check_end(&mut self) -> Result<(), Stop> {
        let last_noted = self
            .expectations
            .noted
            .iter()
            .map(|noted| noted.seq)
            .max()
            .unwrap_or(0);
        let (first, last) = match &self.position {
            Some(position) => (position.next_seq(), last_noted),
            None => {
                let from = self.expectations.from.unwrap_or(1);
                (from, from.max(last_noted))
            }
        };
        if first <= last {
            return Err(Finding::Missing { first, last }.into());
        }
        match self.first_unsigned {
            Some(unsigned) => Err(Finding::Unsigned {
                first: unsigned,
                last: first - 1,
            }
            .into()),
            None => Ok(()),
        }
    }
}

/// The holes that the Port has noted. They are read one folder at a time, as the chain reaches them.
struct Holes {
    /// The next is last.
    unread_folders: Vec<PathBuf>,
    /// By the number of the record before each.
    known: BTreeMap<u64, Hole>,
}

impl Holes {
    fn of(log: &Path) -> io::Result<Self> {
        let mut unread_folders =
            Vec::from_iter(batches(log)?.into_iter().rev().map(|batch| batch.folder));
        unread_folders.push(archive_folder(log));
        Ok(Self {
            unread_folders,
            known: BTreeMap::new(),
        })
    }

    fn take_after(&mut self, seq: u64, keys: &[PublicKey]) -> io::Result<Option<Hole>> {
        while self.known.range(seq..).next().is_none()
            && let Some(folder) = self.unread_folders.pop()
        {
            self.known.clear();
            for note in notes_in(&folder)? {
                if note
                    .signature
                    .is_some_and(|signature| keys.contains(&signature.signer))
                {
                    note.holes.into_iter().for_each(|hole| self.add(hole));
                }
            }
        }
        Ok(self.known.remove(&seq))
    }

    /// Of two keys' notes of expired batches, the later covers more.
    fn add(&mut self, hole: Hole) {
        let reach = self
            .known
            .get(&hole.after.seq)
            .map_or(hole.after.seq, |known| known.last.seq);
        if hole.last.seq > reach {
            self.known.insert(hole.after.seq, hole);
        }
    }
}

fn name_of(record: &Chained) -> RecordName {
    RecordName {
        seq: record.seq,
        time: record.time,
        request: record.request.clone(),
    }
}

impl From<Finding> for Stop {
    fn from(finding: Finding) -> Self {
        Self::Found(finding)
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}

#[cfg(test)]
mod tests;
