//! `source grants`: shows grants, takes them away, and keeps them in files.

mod apply;
mod diff;
mod export;
mod file;
mod ownership;
mod remove;
mod table;

use anyhow::{Result, bail};
use clap::Subcommand;
use cloudtaser_host::output::say_json;
use cloudtaser_protocol::{Label, SecretPath, Workload, wildmatch};
use cloudtaser_store::RoleAccess;
use tracing::debug;

use self::remove::Removal;
use super::access::Session;
use super::host::Host;

#[derive(Subcommand)]
pub enum Command {
    /// Show who can read what
    List {
        cluster: Option<Label>,
        /// Only the roles that admit this service account
        #[arg(long, value_name = "NAMESPACE/SERVICE_ACCOUNT")]
        workload: Option<Workload>,
        /// Only the roles that can read this path, or have a policy that cannot be checked
        #[arg(long)]
        path: Option<SecretPath>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Take paths from a service account or, with no PATH, all that it has, and revoke their leases. Running apps keep
    /// the other values that they were given
    Remove(Removal),
    /// Make the store's grants match files
    Apply(apply::Arguments),
    /// Print the store's grants as a file for `source grants apply`
    Export(export::Arguments),
}

pub async fn run(host: &Host, command: Command) -> Result<()> {
    let session = host.admin_session()?;
    match command {
        Command::List {
            cluster,
            workload,
            path,
            json,
        } => {
            if let Some(cluster) = &cluster {
                host.check_cluster_exists(&session, cluster).await?;
            }
            let grants = find_grants(&session, cluster.as_ref(), workload, path).await?;
            session
                .note_upheld_withdrawals(|what| what.role().is_some())
                .await;
            if json {
                return say_json(&grants);
            }
            table::show(&grants, "No grant matches. `source grant` makes one.");
            Ok(())
        }
        Command::Remove(removal) => remove::run(host, &session, &removal).await,
        Command::Apply(arguments) => apply::run(host, &session, &arguments).await,
        Command::Export(arguments) => export::run(host, &session, arguments).await,
    }
}

async fn find_grants(
    session: &Session,
    cluster: Option<&Label>,
    workload: Option<Workload>,
    path: Option<SecretPath>,
) -> Result<Vec<RoleAccess>> {
    if let Some(path) = &path {
        check_path_can_be_delivered(session, path).await?;
    }
    let workload = workload.map(|workload| workload.to_string());
    let admits_workload = |patterns: &[String]| match &workload {
        Some(workload) => patterns.iter().any(|pattern| wildmatch(pattern, workload)),
        None => true,
    };
    let mut grants = session
        .store
        .grants(&session.token, cluster, admits_workload)
        .await?;
    if let Some(path) = &path {
        grants.retain(|grant| grant.may_read(path.as_str()));
    }
    Ok(grants)
}

/// `bao kv` spells a path without its `data/`, and "nobody" would be the wrong answer to who can read that.
async fn check_path_can_be_delivered(session: &Session, path: &SecretPath) -> Result<()> {
    let Ok(mount) = session.store.mount_of(&session.token, path.as_str()).await else {
        debug!(%path, "the path's mount cannot be read, so its spelling is not checked");
        return Ok(());
    };
    if let Err(error) = mount.check(path.as_str()) {
        bail!("{path} is never delivered: {error}");
    }
    Ok(())
}
