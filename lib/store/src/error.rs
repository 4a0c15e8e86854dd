//! What a failed request means. The status decides, and where faults share one, the whole message does: part of a
//! message can be a name that a user chose.

use cloudtaser_protocol::text::{clipped, printable};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::client::{MAX_REPLY_BYTES, parse};

const SEALED: [&str; 3] = [
    "Vault is sealed",
    "error performing token check: Vault is sealed",
    "namespace is sealed",
];
/// A new KV v2 mount answers 400 for a moment.
const UPGRADING: [&str; 2] = [
    "Upgrading from non-versioned to versioned data. This backend will be unavailable for a brief period and will \
     resume service shortly.",
    "Waiting for the primary to upgrade from non-versioned to versioned data. This backend will be unavailable for a \
     brief period and will resume service when the primary is finished.",
];
const CONFLICT: [&str; 2] = [
    "check-and-set parameter did not match the current version",
    "check-and-set parameter set to -1 on existing entry",
];
/// Kubernetes auth answers 403 to an account that its role is not for.
pub(crate) const NOT_IN_THE_ROLE: [&str; 2] = [
    "service account name not authorized",
    "namespace not authorized",
];
const TOO_MANY_STRINGS: &str =
    "refused JSON input due to high complexity: exceeded maximum number of strings";
const TOO_MUCH_JSON: &str =
    "refused JSON input due to high complexity: exceeded maximum estimated memory limits";
const ENTRY_TOO_LARGE: [&str; 4] = [
    "put failed due to value being too large; got 0 bytes, max 0 bytes",
    "put failed due to value being too large; got 0 bytes, max: 0 bytes",
    "failed to write: put failed due to value being too large; got 0 bytes, max: 0 bytes",
    "failed to persist policy: put failed due to value being too large; got 0 bytes, max: 0 bytes",
];

