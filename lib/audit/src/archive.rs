//! Where a full file goes once it is beyond those that are kept whole. It is split by whose records they are, so that
//! one user's flood can be dropped without another's records:
//!
//! ```text
//! audit-archive/<the file's number>-<the day of its last record>/<cluster>.<namespace>.<result>.jsonl.gz
//! ```

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use cloudtaser_host::files::sync_folder_of;
use cloudtaser_protocol::Label;
use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;

use crate::files::full_files;
use crate::reader::MAX_LINE_BYTES;
use crate::{Entry, Files, Verdict};

/// In place of a cluster or a namespace, for a record that has none. No real one can have this name.
const NOBODY: &str = "_";
const SUFFIX: &str = ".jsonl.gz";
/// Lines wait in memory up to this, so that a piece is compressed in long runs.
const BUFFER_BYTES: usize = 4 << 20;
/// A cluster may have this many namespaces in one file. The records of any more share a piece.
const MAX_PIECES_OF_A_CLUSTER: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Retention {
    pub days: u32,
    /// On disk.
    pub bytes_of_each_cluster: u64,
}

/// How much of its room a cluster takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Usage {
    /// `_` for the records that no cluster has signed.
    pub cluster: String,
    pub bytes: u64,
    /// Whether it is past four fifths, or would be after a week of a flood that has reached the archive.
    pub is_running_out: bool,
    /// The namespace with the most.
    pub largest: String,
}

/// What was one full file.
pub(crate) struct Batch {
    pub number: u64,
    pub last_day: Date,
    folder: PathBuf,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Owner {
    namespace: String,
    is_refused: bool,
}

struct Piece {
    file: PathBuf,
    bytes: u64,
    age_in_days: i64,
}

/// By cluster, and each list with the oldest first.
type Pieces = BTreeMap<String, BTreeMap<Owner, Vec<Piece>>>;

impl Files {
    /// Archives the full files that are due, and deletes what is past its age or its cluster's room.
    pub fn tidy(&self, now: Timestamp) -> io::Result<Vec<Usage>> {
        // A disk that is too full for this still needs the rest.
        let archived = self
            .due()?
            .iter()
            .try_for_each(|(number, file)| archive(&self.path, *number, file));
        let mut usage = Vec::new();
        for (cluster, mut owners) in self.unexpired_pieces(day_of(now))? {
            let room = self.retention.bytes_of_each_cluster;
            // From before the cut, so that the warning stays while records are being lost.
            let recent = owners
                .values()
                .flatten()
                .filter(|piece| piece.age_in_days <= 1);
            let in_a_week = size(owners.values().flatten()) + 7 * size(recent);
            let largest = owners.iter().max_by_key(|(_, pieces)| size(*pieces));
            let largest = largest
                .map(|(owner, _)| owner.namespace.clone())
                .unwrap_or_default();
            shrink(&mut owners, room)?;
            usage.push(Usage {
                cluster,
                bytes: size(owners.values().flatten()),
                is_running_out: in_a_week > room / 5 * 4,
                largest,
            });
        }
        archived.map(|()| usage)
    }

    /// The full files beyond those that are kept whole, with their numbers.
    pub fn due(&self) -> io::Result<Vec<(u64, PathBuf)>> {
        let mut full = full_files(&self.path)?;
        full.truncate(full.len().saturating_sub(self.keep));
        Ok(full)
    }

    fn unexpired_pieces(&self, today: Date) -> io::Result<Pieces> {
        let mut all = Pieces::new();
        for batch in batches(&self.path)? {
            let age_in_days = today.duration_since(batch.last_day).as_hours() / 24;
            if age_in_days > self.retention.days.into() {
                fs::remove_dir_all(&batch.folder)?;
                tracing::info!(
                    "deleted {}, which is beyond audit_keep_days",
                    batch.folder.display()
                );
                continue;
            }
            for file in batch.pieces()? {
                let name = file
                    .file_name()
                    .unwrap_or_default()
                    .to_string_lossy()
                    .into_owned();
                let [cluster, namespace, result, ..] = *Vec::from_iter(name.split('.')) else {
                    continue;
                };
                let owner = Owner {
                    namespace: namespace.into(),
                    is_refused: result == "refused",
                };
                let piece = Piece {
                    bytes: fs::metadata(&file)?.len(),
                    file,
                    age_in_days,
                };
                all.entry(cluster.into())
                    .or_default()
                    .entry(owner)
                    .or_default()
                    .push(piece);
            }
        }
        Ok(all)
    }
}

fn size<'a>(pieces: impl IntoIterator<Item = &'a Piece>) -> u64 {
    pieces.into_iter().map(|piece| piece.bytes).sum()
}

