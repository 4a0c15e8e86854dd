use cloudtaser_protocol::text::printable;

use crate::client::MAX_REPLY_BYTES;

/// Nothing here holds any part of a successful reply, which could be a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    #[error("{0}")]
    Settings(String),
    #[error("the store does not answer: {0}")]
    Unreachable(String),
    #[error("the store's certificate is not trusted: {0}")]
    Untrusted(String),
    #[error("the store is sealed")]
    Sealed,
    #[error("the store is not serving (HTTP {0})")]
    Unavailable(u16),
    #[error("the store's rate limit is reached")]
    RateLimited,
    #[error("the store denied the request")]
    Denied,
    #[error("the store has nothing at that path")]
    NotFound,
    #[error("the latest version at that path is deleted")]
    Deleted,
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

/// The store's own words for a rejection. For its administrator: a Port never passes them on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Explanation(pub(crate) String);

impl StoreError {
    pub fn explanation(&self) -> Option<String> {
        match self {
            Self::Rejected { explanation, .. } => Some(printable(&explanation.0)),
            _ => None,
        }
    }

    /// Many different faults share HTTP 400 and differ only in their text.
    pub(crate) fn mentions(&self, words: &str) -> bool {
        matches!(self, Self::Rejected { explanation, .. } if explanation.0.contains(words))
    }

    /// Another writer changed a record between our read and our write.
    pub fn is_conflict(&self) -> bool {
        self.mentions("check-and-set")
    }
}

pub(crate) fn unless_absent<T>(result: Result<T, StoreError>) -> Result<Option<T>, StoreError> {
    match result {
        Err(StoreError::NotFound) => Ok(None),
        other => other.map(Some),
    }
}
