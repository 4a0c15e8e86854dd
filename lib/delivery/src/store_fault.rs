//! Faults of the store itself, worded for someone who reads them in a pod's log.

use cloudtaser_protocol::{Reason, Refusal};
use cloudtaser_store::StoreError;

pub const CHECK_STORE: &str = "On the EU host: bao status";
pub const BOOTSTRAP: &str = "On the EU host: cloudtaser-cli source bootstrap";

pub fn of_request(error: StoreError) -> Refusal {
    let (reason, next_step) = match &error {
        StoreError::Sealed => (Reason::StoreSealed, "On the EU host: bao operator unseal"),
        StoreError::Unreachable(_) | StoreError::Unavailable(_) => {
            (Reason::StoreUnavailable, CHECK_STORE)
        }
        StoreError::Failed(_) => (
            Reason::StoreUnavailable,
            "On the EU host, read the store's log. For a dynamic secret, check its database.",
        ),
        StoreError::WrongAddress(_) | StoreError::NoNamespace(_) => (
            Reason::StoreReplyInvalid,
            "On the EU host, correct [store] in the Port's settings.",
        ),
        StoreError::RateLimited => (
            Reason::Busy,
            "If this lasts, raise the store's quota for the Port's address.",
        ),
        StoreError::Untrusted(_) => (
            Reason::StoreUntrusted,
            "If the store has a new CA, on the EU host: cloudtaser-cli source bootstrap --secretstore-ca-cert FILE",
        ),
        StoreError::Denied | StoreError::Settings(_) => (Reason::StoreRejectsPort, BOOTSTRAP),
        _ => (
            Reason::StoreReplyInvalid,
            "Check that the Port's store address is the store's, and read the store's log.",
        ),
    };
    reason.refuse(error, next_step)
}
