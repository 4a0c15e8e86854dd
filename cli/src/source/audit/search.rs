//! `source audit`: searches or follows the Port's audit log.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use cloudtaser_audit::{Entry, Reader};
use cloudtaser_host::note;
use cloudtaser_host::output::counted;
use cloudtaser_protocol::text::{character_name, is_invisible, printable_json};
use cloudtaser_protocol::{Label, Workload, covers};
use jiff::Timestamp;

use super::logs::{explain_read_error, own_log, parse_time};
use crate::source::host::Host;

const FOLLOW_POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Search {
    #[arg(long, value_name = "NAME")]
    cluster: Option<Label>,
    /// One service account, or every one in a namespace
    #[arg(long, value_name = "NAMESPACE[/SERVICE_ACCOUNT]", value_parser = parse_workload_or_namespace)]
    workload: Option<String>,
    /// Requests that named this path. '+' stands for one segment, and a final '*' for the rest
    #[arg(long, value_parser = parse_visible_text)]
    path: Option<String>,
    #[arg(long, value_parser = ["allowed", "refused", "failed"])]
    result: Option<String>,
    /// The id in a wrapper's message
    #[arg(long, value_name = "ID")]
    request: Option<String>,
    /// An age such as 90m, a local date and time such as '2026-03-02 09:00', or RFC 3339
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// As --since
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<Timestamp>,
    /// Go on with new records as they are written
    #[arg(long, short, conflicts_with = "until")]
    pub follow: bool,
    /// Print the records as they are stored, one on each line
    #[arg(long)]
    json: bool,
}

pub async fn run(host: &Host, arguments: Search) -> Result<()> {
    let path = own_log(host)?.path;
    let explain = |error| explain_read_error(&error, &path);
    let mut reader = Reader::new(&path);
    if let Some(since) = arguments.since {
        reader.skip_until(since).map_err(explain)?;
    }
    let mut output = io::BufWriter::new(io::stdout());
    let mut has_matched = false;
    loop {
        let mut damaged_lines = 0;
        while let Some(line) = reader.next_line().map_err(explain)? {
            let Ok(entry) = serde_json::from_slice::<Entry>(&line) else {
                damaged_lines += 1;
                continue;
            };
            if !arguments.selects(&entry) {
                continue;
            }
            has_matched = true;
            let written = if arguments.json {
                let stored = String::from_utf8_lossy(&line);
                writeln!(output, "{}", printable_json(stored.trim_end()))
            } else {
                writeln!(output, "{:.3} {entry}", entry.time)
            };
            if is_output_closed(written)? {
                return Ok(());
            }
        }
        if damaged_lines > 0 {
            note!(
                "Skipped {} that held no whole record. A power cut can leave one.",
                counted(damaged_lines, "line")
            );
        }
        if !has_matched && !arguments.follow {
            let hint = if arguments.path.is_some() {
                " A KV v2 path includes data/."
            } else {
                ""
            };
            note!("No record matches.{hint}");
        }
        if is_output_closed(output.flush())? || !arguments.follow {
            return Ok(());
        }
        tokio::time::sleep(FOLLOW_POLL).await;
    }
}

impl Search {
    /// Whether the entry passes every filter that was given.
    fn selects(&self, entry: &Entry) -> bool {
        let record = &entry.record;
        let has_cluster = |name: &Label| record.cluster.as_deref() == Some(name.as_str());
        let has_workload_or_namespace = |wanted: &String| {
            record.workload().as_ref() == Some(wanted)
                || record
                    .container
                    .as_ref()
                    .is_some_and(|container| container.namespace == *wanted)
        };
        let has_path = |pattern: &String| record.paths.iter().any(|path| covers(pattern, path));
        self.cluster.as_ref().is_none_or(has_cluster)
            && self.workload.as_ref().is_none_or(has_workload_or_namespace)
            && self.path.as_ref().is_none_or(has_path)
            && self
                .result
                .as_ref()
                .is_none_or(|result| result == entry.verdict.name())
            && self.request.as_ref().is_none_or(|id| *id == record.request)
            && self.since.is_none_or(|since| entry.time >= since)
            && self.until.is_none_or(|until| entry.time < until)
    }
}

/// The output's reader may end first, as in `source audit | head`, and that is no fault.
pub fn is_output_closed(written: io::Result<()>) -> Result<bool> {
    match written {
        Ok(()) => Ok(false),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(true),
        Err(error) => Err(error).context("cannot print"),
    }
}

pub fn parse_visible_text(text: &str) -> Result<String, String> {
    match text.chars().find(|character| is_invisible(*character)) {
        Some(character) => Err(format!("it contains {}", character_name(character))),
        None => Ok(text.into()),
    }
}

fn parse_workload_or_namespace(text: &str) -> Result<String> {
    if text.contains('/') {
        Ok(text.parse::<Workload>()?.to_string())
    } else {
        Ok(text.parse::<Label>()?.to_string())
    }
}
