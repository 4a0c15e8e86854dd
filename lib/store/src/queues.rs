//! Which requests wait for which. Each kind of work and each mount has a queue of its own, and no workload or cluster
//! can fill one, so a slow database or a flood delays only those who share its cause.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use cloudtaser_protocol::{Label, Workload};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// On whose behalf a request is made.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Asker {
    Anyone,
    /// The Port's own login and its check of the registry. All else depends on these, so they wait for nothing.
    Port,
    Cluster(Label),
    Workload(Label, Workload),
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Queue {
    General,
    Logins,
    TokenRenewals,
    Revocations,
    KeyValue {
        mount: String,
    },
    /// One mount can serve several databases, so these two are by path.
    Engine {
        path: String,
    },
    /// Apart from new credentials, so that no rollout makes a lease lapse.
    LeaseRenewals {
        path: String,
    },
}

impl Queue {
    /// Requests at once.
    fn width(&self) -> usize {
        match self {
            Self::General | Self::Logins | Self::KeyValue { .. } => 64,
            Self::TokenRenewals | Self::Revocations => 32,
            Self::Engine { .. } | Self::LeaseRenewals { .. } => 8,
        }
    }

    /// The mount or path to name if it is slow.
    pub(crate) fn place(&self) -> Option<&str> {
        match self {
            Self::KeyValue { mount: place }
            | Self::Engine { path: place }
            | Self::LeaseRenewals { path: place } => Some(place),
            Self::General | Self::Logins | Self::TokenRenewals | Self::Revocations => None,
        }
    }
}

/// A share of a queue exists while a request holds it or waits for it.
#[derive(Default)]
pub(crate) struct Queues(Mutex<Shares>);

#[derive(Default)]
struct Shares {
    by_user: BTreeMap<(Queue, Asker), Weak<Semaphore>>,
    sweep_at: usize,
}

impl Queues {
    /// The request's turn lasts until the permits are dropped.
    pub(crate) async fn wait_for_turn(
        &self,
        queue: &Queue,
        asker: &Asker,
    ) -> Vec<OwnedSemaphorePermit> {
        let whole = (Asker::Anyone, queue.width());
        let of_cluster = |cluster: &Label| (Asker::Cluster(cluster.clone()), queue.width() * 3 / 4);
        // The narrowest comes first, so that those who wait for it hold nothing of the wider ones.
        let shares = match asker {
            Asker::Port => Vec::new(),
            Asker::Anyone => vec![whole],
            Asker::Cluster(cluster) => vec![of_cluster(cluster), whole],
            Asker::Workload(cluster, _) => vec![
                (asker.clone(), queue.width() / 2),
                of_cluster(cluster),
                whole,
            ],
        };
        let mut permits = Vec::new();
        for (user, width) in shares {
            // Only a closed semaphore refuses, and these are never closed.
            permits.extend(self.share(queue, user, width).acquire_owned().await);
        }
        permits
    }

    fn share(&self, queue: &Queue, user: Asker, width: usize) -> Arc<Semaphore> {
        let mut shares = self.0.lock();
        if shares.by_user.len() >= shares.sweep_at {
            shares.by_user.retain(|_, share| share.strong_count() > 0);
            shares.sweep_at = 2 * shares.by_user.len() + 64;
        }
        let entry = shares.by_user.entry((queue.clone(), user)).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let share = Arc::new(Semaphore::new(width));
            *entry = Arc::downgrade(&share);
            share
        })
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_workload_and_a_cluster_each_leave_room_for_others() {
        let queues = Queues::default();
        let take_all = |queue: &Queue, cluster: &str, workload: &str| {
            let asker = Asker::Workload(cluster.parse().unwrap(), workload.parse().unwrap());
            Vec::from_iter(std::iter::from_fn(|| {
                queues.wait_for_turn(queue, &asker).now_or_never()
            }))
        };
        let held = [
            take_all(&Queue::Logins, "prod", "shop/web"),
            take_all(&Queue::Logins, "prod", "shop/jobs"),
            take_all(&Queue::Logins, "test", "shop/web"),
            take_all(&Queue::General, "prod", "shop/web"),
        ];
        assert_eq!(held.each_ref().map(Vec::len), [32, 16, 16, 32]);
        assert!(
            queues
                .wait_for_turn(&Queue::Logins, &Asker::Port)
                .now_or_never()
                .is_some()
        );
    }
}
