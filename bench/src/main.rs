//! The program behind `scripts/bench`. It is built without optimisation, so it does nothing heavy on a timed path.

mod cases;
mod cluster;
mod ocean;
mod report;
mod simulated;
mod site;
mod starts;
mod whole_operator;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use cloudtaser_host::{note, say};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::cases::Case;
use crate::cluster::Cluster;
use crate::report::Report;

/// Measures the release programs beside their alternatives. It exits with 1 if a case could not be measured.
#[derive(Parser)]
#[command(version, override_usage = "scripts/bench [--json] [CASE]...")]
struct Arguments {
    /// Print a list of objects with case, ours, baseline, unit, met and figures
    #[arg(long)]
    json: bool,
    #[arg(long, hide = true)]
    print_tools: bool,
    #[arg(long, hide = true)]
    simulate: Option<PathBuf>,
    /// [default: all]
    #[arg(value_name = "CASE")]
    cases: Vec<Case>,
}

fn main() -> ExitCode {
    run(Arguments::parse()).unwrap_or_else(|error| {
        note!("{error:#}");
        ExitCode::FAILURE
    })
}

fn run(
    Arguments {
        json,
        print_tools,
        simulate,
        cases,
    }: Arguments,
) -> Result<ExitCode> {
    if let Some(file) = simulate {
        return simulated::run(&file).map(|()| ExitCode::SUCCESS);
    }
    let cases = if cases.is_empty() {
        Case::value_variants().into()
    } else {
        cases
    };
    if print_tools {
        let for_cases = [
            (Case::Enforcement, cases::GUEST_TOOLS),
            (Case::Pod, cases::pod::TOOLS),
            (Case::S3, cases::s3::TOOLS),
        ];
        let needed = for_cases.iter().filter(|(case, _)| cases.contains(case));
        say!(
            "kubernetes helm openbao {}",
            Vec::from_iter(needed.map(|(_, tools)| *tools)).join(" ")
        );
        return Ok(ExitCode::SUCCESS);
    }
    // Each running pod takes two pipes here.
    let most_files = getrlimit(Resource::Nofile).maximum;
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: most_files,
            maximum: most_files,
        },
    )?;
    let folder = tempfile::tempdir()?;
    let (cluster, mut reports, mut status) = (
        Cluster::start(folder.path())?,
        Vec::new(),
        ExitCode::SUCCESS,
    );
    for case in &cases {
        note!("Measuring {}…", case.name());
        let measured = case
            .measure(&cluster)
            .and_then(|figures| Report::new(case.name(), figures));
        let report = measured.unwrap_or_else(|error| {
            note!("{} was not measured: {error:#}", case.name());
            status = ExitCode::FAILURE;
            Report::unmeasured(case.name())
        });
        if json {
            // The list comes at the end, which may be an hour away.
            note!("{report}");
            reports.push(report)
        } else {
            say!("{report}")
        }
    }
    if json {
        say!("{}", serde_json::to_string_pretty(&reports)?);
    }
    Ok(status)
}
