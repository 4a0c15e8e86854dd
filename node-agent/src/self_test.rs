//! Finds out which vectors are really closed on this node.
//!
//! Programs load and attach even where nothing calls them. So a vector only counts as closed once it has been tried
//! against the canary, which is a protected process of the agent's own, and our program has blocked that attempt.

use std::fs::{self, File};
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cloudtaser_control::{State, VectorStatus};
use cloudtaser_protocol::launch::SECRET_FILE_PREFIX;
use cloudtaser_protocol::random_bytes;
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};

use crate::canary::Canary;
use crate::enforcer::Enforcer;
use crate::layout::Member;
use crate::sys;
use crate::vectors::Vector;

/// The programs take a canary's file with this prefix for a core dump.
const CORE_STAND_IN_PREFIX: &str = "..core";

/// How the test of one vector ended.
#[derive(Debug)]
enum SelfTestResult {
    /// Our program denied the attempt.
    Blocked,
    Allowed,
    /// The attempt failed before it reached our program.
    FailedEarlier(io::Error),
    /// There was no attempt, since the kernel refused a program that the vector needs.
    ProgramMissing(String),
}

/// `procfs` must be a mount in which `kcore` is not masked.
pub fn run(enforcer: &mut Enforcer, procfs: &Path) -> Result<Vec<VectorStatus>> {
    // Without this check, a missing kcore would pass for one that the kernel lacks.
    ensure!(
        procfs.join("version").exists(),
        "{} is no procfs. Check --procfs",
        procfs.display()
    );
    let mut canary = Canary::start().context("cannot start the canary")?;
    enforcer.mark(canary.pidfd(), Member::CANARY)?;

    // The canary does not survive the test of core dumps, so that comes last.
    let others = Vector::all().filter(|vector| *vector != Vector::CoreDump);
    let mut statuses = Vec::new();
    for vector in others.chain([Vector::CoreDump]) {
        let result = test_vector(enforcer, &mut canary, vector, procfs)?;
        tracing::debug!(?vector, ?result, "tested a vector");
        statuses.push(result.into_status(vector));
    }
    Ok(statuses)
}

/// The statuses of an agent that could not run the self-test.
pub fn all_gaps() -> Vec<VectorStatus> {
    let gap = |vector: Vector| VectorStatus {
        name: vector.name(),
        state: State::Gap,
        reason: None,
    };
    Vector::all().map(gap).collect()
}

fn test_vector(
    enforcer: &mut Enforcer,
    canary: &mut Canary,
    vector: Vector,
    procfs: &Path,
) -> Result<SelfTestResult> {
    if let Some(fault) = enforcer.programs.fault_of(vector) {
        return Ok(SelfTestResult::ProgramMissing(fault.clone()));
    }
    let result = observe(enforcer, vector, |enforcer| {
        attempt(canary, vector, procfs, &enforcer.programs.members_pin())
    })?;
    if vector == Vector::PerfEventOpen
        && let SelfTestResult::FailedEarlier(error) = &result
    {
        tracing::debug!(%error, "perf_event_open did not reach our program, so a breakpoint is tried");
        return observe(enforcer, vector, attempt_breakpoint);
    }
    if vector == Vector::CoreDump
        && matches!(result, SelfTestResult::FailedEarlier(_))
        && dumps_go_to_files(procfs)?
    {
        tracing::debug!("the canary had no place for its dump, so another file stands in");
        return observe(enforcer, vector, attempt_core_stand_in);
    }
    Ok(result)
}

/// Makes an attempt. If it fails, our program's counter tells whether that program was the cause.
fn observe(
    enforcer: &mut Enforcer,
    vector: Vector,
    make_attempt: impl FnOnce(&mut Enforcer) -> io::Result<()>,
) -> Result<SelfTestResult> {
    let blocked_before = blocked_count(enforcer, vector)?;
    let Err(error) = make_attempt(enforcer) else {
        return Ok(SelfTestResult::Allowed);
    };
    if blocked_count(enforcer, vector)? > blocked_before {
        Ok(SelfTestResult::Blocked)
    } else {
        Ok(SelfTestResult::FailedEarlier(error))
    }
}

fn blocked_count(enforcer: &Enforcer, vector: Vector) -> Result<u64> {
    let counts = enforcer.node_state()?.blocked_in_self_test;
    Ok(counts.get(vector as usize).copied().unwrap_or_default())
}

