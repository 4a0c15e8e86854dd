//! What admission and the wrapper agree on: the wrapper's settings, and how it reports a failure.
//! `docs/reference/wrapper.md` says what each setting means.

use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::text::clipped;
use crate::{Invalid, SecretPath};

/// The exit status of every failure of the wrapper's own. `env` and `timeout` reserve the same one.
pub const FAILED: u8 = 125;
/// The name of the init container that copies the wrapper.
pub const COPY_STEP: &str = "cloudtaser-init";
/// With a container's name after it, this names the init container that preserves what that container's image has in
/// the folders of its secret files.
pub const FOLDER_STEP_PREFIX: &str = "cloudtaser-files-";
/// The same for the init container that makes the empty files which that container mounts with a `subPath`.
pub const SUB_PATH_STEP_PREFIX: &str = "cloudtaser-paths-";
/// The name of the init container through which the kubelet attaches the disks of a pod's shielded claims.
pub const DISK_STEP: &str = "cloudtaser-disks";
/// Where admission puts the wrapper in a container.
pub const WRAPPER_PATH: &str = "/cloudtaser/wrapper";
/// In its own image. It asks a Port itself, and so needs no wrapper.
pub const S3_PROXY_PATH: &str = "/cloudtaser-s3-proxy";
/// The file name of the wrapper's build for direct mode, which is in the wrapper's image too.
pub const DIRECT_WRAPPER_NAME: &str = "cloudtaser-wrapper-direct";
/// The file name of the interposer, which the copy step puts beside the wrapper.
pub const INTERPOSER_NAME: &str = "libcloudtaser.so";
/// If a protected process writes a file in memory under a name with this prefix, the node's agent lets only that
/// process's family use the file.
pub const SECRET_FILE_PREFIX: &str = "..secret";
pub const LOG_PREFIX: &str = "[cloudtaser-wrapper]";

// `target why` looks for these words in the wrapper's log.
pub const RETRYING: &str = "retrying: ";
pub const DNS_FAULT: &str = "DNS does not resolve the broker at";
pub const BROKER_FAULT: &str = "cannot reach the broker at";

/// Each setting is an environment variable. Its name is this prefix and one of the names below.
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
/// The signal that stops the app for a restart in place. Admission sets it if it knows the signal.
pub const STOP_SIGNAL: &str = "STOP_SIGNAL";
/// If this is `true`, the wrapper outlives the app, to remove its files.
pub const REMOVES_FILES: &str = "REMOVES_FILES";
/// If this is `true`, the log has a line for each check of the score.
pub const SCORE_DETAILS: &str = "SCORE_DETAILS";
/// The wrapper does not read this. It is there for the kubelet to expand in a declared command.
pub const POD_IP: &str = "POD_IP";
/// With one of [`POD_FACTS`] after it, this setting holds that fact for the template function `pod`.
pub const POD_FACT: &str = "OF_POD_";
/// The name of each fact, and the pod's field from which the kubelet sets it.
pub const POD_FACTS: [(&str, &str); 5] = [
    ("NAME", "metadata.name"),
    ("NAMESPACE", "metadata.namespace"),
    ("SERVICE_ACCOUNT", "spec.serviceAccountName"),
    ("IP", "status.podIP"),
    ("IPS", "status.podIPs"),
];
/// The name of a file beside the pod's token. When its content changes, the wrapper renews its certificates.
pub const REISSUE_FILE: &str = "reissue";
/// The same for a file with a time in seconds. When that changes, the wrapper compares the app's values with the store's.
pub const CHECK_FILE: &str = "check";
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
/// If this is [`ENTRYPOINT_FROM_IMAGE`], the command starts with the image's ENTRYPOINT, which the wrapper gets from the broker.
/// The wrapper's arguments follow, or else the image's CMD.
pub const ENTRYPOINT: &str = "ENTRYPOINT";
pub const ENTRYPOINT_FROM_IMAGE: &str = "image";
/// As the value of [`STOP_SIGNAL`], this has the broker ask the node service for the image's.
pub const STOP_SIGNAL_FROM_IMAGE: &str = "image";

