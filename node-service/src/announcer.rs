//! Tells the broker this service's key and whether the node is set up for pulls: at the start, and after each change.

use std::fs;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use cloudtaser_docker_config::is_digest;
use cloudtaser_host::files::read_text;
use cloudtaser_protocol::node::{KUBELET_CONFIG_FILE, KUBELET_CONFIG_FOLDER, SETTINGS_HASH_FILE};
use cloudtaser_protocol::wire::Announcement;
use tokio::time::sleep;

use crate::kubelet;
use crate::service::Service;

const LOOK_EVERY: Duration = Duration::from_secs(5);
const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(250);

pub async fn run(service: &Service, folder: &Path) {
    let mut announced = None;
    let mut logged_reason = None;
    let mut retry_pause = FIRST_RETRY_PAUSE;
    loop {
        let current = read_settings(folder).unwrap_or_else(|error| {
            tracing::debug!("the kubelet has no settings for our provider: {error:#}");
            Announcement::default()
        });
        if announced.as_ref() == Some(&current) {
            sleep(LOOK_EVERY).await;
            continue;
        }
        let announcement = current.clone();
        match service.ask(|client| client.announce(announcement)).await {
            Ok(()) => {
                tracing::info!(registries = ?current.registries, "the broker knows this node service");
                service.is_announced.store(true, Ordering::Relaxed);
                announced = Some(current);
            }
            Err(refusal) => {
                if logged_reason.replace(refusal.reason()) != Some(refusal.reason()) {
                    tracing::warn!(
                        "cannot announce this node service yet: {}",
                        refusal.one_line()
                    );
                }
                sleep(retry_pause).await;
                retry_pause = (retry_pause * 2).min(LOOK_EVERY);
            }
        }
    }
}

fn read_settings(folder: &Path) -> Result<Announcement> {
    let file = folder.join(KUBELET_CONFIG_FOLDER).join(KUBELET_CONFIG_FILE);
    let registries = kubelet::registries_in(&read_text(&file)?)?;
    // Only `target validate` uses it, so the service does without one that is missing or damaged.
    let hash = read_text(&folder.join(SETTINGS_HASH_FILE)).unwrap_or_default();
    let settings_hash = Some(hash.trim()).filter(|hash| is_digest(&format!("sha256:{hash}")));
    let written = fs::metadata(file)?.modified()?.duration_since(UNIX_EPOCH)?;
    Ok(Announcement {
        registries,
        set_up_at: written.as_secs().cast_signed(),
        settings_hash: settings_hash.unwrap_or_default().into(),
    })
}
