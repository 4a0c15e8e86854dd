//! Where the build for direct mode steps in, once the broker has named a store.

use std::sync::OnceLock;

use cloudtaser_protocol::wire::{DirectStore, FetchRequest, fetch_reply};
use cloudtaser_protocol::{Reason, Refusal, Secret};

use super::broker::read_pod_token;
use crate::settings::Settings;

/// What the build for direct mode does in a Port's place.
pub type Direct = fn(&Errand<'_>) -> Result<fetch_reply::Outcome, Refusal>;
pub static DIRECT: OnceLock<Direct> = OnceLock::new();

pub struct Errand<'a> {
    pub request: FetchRequest,
    pub store: &'a DirectStore,
    /// One of the store's.
    pub address: &'a str,
    pub workload: &'a str,
    /// An errand can outlast a token.
    pub pod_token: &'a dyn Fn() -> Result<Secret, Refusal>,
}

pub fn ask_the_store(
    settings: &Settings,
    store: &DirectStore,
    workload: &str,
    request: FetchRequest,
) -> Result<fetch_reply::Outcome, Refusal> {
    let direct = DIRECT.get().ok_or_else(|| {
        Reason::Malformed.refuse(
            "the cluster is now in direct mode, and this wrapper needs a Port",
            "Make the pod again.",
        )
    })?;
    let address = store.choose(&settings.store_address).map_err(|error| {
        Reason::StoreNotAllowed.refuse(format!("this pod cannot log in: {error}"), "")
    })?;
    direct(&Errand {
        request,
        store,
        address,
        workload,
        pod_token: &|| read_pod_token(settings),
    })
}
