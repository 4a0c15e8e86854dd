//! Who watches which path. The poller takes its rounds from this list, and the watchers wait here for what it finds.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cloudtaser_delivery::path_versions::{ChangeDetector, DENIED};
use cloudtaser_protocol::wire::PathVersion;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::pace::{Pace, Wait};
use super::poll_login::PollLogin;
use crate::callers::Identity;

#[derive(Default)]
pub struct WatchList {
    entries: Mutex<Entries>,
    /// The poller sends on this when it has polled all paths of one mount.
    polls_finished: watch::Sender<()>,
}

/// Each watcher holds its group, and each group its login. The next round drops an entry that nobody else holds.
#[derive(Default)]
struct Entries {
    paths: BTreeMap<String, WatchedPath>,
    logins: BTreeMap<Identity, Arc<PollLogin>>,
}

struct WatchedPath {
    groups: VecDeque<Arc<WatcherGroup>>,
    wait: Wait,
}

/// Each path's groups are in the order of their turns.
pub(super) type GroupsByPath = BTreeMap<String, VecDeque<Arc<WatcherGroup>>>;

pub(super) struct PollRound {
    pub paths: GroupsByPath,
    pub pace: Pace,
    pub unused_logins: Vec<Arc<PollLogin>>,
}

/// The watchers of one path that share an identity.
pub(super) struct WatcherGroup {
    pub login: Arc<PollLogin>,
    /// A group that the store has denied learns nothing from the polls of others.
    is_denied: AtomicBool,
    last_poll: Mutex<LastPoll>,
}

#[derive(Default)]
struct LastPoll {
    /// This is absent if the store could not say.
    version: Option<PathVersion>,
    /// By this number, a watcher counts each poll once.
    number: u64,
    /// A watcher waits for a second poll that sees its change.
    is_in_doubt: bool,
}

/// One watcher's interest in one path.
struct PathWatch {
    group: Arc<WatcherGroup>,
    counted_poll: u64,
    tracker: ChangeDetector,
}

impl WatchList {
    /// Waits until one of the paths has changed from its version in `held`, and returns the new versions of all.
    pub(super) async fn wait_for_change(
        &self,
        identity: &Identity,
        held: Vec<PathVersion>,
    ) -> Vec<PathVersion> {
        let mut watches: Vec<_> = held
            .into_iter()
            .map(|version| PathWatch::new(self.join_group(identity, &version), version))
            .collect();
        let mut polls_finished = self.polls_finished.subscribe();
        let mut has_changed = false;
        while !has_changed && polls_finished.changed().await.is_ok() {
            for watch in &mut watches {
                has_changed |= watch.count_last_poll();
            }
        }
        watches.iter().map(|watch| watch.tracker.latest()).collect()
    }

    /// Drops what nobody watches, and gives each due path's first turn to its next group. One that the poller cannot take
    /// now stays due.
    pub(super) fn next_round(&self, can_poll: impl Fn(&str) -> bool) -> PollRound {
        let Entries { paths, logins } = &mut *self.entries.lock();
        paths.retain(|_path, WatchedPath { groups, .. }| {
            groups.retain(|group| Arc::strong_count(group) > 1);
            !groups.is_empty()
        });
        let pace = Pace::for_paths(paths.len());
        let mut due = GroupsByPath::new();
        for (path, WatchedPath { groups, wait }) in paths {
            let is_in_doubt = groups
                .iter()
                .any(|group| group.last_poll.lock().is_in_doubt);
            if pace.is_due(wait, is_in_doubt) && can_poll(path) {
                *wait = Wait::NONE;
                groups.rotate_left(1);
                due.insert(path.clone(), groups.clone());
            }
        }
        let unused = logins.extract_if(.., |_identity, login| Arc::strong_count(login) == 1);
        PollRound {
            unused_logins: unused.map(|(_identity, login)| login).collect(),
            paths: due,
            pace,
        }
    }

    pub(super) fn wake_watchers(&self) {
        self.polls_finished.send_replace(());
    }

    fn join_group(&self, identity: &Identity, held: &PathVersion) -> Arc<WatcherGroup> {
        let identity = identity.with_ticket_role(&held.role);
        let Entries { paths, logins } = &mut *self.entries.lock();
        let login = logins
            .entry(identity)
            .or_insert_with_key(|identity| Arc::new(PollLogin::new(identity.clone())));
        let WatchedPath { groups, .. } =
            paths
                .entry(held.path.clone())
                .or_insert_with(|| WatchedPath {
                    groups: VecDeque::new(),
                    wait: Wait::of_a_new_path(),
                });
        if let Some(group) = groups.iter().find(|group| Arc::ptr_eq(&group.login, login)) {
            return group.clone();
        }
        let group = Arc::new(WatcherGroup {
            login: login.clone(),
            is_denied: AtomicBool::new(held.fingerprint == DENIED),
            last_poll: Mutex::default(),
        });
        groups.push_back(group.clone());
        group
    }
}

impl WatcherGroup {
    pub(super) fn is_denied(&self) -> bool {
        self.is_denied.load(Ordering::Relaxed)
    }

    pub(super) fn set_denied(&self, is_denied: bool) {
        self.is_denied.store(is_denied, Ordering::Relaxed);
    }

    pub(super) fn record_poll(&self, version: Option<PathVersion>) {
        let mut last_poll = self.last_poll.lock();
        last_poll.number += 1;
        last_poll.version = version;
        last_poll.is_in_doubt = false;
    }
}

impl PathWatch {
    fn new(group: Arc<WatcherGroup>, held: PathVersion) -> Self {
        let counted_poll = group.last_poll.lock().number;
        Self {
            group,
            counted_poll,
            tracker: ChangeDetector::new(held),
        }
    }

    /// Returns whether it is time to tell the wrapper of a change.
    fn count_last_poll(&mut self) -> bool {
        let mut last_poll = self.group.last_poll.lock();
        if last_poll.number == self.counted_poll {
            return false;
        }
        self.counted_poll = last_poll.number;
        let Some(version) = &last_poll.version else {
            return false;
        };
        let has_changed = self.tracker.record_poll(version);
        last_poll.is_in_doubt |= !has_changed && self.tracker.has_seen_a_change();
        has_changed
    }
}
