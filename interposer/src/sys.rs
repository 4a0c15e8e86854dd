//! The interposer's `unsafe` code. It runs from the loader, before the app has a second thread.
#![allow(unsafe_code)]

use core::ffi::{CStr, c_char, c_int, c_long, c_void};
use core::{iter, ptr, slice};

// The same on x86-64 and Arm.
const SYS_MEMFD_SECRET: c_long = 447;
const O_CLOEXEC: c_long = 0o2000000;
const READ_WRITE: c_int = 3;
const SHARED: c_int = 1;
const PRIVATE_ANONYMOUS: c_int = 0x22;
const MADV_DONTDUMP: c_int = 16;
const RLIMIT_MEMLOCK: c_int = 8;
const SMALLEST_PAGE: usize = 4096;

// Each has been in glibc since 2.17 or earlier, so the library loads in images older than the machine that built it.
#[link(name = "c")]
unsafe extern "C" {
    static mut environ: *mut *mut c_char;
    fn getenv(name: *const c_char) -> *const c_char;
    fn syscall(number: c_long, ...) -> c_long;
    fn mmap(
        at: *mut c_void,
        length: usize,
        protection: c_int,
        flags: c_int,
        file: c_int,
        offset: i64,
    ) -> *mut c_void;
    fn madvise(at: *mut c_void, length: usize, advice: c_int) -> c_int;
    fn mlock(at: *const c_void, length: usize) -> c_int;
    fn munmap(at: *mut c_void, length: usize) -> c_int;
    fn getrlimit(resource: c_int, into: *mut c_void) -> c_int;
    safe fn ftruncate(file: c_int, length: i64) -> c_int;
    fn close(file: c_int) -> c_int;
}

#[cfg(preloaded)]
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = crate::move_secrets;

#[cfg(preloaded)]
#[panic_handler]
fn end(_: &core::panic::PanicInfo<'_>) -> ! {
    unsafe extern "C" {
        safe fn abort() -> !;
    }
    abort()
}

/// One place in `environ`.
pub struct Entry(*mut *mut c_char);

impl Entry {
    /// `NAME=value`, with its NUL.
    pub fn text(&self) -> &[u8] {
        // SAFETY: `entries` only makes one for a place that holds a C string.
        unsafe { CStr::from_ptr(*self.0) }.to_bytes_with_nul()
    }

    /// `place` is as long as the text.
    pub fn move_to(self, place: &'static mut [u8]) {
        place
            .iter_mut()
            .zip(self.text())
            .for_each(|(to, from)| *to = *from);
        // SAFETY: the kernel put the old text on the stack, where it can be written, and `place` lives for ever.
        unsafe {
            let (length, old) = (self.text().len(), self.0.replace(place.as_mut_ptr().cast()));
            (0..length).for_each(|index| old.add(index).write_volatile(0));
        }
    }
}

pub fn entries() -> impl Iterator<Item = Entry> {
    // SAFETY: `environ` is null or a list that ends in null, and the walk stops there.
    unsafe {
        let places = iter::successors(Some(environ).filter(|first| !first.is_null()), |place| {
            Some(place.wrapping_add(1))
        });
        places
            .take_while(|place| !place.read().is_null())
            .map(Entry)
    }
}

pub fn variable(name: &CStr) -> Option<&'static [u8]> {
    // SAFETY: it returns null or a C string, which `move_secrets` leaves alone.
    unsafe {
        Some(getenv(name.as_ptr()))
            .filter(|value| !value.is_null())
            .map(|value| CStr::from_ptr(value).to_bytes())
    }
}

/// Pages that not even the kernel maps or, where it lacks those, locked ones. Neither kind reaches a core dump.
pub fn secret_pages(length: usize) -> Option<&'static mut [u8]> {
    // SAFETY: each mapping is new, the returned one is never unmapped, and the descriptor is this function's own.
    unsafe {
        let map = |flags, file| {
            Some(mmap(ptr::null_mut(), length, READ_WRITE, flags, file, 0))
                .filter(|at| at.addr() != usize::MAX)
        };
        let file = syscall(SYS_MEMFD_SECRET, O_CLOEXEC) as c_int;
        let secret = (file >= 0 && ftruncate(file, length as i64) == 0)
            .then(|| map(SHARED, file))
            .flatten();
        if file >= 0 {
            close(file);
        }
        // Past a limit, a first write of our own would get SIGBUS. A system call's gets an error.
        let is_usable = |pages: &*mut c_void| {
            let touch = |offset| getrlimit(RLIMIT_MEMLOCK, pages.byte_add(offset)) == 0;
            let is_usable = (0..length).step_by(SMALLEST_PAGE).all(touch);
            if !is_usable {
                munmap(*pages, length);
            }
            is_usable
        };
        let pages = secret
            .filter(is_usable)
            .or_else(|| map(PRIVATE_ANONYMOUS, -1).inspect(|pages| _ = mlock(*pages, length)))?;
        madvise(pages, length, MADV_DONTDUMP);
        Some(slice::from_raw_parts_mut(pages.cast(), length))
    }
}
