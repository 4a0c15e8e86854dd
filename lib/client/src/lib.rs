//! The client for every program that asks a Port. It blocks, starts no thread and needs no async runtime.
//!
//! Each request has a connection of its own, so a connection that stays open has never carried a value.
//!
//! ```text
//! TLS to the broker, under the cluster key:    VouchRequest ->   <- VouchReply
//! inside it, TLS to the Port, under its key:   FetchRequest ->   <- FetchReply
//! ```
//!
//! [`Client`] makes one attempt for each call, and its [`Error`] is data, to which each program adds its own advice.
//! [`retry`], [`watch`], [`leases`] and [`certificates`] decide what to ask next and when. They do no I/O and read no clock.

pub mod certificates;
pub mod leases;
pub mod retry;
pub mod watch;

mod broker;
mod client;
mod config;
mod direct;
mod error;
mod port;
mod socket;
#[cfg(test)]
mod testing;
mod wait_limit;

pub use client::{Client, Fetch, Session};
pub use config::Config;
pub use direct::{DirectError, DirectRequest, DirectTransport};
pub use error::{ConfigFile, Error, LocalError, Outage};
pub use wait_limit::{Canceller, WaitLimit};
