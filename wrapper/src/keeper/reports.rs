//! What the wrapper tells its cluster, which makes an Event of it and replaces the pod where that is asked for.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use cloudtaser_protocol::wire::Report;
use cloudtaser_protocol::wire::report::Kind;

use super::Keeper;
use super::patience::Patience;
use crate::init::Order;
use crate::{log, remote};

/// An Event is only news for so long. The log has it anyway.
const EVENT_ATTEMPTS: usize = 8;
const TURN_PAUSE: Duration = Duration::from_secs(3);

impl Keeper {
    pub(super) fn tell(self: &Arc<Self>, kind: Kind, message: String) {
        log(&message);
        self.in_background(move |keeper| {
            let (report, mut patience) = (
                Report {
                    kind: kind.into(),
                    message,
                    outdated_seconds: 0,
                },
                Patience::new(),
            );
            for _ in 0..EVENT_ATTEMPTS {
                match remote::report(&keeper.settings, report.clone()) {
                    Err(fault) if fault.retry => patience.wait_after("an Event", &fault),
                    _ => break,
                }
            }
            Ok(())
        });
    }

    pub(super) fn ask_for_replacement(self: &Arc<Self>, message: String) {
        log(format_args!("{message}, so this pod asks to be replaced"));
        self.is_outdated.store(true, Relaxed);
        if self.is_asking.swap(true, Relaxed) {
            return;
        }
        self.in_background(move |keeper| {
            let (since, mut patience) = (Instant::now(), Patience::new());
            loop {
                let outdated_seconds = since.elapsed().as_secs().try_into().unwrap_or(u32::MAX);
                let report = Report {
                    kind: Kind::Outdated.into(),
                    message: message.clone(),
                    outdated_seconds,
                };
                match remote::report(&keeper.settings, report) {
                    Ok(heard) if heard.wait => {
                        thread::sleep(TURN_PAUSE.mul_f32(0.5 + fastrand::f32()))
                    }
                    Ok(_) => break,
                    Err(fault) => patience.wait_after("the replacement", &fault),
                }
            }
            keeper.is_asking.store(false, Relaxed);
            Ok(())
        });
    }

    /// Another replica may have asked for the restart that now stops this one. Unless the broker confirms that,
    /// [`Order::StopDraining`] follows.
    pub fn may_be_replaced_now(self: &Arc<Self>) -> bool {
        if self.by_replacement && !self.is_outdated.load(Relaxed) {
            self.in_background(|keeper| {
                let report = Report {
                    kind: Kind::Stopping.into(),
                    ..Report::default()
                };
                if !remote::report(&keeper.settings, report).is_ok_and(|heard| heard.replacing) {
                    keeper.orders.give(Order::StopDraining);
                }
                Ok(())
            });
        }
        self.by_replacement
    }
}
