//! What the plugin's parts share.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cloudtaser_client::Client;
use parking_lot::{Condvar, Mutex};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::disk::Device;

/// Each takes a thread. A node has 110 pods as a rule, and the kubelet makes one call at a time for each volume.
const MAX_JOBS: u32 = 256;
/// Work on one disk can take two copies of its header and a `mkfs`, some 60 MB.
const MAX_DISKS_AT_ONCE: usize = 6;
/// The kubelet gives up on a call after two minutes, and then calls again.
const TURN_TIMEOUT: Duration = Duration::from_secs(60);
/// This is within the pod's grace period.
const STOP_TIMEOUT: Duration = Duration::from_secs(25);

pub struct Node {
    pub client: Client,
    pub kubelet_folder: PathBuf,
    jobs: Arc<Semaphore>,
    busy_disks: Mutex<BTreeSet<Device>>,
    turn_ended: Condvar,
}

/// Nothing else works on the disk until this is dropped.
pub struct Turn<'a> {
    node: &'a Node,
    disk: Device,
}

impl Node {
    pub fn new(client: Client, kubelet_folder: PathBuf) -> Self {
        Self {
            client,
            kubelet_folder,
            jobs: Arc::new(Semaphore::new(MAX_JOBS as usize)),
            busy_disks: Mutex::default(),
            turn_ended: Condvar::new(),
        }
    }

    /// The job gets a thread, and runs to its end even if the kubelet stops waiting for it.
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        job: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self
            .jobs
            .clone()
            .try_acquire_owned()
            .context("the volume plugin is at its limit of requests at once")?;
        let node = self.clone();
        let running = spawn_blocking(move || {
            let _permit = permit;
            job(&node)
        });
        running.await?
    }

    pub async fn finish_work(&self) {
        if timeout(STOP_TIMEOUT, self.jobs.acquire_many(MAX_JOBS))
            .await
            .is_err()
        {
            tracing::warn!("work on a disk is cut short, and the next plugin takes it up");
        }
    }

    pub fn wait_for_turn(&self, disk: Device) -> Result<Turn<'_>> {
        self.turn_before(disk, Instant::now() + TURN_TIMEOUT)
    }

    pub fn turn_if_free(&self, disk: Device) -> Result<Turn<'_>> {
        self.turn_before(disk, Instant::now())
    }

    fn turn_before(&self, disk: Device, deadline: Instant) -> Result<Turn<'_>> {
        let mut busy = self.busy_disks.lock();
        while busy.contains(&disk) || busy.len() >= MAX_DISKS_AT_ONCE {
            let waited = self.turn_ended.wait_until(&mut busy, deadline);
            ensure!(
                !waited.timed_out(),
                "earlier work on this node's disks has not ended yet"
            );
        }
        busy.insert(disk);
        Ok(Turn { node: self, disk })
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.node.busy_disks.lock().remove(&self.disk);
        self.node.turn_ended.notify_all();
    }
}
