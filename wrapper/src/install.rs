//! The copy step: the wrapper puts itself and the interposer into the pod's memory volume. It needs no network and no
//! shell.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use cloudtaser_protocol::launch::INTERPOSER_NAME;

use crate::Failure;
use crate::app::interposer::LIBRARY;

pub fn copy_to(file: &Path) -> Result<(), Failure> {
    place(file, |to| fs::copy("/proc/self/exe", to).map(drop))
        .and_then(|()| {
            place(&file.with_file_name(INTERPOSER_NAME), |to| {
                fs::write(to, LIBRARY)
            })
        })
        .map_err(|error| format!("cannot copy the wrapper to {}: {error}", file.display()).into())
}

/// By way of a rename, since the step can run again while a container still runs the earlier copy.
fn place(file: &Path, write: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let partial = file.with_extension("partial");
    write(&partial)?;
    fs::set_permissions(&partial, Permissions::from_mode(0o755))?;
    fs::rename(&partial, file)
}
