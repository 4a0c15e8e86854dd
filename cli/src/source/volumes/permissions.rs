//! `source volumes allow-format` and `restore-header`: each lets a node write to one claim's disk, once.

use anyhow::{Context, Result, bail, ensure};
use cloudtaser_host::say;
use cloudtaser_protocol::volume::VolumeId;
use cloudtaser_registry::{ClaimRecord, HeaderRestore, VolumeState};

use super::Claim;
use crate::source::access::Session;
use crate::source::host::Host;

const NEXT_TRY: &str = "The kubelet tries a waiting pod again within about two minutes.";

pub async fn allow_format(
    host: &Host,
    session: &Session,
    claim: &Claim,
    replaces_a_volume: bool,
) -> Result<()> {
    let Claim {
        cluster,
        name,
        cancel,
    } = claim;
    host.known_cluster(session, cluster).await?;
    let allow = |record: &mut ClaimRecord| {
        if let Some(id) = &record.volume
            && !cancel
            && !replaces_a_volume
        {
            bail!(
                "{name} has held the volume {id}, and a disk with data can read as blank, so nothing was allowed.\n  \
                 If the claim was made anew, for another disk, add --replaces-a-volume"
            );
        }
        record.may_format = !cancel;
        Ok(())
    };
    session
        .registry()
        .update_claim(cluster, name, allow)
        .await??;
    if *cancel {
        say!(
            "Taken back. If a node has used it already, the volume is in: {}",
            host.command("volumes list")
        );
    } else {
        say!(
            "The disk of {name} in {cluster} is formatted once, if it has no signature and that claim has never been mounted. {NEXT_TRY}"
        );
    }
    Ok(())
}

pub async fn restore_header(
    host: &Host,
    session: &Session,
    claim: &Claim,
    volume: Option<VolumeId>,
) -> Result<()> {
    let Claim {
        cluster,
        name,
        cancel,
    } = claim;
    let registry = session.registry();
    host.known_cluster(session, cluster).await?;
    if *cancel {
        registry
            .update_claim(cluster, name, |record| record.restore = None)
            .await?;
        say!("No header is written for {name}.");
        return Ok(());
    }
    let see_list = host.command("volumes list");
    let held = registry.claim(cluster, name).await?.volume;
    let id = volume.or(held).with_context(|| format!("{name} has never been mounted in {cluster}. Name its volume with --volume, from: {see_list}"))?;
    let state = registry.volume(&id).await?.state;
    ensure!(
        state != VolumeState::Unknown,
        "the EU has no record of the volume {id}. See: {see_list}"
    );
    ensure!(
        state != VolumeState::Destroyed,
        "the key of the volume {id} was destroyed"
    );
    let restore = HeaderRestore {
        volume: id.clone(),
        is_used: false,
    };
    registry
        .update_claim(cluster, name, |record| {
            record.restore = Some(restore.clone())
        })
        .await?;
    say!(
        "The next mount of {name} writes its header anew, if its disk decrypts to the volume {id}. No other pod may have it mounted. {NEXT_TRY}"
    );
    Ok(())
}
