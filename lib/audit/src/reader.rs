//! Reads every line once and in order, while the Port writes, rotates and archives.

use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use flate2::read::MultiGzDecoder;
use jiff::Timestamp;
use serde::Deserialize;

use crate::layout::{Batch, FullFile, batches, day_of, full_files, pieces_in};
use crate::record::MAX_LINE_BYTES;

pub struct Reader {
    log: PathBuf,
    source: Source,
    /// The number of the last full file or batch that was opened.
    last_number: u64,
    /// The start of a line that the Port is still writing.
    partial_line: Vec<u8>,
    /// Putting a batch's lines in order takes as much memory as the file that they came from.
    keeps_order: bool,
}

enum Source {
    Nothing,
    /// The lines that are left of a batch.
    Batch(std::vec::IntoIter<Vec<u8>>),
    /// A batch that is read piece by piece.
    Pieces(Box<Pieces>),
    FullFile(BufReader<File>),
    /// This was the log itself when it was opened, so it had no number yet.
    Log(BufReader<File>),
}

impl Reader {
    /// Starts at the oldest line.
    pub fn new(path: &Path) -> Self {
        Self {
            log: path.to_owned(),
            source: Source::Nothing,
            last_number: 0,
            partial_line: Vec::new(),
            keeps_order: true,
        }
    }

    /// As [`Self::new`], for a caller that only counts. It holds one line at a time.
    pub fn in_any_order(path: &Path) -> Self {
        Self {
            keeps_order: false,
            ..Self::new(path)
        }
    }

    /// Leaves out the archived files that ended before that day.
    pub fn skip_until(&mut self, time: Timestamp) -> io::Result<()> {
        let day = day_of(time);
        for batch in batches(&self.log)? {
            if batch.last_day >= day {
                break;
            }
            self.last_number = batch.number;
        }
        Ok(())
    }

    /// Returns the next whole line, or nothing until more is written.
    pub fn next_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            if let Some(line) = self.read_line()? {
                return Ok(Some(line));
            }
            let finished_file = self.source.metadata()?;
            if let Some(file) = &finished_file
                && is_at(file, &self.log)
            {
                return Ok(None);
            }
            // The file may have got its last lines between the read above and its rotation.
            if let Some(line) = self.read_line()? {
                return Ok(Some(line));
            }
            if !self.open_next(finished_file.as_ref())? {
                return Ok(None);
            }
            // Nothing more will be added to a half line at the end of a full file.
            if !self.partial_line.is_empty() {
                return Ok(Some(std::mem::take(&mut self.partial_line)));
            }
        }
    }

    /// What follows the last newline.
    pub fn take_unfinished_line(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.partial_line)
    }

    fn read_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        let file = match &mut self.source {
            Source::Nothing => return Ok(None),
            Source::Batch(lines) => return Ok(lines.next()),
            Source::Pieces(pieces) => return pieces.next_line(),
            Source::FullFile(file) | Source::Log(file) => file,
        };
        let line = &mut self.partial_line;
        let room = MAX_LINE_BYTES - line.len() as u64;
        file.take(room).read_until(b'\n', line)?;
        if line.ends_with(b"\n") || line.len() as u64 == MAX_LINE_BYTES {
            return Ok(Some(std::mem::take(line)));
        }
        Ok(None)
    }

    /// Returns whether there may be more to read.
    fn open_next(&mut self, finished_file: Option<&Metadata>) -> io::Result<bool> {
        // This is the order in which a file moves, so one that moves meanwhile shows in a later list.
        let log = open_if_present(&self.log)?;
        let full_files = full_files(&self.log)?;
        let batches = batches(&self.log)?;
        if let Source::Log(_) = self.source
            && let Some(finished_file) = finished_file
            && let Some(number) = self.number_given_to(finished_file, &full_files, &batches)
        {
            self.last_number = number;
        }
        self.source = Source::Nothing;

        let next_full_file = full_files
            .iter()
            .find(|file| file.number > self.last_number);
        let next_batch = batches.iter().find(|batch| batch.number > self.last_number);
        if let Some(batch) = next_batch
            && next_full_file.is_none_or(|file| batch.number <= file.number)
        {
            let pieces = Pieces::of(batch)?;
            self.source = if self.keeps_order {
                Source::Batch(pieces.into_ordered_lines()?.into_iter())
            } else {
                Source::Pieces(Box::new(pieces))
            };
            self.last_number = batch.number;
        } else if let Some(full_file) = next_full_file {
            // If the file has just been archived, the next call finds it there.
            if let Some(file) = open_if_present(&full_file.path)? {
                self.source = Source::FullFile(BufReader::new(file));
                self.last_number = full_file.number;
            }
        } else if let Some(log) = log {
            self.source = Source::Log(BufReader::new(log));
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// The number that the log got when it was rotated. If it is no full file any more, it is the next batch.
    fn number_given_to(
        &self,
        rotated_log: &Metadata,
        full_files: &[FullFile],
        batches: &[Batch],
    ) -> Option<u64> {
        if let Some(file) = full_files
            .iter()
            .find(|file| is_at(rotated_log, &file.path))
        {
            return Some(file.number);
        }
        let mut numbers = batches.iter().map(|batch| batch.number);
        numbers.find(|number| *number > self.last_number)
    }
}

impl Source {
    fn metadata(&self) -> io::Result<Option<Metadata>> {
        match self {
            Self::Nothing | Self::Batch(_) | Self::Pieces(_) => Ok(None),
            Self::FullFile(file) | Self::Log(file) => Ok(Some(file.get_ref().metadata()?)),
        }
    }
}

struct Pieces {
    unread: Vec<PathBuf>,
    open: Option<(PathBuf, BufReader<MultiGzDecoder<File>>)>,
}

impl Pieces {
    fn of(batch: &Batch) -> io::Result<Self> {
        Ok(Self {
            unread: pieces_in(&batch.folder)?,
            open: None,
        })
    }

    fn next_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            if let Some((piece, lines)) = &mut self.open {
                let name_piece = |error| io::Error::other(format!("{}: {error}", piece.display()));
                if let Some(line) = read_whole_line(lines).map_err(name_piece)? {
                    return Ok(Some(line));
                }
            }
            let Some(piece) = self.unread.pop() else {
                return Ok(None);
            };
            // The Port may have pruned it since it was listed.
            let file = open_if_present(&piece)?;
            self.open = file.map(|file| (piece, BufReader::new(MultiGzDecoder::new(file))));
        }
    }

    fn into_ordered_lines(mut self) -> io::Result<Vec<Vec<u8>>> {
        let mut lines = Vec::new();
        while let Some(line) = self.next_line()? {
            lines.push(line);
        }
        lines.sort_by_cached_key(|line| order_of(line));
        Ok(lines)
    }
}

