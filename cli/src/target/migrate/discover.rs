//! `target discover`: finds each use of a Secret or of another injector, and writes a plan for moving them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use cloudtaser_host::output::{counted, say_json};
use cloudtaser_host::{files, note, say};
use cloudtaser_kube_api::DEFAULT_NAMESPACE;
use cloudtaser_protocol::text::{printable, shell_word, trim};
use cloudtaser_protocol::{Label, SecretPath};
use tracing::debug;

use super::namespace_plan::{self, obstacle};
use super::pull_secrets::PullSecrets;
use super::{planner, readers, references};
use crate::plan::{self, Obstacle, Plan, file_argument};
use crate::store_options;
use crate::target::cluster::{Cluster, Installation, OperatorNamespace, is_never_injected};
use crate::target::workloads::{self, Workload};

/// The summary shows at most this many obstacles, and as many notes. The plan has them all.
const MAX_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// Only this namespace [default: all]
    #[arg(long, short)]
    namespace: Option<Label>,
    /// Each Secret goes to PATH/NAMESPACE/NAME [default: secret/data/CLUSTER]
    #[arg(long, value_name = "PATH")]
    path_prefix: Option<String>,
    /// Where to write the plan
    #[arg(long, short, default_value = plan::DEFAULT_FILE, value_name = "FILE")]
    output: PathBuf,
    /// Replace a plan that is there, and any edits in it
    #[arg(long)]
    force: bool,
    /// Print the plan as JSON, and write no file
    #[arg(long, conflicts_with_all = ["output", "force"])]
    json: bool,
}

pub async fn run(cluster: &Cluster, arguments: Arguments) -> Result<()> {
    let output = &arguments.output;
    ensure!(
        arguments.json || arguments.force || !files::exists(output)?,
        "{} exists. Pass --force, or another --output",
        output.display()
    );
    let mut plan = Plan {
        version: plan::VERSION,
        cluster_uid: cluster.uid().await,
        ..Plan::default()
    };
    // A plan can be made before CloudTaser is installed, and by someone who may only read one namespace.
    let mut operator_namespace = DEFAULT_NAMESPACE.to_owned();
    let mut pull_secrets = PullSecrets::default();
    if let Ok(Some(installation)) = cluster
        .find_installation(&OperatorNamespace::default())
        .await
    {
        name_the_cluster(cluster, &installation, &mut plan).await?;
        pull_secrets = PullSecrets::for_nodes_of(cluster, &installation).await;
        operator_namespace = installation.namespace;
    } else {
        note!("No installation of CloudTaser is seen, so the plan names no cluster.");
    }
    let path_prefix = choose_path_prefix(arguments.path_prefix.as_deref(), plan.cluster.as_ref())?;

    let found = find_uses(cluster, arguments.namespace.as_ref()).await?;
    for (namespace, workloads) in found.workloads {
        if is_never_injected(namespace.as_str(), &operator_namespace) {
            for workload in &workloads {
                plan.cannot_move
                    .push(obstacle(workload, "its namespace is never injected".into()));
            }
        } else {
            namespace_plan::add(
                cluster,
                &namespace,
                workloads,
                &path_prefix,
                &mut pull_secrets,
                &mut plan,
            )
            .await?;
        }
    }
    pull_secrets.join_equal_ones(&mut plan, &path_prefix);
    add_drivers_secrets(&mut plan, found.drivers_secrets);
    if let Err(error) = add_readers(cluster, &mut plan).await {
        note!(
            "Which Secrets must stay is not known: {}",
            printable(&format!("{error:#}"))
        );
    }
    if let Err(why) = correct_other_injectors_paths(&mut plan).await {
        note!(
            "The store was not asked for its mounts: {why:#}. `source apply-plan` corrects the other injectors' paths by them."
        );
    }

    if arguments.json {
        return say_json(&plan);
    }
    plan.write(output)?;
    print_summary(&plan);
    print_next_steps(cluster, &file_argument(output));
    Ok(())
}

async fn name_the_cluster(
    cluster: &Cluster,
    installation: &Installation,
    plan: &mut Plan,
) -> Result<()> {
    let mount = installation.settings.auth_path()?;
    let introduced_name = match cluster.link(installation).await {
        Ok(link) => link.and_then(|link| Some(link.status?.accepted?.cluster)),
        Err(_) => {
            debug!("the CloudTaserLink cannot be read, so it gives the plan no name");
            None
        }
    };
    let name = match &mount {
        Some(mount) => Some(mount.cluster()),
        None => introduced_name,
    };
    plan.cluster = name.and_then(|name| name.parse().ok());
    plan.auth_path = mount.map(|mount| mount.to_string());
    Ok(())
}

fn choose_path_prefix(given: Option<&str>, cluster: Option<&Label>) -> Result<String> {
    let prefix = match (given, cluster) {
        (Some(given), _) => trim(given).trim_matches('/').to_owned(),
        (None, Some(cluster)) => format!("secret/data/{cluster}"),
        (None, None) => "secret/data".to_owned(),
    };
    let example: SecretPath = format!("{prefix}/name").parse()?;
    example.check_not_reserved()?;
    Ok(prefix)
}

