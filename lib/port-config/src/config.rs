//! The settings, their defaults, and the files that they name.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::{NonZeroU16, NonZeroU32};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use cloudtaser_audit::{LogFiles, Retention};
use cloudtaser_host::service::PORT;
use cloudtaser_host::{files, keys};
use cloudtaser_protocol::{Secret, SecretKey};
use cloudtaser_store::{Proxy, Settings};
use serde::{Deserialize, Serialize};

pub const DEFAULT_PATH: &str = "/etc/cloudtaser/port.toml";
pub const PATH_VARIABLE: &str = "CLOUDTASER_PORT_CONFIG";
const VERSION: u32 = 1;
const CACHE_FILE: &str = "registry-cache.json";
const MEMORY_FILE: &str = "withdrawals.json";
const AUDIT_HEAD_FILE: &str = "audit-head.json";

/// These two together keep about 1 GiB, or some 1.6 million records, before the archive.
const DEFAULT_AUDIT_MAX_MEGABYTES: u32 = 64;
const DEFAULT_AUDIT_KEEP_FILES: u32 = 16;
const DEFAULT_AUDIT_KEEP_DAYS: u32 = 90;
const DEFAULT_AUDIT_CLUSTER_MEGABYTES: u32 = 1024;
/// The Port announces a change at the second poll that sees it, so this keeps that within 30 s.
const DEFAULT_POLL_SECONDS: u16 = 10;
/// This is half of the streams that a Port serves.
const DEFAULT_CLUSTER_MAX_STREAMS: u32 = 16_384;
const DEFAULT_CLUSTER_REQUESTS_PER_SECOND: u32 = 1000;

/// The store is beside the Port, so a request that takes longer than this is stuck.
const STORE_TIMEOUT: Duration = Duration::from_secs(10);

