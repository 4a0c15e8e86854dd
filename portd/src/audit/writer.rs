//! The thread that appends entries to the audit log, in batches.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use cloudtaser_audit::{Appender, Entry, LogFiles, Verdict};
use cloudtaser_protocol::SecretKey;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;

use super::journal::Journal;

/// Entries that wait together share one write and one sync, so a burst costs few of either.
const MAX_BATCH: usize = 256;
/// A write that takes longer is stuck, and the Port refuses its request.
const WRITE_DEADLINE: Duration = Duration::from_secs(8);

pub struct Writer {
    queue: mpsc::Sender<Job>,
    state: watch::Sender<WriterState>,
}

#[derive(Clone)]
pub struct WriterState {
    pub files: LogFiles,
    /// Why the latest write failed.
    pub fault: Option<String>,
    busy_since: Option<Instant>,
}

enum Job {
    Write(PendingEntry),
    /// Find out whether the log can be written, without adding to it.
    Check,
}

struct PendingEntry {
    entry: Box<Entry>,
    /// The thread sends on this when the entry is on disk, and drops it otherwise.
    written: oneshot::Sender<()>,
}

impl Writer {
    pub fn start(files: LogFiles, key: Arc<SecretKey>) -> io::Result<Self> {
        let fault = files.check().err();
        let state = watch::Sender::new(WriterState {
            fault: fault.map(|error| describe_fault(&files, &error)),
            files,
            busy_since: None,
        });
        let (queue, jobs) = mpsc::channel(MAX_BATCH);
        let journal = Journal::start()?;
        let shared_state = state.clone();
        thread::Builder::new()
            .name("audit".into())
            .spawn(move || keep_writing(jobs, Appender::new(key), &shared_state, &journal))?;
        Ok(Self { queue, state })
    }

    /// Returns the request's id once the entry is on disk, or nothing if the write failed or is stuck.
    pub async fn write(&self, entry: Entry) -> Option<String> {
        let request_id = entry.record.request.clone();
        let (written, confirmation) = oneshot::channel();
        let job = Job::Write(PendingEntry {
            entry: Box::new(entry),
            written,
        });
        let is_written = async { self.queue.send(job).await.is_ok() && confirmation.await.is_ok() };
        match timeout(WRITE_DEADLINE, is_written).await {
            Ok(true) => Some(request_id),
            // The thread has logged why.
            Ok(false) => None,
            Err(_) => {
                tracing::debug!(request = request_id, "gave up waiting for the audit log");
                None
            }
        }
    }

    pub fn state_and_recheck(&self) -> WriterState {
        let state = self.state.borrow().clone();
        if state.fault.is_some() && state.busy_since.is_none() {
            // If the queue is full, the writes in it do the same job.
            _ = self.queue.try_send(Job::Check);
        }
        state
    }

    pub fn files(&self) -> LogFiles {
        self.state.borrow().files.clone()
    }

    pub fn set_files(&self, files: LogFiles) {
        self.state.send_modify(|state| state.files = files);
    }
}

impl WriterState {
    pub fn is_stuck(&self) -> bool {
        self.busy_since
            .is_some_and(|since| since.elapsed() > WRITE_DEADLINE)
    }
}

pub fn describe_fault(files: &LogFiles, error: &io::Error) -> String {
    let next_step = match error.kind() {
        io::ErrorKind::ReadOnlyFilesystem => {
            "Under systemd, add its folder to the unit's ReadWritePaths="
        }
        io::ErrorKind::StorageFull => "Make room on its disk",
        _ => "Mend that, or change audit_file in the settings",
    };
    format!(
        "cannot write the audit log {}: {error}. {next_step}",
        files.path.display()
    )
}

fn keep_writing(
    mut queue: mpsc::Receiver<Job>,
    mut appender: Appender,
    state: &watch::Sender<WriterState>,
    journal: &Journal,
) {
    let mut jobs = Vec::new();
    while queue.blocking_recv_many(&mut jobs, MAX_BATCH) > 0 {
        let batch: Vec<_> = jobs.drain(..).filter_map(entry_to_write).collect();
        match write_batch(&batch, &mut appender, state) {
            Ok(()) => {
                for PendingEntry { entry, written } in batch {
                    // The request may have stopped waiting.
                    _ = written.send(());
                    journal.mirror(entry);
                }
            }
            // It was only a check, and the status reports the fault.
            Err(_) if batch.is_empty() => {}
            Err(fault) => tracing::error!(lost = batch.len(), "{fault}"),
        }
    }
}

fn entry_to_write(job: Job) -> Option<PendingEntry> {
    let Job::Write(pending) = job else {
        return None;
    };
    // A request that gave up waiting was refused, so it must not be recorded as allowed.
    if pending.written.is_closed() && matches!(pending.entry.verdict, Verdict::Allowed) {
        return None;
    }
    Some(pending)
}

/// With an empty batch, this only checks that the log can be written.
fn write_batch(
    batch: &[PendingEntry],
    appender: &mut Appender,
    state: &watch::Sender<WriterState>,
) -> Result<(), String> {
    let entries = Vec::from_iter(batch.iter().map(|pending| pending.entry.as_ref()));

    state.send_modify(|state| state.busy_since = Some(Instant::now()));
    let files = state.borrow().files.clone();
    let outcome = if batch.is_empty() {
        files.check()
    } else {
        appender.append(&files, &entries)
    };
    let outcome = outcome.map_err(|error| describe_fault(&files, &error));
    state.send_modify(|state| {
        state.fault = outcome.clone().err();
        state.busy_since = None;
    });
    outcome
}

#[cfg(test)]
mod tests {
    use cloudtaser_audit::{Event, Record};

    use super::*;

    #[test]
    fn a_request_that_gave_up_waiting_is_recorded_as_refused_but_never_as_allowed() {
        let job = |verdict| {
            let (written, confirmation) = oneshot::channel();
            let entry = Box::new(Record::new(Event::Delivery).finish(verdict));
            (Job::Write(PendingEntry { entry, written }), confirmation)
        };
        let (waiting, _confirmation) = job(Verdict::Allowed);
        assert!(entry_to_write(waiting).is_some());
        let (abandoned, _) = job(Verdict::Allowed);
        assert!(entry_to_write(abandoned).is_none());
        let (abandoned, _) = job(Verdict::refused("NoGrant", ""));
        assert!(entry_to_write(abandoned).is_some());
    }
}
