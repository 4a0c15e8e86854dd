//! One line of the log. No record has a place for a value.

use std::fmt;

use cloudtaser_protocol::random_bytes;
use cloudtaser_protocol::text::printable;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Event {
    Delivery,
    /// Values for a wrapper that is already running.
    Rotation,
    /// Recorded only when it is refused.
    Watch,
    Renewal,
    Revocation,
    Introduction,
    /// A Port took new token-signing keys for a cluster.
    Keys,
}

/// Who asked for what. A field is filled in once it is known.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub request: String,
    pub event: Event,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
    /// Of the cluster key that asked to be introduced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fingerprint: Option<String>,
    #[serde(flatten)]
    pub container: Option<Container>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    /// Those that some of the paths were read under.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shared_roles: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub paths: Vec<String>,
}

/// From a voucher that carries its cluster's signature.
#[derive(Clone, Serialize, Deserialize)]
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
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "result", rename_all = "lowercase")]
pub enum Verdict {
    Allowed,
    Refused { reason: String, message: String },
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
        let (shared_roles, paths) = Default::default();
        Self {
            request,
            event,
            cluster: None,
            fingerprint: None,
            container: None,
            role: None,
            shared_roles,
            paths,
        }
    }

    pub fn finish(self, verdict: Verdict) -> Entry {
        Entry {
            format: FORMAT,
            time: Timestamp::now(),
            record: self,
            verdict,
        }
    }

    /// `NAMESPACE/SERVICE_ACCOUNT`.
    pub fn workload(&self) -> Option<String> {
        self.container
            .as_ref()
            .map(|it| format!("{}/{}", it.namespace, it.service_account))
    }
}

impl Event {
    pub fn name(self) -> &'static str {
        match self {
            Self::Delivery => "delivery",
            Self::Rotation => "rotation",
            Self::Watch => "watch",
            Self::Renewal => "renewal",
            Self::Revocation => "revocation",
            Self::Introduction => "introduction",
            Self::Keys => "keys",
        }
    }
}

impl Verdict {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Allowed => "allowed",
            Self::Refused { .. } => "refused",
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
        words.extend(
            record
                .cluster
                .iter()
                .chain(&record.fingerprint)
                .cloned()
                .chain(record.workload()),
        );
        words.extend(
            record
                .container
                .iter()
                .map(|it| format!("pod={}", it.pod))
                .chain(record.paths.iter().cloned()),
        );
        words.push(format!("request={}", record.request));
        if let Verdict::Refused { reason, message } = &self.verdict {
            words.push(format!("{reason}: {message}"));
        }
        f.write_str(&printable(&words.join(" ")))
    }
}