/// The names that the container's command refers to as `$(NAME)`, between [`SEPARATOR`]s.
pub const ARGUMENT_NAMES: &str = "ARGUMENT_NAMES";
/// With a number after it, this setting holds one variable whose value may refer to a secret as `$(NAME)`.
///
/// [`SEPARATOR`]s divide it into parts. The first two are the variable's name and the text before the first reference.
/// Three follow for each reference: its name, what the kubelet expanded it to, and the text after it. So the kubelet
/// still expands everything that it would have, and nothing is expanded twice.
pub const TEMPLATE: &str = "TEMPLATE_";
/// The JSON of [`crate::stand_ins::StandIns`].
pub const STAND_INS: &str = "STAND_INS";
/// With a word's index after it, this setting holds that word of the wrapper's COMMAND as a [`TEMPLATE`] with no name.
pub const ARGUMENT: &str = "ARGUMENT_";
/// With a number, `_` and a variable's name after it, this setting tells that the kubelet has given that variable a
/// value. See [`crate::stand_ins::Step::UnsetShadowed`].
pub const SHADOW: &str = "SHADOW_";
/// With the index of one of the stand-ins' mounts after it, this setting holds that mount's `subPath`, or what the
/// kubelet has made of its `subPathExpr`.
pub const SUB_PATH: &str = "SUB_PATH_";
/// With a name after it, this setting holds the words of a probe's or a hook's command, between [`SEPARATOR`]s.
pub const DECLARED: &str = "DECLARED_";
/// With such a name after it, this argument has the running wrapper start that command.
pub const RUN_DECLARED: &str = "--declared";
/// The name of the declared command that the kubelet starts together with the container.
pub const POST_START: &str = "POST_START";
/// The name of the declared command that runs before the container is stopped. It may have no words. The wrapper then
/// only waits, if a rotation is what stops the pod.
pub const PRE_STOP: &str = "PRE_STOP";

/// Without this first argument the wrapper refuses [`STAND_INS`], which an `envFrom` or an image could otherwise supply.
pub const WITH_STAND_INS: &str = "--with-stand-ins";
/// With this first argument, the wrapper gives the container's variables to a command that `kubectl exec` has started.
pub const EXEC: &str = "--exec";

// With one of these as its first argument, the wrapper does another job than starting the app.
pub const INSTALL: &str = "--install";
pub const KEEP_FOLDERS: &str = "--keep-folders";
pub const MAKE_FILES: &str = "--make-files";
pub const WAIT_FOR_APP: &str = "--wait-for-app";
pub const SLEEP: &str = "--sleep";
pub const HTTP_GET: &str = "--http-get";

pub const DEFAULT_START_DEADLINE: Duration = Duration::from_secs(60);
const MAX_START_DEADLINE_SECONDS: u64 = 24 * 3600;

/// The subfolder of the run folder that is also mounted at the folder with this index in
/// [`crate::FileMapping::folders`].
pub fn run_subfolder(index: usize) -> String {
    format!("files.{index}")
}

/// The entry of the run folder that is also mounted as the stand-ins' mount with this index.
pub fn run_entry_of_mount(index: usize) -> String {
    format!("mount.{index}")
}

/// ASCII's unit separator.
pub const SEPARATOR: char = '\u{1f}';

/// What happens when a secret changes under a running app. Where two apply, the greater wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rotation {
    None,
    Signal,
    Restart,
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
            .find(|rotation| rotation.as_str().eq_ignore_ascii_case(text));
        found.ok_or_else(|| {
            Invalid(format!(
                "{:?} is not one of restart, signal and none",
                clipped(text, 80)
            ))
        })
    }
}

/// This is a guess, since the cluster does not know the store's mounts. It takes a path with a `data` segment for
/// KV v2, which has no leases.
pub fn may_have_lease(paths: &[SecretPath]) -> bool {
    paths.iter().any(|path| !path.as_str().contains("/data/"))
}

pub fn parse_start_deadline(text: &str) -> Result<Duration, Invalid> {
    match humantime::parse_duration(text) {
        Ok(deadline) if !deadline.is_zero() && deadline.as_secs() <= MAX_START_DEADLINE_SECONDS => {
            Ok(deadline)
        }
        _ => Err(Invalid(format!(
            "the start deadline is {text:?}. Write a time up to 24h, such as 90s or 5m"
        ))),
    }
}

/// The error for a container whose command refers to the secret variable `name`.
pub fn secret_in_command_error(name: &str) -> Invalid {
    Invalid(format!(
        "the command refers to $({name}), which holds a secret, and every process on the node can read a command line. \
         Have the app read {name} from its environment"
    ))
}

/// The same for a variable that holds a key of a stand-in, which could allow that.
pub fn key_in_command_error(name: &str, stand_in: &str, key: &str) -> Invalid {
    Invalid(format!(
        "the command refers to $({name}), which holds the key {key} of the stand-in {stand_in}, and every process on the \
         node can read a command line. To accept that, add {key} to spec.allowInArguments of that CloudTaserSecret"
    ))
}

/// A value for a file's attribute `security.capability`, which permits these capabilities and makes none effective. So
/// the file also runs in a container that lacks them.
pub fn file_capabilities(capabilities: u64) -> Vec<u8> {
    const REVISION_2: u32 = 0x0200_0000;
    const NONE_INHERITABLE: u32 = 0;
    let permitted_low = capabilities as u32;
    let permitted_high = (capabilities >> 32) as u32;
    let words = [
        REVISION_2,
        permitted_low,
        NONE_INHERITABLE,
        permitted_high,
        NONE_INHERITABLE,
    ];
    words.map(u32::to_le_bytes).concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_start_deadline_is_above_zero_and_at_most_a_day() {
        assert_eq!(parse_start_deadline("24h"), Ok(Duration::from_secs(86_400)));
        for text in ["0s", "24h 1s", "90", ""] {
            assert!(parse_start_deadline(text).is_err(), "{text}");
        }
    }
}
