//! Decides when a KV path counts as changed for one watcher. The caller passes each poll in, so nothing here waits.

use cloudtaser_protocol::wire::PathVersion;
use cloudtaser_protocol::{Reason, Refusal};
use cloudtaser_store::{ReadError, Reading, Source, StoreError};
use tracing::debug;

use crate::advice::Advice;

/// The fingerprints of a path that gave no value. A real fingerprint is longer, so it never equals one of these.
const ABSENT: &[u8] = b"absent";
pub const DENIED: &[u8] = b"denied";

/// Waiting for a second poll turns a burst of writes into one change, and a single wrong answer into none.
const POLLS_FOR_A_CHANGE: u8 = 2;
/// If the store keeps giving an older version, the cause may not be a standby's lag: a backup was restored, or the
/// store's clock was set back. The wrapper is then told, and the active node decides.
const POLLS_FOR_A_STEP_BACK: u8 = 6;

/// Follows the polls of one path for one watcher.
pub struct ChangeDetector {
    /// The version that the watcher has.
    held: PathVersion,
    /// The version that the path seems to have.
    latest: PathVersion,
    /// For how many polls in a row `latest` has differed from `held`.
    differing_polls: u8,
    /// How many polls in a row have found a version older than `latest`.
    older_polls: u8,
}

impl ChangeDetector {
    pub fn new(held: PathVersion) -> Self {
        Self {
            latest: held.clone(),
            held,
            differing_polls: 0,
            older_polls: 0,
        }
    }

    /// Records a poll, and returns whether to tell the wrapper now.
    pub fn record_poll(&mut self, polled: &PathVersion) -> bool {
        if is_older(polled, &self.latest) {
            self.older_polls = self.older_polls.saturating_add(1);
            debug!(path = ?polled.path, polls = self.older_polls, "a poll found an older version");
            if self.older_polls >= POLLS_FOR_A_STEP_BACK {
                self.step_back_to(polled);
                return true;
            }
        } else {
            self.older_polls = 0;
            self.advance_to(polled);
        }

        if self.latest.fingerprint == self.held.fingerprint {
            self.differing_polls = 0;
        } else {
            self.differing_polls = self.differing_polls.saturating_add(1);
        }
        self.differing_polls >= POLLS_FOR_A_CHANGE
    }

    pub fn has_seen_a_change(&self) -> bool {
        self.differing_polls > 0
    }

    /// The version for the watcher's next ticket.
    pub fn latest(&self) -> PathVersion {
        PathVersion {
            role: self.held.role.clone(),
            ..self.latest.clone()
        }
    }

    fn step_back_to(&mut self, polled: &PathVersion) {
        self.latest = PathVersion {
            went_back: true,
            ..polled.clone()
        };
    }

    fn advance_to(&mut self, polled: &PathVersion) {
        let is_newer = polled.created > self.latest.created;
        self.latest = PathVersion {
            // A path without a value keeps its time, so that a stale read cannot bring an earlier version back.
            created: polled.created.max(self.latest.created),
            went_back: self.latest.went_back && !is_newer,
            ..polled.clone()
        };
    }
}

/// The version that a poll found. It fails if the store could not say.
pub fn version_from_poll(
    path: &str,
    polled: Result<Option<Reading>, ReadError>,
) -> Result<PathVersion, StoreError> {
    match polled {
        Ok(Some(reading)) => match reading.source {
            Source::KeyValue(version) => Ok(version),
            Source::NonKeyValue(_) => Ok(absent(path)),
        },
        // Another kind of mount has taken the place of the one that held the path.
        Ok(None)
        | Err(
            ReadError::NeedsData(_)
            | ReadError::Reserved(_)
            | ReadError::GivesCertificates
            | ReadError::Unusable { .. },
        ) => Ok(absent(path)),
        Err(ReadError::Store(StoreError::NotFound | StoreError::Deleted)) => Ok(absent(path)),
        Err(ReadError::Store(StoreError::Denied)) => Ok(without_value(path, DENIED)),
        Err(ReadError::Store(error)) => Err(error),
    }
}

pub(crate) fn absent(path: &str) -> PathVersion {
    without_value(path, ABSENT)
}

/// The version of a path that gave no value. The fingerprint says why.
pub fn without_value(path: &str, fingerprint: &[u8]) -> PathVersion {
    PathVersion {
        path: path.into(),
        fingerprint: fingerprint.into(),
        ..PathVersion::default()
    }
}

