//! `source report`: sets the grants beside the reads in the Ports' audit logs.

mod formats;
mod html;
mod reads;
mod rows;

use std::collections::BTreeSet;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use cloudtaser_host::output::say_json;
use cloudtaser_host::{files, note};
use cloudtaser_protocol::text::trim;
use cloudtaser_protocol::{Label, covers};
use cloudtaser_store::RoleAccess;
use jiff::Timestamp;
use serde::Serialize;

use self::reads::{Count, Filter, LogSummary, Read, Reads};
use self::rows::{Access, UnusedGrant};
use super::audit::logs::{copied_log, explain_read_error, own_log, parse_time};
use super::audit::search::{is_output_closed, parse_visible_text};
use super::host::Host;
use super::pod_port::PodPort;

const FORMAT: u32 = 1;
/// A role takes about 300 bytes.
const MAX_GRANTS_BYTES: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// A copy of each Port's log, or of its folder [default: this Port's log]
    #[arg(value_name = "LOG")]
    logs: Vec<PathBuf>,
    /// The output of `source grants list --json`, in place of the store
    #[arg(long, value_name = "FILE")]
    grants: Option<PathBuf>,
    #[arg(long, value_name = "NAME")]
    cluster: Option<Label>,
    /// Only this path. '+' stands for one segment, and a final '*' for the rest
    #[arg(long, value_parser = parse_visible_text)]
    path: Option<String>,
    /// An age such as 90d, a local date and time such as '2026-03-02 09:00', or RFC 3339
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// As --since
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<Timestamp>,
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// In a pod: only count this Port's reads, and print the counts
    #[arg(long, hide = true)]
    only_count: bool,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Table,
    Json,
    Csv,
    Html,
}

#[derive(Serialize)]
struct Report {
    format: u32,
    made_at: Timestamp,
    #[serde(flatten)]
    filter: Filter,
    logs: Vec<LogSummary>,
    access: Vec<Access>,
    unused_grants: Vec<UnusedGrant>,
}

pub async fn run(host: &Host, pod_port: Option<&PodPort>, arguments: Arguments) -> Result<()> {
    let filter = Filter {
        cluster: arguments.cluster,
        path: arguments.path,
        since: arguments.since,
        until: arguments.until,
    };
    if let (Some(since), Some(until)) = (filter.since, filter.until) {
        ensure!(
            since < until,
            "--since is {since:.0}, which is not before --until, {until:.0}. Swap them"
        );
    }
    let mut logs = logs_to_read(&arguments.logs)?;
    if logs.is_empty() && pod_port.is_none() {
        logs.insert(own_log(host)?.path);
    }
    let mut reads = Reads::default();
    if arguments.only_count {
        let summaries = count_logs(&logs, &filter, &mut reads)?;
        return say_json(&(summaries, Vec::from_iter(reads.0)));
    }
    let mut grants = match &arguments.grants {
        Some(file) => read_grants(file)?,
        None => grants_in_store(host, filter.cluster.as_ref()).await?,
    };
    check_spelling(&grants, &filter)?;
    narrow(&mut grants, &filter);
    let mut summaries = count_logs(&logs, &filter, &mut reads)?;
    if let Some(port) = pod_port {
        summaries.extend(count_in_pods(port, &filter, &mut reads)?);
    }
    let (access, unused_grants) = rows::join(&grants, &reads, filter.path.as_deref());
    if access.is_empty() && (filter.cluster.is_some() || filter.path.is_some()) {
        note!("No grant and no read matches. Check the spelling of --cluster and --path.");
    }
    let report = Report {
        format: FORMAT,
        made_at: Timestamp::now(),
        filter,
        logs: summaries,
        access,
        unused_grants,
    };

    let mut output = BufWriter::new(io::stdout());
    let written = match arguments.format {
        _ if arguments.json => formats::json(&report, &mut output),
        Format::Json => formats::json(&report, &mut output),
        Format::Csv => formats::csv(&report, &mut output),
        Format::Html => output.write_all(html::page(&report).as_bytes()),
        Format::Table => {
            formats::say_tables(&report);
            Ok(())
        }
    };
    is_output_closed(written.and_then(|()| output.flush()))?;
    Ok(())
}

fn count_logs(
    logs: &BTreeSet<PathBuf>,
    filter: &Filter,
    reads: &mut Reads,
) -> Result<Vec<LogSummary>> {
    let mut summaries = Vec::<LogSummary>::new();
    for log in logs {
        let summary = reads
            .add_log(log, filter)
            .map_err(|error| explain_read_error(&error, log))?;
        // Another file, given by mistake, would make every grant look unused.
        ensure!(
            summary.has_any_record || summary.damaged_lines == 0,
            "{} holds no audit record. Name a Port's audit.jsonl or its folder, unpacked",
            log.display()
        );
        if let Some(other) = summaries.iter().find(|other| other.overlaps(&summary)) {
            bail!(
                "{} and {} are copies of one Port's log, so reads would count twice. Name only one",
                other.file.display(),
                log.display()
            );
        }
        summaries.push(summary);
    }
    Ok(summaries)
}

