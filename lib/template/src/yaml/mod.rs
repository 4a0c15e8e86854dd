//! Reads and writes YAML 1.1 as Vault Agent does.

mod read;
mod scalar;
mod write;

pub use read::parse;
pub use write::write;
