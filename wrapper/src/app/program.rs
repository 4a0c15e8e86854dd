//! Which program runs, and with which arguments.

use std::ffi::{CString, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use cloudtaser_protocol::wire::ImageCommand;
use rustix::fs::{Access, access};

use super::environment::Environment;
use crate::failure::Failure;
use crate::sys::Launch;

/// What containerd and CRI-O give an image that sets none.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// What to run, as far as that is known before the broker has answered.
pub enum Command {
    Known(App),
    /// The words that replace the image's CMD, if any.
    AfterEntrypoint(Vec<OsString>),
}

impl Command {
    /// `image` is what the broker has told of the image's ENTRYPOINT and CMD.
    pub fn resolve(&self, image: Option<ImageCommand>) -> Result<App, Failure> {
        match self {
            Self::Known(app) => Ok(app.clone()),
            Self::AfterEntrypoint(words) => {
                let app = App::find(after_entrypoint(image, words)?)?;
                let first_given = app.arguments.len() - words.len();
                Ok(app.with_given_words_from(first_given))
            }
        }
    }
}

/// A program that exists: the app, a probe or a hook.
#[derive(Clone)]
pub struct App {
    pub program: PathBuf,
    arguments: Vec<OsString>,
    /// Where the wrapper's COMMAND begins among the arguments. A probe or a hook has none of it.
    first_given: Option<usize>,
}

impl App {
    /// Searches the container's own `PATH`, so that a secret of that name cannot choose the program.
    pub fn find(arguments: Vec<OsString>) -> Result<Self, Failure> {
        let Some(name) = arguments.first() else {
            return Err(Failure::new(
                "no command is given. See: cloudtaser-wrapper --help",
            ));
        };
        let name = Path::new(name);
        let Some(program) = candidates(name)
            .into_iter()
            .find(|path| is_executable(path))
        else {
            return Err(Failure::with_next_step(
                format!("cannot run {name:?}: it is not found, or not executable"),
                "Check the container's command and PATH.",
            ));
        };
        Ok(Self {
            program,
            arguments,
            first_given: None,
        })
    }

    pub fn with_given_words_from(self, place: usize) -> Self {
        Self {
            first_given: Some(place),
            ..self
        }
    }

    pub fn prepare_launch(&self, environment: Environment) -> Result<Launch, Failure> {
        let program = CString::new(self.program.as_os_str().as_bytes())?;
        let mut arguments = Vec::new();
        for argument in &self.arguments {
            arguments.push(CString::new(argument.clone().into_vec())?);
        }
        for (place, word) in environment.arguments {
            if let Some(first_given) = self.first_given
                && let Some(argument) = arguments.get_mut(first_given.saturating_add(place))
            {
                *argument = word;
            }
        }
        let has_terminal = File::open("/dev/tty").is_ok();
        Ok(Launch {
            program,
            arguments,
            environment: environment.entries,
            // A first process leads its own session, and `kill 0` relies on that. On a terminal the app stays in the
            // wrapper's session, which is the one that may read the terminal.
            own_session: !has_terminal,
            streams: None,
        })
    }

    pub fn launch_failure(&self, error: &io::Error) -> Failure {
        let next_step = match error.kind() {
            io::ErrorKind::ArgumentListTooLong => {
                "The whole environment is over the kernel's limit, usually 2 MiB. Choose fewer fields with the env-map."
            }
            _ => {
                "Check that it is built for this platform, and that its interpreter is in the image."
            }
        };
        Failure::with_next_step(format!("cannot run {:?}: {error}", self.program), next_step)
    }
}

fn after_entrypoint(
    image: Option<ImageCommand>,
    words: &[OsString],
) -> Result<Vec<OsString>, Failure> {
    let failure = |cause| Failure::with_next_step(cause, "Set the container's `command`.");
    let Some(image) = image else {
        return Err(failure("the node has not told the image's entrypoint"));
    };
    let mut command = Vec::from_iter(image.entrypoint.into_iter().map(OsString::from));
    if words.is_empty() {
        command.extend(image.cmd.into_iter().map(OsString::from));
    } else {
        command.extend_from_slice(words);
    }
    if command.is_empty() {
        return Err(failure("the image has neither ENTRYPOINT nor CMD"));
    }
    Ok(command)
}

/// Returns the places where a program of this name may be, in the order of the search.
fn candidates(name: &Path) -> Vec<PathBuf> {
    if name.as_os_str().as_bytes().contains(&b'/') {
        return vec![name.to_owned()];
    }
    let folders = std::env::var_os("PATH").unwrap_or_else(|| DEFAULT_PATH.into());
    std::env::split_paths(&folders)
        .map(|folder| folder.join(name))
        .collect()
}

fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, Access::EXEC_OK).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_containers_words_replace_cmd_and_not_the_entrypoint() {
        let image = Some(ImageCommand {
            entrypoint: vec!["entry".into()],
            cmd: vec!["default".into()],
            ..ImageCommand::default()
        });
        assert_eq!(
            after_entrypoint(image.clone(), &[]).unwrap(),
            ["entry", "default"]
        );
        assert_eq!(
            after_entrypoint(image, &["own".into()]).unwrap(),
            ["entry", "own"]
        );
        assert!(after_entrypoint(Some(ImageCommand::default()), &[]).is_err());
        assert!(after_entrypoint(None, &["own".into()]).is_err());
    }
}
