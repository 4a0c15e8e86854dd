//! `source audit`

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use cloudtaser_audit::{Entry, Reader};
use cloudtaser_host::note;
use cloudtaser_host::output::counted;
use cloudtaser_protocol::text::{character_name, is_invisible, printable_json};
use cloudtaser_protocol::{Label, Workload, covers};
use jiff::tz::TimeZone;
use jiff::{Timestamp, civil};

use super::Host;

const FOLLOW_POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, value_name = "NAME")]
    cluster: Option<Label>,
    /// One service account, or every one in a namespace
    #[arg(long, value_name = "NAMESPACE[/SERVICE_ACCOUNT]", value_parser = workload_or_namespace)]
    workload: Option<String>,
    /// Requests that named this path. '+' stands for one segment, and a final '*' for the rest
    #[arg(long, value_parser = visible)]
    path: Option<String>,
    #[arg(long, value_parser = ["allowed", "refused", "failed"])]
    result: Option<String>,
    /// The id in a wrapper's message
    #[arg(long, value_name = "ID")]
    request: Option<String>,
    /// An age such as 90m, a local date and time such as '2026-03-02 09:00', or RFC 3339
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<Timestamp>,
    /// As --since
    #[arg(long, value_name = "TIME", value_parser = moment)]
    until: Option<Timestamp>,
    /// Go on with new records as they are written
    #[arg(long, short, conflicts_with = "until")]
    follow: bool,
    /// Print the records as they are stored, one on each line
    #[arg(long)]
    json: bool,
}

pub async fn run(host: &Host, arguments: Arguments) -> Result<()> {
    let config = host
        .port_config()?
        .context("this host has no Port. The audit log is on the Port's host")?;
    let path = config.audit().path;
    ensure!(
        path.is_file() || !path.exists(),
        "the audit log {} is not a file, so it cannot be read back",
        path.display()
    );
    let unreadable = |error: io::Error| match error.kind() {
        io::ErrorKind::NotFound => anyhow!(
            "there is no audit log at {} yet. Start the Port",
            path.display()
        ),
        _ => anyhow!(
            "cannot read {}: {error}. It takes root, or the group cloudtaser-port",
            path.display()
        ),
    };
    let (mut reader, mut out) = (Reader::new(&path), io::BufWriter::new(io::stdout()));
    if let Some(since) = arguments.since {
        reader.skip_until(since).map_err(unreadable)?;
    }
    let mut none_matches = true;
    loop {
        let mut damaged = 0;
        while let Some(line) = reader.next_line().map_err(unreadable)? {
            let entry = serde_json::from_slice::<Entry>(&line).inspect_err(|_| damaged += 1);
            let Some(entry) = entry.ok().filter(|entry| arguments.selects(entry)) else {
                continue;
            };
            none_matches = false;
            let written = match arguments.json {
                true => writeln!(
                    out,
                    "{}",
                    printable_json(String::from_utf8_lossy(&line).trim_end())
                ),
                false => writeln!(out, "{:.3} {entry}", entry.time),
            };
            if reader_has_gone(written)? {
                return Ok(());
            }
        }
        if damaged > 0 {
            note!(
                "Skipped {} that held no whole record. A power cut can leave one.",
                counted(damaged, "line")
            );
        }
        if none_matches && !arguments.follow {
            note!(
                "No record matches.{}",
                arguments
                    .path
                    .as_ref()
                    .map_or("", |_| " A KV v2 path includes data/.")
            );
        }
        if reader_has_gone(out.flush())? || !arguments.follow {
            return Ok(());
        }
        tokio::time::sleep(FOLLOW_POLL).await;
    }
}

impl Arguments {
    fn selects(
        &self,
        Entry {
            time,
            record,
            verdict,
            ..
        }: &Entry,
    ) -> bool {
        let is_workload = |wanted: &String| {
            record.workload().as_ref() == Some(wanted)
                || record.container.iter().any(|it| it.namespace == *wanted)
        };
        self.cluster
            .as_ref()
            .is_none_or(|name| record.cluster.as_deref() == Some(name.as_str()))
            && self.workload.as_ref().is_none_or(is_workload)
            && self
                .path
                .as_ref()
                .is_none_or(|pattern| record.paths.iter().any(|path| covers(pattern, path)))
            && self
                .result
                .as_ref()
                .is_none_or(|result| result == verdict.name())
            && self.request.as_ref().is_none_or(|id| *id == record.request)
            && self.since.is_none_or(|since| *time >= since)
            && self.until.is_none_or(|until| *time < until)
    }
}

/// As in `source audit | head`, which is no fault.
fn reader_has_gone(written: io::Result<()>) -> Result<bool> {
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(true),
        written => written.map(|()| false).context("cannot print"),
    }
}

fn visible(text: &str) -> Result<String, String> {
    match text.chars().find(|c| is_invisible(*c)) {
        Some(c) => Err(format!("it contains {}", character_name(c))),
        None => Ok(text.into()),
    }
}

fn workload_or_namespace(text: &str) -> Result<String> {
    Ok(if text.contains('/') {
        text.parse::<Workload>()?.to_string()
    } else {
        text.parse::<Label>()?.to_string()
    })
}

fn moment(text: &str) -> Result<Timestamp> {
    let age = || {
        Timestamp::now()
            .checked_sub(humantime::parse_duration(text.trim_end_matches("ago")).ok()?)
            .ok()
    };
    let local = || {
        TimeZone::system()
            .to_timestamp(text.parse::<civil::DateTime>().ok()?)
            .ok()
    };
    text.parse()
        .ok()
        .or_else(local)
        .or_else(age)
        .context("write it like 90m, '2026-03-02 09:00' or 2026-03-02T08:00:00Z")
}
