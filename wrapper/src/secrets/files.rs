//! Secret files. Each is a link through `..data`, so one rename changes them all.
//!
//! ```text
//! /etc/tls/tls.key -> RUN_FOLDER/..data/..secret0.tls.key      RUN_FOLDER/..data -> ..version7
//! ```

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use cloudtaser_protocol::FileMapping;
use cloudtaser_protocol::launch::SECRET_FILE_PREFIX;
use cloudtaser_protocol::wire::Delivery;
use data_encoding::BASE64_NOPAD;

use crate::Failure;

const CURRENT: &str = "..data";
const VERSION: &str = "..version";

pub struct Files {
    folder: PathBuf,
    mappings: Vec<FileMapping>,
}

impl Files {
    pub fn new(folder: &Path, mappings: &[FileMapping]) -> Result<Self, Failure> {
        let is_in_memory = || {
            folder.is_absolute()
                && rustix::fs::statfs(folder).is_ok_and(|it| it.f_type == libc::TMPFS_MAGIC)
        };
        if !(mappings.is_empty() || is_in_memory()) {
            let (folder, prefix) = (folder.display(), crate::settings::PREFIX);
            return Err(format!(
                "files are only written in memory, and {folder} is no tmpfs.\n  Check {prefix}RUN_FOLDER."
            )
            .into());
        }
        Ok(Self {
            folder: folder.into(),
            mappings: mappings.into(),
        })
    }

    /// In the order of the mappings.
    pub fn contents(&self, delivery: &Delivery) -> Result<Vec<Vec<u8>>, Failure> {
        let content = |FileMapping {
                           path,
                           field,
                           file,
                           is_base64,
                           ..
                       }: &FileMapping| {
            let value = delivery
                .variables
                .iter()
                .find(|it| it.is_file && it.name == *file);
            let value = value
                .ok_or_else(|| format!("the Port sent nothing for {file}.\n  Upgrade the Port."))?
                .expose();
            if !is_base64 {
                return Ok(value.to_vec());
            }
            let mut text = Vec::from_iter(
                value
                    .iter()
                    .copied()
                    .filter(|byte| !byte.is_ascii_whitespace()),
            );
            while text.pop_if(|last| *last == b'=').is_some() {}
            BASE64_NOPAD.decode(&text).map_err(|_| {
                format!("the field {field:?} in {path} is not base64.\n  Store it so, or take :base64 off {file}.")
            })
        };
        Ok(self
            .mappings
            .iter()
            .map(content)
            .collect::<Result<_, String>>()?)
    }

    /// All of them change, or none.
    pub fn write(&self, delivery: &Delivery) -> Result<(), Failure> {
        let contents = self.contents(delivery)?;
        if contents.is_empty() {
            return Ok(());
        }
        // The one in use stays until the next time, for a reader that is halfway through the links.
        let in_use = fs::read_link(self.folder.join(CURRENT)).unwrap_or_default();
        self.remove_versions_but(&in_use);
        let version = PathBuf::from(format!("{VERSION}{:016x}", fastrand::u64(..)));
        self.write_version(&self.folder.join(&version), contents)
            .map_err(|error| {
                self.remove_versions_but(&in_use);
                format!(
                    "cannot write the files in {}: {error}.\n  Check the container's memory limit.",
                    self.folder.display()
                )
            })?;
        self.link_all()?;
        replace_link(&self.folder.join(CURRENT), &version)?;
        // Again, since some apps reload when something changes in their files' folder.
        self.link_all()
    }

    /// The volume outlives the container.
    pub fn remove(&self) {
        if !self.mappings.is_empty() {
            self.remove_versions_but(Path::new(""));
        }
    }

    fn write_version(&self, folder: &Path, contents: Vec<Vec<u8>>) -> io::Result<()> {
        fs::create_dir(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
        for ((mapping, name), content) in self.named().zip(contents) {
            let mut file = File::options()
                .write(true)
                .create_new(true)
                .mode(0o400)
                .open(folder.join(name))?;
            file.write_all(&content)?;
            file.set_permissions(Permissions::from_mode(mapping.mode))?;
        }
        Ok(())
    }

    fn link_all(&self) -> Result<(), Failure> {
        self.named().try_for_each(|(mapping, name)| {
            replace_link(mapping.file.as_ref(), &self.folder.join(CURRENT).join(name))
        })
    }

    /// Each with the name of its content, which ends as its own does, for apps that go by the extension.
    fn named(&self) -> impl Iterator<Item = (&FileMapping, String)> {
        self.mappings.iter().zip(0..).map(|(it, number)| {
            (
                it,
                format!("{SECRET_FILE_PREFIX}{number}.{}", it.folder_and_name().1),
            )
        })
    }

    fn remove_versions_but(&self, kept: &Path) {
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            if entry
                .file_name()
                .as_encoded_bytes()
                .starts_with(VERSION.as_bytes())
                && entry.file_name() != kept
            {
                _ = fs::remove_dir_all(entry.path());
            }
        }
    }
}

fn replace_link(link: &Path, target: &Path) -> Result<(), Failure> {
    let next = link.with_file_name("..next");
    _ = fs::remove_file(&next);
    symlink(target, &next)
        .and_then(|()| fs::rename(&next, link))
        .map_err(|error| {
            format!(
                "cannot make {}: {error}.\n  Its folder must exist, and be writable.",
                link.display()
            )
            .into()
        })
}
