//! The records as they were read, and when. Reads overlap, and an older one must never replace a newer one.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::path::PathBuf;
use std::sync::Arc;

use cloudtaser_protocol::Label;
use cloudtaser_registry::{Fetched, Mirror, RecordName};
use tokio::time::Instant;

use super::disk::Disk;

pub(super) struct Records {
    pub mirror: Mirror,
    pub disk: Disk,
    /// They may have changed, and are read in the background, or first when their cluster asks.
    pub unread: BTreeSet<RecordName>,
    reads: BTreeMap<RecordName, Read>,
    gates: BTreeMap<RecordName, Arc<tokio::sync::Mutex<()>>>,
    last_swept: Option<RecordName>,
}

#[derive(Clone, Copy)]
struct Read {
    started: Instant,
    ended: Instant,
}

impl Records {
    pub(super) fn load(cache_file: PathBuf, memory_file: PathBuf) -> Self {
        let mut disk = Disk::new(cache_file, memory_file);
        Self {
            mirror: Mirror::new(disk.load_memory(), disk.load_cache()),
            disk,
            unread: BTreeSet::new(),
            reads: BTreeMap::new(),
            gates: BTreeMap::new(),
            last_swept: None,
        }
    }

    /// Returns whether anything changed.
    pub(super) fn apply(&mut self, fetched: Fetched, started: Instant) -> bool {
        if let Some(earlier) = self.reads.get(&fetched.name) {
            let goes_back = Some(fetched.revision) < self.mirror.revision_of(&fetched.name);
            if started < earlier.started || goes_back && started < earlier.ended {
                return false;
            }
        }
        self.unread.remove(&fetched.name);
        self.reads.insert(
            fetched.name.clone(),
            Read {
                started,
                ended: Instant::now(),
            },
        );
        self.mirror.apply(fetched)
    }

    pub(super) fn was_read_since(&self, name: &RecordName, time: Instant) -> bool {
        !self.unread.contains(name)
            && self
                .reads
                .get(name)
                .is_some_and(|read| read.started >= time)
    }

    pub(super) fn unread_of(&self, cluster: &Label) -> BTreeSet<RecordName> {
        self.unread
            .iter()
            .filter(|name| name.cluster() == Some(cluster))
            .cloned()
            .collect()
    }

    /// Whoever holds it reads that record for all who wait.
    pub(super) fn gate(&mut self, name: &RecordName) -> Arc<tokio::sync::Mutex<()>> {
        self.gates.entry(name.clone()).or_default().clone()
    }

    /// The roster, those of `listed` that are new, and the next of all the others in turn.
    pub(super) fn next_sweep(&mut self, listed: Vec<RecordName>) -> BTreeSet<RecordName> {
        let mut names = self.mirror.names();
        names.remove(&RecordName::Roster);
        let start = self
            .last_swept
            .as_ref()
            .map_or(Bound::Unbounded, Bound::Excluded);
        self.last_swept = names
            .range((start, Bound::Unbounded))
            .next()
            .or(names.first())
            .cloned();
        self.unread.extend(
            listed
                .into_iter()
                .filter(|name| !self.reads.contains_key(name)),
        );
        self.last_swept
            .iter()
            .cloned()
            .chain([RecordName::Roster])
            .collect()
    }
}
