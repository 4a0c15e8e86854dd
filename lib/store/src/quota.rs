//! Living within the store's rate limit, which counts a Port and all its pods as one client.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

/// For so long after a 429, other requests make way for the Port's own.
const SCARCE_FOR: Duration = Duration::from_secs(10);
/// Covers the gap between two requests of one check of the registry.
const LINGER: Duration = Duration::from_millis(30);
/// A quota on the registry's mount alone must not stop every other request.
const LONGEST_YIELD: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Quota(Mutex<State>);

#[derive(Default)]
struct State {
    reached_at: Option<Instant>,
    own_requests: usize,
    own_ended_at: Option<Instant>,
}

/// One of the Port's own requests is under way until this is dropped.
pub(crate) struct Precedence<'a>(&'a Quota);

impl Quota {
    pub(crate) fn take_precedence(&self) -> Precedence<'_> {
        self.0.lock().own_requests += 1;
        Precedence(self)
    }

    /// Otherwise a rollout would use up each second's quota, the registry would go stale, and every delivery stop.
    pub(crate) async fn make_way(&self) {
        let started = Instant::now();
        while self.is_reserved() && started.elapsed() < LONGEST_YIELD {
            sleep(LINGER).await;
        }
    }

    /// After a 429. The store counts in fixed intervals, of a second by default, and only says when the next starts if
    /// it is set up to.
    pub(crate) async fn pause(&self, has_precedence: bool) {
        self.0.lock().reached_at = Some(Instant::now());
        let milliseconds = if has_precedence {
            100
        } else {
            fastrand::u64(200..800)
        };
        sleep(Duration::from_millis(milliseconds)).await;
    }

    fn is_reserved(&self) -> bool {
        let state = self.0.lock();
        let is_scarce = state.reached_at.is_some_and(|at| at.elapsed() < SCARCE_FOR);
        let has_just_ended = state.own_ended_at.is_some_and(|at| at.elapsed() < LINGER);
        is_scarce && (state.own_requests > 0 || has_just_ended)
    }
}

impl Drop for Precedence<'_> {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.own_requests -= 1;
        state.own_ended_at = Some(Instant::now());
    }
}
