//! What is done at the store for one container, whoever does it: a Port, or in direct mode the wrapper itself.

mod advice;
mod call;
pub mod direct;
pub mod leases;
mod login;
pub mod path_versions;
mod read;
mod read_result;
mod renewal_schedule;
pub mod store_fault;
mod variables;

pub use advice::grant_command;
pub use call::{Called, CertificateRequest, call_of};
pub use login::Login;
pub use read::{Reader, selection_of};
pub use read_result::ReadResult;
