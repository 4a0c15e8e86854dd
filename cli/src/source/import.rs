//! `source import-secrets`. The paths come from this side's plan, so the pipe's other end cannot choose where to write.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result, ensure};
use cloudtaser_host::files;
use cloudtaser_protocol::Secret;

use cloudtaser_store::{Imported, ReadError, StoreError};

use super::Host;
use crate::checks::{Check, report};
use crate::plan::{Export, PlanFile, VERSION};

const MAX_BYTES: u64 = 512 << 20;
const PIPE: &str =
    "cloudtaser-cli target export-secrets | ssh EU_HOST cloudtaser-cli source import-secrets";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    file: PlanFile,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(host: &Host, Arguments { file, json }: Arguments) -> Result<()> {
    let plan = file.load()?;
    ensure!(
        !io::stdin().is_terminal(),
        "the values come through a pipe:\n  {PIPE}"
    );
    // Before the token is looked for, so that the values can never be taken for one. A parser's error could quote them.
    let piped = files::read_up_to(io::stdin(), MAX_BYTES).context("cannot read standard input")?;
    let export = serde_json::from_str::<Export<Secret>>(&piped)
        .ok()
        .filter(|export| export.version == VERSION);
    let export = export.with_context(|| {
        format!("standard input is no whole export, so nothing was written.\n  {PIPE}")
    })?;
    let session = host.as_admin()?;

    let mut checks = Vec::new();
    for secret in &plan.secrets {
        let (path, name) = (&secret.path, secret.to_string());
        let Some(fields) = export
            .secrets
            .get(&name)
            .filter(|fields| fields.keys().eq(&secret.keys))
        else {
            checks.push(Check::failed(
                path,
                format!("the export lacks {name}, or has other keys"),
                "Use one plan on both sides.",
            ));
            continue;
        };
        checks.push(
            match session.store.import(&session.token, path, fields).await {
                Ok(Imported::Written) => Check::ok(path, format!("written from {name}")),
                Ok(Imported::Same) => Check::ok(path, format!("already has the values of {name}")),
                Ok(Imported::Differs) => Check::failed(
                    path,
                    format!("has, or once had, other values than {name}, and is left alone"),
                    "Choose another path in the plan, or see which are right with `bao kv get`.",
                ),
                Err(
                    error @ (ReadError::NeedsData(_) | ReadError::Reserved(_) | ReadError::Store(StoreError::Denied | StoreError::Foreign(_))),
                ) => Check::failed(
                    path,
                    error,
                    "Check the token, and the plan's path against: bao secrets list",
                ),
                Err(ReadError::Store(error @ StoreError::OverLimit(_))) => Check::failed(
                path,
                format!("{name} was not copied: {error}"),
                "Split the Secret, or raise that limit. Otherwise delete its workloads from the plan.",
            ),
            // The store serves, so the other Secrets can still be copied.
            Err(ReadError::Store(error @ (StoreError::Rejected { .. } | StoreError::Failed(_) | StoreError::TooLarge))) => {
                Check::failed(path, format!("{name} was not copied: {error}"), "Read the store's log.")
            }
            Err(ReadError::Store(error)) => {
                    return Err(error).context("the import stopped, and can be repeated");
                }
            },
        );
    }
    report(&checks, json)
}
