//! `target status` and `target validate`: the checks of a whole cluster, in short and in full.

use anyhow::{Context, Result};
use cloudtaser_kube_api::annotations::{INJECTED_LABEL, opts_in};
use cloudtaser_kube_api::list_in_pages;
use cloudtaser_protocol::text::trim;
use cloudtaser_protocol::wire::DirectStore;
use cloudtaser_store::Store;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::ListParams;

use super::hops::{self, DeliveryPath};
use super::{deliveries, injection, providers, stand_ins};
use crate::checks::{Check, State, report};
use crate::store_advice::with_next_step;
use crate::store_options::StoreOptions;
use crate::target::cluster::{Cluster, Installation, OperatorNamespace};
use crate::target::workloads::NOT_ENDED;

#[derive(clap::Args)]
pub struct Status {
    #[command(flatten)]
    operator: OperatorNamespace,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Validate {
    #[command(flatten)]
    status: Status,
    /// Also try this store from here, trusting BAO_CACERT. In direct mode it must be one that the chart allows
    #[arg(long, value_name = "URL")]
    secretstore_address: Option<String>,
}

pub async fn status(cluster: &Cluster, arguments: Status) -> Result<()> {
    let installation = cluster.installation(&arguments.operator).await?;
    let mut checks = DeliveryPath::check(cluster, &installation)
        .await?
        .into_checks();
    checks.push(summarise_nodes(cluster, &installation).await?);
    checks.push(deliveries::check_pods(cluster).await?);
    checks.extend(deliveries::refused_workloads(cluster).await?);
    checks.extend(stand_ins::check_all(cluster).await?);
    report(&checks, arguments.json)
}

pub async fn validate(cluster: &Cluster, arguments: Validate) -> Result<()> {
    let installation = cluster.installation(&arguments.status.operator).await?;
    let mut checks = all_checks(cluster, &installation).await?;
    if let Some(address) = &arguments.secretstore_address {
        checks.push(check_store_from_here(&installation, trim(address)).await);
    }
    report(&checks, arguments.status.json)
}

pub async fn all_checks(cluster: &Cluster, installation: &Installation) -> Result<Vec<Check>> {
    let path = DeliveryPath::check(cluster, installation).await?;
    let enrolled = injection::enrolled_namespaces(cluster, &installation.namespace).await?;
    let admission = match enrolled.first() {
        Some(namespace) => hops::admission(cluster, namespace).await?,
        None => {
            let enrol = cluster.kubectl("label namespace NAME cloudtaser.io/inject=true");
            Check::warning(
                "admission",
                "is not tried, since no namespace is enrolled",
                format!("Run: {enrol}"),
            )
        }
    };
    let mut checks = vec![path.operator, path.webhook, admission];
    checks.extend(path.link);
    checks.extend(hops::nodes(cluster, installation).await?);
    checks.extend(providers::check_all(cluster, installation).await?);
    checks.extend(check_all_injected(cluster, installation, &enrolled).await?);
    checks.push(deliveries::check_pods(cluster).await?);
    checks.extend(deliveries::refused_workloads(cluster).await?);
    checks.extend(stand_ins::check_all(cluster).await?);
    Ok(checks)
}

async fn summarise_nodes(cluster: &Cluster, installation: &Installation) -> Result<Check> {
    let nodes = hops::nodes(cluster, installation).await?;
    let ready = nodes.iter().filter(|node| node.state == State::Ok).count();
    if ready == 0 {
        return hops::any_node(cluster, installation).await;
    }
    let finding = format!("{ready} of {} have a ready agent", nodes.len());
    if ready < nodes.len() {
        return Ok(Check::warning(
            "nodes",
            finding,
            format!("See: {}", cluster.command("validate")),
        ));
    }
    Ok(Check::ok("nodes", finding))
}

/// A failed check for each pod that asks for secrets and has no wrapper.
async fn check_all_injected(
    cluster: &Cluster,
    installation: &Installation,
    enrolled: &[String],
) -> Result<Vec<Check>> {
    let check_pod = |pod: Pod| {
        if !opts_in(pod.annotations()) {
            return None;
        }
        let is_enrolled = enrolled.contains(&pod.namespace()?);
        Some(injection::why_not_injected(
            cluster,
            &pod,
            None,
            is_enrolled,
            &installation.namespace,
        ))
    };
    let not_injected = ListParams::default()
        .labels(&format!("!{INJECTED_LABEL}"))
        .fields(NOT_ENDED);
    let failures = list_in_pages(&cluster.api(), not_injected, check_pod)
        .await
        .context("cannot list the pods")?;
    if failures.is_empty() {
        return Ok(vec![Check::ok(
            "pods",
            "each that asks for secrets is injected",
        )]);
    }
    Ok(failures)
}

async fn check_store_from_here(installation: &Installation, address: &str) -> Check {
    const PART: &str = "store, from here";
    if let Some(direct) = &installation.settings.direct {
        let allowed = DirectStore {
            addresses: direct.addresses.clone(),
            ..Default::default()
        };
        if allowed.choose(address).is_err() {
            let finding = format!("the chart allows only {}", direct.addresses.join(", "));
            return Check::failed(
                PART,
                finding,
                "Add it to operator.secretstore.allowedAddresses.",
            );
        }
    }
    match ask_store_for_health(address).await {
        Ok(()) => Check::ok(PART, "is unsealed, and its certificate is trusted"),
        Err(error) => {
            let message = format!("{:#}", with_next_step(error));
            Check::failed_with_message(PART, &message, "Check the address.")
        }
    }
}

async fn ask_store_for_health(address: &str) -> Result<()> {
    let settings = StoreOptions::with_address(address).settings(None)?;
    Ok(Store::new(&settings)?.check_health().await?)
}
