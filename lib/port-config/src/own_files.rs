//! Checks that no setting has the Port write one of its files over another.

use std::fs::{self, File};
use std::io::BufReader;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cloudtaser_audit::LogFiles;
use cloudtaser_host::files;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::config::{PortConfig, damaged_memory_file, default_key_file};
use crate::status;

/// The kernel follows no more links than this in one path.
const MAX_LINKS: u32 = 40;

/// The file that the key commands may write. This also works before there are settings.
pub fn key_file(config_file: &Path) -> Result<PathBuf> {
    if !files::exists(config_file)? {
        return Ok(files::folder_of(config_file).join(default_key_file()));
    }
    let config = PortConfig::load(config_file)?;
    config.check_files_differ()?;
    Ok(config.resolve(&config.key_file))
}

impl PortConfig {
    /// Call this before anything is written.
    pub fn check_files(&self) -> Result<()> {
        self.check_files_differ()?;
        let settings = self.path.display();
        let audit = self.audit();
        audit.check_kind().with_context(|| {
            let log = audit.path.display();
            format!("{settings}: choose another audit_file than {log}")
        })?;
        let cache = self.cache_file();
        ensure!(
            self.cache_file.is_none() || may_become_the_cache(&cache),
            "{settings}: cache_file is {}, which exists and is no copy of the registry. Choose another",
            cache.display()
        );
        Ok(())
    }

    /// Compares each file that is written with every other file. Those that are only read may be one file.
    fn check_files_differ(&self) -> Result<()> {
        let written = self.written_files();
        let only_read = self.files_only_read();
        for (position, file) in written.iter().enumerate() {
            let later = written.iter().skip(position + 1);
            for other in later.chain(&only_read) {
                ensure!(
                    !file.would_destroy(other),
                    "{}: {} and {} both use {}, so one would destroy the other. Give each a file of its own",
                    self.path.display(),
                    file.name,
                    other.name,
                    other.real_path.display()
                );
            }
        }
        Ok(())
    }

    /// The audit log is first, so that its full files and its archive are compared with all the others.
    fn written_files(&self) -> [UsedFile; 10] {
        let key = self.resolve(&self.key_file);
        let memory = self.memory_file();
        let status = status::file(&self.path);
        [
            UsedFile::audit_log(&self.audit().path),
            UsedFile::new("the note of the last audit record", &self.audit().head_file),
            UsedFile::new("cache_file", &self.cache_file()),
            UsedFile::new("the record of withdrawals", &memory),
            UsedFile::new("the record of withdrawals", &damaged_memory_file(&memory)),
            UsedFile::new("the status file", &status.with_added_extension("new")),
            UsedFile::new("the status file", &status),
            UsedFile::new("the encrypted key", &key.with_added_extension("cred")),
            UsedFile::new("key_file", &key),
            UsedFile::new("the settings file", &self.path),
        ]
    }

    fn files_only_read(&self) -> Vec<UsedFile> {
        let mut files = Vec::new();
        if let Some(ca_file) = &self.store.ca_file {
            files.push(UsedFile::new("store.ca_file", &self.resolve(ca_file)));
        }
        if let Some(token_file) = &self.host_cluster_token_file {
            files.push(UsedFile::new(
                "host_cluster_token_file",
                &self.resolve(token_file),
            ));
        }
        if let Some(client) = &self.store.client_certificate {
            let certificate = self.resolve(&client.certificate_file);
            files.push(UsedFile::new("the client certificate", &certificate));
            let key = self.resolve(&client.key_file);
            files.push(UsedFile::new("the client certificate's key", &key));
        }
        files
    }
}

struct UsedFile {
    /// What an error calls it.
    name: &'static str,
    real_path: PathBuf,
    is_audit_log: bool,
}

impl UsedFile {
    fn new(name: &'static str, path: &Path) -> Self {
        Self {
            name,
            real_path: real_path(path, MAX_LINKS),
            is_audit_log: false,
        }
    }

    fn audit_log(path: &Path) -> Self {
        Self {
            is_audit_log: true,
            ..Self::new("audit_file", path)
        }
    }

    fn would_destroy(&self, other: &Self) -> bool {
        if is_same_file(&self.real_path, &other.real_path) {
            return true;
        }
        self.is_audit_log && LogFiles::owns(&self.real_path, &other.real_path)
    }
}

/// Resolves links and dots, even where the file or its folders do not exist yet.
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

/// Two different paths can be hard links to one file.
fn is_same_file(one: &Path, other: &Path) -> bool {
    if one == other {
        return true;
    }
    match (fs::metadata(one), fs::metadata(other)) {
        (Ok(one), Ok(other)) => one.dev() == other.dev() && one.ino() == other.ino(),
        _ => false,
    }
}

fn may_become_the_cache(path: &Path) -> bool {
    #[derive(Deserialize)]
    struct Cache {
        #[serde(rename = "roster")]
        _roster: IgnoredAny,
    }

    // There is nothing to destroy, and the Port says so when it cannot write there.
    let Ok(metadata) = fs::metadata(path) else {
        return true;
    };
    if !metadata.is_file() {
        return false;
    }
    if metadata.len() == 0 {
        return true;
    }
    let Ok(file) = File::open(path) else {
        return false;
    };
    serde_json::from_reader::<_, Cache>(BufReader::new(file)).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::StoreConfig;

    fn check(change: impl FnOnce(&mut PortConfig)) -> Result<()> {
        let store = StoreConfig {
            address: "https://store.example".into(),
            ca_file: None,
            namespace: None,
            tls_server_name: None,
            client_certificate: None,
        };
        let mut config = PortConfig::new(Path::new("/nonexistent/port.toml"), store);
        config.audit_file = "audit.jsonl".into();
        change(&mut config);
        config.check_files_differ()
    }

    #[test]
    fn no_file_may_be_another_in_any_spelling_or_one_that_the_audit_log_will_take() {
        assert!(check(|config| config.key_file = "other.key".into()).is_ok());
        for taken in [
            "sub/../port.toml",
            "withdrawals.json",
            "audit.jsonl.000001",
            "audit-archive/key",
        ] {
            assert!(
                check(|config| config.key_file = taken.into()).is_err(),
                "{taken}"
            );
            assert!(
                check(|config| config.store.ca_file = Some(taken.into())).is_err(),
                "{taken}"
            );
        }
    }
}
