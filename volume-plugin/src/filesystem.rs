//! Makes, recognises and grows a file system, through the stock tools.

use std::fs::File;

use anyhow::{Context, Result};
use cloudtaser_protocol::volume::{Filesystem, VolumeId};

use crate::disk::Device;
use crate::tool;

/// blkid's exit statuses.
const NOTHING_FOUND: i32 = 2;
const SEVERAL_FOUND: i32 = 8;

pub struct Signature {
    pub kind: String,
    pub uuid: String,
}

/// A read error also gives nothing. So only a copy in memory can be shown to be blank by this.
pub fn signature_in(path: &str) -> Result<Option<Signature>> {
    let ran = tool::attempt("blkid", &["--probe", "--output=export", path])?;
    let fields = match ran.status {
        Some(NOTHING_FOUND) => return Ok(None),
        Some(SEVERAL_FOUND) => String::new(),
        _ => ran.output()?,
    };
    let field = |name: &str| fields.lines().find_map(|line| line.strip_prefix(name));
    Ok(Some(Signature {
        kind: field("TYPE=")
            .or(field("PTTYPE="))
            .unwrap_or("of more than one format")
            .into(),
        uuid: field("UUID=").unwrap_or_default().into(),
    }))
}

pub fn kind_on(mapping: Device) -> Result<Filesystem> {
    let signature = signature_in(&mapping.path()?)?;
    signature.and_then(|signature| signature.kind.parse().ok()).context("it decrypts to no ext4 or XFS, and nothing was written. Check the disk, or restore a snapshot")
}

/// It is on the disk when this returns. Its UUID is the volume's id, which later shows that a key belongs to this disk.
pub fn make(mapping: Device, filesystem: Filesystem, id: &VolumeId) -> Result<()> {
    let path = mapping.path()?;
    match filesystem {
        // As the kubelet does, it reserves no blocks for root.
        Filesystem::Ext4 => tool::run(
            "mke2fs",
            &[
                "-q",
                "-F",
                "-t",
                "ext4",
                "-m",
                "0",
                "-E",
                "nodiscard",
                "-U",
                id.as_str(),
                &path,
            ],
        )?,
        Filesystem::Xfs => tool::run(
            "mkfs.xfs",
            &["-q", "-f", "-K", "-m", &format!("uuid={id}"), &path],
        )?,
    };
    Ok(File::open(path)?.sync_all()?)
}

/// It does nothing to one that fills its mapping.
pub fn grow(mapping: Device, mount_point: &str) -> Result<()> {
    match kind_on(mapping)? {
        Filesystem::Ext4 => tool::run("resize2fs", &[&mapping.path()?]).map(drop),
        Filesystem::Xfs => tool::run("xfs_growfs", &["-d", mount_point]).map(drop),
    }
}