/// Each replica counts its own log, so only the counts cross the network.
fn count_in_pods(port: &PodPort, filter: &Filter, reads: &mut Reads) -> Result<Vec<LogSummary>> {
    let mut words = vec!["report".to_owned(), "--only-count".to_owned()];
    words.extend(
        filter
            .cluster
            .iter()
            .map(|cluster| format!("--cluster={cluster}")),
    );
    words.extend(filter.path.iter().map(|path| format!("--path={path}")));
    words.extend(filter.since.map(|since| format!("--since={since}")));
    words.extend(filter.until.map(|until| format!("--until={until}")));
    let mut all_summaries = Vec::new();
    for replica in &port.replicas {
        let (summaries, counts): (Vec<LogSummary>, Vec<(Read, Count)>) =
            port.ask(replica, &words)?;
        for (read, count) in counts {
            reads.0.entry(read).or_default().add(count);
        }
        let file = PathBuf::from(&replica.name);
        all_summaries.extend(summaries.into_iter().map(|summary| LogSummary {
            file: file.clone(),
            ..summary
        }));
    }
    Ok(all_summaries)
}

/// A log that is named twice counts once.
fn logs_to_read(given: &[PathBuf]) -> Result<BTreeSet<PathBuf>> {
    let logs = given
        .iter()
        .map(|log| copied_log(log))
        .collect::<Result<BTreeSet<_>>>()?;
    // A log's full files are read with it, and `audit.jsonl*` names them too.
    let is_part_of_another = |file: &PathBuf| {
        logs.iter()
            .any(|log| log != file && cloudtaser_audit::LogFiles::owns(log, file))
    };
    Ok(logs
        .iter()
        .filter(|file| !is_part_of_another(file))
        .cloned()
        .collect())
}

async fn grants_in_store(host: &Host, cluster: Option<&Label>) -> Result<Vec<RoleAccess>> {
    let session = host.admin_session()?;
    if let Some(cluster) = cluster {
        host.check_cluster_exists(&session, cluster).await?;
    }
    session
        .note_upheld_withdrawals(|what| what.role().is_some())
        .await;
    Ok(session
        .store
        .grants(&session.token, cluster, |_| true)
        .await?)
}

fn read_grants(file: &Path) -> Result<Vec<RoleAccess>> {
    let text = files::read_text_up_to(file, MAX_GRANTS_BYTES)?;
    serde_json::from_str(trim(&text)).with_context(|| {
        format!(
            "{} is not what `source grants list --json` prints",
            file.display()
        )
    })
}

/// `bao kv` spells a path without its `data/`, and "nobody" would be the wrong answer to who can read that.
fn check_spelling(grants: &[RoleAccess], filter: &Filter) -> Result<()> {
    let Some(wanted) = &filter.path else {
        return Ok(());
    };
    let is_granted = |wanted: &str| {
        let mut paths = grants.iter().flat_map(|grant| &grant.paths);
        paths.any(|path| may_overlap(wanted, path))
    };
    if is_granted(wanted) {
        return Ok(());
    }
    for (end, _) in wanted.match_indices('/') {
        let (mount, rest) = wanted.split_at(end);
        let with_data = format!("{mount}/data{rest}");
        ensure!(
            !is_granted(&with_data),
            "no grant names {wanted}. Use --path {with_data}"
        );
    }
    Ok(())
}

fn narrow(grants: &mut Vec<RoleAccess>, filter: &Filter) {
    if let Some(cluster) = &filter.cluster {
        grants.retain(|grant| grant.cluster == cluster.as_str());
    }
    if let Some(wanted) = &filter.path {
        for grant in grants {
            grant.paths.retain(|path| may_overlap(wanted, path));
        }
    }
}

/// Whether some path may match both patterns. In doubt it may.
fn may_overlap(one: &str, other: &str) -> bool {
    if covers(one, other) || covers(other, one) {
        return true;
    }
    let has_segment_wildcard = |pattern: &str| pattern.split('/').any(|segment| segment == "+");
    let both_are_patterns =
        cloudtaser_protocol::is_pattern(one) && cloudtaser_protocol::is_pattern(other);
    let segments_fit = |(a, b): (&str, &str)| {
        a == b
            || [a, b]
                .iter()
                .any(|segment| *segment == "+" || segment.ends_with('*'))
    };
    both_are_patterns
        && (has_segment_wildcard(one) || has_segment_wildcard(other))
        && one.split('/').zip(other.split('/')).all(segments_fit)
}
