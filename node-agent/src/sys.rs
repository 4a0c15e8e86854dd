//! The only `unsafe` code in the agent: the system calls that it tries against its canary.
#![allow(unsafe_code)]

use std::ffi::{c_long, c_ulong};
use std::os::fd::{FromRawFd, OwnedFd};
use std::{io, ptr, thread};

use libc::{iovec, pid_t};
use rustix::process::{Pid, WaitOptions, waitpid};

pub type Transfer =
    unsafe extern "C" fn(pid_t, *const iovec, c_ulong, *const iovec, c_ulong, c_ulong) -> isize;

/// On a thread of its own, whose end also ends the tracing if that was allowed.
pub fn trace(pid: Pid) -> io::Result<()> {
    let seize = move || {
        // SAFETY: PTRACE_SEIZE takes no pointer.
        check(unsafe { libc::ptrace(libc::PTRACE_SEIZE, pid.as_raw_pid(), 0usize, 0usize) })
    };
    thread::Builder::new()
        .spawn(seize)?
        .join()
        .map_err(|_| io::ErrorKind::Other)?
        .map(drop)
}

/// Aims at address zero, so it changes nothing. Getting as far as that fault means that it was allowed.
pub fn reach_memory(pid: Pid, transfer: Transfer) -> io::Result<()> {
    let mut byte = 0u8;
    let here = iovec {
        iov_base: ptr::from_mut(&mut byte).cast(),
        iov_len: 1,
    };
    let there = iovec {
        iov_base: ptr::null_mut(),
        iov_len: 1,
    };
    // SAFETY: both lists have one entry and outlive the call, and the local one points at a live byte.
    match check(unsafe { transfer(pid.as_raw_pid(), &here, 1, &there, 1, 0) } as c_long) {
        Err(error) if error.raw_os_error() != Some(libc::EFAULT) => Err(error),
        _ => Ok(()),
    }
}

pub fn profile(pid: Pid) -> io::Result<()> {
    // The first version of `struct perf_event_attr`: a software event, 64 bytes long, that counts CPU time.
    let mut attributes = [0u32; 16];
    (attributes[0], attributes[1]) = (1, 64);
    // SAFETY: the attributes are as long as they say, and outlive the call.
    let event = check(unsafe {
        libc::syscall(
            libc::SYS_perf_event_open,
            &attributes,
            pid.as_raw_pid(),
            -1,
            -1,
            0usize,
        )
    })?;
    // SAFETY: the call has just returned this descriptor, and nothing else holds it.
    drop(unsafe { OwnedFd::from_raw_fd(event as _) });
    Ok(())
}

/// Becomes the tracer of a child, and stops it.
pub fn seize_and_stop(pid: Pid) -> io::Result<()> {
    for request in [libc::PTRACE_SEIZE, libc::PTRACE_INTERRUPT] {
        // SAFETY: neither request takes a pointer.
        check(unsafe { libc::ptrace(request, pid.as_raw_pid(), 0usize, 0usize) })?;
    }
    Ok(waitpid(Some(pid), WaitOptions::empty()).map(drop)?)
}

/// Gives a stopped tracee a hardware breakpoint, which to the kernel is a perf event on that task.
#[cfg(target_arch = "x86_64")]
pub fn set_breakpoint(pid: Pid) -> io::Result<()> {
    let first_register = std::mem::offset_of!(libc::user, u_debugreg);
    // SAFETY: the request takes an offset and a value, and the kernel follows neither as a pointer.
    check(unsafe {
        libc::ptrace(
            libc::PTRACE_POKEUSER,
            pid.as_raw_pid(),
            first_register,
            4096usize,
        )
    })
    .map(drop)
}

#[cfg(not(target_arch = "x86_64"))]
pub fn set_breakpoint(_: Pid) -> io::Result<()> {
    Err(io::Error::other(
        "with kernel.perf_event_paranoid over 2, it needs SYS_ADMIN in ebpf.extraCapabilities",
    ))
}

fn check(result: c_long) -> io::Result<c_long> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}
