//! `target allow-exec`: opens one workload for exec, attach and ephemeral containers, or closes it again.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use cloudtaser_host::{note, say};
use cloudtaser_kube_api::annotations::{ALLOW_EXEC_LABEL, INJECTED_LABEL};
use cloudtaser_kube_api::exec_windows::{ANNOTATION, ExecWindows, Window};
use cloudtaser_kube_api::pod::workload_name;
use cloudtaser_kube_api::{call, list_in_pages};
use cloudtaser_protocol::Label;
use cloudtaser_protocol::launch::{EXEC, WRAPPER_PATH};
use cloudtaser_protocol::text::{clipped, printable, shell_word, trim};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::ResourceExt;
use kube::api::{ListParams, Patch, PatchParams};
use serde_json::json;

use super::cluster::Cluster;

const LONGEST_WINDOW: Duration = Duration::from_secs(24 * 3600);
/// Each conflict means that someone else has changed the namespace.
const MAX_ATTEMPTS: usize = 8;

#[derive(clap::Args)]
pub struct Arguments {
    /// As `target workloads` shows it, such as deployment/web. pod/NAME opens one pod
    #[arg(value_name = "KIND/NAME", value_parser = parse_workload)]
    workload: String,
    /// [default: the context's]
    #[arg(long, short)]
    namespace: Option<Label>,
    /// For how long, up to 24h. It replaces the workload's earlier time
    #[arg(long = "for", value_name = "TIME", default_value = "30m", value_parser = parse_duration)]
    duration: Duration,
    /// Also let a command get the secrets of the workload's service account. The Port records each time that it does
    #[arg(long)]
    with_secrets: bool,
    /// Close it now. Commands that are running go on
    #[arg(long, conflicts_with_all = ["duration", "with_secrets"])]
    end: bool,
}

pub async fn run(cluster: &Cluster, arguments: Arguments) -> Result<()> {
    let workload = &arguments.workload;
    let namespace = match &arguments.namespace {
        Some(namespace) => namespace.as_str(),
        None => cluster.client.default_namespace(),
    };
    if arguments.end {
        set_window(cluster, namespace, workload, None).await?;
        say!("{workload} in {namespace} is closed again. Commands that are running go on.");
        return Ok(());
    }
    check_has_injected_pods(cluster, namespace, workload).await?;
    let until = Timestamp::from_second((Timestamp::now() + arguments.duration).as_second())?;
    set_window(
        cluster,
        namespace,
        workload,
        Some(Window {
            until,
            secrets: arguments.with_secrets,
        }),
    )
    .await?;
    let wrapper = if arguments.with_secrets {
        format!("{WRAPPER_PATH} {EXEC} ")
    } else {
        String::new()
    };
    say!(
        "Whoever has the right to exec in {namespace} may enter {workload} until {until}:\n  {}",
        cluster.kubectl(&format!(
            "-n {namespace} exec -it {} -- {wrapper}sh",
            shell_word(workload)
        ))
    );
    Ok(())
}

async fn check_has_injected_pods(cluster: &Cluster, namespace: &str, workload: &str) -> Result<()> {
    let names_of = |pod: Pod| {
        Some([
            workload_name(&pod.metadata),
            format!("pod/{}", pod.name_any()),
        ])
    };
    let names = list_in_pages(
        &cluster.api_in::<Pod>(namespace),
        ListParams::default().labels(INJECTED_LABEL),
        names_of,
    )
    .await
    .context("cannot list the pods")?;
    let known = Vec::from_iter(BTreeSet::from_iter(
        names.iter().map(|[workload, _]| workload.as_str()),
    ));
    ensure!(
        names.iter().flatten().any(|name| name == workload),
        "{workload} has no injected pod in {namespace}. These have: {}",
        if known.is_empty() {
            "none".into()
        } else {
            printable(&clipped(&known.join(", "), 400))
        }
    );
    Ok(())
}

async fn set_window(
    cluster: &Cluster,
    namespace: &str,
    workload: &str,
    window: Option<Window>,
) -> Result<()> {
    let namespaces = cluster.api::<Namespace>();
    for _ in 0..MAX_ATTEMPTS {
        let stored = call(namespaces.get_metadata(namespace))
            .await
            .context("cannot read the namespace")?;
        let mut windows = ExecWindows::of(&stored.metadata, Timestamp::now());
        match window {
            Some(window) => _ = windows.workloads.insert(workload.into(), window),
            None => ensure!(
                windows.workloads.remove(workload).is_some(),
                "{workload} is not open in {namespace}. Open are: {}",
                printable(&format!("{:?}", Vec::from_iter(windows.workloads.keys())))
            ),
        }
        let text = if windows.workloads.is_empty() {
            None
        } else {
            Some(serde_json::to_string(&windows)?)
        };
        let metadata = json!({ "resourceVersion": stored.resource_version(), "annotations": { ANNOTATION: text } });
        let patch = Patch::Merge(json!({ "metadata": metadata }));
        match call(namespaces.patch_metadata(namespace, &PatchParams::default(), &patch)).await {
            Err(error) if error.status == Some(409) => continue,
            patched => patched.context("cannot annotate the namespace")?,
        };
        if stored
            .labels()
            .get(ALLOW_EXEC_LABEL)
            .is_some_and(|value| value == "true")
        {
            note!(
                "The label {ALLOW_EXEC_LABEL} opens all of {namespace} for exec, without secrets and without an end."
            );
        }
        return Ok(());
    }
    bail!("the namespace keeps being changed. Run the command again")
}

/// It takes kubectl's short and plural names for the usual kinds.
fn parse_workload(text: &str) -> Result<String> {
    let text = trim(text).to_ascii_lowercase();
    let (kind, name) = text
        .split_once('/')
        .context("write it like deployment/web")?;
    ensure!(
        text == printable(&text) && !name.is_empty(),
        "write it like deployment/web"
    );
    let kind = match kind.trim_end_matches(".apps").trim_end_matches(".batch") {
        "deploy" | "deployments" => "deployment",
        "sts" | "statefulsets" => "statefulset",
        "ds" | "daemonsets" => "daemonset",
        "po" | "pods" => "pod",
        "jobs" => "job",
        other => other,
    };
    Ok(format!("{kind}/{name}"))
}

fn parse_duration(text: &str) -> Result<Duration> {
    match humantime::parse_duration(trim(text)) {
        Ok(duration) if duration.as_secs() > 0 && duration <= LONGEST_WINDOW => Ok(duration),
        _ => bail!("write a time from 1s to 24h, such as 30m"),
    }
}
