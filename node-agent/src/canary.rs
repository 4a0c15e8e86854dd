//! Proof. Programs load and attach even where nothing calls them, so a vector only counts once it has been tried
//! against a protected process of the agent's own, and our program has denied it.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, ExitCode, Stdio};

use anyhow::{Context, Result};
use cloudtaser_control::{State, VectorStatus};
use cloudtaser_host::say;
use cloudtaser_protocol::launch::SECRET_FILE_PREFIX;
use cloudtaser_protocol::random_bytes;
use libbpf_rs::MapHandle;
use rustix::fd::OwnedFd;
use rustix::process::{
    Pid, PidfdFlags, PidfdGetfdFlags, Resource, Rlimit, getrlimit, pidfd_getfd, pidfd_open,
    setrlimit,
};

use crate::guard::{CANARY, Count, Guard};
use crate::sys;
use crate::vectors::Vector;

/// The canary's side. It does as each line says, and answers with an errno.
pub fn serve() -> ExitCode {
    say!("0");
    for line in io::stdin().lines().map_while(Result::ok) {
        let outcome = match line.split_once(' ') {
            Some(("open", path)) => File::open(path).map(drop),
            Some(("write", path)) => File::create_new(path).map(drop),
            Some(("map", path)) => MapHandle::from_pinned_path(path)
                .map(drop)
                .map_err(io::Error::other),
            _ => {
                let maximum = getrlimit(Resource::Core).maximum;
                _ = setrlimit(
                    Resource::Core,
                    Rlimit {
                        current: maximum,
                        maximum,
                    },
                );
                std::process::abort()
            }
        };
        say!(
            "{}",
            outcome.map_or_else(|error| error.raw_os_error().unwrap_or(libc::EACCES), |()| 0)
        );
    }
    ExitCode::SUCCESS
}

/// `procfs` is one where `kcore` is not masked.
pub fn prove(guard: &mut Guard, procfs: &Path) -> Result<Vec<VectorStatus>> {
    // Otherwise a missing kcore would pass for one that the kernel lacks.
    anyhow::ensure!(
        procfs.join("version").exists(),
        "{} is no procfs. Check --procfs",
        procfs.display()
    );
    let mut canary = Canary::start().context("cannot start the canary")?;
    guard.mark(&canary.pidfd, CANARY, true)?;
    // The crash comes last.
    let mut vectors: Vec<_> = Vector::all().collect();
    vectors.sort_by_key(|vector| *vector == Vector::CoreDump);
    let mut proofs = Vec::new();
    for vector in vectors {
        let (state, reason) = match guard.fault_of(vector) {
            Some(fault) => (State::Gap, Some(fault.clone())),
            None => match judge(guard, vector, |guard| {
                canary.attempt(vector, procfs, &guard.members_pin())
            })? {
                Verdict::Forestalled(_) if vector == Vector::PerfEventOpen => {
                    judge(guard, vector, try_a_breakpoint)?
                }
                verdict => verdict,
            }
            .into(),
        };
        proofs.push(VectorStatus {
            name: vector.name(),
            state,
            reason,
        });
    }
    Ok(proofs)
}

enum Verdict {
    Denied,
    Allowed,
    /// It failed before it reached our program.
    Forestalled(io::Error),
}

impl From<Verdict> for (State, Option<String>) {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Denied => (State::Enforced, None),
            Verdict::Allowed => (
                State::Gap,
                Some("the attempt on the canary succeeded".into()),
            ),
            Verdict::Forestalled(error) if error.kind() == io::ErrorKind::NotFound => {
                (State::Absent, None)
            }
            Verdict::Forestalled(error) => (
                State::Gap,
                Some(format!(
                    "something else stopped the proof, and may not stop root: {error}"
                )),
            ),
        }
    }
}

fn judge(
    guard: &mut Guard,
    vector: Vector,
    attempt: impl FnOnce(&mut Guard) -> io::Result<()>,
) -> Result<Verdict> {
    let denials = |guard: &Guard| {
        guard
            .counts(Count::Proved)
            .map(|counts| counts.get(&vector).copied())
    };
    let before = denials(guard)?;
    Ok(match attempt(guard) {
        Ok(()) => Verdict::Allowed,
        Err(_) if denials(guard)? > before => Verdict::Denied,
        Err(error) => Verdict::Forestalled(error),
    })
}

/// Debian and Ubuntu keep `perf_event_open` for CAP_SYS_ADMIN, which the agent does without. A tracer's breakpoint
/// reaches the same hook, so a second canary is traced first and protected after.
fn try_a_breakpoint(guard: &mut Guard) -> io::Result<()> {
    let canary = Canary::start().map_err(io::Error::other)?;
    let pid = Pid::from_child(&canary.child);
    sys::seize_and_stop(pid)?;
    guard
        .mark(&canary.pidfd, CANARY, true)
        .map_err(io::Error::other)?;
    sys::set_breakpoint(pid)
}

struct Canary {
    child: Child,
    pidfd: OwnedFd,
    answers: BufReader<ChildStdout>,
}

impl Canary {
    fn start() -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        let mut child = command
            .arg("canary")
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let answers = BufReader::new(child.stdout.take().context("no pipe")?);
        let mut canary = Self {
            pidfd: pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?,
            child,
            answers,
        };
        canary.answer()?;
        Ok(canary)
    }

    /// Succeeds if the vector is open.
    fn attempt(&mut self, vector: Vector, procfs: &Path, map: &Path) -> io::Result<()> {
        let pid = Pid::from_child(&self.child);
        match vector {
            Vector::Ptrace => sys::trace(pid),
            Vector::ProcessVmReadv => sys::reach_memory(pid, libc::process_vm_readv),
            Vector::ProcessVmWritev => sys::reach_memory(pid, libc::process_vm_writev),
            Vector::PidfdGetfd => {
                Ok(pidfd_getfd(&self.pidfd, 0, PidfdGetfdFlags::empty()).map(drop)?)
            }
            Vector::PerfEventOpen => sys::profile(pid),
            Vector::ProcKcore => self.ask("open", &procfs.join("kcore")),
            Vector::DevMem => self.ask("open", Path::new("/dev/full")),
            Vector::AgentMaps => self.ask("map", map),
            Vector::SecretFile => {
                let file = Path::new("/dev/shm").join(format!(
                    "{SECRET_FILE_PREFIX}-{:x}",
                    u64::from_ne_bytes(random_bytes())
                ));
                // As any other error than "not found", which would pass for a vector that the kernel lacks.
                self.ask("write", &file).map_err(io::Error::other)?;
                let opened = File::open(&file).map(drop);
                fs::remove_file(file).and(opened)
            }
            Vector::CoreDump => {
                _ = self.ask("crash", Path::new(""));
                self.child
                    .wait()?
                    .core_dumped()
                    .then_some(())
                    .ok_or_else(|| io::Error::other("no dump was attempted"))
            }
            _ => File::open(format!(
                "/proc/{pid}/{}",
                vector.name().trim_start_matches("proc_")
            ))
            .map(drop),
        }
    }

    fn ask(&mut self, action: &str, path: &Path) -> io::Result<()> {
        writeln!(
            self.child.stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?,
            "{action} {}",
            path.display()
        )?;
        self.answer()
    }

    fn answer(&mut self) -> io::Result<()> {
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        match line
            .trim()
            .parse()
            .map_err(|_| io::Error::other("the canary has ended"))?
        {
            0 => Ok(()),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }
}

impl Drop for Canary {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
