//! Why a template is refused, or did not run. Each text is ours or the template's own, and never a value.

use std::fmt::Display;

use cloudtaser_protocol::SecretPath;
use cloudtaser_protocol::call::Call;
use cloudtaser_protocol::text::{clipped, printable};

const MAX_CAUSE_BYTES: usize = 600;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct Mistake {
    pub line: usize,
    /// With the next step.
    pub cause: String,
}

#[derive(Debug, PartialEq)]
pub enum RenderError {
    /// Run the template again once the inputs have this certificate.
    NeedsCertificate(Call),
    /// The inputs have no document for this path.
    PathAbsent(SecretPath),
    Failed(Mistake),
}

/// Why a function has no result.
#[derive(Debug)]
pub(crate) enum Fault {
    NeedsCertificate(Call),
    PathAbsent(SecretPath),
    /// It ends a sentence that starts with the function's name.
    Because(String),
}

impl Mistake {
    pub(crate) fn at(line: usize, cause: impl Display) -> Self {
        Self {
            line,
            cause: printable(&clipped(&cause.to_string(), MAX_CAUSE_BYTES)),
        }
    }
}

impl Fault {
    pub(crate) fn because(words: impl Into<String>) -> Self {
        Self::Because(words.into())
    }

    pub(crate) fn too_large() -> Self {
        Self::because("would give more than a template may hold. Use smaller values")
    }

    pub(crate) fn too_deep() -> Self {
        let limit = crate::limits::MAX_DEPTH;
        Self::because(format!(
            "was given a value with more than {limit} levels. Flatten it"
        ))
    }
}
