//! `libcloudtaser.so`. Before the app's `main`, it moves the secret variables into secret memory, points `environ`
//! there, and wipes the text that `/proc/PID/environ` shows.
//!
//! It replaces no function, so `getenv`, a runtime that walks `environ`, and the app's children all go on working.
//! The wrapper's build script compiles it with `--cfg preloaded`, and the wrapper carries the result.
#![no_std]

mod sys;

use core::ffi::CStr;

/// The variable that lists the secret ones, with '=' between them, which no name contains.
pub const NAMES: &CStr = c"CLOUDTASER_SECRET_NAMES";

/// If no pages can be had, nothing changes.
pub extern "C" fn move_secrets() {
    let Some(names) = sys::variable(NAMES) else {
        return;
    };
    let secrets = || sys::entries().filter(|entry| is_listed(entry.text(), names));
    let Some(mut pages) = sys::secret_pages(secrets().map(|entry| entry.text().len()).sum()) else {
        return;
    };
    for entry in secrets() {
        let Some(place) = pages.split_off_mut(..entry.text().len()) else {
            return;
        };
        entry.move_to(place);
    }
}

/// Whether `NAME=VALUE` is one of the secret variables.
pub fn is_listed(entry: &[u8], names: &[u8]) -> bool {
    let split = |text| <[u8]>::split(text, |byte| *byte == b'=');
    let name = split(entry)
        .next()
        .filter(|name| !name.is_empty() && *name != NAMES.to_bytes());
    name.is_some_and(|name| split(names).any(|listed| listed == name))
}
