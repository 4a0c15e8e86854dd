//! Turns the store's errors into refusals, for someone who reads them in a pod's log.

use cloudtaser_protocol::{Reason, Refusal, SecretPath, is_pattern};
use cloudtaser_store::{ReadError, StoreError};

use crate::advice::Advice;
pub use crate::advice::{BOOTSTRAP, CHECK_STORE};

/// The refusal for an error of any request that a Port makes.
pub fn of_request(error: StoreError) -> Refusal {
    match &error {
        StoreError::Sealed => Reason::StoreSealed.refuse(error, Advice::Unseal),
        StoreError::Unreachable(_) | StoreError::Unavailable(_) => {
            Reason::StoreUnavailable.refuse(error, Advice::CheckStore)
        }
        StoreError::Failed(_) => Reason::StoreUnavailable.refuse(error, Advice::ReadStoreLog),
        StoreError::WrongAddress(_) | StoreError::NoNamespace(_) => {
            Reason::StoreReplyInvalid.refuse(error, Advice::CorrectPortSettings)
        }
        StoreError::RateLimited => Reason::Busy.refuse(error, Advice::RaiseQuotaForPort),
        StoreError::Untrusted(_) => {
            Reason::StoreUntrusted.refuse(error, Advice::BootstrapWithNewCa)
        }
        StoreError::Denied | StoreError::Settings(_) => {
            Reason::StoreRejectsPort.refuse(error, Advice::Bootstrap)
        }
        _ => Reason::StoreReplyInvalid.refuse(error, Advice::CheckPortAddress),
    }
}

/// The refusal for an error in reading a path. `of_other_error` words the errors that are not about the path.
pub(crate) fn of_read(
    path: &SecretPath,
    error: ReadError,
    of_other_error: fn(StoreError) -> Refusal,
) -> Refusal {
    let not_read =
        |advice| Reason::PathInvalid.refuse(format!("{path} is not read: {error}"), advice);
    match &error {
        ReadError::NeedsData(_) => not_read(Advice::UseCorrectedPath),
        ReadError::Reserved(_) => not_read(Advice::UseKvPath),
        ReadError::GivesCertificates => not_read(Advice::AskForCertificate),
        ReadError::Unusable { next_step, .. } => {
            Reason::PathInvalid.refuse(format!("{path} is not read: {error}"), next_step)
        }
        ReadError::Store(StoreError::NotFound) => {
            let advice = if is_pattern(path.as_str()) {
                Advice::NameEachSecret
            } else {
                Advice::WriteSecret
            };
            Reason::PathMissing.refuse(format!("the store has no secret at {path}"), advice)
        }
        ReadError::Store(StoreError::Deleted) => Reason::PathDeleted.refuse(
            format!("the latest version of {path} is deleted"),
            Advice::RestoreSecret,
        ),
        ReadError::Store(StoreError::TooLarge) => {
            Reason::TooLarge.refuse(format!("{path} is too large: {error}"), Advice::SplitSecret)
        }
        // The engine may have no such role, or the path may take no GET.
        ReadError::Store(StoreError::Rejected { .. }) => Reason::StoreReplyInvalid.refuse(
            format!("cannot read {path}: {error}"),
            Advice::ReadByHand { path },
        ),
        ReadError::Store(other) => {
            let mut refusal = of_other_error(other.clone());
            refusal.message = format!("cannot read {path}: {}", refusal.message);
            refusal
        }
    }
}
