//! The only `unsafe` code in the agent: the system calls that the self-test tries against the canary.
#![allow(unsafe_code)]

use std::ffi::{c_long, c_ulong};
use std::os::fd::{FromRawFd, OwnedFd};
use std::{io, ptr, thread};

use libc::{iovec, pid_t};
use rustix::process::{Pid, WaitOptions, waitpid};

/// `process_vm_readv` or `process_vm_writev`.
pub type MemoryCall =
    unsafe extern "C" fn(pid_t, *const iovec, c_ulong, *const iovec, c_ulong, c_ulong) -> isize;

/// Tries to become a process's tracer. A thread of its own does that, so that any tracing ends with the thread.
pub fn trace(pid: Pid) -> io::Result<()> {
    let seize = move || {
        // SAFETY: PTRACE_SEIZE takes no pointer.
        check(unsafe { libc::ptrace(libc::PTRACE_SEIZE, pid.as_raw_pid(), 0usize, 0usize) })
    };
    let tracer = thread::Builder::new().spawn(seize)?;
    let seized = tracer.join().map_err(|_| io::ErrorKind::Other)?;
    seized.map(drop)
}

/// Tries to read or write one byte of a process's memory. The address is zero, so the call changes nothing.
pub fn access_memory(pid: Pid, call: MemoryCall) -> io::Result<()> {
    let mut byte = 0u8;
    let local = iovec {
        iov_base: ptr::from_mut(&mut byte).cast(),
        iov_len: 1,
    };
    let remote = iovec {
        iov_base: ptr::null_mut(),
        iov_len: 1,
    };
    // SAFETY: both lists have one entry and outlive the call, and the local one points at a live byte.
    let result = unsafe { call(pid.as_raw_pid(), &local, 1, &remote, 1, 0) };
    match check(result as c_long) {
        Ok(_) => Ok(()),
        // The kernel only gets as far as the bad address if it has allowed the access.
        Err(error) if error.raw_os_error() == Some(libc::EFAULT) => Ok(()),
        Err(error) => Err(error),
    }
}

/// The first version of `struct perf_event_attr`, which is 64 bytes long.
#[repr(C)]
struct PerfEventAttributes {
    event_type: u32,
    size: u32,
    /// With zeros here, a software event counts CPU time.
    other_fields: [u32; 14],
}

/// Tries to open a perf event on a process.
pub fn profile(pid: Pid) -> io::Result<()> {
    const PERF_TYPE_SOFTWARE: u32 = 1;
    const ANY_CPU: i32 = -1;
    const NO_GROUP: i32 = -1;
    let attributes = PerfEventAttributes {
        event_type: PERF_TYPE_SOFTWARE,
        size: size_of::<PerfEventAttributes>() as u32,
        other_fields: [0; 14],
    };
    // SAFETY: the attributes are as long as they say, and outlive the call.
    let event = check(unsafe {
        libc::syscall(
            libc::SYS_perf_event_open,
            &attributes,
            pid.as_raw_pid(),
            ANY_CPU,
            NO_GROUP,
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
    waitpid(Some(pid), WaitOptions::empty())?;
    Ok(())
}

/// Gives a stopped tracee a hardware breakpoint, which to the kernel is a perf event on that task.
#[cfg(target_arch = "x86_64")]
pub fn set_breakpoint(pid: Pid) -> io::Result<()> {
    const ANY_USER_ADDRESS: usize = 4096;
    let first_debug_register = std::mem::offset_of!(libc::user, u_debugreg);
    // SAFETY: the request takes an offset and a value, and the kernel follows neither as a pointer.
    check(unsafe {
        libc::ptrace(
            libc::PTRACE_POKEUSER,
            pid.as_raw_pid(),
            first_debug_register,
            ANY_USER_ADDRESS,
        )
    })?;
    Ok(())
}

/// The same on Arm, where the debug registers are a register set.
#[cfg(target_arch = "aarch64")]
pub fn set_breakpoint(pid: Pid) -> io::Result<()> {
    const NT_ARM_HW_BREAK: usize = 0x402;
    const ANY_USER_ADDRESS: u64 = 4096;
    // The start of `struct user_hwdebug_state`: a header that the kernel skips, and the first breakpoint's address.
    let mut registers = [0, ANY_USER_ADDRESS];
    let mut part = libc::iovec {
        iov_base: registers.as_mut_ptr().cast(),
        iov_len: size_of_val(&registers),
    };
    // SAFETY: the vector and the registers that it points to outlive the call.
    check(unsafe {
        libc::ptrace(
            libc::PTRACE_SETREGSET,
            pid.as_raw_pid(),
            NT_ARM_HW_BREAK,
            &raw mut part,
        )
    })?;
    Ok(())
}

/// Turns a system call's negative result into the error that `errno` names.
fn check(result: c_long) -> io::Result<c_long> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}
