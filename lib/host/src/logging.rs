//! Where a daemon's log goes: standard error, in the form that the journal wants if that is the reader.

use std::{env, fmt, io};

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

/// Libraries stay silent at every level, since their records can quote requests and replies.
pub fn start() {
    let log =
        tracing_subscriber::registry().with(Targets::new().with_target("cloudtaser", Level::INFO));
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    if stderr_is_the_journal() {
        log.with(lines.event_format(WithPriority)).init()
    } else {
        log.with(lines).init()
    }
}

/// Runs `log` under systemd only. Its events go to the journal with each field as one that `journalctl` can match.
///
/// The socket lasts no longer than that, since `ss --listening` would show it.
pub fn with_journal_fields(log: impl FnOnce()) {
    if let Some(Ok(journal)) = stderr_is_the_journal().then(tracing_journald::layer) {
        tracing::subscriber::with_default(
            tracing_subscriber::registry().with(journal.with_field_prefix(None)),
            log,
        );
    }
}

/// The variable alone is not enough: a child of a service inherits it with its output redirected.
fn stderr_is_the_journal() -> bool {
    let stderr = rustix::fs::fstat(io::stderr()).map(|it| format!("{}:{}", it.st_dev, it.st_ino));
    stderr.is_ok_and(|stderr| env::var("JOURNAL_STREAM") == Ok(stderr))
}

/// The journal adds the time itself, and takes a syslog priority from the start of a line.
struct WithPriority;

impl<S: Subscriber + for<'a> LookupSpan<'a>, F: for<'a> FormatFields<'a> + 'static>
    FormatEvent<S, F> for WithPriority
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, F>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let priority = match *event.metadata().level() {
            Level::ERROR => 3,
            Level::WARN => 4,
            _ => 6,
        };
        write!(line, "<{priority}>")?;
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
