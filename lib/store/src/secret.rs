//! Reading a workload's secret: from a KV v1 or v2 mount, or from an engine that mints one.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use cloudtaser_protocol::REGISTRY_MOUNT;
use jiff::Timestamp;
use parking_lot::Mutex;
use reqwest::Method;
use serde::Deserialize;

use crate::client::Request;
use crate::queues::Queue;
use crate::{ReadFrom, Reading, SecretReply, Store, StoreError, Token};

/// The paths to read, by the kind of their mount.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    All,
    KeyValue,
    Dynamic,
}

const MOUNT_CACHE_LIFETIME: Duration = Duration::from_secs(60);
/// The types of the store's own mounts. In a child namespace each starts with `ns_`.
const MACHINERY: [&str; 4] = ["system", "token", "identity", "cubbyhole"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    /// Ends in '/'.
    pub path: String,
    pub kind: MountKind,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MountKind {
    Kv1,
    Kv2,
    /// The store's own machinery, or a registry. A path alone does not show that, since it can start with a namespace.
    Reserved,
    Other(String),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    #[error("it is in a KV v2 mount, where the path is {0}")]
    NeedsData(String),
    #[error("{0} is never delivered")]
    Reserved(String),
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// A mount as the store describes it.
#[derive(Deserialize)]
pub(crate) struct MountInfo {
    #[serde(default)]
    path: String,
    #[serde(rename = "type")]
    pub engine: String,
    #[serde(default)]
    pub description: String,
    #[serde(default)]
    accessor: String,
    options: Option<BTreeMap<String, String>>,
}

impl MountInfo {
    pub(crate) fn kind(&self) -> MountKind {
        let version = self
            .options
            .as_ref()
            .and_then(|options| options.get("version"));
        match (self.engine.as_str(), version.map(String::as_str)) {
            ("kv" | "generic", Some("2")) => MountKind::Kv2,
            ("kv" | "generic", _) => MountKind::Kv1,
            (other, _) => MountKind::Other(other.to_owned()),
        }
    }

    /// As the holder of `path`.
    fn into_mount(self, path: &str) -> Mount {
        let is_reserved = MACHINERY.contains(&self.engine.trim_start_matches("ns_"))
            || self.accessor.starts_with("auth_")
            || self.path.rsplit('/').nth(1) == Some(REGISTRY_MOUNT);
        // The store names a mount in a child namespace from the root, and `path` starts at our own namespace.
        let asked = format!("{path}/");
        let mut mount_path = self.path.as_str();
        while !asked.starts_with(mount_path) {
            mount_path = mount_path
                .split_once('/')
                .map_or("", |(_namespace, rest)| rest);
        }
        Mount {
            path: if mount_path.is_empty() {
                &self.path
            } else {
                mount_path
            }
            .to_owned(),
            kind: if is_reserved {
                MountKind::Reserved
            } else {
                self.kind()
            },
        }
    }
}

impl MountKind {
    pub fn is_key_value(&self) -> bool {
        matches!(self, Self::Kv1 | Self::Kv2)
    }
}

impl Mount {
    /// Checks that a path, or a pattern of paths, in this mount can name secrets.
    pub fn check(&self, path: &str) -> Result<(), ReadError> {
        let rest = path.strip_prefix(&self.path).unwrap_or(path);
        match &self.kind {
            MountKind::Reserved => Err(ReadError::Reserved(self.path.clone())),
            // `bao kv` hides the data/ segment, so people leave it out.
            MountKind::Kv2 if !rest.starts_with("data/") => {
                let name = rest
                    .strip_prefix("metadata/")
                    .or(rest.strip_prefix("data").filter(|it| *it == "*"))
                    .unwrap_or(rest);
                Err(ReadError::NeedsData(format!("{}data/{name}", self.path)))
            }
            _ => Ok(()),
        }
    }
}

/// The KV mounts seen in the last minute. Mounts do not nest, so at most one matches a path.
#[derive(Default)]
pub(crate) struct MountCache(Mutex<Vec<(Mount, Instant)>>);

impl MountCache {
    fn find(&self, path: &str) -> Option<Mount> {
        let mut mounts = self.0.lock();
        mounts.retain(|(_, seen)| seen.elapsed() < MOUNT_CACHE_LIFETIME);
        mounts
            .iter()
            .map(|(mount, _)| mount)
            .find(|mount| path.starts_with(&mount.path))
            .cloned()
    }

    fn replace(&self, path: &str, mount: &Mount) {
        let mut mounts = self.0.lock();
        mounts.retain(|(known, _)| !path.starts_with(&known.path));
        if mount.kind.is_key_value() && mount.path.ends_with('/') && path.starts_with(&mount.path) {
            mounts.push((mount.clone(), Instant::now()));
        }
    }
}

impl Store {
    /// The mount that holds `path`. Any token with a right inside the mount may ask, and others are denied.
    pub async fn mount_of(&self, token: &Token, path: &str) -> Result<Mount, StoreError> {
        let info: MountInfo = self
            .get(token, &format!("sys/internal/ui/mounts/{path}"))
            .await?;
        let mount = info.into_mount(path);
        self.mounts().replace(path, &mount);
        Ok(mount)
    }

    /// Without asking the store: the KV mount that lately held `path`, or else its first segment.
    pub fn likely_mount_of(&self, path: &str) -> String {
        match self.mounts().find(path) {
            Some(mount) => mount.path,
            None => path
                .split_inclusive('/')
                .next()
                .unwrap_or_default()
                .to_owned(),
        }
    }

    /// Whether the node that serves reads has the token. Every grant has rights in the token's own mount.
    pub async fn knows(&self, token: &Token) -> Result<bool, StoreError> {
        let request = Request::new(
            Method::GET,
            "sys/internal/ui/mounts/auth/token",
            Some(token),
        );
        match self.send(request).await {
            Err(StoreError::Denied) => Ok(false),
            reply => reply.map(|_| true),
        }
    }

    /// Nothing for a path outside `part`.
    pub async fn read_secret(
        &self,
        token: &Token,
        path: &str,
        part: Part,
    ) -> Result<Option<Reading>, ReadError> {
        self.read_secret_from(token, path, part, |_| ReadFrom::AnyNode)
            .await
    }

    /// The mount's type is checked first, since a read can mint credentials.
    pub async fn read_secret_from(
        &self,
        token: &Token,
        path: &str,
        part: Part,
        node_for: impl Fn(&MountKind) -> ReadFrom,
    ) -> Result<Option<Reading>, ReadError> {
        let mut mount = match self.mounts().find(path) {
            Some(mount) if mount.check(path).is_ok() => mount,
            _ => self.mount_of(token, path).await?,
        };
        mount.check(path)?;
        let is_wanted = match part {
            Part::All => true,
            Part::KeyValue => mount.kind.is_key_value(),
            Part::Dynamic => !mount.kind.is_key_value(),
        };
        if !is_wanted {
            return Ok(None);
        }
        let queue = if mount.kind.is_key_value() {
            Queue::KeyValue {
                mount: mount.path.clone(),
            }
        } else {
            Queue::Engine {
                path: path.to_owned(),
            }
        };
        let issued_at = Timestamp::now().as_second();
        let request = Request::new(Method::GET, path, Some(token)).in_queue(queue);
        let body = self.read_from(node_for(&mount.kind), request).await?;
        let reply = SecretReply::parse(&body)?;
        // A v1 secret may look like a version, and a mount may have changed version since it was cached.
        if reply.looks_versioned() != (mount.kind == MountKind::Kv2) {
            mount = self.mount_of(token, path).await?;
            mount.check(path)?;
        }
        Ok(Some(reply.into_reading(
            path.to_owned(),
            &mount.kind,
            issued_at,
        )?))
    }
}
