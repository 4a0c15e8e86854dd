//! What the service's parts share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cloudtaser_client::{Client, Error};
use cloudtaser_cri::Runtime;
use cloudtaser_monitoring::{Counters, Monitored, Scrape};
use cloudtaser_net::limits::DrainTracker;
use cloudtaser_protocol::{Reason, Refusal};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use crate::patience::Patience;

/// Each takes a thread. A node has 110 pods as a rule, and a kubelet asks for one image of a pod at a time.
const MAX_REQUESTS_TO_THE_BROKER: usize = 256;

pub struct Service {
    pub client: Arc<Client>,
    pub runtime: Runtime,
    pub patience: Patience,
    pub is_announced: AtomicBool,
    pub pulls_by_result: Counters,
    pub drain: DrainTracker,
    requests: Arc<Semaphore>,
}

impl Service {
    pub fn new(client: Client, runtime: Runtime) -> Self {
        Self {
            client: Arc::new(client),
            runtime,
            patience: Patience::default(),
            is_announced: AtomicBool::new(false),
            pulls_by_result: Counters::default(),
            drain: DrainTracker::default(),
            requests: Arc::new(Semaphore::new(MAX_REQUESTS_TO_THE_BROKER)),
        }
    }

    /// The client blocks, so each request gets a thread.
    pub async fn ask<T: Send + 'static>(
        &self,
        request: impl FnOnce(&Client) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Refusal> {
        let Ok(permit) = self.requests.clone().try_acquire_owned() else {
            return Err(
                Reason::Busy.refuse("the node service is at its limit of requests at once", "")
            );
        };
        let client = self.client.clone();
        let asked = spawn_blocking(move || {
            let _permit = permit;
            request(&client)
        });
        match asked.await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(Error::Refused { refusal, .. })) => Err(refusal),
            Ok(Err(error)) => Err(error
                .reason()
                .refuse(error, "See: cloudtaser-cli target validate")),
            Err(_) => Err(Reason::NodeServiceNotReady.refuse("the node service is stopping", "")),
        }
    }
}

impl Monitored for Service {
    const PREFIX: &str = "cloudtaser_node";

    fn is_ready(&self) -> bool {
        self.is_announced.load(Ordering::Relaxed)
    }

    fn measure(&self, scrape: &mut Scrape) {
        scrape.add(
            "pulls",
            "The kubelet's requests for pods that have a stand-in for a pull secret",
            self.pulls_by_result.clone(),
        );
    }
}
