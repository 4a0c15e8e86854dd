//! The audit log: one JSON line for each request. The file rotates by size, and its oldest parts go into an archive
//! that keeps each cluster's records by age.

mod archive;
mod files;
mod reader;
mod record;

pub use archive::{Retention, Usage};
pub use files::Files;
pub use reader::Reader;
pub use record::{Container, Entry, Event, Record, Verdict};
