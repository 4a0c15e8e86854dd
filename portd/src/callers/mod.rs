//! Who asks. Two signers must agree: the broker, by the voucher, and the API server, by the pod token.

mod caller;
mod check;
mod identify;
mod identity;
mod pod_token;

pub use caller::Caller;
pub use check::{Admitted, CallerCheck, Callers};
pub use identify::Verified;
pub use identity::Identity;
