//! Finding programs, and running daemons that cannot outlive the rig.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, fmt, thread};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::{Mutex, MutexGuard};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};

use crate::eventually;

/// Where `scripts/tools.py` put the tools, as a `PATH`.
pub const TOOLS_VARIABLE: &str = "CLOUDTASER_TOOLS";
pub const RELEASE_VARIABLE: &str = "CLOUDTASER_RELEASE_PROGRAMS";

/// What `scripts/build-release` printed, if those programs are to run in place of the quick builds.
pub fn release_folder() -> Option<PathBuf> {
    env::var_os(RELEASE_VARIABLE).map(PathBuf::from)
}

/// Where the programs under test are.
pub fn product_folder() -> Result<PathBuf> {
    release_folder().map_or_else(build_folder, Ok)
}

/// Cargo's `debug` folder.
pub fn build_folder() -> Result<PathBuf> {
    let program = env::current_exe()?;
    let folder = program
        .ancestors()
        .skip(1)
        .find(|folder| folder.join("cloudtaser-rig").is_file());
    Ok(folder
        .context("the programs are not built. Run: scripts/build")?
        .to_owned())
}

/// The wrapper as it ships.
pub fn static_wrapper() -> Result<PathBuf> {
    let wrapper = build_folder()?
        .with_file_name("wrapper")
        .join("cloudtaser-wrapper");
    ensure!(
        wrapper.is_file(),
        "the static wrapper is not built. Run: scripts/build"
    );
    Ok(wrapper)
}

/// A `PATH` with our programs, then the tools, then the host's own.
pub fn search_path() -> Result<OsString> {
    let tools = env::var_os(TOOLS_VARIABLE)
        .context("the tools are not set up. Use scripts/test or scripts/demo")?;
    let host = env::var_os("PATH").unwrap_or_default();
    let programs = release_folder().into_iter().chain([build_folder()?]);
    Ok(env::join_paths(
        programs
            .chain(env::split_paths(&tools))
            .chain(env::split_paths(&host)),
    )?)
}

/// A root file system that `scripts/tools.py` unpacked for an image.
pub fn image_root(name: &str) -> Result<PathBuf> {
    let roots = env::split_paths(&search_path()?)
        .map(|folder| folder.join(format!("{name}-root")))
        .collect::<Vec<_>>();
    roots
        .into_iter()
        .find(|root| root.is_dir())
        .with_context(|| format!("the tool {name} is not set up"))
}

/// Becomes `command`, which the kernel then kills if its parent ends in any way.
pub fn tether(command: &[OsString]) -> Result<()> {
    let (program, arguments) = command.split_first().context("no command")?;
    set_parent_process_death_signal(Some(Signal::KILL))?;
    Err(Command::new(program).args(arguments).exec())
        .with_context(|| format!("cannot run {program:?}"))
}

/// A command that runs through [`tether`].
pub fn tethered(program: impl Into<OsString>) -> Result<Command> {
    let mut command = Command::new(build_folder()?.join("cloudtaser-rig"));
    command.arg("tether").arg(program.into());
    Ok(command)
}

/// A figure of `/proc/PID/status`, such as `RssAnon`.
pub fn kibibytes_of(process: Pid, figure: &str) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status"))?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(figure)?.strip_prefix(':'));
    Ok(line
        .context("no such figure")?
        .trim_end_matches("kB")
        .trim()
        .parse()?)
}

#[derive(Debug)]
pub struct Exited(String);

impl fmt::Display for Exited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Exited {}

/// A program in the background. It can be killed and started again, and its log goes on.
pub struct Daemon {
    folder: PathBuf,
    log: PathBuf,
    command: Vec<String>,
    variables: Vec<(String, OsString)>,
    running: Mutex<Option<Running>>,
}

struct Running {
    child: Child,
    /// The death signal follows the *thread* that forked, so that thread waits for this to be dropped.
    _parent_thread: mpsc::Sender<()>,
}

