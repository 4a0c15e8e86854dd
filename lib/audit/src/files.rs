//! Writes the log, rotates it, and checks that it can be written.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use cloudtaser_host::files::{folder_of, sync_folder_of};
use cloudtaser_protocol::SecretKey;
use jiff::Timestamp;

use crate::archive::move_to_archive;
use crate::layout::{self, FullFile};
use crate::retention::{Retention, Usage};

const RECORD_START: &[u8] = br#"{"format":"#;
/// The major number of `/dev/null`, `/dev/zero` and their like.
const MEMORY_DEVICES: u32 = 1;

#[derive(Clone, PartialEq, Eq)]
pub struct LogFiles {
    pub path: PathBuf,
    /// Where the Port notes the log's last record.
    pub head_file: PathBuf,
    /// A file is full once it has reached this.
    pub max_bytes: u64,
    /// Full files beyond this many go into the archive, the oldest first.
    pub keep: usize,
    pub retention: Retention,
}

impl LogFiles {
    /// Returns once the lines are on disk. It opens the file each time, so anyone can move that away at any moment.
    pub(crate) fn append(&self, lines: &str) -> io::Result<()> {
        if self.is_full() {
            self.rotate()?;
        }
        let mut file = self.open()?;
        let before = file.metadata()?;
        // A pipe, such as a container's standard output, cannot be synced.
        if !before.is_file() {
            return file.write_all(lines.as_bytes());
        }

        let mut text = String::new();
        if before.len() == 0 {
            sync_folder_of(&self.path)?;
        } else if self.byte_at(before.len() - 1)? != b'\n' {
            // Half a line, left by a power cut, would spoil the next record too.
            text.push('\n');
        }
        text.push_str(lines);

        let written = file
            .write_all(text.as_bytes())
            .and_then(|()| file.sync_data());
        // The Port refuses the requests of a failed write, so no part of their records may stay.
        if written.is_err()
            && let Err(error) = file.set_len(before.len())
        {
            tracing::debug!(%error, "cannot take a failed write back out of the audit log");
        }
        written
    }

    /// Archives the full files that are due, and deletes what is past its age or its cluster's room.
    pub fn archive_and_prune(&self, now: Timestamp, key: &SecretKey) -> io::Result<Vec<Usage>> {
        let due = self.due_for_archive()?;
        let archived = due
            .iter()
            .try_for_each(|file| move_to_archive(&self.path, file));
        // A disk that is too full for archiving needs the pruning all the more.
        let usage = self.retention.prune(&self.path, layout::day_of(now), key)?;
        archived?;
        Ok(usage)
    }

    /// Whether there are more full files than are kept whole.
    pub fn has_files_to_archive(&self) -> io::Result<bool> {
        Ok(!self.due_for_archive()?.is_empty())
    }

    /// Checks that the log can be opened and that its disk takes a write, without adding to it.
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

