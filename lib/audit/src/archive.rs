//! Moves a full file into the archive. It splits the file by whose records they are, so that one user's flood can be
//! dropped without another's records.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, BufReader, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use cloudtaser_host::files::sync_folder_of;
use cloudtaser_protocol::Label;
use flate2::Compression;
use flate2::write::GzEncoder;
use jiff::Timestamp;

use crate::layout::{FullFile, PieceGroup, archive_folder, batch_folder, day_of, piece_name};
use crate::reader::read_whole_line;
use crate::record::{Entry, Verdict};

/// This stands in for a cluster or a namespace where a record has none. No real one can have this name.
const NOBODY: &str = "_";
/// Lines wait in memory up to this size, so that a piece is compressed in long runs.
const BUFFER_BYTES: usize = 4 << 20;
/// A cluster may have this many pieces in one batch. The records of any further namespaces share a piece.
const MAX_PIECES_OF_A_CLUSTER: usize = 4096;

/// The full file is deleted last, so a crash at any point loses nothing.
pub(crate) fn move_to_archive(log: &Path, file: &FullFile) -> io::Result<()> {
    let modified = fs::metadata(&file.path)?.modified()?;
    let modified = Timestamp::try_from(modified).map_err(io::Error::other)?;
    let folder = batch_folder(log, file.number, day_of(modified));
    if !folder.try_exists()? {
        let unfinished = folder.with_added_extension("partial");
        if unfinished.try_exists()? {
            fs::remove_dir_all(&unfinished)?;
        }
        fs::create_dir_all(&unfinished)?;
        split_into_pieces(&file.path, &unfinished)?;
        fs::rename(&unfinished, &folder)?;
    }
    sync_folder_of(&folder)?;
    sync_folder_of(&archive_folder(log))?;
    fs::remove_file(&file.path)?;
    tracing::debug!(folder = %folder.display(), "archived a full file of the audit log");
    Ok(())
}

fn split_into_pieces(file: &Path, folder: &Path) -> io::Result<()> {
    let mut lines = BufReader::new(File::open(file)?);
    let mut buffer = PieceBuffer::default();
    while let Some(line) = read_whole_line(&mut lines)? {
        buffer.add(line);
        if buffer.bytes > BUFFER_BYTES {
            buffer.write_to(folder)?;
        }
    }
    buffer.write_to(folder)?;

    for piece in fs::read_dir(folder)? {
        File::open(piece?.path())?.sync_all()?;
    }
    File::open(folder)?.sync_all()
}

/// The lines that wait to be written.
#[derive(Default)]
struct PieceBuffer {
    /// A group stays in here after its lines are written, so that it still counts against its cluster's limit.
    by_cluster: BTreeMap<String, BTreeMap<PieceGroup, Vec<u8>>>,
    bytes: usize,
}

impl PieceBuffer {
    fn add(&mut self, mut line: Vec<u8>) {
        self.bytes += line.len();
        let (cluster, mut group) = cluster_and_group_of(&line);
        let pieces = self.by_cluster.entry(cluster).or_default();
        if pieces.len() >= MAX_PIECES_OF_A_CLUSTER && !pieces.contains_key(&group) {
            group.namespace = NOBODY.into();
        }
        pieces.entry(group).or_default().append(&mut line);
    }

    fn write_to(&mut self, folder: &Path) -> io::Result<()> {
        for (cluster, pieces) in &mut self.by_cluster {
            for (group, lines) in pieces {
                let lines = std::mem::take(lines);
                if !lines.is_empty() {
                    append_compressed(&folder.join(piece_name(cluster, group)), &lines)?;
                }
            }
        }
        self.bytes = 0;
        Ok(())
    }
}

/// A gzip file may have several members, so each run of lines is simply appended.
fn append_compressed(piece: &Path, lines: &[u8]) -> io::Result<()> {
    let file = OpenOptions::new()
        .append(true)
        .create(true)
        .mode(0o640)
        .open(piece)?;
    let mut encoder = GzEncoder::new(file, Compression::default());
    encoder.write_all(lines)?;
    encoder.finish()?;
    Ok(())
}

fn cluster_and_group_of(line: &[u8]) -> (String, PieceGroup) {
    // A line that is no record is kept all the same.
    let Ok(entry) = serde_json::from_slice::<Entry>(line) else {
        let group = PieceGroup {
            namespace: NOBODY.into(),
            is_refused: false,
        };
        return (NOBODY.into(), group);
    };
    let record = &entry.record;
    let is_refused = matches!(entry.verdict, Verdict::Refused { .. });
    // In a refused introduction, the cluster is only the name that an unknown peer asked for.
    let cluster = if is_refused {
        record.signing_cluster()
    } else {
        record.cluster.as_deref()
    };
    let container = record.container.as_ref();
    let namespace = container.map(|container| container.namespace.as_str());
    let group = PieceGroup {
        namespace: safe_name(namespace),
        is_refused,
    };
    (safe_name(cluster), group)
}

/// Names come from peers, so only a valid one goes into a file's name.
fn safe_name(name: Option<&str>) -> String {
    match name {
        Some(name) if name.parse::<Label>().is_ok() => name.into(),
        _ => NOBODY.into(),
    }
}
