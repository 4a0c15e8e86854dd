//! What has lately made requests fail while the store itself served, for the Port's status.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const REMEMBERED_FOR: Duration = Duration::from_secs(30);
const MAX_REMEMBERED: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trouble {
    /// A request gave up waiting for the quota.
    RateLimited,
    /// This mount or path did not answer in time.
    Slow(String),
}

#[derive(Default)]
pub(crate) struct Troubles(Mutex<BTreeMap<Trouble, Instant>>);

impl Troubles {
    pub(crate) fn note(&self, trouble: Trouble) {
        let mut all = self.0.lock();
        if all.len() < MAX_REMEMBERED || all.contains_key(&trouble) {
            all.insert(trouble, Instant::now());
        }
    }

    pub(crate) fn recent(&self) -> Vec<Trouble> {
        let mut all = self.0.lock();
        all.retain(|_, at| at.elapsed() < REMEMBERED_FOR);
        all.keys().cloned().collect()
    }
}
