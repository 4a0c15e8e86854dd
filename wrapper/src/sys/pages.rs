//! Pages for secrets, between two that no access survives.

use std::ffi::c_void;
use std::os::fd::{FromRawFd, OwnedFd};
use std::{io, ptr, slice};

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use rustix::param::page_size;
use zeroize::Zeroize;

use super::check;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

pub struct Pages {
    /// The start of the first guard page.
    mapping: *mut c_void,
    /// Without the guards.
    length: usize,
    /// Why they are not `memfd_secret` pages.
    pub not_secret: Option<io::Error>,
}

// SAFETY: it owns its mapping, and hands it out only by Rust's rules for references.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    /// A protection that the kernel or a limit refuses is done without. The score says which hold.
    pub fn new(at_least: usize) -> io::Result<Self> {
        let (page, length) = (page_size(), at_least.next_multiple_of(page_size()));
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
            not_secret: None,
        };
        pages.not_secret = pages.make_secret().err();
        // SAFETY: all of these lie within the mapping, and nothing refers to the guards.
        unsafe {
            _ = mm::mlock(pages.start(), length);
            _ = mm::madvise(pages.start(), length, Advice::LinuxDontDump);
            _ = mm::madvise(pages.start(), length, Advice::LinuxDontFork);
            _ = mm::mprotect(pages.mapping, page, MprotectFlags::empty());
            _ = mm::mprotect(pages.start().byte_add(length), page, MprotectFlags::empty());
        }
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

    fn make_secret(&mut self) -> io::Result<()> {
        // SAFETY: the call takes no pointer, and returns a descriptor that nothing else owns.
        let file = unsafe {
            OwnedFd::from_raw_fd(check(
                libc::syscall(libc::SYS_memfd_secret, libc::O_CLOEXEC) as i32,
            )?)
        };
        rustix::fs::ftruncate(&file, self.length as u64)?;
        // It is mapped elsewhere first, since a fixed mapping that a limit refuses leaves a hole.
        // SAFETY: each write is to the start of a new page, and the move only replaces pages of this mapping, which
        // nothing refers to yet.
        unsafe {
            let secret = mm::mmap(
                ptr::null_mut(),
                self.length,
                READ_WRITE,
                MapFlags::SHARED,
                file,
                0,
            )?;
            // Some kernels count all of a user's secret pages against the limit, and only when each is first touched.
            // Our own write would then get SIGBUS, where a system call's gets an error.
            let touch = |offset| {
                check(libc::getrlimit(
                    libc::RLIMIT_MEMLOCK,
                    secret.byte_add(offset).cast(),
                ))
                .map(drop)
            };
            let moved = (0..self.length)
                .step_by(page_size())
                .try_for_each(touch)
                .and_then(|()| {
                    Ok(mm::mremap_fixed(
                        secret,
                        self.length,
                        self.length,
                        MremapFlags::MAYMOVE,
                        self.start(),
                    )?)
                });
            moved.inspect_err(|_| _ = mm::munmap(secret, self.length))?;
        }
        Ok(())
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        self.bytes_mut().zeroize();
        // SAFETY: it is this whole mapping, and no reference outlives `self`.
        _ = unsafe { mm::munmap(self.mapping, self.length + 2 * page_size()) };
    }
}
