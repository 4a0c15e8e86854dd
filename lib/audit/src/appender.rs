//! Chains and signs records as they are written, and finds the chain's end again after a restart.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cloudtaser_protocol::SecretKey;
use cloudtaser_protocol::text::printable_json;
use serde::{Deserialize, Serialize};
use tracing::debug;

use crate::chain::{Chained, Position};
use crate::checkpoint::{Signature, signed};
use crate::files::LogFiles;
use crate::layout::full_files;
use crate::reader::open_if_present;
use crate::record::{Entry, MAX_LINE_BYTES};

const HEAD_FORMAT: u32 = 1;

pub struct Appender {
    key: Arc<SecretKey>,
    last_write: Option<LastWrite>,
}

struct LastWrite {
    log: PathBuf,
    position: Position,
    /// Another length means that the file was moved or cut, or that a Port which stood by has written to it.
    log_bytes: Option<u64>,
}

/// The chain's end, kept apart from the log. With it, the chain goes on even if the log was moved away or cut short
/// while the Port was stopped, and so shows that records are missing.
#[derive(Serialize, Deserialize)]
struct Head {
    format: u32,
    log: PathBuf,
    #[serde(flatten)]
    position: Position,
}

#[derive(Serialize)]
struct ChainedEntry<'a> {
    #[serde(flatten)]
    entry: &'a Entry,
    seq: u64,
    prev: &'a str,
}

impl Appender {
    pub fn new(key: Arc<SecretKey>) -> Self {
        Self {
            key,
            last_write: None,
        }
    }

    /// Returns once the entries are on disk. The last of them is a checkpoint. After a failure the chain is as before.
    pub fn append(&mut self, files: &LogFiles, entries: &[&Entry]) -> io::Result<()> {
        let mut position = self.end_of_chain(files)?;
        let mut lines = String::new();
        for (index, entry) in entries.iter().enumerate() {
            let seq = position.next_seq();
            let chained = ChainedEntry {
                entry,
                seq,
                prev: &position.hash,
            };
            let mut line = printable_json(&serde_json::to_string(&chained)?);
            if index + 1 == entries.len() {
                line = signed(&line, &self.key);
            }
            position = Position::of_line(seq, line.as_bytes());
            lines.push_str(&line);
            lines.push('\n');
        }
        files.append(&lines)?;

        // The records are on disk, so their requests go ahead.
        if let Err(error) = write_head(files, &position) {
            debug!(%error, "cannot note the audit log's last record");
        }
        self.last_write = Some(LastWrite {
            log: files.path.clone(),
            position,
            log_bytes: length_of(&files.path),
        });
        Ok(())
    }

    fn end_of_chain(&self, files: &LogFiles) -> io::Result<Position> {
        let own = self
            .last_write
            .as_ref()
            .filter(|write| write.log == files.path);
        if let Some(own) = own
            && own.log_bytes == length_of(&files.path)
        {
            return Ok(own.position.clone());
        }
        let mut in_log = last_checkpoint_in(&files.path)?;
        if in_log.is_none()
            && let Some(full_file) = full_files(&files.path)?.last()
        {
            in_log = last_checkpoint_in(&full_file.path)?;
        }
        // Of equal numbers the last wins, which is the one that is hardest to alter.
        let known = [
            in_log,
            last_written(files),
            own.map(|own| own.position.clone()),
        ];
        let latest = known
            .into_iter()
            .flatten()
            .max_by_key(|position| position.seq);
        debug!(
            seq = latest.as_ref().map(|position| position.seq),
            "found the end of the audit log's chain"
        );
        Ok(latest.unwrap_or_else(Position::start))
    }
}

/// The last record that the Port is known to have written to this log. After a power cut it may be an earlier one.
pub fn last_written(files: &LogFiles) -> Option<Position> {
    let read = || -> io::Result<Head> { Ok(serde_json::from_slice(&fs::read(&files.head_file)?)?) };
    match read() {
        Ok(head)
            if head.format == HEAD_FORMAT
                && Some(&head.log) == std::path::absolute(&files.path).ok().as_ref() =>
        {
            Some(head.position)
        }
        Ok(_) => None,
        Err(error) => {
            debug!(%error, "the audit log's last record is not noted");
            None
        }
    }
}

/// It overwrites the file in place and does not sync it, since each delivery waits for this.
fn write_head(files: &LogFiles, position: &Position) -> io::Result<()> {
    let head = serde_json::to_vec(&Head {
        format: HEAD_FORMAT,
        log: std::path::absolute(&files.path)?,
        position: position.clone(),
    })?;
    let mut file = OpenOptions::new()
        .write(true)
        .create(true)
        .truncate(false)
        .open(&files.head_file)?;
    file.write_all(&head)?;
    file.set_len(head.len() as u64)
}

/// Records after the last checkpoint are passed over. Someone else may have added them, and the next checkpoint would
/// vouch for them.
fn last_checkpoint_in(file: &Path) -> io::Result<Option<Position>> {
    // Opening a pipe would wait for a writer.
    if !file.is_file() {
        return Ok(None);
    }
    let Some(file) = open_if_present(file)? else {
        return Ok(None);
    };
    for line in tail_of(file)?.rsplit(|byte| *byte == b'\n') {
        if let Some(record) = Chained::parse(line)
            && Signature::of_line(line).is_some_and(|signature| signature.is_valid())
        {
            return Ok(Some(Position::of_line(record.seq, line)));
        }
    }
    Ok(None)
}

fn tail_of(mut file: File) -> io::Result<Vec<u8>> {
    let start = file.metadata()?.len().saturating_sub(MAX_LINE_BYTES);
    file.seek(SeekFrom::Start(start))?;
    let mut tail = Vec::new();
    file.take(MAX_LINE_BYTES).read_to_end(&mut tail)?;
    Ok(tail)
}

fn length_of(log: &Path) -> Option<u64> {
    fs::metadata(log).ok().map(|metadata| metadata.len())
}
