//! Reads the store as a workload. It takes a caller and a request, and returns a result. It writes no reply or record.

mod fetch;
mod logins;
mod pull;
mod remedy;
mod shared_logins;
mod transit;
mod volume;
mod volume_rules;

pub use fetch::{Fetched, Fetcher, PathsRead, Values};
