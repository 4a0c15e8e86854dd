//! The state of one run of a template, which its functions share.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gotmpl::{TemplateError, Value};

use crate::error::{Fault, Mistake, RenderError};
use crate::inputs::Inputs;
use crate::limits::{BYTES_FOR_A_MEMBER, MAX_DEPTH, MAX_STEPS, MAX_VALUE_BYTES, MAX_WORK_BYTES};

pub struct Run {
    pub inputs: Arc<Inputs>,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    line: usize,
    steps: usize,
    work_bytes: usize,
    /// An error of `gotmpl` can only carry text, and its own texts quote values. So ours wait here.
    error: Option<RenderError>,
}

impl Run {
    pub fn new(inputs: Arc<Inputs>) -> Self {
        Self {
            inputs,
            progress: Mutex::default(),
        }
    }

    pub fn line(&self) -> usize {
        self.progress().line
    }

    pub fn take_step(&self, line: usize) -> Result<(), Fault> {
        let mut progress = self.progress();
        progress.line = line;
        progress.steps += 1;
        if progress.steps > MAX_STEPS {
            return Err(Fault::because(format!(
                "takes more than {MAX_STEPS} steps. Shorten its loops"
            )));
        }
        Ok(())
    }

    /// Counts a value that a function takes or gives, and returns its size.
    pub fn count_work(&self, value: &Value) -> Result<usize, Fault> {
        let mut size = 0;
        add_size(value, 0, &mut size)?;
        let mut progress = self.progress();
        progress.work_bytes += size;
        if progress.work_bytes > MAX_WORK_BYTES {
            let limit = MAX_WORK_BYTES >> 20;
            return Err(Fault::because(format!(
                "takes the template's work over {limit} MiB. Shorten its loops"
            )));
        }
        Ok(size)
    }

    /// Returns the error that ends the run. `subject` starts the fault's sentence.
    pub fn fail(&self, subject: &str, fault: Fault) -> TemplateError {
        let mut progress = self.progress();
        progress.error = Some(match fault {
            Fault::NeedsCertificate(call) => RenderError::NeedsCertificate(call),
            Fault::PathAbsent(path) => RenderError::PathAbsent(path),
            Fault::Because(words) => {
                RenderError::Failed(Mistake::at(progress.line, format!("{subject} {words}")))
            }
        });
        TemplateError::Exec(String::new())
    }

    pub fn take_error(&self) -> Option<RenderError> {
        self.progress().error.take()
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Stops at the limit, since YAML's aliases can make a value of any size from a few lines.
fn add_size(value: &Value, depth: usize, size: &mut usize) -> Result<(), Fault> {
    if depth > MAX_DEPTH {
        return Err(Fault::too_deep());
    }
    match value {
        Value::String(text) => *size += text.len(),
        Value::List(items) => {
            for item in items.iter() {
                *size += BYTES_FOR_A_MEMBER;
                add_size(item, depth + 1, size)?;
            }
        }
        Value::Map(members) => {
            for (name, member) in members.iter() {
                *size += BYTES_FOR_A_MEMBER + name.len();
                add_size(member, depth + 1, size)?;
            }
        }
        _ => {}
    }
    if *size > MAX_VALUE_BYTES {
        Err(Fault::too_large())
    } else {
        Ok(())
    }
}
