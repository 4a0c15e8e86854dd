//! Assertions for every test program.
#![allow(dead_code, reason = "each program uses some")]

use std::path::Path;

use cloudtaser_rig::shell::{Ran, Shell};
use serde_json::{Value, json};

/// Asserts that a text contains each of the parts.
macro_rules! assert_has {
    ($text:expr, $($part:expr),+ $(,)?) => {{
        let text: &str = &$text;
        $(assert!(text.contains(AsRef::<str>::as_ref(&$part)), "no {:?} in:\n{text}", $part);)+
    }};
}

pub fn unique(prefix: &str) -> String {
    format!("{prefix}-{:08x}", fastrand::u32(..))
}

#[track_caller]
pub fn succeeded(ran: Ran) -> String {
    assert_eq!(ran.status, Some(0), "{}", ran.stderr);
    ran.stdout
}

/// The error of a command that must have failed.
#[track_caller]
pub fn failed(ran: Ran) -> String {
    assert!(matches!(ran.status, Some(1 | 2)), "{ran:?}");
    ran.stderr
}

#[track_caller]
pub fn error_of(shell: &Shell, line: &str) -> String {
    failed(shell.attempt(line, "").unwrap())
}

/// What a command printed as JSON, whatever its exit status.
#[track_caller]
pub fn json_of(ran: Ran) -> Value {
    serde_json::from_str(&ran.stdout).unwrap_or_else(|error| panic!("{error}: {ran:?}"))
}

/// The files under `folder` that hold `text`. A running program may delete a file during the search, and grep then
/// searches the rest and exits with 2, so its status does not count.
pub fn files_with(folder: &Path, text: &str) -> Vec<String> {
    let shell = Shell::new("test", folder).unwrap();
    let found = shell.attempt(
        "grep --recursive --files-with-matches --devices=skip --fixed-strings --file=- .",
        text,
    );
    found.unwrap().stdout.lines().map(String::from).collect()
}

/// A log without the lines of the wrapper's protection score.
pub fn without_score(log: &str) -> String {
    let is_score = |line: &str| {
        ["] Protection score: ", "]   "]
            .iter()
            .any(|start| line.starts_with(&format!("[cloudtaser-wrapper{start}")))
    };
    log.split_inclusive('\n')
        .filter(|line| !is_score(line))
        .collect()
}

/// Under `scripts/test --full`.
pub fn is_full_run() -> bool {
    std::env::var_os("CLOUDTASER_TEST_FULL").is_some()
}

/// A JSON merge patch.
pub fn merged(mut base: Value, changes: Value) -> Value {
    let Value::Object(changes) = changes else {
        return changes;
    };
    if !base.is_object() {
        base = json!({});
    }
    for (key, change) in changes {
        let before = base
            .as_object_mut()
            .unwrap()
            .remove(&key)
            .unwrap_or_default();
        if !change.is_null() {
            base[key] = merged(before, change);
        }
    }
    base
}
