//! The polling schedule. It polls each watched KV path once at its pace, however many pods watch it. The watchers'
//! identities take turns, so one that has lost its right finds out too.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use cloudtaser_delivery::path_versions::{DENIED, without_value};
use cloudtaser_protocol::wire::PathVersion;
use futures::stream::FuturesUnordered;
use futures::{StreamExt, stream};
use tokio::sync::watch;
use tokio::time::sleep;

use super::poll_login::PollLogin;
use super::watch_list::{GroupsByPath, WatchList, WatcherGroup};

/// This is a quarter of a mount's queue, so that starts keep the rest.
const CONCURRENT_POLLS: usize = 16;

/// What the schedule needs of the store.
pub trait VersionReader {
    /// The poller skips a round that begins while this is false.
    fn is_ready(&self) -> bool;

    fn mount_of(&self, path: &str) -> String;

    /// Returns nothing if the store cannot say. A denial is a version with the fingerprint [`DENIED`].
    async fn read_version(&self, login: &PollLogin, path: &str) -> Option<PathVersion>;
}

pub struct Poller<R> {
    reader: R,
    watch_list: Arc<WatchList>,
    interval: watch::Sender<Duration>,
}

impl<R: VersionReader> Poller<R> {
    pub fn new(reader: R, watch_list: Arc<WatchList>, interval: Duration) -> Self {
        Self {
            reader,
            watch_list,
            interval: watch::Sender::new(interval),
        }
    }

    /// This also starts a round at once.
    pub fn set_interval(&self, interval: Duration) {
        self.interval.send_replace(interval);
    }

    pub async fn keep_polling(&self) {
        let mut interval = self.interval.subscribe();
        let mut polls = FuturesUnordered::new();
        let mut logouts = FuturesUnordered::new();
        // Each mount is polled by itself, so a slow one misses some rounds and delays no other.
        let mut busy_mounts = BTreeSet::new();
        loop {
            let is_ready = self.reader.is_ready();
            if !is_ready {
                tracing::debug!("skipped a round of polls, since the registry's copy is stale");
            }
            if !busy_mounts.is_empty() {
                tracing::debug!(
                    ?busy_mounts,
                    "these mounts miss a round, since their last one still runs"
                );
            }
            let round = self
                .watch_list
                .next_round(|path| is_ready && !busy_mounts.contains(&self.reader.mount_of(path)));
            for (mount, paths) in self.split_by_mount(round.paths) {
                busy_mounts.insert(mount.clone());
                polls.push(self.poll_mount(mount, paths));
            }
            logouts.push(log_out_all(round.unused_logins));

            let mut pause = pin!(sleep(
                round.pace.between_rounds(*interval.borrow_and_update())
            ));
            loop {
                tokio::select! {
                    Some(mount) = polls.next() => {
                        busy_mounts.remove(&mount);
                    }
                    Some(()) = logouts.next() => {}
                    () = &mut pause => break,
                    _ = interval.changed() => break,
                }
            }
        }
    }

    fn split_by_mount(&self, paths: GroupsByPath) -> BTreeMap<String, GroupsByPath> {
        let mut by_mount = BTreeMap::<String, GroupsByPath>::new();
        for (path, groups) in paths {
            let mount = self.reader.mount_of(&path);
            by_mount.entry(mount).or_default().insert(path, groups);
        }
        by_mount
    }

    /// Returns `mount` when all its paths have been polled.
    async fn poll_mount(&self, mount: String, paths: GroupsByPath) -> String {
        stream::iter(paths)
            .for_each_concurrent(CONCURRENT_POLLS, |(path, groups)| {
                self.poll_path(path, groups)
            })
            .await;
        self.watch_list.wake_watchers();
        mount
    }