/// Nothing here holds any part of a successful reply, which could be a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    #[error("{0}")]
    Settings(String),
    #[error("the store does not answer: {0}")]
    Unreachable(String),
    #[error("the store's certificate is not trusted: {0}")]
    Untrusted(String),
    #[error("the store's address has the path {0}, and no store's API is below that")]
    WrongAddress(String),
    #[error("the store has no namespace {0:?}")]
    NoNamespace(String),
    #[error("the store is sealed")]
    Sealed,
    #[error("the store is not serving (HTTP {0})")]
    Unavailable(u16),
    /// It serves, and this request went wrong, perhaps at a database behind it.
    #[error("the store could not carry out the request (HTTP 500)")]
    Failed(Explanation),
    #[error("the store's rate limit is reached")]
    RateLimited,
    #[error("the store denied the request")]
    Denied,
    #[error("the store has nothing at that path")]
    NotFound,
    #[error("the latest version at that path is deleted")]
    Deleted,
    /// Between our read and our write.
    #[error("another writer changed it meanwhile")]
    Conflict,
    #[error("it is too large for the store, which limits {0}")]
    OverLimit(Limit),
    #[error("the store rejected the request (HTTP {status})")]
    Rejected {
        status: u16,
        explanation: Explanation,
    },
    #[error("the store's reply is over the limit of {MAX_REPLY_BYTES} bytes")]
    TooLarge,
    #[error("the store's reply does not have the expected shape")]
    Malformed,
    /// Something in the store is in our way, and is not ours to overwrite.
    #[error("{0}")]
    Foreign(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Limit {
    #[error("the names and values in one request (max_request_json_strings, 1,000 by default)")]
    Strings,
    #[error("the size of one request (max_request_size, 32 MiB by default)")]
    Request,
    #[error("the size of one entry (max_entry_size, 1 MiB by default)")]
    Entry,
}

/// The store's own words for a failure. For its administrator: a Port never passes them on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Explanation(String);

impl Explanation {
    /// One error can come inside the text of a Go multierror.
    fn of(errors: &[String]) -> Self {
        let all = errors.join("; ");
        let only = all.strip_prefix("1 error occurred:\n\t* ").unwrap_or(&all);
        Self(clipped(only.trim_end(), 2048).into_owned())
    }

    /// Whether it is one of these messages, whole. A number stands for any number.
    fn is_any(&self, messages: &[&str]) -> bool {
        let is_digit = |c: char| c.is_ascii_digit();
        let own = self.0.split(is_digit).filter(|words| !words.is_empty());
        messages.iter().any(|message| {
            own.clone()
                .eq(message.split(is_digit).filter(|words| !words.is_empty()))
        })
    }
}

impl StoreError {
    /// The last two are only there to be named, if they are the cause.
    pub(crate) fn of_reply(
        status: u16,
        body: &[u8],
        address_path: &str,
        namespace: Option<&str>,
    ) -> Self {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Failure {
            errors: Vec<String>,
            data: Option<Remains>,
        }
        /// A deleted KV v2 version is a 404 that still has its metadata.
        #[derive(Deserialize)]
        struct Remains {
            metadata: Option<IgnoredAny>,
        }

        let failure = match parse::<Failure>(body) {
            Ok(failure) => failure,
            // The API's own 404 is always JSON.
            Err(_) if status == 404 => return Self::WrongAddress(address_path.to_owned()),
            Err(_) => Failure::default(),
        };
        let explanation = Explanation::of(&failure.errors);
        match status {
            400 if explanation.is_any(&UPGRADING) => Self::Unavailable(status),
            400 if explanation.is_any(&CONFLICT) => Self::Conflict,
            400 | 500 if explanation.is_any(&[TOO_MANY_STRINGS]) => Self::OverLimit(Limit::Strings),
            400 | 500 if explanation.is_any(&[TOO_MUCH_JSON]) => Self::OverLimit(Limit::Request),
            400 | 500 if explanation.is_any(&ENTRY_TOO_LARGE) => Self::OverLimit(Limit::Entry),
            403 if !explanation.is_any(&NOT_IN_THE_ROLE) => Self::Denied,
            404 if explanation.is_any(&["namespace not found"]) => {
                Self::NoNamespace(namespace.unwrap_or_default().to_owned())
            }
            404 if failure.data.is_some_and(|data| data.metadata.is_some()) => Self::Deleted,
            404 => Self::NotFound,
            413 => Self::OverLimit(Limit::Request),
            429 => Self::RateLimited,
            500 => Self::Failed(explanation),
            503 if explanation.is_any(&SEALED) => Self::Sealed,
            // 412 comes from a standby that has not caught up.
            412 | 501.. => Self::Unavailable(status),
            _ => Self::Rejected {
                status,
                explanation,
            },
        }
    }

    pub fn explanation(&self) -> Option<String> {
        self.words().map(|words| printable(&words.0))
    }

    /// Whether the store's whole message is one of these.
    pub(crate) fn says(&self, messages: &[&str]) -> bool {
        self.words().is_some_and(|words| words.is_any(messages))
    }

    fn words(&self) -> Option<&Explanation> {
        match self {
            Self::Rejected { explanation, .. } | Self::Failed(explanation) => Some(explanation),
            _ => None,
        }
    }
}

pub(crate) fn unless_absent<T>(result: Result<T, StoreError>) -> Result<Option<T>, StoreError> {
    match result {
        Err(StoreError::NotFound) => Ok(None),
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn error(status: u16, message: &str) -> StoreError {
        let body = serde_json::json!({ "errors": [message] }).to_string();
        StoreError::of_reply(status, body.as_bytes(), "/", None)
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_known_message_inside_another_decides_nothing(around in "[a-z\" ]{0,6}[a-z]", is_before: bool) {
            for (status, known) in [(400, CONFLICT[0]), (400, TOO_MANY_STRINGS), (503, SEALED[0]), (404, "namespace not found")] {
                let longer = if is_before { format!("{around} {known}") } else { format!("{known} {around}") };
                let kind = |message: &str| std::mem::discriminant(&error(status, message));
                prop_assert_eq!(kind(&longer), kind("something else"));
                prop_assert_ne!(kind(&format!("1 error occurred:\n\t* {known}\n\n")), kind("something else"));
            }
        }
    }
}
