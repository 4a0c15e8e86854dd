//! What the wrapper tells its cluster, which makes an Event of it.

use std::sync::Arc;

use cloudtaser_protocol::Refusal;
use cloudtaser_protocol::wire::Report;
use cloudtaser_protocol::wire::report::Kind;
use tracing::debug;

use super::context::Context;
use super::pauses::Attempts;
use crate::log::log;

/// An Event is only news for so long. The log has it anyway.
const MAX_ATTEMPTS: usize = 8;

pub fn log_and_send_in_background(context: &Arc<Context>, kind: Kind, message: String) {
    log(&message);
    context.spawn(move |context| {
        send(context, &new_report(kind, message));
        Ok(())
    });
}

pub fn log_and_send(context: &Context, kind: Kind, message: String) {
    log(&message);
    send(context, &new_report(kind, message));
}

/// Says that this container could not start now. The caller waits, so that a later report cannot overtake this one.
pub fn send_unreadable(context: &Context, refusal: &Refusal) {
    let message = format!("the app keeps its values, since {}", refusal.one_line());
    log(&message);
    let report = Report {
        is_unreadable: true,
        ..new_report(Kind::NotRotated, message)
    };
    send(context, &report);
}

/// Takes [`send_unreadable`] back. The caller waits here too.
pub fn send_readable(context: &Context) {
    send(context, &new_report(Kind::Readable, String::new()));
}

pub fn new_report(kind: Kind, message: String) -> Report {
    Report {
        kind: kind.into(),
        message,
        ..Report::default()
    }
}

pub fn send(context: &Context, report: &Report) {
    let mut attempts = Attempts::begin("an Event");
    for _ in 0..MAX_ATTEMPTS {
        match context.remote.report(report.clone()) {
            Ok(_) => return,
            Err(fault) if fault.retry => attempts.sleep_after(&fault),
            Err(_) => break,
        }
    }
    debug!(kind = ?report.kind(), "a report is given up");
}
