//! How a daemon says how it stands without listening on anything: it tells systemd, and rewrites a file each second.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cloudtaser_protocol::text::{clipped, printable};
use jiff::Timestamp;
use sd_notify::NotifyState;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{files, stamp};

const FORMAT: u32 = 1;
pub const INTERVAL: Duration = Duration::from_secs(1);
/// A daemon whose report is older than this is frozen, or was killed.
const STALE_AFTER: Duration = Duration::from_secs(10);
/// systemd drops a notification of over 4 KiB whole, the watchdog's part too.
const MAX_LINE_BYTES: usize = 1024;

#[derive(Serialize, Deserialize)]
pub struct Report<T> {
    format: u32,
    pub time: Timestamp,
    pub pid: u32,
    pub version: String,
    /// What `systemctl status` shows.
    pub line: String,
    /// Whether secrets can flow through this daemon. An upgrade that loses this is rolled back.
    pub serving: bool,
    /// Each names its next step, and the gravest is first.
    pub faults: Vec<String>,
    #[serde(flatten)]
    pub details: T,
}

impl<T> Report<T> {
    pub fn new(summary: &str, serving: bool, faults: Vec<String>, details: T) -> Self {
        let line = faults.first().map_or_else(
            || summary.to_owned(),
            |fault| format!("{fault} [{summary}]"),
        );
        let (line, version) = (printable(&line), stamp::version().to_owned());
        Self {
            format: FORMAT,
            time: Timestamp::now(),
            pid: std::process::id(),
            version,
            line,
            serving,
            faults,
            details,
        }
    }

    pub fn is_fresh(&self) -> bool {
        Timestamp::now().duration_since(self.time).unsigned_abs() < STALE_AFTER
    }
}

impl<T: DeserializeOwned> Report<T> {
    /// Absent if the daemon has not started, or has stopped cleanly.
    pub fn read(file: &Path) -> Result<Option<Self>> {
        let read = || match File::open(file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            opened => {
                let report: Self = serde_json::from_reader(BufReader::new(opened?))?;
                ensure!(
                    report.format == FORMAT,
                    "it has format {}. Upgrade this program",
                    report.format
                );
                Ok(Some(report))
            }
        };
        read().with_context(|| format!("cannot read {}", file.display()))
    }
}

/// Whether the daemon's real work is moving. Only then is the watchdog fed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Work {
    Moving,
    Stuck,
}

/// The first report tells systemd that the daemon is ready. Dropping this removes the file.
pub struct Reporter {
    file: PathBuf,
    ready: bool,
    warned: bool,
}

impl Reporter {
    pub fn new(file: PathBuf) -> Self {
        Self {
            file,
            ready: false,
            warned: false,
        }
    }

    pub fn publish(&mut self, report: &Report<impl Serialize>, work: Work) {
        if let Err(error) = self.write(report)
            && !std::mem::replace(&mut self.warned, true)
        {
            tracing::warn!(
                "cannot write {}, so `status` will not see this daemon: {error}",
                self.file.display()
            );
        }
        let line = clipped(&report.line, MAX_LINE_BYTES);
        let mut states = vec![NotifyState::Status(&line)];
        states.extend((work == Work::Moving).then_some(NotifyState::Watchdog));
        states.extend((!self.ready).then_some(NotifyState::Ready));
        self.ready |= sd_notify::notify(&states).is_ok();
    }

    /// Nothing is synced: the file is worthless after a crash.
    fn write(&self, report: &Report<impl Serialize>) -> io::Result<()> {
        let next = self.file.with_added_extension("new");
        fs::create_dir_all(files::folder_of(&self.file))?;
        fs::write(&next, serde_json::to_vec(report)?)?;
        fs::set_permissions(&next, fs::Permissions::from_mode(0o644))?;
        fs::rename(next, &self.file)
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.file);
    }
}

/// Tells systemd that `reload` is under way, and then that it is done.
pub async fn while_reloading(reload: impl Future<Output = ()>) {
    _ = sd_notify::notify(&[NotifyState::Reloading]);
    reload.await;
    _ = sd_notify::notify(&[NotifyState::Ready]);
}
