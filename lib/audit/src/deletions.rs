//! Deletes records from the archive, and leaves a signed note that bridges the holes in the chain.
//!
//! What is to go is first renamed, which hides it from readers. Then the note is written, and then the renamed files
//! are deleted. So a later run finishes whatever a crash has interrupted.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use cloudtaser_protocol::SecretKey;
use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use serde::{Deserialize, Serialize};
use tracing::{debug, warn};

use crate::chain::{Chained, Position};
use crate::checkpoint::{Signature, signed};
use crate::layout::{archive_folder, entries_if_present, note_file, pieces_in};
use crate::reader::{open_if_present, read_whole_line};

const FORMAT: u32 = 1;
const MARK: &str = "deleting";
/// Far above the notes of the largest file, in which every other record was deleted.
const MAX_NOTE_BYTES: u64 = 1 << 30;

/// Records that followed each other, and that the Port has deleted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Hole {
    /// The record before the first of them.
    pub after: Position,
    pub last: Position,
}

/// One line of a folder's notes. There is one for each key that has deleted something there.
pub(crate) struct Note {
    line: String,
    /// It is absent if the line was altered.
    pub signature: Option<Signature>,
    pub holes: Vec<Hole>,
}

#[derive(Serialize, Deserialize)]
struct StoredNote {
    format: u32,
    deleted: Vec<Hole>,
}

/// Hides a piece or a whole batch, for [`delete_marked_pieces`] or [`delete_marked_batches`].
pub(crate) fn mark(path: &Path) -> io::Result<()> {
    fs::rename(path, path.with_added_extension(MARK))
}

pub(crate) fn delete_marked_pieces(batch_folder: &Path, key: &SecretKey) -> io::Result<()> {
    let pieces = marked_in(batch_folder)?;
    if pieces.is_empty() {
        return Ok(());
    }
    let noted = holes_left_by(&pieces).and_then(|holes| add_to_notes(batch_folder, holes, key));
    warn_if_not_noted(noted);
    pieces.iter().try_for_each(fs::remove_file)
}

/// Batches expire from the oldest, so one hole from the chain's start covers them all.
pub(crate) fn delete_marked_batches(log: &Path, key: &SecretKey) -> io::Result<()> {
    let archive = archive_folder(log);
    for batch_folder in marked_in(&archive)? {
        let noted = last_position_in(&batch_folder).and_then(|last| match last {
            Some(last) => add_to_notes(
                &archive,
                vec![Hole {
                    after: Position::start(),
                    last,
                }],
                key,
            ),
            None => Ok(()),
        });
        warn_if_not_noted(noted);
        fs::remove_dir_all(&batch_folder)?;
    }
    Ok(())
}

pub(crate) fn notes_in(folder: &Path) -> io::Result<Vec<Note>> {
    let path = note_file(folder);
    let Some(file) = open_if_present(&path)? else {
        return Ok(Vec::new());
    };
    let mut text = String::new();
    let read = MultiGzDecoder::new(file)
        .take(MAX_NOTE_BYTES)
        .read_to_string(&mut text);
    read.map_err(|error| io::Error::other(format!("{}: {error}", path.display())))?;
    Ok(text.lines().map(Note::parse).collect())
}

impl Note {
    fn parse(line: &str) -> Self {
        let holes = match serde_json::from_str(line) {
            Ok(StoredNote {
                format: FORMAT,
                deleted,
            }) => deleted,
            _ => {
                debug!("a note of deleted records cannot be read");
                Vec::new()
            }
        };
        Self {
            line: line.to_owned(),
            signature: Signature::of_line(line.as_bytes()).filter(Signature::is_valid),
            holes,
        }
    }
}

/// A full disk takes no note, and needs the deletion all the more.
fn warn_if_not_noted(noted: io::Result<()>) {
    if let Err(error) = noted {
        warn!(
            "cannot note which audit records are deleted, so `source audit verify` will miss them: {error}"
        );
    }
}

fn marked_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut entries = entries_if_present(folder)?;
    entries.retain(|entry| entry.extension().is_some_and(|extension| extension == MARK));
    Ok(entries)
}

fn holes_left_by(pieces: &[PathBuf]) -> io::Result<Vec<Hole>> {
    let mut holes = Vec::new();
    for piece in pieces {
        let mut lines = BufReader::new(MultiGzDecoder::new(File::open(piece)?));
        while let Some(line) = read_whole_line(&mut lines)? {
            if let Some(record) = Chained::parse(&line) {
                let last = Position::of_line(record.seq, &line);
                join_or_push(
                    &mut holes,
                    Hole {
                        after: record.previous(),
                        last,
                    },
                );
            }
        }
    }
    Ok(holes)
}

fn last_position_in(batch_folder: &Path) -> io::Result<Option<Position>> {
    let mut holes = holes_left_by(&pieces_in(batch_folder)?)?;
    holes.extend(holes_left_by(&marked_in(batch_folder)?)?);
    for note in notes_in(batch_folder)? {
        holes.extend(note.holes);
    }
    Ok(holes
        .into_iter()
        .map(|hole| hole.last)
        .max_by_key(|last| last.seq))
}

/// Holes that touch become one, so a note never has more of them than its batch has records left. A note that another
/// key signed stays as it is, since signing it again would vouch for it.
fn add_to_notes(folder: &Path, mut holes: Vec<Hole>, key: &SecretKey) -> io::Result<()> {
    let mut lines = Vec::new();
    for note in notes_in(folder)? {
        if note
            .signature
            .is_some_and(|signature| signature.signer == key.public())
        {
            holes.extend(note.holes);
        } else {
            lines.push(note.line);
        }
    }
    holes.sort_by_key(|hole| hole.after.seq);
    let mut deleted = Vec::new();
    for hole in holes {
        join_or_push(&mut deleted, hole);
    }
    lines.push(signed(
        &serde_json::to_string(&StoredNote {
            format: FORMAT,
            deleted,
        })?,
        key,
    ));

    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    for line in lines {
        writeln!(encoder, "{line}")?;
    }
    cloudtaser_host::files::replace(&note_file(folder), encoder.finish()?, 0o640)
        .map_err(|error| io::Error::other(format!("{error:#}")))
}

/// Two holes with a broken link between them stay apart, so that the break still shows. Holes overlap when a run
/// repeats one that was interrupted.
fn join_or_push(holes: &mut Vec<Hole>, next: Hole) {
    match holes.last_mut() {
        Some(hole)
            if hole.last == next.after
                || (hole.after.seq..hole.last.seq).contains(&next.after.seq) =>
        {
            if next.last.seq > hole.last.seq {
                hole.last = next.last;
            }
        }
        _ => holes.push(next),
    }
}
