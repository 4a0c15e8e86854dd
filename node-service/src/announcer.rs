//! Tells the broker this service's key and whether the node is set up for pulls: at the start, and after each change.

use std::fs;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use cloudtaser_protocol::node::{KUBELET_CONFIG_FILE, KUBELET_CONFIG_FOLDER};
use cloudtaser_protocol::wire::Announcement;
use tokio::time::sleep;

use crate::kubelet;
use crate::service::Service;

const LOOK_EVERY: Duration = Duration::from_secs(5);
const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(250);

pub async fn run(service: &Service, folder: &Path) {
    let settings_file = folder.join(KUBELET_CONFIG_FOLDER).join(KUBELET_CONFIG_FILE);
    let mut announced = None;
    let mut logged_reason = None;
    let mut retry_pause = FIRST_RETRY_PAUSE;
    loop {
        let current = read_settings(&settings_file).unwrap_or_else(|error| {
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

fn read_settings(file: &Path) -> Result<Announcement> {
    let registries = kubelet::registries_in(&cloudtaser_host::files::read_text(file)?)?;
    let written = fs::metadata(file)?.modified()?.duration_since(UNIX_EPOCH)?;
    Ok(Announcement {
        registries,
        set_up_at: written.as_secs().cast_signed(),
    })
}
