//! Gives a disk back: unmounts it, closes its mapping, and only then lets it be detached. It asks nobody.

use anyhow::Result;

use crate::disk::Device;
use crate::node::Node;
use crate::request::Target;
use crate::{holds, luks, mounts};

pub fn run(node: &Node, target: &Target) -> Result<()> {
    let mut attachments = holds::all_attachments(&node.kubelet_folder)?;
    attachments.retain(|attachment| attachment.pod_uid == target.pod_uid && attachment.is_held());
    // A mount that the kubelet has stopped waiting for must not come after the unmount.
    for attachment in &attachments {
        drop(node.wait_for_turn(attachment.disk)?);
    }
    mounts::unmount(&target.path)?;
    for attachment in &attachments {
        let _turn = node.wait_for_turn(attachment.disk)?;
        close_if_unused(node, &target.pod_uid, attachment.disk)?;
    }
    tracing::info!(pod_uid = target.pod_uid, "unmounted a volume");
    Ok(())
}

/// Ends the pod's hold, unless it has the disk mounted. The caller has its turn at the disk.
pub fn close_if_unused(node: &Node, pod_uid: &str, disk: Device) -> Result<()> {
    if let Some(mapping) = close_unless_mounted(disk)? {
        let pods_folder = format!("/pods/{pod_uid}/");
        if mounts::of(mapping)?
            .iter()
            .any(|mounted| mounted.path.contains(&pods_folder))
        {
            return Ok(());
        }
    }
    // Any other pod that has it mounted has a hold of its own.
    match holds::attachment_of(&node.kubelet_folder, pod_uid, disk)? {
        Some(attachment) => attachment.let_go(),
        None => Ok(()),
    }
}

/// Returns the mapping if it stays.
pub fn close_unless_mounted(disk: Device) -> Result<Option<Device>> {
    if let Some(mapping) = disk.mapping()?
        && !mounts::of(mapping)?.is_empty()
    {
        return Ok(Some(mapping));
    }
    luks::close(disk)?;
    Ok(None)
}
