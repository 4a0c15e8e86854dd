//! Serves the tickets that wrappers hold while their apps run: it watches KV paths for changes, and renews leases.

mod pace;
mod poll_login;
mod poller;
mod renewal;
mod requests;
mod store_reader;
mod watch_list;

pub use poller::Poller;
pub use renewal::{HeldLeases, RenewUntil};
pub use requests::{RenewalEnd, Subscriptions, WatchedPaths};
pub use store_reader::StoreReader;
pub use watch_list::WatchList;
