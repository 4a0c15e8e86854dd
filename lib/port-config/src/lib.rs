//! The Port's settings file. `source bootstrap` writes it, and the Port and the CLI read it.

mod own_files;
pub mod status;

use std::net::{Ipv4Addr, SocketAddr};
use std::num::{NonZeroU16, NonZeroU32};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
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
/// Together about 1 GiB, or some three million records, before the archive.
const AUDIT_MAX_MEGABYTES: u32 = 64;
const AUDIT_KEEP_FILES: u32 = 16;
const AUDIT_KEEP_DAYS: u32 = 90;
const AUDIT_CLUSTER_MEGABYTES: u32 = 1024;
/// A change is announced at the second poll that sees it, so this keeps that within 30 s.
const POLL_SECONDS: u16 = 10;
/// Half of all.
const CLUSTER_MAX_STREAMS: u32 = 16_384;
const CLUSTER_REQUESTS_PER_SECOND: u32 = 1000;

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
    cache_file: Option<PathBuf>,
    poll_seconds: Option<NonZeroU16>,
    cluster_max_streams: Option<NonZeroU32>,
    cluster_requests_per_second: Option<NonZeroU32>,
    metrics_port: Option<NonZeroU16>,
    pub store: StoreConfig,
    #[serde(skip)]
    path: PathBuf,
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

impl ClientCertificate {
    pub fn read_pem(&self, folder: &Path) -> Result<Secret> {
        let certificate = files::read_text(&folder.join(&self.certificate_file))?;
        let key = files::read_text(&folder.join(&self.key_file))?;
        Ok([certificate.as_str(), key.as_str()].join("\n").into())
    }
}

fn default_key_file() -> PathBuf {
    "port.key".into()
}

pub fn default_audit_file() -> PathBuf {
    "/var/log/cloudtaser/audit.jsonl".into()
}

/// Whether these are the settings of the Port that the systemd unit runs.
pub fn is_the_services(config_file: &Path) -> bool {
    config_file == Path::new(DEFAULT_PATH)
}

/// The key's file, also before there are settings.
pub fn key_file(config_file: &Path) -> Result<PathBuf> {
    if !files::exists(config_file)? {
        return Ok(files::folder_of(config_file).join(default_key_file()));
    }
    let config = PortConfig::load(config_file)?;
    config.check_files_differ()?;
    Ok(config.resolve(&config.key_file))
}

/// Where a Port sets aside a record of withdrawals that it cannot read.
pub fn damaged_memory_file(memory_file: &Path) -> PathBuf {
    memory_file.with_added_extension("damaged")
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
        Duration::from_secs(
            self.poll_seconds
                .map_or(POLL_SECONDS, NonZeroU16::get)
                .into(),
        )
    }

    pub fn cluster_max_streams(&self) -> u32 {
        self.cluster_max_streams
            .map_or(CLUSTER_MAX_STREAMS, NonZeroU32::get)
    }

    pub fn cluster_requests_per_second(&self) -> u32 {
        self.cluster_requests_per_second
            .map_or(CLUSTER_REQUESTS_PER_SECOND, NonZeroU32::get)
    }

    /// Only loopback, so that the EU side still opens no inbound port.
    pub fn metrics_address(&self) -> Option<SocketAddr> {
        self.metrics_port
            .map(|port| (Ipv4Addr::LOCALHOST, port.get()).into())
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

    fn state_folder(&self) -> PathBuf {
        if is_the_services(&self.path) {
            PORT.state_folder()
        } else {
            files::folder_of(&self.path).to_owned()
        }
    }

    pub fn audit(&self) -> cloudtaser_audit::Files {
        cloudtaser_audit::Files {
            path: self.resolve(&self.audit_file),
            max_bytes: u64::from(
                self.audit_max_megabytes
                    .map_or(AUDIT_MAX_MEGABYTES, NonZeroU32::get),
            ) << 20,
            keep: self
                .audit_keep_files
                .map_or(AUDIT_KEEP_FILES, NonZeroU32::get) as usize,
            retention: cloudtaser_audit::Retention {
                days: self
                    .audit_keep_days
                    .map_or(AUDIT_KEEP_DAYS, NonZeroU32::get),
                bytes_of_each_cluster: u64::from(
                    self.audit_cluster_megabytes
                        .map_or(AUDIT_CLUSTER_MEGABYTES, NonZeroU32::get),
                ) << 20,
            },
        }
    }

    /// Nothing comes from the environment, so no token, proxy or switch there can change what the Port trusts.
    pub fn store_settings(&self) -> Result<Settings> {
        let store = &self.store;
        let ca_pem = store
            .ca_file
            .as_ref()
            .map(|file| files::read_text(&self.resolve(file)))
            .transpose()?;
        let identity = store
            .client_certificate
            .as_ref()
            .map(|client| client.read_pem(files::folder_of(&self.path)));
        Ok(Settings {
            address: store.address.clone(),
            ca_pem: ca_pem.map(|pem| pem.to_string()),
            namespace: store.namespace.clone(),
            tls_server_name: store.tls_server_name.clone(),
            client_identity_pem: identity.transpose()?,
            proxy: Proxy::None,
            timeout: STORE_TIMEOUT,
        })
    }
}
