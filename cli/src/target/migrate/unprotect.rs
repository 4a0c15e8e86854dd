//! `target unprotect`: deletes stand-ins, and restarts their workloads so that those get the Secrets again.

use std::collections::BTreeSet;
use std::io;
use std::pin::pin;

use anyhow::{Context, Result, anyhow, bail, ensure};
use cloudtaser_host::output::{counted, say_json};
use cloudtaser_host::{daemon, files, note};
use cloudtaser_kube_api::stand_in::{CloudTaserSecret, StandIn};
use cloudtaser_kube_api::{call, pulls, secret_references};
use cloudtaser_protocol::text::{printable, shell_word};
use cloudtaser_protocol::{Label, SecretPath};
use futures::FutureExt;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde::Serialize;

use super::outcome::show_list;
use super::rollout::{self, Edit, Pace, Rollout};
use super::stand_ins;
use crate::checks::{Check, report};
use crate::digests::{self, KeyDigests, StoredDigests};
use crate::store_options;
use crate::target::cluster::Cluster;
use crate::target::workloads::{self, Workload};

const MAX_DIGESTS_BYTES: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// The stand-ins [default: all of the namespace]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Their namespace [default: the context's]
    #[arg(long, short)]
    namespace: Option<Label>,
    /// Read `source digest-secrets` from standard input, and do not ask the store at BAO_ADDR
    #[arg(long)]
    digests: bool,
    /// Only check that each Secret is there and current
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    pace: Pace,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Arguments {
    fn options_to_repeat(&self) -> String {
        let mut options = if self.dry_run {
            "--dry-run".to_owned()
        } else {
            self.pace.as_options()
        };
        if self.json {
            options.push_str(" --json");
        }
        options
    }
}

#[derive(Default, Serialize)]
struct Outcome {
    /// The stand-ins.
    deleted: BTreeSet<String>,
    restarted: Vec<String>,
    /// Their next pods get the Secrets.
    not_restarted: Vec<String>,
}

pub async fn run(cluster: &Cluster, arguments: Arguments) -> Result<()> {
    let namespace = match &arguments.namespace {
        Some(namespace) => namespace.clone(),
        None => cluster.config.default_namespace.parse()?,
    };
    let chosen = choose(cluster, &namespace, &arguments.names).await?;
    let checks = check_secrets(cluster, &namespace, &chosen, &arguments).await?;
    if arguments.dry_run || checks.iter().any(Check::has_failed) {
        return report(&checks, arguments.json).context("nothing was changed");
    }

    let outcome = go_back(cluster, &namespace, &chosen, &arguments.pace).await?;
    if arguments.json {
        return say_json(&outcome);
    }
    show_list(
        "Deleted these stand-ins. If Git has them, delete them there too",
        &Vec::from_iter(outcome.deleted),
    );
    show_list("Back on their Secrets", &outcome.restarted);
    show_list(
        "Not restarted. Their next pods get the Secrets",
        &outcome.not_restarted,
    );
    Ok(())
}

async fn choose(
    cluster: &Cluster,
    namespace: &Label,
    names: &[String],
) -> Result<Vec<CloudTaserSecret>> {
    let mut all = stand_ins::list(cluster, namespace.as_str()).await?;
    let see_all = cluster.kubectl("get cloudtasersecrets -A");
    ensure!(
        !all.is_empty(),
        "{namespace} has no stand-in. Pass -n, or see: {see_all}"
    );
    if let Some(unknown) = names.iter().find(|name| !all.contains_key(*name)) {
        bail!(
            "{namespace} has no stand-in named {}. See: {see_all}",
            printable(unknown)
        );
    }
    all.retain(|name, _| names.is_empty() || names.contains(name));
    Ok(all.into_values().collect())
}

async fn check_secrets(
    cluster: &Cluster,
    namespace: &Label,
    chosen: &[CloudTaserSecret],
    arguments: &Arguments,
) -> Result<Vec<Check>> {
    let mut checked = Vec::new();
    for stand_in in chosen {
        checked.push(
            stand_in
                .check()
                .with_context(|| format!("the stand-in {}", stand_in.name_any()))?,
        );
    }
    let paths = BTreeSet::from_iter(checked.iter().flat_map(StandIn::paths));
    let stored = read_digests(&paths, arguments.digests).await.map_err(|cause| {
        let paths = Vec::from_iter(paths.iter().map(|path| shell_word(&shell_word(path.as_str())))).join(" ");
        let names = String::from_iter(arguments.names.iter().map(|name| format!(" {name}")));
        let options = arguments.options_to_repeat();
        let again = cluster.command(&format!("unprotect{names} -n {namespace} --digests {options}"));
        anyhow!("nothing was changed: {cause:#}. To compare with the store from afar:\n  ssh EU_HOST cloudtaser-cli source digest-secrets {paths} | {again}")
    })?;

    let secrets = cluster.api_in::<Secret>(namespace.as_str());
    let mut checks = Vec::new();
    for (object, stand_in) in chosen.iter().zip(&checked) {
        let name = object.name_any();
        let secret = call(secrets.get_opt(&name))
            .await
            .with_context(|| format!("cannot read the Secret {name}"))?;
        let part = format!("Secret {namespace}/{name}");
        checks.push(match (object.owner_references().first(), secret) {
            (Some(owner), _) => {
                let finding = format!("its stand-in belongs to the {} {}", owner.kind, owner.name);
                Check::failed(
                    part,
                    finding,
                    "Change that, so that it does not make the stand-in again.",
                )
            }
            (None, _) if stand_in.every_key().entries.iter().any(|entry| entry.template().is_some()) => Check::failed(
                part,
                "its stand-in has a template or a certificate, which cannot be compared with a Secret",
                "Name the other stand-ins, and delete this one with kubectl once its pods have another source.",
            ),
            (None, None) => Check::failed(
                part,
                "it does not exist",
                "Make it, with the values that the store has.",
            ),
            (None, Some(secret)) => compare(part, &digests::of_secret(&secret), stand_in, &stored),
        });
    }
    Ok(checks)
}

