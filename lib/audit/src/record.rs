//! One line of the log. No record has a place for a value.

use std::fmt;

use cloudtaser_protocol::random_bytes;
use cloudtaser_protocol::text::{clipped, printable, printable_json};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
/// Anyone can cause a refusal, so its record is kept small.
const REFUSAL_MESSAGE_BYTES: usize = 1024;
const REFUSAL_PATH_BYTES: usize = 2048;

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
    /// How many more a refused request had.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub omitted_paths: Option<usize>,
}

/// From a voucher that carries its cluster's signature.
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
            omitted_paths: None,
        }
    }

    /// A new record about the same container.
    pub fn like(other: &Self, event: Event) -> Self {
        Self {
            cluster: other.cluster.clone(),
            container: other.container.clone(),
            role: other.role.clone(),
            ..Self::new(event)
        }
    }

    pub fn finish(mut self, verdict: Verdict) -> Entry {
        if matches!(verdict, Verdict::Refused { .. }) {
            let asked = self.paths.len();
            let mut bytes = 0;
            self.paths.retain(|path| {
                bytes += path.len();
                bytes <= REFUSAL_PATH_BYTES
            });
            self.omitted_paths = Some(asked - self.paths.len()).filter(|omitted| *omitted > 0);
        }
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

impl Entry {
    /// As it is stored.
    pub fn to_line(&self) -> String {
        // Only a map with keys that are no text could fail.
        printable_json(&serde_json::to_string(self).unwrap_or_default()) + "\n"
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
        words.extend(
            record
                .omitted_paths
                .map(|count| format!("(and {count} more)")),
        );
        words.push(format!("request={}", record.request));
        if let Verdict::Refused { reason, message } | Verdict::Failed { reason, message } =
            &self.verdict
        {
            words.push(format!("{reason}: {message}"));
        }
        f.write_str(&printable(&words.join(" ")))
    }
}
