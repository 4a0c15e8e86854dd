//! Signal masks, and waiting for a signal.

use std::ffi::c_int;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};
use std::{io, mem, ptr};

use rustix::process::{self, Pid};
use tracing::debug;

use super::errno::check;

/// Proof that signals are blocked, so that they queue for [`Signals::wait`]. That holds for process 1 too, whose
/// signals the kernel would otherwise drop.
pub struct Signals {
    blocked: libc::sigset_t,
    /// The mask that the wrapper was started with, which its programs get.
    pub(super) original: libc::sigset_t,
}

#[derive(Clone, Copy)]
pub struct Signal {
    pub number: c_int,
    /// Whether the kernel raised it, and not a process's `kill`.
    from_kernel: bool,
    /// It is absent for the kernel, and for a process outside the container.
    pub sender: Option<Pid>,
}

impl Signal {
    /// Whether a process without a handler would end.
    pub fn ends_a_process(self) -> bool {
        use libc::{SIGCHLD, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
        !matches!(
            self.number,
            SIGCHLD | SIGCONT | SIGTSTP | SIGTTIN | SIGTTOU | SIGURG | SIGWINCH
        )
    }

    /// This is false for a signal about the wrapper's own children, pipes, folders or threads.
    pub fn is_meant_for_the_app(self) -> bool {
        let is_about_a_child = self.from_kernel && self.number == libc::SIGCHLD;
        !is_about_a_child && !self.is_about_a_folder() && self.sender != Some(process::getpid())
    }

    /// Whether it comes from [`signal_on_rename_in`].
    pub fn is_about_a_folder(self) -> bool {
        self.from_kernel && self.number == libc::SIGIO
    }

    /// Whether a terminal has sent it, and so to its whole foreground group.
    pub fn is_from_the_terminal(self) -> bool {
        use libc::{SIGINT, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU, SIGWINCH};
        self.from_kernel
            && matches!(
                self.number,
                SIGINT | SIGQUIT | SIGTSTP | SIGTTIN | SIGTTOU | SIGWINCH
            )
    }
}

impl Signals {
    /// Call this before any thread starts, so that every thread inherits the mask.
    pub fn block() -> io::Result<Self> {
        // A fault of the wrapper's own ends it, blocked or not. A shell's job control must stop it along with the app.
        let is_a_shells_job = !process::getpid().is_init() && File::open("/dev/tty").is_ok();
        let left_alone: &[c_int] = if is_a_shells_job {
            &[libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU]
        } else {
            &[]
        };
        // SAFETY: all zeros is a valid sigset_t, and each call gets pointers to sets that outlive it.
        unsafe {
            let mut signals: Self = mem::zeroed();
            libc::sigfillset(&mut signals.blocked);
            for signal in left_alone {
                libc::sigdelset(&mut signals.blocked, *signal);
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

    /// Returns the next signal, or nothing once `deadline` has passed.
    pub fn wait(&self, deadline: Option<Instant>) -> io::Result<Option<Signal>> {
        loop {
            let time_left =
                deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            match self.wait_once(time_left) {
                Ok(signal) => return Ok(Some(signal)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn wait_once(&self, timeout: Option<Duration>) -> io::Result<Signal> {
        let timeout = timeout.map(|timeout| libc::timespec {
            tv_sec: timeout.as_secs() as _,
            tv_nsec: timeout.subsec_nanos().into(),
        });
        let timeout_pointer = match &timeout {
            Some(timeout) => ptr::from_ref(timeout),
            None => ptr::null(),
        };
        // SAFETY: all zeros is a valid siginfo_t.
        let mut info: libc::siginfo_t = unsafe { mem::zeroed() };
        // SAFETY: the set, the info and the timeout outlive the call, and Linux takes a null timeout as "for ever".
        let number =
            check(unsafe { libc::sigtimedwait(&self.blocked, &mut info, timeout_pointer) })?;
        let from_kernel = info.si_code > 0;
        let sender = if from_kernel {
            None
        } else {
            // SAFETY: the info is initialised, and has this field for a signal that a process sent.
            Pid::from_raw(unsafe { info.si_pid() }.max(0))
        };
        Ok(Signal {
            number,
            from_kernel,
            sender,
        })
    }
}

/// Ends the main thread's [`Signals::wait`] with a signal that it never passes on.
pub fn wake_main_thread() {
    if let Err(error) = send_signal(process::getpid(), libc::SIGCHLD) {
        debug!(%error, "the main thread could not be woken");
    }
}

/// Has the kernel signal this process after each rename in the folder, for as long as it stays open. inotify would take
/// one of the 128 instances that each user has on a node, which the apps need.
pub fn signal_on_rename_in(folder: &File) -> io::Result<()> {
    const DN_RENAME: libc::c_ulong = 0x10;
    const DN_MULTISHOT: libc::c_ulong = 0x8000_0000;
    // SAFETY: this command takes no pointer, and the descriptor is open.
    check(unsafe { libc::fcntl(folder.as_raw_fd(), libc::F_NOTIFY, DN_RENAME | DN_MULTISHOT) })?;
    Ok(())
}

/// rustix's `kill` has no safe way to name a real-time signal, and systemd as an app is stopped by one.
pub fn send_signal(to: Pid, number: c_int) -> io::Result<()> {
    // SAFETY: `kill` takes no pointer, and a `Pid` is positive, so it names one process.
    check(unsafe { libc::kill(to.as_raw_pid(), number) })?;
    Ok(())
}

/// Kills all processes but process 1 and this one. It is only for a wrapper that started as process 1, whose
/// namespace is its container.
pub fn kill_the_rest_of_the_container() {
    // SAFETY: `kill` takes no pointer.
    unsafe { libc::kill(-1, libc::SIGKILL) };
}