/// Refuses a read that gave an older version of a path than the wrapper has already heard of.
pub(crate) fn check_not_stale(read: &[PathVersion], known: &[PathVersion]) -> Result<(), Refusal> {
    for version in read {
        let is_stale = known
            .iter()
            .any(|known| known.path == version.path && is_older(version, known));
        if is_stale {
            let message = format!(
                "the store gave an older version of {} than it has before",
                version.path
            );
            return Err(Reason::StaleRead.refuse(message, Advice::CheckStandbys));
        }
    }
    Ok(())
}

/// Only a KV v2 version has a time. Any other has zero, and is never older.
fn is_older(version: &PathVersion, other: &PathVersion) -> bool {
    version.created != 0 && version.created < other.created
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// A KV v2 version by its time, or for 0 a deleted one.
    fn version(time: i64) -> PathVersion {
        let fingerprint = if time == 0 {
            ABSENT.into()
        } else {
            time.to_be_bytes().into()
        };
        PathVersion {
            created: time,
            fingerprint,
            ..PathVersion::default()
        }
    }

    /// What a wrapper is told, if it watches again each time.
    fn announced(
        held: PathVersion,
        polls: impl IntoIterator<Item = PathVersion>,
    ) -> Vec<PathVersion> {
        let mut detector = ChangeDetector::new(held);
        let mut announcements = Vec::new();
        for polled in polls {
            if detector.record_poll(&polled) {
                announcements.push(detector.latest());
                detector = ChangeDetector::new(detector.latest());
            }
        }
        announcements
    }

    #[test]
    fn one_wrong_answer_is_no_change_and_a_lasting_one_is() {
        assert_eq!(announced(version(5), [0, 5, 4, 5, 0, 5].map(version)), []);
        assert_eq!(
            announced(version(5), [0, 0, 4, 4, 0].map(version)),
            [PathVersion {
                created: 5,
                ..version(0)
            }]
        );
        assert_eq!(
            announced(version(5), [4; 9].map(version)),
            [PathVersion {
                went_back: true,
                ..version(4)
            }]
        );
        let unversioned = |content: u8| PathVersion {
            fingerprint: vec![content; 32],
            ..PathVersion::default()
        };
        assert_eq!(
            announced(unversioned(1), [2, 1, 2, 2, 1, 2].map(unversioned)),
            [unversioned(2)]
        );
    }

    #[test]
    fn a_step_back_is_announced_only_after_six_polls_in_a_row() {
        let five_older = [4; 5];
        let interrupted = [&five_older[..], &[5], &five_older].concat();
        assert_eq!(
            announced(version(5), interrupted.into_iter().map(version)),
            []
        );
        assert_eq!(announced(version(5), [4; 6].map(version)).len(), 1);
    }

    #[test]
    fn a_change_keeps_the_role_that_the_path_was_read_under() {
        let held = PathVersion {
            role: "shared".into(),
            ..version(5)
        };
        assert_eq!(announced(held, [6, 6].map(version))[0].role, "shared");
    }

    #[test]
    fn a_missing_or_denied_path_is_a_version_and_an_outage_is_not() {
        let fingerprint = |error: StoreError| {
            version_from_poll("kv/a", Err(error.into())).map(|version| version.fingerprint)
        };
        assert_eq!(fingerprint(StoreError::Deleted), Ok(ABSENT.into()));
        assert_eq!(fingerprint(StoreError::Denied), Ok(DENIED.into()));
        assert_eq!(fingerprint(StoreError::Sealed), Err(StoreError::Sealed));
    }

    #[test]
    fn only_an_older_version_of_the_same_path_is_stale() {
        let of_other_path = PathVersion {
            path: "kv/other".into(),
            ..version(4)
        };
        let known = [version(5)];
        assert!(check_not_stale(&[version(5), version(6), of_other_path], &known).is_ok());
        assert!(check_not_stale(&[version(4)], &known).is_err());
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        /// Each step is some writes, and then a few polls of a standby that lags before one of the active node.
        #[test]
        fn stale_reads_never_take_a_watcher_back_and_it_ends_on_the_last_write(
            steps in prop::collection::vec((0..4i64, prop::collection::vec(0..5i64, 0..4)), 1..12),
        ) {
            let mut now = 10;
            let mut polls = Vec::new();
            for (writes, lags) in steps {
                now += writes;
                polls.extend(lags.iter().map(|lag| now - lag).chain([now]));
            }
            let told = announced(version(10), polls.into_iter().chain([now]).map(version));
            let times = Vec::from_iter([10].into_iter().chain(told.iter().map(|version| version.created)));
            prop_assert!(times.is_sorted_by(|earlier, later| earlier < later), "{times:?}");
            prop_assert_eq!(times.last(), Some(&now));
        }
    }
}
