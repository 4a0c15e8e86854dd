//! Writes a report as tables, JSON or CSV, and words the cells that all formats share.

use std::collections::BTreeSet;
use std::io::{self, Write};

use cloudtaser_host::output::{counted, say_table};
use cloudtaser_host::say;
use cloudtaser_protocol::text::{printable, printable_json};
use jiff::Timestamp;

use super::Report;
use super::reads::LogSummary;
use super::rows::{Access, UnusedGrant};

pub const ACCESS_COLUMNS: [&str; 7] = [
    "Path",
    "Cluster",
    "Workload",
    "May read under",
    "Reads",
    "By exec",
    "Last read",
];
pub const UNUSED_COLUMNS: [&str; 4] = ["Path", "Cluster", "Workload", "Role"];
pub const UNUSED_CAVEAT: &str = "No read in these logs used these grants. A pod that started earlier may still hold their values, and another Port may have served them.";

pub fn say_tables(report: &Report) {
    for log in &report.logs {
        say!("{}", printable(&describe_log(log)));
    }
    say!();
    say_table(
        ACCESS_COLUMNS
            .map(str::to_uppercase)
            .each_ref()
            .map(String::as_str),
        report.access.iter().map(access_cells),
    );
    if report.unused_grants.is_empty() {
        say!("\nNo grant went unused.");
        return;
    }
    say!("\n{UNUSED_CAVEAT}");
    say_table(
        UNUSED_COLUMNS
            .map(str::to_uppercase)
            .each_ref()
            .map(String::as_str),
        report.unused_grants.iter().map(unused_cells),
    );
}

pub fn json(report: &Report, output: &mut impl Write) -> io::Result<()> {
    writeln!(
        output,
        "{}",
        printable_json(&serde_json::to_string_pretty(report)?)
    )
}

/// One table. A row that is an unused grant names that grant's role in the last column.
pub fn csv(report: &Report, output: &mut impl Write) -> io::Result<()> {
    let unused = BTreeSet::from_iter(&report.unused_grants);
    let mut table = csv::Writer::from_writer(Vec::new());
    table.write_record([
        "path",
        "cluster",
        "workload",
        "roles",
        "reads",
        "exec_reads",
        "last_read",
        "unused_roles",
    ])?;
    for row in &report.access {
        let is_unused = |role: &&String| {
            unused.contains(&UnusedGrant {
                path: row.path.clone(),
                cluster: row.cluster.clone(),
                workload: row.workload.clone(),
                role: role.to_string(),
            })
        };
        let number = |count: u64| {
            if row.count.last_read.is_none() && is_pattern(row) {
                String::new()
            } else {
                count.to_string()
            }
        };
        table.write_record([
            as_text(&row.path),
            as_text(&row.cluster),
            as_text(&row.workload),
            as_text(&joined(&row.roles, " ")),
            number(row.count.reads),
            number(row.count.exec_reads),
            row.count.last_read.map(to_the_second).unwrap_or_default(),
            as_text(&joined(row.roles.iter().filter(is_unused), " ")),
        ])?;
    }
    output.write_all(&table.into_inner().map_err(|error| error.into_error())?)
}

pub fn access_cells(row: &Access) -> [String; 7] {
    let roles = if row.roles.is_empty() {
        "no grant now".into()
    } else {
        joined(&row.roles, ", ")
    };
    let [reads, exec_reads, last_read] = match row.count.last_read {
        Some(time) => [
            row.count.reads.to_string(),
            row.count.exec_reads.to_string(),
            to_the_second(time),
        ],
        None if is_pattern(row) => ["-"; 3].map(String::from),
        None => ["0", "0", "never"].map(String::from),
    };
    [
        row.path.clone(),
        row.cluster.clone(),
        row.workload.clone(),
        roles,
        reads,
        exec_reads,
        last_read,
    ]
}

/// Such a row has no count, since a read is counted in the row of its own path and workload.
fn is_pattern(row: &Access) -> bool {
    cloudtaser_protocol::is_pattern(&row.path)
        || row.workload.contains('*')
        || !row.path.contains('/')
}

pub fn unused_cells(row: &UnusedGrant) -> [String; 4] {
    [&row.path, &row.cluster, &row.workload, &row.role].map(String::clone)
}

pub fn describe_log(log: &LogSummary) -> String {
    let mut text = format!(
        "{}: {}",
        log.file.display(),
        counted(log.records as usize, "record")
    );
    if let (Some(first), Some(last)) = (log.first, log.last) {
        text += &format!(", from {} to {}", to_the_second(first), to_the_second(last));
    }
    if log.damaged_lines > 0 {
        text += &format!(
            ", and {} that held no record",
            counted(log.damaged_lines as usize, "line")
        );
    }
    text
}

pub fn to_the_second(time: Timestamp) -> String {
    format!("{time:.0}")
}

fn joined<'a>(texts: impl IntoIterator<Item = &'a String>, separator: &str) -> String {
    Vec::from_iter(texts.into_iter().map(String::as_str)).join(separator)
}

/// A spreadsheet would take a cell that starts with one of these for a formula. Where lists are written with `;`, it
/// would also start a cell after each of those.
fn as_text(cell: &str) -> String {
    let defuse = |part: &str| {
        if part
            .trim_start_matches([' ', '"'])
            .starts_with(['=', '+', '-', '@'])
        {
            format!("'{part}")
        } else {
            part.into()
        }
    };
    Vec::from_iter(printable(cell).split(';').map(defuse)).join(";")
}