async fn read_digests(paths: &BTreeSet<&SecretPath>, is_piped: bool) -> Result<StoredDigests> {
    if !is_piped {
        let (store, token) = store_options::connect_from_environment()?;
        return StoredDigests::read(&store, &token, paths.iter().copied()).await;
    }
    let piped =
        files::read_up_to(io::stdin(), MAX_DIGESTS_BYTES).context("cannot read standard input")?;
    match serde_json::from_str::<StoredDigests>(&piped) {
        Ok(stored)
            if stored.version == digests::VERSION
                && paths
                    .iter()
                    .all(|path| stored.paths.contains_key(path.as_str())) =>
        {
            Ok(stored)
        }
        _ => bail!("standard input does not have the digests of every path"),
    }
}

fn compare(
    part: String,
    in_secret: &KeyDigests,
    stand_in: &StandIn,
    stored: &StoredDigests,
) -> Check {
    let in_store = stored.keys_of(stand_in);
    let has_no_values = |path: &&SecretPath| stored.fields_at(path).is_none();
    if let Some(path) = stand_in.paths().into_iter().find(has_no_values) {
        let finding = format!("{path} has no fixed values to compare it with");
        return Check::failed(
            part,
            finding,
            "Make sure of the Secret yourself, and delete the stand-in with kubectl.",
        );
    }
    let differs = |(key, digest): &(&String, &Option<&String>)| {
        digest.is_some() && in_secret.get(*key) != **digest
    };
    let outdated = Vec::from_iter(in_store.iter().filter(differs).map(|(key, _)| key.as_str()));
    if outdated.is_empty() {
        let extra = Vec::from_iter(
            in_secret
                .keys()
                .filter(|key| !in_store.contains_key(*key))
                .map(String::as_str),
        );
        if !extra.is_empty() {
            note!(
                "Warning: the {part} also has {}, which pods do not get today.",
                extra.join(", ")
            );
        }
        return Check::ok(
            part,
            format!(
                "has the store's values for {}",
                counted(in_store.len(), "key")
            ),
        );
    }
    let finding = format!(
        "it has no value, or not the store's, for {}",
        outdated.join(", ")
    );
    Check::failed(part, finding, "Write the store's values into it.")
}

/// If a workload fails, the stand-ins are made again.
async fn go_back(
    cluster: &Cluster,
    namespace: &Label,
    chosen: &[CloudTaserSecret],
    pace: &Pace,
) -> Result<Outcome> {
    let mut outcome = Outcome {
        deleted: chosen.iter().map(ResourceExt::name_any).collect(),
        ..Outcome::default()
    };
    let keep_if_affected = |workload: Workload| {
        let is_affected = secret_references::in_pod(&workload.pod)
            .into_iter()
            .chain(pulls::secrets_named_in(&workload.pod))
            .any(|name| outcome.deleted.contains(name));
        if is_affected { Some(workload) } else { None }
    };
    let affected = workloads::list(&cluster.client, Some(namespace), keep_if_affected).await?;
    let mut interrupted = pin!(daemon::stop_requested()?.fuse());
    stand_ins::remove(cluster, namespace.as_str(), &outcome.deleted).await?;

    let time = rollout::restart_time();
    for workload in &affected {
        if !workload.can_be_restarted() {
            outcome.not_restarted.push(workload.to_string());
            continue;
        }
        note!("{workload}");
        let rollout = Rollout {
            cluster,
            workload,
            edit: Edit::Restart(&time),
            injects: false,
            pace,
        };
        let make_again = || stand_ins::create(cluster, namespace.as_str(), chosen);
        if let Err(fault) = rollout.run(&mut interrupted, make_again()).await {
            make_again()
                .await
                .with_context(|| format!("{workload}: {fault:#}. The stand-ins are gone"))?;
            bail!(
                "{workload}: {}. The stand-ins are back",
                printable(&format!("{fault:#}"))
            );
        }
        outcome.restarted.push(workload.to_string());
    }
    let present = stand_ins::list(cluster, namespace.as_str()).await?;
    if let Some(name) = outcome
        .deleted
        .iter()
        .find(|name| present.contains_key(*name))
    {
        bail!(
            "something has made the stand-in {namespace}/{name} again. Take it out of Git or its chart"
        );
    }
    Ok(outcome)
}
