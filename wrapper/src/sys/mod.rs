//! The only `unsafe` code in the wrapper.
#![allow(unsafe_code)]

mod pages;
mod process;
mod signals;

use std::ffi::c_int;
use std::io;

pub use pages::Pages;
pub use process::{Launch, prepare_process, release_heap};
pub use signals::{Signal, Signals, send_signal, wake_main_thread};

fn check(result: c_int) -> io::Result<c_int> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}
