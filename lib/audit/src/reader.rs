//! Reading every line once and in order, while the Port writes and rotates.

use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::files::full_files;

/// Several times the largest record. Anything longer comes in pieces, none of which is a record.
const MAX_LINE_BYTES: u64 = 4 << 20;

pub struct Reader {
    path: PathBuf,
    open: Option<BufReader<File>>,
    /// The number of the last full file that was opened.
    number: u64,
    /// The start of a line that the Port is still writing.
    line: Vec<u8>,
}

impl Reader {
    /// Starts at the oldest line.
    pub fn new(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            open: None,
            number: 0,
            line: Vec::new(),
        }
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
            let Some(next) = self.open_next(finished.as_ref())? else {
                return Ok(None);
            };
            self.open = Some(BufReader::new(next));
            if !self.line.is_empty() {
                return Ok(Some(std::mem::take(&mut self.line)));
            }
        }
    }

    fn read_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        let Some(open) = &mut self.open else {
            return Ok(None);
        };
        open.take(MAX_LINE_BYTES - self.line.len() as u64)
            .read_until(b'\n', &mut self.line)?;
        let is_whole = self.line.ends_with(b"\n") || self.line.len() as u64 == MAX_LINE_BYTES;
        Ok(is_whole.then(|| std::mem::take(&mut self.line)))
    }

    fn open_next(&mut self, finished: Option<&Metadata>) -> io::Result<Option<File>> {
        // Opened before the listing, so that a rotation in between shows there and skips nothing.
        let newest = open_if_there(&self.path)?;
        let full = full_files(&self.path)?;
        let rotated = full
            .iter()
            .find(|(_, file)| finished.is_some_and(|finished| is_at(finished, file)));
        let read_up_to = rotated.map_or(self.number, |(number, _)| *number);
        self.number = read_up_to;
        for (number, file) in full.iter().filter(|(number, _)| *number > read_up_to) {
            self.number = *number;
            if let Some(file) = open_if_there(file)? {
                return Ok(Some(file));
            }
        }
        Ok(newest)
    }
}

fn is_at(open: &Metadata, path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|there| (there.dev(), there.ino()) == (open.dev(), open.ino()))
}

fn open_if_there(path: &Path) -> io::Result<Option<File>> {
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
    use crate::Files;

    fn drain(reader: &mut Reader, limit: usize) -> String {
        let lines = std::iter::from_fn(|| reader.next_line().unwrap()).take(limit);
        lines.map(|line| String::from_utf8(line).unwrap()).collect()
    }

    #[test]
    fn only_the_oldest_files_are_deleted_and_half_a_line_spoils_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let files = Files {
            path: folder.path().join("audit.jsonl"),
            max_bytes: 4,
            keep: 2,
        };
        (1..=8).for_each(|line| files.append(&format!("{line}\n")).unwrap());
        assert_eq!(
            drain(&mut Reader::new(&files.path), 99),
            "3\n4\n5\n6\n7\n8\n"
        );
        fs::write(&files.path, "{").unwrap();
        files.append("9\n").unwrap();
        assert_eq!(
            drain(&mut Reader::new(&files.path), 99),
            "3\n4\n5\n6\n{\n9\n"
        );
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(32) })]

        /// Each step writes some lines and then reads some.
        #[test]
        fn a_follower_sees_each_line_once_and_in_order(steps in prop::collection::vec((0..6, 0..6usize), 0..8)) {
            let folder = tempfile::tempdir().unwrap();
            let files = Files { path: folder.path().join("audit.jsonl"), max_bytes: 5, keep: 99 };
            let (mut reader, mut written, mut read) = (Reader::new(&files.path), String::new(), String::new());
            for (writes, reads) in steps {
                for _ in 0..writes {
                    let line = format!("{}\n", written.len());
                    files.append(&line).unwrap();
                    written += &line;
                }
                read += &drain(&mut reader, reads);
            }
            prop_assert_eq!(read + &drain(&mut reader, 99), written);
        }
    }
}
