//! `source import-secrets`. The paths come from this side's plan, so the pipe's other end cannot choose where to write.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result, bail, ensure};
use cloudtaser_host::files;
use cloudtaser_protocol::Secret;
use cloudtaser_store::{Imported, ReadError, StoreError};

use super::access::Session;
use super::host::Host;
use crate::checks::{Check, report};
use crate::digests::StoredDigests;
use crate::plan::{self, EXPORT_VERSION, Export, PlanFile};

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

pub async fn run(host: &Host, arguments: Arguments) -> Result<()> {
    let plan = arguments.file.load()?;
    // The export is read before the token is looked for, so that the values can never be taken for a token.
    let export = read_export()?;
    let session = host.admin_session()?;

    let mut checks = Vec::new();
    for secret in &plan.secrets {
        checks.push(match &secret.path {
            None if secret.has_stand_in => {
                Check::ok(secret, "it has a stand-in already, so nothing is copied")
            }
            Some(path) => import_secret(&session, secret, path, &export).await?,
            None => compare_with_store(&session, secret, &export).await?,
        });
    }
    report(&checks, arguments.json)
}

fn read_export() -> Result<Export<Secret>> {
    ensure!(
        !io::stdin().is_terminal(),
        "the values come through a pipe:\n  {PIPE}"
    );
    let piped = files::read_up_to(io::stdin(), MAX_BYTES).context("cannot read standard input")?;
    match serde_json::from_str::<Export<Secret>>(&piped) {
        Ok(export) if export.version == EXPORT_VERSION => Ok(export),
        // The parser's error could quote a value, so it is neither shown nor logged.
        _ => bail!("standard input is no whole export, so nothing was written.\n  {PIPE}"),
    }
}

/// A fault of this one Secret gives a failed check, so that the others are still copied. An error stops the import.
async fn import_secret(
    session: &Session,
    secret: &plan::Secret,
    path: &str,
    export: &Export<Secret>,
) -> Result<Check> {
    let name = secret.to_string();
    let fields = match export.secrets.get(&name) {
        Some(fields) if fields.keys().eq(&secret.keys) => fields,
        _ => {
            let finding = format!("the export lacks {name}, or has other keys");
            return Ok(Check::failed(path, finding, "Use one plan on both sides."));
        }
    };
    match session.store.import(&session.token, path, fields).await {
        Ok(Imported::Written) => Ok(Check::ok(path, format!("written from {name}"))),
        Ok(Imported::Same) => Ok(Check::ok(path, format!("already has the values of {name}"))),
        Ok(Imported::Differs) => Ok(Check::failed(
            path,
            format!("has, or once had, other values than {name}, and is left alone"),
            "Choose another path in the plan, or see which are right with `bao kv get`.",
        )),
        Err(error) => check_of_error(error, path, &name),
    }
}

/// The Secret may have been filled from another store that has the same paths. Nothing is written.
async fn compare_with_store(
    session: &Session,
    secret: &plan::Secret,
    export: &Export<Secret>,
) -> Result<Check> {
    const FIX: &str = "If it comes from another store, replace its in_store in the plan with a path to copy it to.";
    let name = secret.to_string();
    let Some(exported) = export.digests.get(&name) else {
        return Ok(Check::failed(
            name,
            "the export lacks it",
            "Use one plan on both sides.",
        ));
    };
    let stand_in = secret.stand_in()?;
    let stored = match StoredDigests::read(&session.store, &session.token, stand_in.paths()).await {
        Ok(stored) => stored,
        Err(error) => return Ok(Check::failed(name, format!("{error:#}"), FIX)),
    };
    let in_store = stored.keys_of(&stand_in);
    let differs = |key: &&String| in_store.get(*key).copied().flatten() != exported.get(*key);
    let differing = Vec::from_iter(secret.keys.iter().filter(differs).map(String::as_str));
    if differing.is_empty() {
        return Ok(Check::ok(
            name,
            "the store has its values already, so nothing is copied",
        ));
    }
    Ok(Check::failed(
        name,
        format!(
            "the store has no value, or another, for {}",
            differing.join(", ")
        ),
        FIX,
    ))
}

fn check_of_error(error: ReadError, path: &str, name: &str) -> Result<Check> {
    let fault = match error {
        ReadError::NeedsData(_)
        | ReadError::Reserved(_)
        | ReadError::GivesCertificates
        | ReadError::Unusable { .. }
        | ReadError::Store(StoreError::Denied | StoreError::Foreign(_)) => {
            let fix = "Check the token, and the plan's path against: bao secrets list";
            return Ok(Check::failed(path, error, fix));
        }
        ReadError::Store(fault) => fault,
    };
    let fix = match fault {
        StoreError::OverLimit(_) => {
            "Split the Secret, or raise that limit. Otherwise delete its workloads from the plan."
        }
        // The store answers, so the other Secrets can still be copied.
        StoreError::Rejected { .. } | StoreError::Failed(_) | StoreError::TooLarge => {
            "Read the store's log."
        }
        _ => return Err(fault).context("the import stopped, and can be repeated"),
    };
    Ok(Check::failed(
        path,
        format!("{name} was not copied: {fault}"),
        fix,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_fault_of_the_whole_store_stops_the_import() {
        let outcome = |fault| check_of_error(ReadError::Store(fault), "kv/data/db", "shop/db");
        assert!(outcome(StoreError::Denied).unwrap().has_failed());
        assert!(outcome(StoreError::TooLarge).unwrap().has_failed());
        assert!(outcome(StoreError::Sealed).is_err());
    }
}
