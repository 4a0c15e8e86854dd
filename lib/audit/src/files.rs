//! Writing and rotating. A full file is renamed to `<name>.000001` and so on, and is never changed again.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use cloudtaser_host::files::{folder_of, sync_folder_of};

#[derive(Clone, PartialEq, Eq)]
pub struct Files {
    pub path: PathBuf,
    /// A file is full once it has reached this.
    pub max_bytes: u64,
    /// Full files beyond this many are deleted, the oldest first.
    pub keep: usize,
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

    /// Its group may read it, so that a log shipper needs no more than that.
    fn open(&self) -> io::Result<File> {
        OpenOptions::new()
            .append(true)
            .create(true)
            .mode(0o640)
            .open(&self.path)
    }

    fn rotate(&self) -> io::Result<()> {
        let full = full_files(&self.path)?;
        let next = full
            .last()
            .map_or(1, |(number, _)| number.saturating_add(1));
        fs::rename(
            &self.path,
            self.path.with_added_extension(format!("{next:06}")),
        )?;
        for (_, old) in full.iter().rev().skip(self.keep.saturating_sub(1)) {
            match fs::remove_file(old) {
                Ok(()) => tracing::info!(
                    "deleted {}, which is beyond audit_keep_files",
                    old.display()
                ),
                Err(error) => tracing::warn!("cannot delete {}: {error}", old.display()),
            }
        }
        Ok(())
    }
}

/// With their numbers, the oldest first. Someone's own copy, with a date for a number, is not among them.
pub(crate) fn full_files(path: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder_of(path))? {
        let file = entry?.path();
        let number = file
            .extension()
            .filter(|digits| digits.len() == 6)
            .and_then(|digits| digits.to_str()?.parse().ok());
        found.extend(
            number
                .filter(|_| file.file_stem() == path.file_name())
                .map(|number| (number, file)),
        );
    }
    found.sort();
    Ok(found)
}
