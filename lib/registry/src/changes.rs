//! The record that names the latest changes, so that an unchanged registry costs a Port one read, whatever its size.

use std::collections::BTreeSet;

use cloudtaser_protocol::random_bytes;
use cloudtaser_store::{ReadFrom, Revision, StoreError};
use serde::{Deserialize, Serialize};

use crate::stored::decode;
use crate::{RecordName, Registry, RegistryError};

pub(crate) const RECORD: &str = "changes";
/// A Port that has missed more reads everything.
const KEPT: usize = 200;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Changes {
    /// The oldest first. Each is a random number, a space and a record's name. A count would repeat after a restore.
    latest: Vec<String>,
}

/// How far a Port has read.
#[derive(Clone, PartialEq, Eq)]
pub struct Cursor {
    revision: Revision,
    last: Option<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum News {
    Changed(BTreeSet<RecordName>),
    /// Any record may have changed: the Port has just started, has been away for long, or the store has gone back.
    Unknown,
}

impl Registry<'_> {
    pub async fn announce(&self, name: &RecordName) -> Result<(), RegistryError> {
        let add = |changes: &mut Changes| {
            changes.latest.push(format!(
                "{:016x} {name}",
                u64::from_be_bytes(random_bytes())
            ));
            changes
                .latest
                .drain(..changes.latest.len().saturating_sub(KEPT));
        };
        match self.update_or_replace(RECORD, add).await {
            // The change is already made. Writing the same again has this release's Ports read everything.
            Err(RegistryError::TooNew(..)) => {
                self.update_json(RECORD, |stored| Ok((stored.cloned(), ())))
                    .await
            }
            outcome => outcome,
        }
    }

    pub async fn news_since(&self, cursor: Option<&Cursor>) -> Result<(News, Cursor), StoreError> {
        let (stored, revision) = self
            .store
            .read_record(self.token, RECORD, ReadFrom::AnyNode)
            .await?;
        // Each write of a record that cannot be read then counts as a change of everything.
        let changes: Changes = decode(RECORD, stored.as_ref()).unwrap_or_default();
        let now = Cursor {
            revision,
            last: changes.latest.last().cloned(),
        };
        Ok((
            cursor.map_or(News::Unknown, |cursor| changes.between(cursor, &now)),
            now,
        ))
    }
}

impl Changes {
    fn between(&self, then: &Cursor, now: &Cursor) -> News {
        let seen = self
            .latest
            .iter()
            .position(|change| Some(change) == then.last.as_ref());
        let unseen = self.latest.iter().skip(seen.map_or(0, |index| index + 1));
        // Each write adds one line, so any other count means that some are missing.
        let is_continuous = seen.is_some() == then.last.is_some()
            && then.revision.0.checked_add(unseen.len() as u64) == Some(now.revision.0);
        if !is_continuous {
            return News::Unknown;
        }
        News::Changed(
            unseen
                .filter_map(|change| RecordName::parse(change.split_once(' ')?.1))
                .collect(),
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// After `writes`, of which those past `fork` came after a restore.
    fn after(writes: usize, fork: usize) -> (Changes, Cursor) {
        let line = |n: usize| format!("{}{n} clusters/c{n}", if n < fork { "" } else { "other" });
        let latest = Vec::from_iter((writes.saturating_sub(KEPT)..writes).map(line));
        let cursor = Cursor {
            revision: Revision(writes as u64),
            last: latest.last().cloned(),
        };
        (Changes { latest }, cursor)
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_change_and_no_restore_goes_unnoticed(then in 0..300usize, now in 0..300usize, fork in 0..600usize) {
            let (changes, cursor) = after(now, fork);
            let news = changes.between(&after(then, usize::MAX).1, &cursor);
            if now < then || fork < then || now - then > KEPT {
                prop_assert_eq!(news, News::Unknown);
            } else if now - then < KEPT {
                let names = (then..now).filter_map(|n| RecordName::parse(&format!("clusters/c{n}")));
                prop_assert_eq!(news, News::Changed(names.collect()));
            }
        }
    }
}