#[derive(Default)]
struct Uses {
    /// The workloads that have something to move, by namespace.
    workloads: BTreeMap<Label, Vec<Workload>>,
    /// Those of storage drivers, each with its namespace.
    drivers_secrets: BTreeSet<(Label, String)>,
}

async fn find_uses(cluster: &Cluster, namespace: Option<&Label>) -> Result<Uses> {
    let mut uses = Uses::default();
    // Only the workloads that have something to move stay in memory.
    let keep = |workload: Workload| {
        for secret in references::storage_drivers_secrets(&workload.pod) {
            uses.drivers_secrets
                .insert((workload.namespace.clone(), secret));
        }
        if planner::has_something_to_move(&workload) {
            Some(workload)
        } else {
            None
        }
    };
    for workload in workloads::list(&cluster.client, namespace, keep).await? {
        uses.workloads
            .entry(workload.namespace.clone())
            .or_default()
            .push(workload);
    }
    Ok(uses)
}

/// One that containers use too gets its stand-in all the same.
fn add_drivers_secrets(plan: &mut Plan, secrets: BTreeSet<(Label, String)>) {
    let reason = "the kubelet gives it to a storage driver";
    for (namespace, name) in secrets {
        let mut planned = plan.secrets.iter_mut();
        match planned.find(|secret| secret.namespace == namespace && secret.name == name) {
            Some(secret) => _ = secret.must_stay.insert(reason.into()),
            None => plan.cannot_move.push(Obstacle {
                namespace,
                kind: "Secret".into(),
                name,
                reason: reason.into(),
            }),
        }
    }
}

async fn add_readers(cluster: &Cluster, plan: &mut Plan) -> Result<()> {
    let mut readers = readers::find(cluster, &Vec::from_iter(&plan.secrets)).await?;
    for secret in &mut plan.secrets {
        secret
            .must_stay
            .extend(readers.remove(&secret.to_string()).unwrap_or_default());
    }
    Ok(())
}

async fn correct_other_injectors_paths(plan: &mut Plan) -> Result<()> {
    if plan
        .workloads
        .iter()
        .all(|workload| workload.store_fields.is_empty())
    {
        return Ok(());
    }
    let (store, token) = store_options::connect_from_environment()?;
    plan.correct_store_paths(&store, &token).await?;
    Ok(())
}

fn print_summary(plan: &Plan) {
    say!(
        "{} can move, with {}.",
        counted(plan.workloads.len(), "workload"),
        counted(plan.secrets.len(), "Secret")
    );
    if !plan.cannot_move.is_empty() {
        say!("{} cannot:", plan.cannot_move.len());
    }
    for obstacle in plan.cannot_move.iter().take(MAX_SHOWN) {
        let Obstacle {
            namespace,
            kind,
            name,
            reason,
        } = obstacle;
        say!(
            "  {}",
            printable(&format!("{kind} {namespace}/{name}: {reason}"))
        );
    }
    let workload_notes = plan
        .workloads
        .iter()
        .filter_map(|workload| Some(format!("{workload}: {}", workload.note.as_ref()?)));
    let secret_notes = plan.secrets.iter().flat_map(notes_on);
    let notes = Vec::from_iter(workload_notes.chain(secret_notes));
    for note in notes.iter().take(MAX_SHOWN) {
        say!("Note: {}", printable(note));
    }
    if notes.len() > MAX_SHOWN {
        say!("The plan has {} more.", notes.len() - MAX_SHOWN);
    }
}

fn notes_on(secret: &plan::Secret) -> Vec<String> {
    let list =
        |names: &BTreeSet<String>| Vec::from_iter(names.iter().map(String::as_str)).join(", ");
    let mut notes = Vec::from_iter(secret.note.clone());
    if !secret.allow_in_arguments.is_empty() {
        let keys = list(&secret.allow_in_arguments);
        notes.push(format!(
            "a command has {keys}, which the whole node can read. The plan goes on allowing that"
        ));
    }
    if let Some(reason) = secret.must_stay.first() {
        notes.push(format!("it must stay, since {reason}"));
    }
    if !secret.helm_history.is_empty() {
        notes.push(format!(
            "a value survives in Helm's history: {}",
            list(&secret.helm_history)
        ));
    }
    notes
        .into_iter()
        .map(|note| format!("Secret {secret}: {note}"))
        .collect()
}

fn print_next_steps(cluster: &Cluster, file: &str) {
    say!(
        "\nReview {file}, and copy it to the EU host. Next, there:\n  cloudtaser-cli source apply-plan {file}"
    );
    say!("To copy the values, here:");
    say!(
        "  {} | ssh EU_HOST cloudtaser-cli source import-secrets {}",
        cluster.command(&format!("export-secrets {file}")),
        // The remote shell splits the words again, so the name is quoted twice.
        shell_word(file)
    );
}
