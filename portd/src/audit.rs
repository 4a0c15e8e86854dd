//! Each request's record is on disk before its answer leaves, and is then mirrored to the journal.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Result, anyhow};
use cloudtaser_audit::{Entry, Files, Record, Usage, Verdict};
use cloudtaser_host::logging::with_journal_fields;
use cloudtaser_protocol::text::printable;
use cloudtaser_protocol::{Reason, Refusal};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};

use crate::metrics::Requests;

/// Records that wait together share one write and one sync, so a burst costs few of either.
const MAX_BATCH: usize = 256;
/// A write that takes longer is stuck, and its request is refused.
const WRITE_DEADLINE: Duration = Duration::from_secs(8);
/// Past this the journal misses records. It never holds up a delivery.
const JOURNAL_BACKLOG: usize = 4096;
const LOOK_FOR_FULL_FILES: Duration = Duration::from_secs(1);
const ARCHIVE_RETRY: Duration = Duration::from_secs(30);
/// Records also expire while nothing is written.
const LOOK_AT_AGES: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct WriterState {
    pub files: Files,
    /// Why the latest write failed.
    pub fault: Option<String>,
    busy_since: Option<Instant>,
}

impl WriterState {
    pub fn is_stuck(&self) -> bool {
        self.busy_since
            .is_some_and(|since| since.elapsed() > WRITE_DEADLINE)
    }
}

enum Job {
    Write(Box<Entry>, oneshot::Sender<()>),
    Check,
}

pub struct AuditLog {
    queue: mpsc::Sender<Job>,
    state: watch::Sender<WriterState>,
    /// As the archive stood when it was last tidied.
    archive: watch::Sender<Result<Vec<Usage>, String>>,
    pub requests: Requests,
}

impl AuditLog {
    /// A log that cannot be written does not stop the start: the Port's status then says so.
    pub fn open(files: Files) -> Result<Self> {
        let fault = files.check().err().map(|error| describe(&files, &error));
        let state = watch::Sender::new(WriterState {
            files,
            fault,
            busy_since: None,
        });
        let ((queue, jobs), (journal, to_mirror)) =
            (mpsc::channel(MAX_BATCH), sync_channel(JOURNAL_BACKLOG));
        let writers_state = state.clone();
        thread::Builder::new()
            .name("audit".into())
            .spawn(move || write_batches(&writers_state, jobs, &journal))?;
        thread::Builder::new()
            .name("journal".into())
            .spawn(move || mirror(&to_mirror))?;
        Ok(Self {
            queue,
            state,
            archive: watch::Sender::new(Ok(Vec::new())),
            requests: Requests::new(),
        })
    }

    pub fn move_to(&self, files: Files) -> Result<()> {
        files
            .check()
            .map_err(|error| anyhow!(describe(&files, &error)))?;
        self.state.send_modify(|state| state.files = files);
        Ok(())
    }

    /// A writer that has failed is also told to check again, so that a fault clears without waiting for a request.
    pub fn state(&self) -> WriterState {
        let state = self.state.borrow().clone();
        if state.fault.is_some() && state.busy_since.is_none() {
            _ = self.queue.try_send(Job::Check);
        }
        state
    }

    /// Returns the request's id. What cannot be recorded is refused.
    pub async fn allowed(&self, record: Record) -> Result<String, Refusal> {
        let written = self
            .write(record.clone().finish(Verdict::Allowed))
            .await
            .ok_or_else(unavailable);
        self.requests.count(
            &record,
            written
                .as_ref()
                .map_or_else(|refusal| refusal.reason.as_str(), |_| "allowed"),
        );
        written
    }

    pub fn fault(&self) -> Option<Refusal> {
        Some(self.state())
            .filter(|state| state.fault.is_some() || state.is_stuck())
            .map(|_| unavailable())
    }

    /// Returns the refusal, with the id of its record.
    pub async fn refused(&self, record: Record, refusal: Refusal) -> Refusal {
        self.requests.count(&record, &refusal.reason);
        let verdict = Verdict::refused(&refusal.reason, &refusal.message);
        Refusal {
            request_id: self.write(record.finish(verdict)).await.unwrap_or_default(),
            ..refusal
        }
    }

    pub async fn failed(&self, record: Record, why: &Refusal) {
        self.requests.count(&record, &why.reason);
        self.write(record.finish(Verdict::Failed {
            reason: why.reason.clone(),
            message: why.message.clone(),
        }))
        .await;
    }

