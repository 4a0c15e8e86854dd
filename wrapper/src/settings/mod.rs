//! The wrapper's settings: variables under one prefix, which the app never sees.

mod references;
mod variables;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use cloudtaser_protocol::launch::{self, Rotation, SETTING_PREFIX};
use cloudtaser_protocol::stand_ins::{Mount, Part, StandIns, clean_sub_path};
use cloudtaser_protocol::wire::vouch_request::Asker;
use cloudtaser_protocol::{FileMapping, Invalid, RoleName, Selection, signals};
use cloudtaser_template::KeyTemplates;

pub use self::references::References;
use self::variables::SettingVariables;
use crate::failure::Failure;

pub const USAGE: &str = "\
Fetches a container's secrets, runs COMMAND with them, and keeps them right.

Usage: cloudtaser-wrapper [--] COMMAND [ARGUMENT...]
       cloudtaser-wrapper --install FILE    Copy this program to FILE, and the interposer beside it
       cloudtaser-wrapper --declared NAME   Have the running wrapper start that declared command
       cloudtaser-wrapper --exec COMMAND    In `kubectl exec`: run COMMAND with the container's secret variables

Settings are variables that start with CLOUDTASER_WRAPPER_:
  BROKER            The broker's HOST:PORT
  CLUSTER_KEY_FILE  A file with the cluster's public key
  TOKEN_FILE        A file with the pod's token, for the audience cloudtaser
  CONTAINER         This container's name in the pod
  SECRET_PATHS      Store paths, with commas between them
  ENV_MAP           field=NAME or PATH#field=NAME, with commas between them [default: every field]
  FILES             PATH#field=/folder/name[:MODE][:base64][:newline], with commas between them
  STAND_INS         With --with-stand-ins first: what admission has made of references to stand-ins
  OF_POD_<FACT>     What the template function `pod` gives for NAME, NAMESPACE, SERVICE_ACCOUNT, IP or IPS
  RUN_FOLDER        A tmpfs folder, for the files' contents and the socket of --declared
  ROTATION          restart, signal or none [default: none]
  ROTATION_SIGNAL   [default: HUP]
  STOP_SIGNAL       For a restart in place [default: the image's, or else TERM]
  REMOVES_FILES     With `true`, the wrapper outlives COMMAND to remove them
  SCORE_DETAILS     With `true`, the log has a line for each check of the score
  EXEC_MODE         With `true`, no wrapper stays
  INTERPOSER        The path of libcloudtaser.so, to preload it
  DECLARED_<NAME>   A probe's or a hook's words, with U+001F between them
  ROLE              The store role [default: <namespace>.<service account>]
  STORE_ADDRESS     In direct mode, one of the stores that the chart allows [default: its first]
  START_DEADLINE    How long to retry a passing fault [default: 60s]
  ENTRYPOINT        With `image`, COMMAND only replaces the image's CMD, and may be empty
  TERMINATION_LOG   A file that also gets the message of a failure

With CLOUDTASER_LOG_LEVEL=debug, the wrapper also logs each of its decisions, and never a value.

The exit status is COMMAND's, 128 + N after signal N, or 125 if the wrapper itself fails.
";

pub struct Settings {
    pub broker: String,
    pub cluster_key_file: PathBuf,
    pub token_file: PathBuf,
    pub container: String,
    pub asker: Asker,
    pub selection: Selection,
    pub stand_ins: StandIns,
    pub templates: KeyTemplates,
    /// For the template function `pod`.
    pub pod_facts: BTreeMap<String, String>,
    /// The `subPath` of each of the stand-ins' mounts, which is empty for a whole volume.
    pub sub_paths: Vec<String>,
    pub role: Option<RoleName>,
    pub store_address: String,
    pub start_deadline: Duration,
    pub references: References,
    pub uses_images_entrypoint: bool,
    pub run_folder: PathBuf,
    writes_files: bool,
    pub removes_files: bool,
    pub stop_signal: Option<i32>,
    pub score_details: bool,
    pub rotation: Rotation,
    pub rotation_signal: i32,
    pub exec_mode: bool,
    pub interposer: Option<PathBuf>,
    /// The words of each probe and hook, by its name.
    pub declared: BTreeMap<String, Vec<OsString>>,
}

impl Settings {
    pub fn from_variables(
        variables: impl Iterator<Item = (OsString, OsString)>,
    ) -> Result<Self, Failure> {
        let mut given = SettingVariables::collect(variables)?;
        let has_commands = !given.declared.is_empty();

        // A missing setting is only reported at the end, so that a misspelt name is reported first.
        let broker = given.take_required(launch::BROKER);
        let cluster_key_file = given.take_required(launch::CLUSTER_KEY_FILE);
        let token_file = given.take_required(launch::TOKEN_FILE);
        let container = given.take_required(launch::CONTAINER);
        let files = given.take(launch::FILES).unwrap_or_default();
        let has_files = !files.is_empty();
        let stand_ins = given.take_parsed(launch::STAND_INS, StandIns::parse)?;
        let has_stand_ins = stand_ins.is_some();
        let mut stand_ins = stand_ins.unwrap_or_default();
        let sub_paths = take_sub_paths(&mut given, &mut stand_ins)?;
        let templates = KeyTemplates::of(&stand_ins)?;
        let pod_facts = take_pod_facts(&mut given);
        let paths = given.take_required_if(!has_files && !has_stand_ins, launch::SECRET_PATHS);
        let needs_run_folder = has_files || has_commands || !stand_ins.mounts.is_empty();
        let run_folder = given.take_required_if(needs_run_folder, launch::RUN_FOLDER);

        let env_map = given.take(launch::ENV_MAP).unwrap_or_default();
        let role = given.take(launch::ROLE);
        let store_address = given.take(launch::STORE_ADDRESS).unwrap_or_default();
        let start_deadline = given.take(launch::START_DEADLINE);
        let interposer = given.take(launch::INTERPOSER);
        let uses_images_entrypoint = is_images_entrypoint(given.take(launch::ENTRYPOINT))?;
        let rotation = given
            .take_parsed(launch::ROTATION, str::parse)?
            .unwrap_or(Rotation::None);
        let rotation_signal = given
            .take_parsed(launch::ROTATION_SIGNAL, signals::parse_for_rotation)?
            .unwrap_or(libc::SIGHUP);
        let stop_signal = given
            .take_parsed(launch::STOP_SIGNAL, parse_stop_signal)?
            .flatten();
        let removes_files = given.take_flag(launch::REMOVES_FILES)?;
        let score_details = given.take_flag(launch::SCORE_DETAILS)?;
        let exec_mode = given.take_flag(launch::EXEC_MODE)?;
        if exec_mode && (rotation != Rotation::None || has_commands) {
            return Err(Failure::new(format!(
                "with {SETTING_PREFIX}EXEC_MODE no wrapper stays for ROTATION or DECLARED_. Unset those"
            )));
        }
        if exec_mode && templates.has_certificates() {
            return Err(Failure::new(format!(
                "with {SETTING_PREFIX}EXEC_MODE no wrapper stays to renew a certificate. Unset it"
            )));
        }
        given.check_all_taken()?;

        Ok(Self {
            broker: check_broker_address(broker?)?,
            cluster_key_file: cluster_key_file?.into(),
            token_file: token_file?.into(),
            container: container?,
            asker: Asker::Container,
            selection: templates.select(&stand_ins, parse_annotated(&paths?, &env_map, &files)?)?,
            stand_ins,
            templates,
            pod_facts,
            sub_paths,
            role: role.as_deref().map(parse_role).transpose()?,
            store_address,
            start_deadline: match start_deadline {
                Some(text) => launch::parse_start_deadline(&text)?,
                None => launch::DEFAULT_START_DEADLINE,
            },
            references: given.references,
            uses_images_entrypoint,
            run_folder: run_folder?.into(),
            writes_files: true,
            removes_files,
            stop_signal,
            score_details,
            rotation,
            rotation_signal,
            exec_mode,
            interposer: interposer.map(PathBuf::from),
            declared: given.declared,
        })
    }

    /// For a second wrapper in the container, which must not disturb the first one's socket and files.
    pub fn leave_run_folder_alone(&mut self) {
        self.asker = Asker::SecondWrapper;
        self.declared.clear();
        self.writes_files = false;
    }

    /// A person's command is neither restarted nor signalled.
    pub fn use_for_exec(&mut self) {
        self.leave_run_folder_alone();
        self.asker = Asker::Exec;
        self.rotation = Rotation::None;
    }

    /// The files that this wrapper writes.
    pub fn files(&self) -> &[FileMapping] {
        if self.writes_files {
            self.selection.files()
        } else {
            &[]
        }
    }

    /// The stand-ins' mounts that this wrapper fills.
    pub fn mounts(&self) -> &[Mount] {
        if self.writes_files {
            &self.stand_ins.mounts
        } else {
            &[]
        }
    }

    /// The folders of other sources that share a whole projected volume with a stand-in.
    pub fn followed_folders(&self) -> Vec<&str> {
        let whole = self
            .mounts()
            .iter()
            .filter(|mount| mount.part == Part::Whole);
        whole.flat_map(Mount::projected_folders).collect()
    }
}

/// For a probe or a hook, which needs no other setting.
pub fn run_folder() -> Result<PathBuf, Failure> {
    let name = format!("{SETTING_PREFIX}{}", launch::RUN_FOLDER);
    match std::env::var_os(&name) {
        Some(folder) => Ok(folder.into()),
        None => Err(Failure::new(format!("{name} is not set"))),
    }
}

/// Narrows each mount to its `subPath`, which admission cannot do for a `subPathExpr`.
fn take_sub_paths(
    given: &mut SettingVariables,
    stand_ins: &mut StandIns,
) -> Result<Vec<String>, Failure> {
    let mut sub_paths = Vec::new();
    for (index, mount) in stand_ins.mounts.iter_mut().enumerate() {
        let mut sub_path = String::new();
        if mount.part != Part::Whole {
            sub_path =
                clean_sub_path(&given.take_required(&format!("{}{index}", launch::SUB_PATH))?);
            if sub_path.is_empty()
                || sub_path.split('/').any(|segment| segment == "..")
                || sub_path.contains("$(")
            {
                return Err(Failure::with_next_step(
                    format!(
                        "the subPathExpr at {} comes to {sub_path:?}, which names no file",
                        mount.path
                    ),
                    "Give its variables values that are no secrets.",
                ));
            }
            mount.narrow_to(&sub_path);
        }
        sub_paths.push(sub_path);
    }
    Ok(sub_paths)
}

fn take_pod_facts(given: &mut SettingVariables) -> BTreeMap<String, String> {
    let mut facts = BTreeMap::new();
    for (name, _field) in launch::POD_FACTS {
        if let Some(fact) = given.take(&format!("{}{name}", launch::POD_FACT)) {
            facts.insert(name.to_owned(), fact);
        }
    }
    facts
}

fn parse_annotated(paths: &str, env_map: &str, files: &str) -> Result<Selection, Invalid> {
    if [paths, env_map, files] == ["", "", ""] {
        return Ok(Selection::default());
    }
    Selection::parse(paths, env_map, files)
}

/// Returns nothing for the image's, which the broker tells.
fn parse_stop_signal(text: &str) -> Result<Option<i32>, Invalid> {
    if text == launch::STOP_SIGNAL_FROM_IMAGE {
        return Ok(None);
    }
    signals::parse(text).map(Some)
}

fn is_images_entrypoint(setting: Option<String>) -> Result<bool, Failure> {
    match setting.as_deref() {
        None => Ok(false),
        Some(launch::ENTRYPOINT_FROM_IMAGE) => Ok(true),
        Some(_) => Err(Failure::new(format!(
            "{SETTING_PREFIX}ENTRYPOINT is either unset or `{}`",
            launch::ENTRYPOINT_FROM_IMAGE
        ))),
    }
}

fn check_broker_address(address: String) -> Result<String, Failure> {
    match address.rsplit_once(':') {
        Some((host, port)) if !host.contains('/') && port.parse::<u16>().is_ok() => Ok(address),
        _ => Err(Failure::new(format!(
            "{SETTING_PREFIX}BROKER is {address:?}. Write it as HOST:PORT"
        ))),
    }
}

fn parse_role(text: &str) -> Result<RoleName, Failure> {
    text.parse()
        .map_err(|error| Failure::new(format!("the role {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings, String> {
        let base = [
            ("BROKER", "b:1"),
            ("CLUSTER_KEY_FILE", "k"),
            ("TOKEN_FILE", "t"),
            ("CONTAINER", "c"),
            ("SECRET_PATHS", "kv/a"),
        ];
        let all = base
            .into_iter()
            .chain([(name, value)])
            .map(|(name, value)| (format!("{SETTING_PREFIX}{name}").into(), value.into()));
        Settings::from_variables(all).map_err(|failure| failure.to_string())
    }

    #[test]
    fn stray_blanks_around_a_value_change_nothing() {
        assert_eq!(
            with("START_DEADLINE", " 5m\r\n").unwrap().start_deadline,
            Duration::from_secs(300)
        );
    }

    #[test]
    fn a_command_can_be_declared_with_no_words() {
        let mut variables = SettingVariables::collect(
            [
                ("DECLARED_PRE_STOP", ""),
                ("DECLARED_LIVE", "a\u{1f}\u{1f}b"),
            ]
            .into_iter()
            .map(|(name, value)| (format!("{SETTING_PREFIX}{name}").into(), value.into())),
        )
        .unwrap();
        assert!(variables.declared.remove("PRE_STOP").unwrap().is_empty());
        assert_eq!(variables.declared["LIVE"], ["a", "", "b"]);
    }

    #[test]
    fn a_mistake_names_its_setting() {
        for (name, value, expected) in [
            (
                "ENVMAP",
                "a=A",
                "CLOUDTASER_WRAPPER_ENVMAP is not a setting",
            ),
            ("CONTAINER", " ", "CLOUDTASER_WRAPPER_CONTAINER is not set"),
            ("BROKER", "https://broker:8443", "HOST:PORT"),
            ("START_DEADLINE", "60", "such as 90s"),
            ("START_DEADLINE", "500000000000y", "up to 24h"),
            ("ROLE", "Admin", "lower-case"),
            ("ROTATION", "reload", "ROTATION: \"reload\" is not one of"),
            ("ROTATION_SIGNAL", "KILL", "HUP, INT"),
            (
                "FILES",
                "kv/a#key=/tls/key",
                "CLOUDTASER_WRAPPER_RUN_FOLDER is not set",
            ),
        ] {
            let error = with(name, value).err().unwrap();
            assert!(error.contains(expected), "{error}");
        }
    }
}