    /// The first group that the store does not deny polls for all. A denied group asks again only when its turn comes.
    async fn poll_path(&self, path: String, groups: VecDeque<Arc<WatcherGroup>>) {
        let mut is_polled = false;
        let mut shared_version = None;
        for (position, group) in groups.iter().enumerate() {
            let is_its_turn = position == 0;
            if !is_polled && (is_its_turn || !group.is_denied()) {
                let version = self.reader.read_version(&group.login, &path).await;
                if let Some(version) = &version {
                    group.set_denied(version.fingerprint == DENIED);
                }
                if !group.is_denied() {
                    is_polled = true;
                    shared_version = version;
                }
            }
            if group.is_denied() {
                group.record_poll(Some(without_value(&path, DENIED)));
            } else {
                group.record_poll(shared_version.clone());
            }
        }
    }
}

async fn log_out_all(logins: Vec<Arc<PollLogin>>) {
    stream::iter(&logins)
        .for_each_concurrent(CONCURRENT_POLLS, |login| login.log_out())
        .await;
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use futures::future::join_all;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use tokio::time::{Instant, timeout};

    use super::*;
    use crate::callers::Identity;

    const INTERVAL: Duration = Duration::from_secs(10);
    const OLD: &[u8] = b"the old version";
    const NEW: &[u8] = b"the new version";

    /// Every path has the version [`NEW`]. The mount `slow` takes 25 s to answer.
    struct FakeStore {
        started: Instant,
        is_ready: Cell<bool>,
        denied_accounts: RefCell<BTreeSet<String>>,
        polls: RefCell<Vec<Poll>>,
    }

    struct Poll {
        second: u64,
        account: String,
        path: String,
    }

    impl VersionReader for FakeStore {
        fn is_ready(&self) -> bool {
            self.is_ready.get()
        }

        fn mount_of(&self, path: &str) -> String {
            path.split('/').next().unwrap().into()
        }

        async fn read_version(&self, login: &PollLogin, path: &str) -> Option<PathVersion> {
            let account = login.identity.workload.service_account();
            self.polls.borrow_mut().push(Poll {
                second: self.started.elapsed().as_secs(),
                account: account.into(),
                path: path.into(),
            });
            if self.mount_of(path) == "slow" {
                sleep(Duration::from_secs(25)).await;
            }
            let is_denied = self.denied_accounts.borrow().contains(account);
            Some(without_value(path, if is_denied { DENIED } else { NEW }))
        }
    }

    impl Poller<FakeStore> {
        fn fake() -> Self {
            let store = FakeStore {
                started: Instant::now(),
                is_ready: Cell::new(true),
                denied_accounts: RefCell::default(),
                polls: RefCell::default(),
            };
            Self::new(store, Arc::default(), INTERVAL)
        }

        /// Returns the fingerprint that the watcher is told of, if it is told within `seconds`.
        async fn watch(
            &self,
            account: &str,
            path: &str,
            held: &[u8],
            seconds: u64,
        ) -> Option<Vec<u8>> {
            let identity = Identity::example(&format!("shop/{account}"));
            let held = vec![without_value(path, held)];
            let change = self.watch_list.wait_for_change(&identity, held);
            let versions = timeout(Duration::from_secs(seconds), change).await.ok()?;
            Some(versions[0].fingerprint.clone())
        }

        /// Polls until `watchers` ends. They join before the first round.
        async fn poll_during<T>(&self, watchers: impl Future<Output = T>) -> T {
            tokio::select! {
                biased;
                outcome = watchers => outcome,
                () = self.keep_polling() => unreachable!(),
            }
        }

        fn seconds_of_polls(&self, path: &str) -> Vec<u64> {
            let polls = self.reader.polls.borrow();
            let of_path = polls.iter().filter(|poll| poll.path == path);
            of_path.map(|poll| poll.second).collect()
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_path_is_polled_once_in_an_interval_and_its_watchers_take_turns() {
        let poller = Poller::fake();
        let watchers = ["a", "a", "b", "c"].map(|account| poller.watch(account, "kv/x", NEW, 35));
        let told = poller.poll_during(join_all(watchers)).await;
        assert_eq!(told, [None, None, None, None]);
        assert_eq!(poller.seconds_of_polls("kv/x"), [0, 10, 20, 30]);
        let polls = poller.reader.polls.borrow();
        let accounts: Vec<_> = polls.iter().map(|poll| &poll.account).collect();
        assert_eq!(accounts, ["b", "c", "a", "b"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_change_is_told_at_the_second_poll_and_then_the_path_is_dropped() {
        let poller = Poller::fake();
        let watch_and_leave = async {
            let told = poller.watch("a", "kv/x", OLD, 11).await;
            sleep(5 * INTERVAL).await;
            told
        };
        assert_eq!(poller.poll_during(watch_and_leave).await.unwrap(), NEW);
        assert_eq!(poller.seconds_of_polls("kv/x"), [0, 10]);
    }

    #[tokio::test(start_paused = true)]
    async fn many_paths_are_polled_evenly_and_less_often_and_a_change_is_told_within_30_s() {
        fastrand::seed(1);
        let poller = Poller::fake();
        let paths = Vec::from_iter((0..2100).map(|number| format!("kv/{number}")));
        let (changed, steady) = paths.split_at(100);
        let told = join_all(changed.iter().map(|path| poller.watch("a", path, OLD, 27)));
        let waiting = join_all(steady.iter().map(|path| poller.watch("a", path, NEW, 74)));
        let (told, _) = poller
            .poll_during(async { tokio::join!(told, waiting) })
            .await;
        assert!(told.iter().all(|told| told.as_deref() == Some(NEW)));

        let seconds = poller.seconds_of_polls("kv/2000");
        assert_eq!(seconds[1] - seconds[0], 25);
        let polls = poller.reader.polls.borrow();
        for second in 0..74 {
            let count = polls.iter().filter(|poll| poll.second == second).count();
            assert!((40..130).contains(&count), "{count} at {second} s");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_mount_misses_rounds_and_delays_no_other() {
        let poller = Poller::fake();
        let watchers = ["slow/x", "kv/x"].map(|path| poller.watch("a", path, NEW, 45));
        poller.poll_during(join_all(watchers)).await;
        assert_eq!(poller.seconds_of_polls("slow/x"), [0, 30]);
        assert_eq!(poller.seconds_of_polls("kv/x"), [0, 10, 20, 30, 40]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_new_interval_holds_at_once_and_a_stale_registry_stops_the_polls() {
        let poller = Poller::fake();
        let changes = async {
            sleep(Duration::from_secs(3)).await;
            poller.set_interval(Duration::from_secs(2));
            sleep(Duration::from_secs(5)).await;
            poller.reader.is_ready.set(false);
        };
        let watcher = poller.watch("a", "kv/x", NEW, 30);
        poller
            .poll_during(async { tokio::join!(watcher, changes) })
            .await;
        assert_eq!(poller.seconds_of_polls("kv/x"), [0, 3, 5, 7]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_watcher_that_has_lost_its_right_finds_out_although_others_poll_too() {
        let poller = Poller::fake();
        poller
            .reader
            .denied_accounts
            .borrow_mut()
            .insert("a".into());
        let watchers = ["a", "b", "c"].map(|account| poller.watch(account, "kv/x", NEW, 45));
        let told = poller.poll_during(join_all(watchers)).await;
        assert_eq!(told, [Some(DENIED.to_vec()), None, None]);
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(32) })]

        #[test]
        fn denied_watchers_neither_learn_of_a_change_nor_hide_it(denied in prop::collection::vec(any::<bool>(), 1..8)) {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
            let told = runtime.block_on(async {
                let poller = Poller::fake();
                let accounts: Vec<_> = (0..denied.len()).map(|number| format!("a{number}")).collect();
                let mut watchers = Vec::new();
                for (account, is_denied) in accounts.iter().zip(&denied) {
                    if *is_denied {
                        poller.reader.denied_accounts.borrow_mut().insert(account.clone());
                        watchers.push(poller.watch(account, "kv/x", DENIED, 200));
                    } else {
                        watchers.push(poller.watch(account, "kv/x", OLD, 11));
                    }
                }
                poller.poll_during(join_all(watchers)).await
            });
            for (told, is_denied) in told.iter().zip(denied) {
                prop_assert_eq!(told.as_deref(), if is_denied { None } else { Some(NEW) });
            }
        }
    }
}