    pub fn archive(&self) -> Result<Vec<Usage>, String> {
        self.archive.borrow().clone()
    }

    /// Apart from the writer, so that compressing delays no delivery.
    pub async fn keep_archiving(&self) {
        let mut last: Option<(Files, Instant)> = None;
        loop {
            let files = self.state.borrow().files.clone();
            let is_recent = last
                .as_ref()
                .is_some_and(|(tidied, at)| *tidied == files && at.elapsed() < LOOK_AT_AGES);
            let has_failed = self.archive.borrow().is_err();
            let tidy = move || {
                let is_idle =
                    is_recent && !has_failed && files.due().is_ok_and(|due| due.is_empty());
                (files.path.is_file() && !is_idle)
                    .then(|| (files.tidy(jiff::Timestamp::now()), files))
            };
            let mut pause = LOOK_FOR_FULL_FILES;
            if let Ok(Some((usage, files))) = tokio::task::spawn_blocking(tidy).await {
                if usage.is_err() {
                    pause = ARCHIVE_RETRY;
                }
                _ = self
                    .archive
                    .send_replace(usage.map_err(|error| error.to_string()));
                last = Some((files, Instant::now()));
            }
            sleep(pause).await;
        }
    }

    async fn write(&self, entry: Entry) -> Option<String> {
        let (request, (written, confirmation)) = (entry.record.request.clone(), oneshot::channel());
        let write = async {
            self.queue
                .send(Job::Write(entry.into(), written))
                .await
                .ok()?;
            confirmation.await.ok()
        };
        timeout(WRITE_DEADLINE, write).await.ok()?.map(|()| request)
    }
}

fn unavailable() -> Refusal {
    Reason::AuditUnavailable.refuse(
        "the Port cannot write its audit log, and delivers nothing that it cannot record",
        "On the EU host: cloudtaser-cli source status",
    )
}

pub fn describe(files: &Files, error: &io::Error) -> String {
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

fn write_batches(
    state: &watch::Sender<WriterState>,
    mut queue: mpsc::Receiver<Job>,
    journal: &SyncSender<Box<Entry>>,
) {
    let mut jobs = Vec::new();
    while queue.blocking_recv_many(&mut jobs, MAX_BATCH) > 0 {
        // A request that gave up waiting was refused, so it must not be recorded as allowed.
        let still_waiting = |job| match job {
            Job::Write(entry, written)
                if !written.is_closed() || !matches!(entry.verdict, Verdict::Allowed) =>
            {
                Some((entry, written))
            }
            _ => None,
        };
        let batch: Vec<_> = jobs.drain(..).filter_map(still_waiting).collect();
        let lines: String = batch.iter().map(|(entry, _)| entry.to_line()).collect();

        state.send_modify(|state| state.busy_since = Some(Instant::now()));
        let files = state.borrow().files.clone();
        let outcome = if batch.is_empty() {
            files.check()
        } else {
            files.append(&lines)
        };
        let fault = outcome.err().map(|error| describe(&files, &error));
        state.send_modify(|state| (state.fault, state.busy_since) = (fault.clone(), None));

        match fault {
            Some(fault) if !batch.is_empty() => tracing::error!(lost = batch.len(), "{fault}"),
            _ => batch
                .into_iter()
                .for_each(|(entry, written)| _ = (written.send(()), journal.try_send(entry))),
        }
    }
}

fn mirror(entries: &Receiver<Box<Entry>>) {
    for first in entries {
        with_journal_fields(|| {
            [first]
                .into_iter()
                .chain(entries.try_iter())
                .for_each(|entry| log_fields(&entry))
        });
    }
}

fn log_fields(entry: &Entry) {
    let (record, container) = (&entry.record, entry.record.container.as_ref());
    let reason = entry.verdict.reason();
    tracing::info!(
        request = record.request,
        event = record.event.name(),
        result = entry.verdict.name(),
        reason,
        cluster = record.cluster,
        fingerprint = record.fingerprint,
        workload = record.workload(),
        namespace = container.map(|it| &it.namespace),
        service_account = container.map(|it| &it.service_account),
        pod = container.map(|it| &it.pod),
        pod_uid = container.map(|it| &it.pod_uid),
        container = container.map(|it| &it.container),
        image = container.map(|it| &it.image),
        enforced = container.map(|it| it.enforced),
        role = record.role,
        paths = (!record.paths.is_empty()).then(|| printable(&record.paths.join(","))),
        "{entry}"
    );
}
