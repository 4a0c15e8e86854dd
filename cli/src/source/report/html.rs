//! Writes a report as one page, which loads nothing and runs nothing. `maud` escapes each value.

use std::collections::BTreeSet;

use cloudtaser_host::output::counted;
use cloudtaser_protocol::text::printable;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::Report;
use super::formats::{
    ACCESS_COLUMNS, UNUSED_CAVEAT, UNUSED_COLUMNS, access_cells, describe_log, to_the_second,
    unused_cells,
};

const STYLE: &str = include_str!("style.css");

pub fn page(report: &Report) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "CloudTaser access report" }
                style { (PreEscaped(STYLE)) }
            }
            body {
                h1 { "CloudTaser access report" }
                (summary(report))
                (access(report))
                (unused_grants(report))
            }
        }
    };
    page.into_string() + "\n"
}

fn summary(report: &Report) -> Markup {
    let filter = &report.filter;
    let paths = BTreeSet::from_iter(report.access.iter().map(|row| &row.path));
    let reads: u64 = report.access.iter().map(|row| row.count.reads).sum();
    html! {
        p {
            (counted(paths.len(), "path")) ", " (counted(reads as usize, "read")) " and "
            a href="#unused" { (counted(report.unused_grants.len(), "unused grant")) } "."
        }
        dl {
            dt { "Made at" } dd { (to_the_second(report.made_at)) }
            @if let Some(cluster) = &filter.cluster { dt { "Cluster" } dd { (cluster) } }
            @if let Some(path) = &filter.path { dt { "Path" } dd { (path) } }
            @if let Some(since) = filter.since { dt { "Since" } dd { (to_the_second(since)) } }
            @if let Some(until) = filter.until { dt { "Until" } dd { (to_the_second(until)) } }
            @for log in &report.logs { dt { "Log" } dd { (printable(&describe_log(log))) } }
        }
    }
}

fn access(report: &Report) -> Markup {
    html! {
        h2 { "Who may read each path, and who did" }
        p { "Only reads through these Ports are counted. A row with a pattern has no counts, since each read is in the row of its own path and workload." }
        div.scrolls { table.access {
            thead { tr { @for column in ACCESS_COLUMNS { th scope="col" { (column) } } } }
            @for rows in report.access.chunk_by(|one, other| one.path == other.path) {
                tbody {
                    @for row in rows {
                        tr.ungranted[row.roles.is_empty()] { @for cell in access_cells(row) { td { (printable(&cell)) } } }
                    }
                }
            }
        } }
    }
}

fn unused_grants(report: &Report) -> Markup {
    html! {
        h2 #unused { "Unused grants" }
        @if report.unused_grants.is_empty() {
            p { "No grant went unused." }
        } @else {
            p { (UNUSED_CAVEAT) }
            div.scrolls { table {
                thead { tr { @for column in UNUSED_COLUMNS { th scope="col" { (column) } } } }
                @for row in &report.unused_grants {
                    tbody { tr { @for cell in unused_cells(row) { td { (printable(&cell)) } } } }
                }
            } }
        }
    }
}
