//! Counts the reads in audit logs. It keeps one count for each path, workload and role, however long the logs are.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use cloudtaser_audit::{Event, Reader};
use cloudtaser_protocol::{Label, PublicKey, covers};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Serialize)]
pub struct Filter {
    pub cluster: Option<Label>,
    pub path: Option<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

#[derive(Default)]
pub struct Reads(pub HashMap<Read, Count>);

#[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Read {
    pub path: String,
    pub cluster: String,
    pub workload: String,
    /// The path was read under one of these. A record does not say which.
    pub roles: Vec<String>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Count {
    pub reads: u64,
    /// How many of those were by an exec.
    pub exec_reads: u64,
    pub last_read: Option<Timestamp>,
}

/// What one log has of the report's period.
#[derive(Default, Serialize, Deserialize)]
pub struct LogSummary {
    pub file: PathBuf,
    pub records: u64,
    pub first: Option<Timestamp>,
    pub last: Option<Timestamp>,
    pub damaged_lines: u64,
    #[serde(skip)]
    pub has_any_record: bool,
    /// The key of one of its checkpoints, which tells the Port.
    #[serde(skip)]
    pub signer: Option<PublicKey>,
}

/// Only what a report needs, which parses several times faster than a whole record.
#[derive(Deserialize)]
struct Line<'a> {
    time: Timestamp,
    event: Event,
    #[serde(borrow)]
    result: Cow<'a, str>,
    #[serde(borrow, default)]
    cluster: Cow<'a, str>,
    #[serde(borrow, default)]
    namespace: Cow<'a, str>,
    #[serde(borrow, default)]
    service_account: Cow<'a, str>,
    role: Option<String>,
    #[serde(default)]
    shared_roles: Vec<String>,
    #[serde(default)]
    paths: Vec<String>,
    #[serde(default)]
    exec: bool,
}

impl Reads {
    pub fn add_log(&mut self, log: &Path, filter: &Filter) -> io::Result<LogSummary> {
        let mut reader = Reader::in_any_order(log);
        if let Some(since) = filter.since {
            reader.skip_until(since)?;
        }
        let mut summary = LogSummary {
            file: log.into(),
            ..LogSummary::default()
        };
        while let Some(text) = reader.next_line()? {
            self.add_line(&text, filter, &mut summary);
        }
        // A copy may have lost its last newline.
        self.add_line(&reader.take_unfinished_line(), filter, &mut summary);
        Ok(summary)
    }

    fn add_line(&mut self, text: &[u8], filter: &Filter, summary: &mut LogSummary) {
        let text = cloudtaser_audit::content_of(text);
        if text.is_empty() {
            return;
        }
        let Ok(line) = serde_json::from_slice::<Line<'_>>(text) else {
            summary.damaged_lines += 1;
            return;
        };
        summary.has_any_record = true;
        if filter.since.is_some_and(|since| line.time < since)
            || filter.until.is_some_and(|until| line.time >= until)
        {
            return;
        }
        if summary.signer.is_none() {
            summary.signer = cloudtaser_audit::signer_of(text);
        }
        summary.records += 1;
        summary.first = Some(
            summary
                .first
                .map_or(line.time, |first| first.min(line.time)),
        );
        summary.last = summary.last.max(Some(line.time));

        let gives_values = matches!(
            line.event,
            Event::Delivery
                | Event::Rotation
                | Event::Exec
                | Event::Certificate
                | Event::Pull
                | Event::Transit
                | Event::Volume
        );
        let is_of_cluster = filter
            .cluster
            .as_ref()
            .is_none_or(|cluster| cluster.as_str() == line.cluster);
        if !gives_values || line.result != "allowed" || !is_of_cluster {
            return;
        }
        let count = Count {
            reads: 1,
            exec_reads: line.exec.into(),
            last_read: Some(line.time),
        };
        for path in line.paths {
            if filter
                .path
                .as_ref()
                .is_none_or(|wanted| covers(wanted, &path))
            {
                let read = Read {
                    path,
                    cluster: line.cluster.to_string(),
                    workload: format!("{}/{}", line.namespace, line.service_account),
                    roles: line
                        .role
                        .iter()
                        .chain(&line.shared_roles)
                        .cloned()
                        .collect(),
                };
                self.0.entry(read).or_default().add(count);
            }
        }
    }
}

impl LogSummary {
    /// Whether both are of one Port and one time.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.signer.is_some()
            && self.signer == other.signer
            && self.first < other.last
            && other.first < self.last
    }
}

impl Count {
    pub fn add(&mut self, other: Self) {
        self.reads += other.reads;
        self.exec_reads += other.exec_reads;
        self.last_read = self.last_read.max(other.last_read);
    }
}
