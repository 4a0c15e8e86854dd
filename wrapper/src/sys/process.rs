//! Fork and exec, and glibc's settings.

use std::ffi::{CString, c_char, c_int};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;

use rustix::process::{self, DumpableBehavior, Pid};

use super::{Signals, check};

pub fn prepare_process() -> io::Result<()> {
    // No core dump, and no debugger of the same user. The app's exec resets this for the app.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // Orphans come to the wrapper even where it is not process 1, as in a pod that shares its process namespace.
    process::set_child_subreaper(Some(process::getpid()))?;
    #[cfg(target_env = "gnu")]
    {
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        // SAFETY: it takes no pointer. With one arena, `release_heap` also reaches what the fetch's thread used.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
        // Static glibc would load the modules that the image's nsswitch.conf names, and crash on another glibc's.
        // These two are built in.
        // SAFETY: both are C strings, and no other thread runs yet.
        check(unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) })?;
    }
    Ok(())
}

/// Gives the heap that a large delivery needed back to the kernel.
pub fn release_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and only touches blocks that are already free.
    unsafe {
        libc::malloc_trim(0)
    };
}

pub struct Launch {
    pub program: CString,
    pub arguments: Vec<CString>,
    pub environment: Vec<CString>,
    pub own_group: bool,
    /// Standard input, output and error, in place of the wrapper's.
    pub streams: Option<[OwnedFd; 3]>,
}

impl Launch {
    pub fn spawn(self, signals: &Signals) -> io::Result<Pid> {
        let (arguments, environment) = (pointers(&self.arguments), pointers(&self.environment));
        // A successful exec closes the pipe, and a failed one writes its errno.
        let (mut outcome, mut report) = io::pipe()?;

        // SAFETY: the child only makes async-signal-safe calls before it execs or exits, and allocates nothing.
        let Some(child) = Pid::from_raw(check(unsafe { libc::fork() })?) else {
            if self.own_group {
                _ = process::setpgid(None, None);
            }
            // Where the wrapper is not process 1, killing it would otherwise leave the app behind.
            _ = process::set_parent_process_death_signal(Some(process::Signal::KILL));
            let error = self.exec_with(&arguments, &environment, signals);
            _ = report.write(&error.raw_os_error().unwrap_or_default().to_ne_bytes());
            // SAFETY: it runs none of the parent's exit handlers.
            unsafe { libc::_exit(crate::FAILED.into()) }
        };
        drop(report);
        let mut errno = [0; size_of::<c_int>()];
        match outcome.read_exact(&mut errno) {
            Ok(()) => Err(io::Error::from_raw_os_error(c_int::from_ne_bytes(errno))),
            Err(_) => Ok(child),
        }
    }

    /// Becomes the program, and returns only if that fails.
    pub fn exec(self, signals: &Signals) -> io::Error {
        _ = process::set_child_subreaper(None);
        self.exec_with(
            &pointers(&self.arguments),
            &pointers(&self.environment),
            signals,
        )
    }

    /// The program gets the signal mask that the wrapper was given.
    fn exec_with(
        &self,
        arguments: &[*const c_char],
        environment: &[*const c_char],
        signals: &Signals,
    ) -> io::Error {
        // SAFETY: both lists come from `pointers` over `self`, and the descriptors that are replaced are the standard
        // ones, which nothing owns.
        unsafe {
            for (stream, number) in self.streams.iter().flatten().zip(0..) {
                libc::dup2(stream.as_raw_fd(), number);
            }
            // Rust's runtime ignores SIGPIPE, and an ignored signal would stay so across exec.
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
            libc::sigprocmask(libc::SIG_SETMASK, &signals.original, ptr::null_mut());
            libc::execve(
                self.program.as_ptr(),
                arguments.as_ptr(),
                environment.as_ptr(),
            );
        }
        io::Error::last_os_error()
    }
}

fn pointers(list: &[CString]) -> Vec<*const c_char> {
    list.iter()
        .map(|text| text.as_ptr())
        .chain([ptr::null()])
        .collect()
}
