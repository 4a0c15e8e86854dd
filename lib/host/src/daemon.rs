//! How each program starts and ends.

use std::process::ExitCode;

use anyhow::{Context, Result};
use rustix::process::{
    DumpableBehavior, Resource, Rlimit, getrlimit, set_dumpable_behavior, setrlimit,
};
use tokio::signal::unix::{SignalKind, signal};

/// Runs a program's work. A failure is printed with its causes, and gives exit status 1.
pub fn main(program: &str, work: impl Future<Output = Result<()>>) -> ExitCode {
    let run = || {
        // Every program holds a private key. This keeps it out of core dumps and from the same user's debuggers.
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        // The usual soft limit of 1024 is for programs that use `select`.
        let most = getrlimit(Resource::Nofile).maximum;
        _ = setrlimit(
            Resource::Nofile,
            Rlimit {
                current: most,
                maximum: most,
            },
        );
        let runtime = tokio::runtime::Runtime::new()?;
        let outcome = runtime.block_on(work);
        // A blocked DNS look-up must not hold up the exit.
        runtime.shutdown_background();
        outcome
    };
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            crate::note!("{program}: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Starts to catch SIGTERM and SIGINT. The future ends at the first of them.
pub fn stop_requested() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate()).context("cannot catch SIGTERM")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("cannot catch SIGINT")?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        _ = sd_notify::notify(&[sd_notify::NotifyState::Stopping]);
        tracing::info!("stopping");
    })
}