    /// Checks that this user may write the log. It creates nothing, since as root that would lock the service's user
    /// out.
    pub fn check_access(&self) -> io::Result<()> {
        let nearest_existing = self
            .path
            .ancestors()
            .find(|path| path.exists())
            .unwrap_or(Path::new("."));
        let is_the_log = nearest_existing == self.path;
        let is_folder = nearest_existing.is_dir();
        if is_the_log && is_folder {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        if !is_the_log && !is_folder {
            return Err(io::ErrorKind::NotADirectory.into());
        }
        Ok(rustix::fs::access(
            nearest_existing,
            rustix::fs::Access::WRITE_OK,
        )?)
    }

    /// Fails where the path leads to something that keeps nothing, or that a record would damage.
    pub fn check_kind(&self) -> io::Result<()> {
        // The log may not exist yet. Opening it reports any other fault.
        let Ok(metadata) = fs::metadata(&self.path) else {
            return Ok(());
        };
        let kind = metadata.file_type();
        let is_memory_device =
            kind.is_char_device() && rustix::fs::major(metadata.rdev()) == MEMORY_DEVICES;
        if kind.is_block_device() || is_memory_device {
            return Err(io::Error::other("it is a device that keeps no records"));
        }
        if kind.is_file() && !starts_like_a_log(&self.path)? {
            return Err(io::Error::other(
                "it holds something else than audit records",
            ));
        }
        Ok(())
    }

    /// Whether the log writes, renames or deletes that file. Both paths must be spelt alike.
    pub fn owns(log: &Path, file: &Path) -> bool {
        file == log
            || file.starts_with(layout::archive_folder(log))
            || layout::full_file_number(log, file).is_some()
    }

    /// The room on the log's disk. A pipe has none to tell.
    pub fn free_bytes(&self) -> Option<u64> {
        if !self.path.is_file() {
            return None;
        }
        match rustix::fs::statvfs(&self.path) {
            Ok(disk) => Some(disk.f_bavail.saturating_mul(disk.f_frsize)),
            Err(error) => {
                tracing::debug!(%error, "cannot tell the free room on the audit log's disk");
                None
            }
        }
    }

    /// The file's group may read it, so that a log shipper needs no more than that.
    fn open(&self) -> io::Result<File> {
        self.check_kind()?;
        OpenOptions::new()
            .append(true)
            .create(true)
            .mode(0o640)
            .open(&self.path)
    }

    fn byte_at(&self, offset: u64) -> io::Result<u8> {
        let mut byte = [0];
        File::open(&self.path)?.read_exact_at(&mut byte, offset)?;
        Ok(byte[0])
    }

    fn is_full(&self) -> bool {
        fs::symlink_metadata(&self.path)
            .is_ok_and(|metadata| metadata.is_file() && metadata.len() >= self.max_bytes)
    }

    fn rotate(&self) -> io::Result<()> {
        // In this order, a file that is being archived meanwhile is in one of the lists.
        let last_full = layout::full_files(&self.path)?
            .last()
            .map(|file| file.number);
        let last_archived = layout::batches(&self.path)?
            .last()
            .map(|batch| batch.number);
        let number = last_full.max(last_archived).unwrap_or(0).saturating_add(1);
        tracing::debug!(number, "rotating the audit log");
        fs::rename(&self.path, layout::full_file_path(&self.path, number))
    }

    fn due_for_archive(&self) -> io::Result<Vec<FullFile>> {
        let mut oldest_first = layout::full_files(&self.path)?;
        oldest_first.truncate(oldest_first.len().saturating_sub(self.keep));
        Ok(oldest_first)
    }
}

fn starts_like_a_log(file: &Path) -> io::Result<bool> {
    let mut start = Vec::new();
    File::open(file)?
        .take(RECORD_START.len() as u64)
        .read_to_end(&mut start)?;
    // A power cut can leave zeros, or a part of a record.
    let mut fragments = start.split(|byte| matches!(byte, 0 | b'\n'));
    Ok(fragments.all(|fragment| RECORD_START.starts_with(fragment)))
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;

    use super::*;
    use crate::{Container, Event, Reader, Record, Verdict};

    fn line(cluster: &str, namespace: &str, is_refused: bool) -> String {
        let mut record = Record::new(Event::Delivery);
        record.cluster = Some(cluster.into());
        record.container = Some(Container {
            namespace: namespace.into(),
            ..Container::default()
        });
        // Random, so that it does not compress.
        record.paths = Vec::from_iter((0..40).map(|_| Record::new(Event::Delivery).request));
        let verdict = if is_refused {
            Verdict::refused("NoGrant", "")
        } else {
            Verdict::Allowed
        };
        serde_json::to_string(&record.finish(verdict)).unwrap() + "\n"
    }

    #[test]
    fn records_go_by_age_and_a_flood_costs_only_its_own() {
        let folder = tempfile::tempdir().unwrap();
        let retention = Retention {
            days: 90,
            bytes_of_each_cluster: 20_000,
        };
        let files = LogFiles {
            path: folder.path().join("audit.jsonl"),
            head_file: folder.path().join("head.json"),
            max_bytes: 1,
            keep: 1,
            retention,
        };
        let kept = [
            line("prod", "shop", false),
            line("prod", "../shop", false),
            line("test", "shop", true),
            line("prod", "flood", false),
        ];
        files.append(&kept.concat()).unwrap();
        for _ in 0..40 {
            files
                .append(&line("prod", "flood", true).repeat(2))
                .unwrap();
            files.append(&line("prod", "busy", false)).unwrap();
        }
        let all = || {
            let mut reader = Reader::new(&files.path);
            String::from_utf8(Vec::from_iter(
                std::iter::from_fn(|| reader.next_line().unwrap()).flatten(),
            ))
            .unwrap()
        };
        let key = SecretKey::generate();
        let day = |days: i64| Timestamp::now() + SignedDuration::from_hours(24 * days);

        let usage = files.archive_and_prune(day(0), &key).unwrap();
        assert_eq!(
            Vec::from_iter(usage.iter().map(|usage| usage.is_running_out)),
            [true, false]
        );
        assert!(usage[0].bytes <= 20_000 && all().starts_with(&kept.concat()));
        files.archive_and_prune(day(89), &key).unwrap();
        assert!(all().starts_with(&kept.concat()));
        assert_eq!(files.archive_and_prune(day(92), &key).unwrap(), []);
        assert!(!all().contains("shop"));
    }
}
