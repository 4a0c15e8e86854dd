//! In direct mode, whether the cluster reaches the store. No wrapper waits for this: it is for people.

use std::time::Duration;

use cloudtaser_delivery::direct::check_health;
use cloudtaser_protocol::wire::DirectStore;
use cloudtaser_protocol::{Reason, Refusal};
use tokio::sync::watch;
use tokio::task::JoinSet;

const INTERVAL: Duration = Duration::from_secs(5);

pub fn follow(store: DirectStore, tasks: &mut JoinSet<()>) -> watch::Receiver<Result<(), Refusal>> {
    let (found, health) = watch::channel(Err(
        Reason::StoreUnavailable.refuse("the store has not answered yet", "")
    ));
    tasks.spawn(async move {
        while found.send(check_health(&store).await).is_ok() {
            tokio::time::sleep(INTERVAL).await;
        }
    });
    health
}
