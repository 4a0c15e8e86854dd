//! Lets orders into the kernel one at a time, and turns away those that would be carried out too late.

use std::time::Duration;

use cloudtaser_control::Refused;
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::timeout;

/// The operator waits 12 s for an answer. An order that outwaited it would be carried out for nobody while its wrapper
/// asks again, and on a node that is short of CPU such orders would keep every later one waiting too.
const MAX_WAIT: Duration = Duration::from_secs(4);

#[derive(Default)]
pub struct Turns(Mutex<()>);

impl Turns {
    /// The turn lasts until the guard is dropped.
    pub async fn take(&self) -> Result<MutexGuard<'_, ()>, Refused> {
        timeout(MAX_WAIT, self.0.lock()).await.map_err(|_| {
            let why = "the agent is busy with other containers. \
                       If that lasts, raise ebpf.resources.requests.cpu";
            Refused::NotReady(why.into())
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokio::task::JoinSet;
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_crowd_of_slow_orders_is_answered_in_time_and_leaves_no_backlog() {
        let turns = Arc::new(Turns::default());
        let started = Instant::now();
        let mut orders = JoinSet::new();
        for _ in 0..20 {
            let turns = turns.clone();
            orders.spawn(async move {
                let _turn = turns.take().await?;
                sleep(Duration::from_millis(1500)).await;
                Ok::<(), Refused>(())
            });
        }
        let outcomes = orders.join_all().await;

        assert_eq!(outcomes.iter().filter(|outcome| outcome.is_ok()).count(), 3);
        assert_eq!(started.elapsed(), Duration::from_millis(4500));
        assert!(turns.take().await.is_ok());
    }
}
