//! Signal masks, and waiting for a signal.

use std::ffi::c_int;
use std::time::Instant;
use std::{io, mem, ptr};

use rustix::process::{self, Pid};

use super::check;

/// Proof that signals are blocked, so that they queue for [`Signals::wait`]. That holds for process 1 too, whose
/// signals the kernel would otherwise drop.
pub struct Signals {
    blocked: libc::sigset_t,
    pub(super) original: libc::sigset_t,
}

#[derive(Clone, Copy)]
pub struct Signal {
    pub number: c_int,
    /// As opposed to from a process's `kill`.
    pub from_kernel: bool,
}

impl Signal {
    /// Whether a process without a handler would end.
    pub fn ends_a_process(self) -> bool {
        !matches!(
            self.number,
            libc::SIGCHLD | libc::SIGCONT | libc::SIGURG | libc::SIGWINCH
        )
    }
}

impl Signals {
    /// Call this before any thread starts, so that every thread inherits the mask.
    pub fn block() -> io::Result<Self> {
        // Faults are the wrapper's own, job control must stop it along with the app, and SIGPIPE stays ignored.
        use libc::{
            SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGPIPE, SIGSEGV, SIGSYS, SIGTRAP, SIGTSTP, SIGTTIN,
            SIGTTOU,
        };
        let left_alone = [
            SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP, SIGTSTP, SIGTTIN, SIGTTOU,
            SIGPIPE,
        ];
        // SAFETY: all zeros is a valid sigset_t, and each call gets pointers to sets that outlive it.
        unsafe {
            let mut signals: Self = mem::zeroed();
            libc::sigfillset(&mut signals.blocked);
            for signal in left_alone {
                libc::sigdelset(&mut signals.blocked, signal);
            }
            // If it was inherited as ignored, the kernel would reap the app and its status would be lost.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            check(libc::sigprocmask(
                libc::SIG_BLOCK,
                &signals.blocked,
                &mut signals.original,
            ))?;
            Ok(signals)
        }
    }

    /// The next signal, or nothing once `deadline` has passed.
    pub fn wait(&self, deadline: Option<Instant>) -> io::Result<Option<Signal>> {
        loop {
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let left = left.map(|left| libc::timespec {
                tv_sec: left.as_secs() as _,
                tv_nsec: left.subsec_nanos().into(),
            });
            // SAFETY: all zeros is a valid siginfo_t.
            let mut info: libc::siginfo_t = unsafe { mem::zeroed() };
            let timeout = left.as_ref().map_or(ptr::null(), ptr::from_ref);
            // SAFETY: the set, the info and the timeout outlive the call, and Linux takes a null timeout as "for ever".
            match check(unsafe { libc::sigtimedwait(&self.blocked, &mut info, timeout) }) {
                Ok(number) => {
                    return Ok(Some(Signal {
                        number,
                        from_kernel: info.si_code == libc::SI_KERNEL,
                    }));
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }
}

/// Ends the main thread's [`Signals::wait`] with a signal that it never passes on.
pub fn wake_main_thread() {
    send_signal(process::getpid(), libc::SIGCHLD);
}

/// rustix's `kill` has no safe way to name a real-time signal, and systemd as an app is stopped by one.
pub fn send_signal(to: Pid, number: c_int) {
    // SAFETY: `kill` takes no pointer, and a `Pid` is positive, so it names one process.
    unsafe { libc::kill(to.as_raw_pid(), number) };
}
