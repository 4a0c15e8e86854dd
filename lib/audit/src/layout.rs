//! The names of the log's files, and how to list them.
//!
//! ```text
//! audit.jsonl                 the log
//! audit.jsonl.000007          a full file, which is never changed again
//! audit-archive/<a full file's number>-<the day of its last record>/<cluster>.<namespace>.<result>.jsonl.gz
//! audit-archive/<the same folder>/deleted.gz    the Port's notes of the pieces that it has deleted there
//! audit-archive/deleted.gz                      and of the folders that have expired
//! ```
//!
//! A folder of the archive is a *batch*, and each file in it is a *piece*.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use cloudtaser_host::files::folder_of;
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;

const PIECE_SUFFIX: &str = ".jsonl.gz";
const NUMBER_DIGITS: usize = 6;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FullFile {
    pub number: u64,
    pub path: PathBuf,
}

/// The records of one full file, in the archive.
pub(crate) struct Batch {
    pub number: u64,
    pub last_day: Date,
    pub folder: PathBuf,
}

/// Whose records a piece holds, within one cluster.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PieceGroup {
    pub namespace: String,
    pub is_refused: bool,
}

/// Returns the oldest first.
pub(crate) fn full_files(log: &Path) -> io::Result<Vec<FullFile>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder_of(log))? {
        let path = entry?.path();
        if let Some(number) = full_file_number(log, &path) {
            found.push(FullFile { number, path });
        }
    }
    found.sort();
    Ok(found)
}

pub(crate) fn full_file_path(log: &Path, number: u64) -> PathBuf {
    log.with_added_extension(format!("{number:0NUMBER_DIGITS$}"))
}

/// Returns nothing for any other file, such as an administrator's own copy with a date in place of the number.
pub(crate) fn full_file_number(log: &Path, file: &Path) -> Option<u64> {
    let digits = file.extension()?.to_str()?;
    let is_named_after_log =
        file.file_stem() == log.file_name() && folder_of(file) == folder_of(log);
    if !is_named_after_log || digits.len() != NUMBER_DIGITS {
        return None;
    }
    digits.parse().ok()
}

/// Its name does not start with the log's, so a shipper that tails `audit.jsonl*` does not meet it.
pub(crate) fn archive_folder(log: &Path) -> PathBuf {
    let mut name = log.file_stem().unwrap_or_default().to_owned();
    name.push("-archive");
    log.with_file_name(name)
}

/// Returns the oldest first.
pub(crate) fn batches(log: &Path) -> io::Result<Vec<Batch>> {
    let folders = entries_if_present(&archive_folder(log))?;
    let mut batches: Vec<_> = folders.into_iter().filter_map(Batch::in_folder).collect();
    batches.sort_by_key(|batch| batch.number);
    Ok(batches)
}

pub(crate) fn batch_folder(log: &Path, number: u64, last_day: Date) -> PathBuf {
    archive_folder(log).join(format!("{number:0NUMBER_DIGITS$}-{last_day}"))
}

pub(crate) fn note_file(folder: &Path) -> PathBuf {
    folder.join("deleted.gz")
}

pub(crate) fn pieces_in(batch_folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut pieces = entries_if_present(batch_folder)?;
    pieces.retain(|piece| piece.to_string_lossy().ends_with(PIECE_SUFFIX));
    Ok(pieces)
}

impl Batch {
    /// Returns nothing for a folder with any other name, such as a batch that is still being written.
    fn in_folder(folder: PathBuf) -> Option<Self> {
        let (number, last_day) = folder.file_name()?.to_str()?.split_once('-')?;
        Some(Self {
            number: number.parse().ok()?,
            last_day: last_day.parse().ok()?,
            folder,
        })
    }
}

pub(crate) fn piece_name(cluster: &str, group: &PieceGroup) -> String {
    let result = if group.is_refused {
        "refused"
    } else {
        "allowed"
    };
    format!("{cluster}.{}.{result}{PIECE_SUFFIX}", group.namespace)
}

/// Returns the cluster and the group that [`piece_name`] was given.
pub(crate) fn parse_piece_name(piece: &Path) -> Option<(String, PieceGroup)> {
    let name = piece.file_name()?.to_string_lossy();
    let mut parts = name.split('.');
    let cluster = parts.next()?.to_owned();
    let namespace = parts.next()?.to_owned();
    let is_refused = parts.next()? == "refused";
    Some((
        cluster,
        PieceGroup {
            namespace,
            is_refused,
        },
    ))
}

/// The archive counts days in UTC.
pub(crate) fn day_of(time: Timestamp) -> Date {
    time.to_zoned(TimeZone::UTC).date()
}

pub(crate) fn entries_if_present(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(folder) {
        Ok(entries) => entries,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        Err(error) => return Err(error),
    };
    entries.map(|entry| Ok(entry?.path())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_logs_own_numbered_files_are_full_files() {
        let log = Path::new("/log/audit.jsonl");
        assert_eq!(full_file_path(log, 7), Path::new("/log/audit.jsonl.000007"));
        assert_eq!(full_file_number(log, &full_file_path(log, 7)), Some(7));
        for other in [
            "/log/audit.jsonl.20260101",
            "/log/other.jsonl.000007",
            "/old/audit.jsonl.000007",
        ] {
            assert_eq!(full_file_number(log, Path::new(other)), None, "{other}");
        }
    }

    #[test]
    fn a_batch_that_is_still_being_written_is_not_listed() {
        let folder = batch_folder(Path::new("/log/audit.jsonl"), 7, Date::constant(2026, 1, 2));
        assert_eq!(folder, Path::new("/log/audit-archive/000007-2026-01-02"));
        assert!(Batch::in_folder(folder.with_added_extension("partial")).is_none());
        assert_eq!(Batch::in_folder(folder).unwrap().number, 7);
    }
}
