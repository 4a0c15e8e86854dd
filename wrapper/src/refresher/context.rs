//! What the refresher's threads share.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use cloudtaser_protocol::Secret;
use cloudtaser_protocol::wire::Delivery;
use tracing::debug;

use super::changes::Output;
use crate::app::App;
use crate::certificates::Issuance;
use crate::failure::Failure;
use crate::log::log;
use crate::orders::OrderSender;
use crate::remote::Remote;
use crate::secrets::{Files, LockedMessage};
use crate::settings::Settings;
use crate::startup::{FetchedApp, Setup};

pub struct Context {
    pub settings: Arc<Settings>,
    pub remote: Arc<Remote>,
    pub app: App,
    pub orders: OrderSender,
    pub pod: PodFacts,
    /// As they were at the start.
    pub first_certificates: Vec<Issuance>,
    /// Whether the app holds old values, which only a pod in this one's place will have anew.
    pub is_outdated: AtomicBool,
    /// Whether a thread is asking the cluster for that pod.
    pub is_asking_for_replacement: AtomicBool,
    /// It is absent once the app has ended, and where there is nothing to watch, renew or follow.
    held: Mutex<Option<Held>>,
    /// It is absent once the app has ended. A thread that needs both locks takes this one second.
    files: Mutex<Option<Files>>,
    /// The held values that are newer than the app's. No other lock is taken under this one.
    not_in_app: Mutex<BTreeSet<Output>>,
}

/// What the broker said about the pod at the start.
pub struct PodFacts {
    /// Whether a restart is a new pod's job, and not this wrapper's.
    pub is_replaceable: bool,
    /// Whether a second run is its controller's to decide on.
    pub runs_once: bool,
    /// The paths of the pod's other containers.
    pub other_paths: Vec<String>,
    pub grace: Duration,
}

pub struct Held {
    /// The values that the app was last given, with the tickets.
    pub delivery: LockedMessage<Delivery>,
    /// The ticket of the credentials before these, which the app may still be using.
    pub earlier_lease_ticket: Option<LockedMessage<Secret>>,
}

impl Context {
    pub fn new(setup: Setup, fetched: &FetchedApp, orders: OrderSender) -> Result<Self, Failure> {
        let delivery = &fetched.delivery;
        let has_a_ticket = delivery.watch_ticket.is_some() || delivery.lease_ticket.is_some();
        let held = if has_a_ticket
            || !fetched.certificates.is_empty()
            || !setup.settings.followed_folders().is_empty()
        {
            Some(Held {
                delivery: LockedMessage::new(delivery)?,
                earlier_lease_ticket: None,
            })
        } else {
            None
        };
        let vouched = &fetched.vouched;
        Ok(Self {
            settings: setup.settings,
            remote: setup.remote,
            app: fetched.app.clone(),
            orders,
            pod: PodFacts {
                is_replaceable: vouched.replaceable,
                runs_once: vouched.runs_once,
                other_paths: vouched.other_paths.clone(),
                grace: Duration::from_secs(vouched.grace_seconds.into()),
            },
            first_certificates: fetched.certificates.clone(),
            is_outdated: AtomicBool::new(false),
            is_asking_for_replacement: AtomicBool::new(false),
            held: Mutex::new(held),
            files: Mutex::new(Some(setup.files)),
            not_in_app: Mutex::default(),
        })
    }

    /// Returns a copy of the held values. Call it under `run_and_wipe_stack`, and drop the copy before any wait.
    pub fn open_delivery(&self) -> Result<Delivery, Failure> {
        match self.lock_held().as_ref() {
            Some(held) => held.delivery.open(),
            None => Err(app_has_ended()),
        }
    }

    pub fn lock_held(&self) -> MutexGuard<'_, Option<Held>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn lock_files(&self) -> MutexGuard<'_, Option<Files>> {
        self.files.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn lock_not_in_app(&self) -> MutexGuard<'_, BTreeSet<Output>> {
        self.not_in_app
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `work` on a new thread, and logs its failure unless the app has ended by then.
    pub fn spawn(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<(), Failure> + Send + 'static,
    ) {
        let context = self.clone();
        let run = move || {
            let Err(failure) = work(&context) else {
                return;
            };
            let is_app_running = context.lock_held().is_some();
            if is_app_running {
                log(format_args!(
                    "the secrets are no longer kept up to date: {failure}"
                ));
            } else {
                debug!("a thread stops, since the app has ended");
            }
        };
        if let Err(error) = thread::Builder::new().spawn(run) {
            log(format_args!("cannot start a thread: {error}"));
        }
    }
}

pub fn app_has_ended() -> Failure {
    Failure::new("the app has ended")
}