/// Records from before the chain have only their times. A line that is no record sorts first.
fn order_of(line: &[u8]) -> Option<(Option<u64>, Timestamp)> {
    #[derive(Deserialize)]
    struct Order {
        seq: Option<u64>,
        time: Timestamp,
    }

    let order: Order = serde_json::from_slice(line).ok()?;
    Some((order.seq, order.time))
}

/// For a file that no longer grows. The line ends in a newline, even if it was cut off or too long.
pub(crate) fn read_whole_line(lines: &mut impl BufRead) -> io::Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    lines.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
    if line.is_empty() {
        return Ok(None);
    }
    if !line.ends_with(b"\n") {
        line.push(b'\n');
    }
    Ok(Some(line))
}

/// Whether the open file is the one that `path` names at present.
fn is_at(open: &Metadata, path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|named| named.dev() == open.dev() && named.ino() == open.ino())
}

pub(crate) fn open_if_present(path: &Path) -> io::Result<Option<File>> {
    match File::open(path) {
        Ok(file) => Ok(Some(file)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;
    use crate::{LogFiles, Retention};

    fn drain(reader: &mut Reader, limit: usize) -> String {
        let lines = std::iter::from_fn(|| reader.next_line().unwrap()).take(limit);
        lines.map(|line| String::from_utf8(line).unwrap()).collect()
    }

    fn files_in(folder: &Path) -> LogFiles {
        let retention = Retention {
            days: 90,
            bytes_of_each_cluster: u64::MAX,
        };
        LogFiles {
            path: folder.join("audit.jsonl"),
            head_file: folder.join("head.json"),
            max_bytes: 5,
            keep: 2,
            retention,
        }
    }

    #[test]
    fn half_a_line_spoils_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let files = files_in(folder.path());
        fs::write(&files.path, "{").unwrap();
        files.append("{9\n").unwrap();
        assert_eq!(drain(&mut Reader::new(&files.path), 99), "{\n{9\n");
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(32) })]

        /// Each step writes some lines, archives what is due, and reads some.
        #[test]
        fn a_follower_sees_each_line_once_and_in_order(steps in prop::collection::vec((0..6, 0..6usize), 0..8)) {
            let folder = tempfile::tempdir().unwrap();
            let files = files_in(folder.path());
            let mut reader = Reader::new(&files.path);
            let mut written = String::new();
            let mut read = String::new();
            for (writes, reads) in steps {
                for _ in 0..writes {
                    let line = format!("{{\"format\":{}\n", written.len());
                    files.append(&line).unwrap();
                    written += &line;
                }
                files.archive_and_prune(Timestamp::now(), &cloudtaser_protocol::SecretKey::generate()).unwrap();
                read += &drain(&mut reader, reads);
            }
            prop_assert_eq!(read + &drain(&mut reader, 99), written);
        }
    }
}