/// Relative paths start at the folder of the settings file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PortConfig {
    version: u32,
    #[serde(default = "default_key_file")]
    pub key_file: PathBuf,
    #[serde(default = "default_audit_file")]
    pub audit_file: PathBuf,
    audit_max_megabytes: Option<NonZeroU32>,
    audit_keep_files: Option<NonZeroU32>,
    audit_keep_days: Option<NonZeroU32>,
    audit_cluster_megabytes: Option<NonZeroU32>,
    pub(crate) cache_file: Option<PathBuf>,
    poll_seconds: Option<NonZeroU16>,
    cluster_max_streams: Option<NonZeroU32>,
    cluster_requests_per_second: Option<NonZeroU32>,
    metrics_port: Option<NonZeroU16>,
    /// A token of the cluster that this Port runs in, which it then does not serve.
    pub host_cluster_token_file: Option<PathBuf>,
    pub store: StoreConfig,
    /// The settings file itself.
    #[serde(skip)]
    pub(crate) path: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StoreConfig {
    pub address: String,
    pub ca_file: Option<PathBuf>,
    pub namespace: Option<String>,
    pub tls_server_name: Option<String>,
    pub client_certificate: Option<ClientCertificate>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClientCertificate {
    pub certificate_file: PathBuf,
    pub key_file: PathBuf,
}

impl PortConfig {
    pub fn new(path: &Path, store: StoreConfig) -> Self {
        Self {
            version: VERSION,
            key_file: default_key_file(),
            audit_file: default_audit_file(),
            audit_max_megabytes: None,
            audit_keep_files: None,
            audit_keep_days: None,
            audit_cluster_megabytes: None,
            cache_file: None,
            poll_seconds: None,
            metrics_port: None,
            host_cluster_token_file: None,
            cluster_max_streams: None,
            cluster_requests_per_second: None,
            store,
            path: path.to_owned(),
        }
    }

    pub fn load(path: &Path) -> Result<Self> {
        Ok(Self {
            path: path.to_owned(),
            ..files::read_toml(path, VERSION)?
        })
    }

    pub fn save(&self) -> Result<()> {
        files::write_public(&self.path, &toml::to_string(self)?)
    }

    pub fn resolve(&self, file: &Path) -> PathBuf {
        files::folder_of(&self.path).join(file)
    }

    pub fn read_key(&self) -> Result<SecretKey> {
        keys::read(&self.resolve(&self.key_file))
    }

    pub fn poll_interval(&self) -> Duration {
        let seconds = match self.poll_seconds {
            Some(seconds) => seconds.get(),
            None => DEFAULT_POLL_SECONDS,
        };
        Duration::from_secs(seconds.into())
    }

    pub fn cluster_max_streams(&self) -> u32 {
        given_or(self.cluster_max_streams, DEFAULT_CLUSTER_MAX_STREAMS)
    }

    pub fn cluster_requests_per_second(&self) -> u32 {
        given_or(
            self.cluster_requests_per_second,
            DEFAULT_CLUSTER_REQUESTS_PER_SECOND,
        )
    }

    /// The address is always on loopback, so that the EU side still opens no inbound port.
    pub fn metrics_address(&self) -> Option<SocketAddr> {
        let port = self.metrics_port?.get();
        Some(SocketAddr::from((Ipv4Addr::LOCALHOST, port)))
    }

    pub fn cache_file(&self) -> PathBuf {
        match &self.cache_file {
            Some(given) => self.resolve(given),
            None => self.state_folder().join(CACHE_FILE),
        }
    }

    /// What the Port remembers as withdrawn. No setting moves it, so none can make the Port forget.
    pub fn memory_file(&self) -> PathBuf {
        self.state_folder().join(MEMORY_FILE)
    }

    pub fn audit(&self) -> LogFiles {
        let file_megabytes = given_or(self.audit_max_megabytes, DEFAULT_AUDIT_MAX_MEGABYTES);
        let cluster_megabytes = given_or(
            self.audit_cluster_megabytes,
            DEFAULT_AUDIT_CLUSTER_MEGABYTES,
        );
        LogFiles {
            path: self.resolve(&self.audit_file),
            head_file: self.state_folder().join(AUDIT_HEAD_FILE),
            max_bytes: bytes_in(file_megabytes),
            keep: given_or(self.audit_keep_files, DEFAULT_AUDIT_KEEP_FILES) as usize,
            retention: Retention {
                days: given_or(self.audit_keep_days, DEFAULT_AUDIT_KEEP_DAYS),
                bytes_of_each_cluster: bytes_in(cluster_megabytes),
            },
        }
    }

    /// Nothing comes from the environment, so no token, proxy or switch there can change what the Port trusts.
    pub fn store_settings(&self) -> Result<Settings> {
        let store = &self.store;
        let ca_pem = match &store.ca_file {
            Some(file) => Some(files::read_text(&self.resolve(file))?.to_string()),
            None => None,
        };
        let client_identity_pem = match &store.client_certificate {
            Some(client) => Some(client.read_pem(files::folder_of(&self.path))?),
            None => None,
        };
        Ok(Settings {
            address: store.address.clone(),
            ca_pem,
            namespace: store.namespace.clone(),
            tls_server_name: store.tls_server_name.clone(),
            client_identity_pem,
            proxy: Proxy::None,
            timeout: STORE_TIMEOUT,
        })
    }

    fn state_folder(&self) -> PathBuf {
        if is_service_config(&self.path) {
            PORT.state_folder()
        } else {
            files::folder_of(&self.path).to_owned()
        }
    }
}

impl ClientCertificate {
    /// Returns the certificate and its key together. Relative paths start at `folder`.
    pub fn read_pem(&self, folder: &Path) -> Result<Secret> {
        let certificate = files::read_text(&folder.join(&self.certificate_file))?;
        let key = files::read_text(&folder.join(&self.key_file))?;
        Ok([certificate.as_str(), key.as_str()].join("\n").into())
    }
}

/// Whether these are the settings of the Port that the systemd unit runs.
pub fn is_service_config(config_file: &Path) -> bool {
    config_file == Path::new(DEFAULT_PATH)
}

/// Where a Port sets aside a record of withdrawals that it cannot read.
pub fn damaged_memory_file(memory_file: &Path) -> PathBuf {
    memory_file.with_added_extension("damaged")
}

pub fn default_audit_file() -> PathBuf {
    "/var/log/cloudtaser/audit.jsonl".into()
}

pub(crate) fn default_key_file() -> PathBuf {
    "port.key".into()
}

fn given_or(setting: Option<NonZeroU32>, default: u32) -> u32 {
    match setting {
        Some(given) => given.get(),
        None => default,
    }
}

fn bytes_in(megabytes: u32) -> u64 {
    u64::from(megabytes) << 20
}
