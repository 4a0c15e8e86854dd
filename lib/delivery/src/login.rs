//! One login to the store on a workload's behalf, and the leases that were minted with it.

use std::sync::Arc;

use cloudtaser_protocol::wire::Lease;
use cloudtaser_protocol::{RoleName, SecretPath};
use cloudtaser_store::Token;
use parking_lot::Mutex;

pub struct Login {
    /// Several requests may share it, if none of them gets a lease.
    pub token: Arc<Token>,
    /// `None` for the workload's own role.
    pub shared_role: Option<RoleName>,
    /// The paths to try with this token.
    pub paths: Vec<SecretPath>,
    leases: Mutex<Vec<Lease>>,
}

impl Login {
    pub fn new(
        token: impl Into<Arc<Token>>,
        shared_role: Option<RoleName>,
        paths: Vec<SecretPath>,
    ) -> Self {
        Self {
            token: token.into(),
            shared_role,
            paths,
            leases: Mutex::default(),
        }
    }

    /// Every lease that the token has minted, including those of a delivery that was then refused.
    pub fn leases(&self) -> Vec<Lease> {
        self.leases.lock().clone()
    }

    pub(crate) fn record_lease(&self, lease: &Lease) {
        self.leases.lock().push(lease.clone());
    }
}
