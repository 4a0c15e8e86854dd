//! Adds a pod's use of the Vault injector to a change. That injector renders templates into files.

mod settings;
pub mod single_fields;
pub mod stand_in;

use anyhow::{Result, ensure};

use self::settings::{Setting, Settings};
use super::change::Change;
use crate::target::workloads::Workload;

/// Annotations whose names start so change what the app gets, and CloudTaser has no counterpart. Each has its next step.
const UNSUPPORTED: [(&str, &str); 6] = [
    ("agent-inject-token", "a pod never gets the store's token"),
    (
        "agent-inject-command-",
        "remove it, and after the move set spec.rotation: signal in the stand-in",
    ),
    (
        "agent-inject-template-file-",
        "put the template into an annotation",
    ),
    ("agent-configmap", "put its templates into annotations"),
    (
        "agent-cache-enable",
        "the app cannot call the store through us",
    ),
    (
        "namespace",
        "remove it, and start each path with the namespace",
    ),
];

pub fn is_used(workload: &Workload) -> bool {
    Settings::of(workload).is_true("agent-inject")
}

/// Has the change remove the injector's annotations, and returns them. The error names each that has no counterpart.
fn take_settings<'a>(workload: &'a Workload, change: &mut Change) -> Result<Option<Settings<'a>>> {
    if !is_used(workload) {
        return Ok(None);
    }
    let settings = Settings::of(workload);
    let mut unsupported = Vec::new();
    for Setting { key, name, value } in settings.all() {
        if let Some((_, next_step)) = UNSUPPORTED
            .iter()
            .find(|(start, _)| name.starts_with(start))
            && *value != "false"
        {
            unsupported.push(format!("{key} has no counterpart: {next_step}"));
        }
        change.annotations.insert(key.to_string(), None);
    }
    ensure!(unsupported.is_empty(), unsupported.join(". "));
    Ok(Some(settings))
}
