//! Reading every line once and in order, while the Port writes and rotates.

use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::archive::batches;
use crate::files::full_files;

/// Several times the largest record. Anything longer comes in pieces, none of which is a record.
pub(crate) const MAX_LINE_BYTES: u64 = 4 << 20;

pub struct Reader {
    path: PathBuf,
    open: Option<BufReader<File>>,
    /// What is left of an archived file.
    archived: std::vec::IntoIter<Vec<u8>>,
    /// The number of the last full file that was opened.
    number: u64,
    /// Whether `open` was the log itself when it was opened, and so had no number yet.
    is_newest: bool,
    /// The start of a line that the Port is still writing.
    line: Vec<u8>,
}

impl Reader {
    /// Starts at the oldest line.
    pub fn new(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            open: None,
            archived: Vec::new().into_iter(),
            number: 0,
            is_newest: false,
            line: Vec::new(),
        }
    }

    /// Leaves out the archived files that ended before that day.
    pub fn skip_until(&mut self, time: Timestamp) -> io::Result<()> {
        let day = time.to_zoned(TimeZone::UTC).date();
        let earlier = batches(&self.path)?
            .into_iter()
            .take_while(|batch| batch.last_day < day);
        self.number = earlier.last().map_or(self.number, |batch| batch.number);
        Ok(())
    }

    /// The next whole line, or none until more is written.
    pub fn next_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            if let Some(line) = self.read_line()? {
                return Ok(Some(line));
            }
            let finished = self
                .open
                .as_ref()
                .map(|open| open.get_ref().metadata())
                .transpose()?;
            if finished
                .as_ref()
                .is_some_and(|open| is_at(open, &self.path))
            {
                return Ok(None);
            }
            // The file may have got its last lines between the read above and its rotation.
            if let Some(line) = self.read_line()? {
                return Ok(Some(line));
            }
            if !self.open_next(finished.as_ref())? {
                return Ok(None);
            }
            if !self.line.is_empty() {
                return Ok(Some(std::mem::take(&mut self.line)));
            }
        }
    }

    fn read_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        let Some(open) = &mut self.open else {
            return Ok(self.archived.next());
        };
        open.take(MAX_LINE_BYTES - self.line.len() as u64)
            .read_until(b'\n', &mut self.line)?;
        let is_whole = self.line.ends_with(b"\n") || self.line.len() as u64 == MAX_LINE_BYTES;
        Ok(is_whole.then(|| std::mem::take(&mut self.line)))
    }

    /// Returns whether there is one.
    fn open_next(&mut self, finished: Option<&Metadata>) -> io::Result<bool> {
        // In the order in which a file moves, so that one which moves meanwhile shows in a later list.
        let newest = open_if_there(&self.path)?;
        let full = full_files(&self.path)?;
        let archived = batches(&self.path)?;
        if self.is_newest
            && let Some(finished) = finished
        {
            let rotated = full
                .iter()
                .find(|(_, file)| is_at(finished, file))
                .map(|(number, _)| *number);
            let first_archived = archived
                .iter()
                .map(|batch| batch.number)
                .find(|number| *number > self.number);
            self.number = rotated.or(first_archived).unwrap_or(self.number);
        }
        self.open = None;
        self.is_newest = false;

        let next_full = full.iter().find(|(number, _)| *number > self.number);
        let next_archived = archived.iter().find(|batch| batch.number > self.number);
        match (next_archived, next_full) {
            (Some(batch), _) if next_full.is_none_or(|(number, _)| batch.number <= *number) => {
                self.archived = batch.lines()?.into_iter();
                self.number = batch.number;
            }
            // If it has just been archived, the next turn finds it there.
            (_, Some((number, file))) => {
                if let Some(file) = open_if_there(file)? {
                    self.open = Some(BufReader::new(file));
                    self.number = *number;
                }
            }
            _ => {
                self.open = newest.map(BufReader::new);
                self.is_newest = true;
                return Ok(self.open.is_some());
            }
        }
        Ok(true)
    }
}

fn is_at(open: &Metadata, path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|there| (there.dev(), there.ino()) == (open.dev(), open.ino()))
}

pub(crate) fn open_if_there(path: &Path) -> io::Result<Option<File>> {
    match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        opened => opened.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;
    use crate::{Files, Retention};

    fn drain(reader: &mut Reader, limit: usize) -> String {
        let lines = std::iter::from_fn(|| reader.next_line().unwrap()).take(limit);
        lines.map(|line| String::from_utf8(line).unwrap()).collect()
    }

    fn files_in(folder: &Path) -> Files {
        let retention = Retention {
            days: 90,
            bytes_of_each_cluster: u64::MAX,
        };
        Files {
            path: folder.join("audit.jsonl"),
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
            let (mut reader, mut written, mut read) = (Reader::new(&files.path), String::new(), String::new());
            for (writes, reads) in steps {
                for _ in 0..writes {
                    let line = format!("{{\"format\":{}\n", written.len());
                    files.append(&line).unwrap();
                    written += &line;
                }
                files.tidy(Timestamp::now()).unwrap();
                read += &drain(&mut reader, reads);
            }
            prop_assert_eq!(read + &drain(&mut reader, 99), written);
        }
    }
}
