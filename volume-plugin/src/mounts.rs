//! Mounts and unmounts a mapping, and finds where it is mounted.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use cloudtaser_protocol::volume::Filesystem;
use rustix::fs::syncfs;
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};

use crate::disk::Device;

pub struct Mounted {
    pub device: Device,
    pub path: String,
}

pub fn all() -> Result<Vec<Mounted>> {
    let table = fs::read("/proc/self/mountinfo").context("cannot read the mounts")?;
    Ok(String::from_utf8_lossy(&table)
        .lines()
        .filter_map(parse)
        .collect())
}

pub fn of(device: Device) -> Result<Vec<Mounted>> {
    Ok(all()?
        .into_iter()
        .filter(|mounted| mounted.device == device)
        .collect())
}

pub fn is_mounted(target: &Path) -> Result<bool> {
    Ok(all()?
        .iter()
        .any(|mounted| Path::new(&mounted.path) == target))
}

/// It is writable even for a `readOnly` volume, whose mounts in the containers the kubelet makes read-only. `resize2fs`
/// works through the first mount that it finds, and would fail on a read-only one.
pub fn mount(mapping: Device, filesystem: Filesystem, target: &Path) -> Result<()> {
    fs::create_dir_all(target)?;
    // A clone has its source's UUID, and may be on the same node.
    let options = (filesystem == Filesystem::Xfs).then_some(c"nouuid");
    rustix::mount::mount(
        mapping.path()?,
        target,
        filesystem.name(),
        MountFlags::NODEV,
        options,
    )
    .map_err(|error| {
        anyhow!(
            "the kernel does not mount its {}: {error}. See the node's dmesg",
            filesystem.name()
        )
    })
}

pub fn unmount(target: &Path) -> Result<()> {
    // An unmount only flushes if it is the last, and some container may have a copy of the mount.
    if is_mounted(target)?
        && let Err(error) = File::open(target).and_then(|folder| Ok(syncfs(folder)?))
    {
        tracing::warn!(?target, "cannot flush a volume: {error}");
    }
    // A tool that another thread is just starting has our descriptors for a moment, so the kubelet may have to ask again.
    match rustix::mount::unmount(target, UnmountFlags::NOFOLLOW) {
        Ok(()) | Err(Errno::INVAL | Errno::NOENT) => {}
        Err(error) => return Err(error).context("cannot unmount it"),
    }
    // This also ends those copies.
    match fs::remove_dir(target) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(error).context("cannot remove its mount point")
        }
        _ => Ok(()),
    }
}

/// Of the kernel's escapes, only a space could be in the kubelet's folder.
fn parse(line: &str) -> Option<Mounted> {
    let [_, _, device, _, path, ..] = Vec::from_iter(line.split(' '))[..] else {
        return None;
    };
    Some(Mounted {
        device: Device::parse(device)?,
        path: path.replace(r"\040", " "),
    })
}
