//! Version 1 of the format of an encrypted object, which `docs/reference/object-format.md` publishes. No I/O.
//!
//! ```text
//! body:    the frames of each part | trailer
//! header:  envelope | the sealed description
//! ```

mod envelope;
mod frames;
mod header;
mod keys;
mod layout;
pub mod sizes;
#[cfg(test)]
mod tests;
mod trailer;

pub use envelope::Envelope;
pub use frames::{PartOpener, PartSealer};
pub use header::{Description, Header};
pub use keys::ObjectKeys;
pub use layout::{Frame, Layout, Part};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("it was altered, cut short or put under another name")]
    NotAuthentic,
    #[error("it is in version {0} of the format, which takes a later release")]
    LaterVersion(u8),
    #[error("it is past a limit of the format")]
    TooLarge,
}

impl From<aws_lc_rs::error::Unspecified> for FormatError {
    fn from(_: aws_lc_rs::error::Unspecified) -> Self {
        Self::NotAuthentic
    }
}
