//! One administrator's command at a time. Roles and policies have no check-and-set, so of two grants that read,
//! add and write at once, one would be lost.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::{Registry, RegistryError};

const RECORD: &str = "locks/admin";
/// A command that was killed blocks the next one for no longer than this.
const HELD_FOR: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(50);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Lock {
    until: Option<Timestamp>,
}

impl Registry<'_> {
    pub async fn locked<T>(&self, work: impl Future<Output = T>) -> Result<T, RegistryError> {
        let give_up = Instant::now() + 2 * HELD_FOR;
        let mine = loop {
            let now = Timestamp::now();
            let wanted = Lock {
                until: Some(now + HELD_FOR),
            };
            let take = |lock: &mut Lock| {
                // A time far ahead comes from a wrong clock, and must not block others for that long.
                let held = lock
                    .until
                    .is_some_and(|until| now < until && until < now + 2 * HELD_FOR);
                (!held).then(|| *lock = wanted.clone())
            };
            if self.update(RECORD, take).await?.is_some() {
                break wanted;
            }
            if Instant::now() > give_up {
                return Err(RegistryError::Contended);
            }
            sleep(POLL).await;
        };
        let outcome = work.await;
        // If this fails, the lock lapses by itself, and the work's own outcome matters more.
        _ = self
            .update(RECORD, |lock: &mut Lock| {
                lock.until.take_if(|until| Some(*until) == mine.until)
            })
            .await;
        Ok(outcome)
    }
}
