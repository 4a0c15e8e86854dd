//! Finishes a teardown that the kubelet has forgotten.
//!
//! The kubelet removes a pod's link to a disk, and then unmounts its own file, which a hold delays. If it restarts between
//! the two, it never comes back to that mount, and never lets the driver detach the disk from this node.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};
use cloudtaser_host::files;
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};

use crate::holds::Attachment;

/// It has a link to each file of the kubelet's that we have held.
const FOLDER: &str = "plugins/shield.cloudtaser.io";

/// This comes before the hold.
pub fn note(kubelet_folder: &Path, attachment: &Attachment) -> Result<()> {
    let folder = kubelet_folder.join(FOLDER);
    fs::create_dir_all(&folder)?;
    let link = folder.join(format!(
        "{}-{}",
        attachment.pod_uid,
        attachment.disk.mapping_name()
    ));
    match symlink(&attachment.kubelets_file, link) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => {
            Err(error).context("cannot write to the kubelet's folder")
        }
        _ => Ok(()),
    }
}

pub fn remove(kubelet_folder: &Path) -> Result<()> {
    let folder = kubelet_folder.join(FOLDER);
    if !files::exists(&folder)? {
        return Ok(());
    }
    for link in fs::read_dir(folder)? {
        let link = link?.path();
        let file = fs::read_link(&link)?;
        let pod_uid = file.file_name().unwrap_or_default();
        if files::exists(&kubelet_folder.join("pods").join(pod_uid))? {
            continue;
        }
        match unmount(&file, UnmountFlags::NOFOLLOW) {
            Ok(()) => tracing::info!(?file, "unmounted a disk that the kubelet had forgotten"),
            Err(Errno::INVAL | Errno::NOENT) => {}
            // It is still held.
            Err(Errno::BUSY) => continue,
            Err(error) => {
                return Err(error).with_context(|| format!("cannot unmount {}", file.display()));
            }
        }
        files::remove(&file)?;
        files::remove(&link)?;
    }
    Ok(())
}
