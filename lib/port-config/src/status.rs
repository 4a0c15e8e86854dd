//! What a running Port reports, and `source status` shows.

use std::path::{Path, PathBuf};

use cloudtaser_host::files::folder_of;
use cloudtaser_host::service::PORT;
use cloudtaser_protocol::{Label, PublicKey, RelayAddress};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub type Report = cloudtaser_host::report::Report<PortStatus>;

pub fn file(config_file: &Path) -> PathBuf {
    PORT.status_file(folder_of(config_file))
}

/// This is empty before the bootstrap.
#[derive(Default, Serialize, Deserialize)]
pub struct PortStatus {
    pub key: Option<PublicKey>,
    pub store: Option<StoreStatus>,
    pub relays: Vec<RelayStatus>,
    pub clusters: Vec<ClusterStatus>,
    /// The last one since the Port started.
    pub last_delivery: Option<Timestamp>,
    /// Whether a restart might help.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stuck: bool,
}

#[derive(Serialize, Deserialize)]
pub struct StoreStatus {
    pub address: String,
    pub ok: bool,
    /// How far its clock is ahead of the Port's.
    pub clock_skew_seconds: Option<i64>,
}

#[derive(Serialize, Deserialize)]
pub struct RelayStatus {
    pub address: RelayAddress,
    pub connected: bool,
    /// This is `udp`, `tcp` or `proxy` while the link is up.
    pub carrier: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct ClusterStatus {
    pub name: Label,
    pub fingerprint: String,
    pub connected: bool,
    #[serde(default)]
    pub suspended: bool,
    #[serde(default)]
    pub signing_keys_pending: bool,
    /// How far ahead the clock is of the broker that is furthest from the Port's.
    pub clock_skew_seconds: Option<i64>,
}
