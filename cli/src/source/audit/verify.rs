//! `source audit verify`: checks a log's chain and checkpoints.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use cloudtaser_audit::{Expectations, Position, Verification, last_written, verify};
use cloudtaser_host::output::{counted, say_json};
use cloudtaser_host::{note, say};
use cloudtaser_protocol::PublicKey;

use super::logs::{copied_log, explain_read_error, own_log};
use crate::source::host::Host;

#[derive(clap::Args)]
pub struct Arguments {
    /// A copy of a Port's log, or of its folder [default: this Port's log]
    #[arg(requires = "keys")]
    pub log: Option<PathBuf>,
    /// A key that the Port has had, as `source ports list` shows it. Repeat it for several. This Port's present key
    /// needs no naming
    #[arg(long = "key", value_name = "KEY")]
    keys: Vec<PublicKey>,
    /// What an earlier run printed. The log must still lead up to it
    #[arg(long = "checkpoint", value_name = "NUMBER:HASH")]
    checkpoints: Vec<Position>,
    /// Start at this record, where earlier ones were moved away or have been looked into
    #[arg(long, value_name = "NUMBER")]
    from: Option<u64>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Arguments {
    pub fn names_records(&self) -> bool {
        self.from.is_some() || !self.checkpoints.is_empty()
    }
}

pub fn run(host: &Host, arguments: Arguments) -> Result<()> {
    let mut expectations = Expectations {
        keys: arguments.keys,
        from: arguments.from,
        noted: arguments.checkpoints,
    };
    let log = match &arguments.log {
        Some(given) => copied_log(given)?,
        None => expect_own_log(host, &mut expectations)?,
    };
    let found = verify(&log, &expectations).map_err(|error| explain_read_error(&error, &log))?;
    if arguments.json {
        say_json(&found)?;
    }
    if let Some(finding) = &found.finding {
        match found.resume_from {
            Some(next) => bail!("{finding}.\n  To check any later records, add: --from {next}"),
            None => bail!("{finding}"),
        }
    }
    ensure!(
        found.last.is_some(),
        "nothing could be checked: {} has {}, and no chained record. A Port chains those that it writes after its upgrade",
        log.display(),
        counted(found.unchained_records as usize, "record")
    );
    if !arguments.json {
        describe(&found);
    }
    if expectations.noted.is_empty() {
        note!("Without --checkpoint, records that were cut off the log's end do not show.");
    }
    Ok(())
}

/// Adds what this host knows of its Port's log, and returns the log's path.
fn expect_own_log(host: &Host, expectations: &mut Expectations) -> Result<PathBuf> {
    let files = own_log(host)?;
    // This is read before the log, so that the log has the record.
    expectations.noted.extend(last_written(&files));
    let config = host.port_config()?.context("this host has no Port")?;
    // The group that may read the log may not read the key.
    let key = match config.read_key() {
        Ok(key) => Some(key.public()),
        Err(_) => host.running_port().and_then(|port| port.details.key),
    };
    expectations.keys.extend(key);
    ensure!(
        !expectations.keys.is_empty(),
        "the Port does not run, and its key cannot be read. Pass its public key with --key"
    );
    Ok(files.path)
}

fn describe(found: &Verification) {
    let count = |number: u64, noun| counted(number as usize, noun);
    say!(
        "Checked {}. None was changed, is missing or is out of order.",
        count(found.records, "record")
    );
    if found.deleted_records > 0 {
        say!(
            "The Port itself has deleted {}, for their age or for want of room.",
            count(found.deleted_records, "record")
        );
    }
    if found.unchained_records > 0 {
        say!(
            "Not checked: {} from before the chain's start.",
            count(found.unchained_records, "record")
        );
    }
    if found.damaged_lines > 0 {
        say!(
            "Skipped {} that held no whole record. A power cut can leave one.",
            count(found.damaged_lines, "line")
        );
    }
    if let Some(last) = &found.last {
        say!(
            "\nRoot on the Port's host has its key, and can write a whole new log. To detect that, keep this elsewhere and pass it next time:\n  --checkpoint {last}"
        );
    }
}
