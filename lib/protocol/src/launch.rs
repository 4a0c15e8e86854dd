//! What admission and the wrapper agree on: the wrapper's settings, and how it reports a failure.
//! `docs/wrapper.md` says what each setting means.

use std::str::FromStr;
use std::time::Duration;

use crate::Invalid;
use crate::text::clipped;

/// The exit status of every failure of the wrapper's own. `env` and `timeout` reserve the same one.
pub const FAILED: u8 = 125;
/// The name of the init container that copies the wrapper.
pub const COPY_STEP: &str = "cloudtaser-init";
/// Where admission puts the wrapper in a container.
pub const WRAPPER_PATH: &str = "/cloudtaser/wrapper";
/// The wrapper's build for direct mode, which its image also has.
pub const DIRECT_WRAPPER_NAME: &str = "cloudtaser-wrapper-direct";
/// The copy step puts it beside the wrapper.
pub const INTERPOSER_NAME: &str = "libcloudtaser.so";
/// The node's agent keeps a file in memory to the family that wrote it under a name that starts so.
pub const SECRET_FILE_PREFIX: &str = "..secret";
pub const LOG_PREFIX: &str = "[cloudtaser-wrapper]";
/// Words of the wrapper's log that `target why` looks for.
pub const RETRYING: &str = "retrying: ";
pub const DELIVERED: &str = "Protection score: ";
pub const DNS_FAULT: &str = "DNS does not resolve the broker at";
pub const BROKER_FAULT: &str = "cannot reach the broker at";

/// Each setting is a variable of this prefix and one of the names below.
pub const SETTING_PREFIX: &str = "CLOUDTASER_WRAPPER_";
pub const BROKER: &str = "BROKER";
pub const CLUSTER_KEY_FILE: &str = "CLUSTER_KEY_FILE";
pub const TOKEN_FILE: &str = "TOKEN_FILE";
pub const CONTAINER: &str = "CONTAINER";
pub const SECRET_PATHS: &str = "SECRET_PATHS";
pub const ENV_MAP: &str = "ENV_MAP";
pub const FILES: &str = "FILES";
pub const ROTATION: &str = "ROTATION";
pub const ROTATION_SIGNAL: &str = "ROTATION_SIGNAL";
pub const EXEC_MODE: &str = "EXEC_MODE";
/// The path of the library to preload.
pub const INTERPOSER: &str = "INTERPOSER";
/// A memory volume of this container's own, for the files' contents and the socket of its probes and hooks.
pub const RUN_FOLDER: &str = "RUN_FOLDER";
pub const ROLE: &str = "ROLE";
/// In direct mode, which of the allowed stores to read.
pub const STORE_ADDRESS: &str = "STORE_ADDRESS";
pub const START_DEADLINE: &str = "START_DEADLINE";
pub const TERMINATION_LOG: &str = "TERMINATION_LOG";
/// `image`: the command is the image's ENTRYPOINT, which the broker tells, and then the wrapper's arguments or the CMD.
pub const ENTRYPOINT: &str = "ENTRYPOINT";
pub const OF_THE_IMAGE: &str = "image";

/// The names that the container's command refers to as `$(NAME)`, between [`SEPARATOR`]s.
pub const ARGUMENT_NAMES: &str = "ARGUMENT_NAMES";
/// Followed by a number: one variable whose value may refer to a secret as `$(NAME)`.
///
/// Between [`SEPARATOR`]s stand its name and its first text, and then for each reference the name, what the kubelet
/// made of that reference, and the text after it. So the kubelet expands all that it would have, exactly once.
pub const TEMPLATE: &str = "TEMPLATE_";
/// Followed by a name: the words of a probe's or a hook's command, between [`SEPARATOR`]s.
pub const DECLARED: &str = "DECLARED_";
/// Followed by such a name, this argument has the running wrapper start that command.
pub const RUN_DECLARED: &str = "--declared";
/// The one that the kubelet starts together with the container.
pub const POST_START: &str = "POST_START";
/// ASCII's unit separator.
pub const SEPARATOR: char = '\u{1f}';

/// What happens when a secret changes under a running app.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rotation {
    Restart,
    Signal,
    None,
}

impl Rotation {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Restart => "restart",
            Self::Signal => "signal",
            Self::None => "none",
        }
    }
}

impl FromStr for Rotation {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let found = [Self::Restart, Self::Signal, Self::None]
            .into_iter()
            .find(|it| it.as_str().eq_ignore_ascii_case(text));
        found.ok_or_else(|| {
            Invalid(format!(
                "{:?} is not one of restart, signal and none",
                clipped(text, 80)
            ))
        })
    }
}

/// Its number, which is the same on x86 and Arm.
pub fn parse_signal(text: &str) -> Result<i32, Invalid> {
    let signals = [
        ("HUP", 1),
        ("INT", 2),
        ("QUIT", 3),
        ("USR1", 10),
        ("USR2", 12),
        ("TERM", 15),
        ("WINCH", 28),
    ];
    let name = text.to_ascii_uppercase();
    let found = signals
        .iter()
        .find(|(known, _)| *known == name.strip_prefix("SIG").unwrap_or(&name));
    found.map(|(_, number)| *number).ok_or_else(|| {
        Invalid(format!(
            "the signal {:?} is not one of {}",
            clipped(text, 80),
            signals.map(|it| it.0).join(", ")
        ))
    })
}

pub fn parse_start_deadline(text: &str) -> Result<Duration, Invalid> {
    let deadline = humantime::parse_duration(text)
        .ok()
        .filter(|time| !time.is_zero() && time.as_secs() <= 24 * 3600);
    deadline.ok_or_else(|| {
        Invalid(format!(
            "the start deadline is {text:?}. Write a time up to 24h, such as 90s or 5m"
        ))
    })
}

/// Why a secret cannot stand in a container's command.
pub fn in_arguments(name: &str) -> Invalid {
    Invalid(format!(
        "the command refers to $({name}), which holds a secret, and every process on the node can read a command line. \
         Have the app read {name} from its environment"
    ))
}
