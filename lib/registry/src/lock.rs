//! One administrator's command at a time. Roles have no check-and-set, so of two grants that read, add and write at
//! once, one would be lost.

use std::time::Duration;

use cloudtaser_store::StoreError;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout_at};

use crate::{Registry, RegistryError};

const RECORD: &str = "locks/admin";
/// A command that was killed blocks the next one for no longer than this.
const HELD_FOR: Duration = Duration::from_secs(30);
/// Work that takes longer is dropped, so that none goes on after the lock has lapsed, and is then started again.
const WORK_TIME: Duration = Duration::from_secs(25);
const LONGEST_WAIT: Duration = Duration::from_secs(300);
const QUIET_WAIT: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum LockError {
    #[error(
        "other commands, or the store's slowness, have held this one up for five minutes. Run it again"
    )]
    Late,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Lock {
    until: Option<Timestamp>,
}

impl Registry<'_> {
    /// See [`with_lock`].
    pub async fn locked<T, E>(
        &self,
        on_wait: fn(),
        work: impl AsyncFn() -> Result<T, E>,
    ) -> Result<T, E>
    where
        E: From<RegistryError> + From<LockError>,
    {
        let take = async |held_for: Duration| {
            let take = |lock: &mut Lock| {
                let now = self.store.now();
                // A time far ahead comes from a wrong clock, and must not block others for that long.
                if lock
                    .until
                    .is_some_and(|until| now < until && until < now + 2 * held_for)
                {
                    return None;
                }
                Some(*lock.until.insert(now + held_for))
            };
            Ok(self.update_or_replace(RECORD, take).await?)
        };
        let release = async |mine: Timestamp| {
            let release = |lock: &mut Lock| lock.until.take_if(|until| *until == mine);
            match self.update(RECORD, release).await {
                Err(RegistryError::Store(error)) => Err(error),
                _ => Ok(()),
            }
        };
        with_lock(take, release, on_wait, work).await
    }
}

/// Runs `work`, which must be safe to stop and repeat, while holding a lock. `take` tries once to get that for a time.
/// `on_wait` is called if it is not to be had at once.
pub async fn with_lock<L, T, E: From<LockError>>(
    take: impl AsyncFn(Duration) -> Result<Option<L>, E>,
    release: impl AsyncFn(L) -> Result<(), StoreError>,
    on_wait: fn(),
    work: impl AsyncFn() -> Result<T, E>,
) -> Result<T, E> {
    let started = Instant::now();
    let mut has_told = false;
    while started.elapsed() < LONGEST_WAIT {
        let deadline = Instant::now() + WORK_TIME;
        if let Some(lock) = take(HELD_FOR).await? {
            let outcome = timeout_at(deadline, work()).await;
            // If this fails, the lock lapses by itself, and the work's own outcome matters more.
            _ = release(lock).await;
            if let Ok(outcome) = outcome {
                return outcome;
            }
        } else if !has_told && started.elapsed() > QUIET_WAIT {
            has_told = true;
            on_wait();
        }
        sleep(Duration::from_millis(fastrand::u64(
            20..if has_told { 1000 } else { 200 },
        )))
        .await;
    }
    Err(LockError::Late.into())
}
