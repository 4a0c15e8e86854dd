//! Keeps the app's secrets up to date while it runs. One thread watches the KV paths, one holds the leases, and one
//! renews each certificate. None ever stops the app over a fault: the app is disturbed only once a whole new set of values is at hand.

mod certificates;
mod changes;
mod check;
mod context;
mod leases;
mod pauses;
mod pod_replacement;
mod projected;
mod reports;
mod revocation;
mod update;
mod watch;

use std::sync::Arc;

use cloudtaser_protocol::wire::Delivery;
use tracing::debug;

pub use self::certificates::certificates_need_a_restart;
use self::check::Checks;
use self::context::Context;
use crate::failure::Failure;
use crate::orders::OrderSender;
use crate::startup::{FetchedApp, Setup};

pub struct SecretRefresher {
    context: Arc<Context>,
    checks: Arc<Checks>,
}

impl SecretRefresher {
    pub fn new(setup: Setup, fetched: &FetchedApp, orders: OrderSender) -> Result<Self, Failure> {
        let context = Arc::new(Context::new(setup, fetched, orders)?);
        let checks = Arc::new(Checks::listen(&context.settings));
        Ok(Self { context, checks })
    }

    /// Starts the threads for which the delivery has a ticket or a certificate.
    pub fn start(&self) {
        let delivery = match self.context.open_delivery() {
            Ok(delivery) => delivery,
            Err(_) => {
                debug!("there is nothing to watch or renew");
                return;
            }
        };
        if delivery.watch_ticket.is_some() {
            self.context.spawn(watch::run);
        }
        if delivery.lease_ticket.is_some() {
            self.context.spawn(leases::run);
        }
        for issuance in self.context.first_certificates.iter().cloned() {
            self.context
                .spawn(move |context| certificates::run(context, issuance));
        }
        if !self.context.settings.followed_folders().is_empty() {
            self.context.spawn(projected::run);
        }
    }

    /// Removes the files and revokes the leases, when the app has ended or could not start.
    pub fn finish(&self) {
        if let Some(files) = self.context.lock_files().take() {
            files.remove();
        }
        let held = self.context.lock_held().take();
        if let Some(held) = held {
            revocation::revoke_all(&self.context, held);
        }
    }

    pub fn write_files(&self, delivery: &Delivery) -> Result<(), Failure> {
        match self.context.lock_files().as_ref() {
            Some(files) => files.write(delivery),
            None => Ok(()),
        }
    }

    /// Call this when the kubelet has updated the folder of the pod's token.
    pub fn answer_new_check(&self) {
        self.checks.answer_in_background(&self.context);
    }

    /// Call this once the app has started again, with all the values that are held.
    pub fn note_restart(&self) {
        self.context.lock_not_in_app().clear();
    }

    /// Call this before the kubelet stops the app.
    pub fn wait_for_traffic_to_drain(&self) {
        pod_replacement::wait_for_traffic_to_drain(&self.context);
    }
}
