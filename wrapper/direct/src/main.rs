//! The wrapper for direct mode. It does a Port's part itself, and all else is the usual wrapper's code.
//!
//! Its tickets never leave the process, so they are not sealed. Each use of the store has a client of its own, so no
//! buffer that once held a value stays in memory.

mod call;
mod delivery;
mod leases;
mod session;
mod store;
mod watch;

use std::process::ExitCode;
use std::sync::Arc;

use cloudtaser_client::{DirectError, DirectRequest, DirectTransport};
use cloudtaser_protocol::wire::fetch_reply::Outcome;
use cloudtaser_protocol::wire::fetch_request::Purpose;

use crate::session::DirectSession;
use crate::store::malformed;
use crate::watch::Watcher;

fn main() -> ExitCode {
    let transport = Arc::new(StoreTransport::default());
    let status = cloudtaser_wrapper::main(Some(transport.clone()));
    transport.watcher.revoke_login();
    status
}

#[derive(Default)]
struct StoreTransport {
    watcher: Watcher,
}

impl DirectTransport for StoreTransport {
    fn answer(&self, request: &DirectRequest<'_>) -> Result<Outcome, DirectError> {
        let session = DirectSession::new(request)?;
        match request.fetch.purpose() {
            Purpose::Start | Purpose::Reread | Purpose::Replace => {
                delivery::read(&session).map(Outcome::Delivery)
            }
            Purpose::Call => call::make(&session).map(Outcome::CallReply),
            Purpose::Watch => self.watcher.wait_for_change(&session).map(Outcome::Notice),
            Purpose::Renew | Purpose::RenewToTheEnd => leases::renew(&session).map(Outcome::Notice),
            Purpose::Revoke => leases::revoke(&session).map(Outcome::Notice),
            Purpose::Pull => Err(malformed("a pull needs a Port").into()),
            Purpose::Key | Purpose::Volume => Err(malformed("a Transit key needs a Port").into()),
            Purpose::Check => {
                let why = "without a Port, a check would bring another container's values here";
                Err(malformed(why).into())
            }
        }
    }
}
