//! Findings, each with its fix, as a list for people or as JSON.

use std::io::Write;

use anyhow::{Result, ensure};
use clap::builder::styling::AnsiColor;
use cloudtaser_host::output::{counted, say_json};
use cloudtaser_protocol::text::printable;
use serde::Serialize;
use serde_json::json;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Ok,
    Warning,
    Failed,
}

#[derive(Clone, Serialize)]
pub struct Check {
    pub part: String,
    pub state: State,
    pub finding: String,
    pub fix: Option<String>,
}

impl Check {
    pub fn ok(part: impl ToString, finding: impl ToString) -> Self {
        Self {
            part: part.to_string(),
            state: State::Ok,
            finding: finding.to_string(),
            fix: None,
        }
    }

    pub fn failed(part: impl ToString, finding: impl ToString, fix: impl ToString) -> Self {
        Self {
            state: State::Failed,
            fix: Some(fix.to_string()).filter(|it| !it.is_empty()),
            ..Self::ok(part, finding)
        }
    }

    pub fn warning(part: impl ToString, finding: impl ToString, fix: impl ToString) -> Self {
        Self {
            state: State::Warning,
            ..Self::failed(part, finding, fix)
        }
    }

    /// From one of our own messages, whose first sentence is the cause and whose rest is the next step.
    pub fn of_message(part: impl ToString, message: &str, otherwise: &str) -> Self {
        let message = Vec::from_iter(message.split_whitespace()).join(" ");
        let (finding, fix) = message
            .split_once(". ")
            .unwrap_or((message.trim_end_matches('.'), otherwise));
        Self::failed(part, finding, fix)
    }

    pub fn has_failed(&self) -> bool {
        self.state == State::Failed
    }

    /// In colour on a terminal, unless NO_COLOR is set.
    pub fn show(&self) {
        let (word, colour) = match self.state {
            State::Ok => ("ok", AnsiColor::Green),
            State::Warning => ("warn", AnsiColor::Yellow),
            State::Failed => ("FAIL", AnsiColor::Red),
        };
        let (style, [part, finding]) = (
            colour.on_default(),
            [&self.part, &self.finding].map(|it| printable(it)),
        );
        let fix = self
            .fix
            .as_ref()
            .map(|fix| format!("\n      {}", printable(fix)))
            .unwrap_or_default();
        _ = writeln!(
            anstream::stdout(),
            "{style}{word:4}{style:#}  {part}: {finding}{fix}"
        );
    }
}

/// Fails if one of them has.
pub fn report(checks: &[Check], as_json: bool) -> Result<()> {
    let failures = checks.iter().filter(|check| check.has_failed()).count();
    match as_json {
        true => say_json(&json!({ "ok": failures == 0, "checks": checks }))?,
        false => checks.iter().for_each(Check::show),
    }
    ensure!(failures == 0, "{} failed", counted(failures, "check"));
    Ok(())
}
