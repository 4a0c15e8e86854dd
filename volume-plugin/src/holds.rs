//! Keeps a disk attached until its file system is unmounted and its mapping is closed.
//!
//! The kubelet releases a pod's volumes in no order, so a driver could detach the disk under writes that are not flushed.
//! For each pod and disk it keeps a loop device on a file of its own. It only calls the driver once it has unmounted that
//! file, which it cannot while the loop device is open. A hold is a loop device of ours on top of that one. So it lasts
//! through the plugin's death, and not through a reboot. No data passes through either.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::Result;

use crate::disk::{Device, attribute_if_there, device_names};
use crate::tool;

/// A hold is known by this size.
const HOLD_BYTES: &str = "1536";

/// A disk that the kubelet has given to a pod.
pub struct Attachment {
    pub pod_uid: String,
    pub disk: Device,
    pub kubelets_file: PathBuf,
    kubelets_loop: String,
    holds: Vec<String>,
}

struct Loop {
    name: String,
    file: PathBuf,
    is_hold: bool,
}

pub fn all_attachments(kubelet_folder: &Path) -> Result<Vec<Attachment>> {
    let loops = all_loops()?;
    let mut attachments = Vec::new();
    for kubelets in &loops {
        let Some(kubelets_file) = under_plugins(kubelet_folder, &kubelets.file) else {
            continue;
        };
        let Some((pod_uid, disk)) = pod_and_disk_of(&kubelets_file) else {
            continue;
        };
        // The file's folder reads differently once the container that opened it is gone.
        let holds = loops
            .iter()
            .filter(|other| other.is_hold && other.file.ends_with(&kubelets.name));
        attachments.push(Attachment {
            pod_uid,
            disk,
            kubelets_file,
            kubelets_loop: kubelets.name.clone(),
            holds: holds.map(|hold| hold.name.clone()).collect(),
        });
    }
    Ok(attachments)
}

pub fn attachment_of(
    kubelet_folder: &Path,
    pod_uid: &str,
    disk: Device,
) -> Result<Option<Attachment>> {
    Ok(all_attachments(kubelet_folder)?
        .into_iter()
        .find(|attachment| attachment.pod_uid == pod_uid && attachment.disk == disk))
}

/// Returns nothing until the kubelet has got that far. It links each disk into its pod's folder, under its driver's kind.
pub fn disk_of(kubelet_folder: &Path, pod_uid: &str, persistent_volume: &str) -> Option<Device> {
    let folder = kubelet_folder
        .join("pods")
        .join(pod_uid)
        .join("volumeDevices");
    let kinds = if_there(&folder, fs::read_dir)?;
    let link = kinds
        .flatten()
        .find_map(|kind| if_there(&kind.path().join(persistent_volume), fs::read_link))?;
    device_at(&under_plugins(kubelet_folder, &link).unwrap_or(link))
}

impl Attachment {
    pub fn is_held(&self) -> bool {
        !self.holds.is_empty()
    }

    pub fn hold(&self) -> Result<()> {
        if !self.is_held() {
            tool::run(
                "losetup",
                &[
                    "--find",
                    "--read-only",
                    "--sizelimit",
                    HOLD_BYTES,
                    &format!("/dev/{}", self.kubelets_loop),
                ],
            )?;
        }
        Ok(())
    }

    pub fn let_go(&self) -> Result<()> {
        for hold in &self.holds {
            tool::run("losetup", &["--detach", &format!("/dev/{hold}")])?;
        }
        Ok(())
    }
}

fn all_loops() -> Result<Vec<Loop>> {
    let mut loops = Vec::new();
    for name in device_names("loop")? {
        if let Some(file) = attribute_if_there(&name, "loop/backing_file")? {
            let is_hold =
                attribute_if_there(&name, "loop/sizelimit")?.as_deref() == Some(HOLD_BYTES);
            loops.push(Loop {
                name,
                file: file.into(),
                is_hold,
            });
        }
    }
    Ok(loops)
}

/// The kubelet's file has the pod's UID as its name, and the disk mounted on it.
fn pod_and_disk_of(file: &Path) -> Option<(String, Device)> {
    let disk = device_at(file)?;
    Some((file.file_name()?.to_str()?.into(), disk))
}

/// The kernel and the kubelet resolve links, so their path starts elsewhere if the kubelet's folder is one.
fn under_plugins(kubelet_folder: &Path, path: &Path) -> Option<PathBuf> {
    let (_, rest) = path.to_str()?.split_once("/plugins/kubernetes.io")?;
    Some(kubelet_folder.join(format!("plugins/kubernetes.io{rest}")))
}

fn device_at(path: &Path) -> Option<Device> {
    let metadata =
        if_there(path, fs::metadata).filter(|metadata| metadata.file_type().is_block_device())?;
    Some(Device::from_number(metadata.rdev()))
}

/// The kubelet makes and removes its files at any time, so only another error is logged.
fn if_there<'a, T>(path: &'a Path, read: fn(&'a Path) -> io::Result<T>) -> Option<T> {
    match read(path) {
        Ok(found) => Some(found),
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        Err(error) => {
            tracing::debug!(?path, %error, "cannot read a file of the kubelet's");
            None
        }
    }
}
