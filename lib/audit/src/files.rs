//! Writing and rotating. A full file is renamed to `<name>.000001` and so on, and is never changed again.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use cloudtaser_host::files::{folder_of, sync_folder_of};

use crate::Retention;
use crate::archive::{archive_folder, batches};

const RECORD_START: &[u8] = br#"{"format":"#;
/// Of `/dev/null`, `/dev/zero` and their like.
const MEMORY_DEVICES: u32 = 1;

#[derive(Clone, PartialEq, Eq)]
pub struct Files {
    pub path: PathBuf,
    /// A file is full once it has reached this.
    pub max_bytes: u64,
    /// Full files beyond this many go into the archive, the oldest first.
    pub keep: usize,
    pub retention: Retention,
}

impl Files {
    /// Returns once the lines are on disk. The file is opened each time, so it can be moved away at any moment.
    pub fn append(&self, lines: &str) -> io::Result<()> {
        if fs::symlink_metadata(&self.path)
            .is_ok_and(|it| it.is_file() && it.len() >= self.max_bytes)
        {
            self.rotate()?;
        }
        let mut file = self.open()?;
        let before = file.metadata()?;
        // A pipe, such as a container's standard output, cannot be synced.
        if !before.is_file() {
            return file.write_all(lines.as_bytes());
        }
        // Half a line, left by a power cut, would spoil the next record too.
        let mut last = [b'\n'];
        match before.len().checked_sub(1) {
            Some(end) => File::open(&self.path)?.read_exact_at(&mut last, end)?,
            None => sync_folder_of(&self.path)?,
        }
        let lines = [if last == *b"\n" { "" } else { "\n" }, lines].concat();
        file.write_all(lines.as_bytes())
            .and_then(|()| file.sync_data())
            .inspect_err(|_| _ = file.set_len(before.len()))
    }

    /// Whether the log can be opened and its disk takes a write, without adding to it.
    pub fn check(&self) -> io::Result<()> {
        fs::create_dir_all(folder_of(&self.path))?;
        self.open()?;
        if fs::symlink_metadata(&self.path)?.is_file() {
            let mut trial = tempfile::tempfile_in(folder_of(&self.path))?;
            trial.write_all(&[0; 4096])?;
            trial.sync_data()?;
        }
        Ok(())
    }

    /// Whether this user may write the log. It makes nothing, which as root would lock the service's user out.
    pub fn check_access(&self) -> io::Result<()> {
        let existing = self
            .path
            .ancestors()
            .find(|path| path.exists())
            .unwrap_or(Path::new("."));
        match (existing == self.path, existing.is_dir()) {
            (true, true) => Err(io::ErrorKind::IsADirectory.into()),
            (false, false) => Err(io::ErrorKind::NotADirectory.into()),
            _ => Ok(rustix::fs::access(existing, rustix::fs::Access::WRITE_OK)?),
        }
    }

    /// Fails where the path leads to something that keeps nothing, or that a record would damage.
    pub fn check_kind(&self) -> io::Result<()> {
        let Ok(found) = fs::metadata(&self.path) else {
            return Ok(());
        };
        let kind = found.file_type();
        if kind.is_block_device()
            || kind.is_char_device() && rustix::fs::major(found.rdev()) == MEMORY_DEVICES
        {
            return Err(io::Error::other("it is a device that keeps no records"));
        }
        let mut start = Vec::new();
        if kind.is_file() {
            File::open(&self.path)?
                .take(RECORD_START.len() as u64)
                .read_to_end(&mut start)?;
        }
        // A power cut can leave zeros, or a part of a record.
        let mut pieces = start.split(|byte| matches!(byte, 0 | b'\n'));
        if pieces.all(|piece| RECORD_START.starts_with(piece)) {
            return Ok(());
        }
        Err(io::Error::other(
            "it holds something else than audit records",
        ))
    }

    /// Whether the log writes, renames or deletes that file. Both paths must be spelt alike.
    pub fn owns(log: &Path, file: &Path) -> bool {
        file == log || file.starts_with(archive_folder(log)) || number_of(log, file).is_some()
    }

    /// On the log's disk. Nothing for a pipe.
    pub fn free_bytes(&self) -> Option<u64> {
        let disk = rustix::fs::statvfs(&self.path)
            .ok()
            .filter(|_| self.path.is_file())?;
        Some(disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    /// Its group may read it, so that a log shipper needs no more than that.
    fn open(&self) -> io::Result<File> {
        self.check_kind()?;
        OpenOptions::new()
            .append(true)
            .create(true)
            .mode(0o640)
            .open(&self.path)
    }

    fn rotate(&self) -> io::Result<()> {
        // In this order, a file that is being archived meanwhile is in one of the lists.
        let full = full_files(&self.path)?.last().map(|(number, _)| *number);
        let archived = batches(&self.path)?.last().map(|batch| batch.number);
        let next = full.max(archived).map_or(1, |last| last.saturating_add(1));
        fs::rename(
            &self.path,
            self.path.with_added_extension(format!("{next:06}")),
        )
    }
}

/// Someone's own copy, with a date for a number, has none.
fn number_of(log: &Path, file: &Path) -> Option<u64> {
    let digits = file.extension()?.to_str()?;
    if digits.len() != 6 || file.file_stem() != log.file_name() || folder_of(file) != folder_of(log)
    {
        return None;
    }
    digits.parse().ok()
}

/// With their numbers, the oldest first.
pub(crate) fn full_files(path: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder_of(path))? {
        let file = entry?.path();
        found.extend(number_of(path, &file).map(|number| (number, file)));
    }
    found.sort();
    Ok(found)
}
