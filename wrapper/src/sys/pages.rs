//! Pages for secrets, between two guard pages. An access to either of those ends the process.

use std::ffi::c_void;
use std::os::fd::{FromRawFd, OwnedFd};
use std::{io, ptr, slice};

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use tracing::debug;
use zeroize::Zeroize;

use super::errno::check;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

pub struct Pages {
    /// The start of the first guard page.
    mapping: *mut c_void,
    /// The length without the guard pages.
    length: usize,
    /// Why they are not `memfd_secret` pages.
    pub why_not_secret: Option<io::Error>,
}

// SAFETY: it owns its mapping, and hands it out only by Rust's rules for references.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    /// The pages do without each protection that the kernel or a limit refuses. The score says which hold.
    pub fn new(at_least: usize) -> io::Result<Self> {
        let page = page_size();
        let length = at_least.next_multiple_of(page);
        // SAFETY: the kernel chooses an unused address.
        let mapping = unsafe {
            mm::mmap_anonymous(
                ptr::null_mut(),
                length + 2 * page,
                READ_WRITE,
                MapFlags::PRIVATE,
            )
        }?;
        let mut pages = Self {
            mapping,
            length,
            why_not_secret: None,
        };
        pages.why_not_secret = pages.make_secret().err();
        pages.protect();
        Ok(pages)
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: these pages are mapped, readable and initialised for as long as `self` lives.
        unsafe { slice::from_raw_parts(self.start().cast(), self.length) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and `&mut self` makes this the only reference.
        unsafe { slice::from_raw_parts_mut(self.start().cast(), self.length) }
    }

    fn start(&self) -> *mut c_void {
        self.mapping.wrapping_byte_add(page_size())
    }

    /// Replaces the pages between the guards with those of `memfd_secret`, which not even the kernel maps.
    fn make_secret(&mut self) -> io::Result<()> {
        // SAFETY: the call takes no pointer.
        let descriptor =
            check(unsafe { libc::syscall(libc::SYS_memfd_secret, libc::O_CLOEXEC) } as i32)?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        let file = unsafe { OwnedFd::from_raw_fd(descriptor) };
        rustix::fs::ftruncate(&file, self.length as u64)?;
        // It is mapped elsewhere first, since a fixed mapping that a limit refuses leaves a hole.
        // SAFETY: the kernel chooses an unused address.
        let secret = unsafe {
            mm::mmap(
                ptr::null_mut(),
                self.length,
                READ_WRITE,
                MapFlags::SHARED,
                file,
                0,
            )
        }?;
        // SAFETY: that is a new mapping of this length. If it has not been moved, it is still there to unmap.
        unsafe {
            let outcome = self.touch_and_move_here(secret);
            if outcome.is_err() {
                _ = mm::munmap(secret, self.length);
            }
            outcome
        }
    }

    /// # Safety
    ///
    /// `secret` is a writable mapping of `self.length` bytes, to which nothing else refers.
    unsafe fn touch_and_move_here(&mut self, secret: *mut c_void) -> io::Result<()> {
        // Some kernels count all of a user's secret pages against the limit, and only when each is first touched. Our
        // own write would then get SIGBUS, where a system call's gets an error. Any call that writes a few bytes will do.
        for offset in (0..self.length).step_by(page_size()) {
            // SAFETY: the call writes at the start of one page of that mapping.
            check(unsafe {
                libc::getrlimit(libc::RLIMIT_MEMLOCK, secret.byte_add(offset).cast())
            })?;
        }
        // SAFETY: the move only replaces the pages between the guards, and `&mut self` rules out a reference to them.
        unsafe {
            mm::mremap_fixed(
                secret,
                self.length,
                self.length,
                MremapFlags::MAYMOVE,
                self.start(),
            )
        }?;
        Ok(())
    }

    /// Keeps the pages out of swap, core dumps and children, and closes the guard pages.
    fn protect(&self) {
        let start = self.start();
        let no_access = MprotectFlags::empty();
        // SAFETY: it covers the pages between the guards.
        let locked = unsafe { mm::mlock(start, self.length) };
        // The kernel refuses to lock secret pages, which need no lock.
        if let Err(error) = locked
            && self.why_not_secret.is_some()
        {
            debug!(%error, "pages for secrets could not be locked");
        }
        // SAFETY: all of these lie within the mapping, and nothing refers to the guards.
        let outcomes = unsafe {
            [
                (
                    "no dump",
                    mm::madvise(start, self.length, Advice::LinuxDontDump),
                ),
                (
                    "no fork",
                    mm::madvise(start, self.length, Advice::LinuxDontFork),
                ),
                (
                    "first guard",
                    mm::mprotect(self.mapping, page_size(), no_access),
                ),
                (
                    "last guard",
                    mm::mprotect(start.byte_add(self.length), page_size(), no_access),
                ),
            ]
        };
        for (protection, outcome) in outcomes {
            if let Err(error) = outcome {
                debug!(protection, %error, "the kernel refuses a protection for pages");
            }
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        self.bytes_mut().zeroize();
        // SAFETY: it is this whole mapping, and no reference outlives `self`.
        _ = unsafe { mm::munmap(self.mapping, self.length + 2 * page_size()) };
    }
}

/// Before Linux 6.4, rustix's own reads `/proc/self/auxv`, and panics in a process that is neither dumpable nor root's.
fn page_size() -> usize {
    // SAFETY: it takes no pointer.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}
