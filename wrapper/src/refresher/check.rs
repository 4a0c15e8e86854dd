//! Answers `target workloads`, which asks whether the app has the store's values.
//!
//! The command writes a time into an annotation of the pod, and the kubelet copies that into a file. Each answer comes
//! from a read that began after the question, so it holds for any change that was made before the command was run.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI64};

use cloudtaser_protocol::launch::{CHECK_FILE, Rotation};
use cloudtaser_protocol::wire::Report;
use cloudtaser_protocol::wire::report::Kind;
use tracing::debug;

use super::context::Context;
use super::{reports, update};
use crate::secrets::run_and_wipe_stack;
use crate::settings::Settings;
use crate::sys;

pub struct Checks {
    file: PathBuf,
    /// The kernel signals only while this is open.
    _folder: Option<File>,
    last_answered: AtomicI64,
    is_answering: AtomicBool,
}

impl Checks {
    pub fn listen(settings: &Settings) -> Self {
        let file = settings.token_file.with_file_name(CHECK_FILE);
        let watch_folder = || {
            let folder = File::open(file.with_file_name("."))?;
            sys::signal_on_rename_in(&folder)?;
            std::io::Result::Ok(folder)
        };
        let mut folder = None;
        if settings.rotation != Rotation::None {
            match watch_folder() {
                Ok(watched) => folder = Some(watched),
                Err(error) => debug!(%error, "this wrapper will hear of no check"),
            }
        }
        let checks = Self {
            file,
            _folder: folder,
            last_answered: AtomicI64::new(0),
            is_answering: AtomicBool::new(false),
        };
        // One from before this container's start has nobody waiting for it.
        checks.take_new();
        checks
    }

    /// A check that comes while another is being answered waits for that. If it is missed, the command asks again.
    pub fn answer_in_background(self: &Arc<Self>, context: &Arc<Context>) {
        if self.is_answering.swap(true, SeqCst) {
            return;
        }
        let checks = self.clone();
        context.spawn(move |context| {
            while let Some(check) = checks.take_new() {
                answer(context, check);
            }
            checks.is_answering.store(false, SeqCst);
            Ok(())
        });
    }

    /// The file is empty until the first check, and a pod of an earlier release has none.
    fn take_new(&self) -> Option<i64> {
        let check = fs::read_to_string(&self.file).ok()?.trim().parse().ok()?;
        let is_new = self.last_answered.swap(check, SeqCst) != check;
        if is_new { Some(check) } else { None }
    }
}

fn answer(context: &Context, check: i64) {
    let (kind, message) = match run_and_wipe_stack(|| update::outdated_outputs(context)) {
        Ok(outdated) if outdated.is_empty() => (Kind::CheckedCurrent, String::new()),
        Ok(outdated) => (Kind::CheckedOutdated, update::describe_change(&outdated)),
        Err(fault) => (Kind::CheckFailed, fault.one_line()),
    };
    debug!(check, ?kind, "answering a check");
    reports::send(
        context,
        &Report {
            check,
            ..reports::new_report(kind, message)
        },
    );
}
