//! The audit log: one JSON line for each request. The file rotates by size, and its oldest parts go into an archive
//! that keeps each cluster's records by age.
//!
//! Each record has the hash of the one before it, and the Port signs the last record of each write. It also signs a
//! note of the records that it deletes, so [`verify`] can tell those from records that someone else took out.

mod appender;
mod archive;
mod chain;
mod checkpoint;
mod deletions;
mod files;
mod finding;
mod layout;
mod reader;
mod record;
mod retention;
mod verifier;

pub use appender::{Appender, last_written};
pub use chain::{Position, content_of};
pub use checkpoint::signer_of;
pub use files::LogFiles;
pub use finding::Finding;
pub use reader::Reader;
pub use record::{Container, DataKeyUse, Entry, Event, Record, Verdict, VolumeUse};
pub use retention::{Retention, Usage};
pub use verifier::{Expectations, Verification, verify};
