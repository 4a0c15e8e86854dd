//! A block device: what sysfs says of it, and reads and writes of its first and last bytes.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::{OFlags, major, minor};
use rustix::io::Errno;

use crate::header::{HEADER_BYTES, SECTOR_BYTES};
use crate::tool::memory_file;

const MAPPING_PREFIX: &str = "cloudtaser-";
const CHUNK_BYTES: usize = 1 << 20;
const SECTOR: usize = SECTOR_BYTES as usize;
/// RAID, GPT and ZFS also leave signatures this near to a disk's end.
const TAIL_BYTES: u64 = 2 << 20;
const MIN_DISK_BYTES: u64 = 2 * HEADER_BYTES;

/// Its number stays the same for as long as anything has it open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device {
    pub major: u32,
    pub minor: u32,
}

impl Device {
    pub fn from_number(number: u64) -> Self {
        Self {
            major: major(number),
            minor: minor(number),
        }
    }

    /// Takes `MAJOR:MINOR`.
    pub fn parse(text: &str) -> Option<Self> {
        let (major, minor) = text.trim().split_once(':')?;
        Some(Self {
            major: major.parse().ok()?,
            minor: minor.parse().ok()?,
        })
    }

    pub fn path(self) -> Result<String> {
        let event = self.attribute("uevent")?;
        let name = event
            .lines()
            .find_map(|line| line.strip_prefix("DEVNAME="))
            .context("the disk has no name")?;
        Ok(format!("/dev/{name}"))
    }

    pub fn bytes(self) -> Result<u64> {
        Ok(self
            .attribute("size")?
            .trim()
            .parse::<u64>()?
            .saturating_mul(512))
    }

    /// The name of the device that decrypts it. A volume's id would not do, since its clones have the same.
    pub fn mapping_name(self) -> String {
        format!("{MAPPING_PREFIX}{}-{}", self.major, self.minor)
    }

    pub fn mapping(self) -> Result<Option<Self>> {
        Ok(mappings_by_disk()?.remove(&self))
    }

    /// A sparse file in memory of the disk's size, with its first and last bytes.
    ///
    /// The tools only look at this. On the disk they would take a read error for "no signature", and could be shown another
    /// header than the one that was checked.
    pub fn copy_ends(self) -> Result<File> {
        let bytes = self.bytes()?;
        ensure!(
            bytes >= MIN_DISK_BYTES && bytes % SECTOR_BYTES == 0,
            "the disk has {bytes} bytes, and needs a multiple of 4 KiB from 32 MiB up"
        );
        // The page cache has nothing of what went through the mapping, or through another node.
        let disk = OpenOptions::new()
            .read(true)
            .custom_flags(OFlags::DIRECT.bits().cast_signed())
            .open(self.path()?)?;
        let copy = memory_file()?;
        copy.set_len(bytes)?;
        let mut space = vec![0; CHUNK_BYTES + SECTOR];
        let aligned = space.as_ptr().align_offset(SECTOR);
        let chunk = space
            .get_mut(aligned..aligned + CHUNK_BYTES)
            .context("no aligned buffer")?;
        for start in (0..HEADER_BYTES)
            .step_by(CHUNK_BYTES)
            .chain((bytes - TAIL_BYTES..bytes).step_by(CHUNK_BYTES))
        {
            disk.read_exact_at(chunk, start)
                .context("cannot read the disk, so nothing was written to it")?;
            copy.write_all_at(chunk, start)?;
        }
        Ok(copy)
    }

    /// The first sector goes last, so a header that is cut short is never taken for a whole one.
    pub fn write_header(self, header: &File) -> Result<()> {
        let mut bytes = vec![0; usize::try_from(HEADER_BYTES)?];
        header.read_exact_at(&mut bytes, 0)?;
        let (first, rest) = bytes.split_at(SECTOR);
        let disk = OpenOptions::new().write(true).open(self.path()?)?;
        for (part, start) in [(rest, SECTOR_BYTES), (first, 0)] {
            disk.write_all_at(part, start)
                .and_then(|()| disk.sync_all())
                .context("cannot write the header")?;
        }
        Ok(())
    }

    fn attribute(self, name: &str) -> Result<String> {
        fs::read_to_string(format!(
            "/sys/dev/block/{}:{}/{name}",
            self.major, self.minor
        ))
        .context("the disk is gone from the node")
    }
}

/// A mapping is found even after its disk was torn from the node.
pub fn mappings_by_disk() -> Result<BTreeMap<Device, Device>> {
    let mut mappings = BTreeMap::new();
    for device_name in device_names("dm-")? {
        let name = attribute_if_there(&device_name, "dm/name")?.unwrap_or_default();
        if let Some(disk) = name
            .strip_prefix(MAPPING_PREFIX)
            .and_then(|numbers| Device::parse(&numbers.replace('-', ":")))
            && let Some(mapping) = attribute_if_there(&device_name, "dev")?
                .as_deref()
                .and_then(Device::parse)
        {
            mappings.insert(disk, mapping);
        }
    }
    Ok(mappings)
}

pub fn device_names(prefix: &str) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir("/sys/block")? {
        names.extend(
            entry?
                .file_name()
                .into_string()
                .ok()
                .filter(|name| name.starts_with(prefix)),
        );
    }
    Ok(names)
}

/// Other programs' devices come and go while we look.
pub fn attribute_if_there(device_name: &str, attribute: &str) -> Result<Option<String>> {
    match fs::read(Path::new("/sys/block").join(device_name).join(attribute)) {
        Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).trim_end().into())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error)
            if matches!(
                Errno::from_io_error(&error),
                Some(Errno::NODEV | Errno::INVAL | Errno::NXIO)
            ) =>
        {
            Ok(None)
        }
        Err(error) => {
            Err(error).with_context(|| format!("cannot read {attribute} of {device_name}"))
        }
    }
}
