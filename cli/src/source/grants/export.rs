//! `source grants export`: prints the store's grants as a grants file.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cloudtaser_host::{note, say};
use cloudtaser_protocol::text::printable;
use cloudtaser_protocol::{Grantees, Label, RoleName};
use cloudtaser_store::{RoleAccess, TOKEN_PERIOD_SECONDS};
use toml::Spanned;

use super::file::{Entry, GrantsFile, VERSION};
use crate::source::access::Session;
use crate::source::host::Host;

#[derive(clap::Args)]
pub struct Arguments {
    cluster: Option<Label>,
    /// The owner to write into the file
    #[arg(long, default_value = "platform", value_name = "NAME")]
    owner: Label,
}

pub async fn run(
    host: &Host,
    session: &Session,
    Arguments { cluster, owner }: Arguments,
) -> Result<()> {
    if let Some(cluster) = &cluster {
        host.check_cluster_exists(session, cluster).await?;
    }
    let mut grants = Vec::new();
    let mut left_out = Vec::new();
    for role in session
        .store
        .grants(&session.token, cluster.as_ref(), |_| true)
        .await?
    {
        match to_entry(&role, cluster.is_none()) {
            Ok(entry) => grants.push(Spanned::new(0..0, entry)),
            Err(why) => left_out.push(printable(&format!(
                "The role {}.{} is left out: {why:#}.",
                role.cluster, role.role
            ))),
        }
    }
    session
        .note_upheld_withdrawals(|what| what.role().is_some())
        .await;
    for line in &left_out {
        note!("{line}");
        say!("# {line}");
    }
    let file = GrantsFile {
        version: VERSION,
        owner,
        cluster,
        grants,
    };
    say!("{}", toml::to_string_pretty(&file)?.trim_end());
    Ok(())
}

/// Fails for a role that a file cannot describe exactly.
fn to_entry(role: &RoleAccess, names_cluster: bool) -> Result<Entry> {
    ensure!(
        role.other_policies.is_empty(),
        "it has a policy that another tool wrote"
    );
    ensure!(role.denied_paths.is_empty(), "it denies paths");
    ensure!(
        role.extras.is_empty(),
        "it also has {}",
        role.extras.join("; ")
    );
    ensure!(!role.paths.is_empty(), "it has no path");
    let images = role
        .demands
        .images_as_named()
        .context("another tool wrote its images")?;
    let name: RoleName = role.role.parse()?;
    let workloads = role
        .workloads
        .iter()
        .map(|workload| workload.parse())
        .collect::<Result<Vec<Grantees>, _>>()?;
    let (workloads, name) = match as_one_list(&workloads) {
        Some(list) if list.default_role() == name => (vec![list], None),
        _ => (workloads, Some(name)),
    };
    let token_period = match role.token_period {
        0 | TOKEN_PERIOD_SECONDS => None,
        seconds => Some(humantime::format_duration(Duration::from_secs(seconds)).to_string()),
    };
    Ok(Entry {
        cluster: if names_cluster {
            Some(role.cluster.parse()?)
        } else {
            None
        },
        workloads,
        paths: role
            .paths
            .iter()
            .map(|path| path.parse())
            .collect::<Result<_, _>>()?,
        role: name,
        require_enforced: role.demands.require_enforced,
        images: if images.is_empty() {
            None
        } else {
            Some(images)
        },
        token_period,
    })
}

/// Joins `a/web` and `b/web` to `a,b/web`, as they may have been granted.
fn as_one_list(workloads: &[Grantees]) -> Option<Grantees> {
    let service_account = &workloads.first()?.service_account;
    if workloads
        .iter()
        .any(|workload| workload.service_account != *service_account)
    {
        return None;
    }
    Some(Grantees {
        namespaces: BTreeSet::from_iter(
            workloads
                .iter()
                .flat_map(|workload| workload.namespaces.clone()),
        ),
        service_account: service_account.clone(),
    })
}
