//! The thread that holds the leases. It performs the actions of the client's `LeaseScheduler`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use cloudtaser_client::leases::{Action, AppPolicy, Event, LeaseScheduler, RestartPlace};
use cloudtaser_protocol::launch::Rotation;
use cloudtaser_protocol::wire::Notice;
use cloudtaser_protocol::wire::fetch_request::Purpose;
use cloudtaser_protocol::wire::report::Kind;
use cloudtaser_protocol::{Reason, Secret};
use fastrand::Rng;
use tracing::debug;

use super::changes::{Output, Refresh, impact_of};
use super::context::Context;
use super::pauses::{self, Attempts};
use super::reports;
use super::update::{self, Updated};
use crate::failure::Failure;
use crate::orders::{AfterStop, AppChange, Order};
use crate::secrets::{LockedMessage, run_and_wipe_stack};

type Ticket = LockedMessage<Secret>;

/// Returns once no lease is held, or the app has been stopped for good.
pub fn run(context: &Arc<Context>) -> Result<(), Failure> {
    let pod = &context.pod;
    let policy = AppPolicy {
        grace: pod.grace,
        expects_restarts: context.settings.rotation == Rotation::Restart || pod.is_replaceable,
        runs_once: pod.runs_once,
    };
    let mut scheduler = LeaseScheduler::new(policy, Rng::new());
    let mut holder = LeaseHolder {
        context,
        lease_ends: None,
    };
    let mut actions = VecDeque::from([Action::RenewUntilEnding]);
    while let Some(action) = actions.pop_front() {
        if let Some(event) = holder.perform(action)? {
            actions.extend(scheduler.handle(event, Instant::now()));
        }
    }
    Ok(())
}

struct LeaseHolder<'a> {
    context: &'a Arc<Context>,
    /// It gets a message when one of the leases that are renewed to the end has ended.
    lease_ends: Option<Receiver<()>>,
}

impl LeaseHolder<'_> {
    fn perform(&mut self, action: Action) -> Result<Option<Event>, Failure> {
        match action {
            Action::RenewUntilEnding => return self.renew_until_ending(),
            Action::Replace(place) => return Ok(Some(self.replace(place)?)),
            Action::RenewToTheEndInBackground => self.renew_to_the_end_in_background()?,
            Action::WarnOfStop(time_left) => self.warn(time_left, "stopped"),
            Action::WarnOfRestart(time_left) => self.warn(time_left, "restarted"),
            Action::WaitForLeaseEnd { deadline } => self.wait_for_lease_end(deadline),
            Action::StopApp => {
                let stop = AppChange::Stop(AfterStop::Fail);
                self.context.orders.send(Order::Change(stop));
            }
            Action::ReportNotReplaced(refusal) => {
                let cause = refusal.one_line();
                self.report(format!(
                    "a lease is ending, and is not replaced, since {cause}"
                ));
            }
            Action::PauseAfterFailedReplace(fault, pause) => {
                pauses::log_and_sleep("new credentials", &fault, pause);
            }
            Action::Sleep(pause) => thread::sleep(pause),
        }
        Ok(None)
    }

    /// Returns no event if there is no lease, which ends the thread.
    fn renew_until_ending(&self) -> Result<Option<Event>, Failure> {
        let Some(ticket) = run_and_wipe_stack(|| self.held_ticket())? else {
            return Ok(None);
        };
        let notice = renew(self.context, Purpose::Renew, &ticket)?;
        Ok(Some(Event::LeaseEnding {
            time_left: Duration::from_secs(notice.seconds_left.into()),
            needs_restart: run_and_wipe_stack(|| self.has_credentials_in_variables())?,
        }))
    }

    fn renew_to_the_end_in_background(&mut self) -> Result<(), Failure> {
        let mut remaining_leases = run_and_wipe_stack(|| self.held_ticket())?;
        let (lease_ended, lease_ends) = mpsc::sync_channel(1);
        self.lease_ends = Some(lease_ends);
        self.context.spawn(move |context| {
            while let Some(ticket) = remaining_leases {
                let notice = renew(context, Purpose::RenewToTheEnd, &ticket)?;
                remaining_leases = lock_ticket(notice.lease_ticket)?;
                // It fails where an earlier end is still unread, or where nobody waits for these leases.
                _ = lease_ended.try_send(());
            }
            Ok(())
        });
        Ok(())
    }

    /// The wait also ends with the renewing thread, so every outcome means the same.
    fn wait_for_lease_end(&self, deadline: Option<Instant>) {
        let Some(lease_ends) = &self.lease_ends else {
            return;
        };
        match deadline {
            Some(deadline) => {
                _ = lease_ends.recv_timeout(deadline.saturating_duration_since(Instant::now()));
            }
            None => _ = lease_ends.recv(),
        }
    }

    fn replace(&self, place: RestartPlace) -> Result<Event, Failure> {
        // This fails once the app has ended, which ends the thread and so the retries.
        run_and_wipe_stack(|| self.context.open_delivery().map(drop))?;
        let outcome = run_and_wipe_stack(|| {
            update::read_and_apply(self.context, Refresh::NonKeyValue, None, place)
        });
        Ok(match outcome {
            Ok(Updated::Applied) => Event::Replaced,
            Ok(Updated::LeftToAnotherPod) => Event::LeftToAnotherPod,
            Err(fault) => Event::ReplaceFailed(fault),
        })
    }

    fn warn(&self, time_left: Duration, fate: &str) {
        let time_left = humantime::format_duration(time_left);
        self.report(format!(
            "a lease ends in {time_left}, and the app is {fate} before that"
        ));
    }

    fn report(&self, message: String) {
        reports::log_and_send_in_background(self.context, Kind::LeaseEnding, message);
    }

    fn held_ticket(&self) -> Result<Option<Ticket>, Failure> {
        lock_ticket(self.context.open_delivery()?.lease_ticket)
    }

    fn has_credentials_in_variables(&self) -> Result<bool, Failure> {
        let variables = self.context.open_delivery()?.variables;
        let credentials = variables.iter().filter(|variable| variable.is_dynamic);
        let settings = &self.context.settings;
        let impact = impact_of(
            &credentials.map(Output::of).collect(),
            Refresh::NonKeyValue,
            settings.rotation,
            &settings.stand_ins,
        );
        Ok(impact.is_some_and(|impact| impact.has_variables))
    }
}

/// Repeats the request until it is answered. A ticket that is dead gives an empty notice.
fn renew(context: &Context, purpose: Purpose, ticket: &Ticket) -> Result<Notice, Failure> {
    let mut attempts = Attempts::begin("the renewal");
    loop {
        match context.remote.wait(purpose, ticket.open()?) {
            Ok(notice) => return Ok(notice),
            Err(fault) if fault.is(Reason::TicketDead) => {
                debug!(
                    ?purpose,
                    "the lease ticket is dead, so its leases count as ended"
                );
                return Ok(Notice::default());
            }
            Err(fault) => attempts.sleep_after(&fault),
        }
    }
}

fn lock_ticket(ticket: Option<Secret>) -> Result<Option<Ticket>, Failure> {
    ticket.as_ref().map(LockedMessage::new).transpose()
}
