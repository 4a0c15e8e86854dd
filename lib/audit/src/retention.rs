//! Deletes what is past its age in the archive, and what does not fit in its cluster's room.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use cloudtaser_protocol::SecretKey;
use jiff::civil::Date;

use crate::deletions;
use crate::layout::{PieceGroup, batches, parse_piece_name, pieces_in};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Retention {
    pub days: u32,
    /// The room that each cluster has in the archive, as compressed bytes on disk.
    pub bytes_of_each_cluster: u64,
}

/// How much of its room a cluster takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Usage {
    /// This is `_` for the records that no cluster has signed.
    pub cluster: String,
    pub bytes: u64,
    /// Whether it is past four fifths, or would be after a week of a flood that has reached the archive.
    pub is_running_out: bool,
    pub largest_namespace: String,
}

struct Piece {
    file: PathBuf,
    bytes: u64,
    age_in_days: i64,
}

/// One cluster's pieces. Each group's list has the oldest first.
#[derive(Default)]
struct ClusterPieces(BTreeMap<PieceGroup, Vec<Piece>>);

impl Retention {
    /// Returns what each cluster takes afterwards.
    pub(crate) fn prune(&self, log: &Path, today: Date, key: &SecretKey) -> io::Result<Vec<Usage>> {
        let room = self.bytes_of_each_cluster;
        let mut usage = Vec::new();
        for (cluster, mut pieces) in self.mark_expired_and_list_the_rest(log, today)? {
            // These two are from before the cut, so that the warning stays while records are being lost.
            let is_running_out = pieces.bytes_in_a_week() > room / 5 * 4;
            let largest_namespace = pieces.largest_namespace();
            pieces.shrink_to(room)?;
            usage.push(Usage {
                cluster,
                bytes: pieces.bytes(),
                is_running_out,
                largest_namespace,
            });
        }
        deletions::delete_marked_batches(log, key)?;
        for batch in batches(log)? {
            deletions::delete_marked_pieces(&batch.folder, key)?;
        }
        Ok(usage)
    }

    fn mark_expired_and_list_the_rest(
        &self,
        log: &Path,
        today: Date,
    ) -> io::Result<BTreeMap<String, ClusterPieces>> {
        let mut by_cluster = BTreeMap::<String, ClusterPieces>::new();
        // A clock that was set back can make a later batch look older. It waits for the earlier ones.
        let mut keeps_an_earlier_batch = false;
        for batch in batches(log)? {
            let age_in_days = today.duration_since(batch.last_day).as_hours() / 24;
            if age_in_days > self.days.into() && !keeps_an_earlier_batch {
                deletions::mark(&batch.folder)?;
                tracing::info!(
                    "deleted {}, which is beyond audit_keep_days",
                    batch.folder.display()
                );
                continue;
            }
            keeps_an_earlier_batch = true;
            for file in pieces_in(&batch.folder)? {
                let Some((cluster, group)) = parse_piece_name(&file) else {
                    continue;
                };
                let piece = Piece {
                    bytes: fs::metadata(&file)?.len(),
                    file,
                    age_in_days,
                };
                by_cluster.entry(cluster).or_default().add(group, piece);
            }
        }
        Ok(by_cluster)
    }
}

impl ClusterPieces {
    fn add(&mut self, group: PieceGroup, piece: Piece) {
        self.0.entry(group).or_default().push(piece);
    }

    fn bytes(&self) -> u64 {
        total_bytes(self.0.values().flatten())
    }

    fn bytes_of_refusals(&self) -> u64 {
        let refused = self.0.iter().filter(|(group, _)| group.is_refused);
        total_bytes(refused.flat_map(|(_, pieces)| pieces))
    }

    /// What the cluster would take if each day of the next week added as much as today and yesterday together.
    fn bytes_in_a_week(&self) -> u64 {
        let all = self.0.values().flatten();
        let recent = all.filter(|piece| piece.age_in_days <= 1);
        self.bytes() + 7 * total_bytes(recent)
    }

    fn largest_namespace(&self) -> String {
        match self.0.iter().max_by_key(|(_, pieces)| total_bytes(*pieces)) {
            Some((group, _)) => group.namespace.clone(),
            None => String::new(),
        }
    }

    fn shrink_to(&mut self, room: u64) -> io::Result<()> {
        while let Some(piece) = self.take_next_to_delete(room) {
            deletions::mark(&piece.file)?;
            tracing::warn!(
                "deleted {} before its time, since its cluster is over audit_cluster_megabytes",
                piece.file.display()
            );
        }
        Ok(())
    }

    /// The group with the most loses its oldest piece. Anyone can cause refusals, so those go first, down to a quarter
    /// of the room.
    fn take_next_to_delete(&mut self, room: u64) -> Option<Piece> {
        if self.bytes() <= room {
            return None;
        }
        let only_refusals = self.bytes_of_refusals() > room / 4;
        let (_, pieces) = self
            .0
            .iter_mut()
            .filter(|(group, _)| group.is_refused || !only_refusals)
            .max_by_key(|(_, pieces)| total_bytes(pieces.iter()))?;
        // The candidates take some room, so the largest of them has a piece.
        Some(pieces.remove(0))
    }
}

fn total_bytes<'a>(pieces: impl IntoIterator<Item = &'a Piece>) -> u64 {
    pieces.into_iter().map(|piece| piece.bytes).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refusals_go_first_down_to_a_quarter_and_then_the_largest_namespaces_oldest() {
        let mut pieces = ClusterPieces::default();
        for (namespace, is_refused, count) in
            [("busy", false, 9), ("flood", true, 4), ("quiet", false, 1)]
        {
            for number in 0..count {
                let group = PieceGroup {
                    namespace: namespace.into(),
                    is_refused,
                };
                let piece = Piece {
                    file: format!("{namespace}-{number}").into(),
                    bytes: 10,
                    age_in_days: 0,
                };
                pieces.add(group, piece);
            }
        }
        let deleted = std::iter::from_fn(|| pieces.take_next_to_delete(100));
        let deleted: Vec<_> = deleted
            .map(|piece| piece.file.display().to_string())
            .collect();
        assert_eq!(deleted, ["flood-0", "flood-1", "busy-0", "busy-1"]);
    }
}
