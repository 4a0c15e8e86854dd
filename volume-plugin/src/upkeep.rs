//! Grows each mounted volume with its disk, and releases what an attempt that was cut short has left. It asks nobody.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::disk::{Device, mappings_by_disk};
use crate::header::HEADER_BYTES;
use crate::holds::{self, Attachment};
use crate::luks::{self, Content};
use crate::node::Node;
use crate::{filesystem, leftovers, mounts, release};

const LOOK_EVERY: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_secs(60);

/// By pod and disk. A new plugin has none, and so finishes what its predecessor had begun.
type Attempts = BTreeMap<(String, Device), Attempt>;

struct Attempt {
    disk_bytes: u64,
    retry_at: Option<Instant>,
}

impl Attempt {
    fn is_due_again(&self, disk_bytes: u64, now: Instant) -> bool {
        disk_bytes != self.disk_bytes || self.retry_at.is_some_and(|retry_at| now >= retry_at)
    }
}

/// It never returns.
pub async fn run(node: &Arc<Node>) {
    let attempts = Arc::new(Mutex::new(Attempts::new()));
    loop {
        let attempts = attempts.clone();
        if let Err(error) = node
            .run(move |node| look_at_all(node, &mut attempts.lock()))
            .await
        {
            tracing::warn!("cannot look at the node's disks: {error:#}");
        }
        sleep(LOOK_EVERY).await;
    }
}

fn look_at_all(node: &Node, attempts: &mut Attempts) -> Result<()> {
    let mut held = holds::all_attachments(&node.kubelet_folder)?;
    held.retain(Attachment::is_held);
    let mut earlier = std::mem::take(attempts);
    for Attachment { pod_uid, disk, .. } in held {
        let disk_bytes = disk.bytes().unwrap_or_else(|error| {
            tracing::debug!(pod_uid, error = ?format!("{error:#}"), "cannot read a disk's size");
            0
        });
        let key = (pod_uid, disk);
        if let Some(attempt) = earlier.remove(&key)
            && !attempt.is_due_again(disk_bytes, Instant::now())
        {
            attempts.insert(key, attempt);
            continue;
        }
        let Ok(_turn) = node.turn_if_free(disk) else {
            tracing::debug!(
                pod_uid = key.0,
                "a disk is being worked on, so its upkeep waits"
            );
            continue;
        };
        let mut retry_at = None;
        if let Err(error) = release::close_if_unused(node, &key.0, disk).and_then(|()| grow(disk)) {
            tracing::warn!(pod_uid = key.0, error = ?format!("{error:#}"), "cannot grow or release a volume");
            retry_at = Some(Instant::now() + RETRY_AFTER);
        }
        attempts.insert(
            key,
            Attempt {
                disk_bytes,
                retry_at,
            },
        );
    }
    close_stray_mappings(node)?;
    leftovers::remove(&node.kubelet_folder)
}

/// Someone may have taken a hold away, as `losetup --detach-all` does.
fn close_stray_mappings(node: &Node) -> Result<()> {
    let mappings = mappings_by_disk()?;
    if mappings.is_empty() {
        return Ok(());
    }
    let mounts = mounts::all()?;
    for (disk, mapping) in mappings {
        if mounts.iter().all(|mounted| mounted.device != mapping)
            && let Ok(_turn) = node.turn_if_free(disk)
        {
            release::close_unless_mounted(disk)?;
        }
    }
    Ok(())
}

/// It leaves alone a disk that is not mounted. The caller has its turn at the disk.
pub fn grow(disk: Device) -> Result<()> {
    let Some(mapping) = disk.mapping()? else {
        return Ok(());
    };
    let Some(mounted) = mounts::of(mapping)?.pop() else {
        return Ok(());
    };
    let bytes = disk.bytes()?;
    if mapping.bytes()?.saturating_add(HEADER_BYTES) < bytes {
        let Content::Header(header) = luks::inspect(disk)? else {
            bail!("its disk does not show its header");
        };
        header.grow_mapping(disk)?;
        tracing::info!(mount = mounted.path, bytes, "growing a volume");
    }
    filesystem::grow(mapping, &mounted.path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_is_looked_at_again_when_it_grows_or_a_failure_is_due_for_a_retry() {
        let start = Instant::now();
        let succeeded = Attempt {
            disk_bytes: 1,
            retry_at: None,
        };
        assert!(!succeeded.is_due_again(1, start + RETRY_AFTER));
        assert!(succeeded.is_due_again(2, start));

        let failed = Attempt {
            disk_bytes: 1,
            retry_at: Some(start + RETRY_AFTER),
        };
        assert!(!failed.is_due_again(1, start));
        assert!(failed.is_due_again(1, start + RETRY_AFTER));
        assert!(failed.is_due_again(2, start));
    }
}
