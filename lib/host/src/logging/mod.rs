//! Where a program's log goes, and how much of it: to the journal under systemd, and otherwise to standard error.

mod journal;

use std::ffi::OsStr;
use std::{env, io};

use tracing::{Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

pub use self::journal::with_journal_fields;

pub const LEVEL_VARIABLE: &str = "CLOUDTASER_LOG_LEVEL";
const DEFAULT_LEVEL: Level = Level::INFO;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LevelSetting {
    Unset,
    Known(Level),
    Unknown,
}

/// Starts a daemon's log.
pub fn start() {
    let setting = LevelSetting::from_environment();
    if journal::is_stderr() {
        start_with(setting, journal::JournalLayer);
    } else {
        start_with(setting, stderr_layer());
    }
}

/// Starts a command's log, which goes to standard error, and only if the user has set a level.
pub fn start_for_command() {
    let setting = LevelSetting::from_environment();
    if setting != LevelSetting::Unset {
        start_with(setting, stderr_layer());
    }
}

fn start_with(
    setting: LevelSetting,
    output: impl Layer<tracing_subscriber::Registry> + Send + Sync,
) {
    tracing_subscriber::registry()
        .with(output)
        .with(our_events(setting.level()))
        .init();
    if setting == LevelSetting::Unknown {
        tracing::warn!("{LEVEL_VARIABLE} must be error, warn, info or debug. Using info");
    }
}

/// Libraries stay silent at every level, since their events can quote requests and replies.
fn our_events(level: Level) -> Targets {
    Targets::new().with_target("cloudtaser", level)
}

fn stderr_layer<S: Subscriber + for<'a> LookupSpan<'a>>() -> impl Layer<S> {
    tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false)
}

impl LevelSetting {
    fn from_environment() -> Self {
        Self::parse(&env::var_os(LEVEL_VARIABLE).unwrap_or_default())
    }

    fn parse(value: &OsStr) -> Self {
        match value.to_ascii_lowercase().to_str() {
            Some("") => Self::Unset,
            Some("error") => Self::Known(Level::ERROR),
            Some("warn") => Self::Known(Level::WARN),
            Some("info") => Self::Known(Level::INFO),
            Some("debug") => Self::Known(Level::DEBUG),
            _ => Self::Unknown,
        }
    }

    fn level(self) -> Level {
        match self {
            Self::Known(level) => level,
            Self::Unset | Self::Unknown => DEFAULT_LEVEL,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    #[test]
    fn four_levels_are_known_in_any_case_and_all_else_means_info() {
        let parse = |value: &[u8]| LevelSetting::parse(OsStr::from_bytes(value));
        assert_eq!(parse(b"error").level(), Level::ERROR);
        assert_eq!(parse(b"WARN").level(), Level::WARN);
        assert_eq!(parse(b"Info"), LevelSetting::Known(Level::INFO));
        assert_eq!(parse(b"deBUG").level(), Level::DEBUG);
        assert_eq!(parse(b""), LevelSetting::Unset);
        assert_eq!(parse(b"").level(), Level::INFO);
        for value in [&b"trace"[..], b"4", b"off", b"hyper=debug", b"\xff"] {
            assert_eq!(parse(value), LevelSetting::Unknown);
            assert_eq!(parse(value).level(), Level::INFO);
        }
    }

    #[test]
    fn libraries_are_silent_at_every_level() {
        let filter = our_events(Level::DEBUG);
        assert!(filter.would_enable("cloudtaser_relay::session", &Level::DEBUG));
        assert!(!filter.would_enable("hyper::proto", &Level::ERROR));
        assert!(!our_events(Level::WARN).would_enable("cloudtaser_relay", &Level::INFO));
    }
}