impl Daemon {
    /// Starts `command` in `folder`, with no variables but `PATH` and the given ones.
    pub fn start(
        folder: &Path,
        name: &str,
        command: &[&str],
        variables: &[(String, OsString)],
    ) -> Result<Self> {
        let daemon = Self {
            folder: folder.to_owned(),
            log: folder.join(format!("{name}.log")),
            command: command.iter().map(ToString::to_string).collect(),
            variables: variables.to_vec(),
            running: Mutex::default(),
        };
        daemon.restart()?;
        Ok(daemon)
    }

    pub fn restart(&self) -> Result<()> {
        self.restart_with(&[])
    }

    /// With these arguments before its usual ones.
    pub fn restart_with(&self, first_arguments: &[&str]) -> Result<()> {
        self.kill();
        let log = File::options().append(true).create(true).open(&self.log)?;
        let (program, arguments) = self.command.split_first().context("no command")?;
        let mut command = tethered(program)?;
        command
            .args(first_arguments)
            .args(arguments)
            .env_clear()
            .env("PATH", search_path()?)
            .envs(self.variables.iter().cloned());
        // In a group of its own, a Ctrl-C meant for the demo's command does not reach it.
        command
            .current_dir(&self.folder)
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log);
        let ((started, child), (parent_thread, released)) = (mpsc::channel(), mpsc::channel());
        thread::spawn(move || {
            _ = started.send(command.spawn());
            _ = released.recv();
        });
        *self.running() = Some(Running {
            child: child.recv()??,
            _parent_thread: parent_thread,
        });
        Ok(())
    }

    pub fn kill(&self) {
        if let Some(mut running) = self.running().take() {
            _ = running.child.kill();
            _ = running.child.wait();
        }
    }

    /// Asks it to end, and waits until it has.
    pub fn stop(&self) -> Result<()> {
        if self.is_running() {
            self.signal(Signal::TERM)?;
        }
        crate::until("it to stop", || !self.is_running())
    }

    pub fn is_running(&self) -> bool {
        self.running()
            .as_mut()
            .is_some_and(|running| matches!(running.child.try_wait(), Ok(None)))
    }

    pub fn pid(&self) -> Result<Pid> {
        Ok(Pid::from_child(
            &self.running().as_ref().context("it is not running")?.child,
        ))
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(self.pid()?, signal)?)
    }

    pub fn descriptors(&self) -> Result<usize> {
        Ok(fs::read_dir(format!("/proc/{}/fd", self.pid()?))?.count())
    }

    pub fn kibibytes(&self, figure: &str) -> Result<u64> {
        kibibytes_of(self.pid()?, figure)
    }

    /// In the process and in the kernel, to a hundredth of a second.
    pub fn cpu_time(&self) -> Result<Duration> {
        let status = fs::read_to_string(format!("/proc/{}/stat", self.pid()?))?;
        let fields = status.rsplit_once(") ").context("no name")?.1.split(' ');
        let ticks = fields
            .skip(11)
            .take(2)
            .map(str::parse::<u64>)
            .sum::<Result<u64, _>>()?;
        Ok(Duration::from_millis(
            ticks * 1000 / rustix::param::clock_ticks_per_second(),
        ))
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// Like [`eventually`], but it gives up at once, with the log, if the daemon has ended.
    pub fn wait_until<T>(&self, what: &str, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        eventually(what, || {
            if let Some(status) = self
                .running()
                .as_mut()
                .and_then(|running| running.child.try_wait().ok()?)
            {
                bail!(Exited(format!(
                    "{} ended with {status}:\n{}",
                    self.log.display(),
                    self.log()
                )));
            }
            attempt()
        })
    }

    /// Waits until the log has `text` at least `times` times.
    pub fn wait_for_log(&self, text: &str, times: usize) -> Result<()> {
        self.wait_until(&format!("{text:?} in {}", self.log.display()), || {
            let log = self.log();
            ensure!(log.matches(text).count() >= times, "the log is:\n{log}");
            Ok(())
        })
    }

    fn running(&self) -> MutexGuard<'_, Option<Running>> {
        self.running.lock()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
    }
}
