//! Finds the audit logs that a command is to read, and reads the times that limit it.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cloudtaser_audit::LogFiles;
use cloudtaser_host::files::folder_of;
use jiff::tz::TimeZone;
use jiff::{Timestamp, civil};

use crate::source::host::Host;

const USUAL_NAME: &str = "audit.jsonl";

pub fn own_log(host: &Host) -> Result<LogFiles> {
    let config = host
        .port_config()?
        .context("this host has no Port. The audit log is on the Port's host")?;
    let files = config.audit();
    ensure!(
        files.path.is_file() || !files.path.exists(),
        "the audit log {} is not a file, so it cannot be read back",
        files.path.display()
    );
    Ok(files)
}

/// The log that a user names by its file or its folder. A misspelt name must not read as an empty log.
pub fn copied_log(given: &Path) -> Result<PathBuf> {
    let log = if given.is_dir() {
        given.canonicalize()?.join(USUAL_NAME)
    } else {
        given.to_owned()
    };
    if given.is_dir() && check_parts(&log)? {
        return Ok(log);
    }
    let log = log.canonicalize().with_context(|| {
        format!(
            "cannot read {}. Name a Port's {USUAL_NAME}, or a copy of its folder",
            log.display()
        )
    })?;
    ensure!(
        log.is_file(),
        "{} is not a file. Save the log to one",
        given.display()
    );
    check_parts(&log)?;
    Ok(log)
}

/// Refuses a rotated file that someone has packed, which would be passed over. Returns whether the log has any part.
fn check_parts(log: &Path) -> Result<bool> {
    let mut has_any = false;
    let entries = fs::read_dir(folder_of(log)).map_err(|error| explain_read_error(&error, log))?;
    for entry in entries {
        let file = entry?.path();
        let unpacked = file.with_extension("");
        ensure!(
            unpacked == log || !LogFiles::owns(log, &unpacked) || unpacked.exists(),
            "{} would be left out. Unpack it, or move it away",
            file.display()
        );
        has_any |= LogFiles::owns(log, &file);
    }
    Ok(has_any)
}

pub fn explain_read_error(error: &io::Error, path: &Path) -> anyhow::Error {
    let path = path.display();
    if error.kind() == io::ErrorKind::NotFound {
        anyhow!("there is no audit log at {path} yet. Start the Port")
    } else {
        anyhow!("cannot read {path}: {error}. It takes root, or the group cloudtaser-port")
    }
}

pub fn parse_time(text: &str) -> Result<Timestamp> {
    if let Ok(time) = text.parse() {
        return Ok(time);
    }
    if let Ok(local) = text.parse::<civil::DateTime>()
        && let Ok(time) = TimeZone::system().to_timestamp(local)
    {
        return Ok(time);
    }
    if let Ok(age) = humantime::parse_duration(text.trim_end_matches("ago"))
        && let Ok(time) = Timestamp::now().checked_sub(age)
    {
        return Ok(time);
    }
    bail!("write it like 90m, '2026-03-02 09:00' or 2026-03-02T08:00:00Z")
}
