//! Archives the audit log's full files. It runs apart from the writer, so that compressing delays no delivery.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cloudtaser_audit::{LogFiles, Usage};
use cloudtaser_protocol::SecretKey;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::log::AuditLog;

/// How often the archiver looks for full files.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(30);
/// Records also expire while nothing is written, so the archiver runs at least this often.
const LONGEST_IDLE_TIME: Duration = Duration::from_secs(3600);

pub struct Archiver {
    log: Arc<AuditLog>,
    /// It signs the notes of what is deleted.
    key: Arc<SecretKey>,
    usage: Mutex<Result<Vec<Usage>, String>>,
}

struct LastRun {
    files: LogFiles,
    ended_at: Instant,
    succeeded: bool,
}

impl Archiver {
    pub fn new(log: Arc<AuditLog>, key: Arc<SecretKey>) -> Self {
        Self {
            log,
            key,
            usage: Mutex::new(Ok(Vec::new())),
        }
    }

    pub async fn keep_archiving(&self) {
        let mut last_run: Option<LastRun> = None;
        loop {
            let files = self.log.files();
            let is_up_to_date = last_run
                .as_ref()
                .is_some_and(|run| run.still_holds_for(&files));
            let mut pause = LOOK_INTERVAL;
            if let Some(usage) = run_if_needed(files.clone(), self.key.clone(), is_up_to_date).await
            {
                if usage.is_err() {
                    pause = RETRY_PAUSE;
                }
                last_run = Some(LastRun {
                    files,
                    ended_at: Instant::now(),
                    succeeded: usage.is_ok(),
                });
                *self.usage.lock() = usage.map_err(|error| error.to_string());
            }
            sleep(pause).await;
        }
    }

    /// What each cluster took of the archive after the last run, or why that run failed.
    pub fn usage(&self) -> Result<Vec<Usage>, String> {
        self.usage.lock().clone()
    }
}

impl LastRun {
    /// Whether only a new full file would call for another run.
    fn still_holds_for(&self, files: &LogFiles) -> bool {
        self.succeeded && self.files == *files && self.ended_at.elapsed() < LONGEST_IDLE_TIME
    }
}

/// Returns nothing if there was nothing to do.
async fn run_if_needed(
    files: LogFiles,
    key: Arc<SecretKey>,
    is_up_to_date: bool,
) -> Option<io::Result<Vec<Usage>>> {
    let run = move || {
        let is_idle = is_up_to_date && matches!(files.has_files_to_archive(), Ok(false));
        if is_idle || !files.path.is_file() {
            return None;
        }
        Some(files.archive_and_prune(Timestamp::now(), &key))
    };
    match spawn_blocking(run).await {
        Ok(outcome) => outcome,
        Err(error) => {
            tracing::debug!(%error, "the archiver's task did not finish");
            None
        }
    }
}