/// The namespace with the most loses its oldest. Anyone can cause refusals, so those go first, down to a quarter.
fn shrink(owners: &mut BTreeMap<Owner, Vec<Piece>>, room: u64) -> io::Result<()> {
    while size(owners.values().flatten()) > room {
        let refusals = size(
            owners
                .iter()
                .filter(|(owner, _)| owner.is_refused)
                .flat_map(|(_, pieces)| pieces),
        );
        let candidates = owners
            .iter_mut()
            .filter(|(owner, _)| owner.is_refused || refusals <= room / 4);
        let Some((_, pieces)) = candidates.max_by_key(|(_, pieces)| size(pieces.iter())) else {
            break;
        };
        let oldest = pieces.remove(0);
        fs::remove_file(&oldest.file)?;
        tracing::warn!(
            "deleted {} before its time, since its cluster is over audit_cluster_megabytes",
            oldest.file.display()
        );
    }
    Ok(())
}

/// The full file goes last, so a crash at any point loses nothing.
fn archive(log: &Path, number: u64, file: &Path) -> io::Result<()> {
    let last_day = day_of(
        fs::metadata(file)?
            .modified()?
            .try_into()
            .map_err(io::Error::other)?,
    );
    let folder = archive_folder(log).join(format!("{number:06}-{last_day}"));
    if !folder.try_exists()? {
        let unfinished = folder.with_added_extension("partial");
        if unfinished.try_exists()? {
            fs::remove_dir_all(&unfinished)?;
        }
        fs::create_dir_all(&unfinished)?;
        split(file, &unfinished)?;
        fs::rename(&unfinished, &folder)?;
    }
    sync_folder_of(&folder)?;
    sync_folder_of(&archive_folder(log))?;
    fs::remove_file(file)
}

fn split(file: &Path, folder: &Path) -> io::Result<()> {
    let mut lines = BufReader::new(File::open(file)?);
    let mut waiting = BTreeMap::<String, BTreeMap<Owner, Vec<u8>>>::new();
    let mut waiting_bytes = 0;
    loop {
        let mut line = Vec::new();
        let is_end = (&mut lines)
            .take(MAX_LINE_BYTES)
            .read_until(b'\n', &mut line)?
            == 0;
        if !is_end {
            if !line.ends_with(b"\n") {
                line.push(b'\n');
            }
            waiting_bytes += line.len();
            let (cluster, mut owner) = owner_of(&line);
            let of_cluster = waiting.entry(cluster).or_default();
            if of_cluster.len() >= MAX_PIECES_OF_A_CLUSTER && !of_cluster.contains_key(&owner) {
                owner.namespace = NOBODY.into();
            }
            of_cluster.entry(owner).or_default().append(&mut line);
        }
        if is_end || waiting_bytes > BUFFER_BYTES {
            write_pieces(folder, &mut waiting)?;
            waiting_bytes = 0;
        }
        if is_end {
            break;
        }
    }
    for piece in fs::read_dir(folder)? {
        File::open(piece?.path())?.sync_all()?;
    }
    File::open(folder)?.sync_all()
}

/// A gzip file may have several members, so each run is simply appended.
fn write_pieces(
    folder: &Path,
    waiting: &mut BTreeMap<String, BTreeMap<Owner, Vec<u8>>>,
) -> io::Result<()> {
    for (cluster, owners) in waiting {
        for (
            Owner {
                namespace,
                is_refused,
            },
            lines,
        ) in owners.iter_mut().filter(|(_, lines)| !lines.is_empty())
        {
            let result = if *is_refused { "refused" } else { "allowed" };
            let path = folder.join(format!("{cluster}.{namespace}.{result}{SUFFIX}"));
            let file = OpenOptions::new()
                .append(true)
                .create(true)
                .mode(0o640)
                .open(path)?;
            let mut piece = GzEncoder::new(file, Compression::default());
            piece.write_all(&std::mem::take(lines))?;
            piece.finish()?;
        }
    }
    Ok(())
}

