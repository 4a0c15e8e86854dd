//! An error as S3 words it.

use std::fmt;

use cloudtaser_object_format::FormatError;
use hyper::{HeaderMap, StatusCode};

pub type Result<T> = std::result::Result<T, Error>;

/// The code for an object that fails a check. No client retries it.
pub const NOT_AUTHENTIC: &str = "ObjectNotAuthentic";

#[derive(Clone, Debug)]
pub struct Error {
    pub status: StatusCode,
    pub code: String,
    pub message: String,
    /// Those of the backend's answer that the client gets too.
    pub headers: Box<HeaderMap>,
}

impl Error {
    pub fn new(status: StatusCode, code: &str, message: impl ToString) -> Self {
        Self {
            status,
            code: code.into(),
            message: message.to_string(),
            headers: Box::default(),
        }
    }

    pub fn bad_request(code: &str, message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, code, message)
    }

    pub fn invalid_argument(message: impl ToString) -> Self {
        Self::bad_request("InvalidArgument", message)
    }

    pub fn forbidden(code: &str, message: impl ToString) -> Self {
        Self::new(StatusCode::FORBIDDEN, code, message)
    }

    pub fn access_denied(message: impl ToString) -> Self {
        Self::forbidden("AccessDenied", message)
    }

    pub fn not_implemented(what: impl fmt::Display) -> Self {
        Self::new(
            StatusCode::NOT_IMPLEMENTED,
            "NotImplemented",
            format!("The encryption proxy does not support {what}."),
        )
    }

    /// Clients retry it.
    pub fn unavailable(message: impl ToString) -> Self {
        Self::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "ServiceUnavailable",
            message,
        )
    }

    pub fn incomplete_body() -> Self {
        Self::bad_request(
            "IncompleteBody",
            "The body does not have the length that was announced.",
        )
    }

    pub fn missing_length() -> Self {
        Self::new(
            StatusCode::LENGTH_REQUIRED,
            "MissingContentLength",
            "The request does not announce its length.",
        )
    }

    pub fn malformed_xml() -> Self {
        Self::bad_request(
            "MalformedXML",
            "The XML is not well formed, or lacks an element.",
        )
    }

    pub fn wrong_signature() -> Self {
        Self::forbidden(
            "SignatureDoesNotMatch",
            "The signature is not the one that this access key gives. Check the secret key.",
        )
    }
}

impl From<FormatError> for Error {
    fn from(error: FormatError) -> Self {
        match error {
            FormatError::TooLarge => Self::bad_request(
                "EntityTooLarge",
                format!("The object cannot be stored, since {error}."),
            ),
            _ => Self::forbidden(
                NOT_AUTHENTIC,
                format!("The stored object is refused, since {error}."),
            ),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}: {}",
            self.code,
            cloudtaser_protocol::text::printable(&self.message)
        )
    }
}

impl std::error::Error for Error {}
