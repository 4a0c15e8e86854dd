//! Where the broker is and who asks, and reading the two files that prove it.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use cloudtaser_protocol::wire::vouch_request::Asker;
use cloudtaser_protocol::{PublicKey, RoleName, Secret, text};

use crate::error::{ConfigFile, LocalError};

/// A pod token takes about 1 KiB.
const MAX_FILE_BYTES: u64 = 16 * 1024;

/// The kubelet replaces both files in place, so the client reads them afresh for each request.
pub struct Config {
    /// As `HOST:PORT`.
    pub broker: String,
    pub cluster_key_file: PathBuf,
    pub token_file: PathBuf,
    /// The name of the asking container in its pod.
    pub container: String,
    pub asker: Asker,
    /// Without one, the workload's default role is used.
    pub role: Option<RoleName>,
    /// In direct mode, one of the allowed stores. If it is empty, the first of them is used.
    pub store_address: String,
}

impl Config {
    pub fn read_cluster_key(&self) -> Result<PublicKey, LocalError> {
        let unusable = |error| LocalError::UnusableFile {
            file: ConfigFile::ClusterKey,
            path: self.cluster_key_file.clone(),
            error,
        };
        let key = read_small_file(&self.cluster_key_file).map_err(unusable)?;
        key.parse::<PublicKey>()
            .map_err(|error| unusable(io::Error::other(error)))
    }

    pub(crate) fn read_pod_token(&self) -> Result<Secret, LocalError> {
        let unusable = |error| LocalError::UnusableFile {
            file: ConfigFile::PodToken,
            path: self.token_file.clone(),
            error,
        };
        let token = read_small_file(&self.token_file).map_err(unusable)?;
        Ok(text::without_spaces(&token).as_bytes().to_vec().into())
    }
}

fn read_small_file(path: &Path) -> io::Result<String> {
    let contents = io::read_to_string(File::open(path)?.take(MAX_FILE_BYTES + 1))?;
    if contents.len() as u64 > MAX_FILE_BYTES {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    Ok(contents)
}