/// With the cluster. Names come from peers, so only a valid one goes into a file's name.
fn owner_of(line: &[u8]) -> (String, Owner) {
    let name = |text: Option<&str>| {
        text.filter(|text| text.parse::<Label>().is_ok())
            .unwrap_or(NOBODY)
            .to_owned()
    };
    let Ok(Entry {
        record, verdict, ..
    }) = serde_json::from_slice(line)
    else {
        return (
            NOBODY.into(),
            Owner {
                namespace: NOBODY.into(),
                is_refused: false,
            },
        );
    };
    let is_refused = matches!(verdict, Verdict::Refused { .. });
    // In a refused introduction, the cluster is only the name that a stranger asked for.
    let is_signed = record.container.is_some() || !is_refused;
    let cluster = if is_signed {
        record.cluster.as_deref()
    } else {
        None
    };
    let namespace = record
        .container
        .as_ref()
        .map(|container| container.namespace.as_str());
    (
        name(cluster),
        Owner {
            namespace: name(namespace),
            is_refused,
        },
    )
}

fn day_of(time: Timestamp) -> Date {
    time.to_zoned(TimeZone::UTC).date()
}

/// Its name does not start with the log's, so a shipper that tails `audit.jsonl*` does not meet it.
pub(crate) fn archive_folder(log: &Path) -> PathBuf {
    let mut name = log.file_stem().unwrap_or_default().to_owned();
    name.push("-archive");
    log.with_file_name(name)
}

/// The oldest first.
pub(crate) fn batches(log: &Path) -> io::Result<Vec<Batch>> {
    let mut found = Vec::new();
    for folder in entries_of(&archive_folder(log))? {
        let name = folder
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        if let Some((number, day)) = name.split_once('-')
            && let (Ok(number), Ok(last_day)) = (number.parse(), day.parse())
        {
            found.push(Batch {
                number,
                last_day,
                folder,
            });
        }
    }
    found.sort_by_key(|batch| batch.number);
    Ok(found)
}

fn entries_of(folder: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}

impl Batch {
    /// In the order of their times. Together they are no larger than the file that they came from.
    pub(crate) fn lines(&self) -> io::Result<Vec<Vec<u8>>> {
        #[derive(serde::Deserialize)]
        struct Timed {
            time: Timestamp,
        }

        let mut lines = Vec::new();
        for piece in self.pieces()? {
            let Some(file) = crate::reader::open_if_there(&piece)? else {
                continue;
            };
            for line in BufReader::new(MultiGzDecoder::new(file)).split(b'\n') {
                let mut line = line
                    .map_err(|error| io::Error::other(format!("{}: {error}", piece.display())))?;
                line.push(b'\n');
                lines.push(line);
            }
        }
        lines.sort_by_cached_key(|line| {
            serde_json::from_slice::<Timed>(line)
                .ok()
                .map(|line| line.time)
        });
        Ok(lines)
    }

    fn pieces(&self) -> io::Result<Vec<PathBuf>> {
        let mut pieces = entries_of(&self.folder)?;
        pieces.retain(|piece| piece.to_string_lossy().ends_with(SUFFIX));
        Ok(pieces)
    }
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;

    use super::*;
    use crate::{Container, Event, Reader, Record};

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
        record.finish(verdict).to_line()
    }

    #[test]
    fn records_go_by_age_and_a_flood_costs_only_its_own() {
        let folder = tempfile::tempdir().unwrap();
        let retention = Retention {
            days: 90,
            bytes_of_each_cluster: 20_000,
        };
        let files = Files {
            path: folder.path().join("audit.jsonl"),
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
        let day = |days: i64| Timestamp::now() + SignedDuration::from_hours(24 * days);

        let usage = files.tidy(day(0)).unwrap();
        assert_eq!(
            Vec::from_iter(usage.iter().map(|usage| usage.is_running_out)),
            [true, false]
        );
        assert!(usage[0].bytes <= 20_000 && all().starts_with(&kept.concat()));
        files.tidy(day(89)).unwrap();
        assert!(all().starts_with(&kept.concat()));
        assert_eq!(files.tidy(day(92)).unwrap(), []);
        assert!(!all().contains("shop"));
    }
}
