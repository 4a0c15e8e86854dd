//! `target install`: checks the cluster, has Helm install or upgrade the chart, and waits until its parts work.

mod chart;
mod image_volumes;
mod port;
mod preflight;
mod trials;
pub mod uninstall;
mod values;

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use cloudtaser_host::{note, stamp};
use cloudtaser_kube_api::annotations::INJECTED_LABEL;
use cloudtaser_kube_api::link::INTRODUCED;
use cloudtaser_kube_api::{DEFAULT_NAMESPACE, call};
use cloudtaser_protocol::text::shell_word;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::api::{ListParams, ObjectMeta, PostParams};
use serde_json::Value;
use tracing::debug;

use self::chart::{Rendered, Upgrade};
use self::port::{PortOptions, PortUpgrade};
use self::trials::Trials;
use self::values::ValueOptions;
use super::cluster::{Cluster, Installation, OperatorNamespace};
use super::workloads::NOT_ENDED;
use crate::checks::{Check, report};

const DEFAULT_RELEASE: &str = "cloudtaser";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    operator: OperatorNamespace,
    #[command(flatten)]
    value_options: ValueOptions,
    /// Only check, and list what would be installed
    #[arg(long)]
    dry_run: bool,
    /// How long to wait for the operator, admission and a node's agent
    #[arg(long, default_value = "5m", value_name = "TIME")]
    timeout: humantime::Duration,
    /// Print the checks as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    port: PortOptions,
}

pub async fn run(cluster: &Cluster, mut arguments: Arguments) -> Result<()> {
    let port = if arguments.port.install_port {
        Some(PortUpgrade::prepare(cluster, &arguments.port, &mut arguments.value_options).await?)
    } else {
        None
    };
    let installed = cluster
        .find_installation(&OperatorNamespace::default())
        .await?;
    let namespace = choose_namespace(&arguments.operator, installed.as_ref())?;
    let release = match &installed {
        Some(installed) => installed.release.clone(),
        None => DEFAULT_RELEASE.into(),
    };
    let mut upgrade = Upgrade::prepare(cluster, &namespace, &release, &arguments.value_options)?;

    note!("Checking {}.", cluster.config.cluster_url);
    let mut checks = preflight::check_cluster(cluster).await?;
    if checks.iter().any(Check::has_failed) {
        return report(&checks, arguments.json);
    }
    let mut rendered = upgrade.dry_run()?;
    if image_volumes::may_be_turned_on(
        &rendered.values,
        installed
            .as_ref()
            .map(|installed| installed.version.as_str()),
    ) && image_volumes::are_admitted(cluster, &namespace).await?
    {
        note!("The cluster admits image volumes, so wrapper.imageVolume is turned on.");
        upgrade.turn_on_image_volume();
        rendered = upgrade.dry_run()?;
    }
    let Rendered {
        objects, settings, ..
    } = rendered;
    checks.push(preflight::check_images(&objects));
    checks.extend(preflight::check_nodes(cluster, &settings).await?);
    if let Some(port) = &port {
        checks.extend(port.check(cluster).await?);
    }
    report(&checks, arguments.json).context("nothing was installed")?;
    if arguments.dry_run {
        note!("\nThe release {release} in {namespace} would have:");
        print_objects(&objects);
        return Ok(());
    }

    if let Some(port) = &port {
        port.apply().await?;
    }
    note!("\nInstalling the release {release} in {namespace}.");
    let mounts_from_nodes = settings.agent.is_some() || settings.node_service;
    let pod_security = mounts_from_nodes.then_some("privileged");
    create_namespace(cluster, &namespace, pod_security).await?;
    upgrade.apply()?;
    let installation = Installation {
        namespace,
        release,
        version: stamp::version().into(),
        settings,
    };
    let trials = Trials {
        cluster,
        installation: &installation,
        deadline: Instant::now() + *arguments.timeout,
    };
    trials.run().await?;
    if installed.is_none() && installation.settings.agent.is_some() {
        warn_of_earlier_pods(cluster).await?;
    }
    if let Some(port) = &port {
        note!(
            "\nUnless the store trusts each of the Port's replicas already, run this first. It prints the steps for the relay:\n  {}",
            port.bootstrap_command()
        );
    }
    note!("\nInstalled. {}", next_step(cluster, &installation).await?);
    Ok(())
}

fn choose_namespace(given: &OperatorNamespace, installed: Option<&Installation>) -> Result<String> {
    match (&given.namespace, installed) {
        (None, None) => Ok(DEFAULT_NAMESPACE.into()),
        (Some(given), None) => Ok(given.to_string()),
        (given, Some(Installation { namespace, .. })) => {
            ensure!(
                given
                    .as_ref()
                    .is_none_or(|given| given.as_str() == namespace),
                "CloudTaser is installed in {namespace}, and a cluster has only one. Leave -n out"
            );
            Ok(namespace.clone())
        }
    }
}

fn print_objects(objects: &[Value]) {
    for object in objects {
        let text_at = |pointer| {
            object
                .pointer(pointer)
                .and_then(Value::as_str)
                .unwrap_or_default()
        };
        note!("  {} {}", text_at("/kind"), text_at("/metadata/name"));
    }
}

/// A namespace that exists keeps its labels.
async fn create_namespace(cluster: &Cluster, name: &str, pod_security: Option<&str>) -> Result<()> {
    let mut metadata = ObjectMeta {
        name: Some(name.into()),
        ..Default::default()
    };
    if let Some(level) = pod_security {
        let label = ("pod-security.kubernetes.io/enforce".into(), level.into());
        metadata.labels = Some(BTreeMap::from([label]));
    }
    let namespace = Namespace {
        metadata,
        ..Default::default()
    };
    match call(cluster.api().create(&PostParams::default(), &namespace)).await {
        Ok(_) => Ok(()),
        Err(error) if error.status == Some(409) => {
            debug!(name, "the namespace exists already");
            Ok(())
        }
        Err(error) => Err(error).context("cannot make the namespace"),
    }
}

async fn warn_of_earlier_pods(cluster: &Cluster) -> Result<()> {
    let running = ListParams::default()
        .labels(INJECTED_LABEL)
        .fields(NOT_ENDED)
        .limit(1);
    let pods = call(cluster.api::<Pod>().list_metadata(&running)).await?;
    if !pods.items.is_empty() {
        note!(
            "The new agents do not know the pods of an earlier install. Restart these: {}",
            cluster.kubectl(&format!("get pods -A -l {INJECTED_LABEL}"))
        );
    }
    Ok(())
}

async fn next_step(cluster: &Cluster, installation: &Installation) -> Result<String> {
    if let Some(direct) = &installation.settings.direct
        && let Some(address) = direct.addresses.first()
    {
        let connect = cluster.command(&format!(
            "connect --secretstore-address {}",
            shell_word(address)
        ));
        return Ok(format!(
            "Next, with an admin token for that store, and any private CA in BAO_CACERT:\n  {connect}"
        ));
    }
    let link = cluster.link(installation).await?;
    if link.is_some_and(|link| link.is(INTRODUCED) || link.spec.binding.is_some()) {
        return Ok(format!("Next:\n  {}", cluster.command("validate")));
    }
    let activate = match installation.namespace.as_str() {
        DEFAULT_NAMESPACE => cluster.command("activate"),
        namespace => cluster.command(&format!("activate -n {namespace}")),
    };
    Ok(format!(
        "Next, on the EU host:\n  cloudtaser-cli source introduce NAME\nAnd then here:\n  {activate}"
    ))
}