/// Succeeds if the vector is open.
fn attempt(canary: &mut Canary, vector: Vector, procfs: &Path, map_pin: &Path) -> io::Result<()> {
    let pid = canary.pid();
    let open_in_proc = |name: &str| File::open(format!("/proc/{pid}/{name}")).map(drop);
    match vector {
        Vector::Ptrace => sys::trace(pid),
        Vector::ProcessVmReadv => sys::access_memory(pid, libc::process_vm_readv),
        Vector::ProcessVmWritev => sys::access_memory(pid, libc::process_vm_writev),
        Vector::PidfdGetfd => {
            pidfd_getfd(canary.pidfd(), 0, PidfdGetfdFlags::empty())?;
            Ok(())
        }
        Vector::PerfEventOpen => sys::profile(pid),
        Vector::ProcMem => open_in_proc("mem"),
        Vector::ProcEnviron => open_in_proc("environ"),
        Vector::ProcMaps => open_in_proc("maps"),
        Vector::ProcSmaps => open_in_proc("smaps"),
        Vector::ProcPagemap => open_in_proc("pagemap"),
        Vector::ProcAuxv => open_in_proc("auxv"),
        Vector::ProcStack => open_in_proc("stack"),
        Vector::ProcSyscall => open_in_proc("syscall"),
        Vector::CoreDump => attempt_core_dump(canary),
        // These three have the node as their target, so the canary is the one that tries them.
        Vector::ProcKcore => canary.open_file(&procfs.join("kcore")),
        // A container cannot even try /dev/mem, so for the canary the programs treat /dev/full like it.
        Vector::DevMem => canary.open_file(Path::new("/dev/full")),
        Vector::AgentMaps => canary.open_map(map_pin),
        Vector::SecretFile => attempt_secret_file(canary),
    }
}

fn attempt_core_dump(canary: &mut Canary) -> io::Result<()> {
    if canary.crash()?.core_dumped() {
        Ok(())
    } else {
        Err(io::Error::other("no dump was attempted"))
    }
}

/// The other patterns name a helper or a socket.
fn dumps_go_to_files(procfs: &Path) -> Result<bool> {
    let pattern = fs::read(procfs.join("sys/kernel/core_pattern"))?;
    Ok(!matches!(pattern.first(), Some(b'|' | b'@')))
}

fn attempt_core_stand_in(enforcer: &mut Enforcer) -> io::Result<()> {
    let mut canary = Canary::start().map_err(io::Error::other)?;
    enforcer
        .mark(canary.pidfd(), Member::CANARY)
        .map_err(io::Error::other)?;
    fs::remove_file(create_in_memory(&mut canary, CORE_STAND_IN_PREFIX)?)
}

/// Has the canary make a secret file, and tries to open that from outside its family.
fn attempt_secret_file(canary: &mut Canary) -> io::Result<()> {
    let path = create_in_memory(canary, SECRET_FILE_PREFIX)?;
    let opened = File::open(&path).map(drop);
    fs::remove_file(path)?;
    opened
}

fn create_in_memory(canary: &mut Canary, prefix: &str) -> io::Result<PathBuf> {
    let suffix = u64::from_ne_bytes(random_bytes());
    let path = Path::new("/dev/shm").join(format!("{prefix}-{suffix:x}"));
    // The error loses its kind here, since "not found" would pass for a vector that the kernel lacks.
    canary.create_file(&path).map_err(io::Error::other)?;
    Ok(path)
}

/// Debian and Ubuntu keep `perf_event_open` for CAP_SYS_ADMIN, which the agent does without. A tracer's breakpoint
/// reaches the same hook, so the agent first traces a second canary and only then protects it.
fn attempt_breakpoint(enforcer: &mut Enforcer) -> io::Result<()> {
    let canary = Canary::start().map_err(io::Error::other)?;
    sys::seize_and_stop(canary.pid())?;
    enforcer
        .mark(canary.pidfd(), Member::CANARY)
        .map_err(io::Error::other)?;
    sys::set_breakpoint(canary.pid())
}

impl SelfTestResult {
    fn into_status(self, vector: Vector) -> VectorStatus {
        let status = |state, reason| VectorStatus {
            name: vector.name(),
            state,
            reason,
        };
        let gap = |reason: String| status(State::Gap, Some(reason));
        match self {
            Self::Blocked => status(State::Blocked, None),
            Self::Allowed => gap("the attempt on the canary succeeded".into()),
            Self::FailedEarlier(error) if error.kind() == io::ErrorKind::NotFound => {
                status(State::Absent, None)
            }
            Self::FailedEarlier(error) => gap(format!(
                "something else stopped the proof, and may not stop root: {error}"
            )),
            Self::ProgramMissing(fault) => gap(fault),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_denial_counts_as_enforced() {
        let failed = |errno| SelfTestResult::FailedEarlier(io::Error::from_raw_os_error(errno));
        for (result, expected) in [
            (SelfTestResult::Blocked, State::Blocked),
            (SelfTestResult::Allowed, State::Gap),
            (SelfTestResult::ProgramMissing("refused".into()), State::Gap),
            (failed(libc::EACCES), State::Gap),
            (failed(libc::ENOENT), State::Absent),
        ] {
            let status = result.into_status(Vector::Ptrace);
            assert_eq!(status.state, expected);
            assert_eq!(status.reason.is_some(), expected == State::Gap);
        }
    }
}
