//! No setting may have the Port write one of its files over another.

use std::fs::{self, File};
use std::io::BufReader;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cloudtaser_audit::Files;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::{PortConfig, status};

const AUDIT_FILE: &str = "audit_file";
/// The kernel follows no more in one path.
const MAX_LINKS: u32 = 40;

impl PortConfig {
    /// Before anything is written.
    pub fn check_files(&self) -> Result<()> {
        self.check_files_differ()?;
        let settings = self.path.display();
        let audit = self.audit();
        audit.check_kind().with_context(|| {
            format!(
                "{settings}: choose another audit_file than {}",
                audit.path.display()
            )
        })?;
        let cache = self.cache_file();
        ensure!(
            self.cache_file.is_none() || may_become_the_cache(&cache),
            "{settings}: cache_file is {}, which exists and is no copy of the registry. Choose another",
            cache.display()
        );
        Ok(())
    }

    pub(crate) fn check_files_differ(&self) -> Result<()> {
        let key = self.resolve(&self.key_file);
        let status = status::file(&self.path);
        let mut written = vec![
            (AUDIT_FILE, self.audit().path),
            ("cache_file", self.cache_file()),
            ("the record of withdrawals", self.memory_file()),
            (
                "the record of withdrawals",
                crate::damaged_memory_file(&self.memory_file()),
            ),
            ("the status file", status.with_added_extension("new")),
            ("the status file", status),
            ("the encrypted key", key.with_added_extension("cred")),
            ("key_file", key),
            ("the settings file", self.path.clone()),
        ];
        // These may be one file.
        let mut only_read = Vec::from_iter(
            self.store
                .ca_file
                .iter()
                .map(|file| ("store.ca_file", self.resolve(file))),
        );
        if let Some(client) = &self.store.client_certificate {
            only_read.push((
                "the client certificate",
                self.resolve(&client.certificate_file),
            ));
            only_read.push((
                "the client certificate's key",
                self.resolve(&client.key_file),
            ));
        }
        while !written.is_empty() {
            let (name, file) = written.remove(0);
            let file = real_path(&file, MAX_LINKS);
            for (other_name, other) in written.iter().chain(&only_read) {
                let other = real_path(other, MAX_LINKS);
                let collides =
                    is_same_file(&file, &other) || name == AUDIT_FILE && Files::owns(&file, &other);
                ensure!(
                    !collides,
                    "{}: {name} and {other_name} both use {}, so one would destroy the other. Give each a file of its own",
                    self.path.display(),
                    other.display()
                );
            }
        }
        Ok(())
    }
}

/// Without links and dots, also where the file or its folders do not exist yet.
fn real_path(path: &Path, links_left: u32) -> PathBuf {
    let mut real = PathBuf::new();
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let mut parts = absolute.components();
    while let Some(part) = parts.next() {
        if part == Component::ParentDir {
            real.pop();
            continue;
        }
        real.push(part);
        if links_left > 0
            && let Ok(target) = fs::read_link(&real)
        {
            real.pop();
            return real_path(&real.join(target).join(parts.as_path()), links_left - 1);
        }
    }
    real
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    one == other || identity(one).is_some_and(|one| Some(one) == identity(other))
}

fn may_become_the_cache(file: &Path) -> bool {
    #[derive(Deserialize)]
    struct Cache {
        #[serde(rename = "roster")]
        _roster: IgnoredAny,
    }

    match fs::metadata(file) {
        // The Port says so when it cannot write there.
        Err(_) => true,
        Ok(found) if !found.is_file() => false,
        Ok(found) => {
            found.len() == 0
                || File::open(file).is_ok_and(|file| {
                    serde_json::from_reader::<_, Cache>(BufReader::new(file)).is_ok()
                })
        }
    }
}
