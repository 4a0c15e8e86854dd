//! `scripts/chaos`

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cloudtaser_host::{note, say};
use cloudtaser_rig::chaos::{self, Outcome};
use cloudtaser_rig::kubernetes::Kubernetes;

const LONGEST_RECOVERY: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Arguments {
    /// Repeats the faults of an earlier run [default: a random one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    minutes: u32,
}

pub fn run(Arguments { seed, minutes }: Arguments) -> Result<u8> {
    let (seed, mut folder) = (
        seed.unwrap_or_else(|| fastrand::u32(..).into()),
        tempfile::tempdir()?,
    );
    note!("Seed {seed}.");
    folder.disable_cleanup(true);
    let logs = format!("Each part's log is in {}", folder.path().display());
    let kubernetes = Arc::new(Kubernetes::start(&folder.path().join("api"))?);
    let outcome = chaos::run(
        folder.path(),
        &kubernetes,
        seed,
        Duration::from_mins(minutes.into()),
    );
    let Outcome {
        faults,
        starts,
        objects,
        slowest_start,
        recovery,
        mut breaches,
    } = outcome.context(logs.clone())?;
    say!(
        "{faults} faults, {objects} objects and {starts} starts, the slowest in {slowest_start:.1?}. After all was down, service took {recovery:.1?}."
    );
    breaches.extend(
        (recovery > LONGEST_RECOVERY).then(|| format!("that is over {LONGEST_RECOVERY:?}")),
    );
    breaches.iter().for_each(|breach| say!("Breach: {breach}"));
    say!(
        "{}.",
        if breaches.is_empty() {
            "No breach"
        } else {
            &logs
        }
    );
    folder.disable_cleanup(!breaches.is_empty());
    Ok((!breaches.is_empty()).into())
}
