//! `target workloads`: who uses which paths, and whether a rotation has reached them.

mod checker;
mod idle;
mod pod_use;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use cloudtaser_host::output::{counted, say_json, say_table};
use cloudtaser_host::{note, say};
use cloudtaser_protocol::Label;
use cloudtaser_protocol::text::printable;
use jiff::Timestamp;
use serde::Serialize;

use self::checker::Checker;
use self::pod_use::{PodUse, Values};
use super::cluster::Cluster;
use crate::source::audit::logs::parse_time;
use crate::source::audit::search::parse_visible_text;

/// The kubelet passes a question on within seconds, and the wrapper then reads the store once.
const TIME_TO_ANSWER: Duration = Duration::from_secs(20);
const MAX_PODS_TO_EXPLAIN: usize = 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// Only those that use this path. '+' stands for one segment, and a final '*' for the rest
    #[arg(long, value_parser = parse_visible_text)]
    path: Option<String>,
    /// [default: all]
    #[arg(long, short)]
    namespace: Option<Label>,
    /// Return only once every running pod has what the store has now. Exits with 1 if that does not happen in time
    #[arg(long)]
    wait: bool,
    /// How long to wait
    #[arg(long, value_name = "TIME", default_value = "10m", requires = "wait", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// When the secret was changed, such as 10m or 2026-03-02T08:00:00Z. A container that cannot be asked counts as current
    /// if it started later [default: now]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    changed_at: Option<Timestamp>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row<'a> {
    namespace: &'a str,
    workload: &'a str,
    service_account: &'a str,
    paths: BTreeSet<&'a str>,
    /// Of its weakest pod.
    enforced: &'static str,
    /// It is null if no pod is known to be outdated, and one could not tell.
    current: Option<bool>,
    pods: Vec<PodRow<'a>>,
}

#[derive(Serialize)]
struct PodRow<'a> {
    name: &'a str,
    #[serde(flatten)]
    values: &'a Values,
}

pub async fn run(cluster: &Cluster, arguments: Arguments) -> Result<()> {
    let namespace = arguments.namespace.as_ref();
    let path = arguments.path.as_deref();
    let mut checker = Checker::new(cluster, namespace, path, arguments.changed_at);
    let pods = if arguments.wait {
        checker.wait_until_current(arguments.timeout).await?
    } else {
        checker.wait_for_answers(TIME_TO_ANSWER).await?
    };
    let idle = idle::workloads_without_pods(cluster, namespace, path, &pods).await;
    let rows = rows_of(&pods, &idle);
    if arguments.json {
        say_json(&rows)?;
    } else if rows.is_empty() {
        say!("No injected workload matches.");
    } else {
        show(&rows);
    }
    explain(&pods);
    if arguments.wait {
        // A typing mistake must not pass for a finished rotation.
        ensure!(
            !rows.is_empty(),
            "no workload was found, so there was nothing to wait for. Check the path and the context"
        );
        let left = pods.iter().filter(|pod| !pod.values.is_settled()).count();
        if left > 0 {
            bail!(
                "{} may still use an old value. Keep that valid",
                counted(left, "pod")
            );
        }
    }
    Ok(())
}

fn rows_of<'a>(pods: &'a [PodUse], idle: &'a [PodUse]) -> Vec<Row<'a>> {
    let mut by_workload = BTreeMap::<_, Vec<&PodUse>>::new();
    for pod in pods.iter().chain(idle) {
        by_workload
            .entry((&pod.namespace, &pod.workload, &pod.service_account))
            .or_default()
            .push(pod);
    }
    let mut rows = Vec::new();
    for ((namespace, workload, service_account), pods) in by_workload {
        let current = if pods
            .iter()
            .any(|pod| matches!(pod.values, Values::Outdated(_)))
        {
            Some(false)
        } else if pods.iter().all(|pod| pod.values.is_settled()) {
            Some(true)
        } else {
            None
        };
        let real_pods = pods.iter().filter(|pod| !pod.name.is_empty());
        rows.push(Row {
            namespace,
            workload,
            service_account,
            paths: pods
                .iter()
                .flat_map(|pod| &pod.paths)
                .map(String::as_str)
                .collect(),
            enforced: ["no", "audit"]
                .into_iter()
                .find(|weak| pods.iter().any(|pod| pod.enforced == *weak))
                .unwrap_or("yes"),
            current,
            pods: real_pods
                .map(|pod| PodRow {
                    name: &pod.name,
                    values: &pod.values,
                })
                .collect(),
        });
    }
    rows
}

fn show(rows: &[Row<'_>]) {
    let cells = |row: &Row<'_>| {
        let count = |is_counted: fn(&Values) -> bool| {
            row.pods.iter().filter(|pod| is_counted(pod.values)).count()
        };
        let running = count(|values| *values != Values::None);
        let share = format!(
            "{} of {running}",
            count(|values| *values == Values::Current)
        );
        let current = match row.current {
            _ if running == 0 => "no pod runs".into(),
            Some(true) => format!("yes, {share}"),
            Some(false) => format!("no, {share}"),
            None => format!("unknown, {share}"),
        };
        let paths = Vec::from_iter(row.paths.iter().copied()).join(", ");
        [
            row.namespace.into(),
            row.workload.into(),
            row.service_account.into(),
            row.enforced.into(),
            current,
            paths,
        ]
    };
    say_table(
        [
            "NAMESPACE",
            "WORKLOAD",
            "SERVICE ACCOUNT",
            "ENFORCED",
            "CURRENT",
            "PATHS",
        ],
        rows.iter().map(cells),
    );
}

fn explain(pods: &[PodUse]) {
    let unsettled = Vec::from_iter(pods.iter().filter_map(|pod| Some((pod, pod.values.why()?))));
    for (pod, why) in unsettled.iter().take(MAX_PODS_TO_EXPLAIN) {
        note!(
            "{}",
            printable(&format!("{}/{}: {why}", pod.namespace, pod.name))
        );
    }
    if unsettled.len() > MAX_PODS_TO_EXPLAIN {
        note!(
            "And {} more, which --json lists.",
            unsettled.len() - MAX_PODS_TO_EXPLAIN
        );
    }
}
