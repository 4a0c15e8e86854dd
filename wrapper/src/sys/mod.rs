//! The only `unsafe` code in the wrapper.
#![allow(unsafe_code)]

mod errno;
mod launch;
mod pages;
mod process;
mod signals;

pub use launch::Launch;
pub use pages::Pages;
pub use process::{
    Forked, blank_arguments, fork_keeper, is_only_thread, prepare_process, release_heap,
    restore_environment,
};
pub use signals::{
    Signal, Signals, kill_the_rest_of_the_container, send_signal, signal_on_rename_in,
    wake_main_thread,
};
