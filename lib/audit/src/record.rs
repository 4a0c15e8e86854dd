//! One line of the log. No record has a place for a value.

use std::fmt;

use cloudtaser_protocol::random_bytes;
use cloudtaser_protocol::text::{clipped, printable};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
/// Anyone can cause a refusal, so its record is kept small.
const REFUSAL_MESSAGE_BYTES: usize = 1024;
const REFUSAL_PATH_BYTES: usize = 2048;
/// This is several times the largest record. A longer line is read in parts, none of which is a record.
pub(crate) const MAX_LINE_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Event {
    Delivery,
    /// Values for a wrapper that is already running.
    Rotation,
    /// Values for a process that has entered a container.
    Exec,
    /// A request for a certificate.
    Certificate,
    /// Credentials for a node, which pulls an image for a pod.
    Pull,
    /// A data key, made or unwrapped by a Transit key.
    Transit,
    /// A shielded volume's key, for a node that mounts it for a pod.
    Volume,
    /// The Port records a watch only when it refuses it.
    Watch,
    Renewal,
    Revocation,
    Introduction,
    /// A Port took new token-signing keys for a cluster.
    Keys,
    /// A Port found that the store has lost withdrawals, as it does after a restore.
    Restore,
}

/// Who asked for what. A field is filled in once it is known.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub request: String,
    pub event: Event,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
    /// The fingerprint of the cluster key that asked to be introduced, or of new signing keys.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fingerprint: Option<String>,
    #[serde(flatten)]
    pub container: Option<Container>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    /// The shared roles that some of the paths were read under.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shared_roles: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub paths: Vec<String>,
    /// How many more paths a refused request had.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub omitted_paths: Option<usize>,
    /// Of the certificate that was issued, as the store spells it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub serial_number: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data_key: Option<DataKeyUse>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume: Option<Box<VolumeUse>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct DataKeyUse {
    /// `new` or `unwrap`.
    pub operation: String,
    pub context: String,
    /// Of the Transit key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_version: Option<u32>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct VolumeUse {
    /// In the container's namespace.
    pub claim: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// `open`, `format` or `restore-header`. A refusal has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Option<String>,
}

/// These facts are from a voucher that carries its cluster's signature.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Container {
    pub namespace: String,
    pub service_account: String,
    pub pod: String,
    pub pod_uid: String,
    pub container: String,
    pub image: String,
    /// Whether the broker said that the node keeps other processes out of it.
    #[serde(default)]
    pub enforced: bool,
    /// Whether the broker said that the asker has entered the container, and is not its app.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub exec: bool,
    /// The node that has asked for the pod.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub node: String,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "result", rename_all = "lowercase")]
pub enum Verdict {
    Allowed,
    Refused {
        reason: String,
        message: String,
    },
    /// It was allowed or needed, and did not work.
    Failed {
        reason: String,
        message: String,
    },
}

/// A finished record.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    format: u32,
    pub time: Timestamp,
    #[serde(flatten)]
    pub record: Record,
    #[serde(flatten)]
    pub verdict: Verdict,
}

impl Record {
    pub fn new(event: Event) -> Self {
        let request = format!("{:016x}", u64::from_be_bytes(random_bytes()));
        Self {
            request,
            event,
            cluster: None,
            fingerprint: None,
            container: None,
            role: None,
            shared_roles: Vec::new(),
            paths: Vec::new(),
            omitted_paths: None,
            serial_number: None,
            data_key: None,
            volume: None,
        }
    }

    /// The new record has an id of its own, and no paths yet.
    pub fn about_same_container(other: &Self, event: Event) -> Self {
        Self {
            cluster: other.cluster.clone(),
            container: other.container.clone(),
            role: other.role.clone(),
            ..Self::new(event)
        }
    }

    pub fn finish(mut self, verdict: Verdict) -> Entry {
        if matches!(verdict, Verdict::Refused { .. }) {
            self.shorten_paths();
        }
        Entry {
            format: FORMAT,
            time: Timestamp::now(),
            record: self,
            verdict,
        }
    }

    /// Returns `NAMESPACE/SERVICE_ACCOUNT`.
    pub fn workload(&self) -> Option<String> {
        let container = self.container.as_ref()?;
        Some(format!(
            "{}/{}",
            container.namespace, container.service_account
        ))
    }

    /// The cluster that signed the request's voucher. Without one, `cluster` may be only a name that a peer asked for.
    pub fn signing_cluster(&self) -> Option<&str> {
        match self.container {
            Some(_) => self.cluster.as_deref(),
            None => None,
        }
    }

    fn shorten_paths(&mut self) {
        let mut bytes = 0;
        let mut kept = 0;
        for path in &self.paths {
            bytes += path.len();
            if bytes > REFUSAL_PATH_BYTES {
                break;
            }
            kept += 1;
        }
        let omitted = self.paths.len() - kept;
        self.paths.truncate(kept);
        self.omitted_paths = if omitted > 0 { Some(omitted) } else { None };
    }
}

impl Event {
    pub fn name(self) -> &'static str {
        match self {
            Self::Delivery => "delivery",
            Self::Rotation => "rotation",
            Self::Exec => "exec",
            Self::Certificate => "certificate",
            Self::Pull => "pull",
            Self::Transit => "transit",
            Self::Volume => "volume",
            Self::Watch => "watch",
            Self::Renewal => "renewal",
            Self::Revocation => "revocation",
            Self::Introduction => "introduction",
            Self::Keys => "keys",
            Self::Restore => "restore",
        }
    }
}

impl Verdict {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Allowed => "allowed",
            Self::Refused { .. } => "refused",
            Self::Failed { .. } => "failed",
        }
    }

    pub fn refused(reason: &str, message: &str) -> Self {
        Self::Refused {
            reason: reason.into(),
            message: clipped(message, REFUSAL_MESSAGE_BYTES).into(),
        }
    }

    pub fn reason(&self) -> Option<&str> {
        match self {
            Self::Allowed => None,
            Self::Refused { reason, .. } | Self::Failed { reason, .. } => Some(reason),
        }
    }
}

/// One line for people, without the time.
impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let record = &self.record;
        let mut words = vec![
            self.verdict.name().to_owned(),
            record.event.name().to_owned(),
        ];
        words.extend(record.cluster.clone());
        words.extend(record.fingerprint.clone());
        words.extend(record.workload());
        if let Some(container) = &record.container {
            words.push(format!("pod={}", container.pod));
            if !container.node.is_empty() {
                words.push(format!("node={} image={}", container.node, container.image));
            }
        }
        if let Some(volume) = &record.volume {
            words.push(format!("claim={}", volume.claim));
            words.extend(volume.action.clone());
        }
        words.extend_from_slice(&record.paths);
        if let Some(count) = record.omitted_paths {
            words.push(format!("(and {count} more)"));
        }
        if let Some(serial_number) = &record.serial_number {
            words.push(format!("serial={serial_number}"));
        }
        words.push(format!("request={}", record.request));
        if let Verdict::Refused { reason, message } | Verdict::Failed { reason, message } =
            &self.verdict
        {
            words.push(format!("{reason}: {message}"));
        }
        f.write_str(&printable(&words.join(" ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_refusal_has_its_paths_cut_short() {
        let mut record = Record::new(Event::Delivery);
        record.paths = vec!["p".repeat(512); 6];
        let allowed = record.clone().finish(Verdict::Allowed).record;
        assert_eq!((allowed.paths.len(), allowed.omitted_paths), (6, None));
        let refused = record.finish(Verdict::refused("NoGrant", "")).record;
        assert_eq!((refused.paths.len(), refused.omitted_paths), (4, Some(2)));
    }
}
