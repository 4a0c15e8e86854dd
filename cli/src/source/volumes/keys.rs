//! `source volumes rewrap` and `destroy-key`

use anyhow::{Context, Result, ensure};
use cloudtaser_host::output::counted;
use cloudtaser_host::{note, say};
use cloudtaser_protocol::text::printable;
use cloudtaser_protocol::transit::{TransitKey, version_of};
use cloudtaser_protocol::volume::VolumeId;
use cloudtaser_registry::{VolumeRecord, VolumeState};

use crate::concurrently::concurrently;
use crate::confirm::confirmed;
use crate::progress;
use crate::source::access::Session;
use crate::source::host::Host;

pub async fn rewrap(host: &Host, session: &Session, key: &TransitKey) -> Result<()> {
    let Session { store, token, .. } = session;
    let latest = store
        .transit_key(token, key)
        .await?
        .with_context(|| format!("{key} does not exist"))?
        .latest_version;
    let mut volumes = session.registry().volumes().await?;
    volumes.retain(|_, record| {
        record.key_path == key.to_string() && record.state != VolumeState::Destroyed
    });
    let behind = Vec::from_iter(
        volumes
            .iter()
            .filter(|(_, record)| version_of(&record.wrapped_key) != Some(latest)),
    );
    let bar = progress::bar("Rewrapping", behind.len());
    concurrently(&behind, async |(id, before)| {
        let rewrapped = store
            .rewrap(token, key, &id.context(), &before.wrapped_key)
            .await
            .with_context(|| format!("cannot rewrap the key of the volume {id}"))?;
        let replace = |record: &mut VolumeRecord| {
            // It may have been destroyed meanwhile.
            if record.wrapped_key == before.wrapped_key {
                record.wrapped_key.clone_from(&rewrapped);
            }
        };
        session.registry().update_volume(id, replace).await?;
        bar.inc(1);
        anyhow::Ok(())
    })
    .await?;
    drop(bar);
    say!(
        "Rewrapped {} of {} under version {latest} of {key}.",
        behind.len(),
        counted(volumes.len(), "volume")
    );
    if volumes
        .values()
        .any(|record| record.header_key_version != Some(latest))
    {
        say!(
            "Each disk takes that at its next mount, as ON DISK shows in: {}",
            host.command("volumes list")
        );
    }
    Ok(())
}

pub async fn destroy(host: &Host, session: &Session, id: &VolumeId, yes: bool) -> Result<()> {
    let registry = session.registry();
    let record = registry.volume(id).await?;
    ensure!(
        record.state != VolumeState::Unknown,
        "the EU has no record of the volume {id}. See: {}",
        host.command("volumes list")
    );
    note!(
        "No pod will ever mount the volume {id} again, nor a clone or a snapshot of it. These claims have held it:"
    );
    for ((cluster, name), claim) in registry.claims().await? {
        if claim.volume.as_ref() == Some(id) {
            note!("  {cluster} {name}");
        }
    }
    ensure!(
        yes || confirmed("destroy its key")?,
        "nothing was destroyed. To go ahead without being asked, pass --yes"
    );
    registry.destroy_volume_key(id).await?;
    say!(
        "Destroyed. Where the volume is mounted, it stays open until its pod ends.\n\
         Its disk, its snapshots and the store's backups still have the key, wrapped by {}. Whoever may decrypt with that \
         in the store can open them by hand, until its present versions are trimmed.",
        printable(&record.key_path)
    );
    Ok(())
}
