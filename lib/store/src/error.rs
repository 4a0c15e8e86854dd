//! What a failed request means.
//!
//! The status decides. The store gives no error codes, so where several faults share a status, its message decides.
//! `Explanation::is_any` is the one place that matches such a message. It only matches a whole message, because a part
//! of one can be a name that a user chose.

use cloudtaser_protocol::limits::MAX_DELIVERY_BYTES;
use cloudtaser_protocol::text::{clipped, printable};
use serde::Deserialize;
use serde::de::IgnoredAny;
use tracing::debug;

/// Twice the largest delivery, since JSON escapes take room.
pub(crate) const MAX_REPLY_BYTES: usize = 2 * MAX_DELIVERY_BYTES;
const MAX_EXPLANATION_BYTES: usize = 2048;

const NO_NAMESPACE: &str = "namespace not found";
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

/// No variant holds any part of a successful reply, which could be a secret.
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
    /// The store is serving, but this request failed, perhaps at a database behind the store.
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
    /// The change came between our read and our write.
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
    /// An object in the store is in our way, and is not ours to overwrite.
    #[error("{0}")]
    Foreign(String),
}

/// Why a secret was not read.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    #[error("it is in a KV v2 mount, where the path is {0}")]
    NeedsData(String),
    #[error("{0} is never delivered")]
    Reserved(String),
    #[error("it gives certificates, and cannot be read")]
    GivesCertificates,
    #[error("{cause}")]
    Unusable { cause: String, next_step: String },
    #[error(transparent)]
    Store(#[from] StoreError),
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

/// The store's own message about a failure. It is for the store's administrator, so a Port never passes it on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Explanation(String);

/// The `EndpointError` of vaultrs lacks `data`, which tells a deleted secret from a missing one.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ErrorReply {
    errors: Vec<String>,
    data: Option<ErrorData>,
}

#[derive(Deserialize)]
struct ErrorData {
    metadata: Option<IgnoredAny>,
}

impl StoreError {
    pub(crate) fn settings(message: impl Into<String>) -> Self {
        Self::Settings(message.into())
    }

    /// `address_path` and `namespace` do not decide anything. The error names one of them if that is the cause.
    pub(crate) fn from_reply(
        status: u16,
        body: &[u8],
        address_path: &str,
        namespace: Option<&str>,
    ) -> Self {
        let reply = match parse_json::<ErrorReply>(body) {
            Ok(reply) => reply,
            // The API's own 404 is always JSON.
            Err(_) if status == 404 => return Self::WrongAddress(address_path.to_owned()),
            Err(_) => ErrorReply::default(),
        };
        let explanation = Explanation::new(&reply.errors);
        let has_metadata = reply.data.is_some_and(|data| data.metadata.is_some());
        match status {
            400 if explanation.is_any(&UPGRADING) => Self::Unavailable(status),
            400 if explanation.is_any(&CONFLICT) => Self::Conflict,
            400 | 500 if explanation.is_any(&[TOO_MANY_STRINGS]) => Self::OverLimit(Limit::Strings),
            400 | 500 if explanation.is_any(&[TOO_MUCH_JSON]) => Self::OverLimit(Limit::Request),
            400 | 500 if explanation.is_any(&ENTRY_TOO_LARGE) => Self::OverLimit(Limit::Entry),
            403 if !explanation.is_any(&NOT_IN_THE_ROLE) => Self::Denied,
            404 if explanation.is_any(&[NO_NAMESPACE]) => {
                Self::NoNamespace(namespace.unwrap_or_default().to_owned())
            }
            // A deleted KV v2 version is a 404 that still has its metadata.
            404 if has_metadata => Self::Deleted,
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

    /// The store's own message, made safe to print.
    pub fn explanation(&self) -> Option<String> {
        let explanation = self.raw_explanation()?;
        Some(printable(&explanation.0))
    }

    /// Whether the store's whole message is one of these.
    pub(crate) fn has_message(&self, messages: &[&str]) -> bool {
        self.raw_explanation()
            .is_some_and(|explanation| explanation.is_any(messages))
    }

    /// The numbers in the store's message, if that is this one, whole.
    pub(crate) fn numbers_in_message(&self, message: &str) -> Option<Vec<u32>> {
        let explanation = self
            .raw_explanation()
            .filter(|explanation| explanation.is_any(&[message]))?;
        let numbers = explanation
            .0
            .split(|character: char| !character.is_ascii_digit());
        Some(numbers.filter_map(|number| number.parse().ok()).collect())
    }

    fn raw_explanation(&self) -> Option<&Explanation> {
        match self {
            Self::Rejected { explanation, .. } | Self::Failed(explanation) => Some(explanation),
            _ => None,
        }
    }
}

impl Explanation {
    fn new(errors: &[String]) -> Self {
        let joined = errors.join("; ");
        // The store can send a single error inside the text of a Go multierror.
        let message = joined
            .strip_prefix("1 error occurred:\n\t* ")
            .unwrap_or(&joined);
        Self(clipped(message.trim_end(), MAX_EXPLANATION_BYTES).into_owned())
    }

    /// Whether this is one of these messages, whole. A number in a message stands for any number.
    fn is_any(&self, messages: &[&str]) -> bool {
        messages
            .iter()
            .any(|message| text_between_numbers(message).eq(text_between_numbers(&self.0)))
    }
}

fn text_between_numbers(message: &str) -> impl Iterator<Item = &str> {
    message
        .split(|character: char| character.is_ascii_digit())
        .filter(|text| !text.is_empty())
}

/// The errors of serde quote what it could not read, so only the kind of the error is logged.
pub(crate) fn parse_json<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, StoreError> {
    serde_json::from_slice(body).map_err(|error| {
        let expected = std::any::type_name::<T>();
        debug!(kind = ?error.classify(), expected, "the store's reply has another shape");
        StoreError::Malformed
    })
}

pub(crate) fn none_if_not_found<T>(result: Result<T, StoreError>) -> Result<Option<T>, StoreError> {
    match result {
        Ok(found) => Ok(Some(found)),
        Err(StoreError::NotFound) => Ok(None),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn error(status: u16, message: &str) -> StoreError {
        let body = serde_json::json!({ "errors": [message] }).to_string();
        StoreError::from_reply(status, body.as_bytes(), "/", None)
    }

    #[test]
    fn a_number_in_a_known_message_stands_for_any_number() {
        let message =
            "put failed due to value being too large; got 1200345 bytes, max: 1048576 bytes";
        assert_eq!(error(500, message), StoreError::OverLimit(Limit::Entry));
    }

    #[test]
    fn a_404_is_a_missing_secret_a_deleted_one_or_a_wrong_address() {
        let classify = |body: &str| StoreError::from_reply(404, body.as_bytes(), "/proxy/", None);
        assert_eq!(classify(r#"{"errors":[]}"#), StoreError::NotFound);
        assert_eq!(classify(r#"{"data":{"metadata":{}}}"#), StoreError::Deleted);
        assert_eq!(
            classify("<html>"),
            StoreError::WrongAddress("/proxy/".into())
        );
    }

    #[test]
    fn an_error_prints_without_the_stores_message() {
        for status in [400, 403, 404, 500, 503] {
            assert!(!error(status, "hunter2").to_string().contains("hunter2"));
        }
        assert_eq!(error(400, "hunter2").explanation().unwrap(), "hunter2");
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
