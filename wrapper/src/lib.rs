//! The wrapper fetches a container's secrets, starts the app with them, keeps them right, and is the app's init.
//!
//! It is static, so it runs in any image. The main thread only ever waits for signals, and each network call has
//! another thread, so none can make it miss a TERM or the app's exit.

mod app;
mod init;
mod install;
mod keeper;
mod remote;
mod score;
mod secrets;
mod settings;
mod startup;
mod sys;

use std::alloc::System;
use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use cloudtaser_protocol::launch::{
    FAILED, LOG_PREFIX, RUN_DECLARED, SETTING_PREFIX, TERMINATION_LOG,
};
use cloudtaser_protocol::{Reason, Refusal};
use zeroizing_alloc::ZeroAlloc;

use crate::app::{App, Command, declared};
use crate::init::Init;
pub use crate::remote::{Direct, Errand};
use crate::secrets::Files;
pub use crate::secrets::leave_no_trace;
use crate::settings::Settings;
use crate::startup::Fetched;

/// Values pass through the TLS library's buffers, which it does not wipe.
#[global_allocator]
static WIPE_ON_FREE: ZeroAlloc<System> = ZeroAlloc(System);

/// Says what failed and what to do.
type Failure = Box<dyn std::error::Error + Send + Sync>;

pub fn main(direct: Option<Direct>) -> ExitCode {
    _ = direct.map(|direct| remote::DIRECT.set(direct));
    // A probe's failure is not the container's, and its signals are its own.
    if let [option, name] = Vec::from_iter(std::env::args_os().skip(1)).as_slice()
        && option == RUN_DECLARED
    {
        return ExitCode::from(
            declared::ask(&name.to_string_lossy())
                .inspect_err(|failure| log(failure))
                .unwrap_or(FAILED),
        );
    }
    ExitCode::from(run().unwrap_or_else(|failure| {
        log(&failure);
        leave_termination_message(&failure);
        FAILED
    }))
}

fn run() -> Result<u8, Failure> {
    let signals = sys::Signals::block()?;
    let mut command: Vec<_> = std::env::args_os().skip(1).collect();
    match command.first().and_then(|word| word.to_str()) {
        Some("--help" | "-h") => {
            return Ok(io::stdout()
                .write_all(settings::USAGE.as_bytes())
                .map(|()| 0)?);
        }
        Some("--version") => {
            return Ok(writeln!(
                io::stdout(),
                "cloudtaser-wrapper {}",
                env!("CARGO_PKG_VERSION")
            )
            .map(|()| 0)?);
        }
        Some("--install") => {
            return install::copy_to(
                command
                    .get(1)
                    .ok_or("--install needs a file's path")?
                    .as_ref(),
            )
            .map(|()| 0);
        }
        Some("--") => _ = command.remove(0),
        _ => {}
    }
    // Both come before the fetch, so that no secret is fetched for an app that cannot start.
    let settings = Settings::from_variables(std::env::vars_os());
    let command = match &settings {
        Ok(settings) if settings.uses_images_entrypoint => Command::AfterEntrypoint(command),
        _ => Command::Known(App::find(command)?),
    };
    let mut settings = settings?;
    let (_claim, settings) = (settings.claim_run_folder(), Arc::new(settings));
    let files = Files::new(
        &settings.run_folder,
        if settings.writes_files {
            settings.selection.files()
        } else {
            &[]
        },
    )?;
    sys::prepare_process()?;

    match startup::fetch(settings.clone(), command, &signals)? {
        Fetched::Secrets(start) => {
            leave_no_trace(|| Init::start(settings, files, *start, &signals))?.supervise()
        }
        Fetched::Interrupted(signal) => Ok(init::status_for(signal)),
    }
}

/// Unless it is one already, one that no retry mends.
fn as_refusal(failure: Failure) -> Refusal {
    let failure = match failure.downcast::<Refusal>() {
        Ok(refusal) => return *refusal,
        Err(other) => other.to_string(),
    };
    let (cause, next_step) = failure.split_once(".\n  ").unwrap_or((&failure, ""));
    Reason::Malformed.refuse(cause, next_step)
}

/// One write for the whole line, so that it does not mix with the app's output.
fn log(message: impl Display) {
    _ = io::stderr().write_all(format!("{LOG_PREFIX} {message}\n").as_bytes());
}

/// The kubelet shows this file in `kubectl describe pod`. It is read here, since the failure may be in the settings.
fn leave_termination_message(failure: &Failure) {
    if let Some(file) = std::env::var_os(format!("{SETTING_PREFIX}{TERMINATION_LOG}")) {
        // The kubelet keeps the last 4 KiB, and the start says the most.
        let message = format!("{LOG_PREFIX} {failure}");
        _ = std::fs::write(
            file,
            cloudtaser_protocol::text::clipped(&message, 4000).as_bytes(),
        );
    }
}
