//! A folder of secret files, laid out and replaced as the kubelet does it, since apps watch and copy them by that.
//!
//! ```text
//! /etc/tls/tls.key -> ..data/tls.key      /etc/tls/..data -> ..2026_01_31_12_00_00.1234567890
//! ```
//!
//! The wrapper writes each folder through its own mount of it, in the run folder, since the app's may be read-only.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tracing::debug;

use super::file::{Tree, Writer};
use crate::failure::Failure;

/// The link to the version that is in use.
pub const CURRENT_LINK: &str = "..data";
/// Each link is made under this name and then renamed, so that the app never finds it missing.
const TEMPORARY_LINK: &str = "..data_tmp";
const VERSION_PREFIX: &str = "..2";

/// A new set of one folder's files.
pub struct Version<'a> {
    /// The folder, as the app knows it.
    path: &'a str,
    own_mount: PathBuf,
    name: String,
    tree: Tree,
    writer: Writer,
    is_of_a_stand_in: bool,
}

/// All of the folders change, or none.
pub fn replace_all(versions: &[Version<'_>]) -> Result<(), Failure> {
    let outcome = write_and_put_in_use(versions);
    // Deleting the old version is what wakes an app that watches a file with inotify. After a failure, the version
    // that is not in use is the new one.
    for version in versions {
        let in_use = fs::read_link(version.own_mount.join(CURRENT_LINK)).ok();
        remove_versions(&version.own_mount, in_use.as_deref());
    }
    outcome
}

impl<'a> Version<'a> {
    pub fn new(
        path: &'a str,
        own_mount: PathBuf,
        tree: Tree,
        writer: Writer,
        is_of_a_stand_in: bool,
    ) -> Self {
        Self {
            path,
            own_mount,
            name: new_version_name(),
            tree,
            writer,
            is_of_a_stand_in,
        }
    }

    fn write(&self) -> io::Result<()> {
        let version_folder = self.own_mount.join(&self.name);
        self.writer.make_folder(&version_folder)?;
        self.writer.write_tree(&version_folder, &self.tree)
    }

    fn put_in_use(&self) -> Result<(), Failure> {
        let own_mount = &self.own_mount;
        self.set_link(&own_mount.join(CURRENT_LINK), self.name.as_ref())?;
        let is_mounted = device_and_inode(self.path.as_ref()) == device_and_inode(own_mount);
        let top_names =
            BTreeSet::from_iter(self.tree.keys().filter_map(|name| name.split('/').next()));
        for name in top_names {
            let link = own_mount.join(name);
            // The container has another mount there, which the kubelet would leave alone too.
            if self.is_of_a_stand_in && link.exists() && !link.is_symlink() {
                continue;
            }
            self.set_link(&link, &Path::new(CURRENT_LINK).join(name))?;
            // Outside a pod nobody has mounted the folder, so the app's path needs a link of its own.
            if !is_mounted && !self.is_of_a_stand_in {
                self.set_link(&Path::new(self.path).join(name), &own_mount.join(name))?;
            }
        }
        remove_links_to_lost_keys(own_mount).map_err(Failure::new)
    }

    fn set_link(&self, link: &Path, target: &Path) -> Result<(), Failure> {
        if fs::read_link(link).is_ok_and(|present| present == target) {
            return Ok(());
        }
        self.replace_link(link, target).map_err(|error| {
            let file = Path::new(self.path).join(link.file_name().unwrap_or_default());
            Failure::with_next_step(
                format!("cannot make {}: {error}", file.display()),
                "Its folder must exist and be writable, and it must be no folder itself.",
            )
        })
    }

    fn replace_link(&self, link: &Path, target: &Path) -> io::Result<()> {
        let temporary = link.with_file_name(TEMPORARY_LINK);
        // An earlier attempt may have left one. If that cannot be removed, the next call fails.
        _ = fs::remove_file(&temporary);
        symlink(target, &temporary)?;
        self.writer.set_group(&temporary);
        fs::rename(&temporary, link)
    }
}

/// No version is put in use before all are written.
fn write_and_put_in_use(versions: &[Version<'_>]) -> Result<(), Failure> {
    for version in versions {
        version
            .write()
            .map_err(|error| not_written(version.path, &error))?;
    }
    for version in versions {
        version.put_in_use()?;
    }
    Ok(())
}

pub fn not_written(path: &str, error: &io::Error) -> Failure {
    let next_step = if error.kind() == io::ErrorKind::ResourceBusy {
        "Another process has the file open. Find out what that is on the node, and start the container again."
    } else {
        "Check the container's memory limit."
    };
    Failure::with_next_step(
        format!("cannot write the files of {path}: {error}"),
        next_step,
    )
}

fn remove_links_to_lost_keys(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let target = Path::new(CURRENT_LINK).join(entry.file_name());
        let is_our_link = fs::read_link(entry.path()).is_ok_and(|present| present == target);
        if is_our_link && fs::symlink_metadata(folder.join(target)).is_err() {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

fn device_and_inode(folder: &Path) -> Option<(u64, u64)> {
    let metadata = fs::metadata(folder).ok()?;
    Some((metadata.dev(), metadata.ino()))
}

fn new_version_name() -> String {
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let time = now.trim_end_matches('Z').replace(['-', 'T', ':'], "_");
    format!("..{time}.{}", fastrand::u32(..))
}

pub fn remove_versions(folder: &Path, except: Option<&Path>) {
    let entries = match fs::read_dir(folder) {
        Ok(entries) => entries,
        Err(error) => {
            debug!(?folder, %error, "a folder's old secret files could not be listed");
            return;
        }
    };
    for entry in entries.flatten() {
        let name = entry.file_name();
        let is_version = name.as_bytes().starts_with(VERSION_PREFIX.as_bytes());
        if is_version
            && except != Some(Path::new(&name))
            && let Err(error) = fs::remove_dir_all(entry.path())
        {
            debug!(?folder, %error, "old secret files could not be removed");
        }
    }
}
