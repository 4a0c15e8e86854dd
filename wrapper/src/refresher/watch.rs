//! The thread that watches the KV paths. It performs the actions of the client's `WatchScheduler`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use cloudtaser_client::leases::RestartPlace;
use cloudtaser_client::watch::{Action, Event, WatchScheduler};
use cloudtaser_protocol::Secret;
use cloudtaser_protocol::wire::fetch_request::Purpose;
use fastrand::Rng;

use super::changes::Refresh;
use super::context::Context;
use super::{pauses, reports, update};
use crate::failure::Failure;
use crate::secrets::{LockedMessage, run_and_wipe_stack};

/// Returns once no watch ticket is held.
pub fn run(context: &Arc<Context>) -> Result<(), Failure> {
    let mut scheduler = WatchScheduler::new(Rng::new(), Instant::now());
    let mut watcher = Watcher {
        context,
        notice_ticket: None,
    };
    let mut actions = VecDeque::from([Action::Watch]);
    while let Some(action) = actions.pop_front() {
        if let Some(event) = watcher.perform(action)? {
            actions.extend(scheduler.handle(event, Instant::now()));
        }
    }
    Ok(())
}

struct Watcher<'a> {
    context: &'a Arc<Context>,
    /// The ticket in the last watch's notice, for the versions that the Port has seen.
    notice_ticket: Option<Secret>,
}

impl Watcher<'_> {
    fn perform(&mut self, action: Action) -> Result<Option<Event>, Failure> {
        match action {
            Action::Watch => return self.watch(),
            Action::Read => return Ok(Some(self.read())),
            Action::ReportUnreadable(refusal) => {
                reports::send_unreadable(self.context, &refusal);
                return Ok(Some(Event::UnreadableReported(refusal)));
            }
            Action::ReportReadable => reports::send_readable(self.context),
            Action::SkipChange => run_and_wipe_stack(|| self.hold_notice_ticket())?,
            Action::Sleep(pause) => thread::sleep(pause),
            Action::PauseAfterFailedWatch(fault, pause) => {
                pauses::log_and_sleep("the watch", &fault, pause);
            }
            Action::PauseAfterFailedRead(fault, pause) => {
                pauses::log_and_sleep("a changed secret", &fault, pause);
            }
        }
        Ok(None)
    }

    /// Returns no event if there is no ticket to watch with, which ends the thread.
    fn watch(&mut self) -> Result<Option<Event>, Failure> {
        self.notice_ticket = None;
        let Some(ticket) = run_and_wipe_stack(|| self.held_ticket())? else {
            return Ok(None);
        };
        let event = match self.context.remote.wait(Purpose::Watch, ticket) {
            Ok(notice) => {
                self.notice_ticket = notice.watch_ticket;
                Event::Changed {
                    has_new_ticket: self.notice_ticket.is_some(),
                }
            }
            Err(fault) => Event::WatchFailed(fault),
        };
        Ok(Some(event))
    }

    fn read(&self) -> Event {
        let outcome = run_and_wipe_stack(|| {
            update::read_and_apply(
                self.context,
                Refresh::KeyValue,
                self.notice_ticket.clone(),
                RestartPlace::AnotherPodIfPossible,
            )
        });
        match outcome {
            Ok(_) => Event::Read,
            Err(fault) => Event::ReadFailed(fault),
        }
    }

    fn held_ticket(&self) -> Result<Option<Secret>, Failure> {
        Ok(self.context.open_delivery()?.watch_ticket)
    }

    fn hold_notice_ticket(&mut self) -> Result<(), Failure> {
        if let Some(held) = self.context.lock_held().as_mut() {
            let mut delivery = held.delivery.open()?;
            delivery.watch_ticket = self.notice_ticket.take();
            held.delivery = LockedMessage::new(&delivery)?;
        }
        Ok(())
    }
}
