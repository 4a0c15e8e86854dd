//! The copy step: the wrapper puts itself and the interposer into the pod's memory volume. It needs no network and no
//! shell.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use cloudtaser_protocol::launch::{INTERPOSER_NAME, file_capabilities};
use rustix::fs::{XattrFlags, setxattr};
use rustix::thread::{CapabilitySet, capabilities, no_new_privs, set_capabilities};

use crate::app::interposer::LIBRARY;
use crate::failure::Failure;
use crate::log::log;

/// Takes the path of the usual copy, and optionally that of a second copy with file capabilities.
pub fn run(files: &[&str]) -> Result<(), Failure> {
    match files {
        [file] => copy_to(file.as_ref()),
        [file, capable] => {
            copy_to(file.as_ref())?;
            copy_to(capable.as_ref())?;
            // Most apps have no file capabilities, and start as usual.
            if let Err(error) = permit_all_capabilities(capable.as_ref()) {
                log(format_args!(
                    "an app with file capabilities will lack them, since this node does not let {capable} have any: {error}"
                ));
            }
            Ok(())
        }
        _ => Err(Failure::new("--install needs a file's path")),
    }
}

fn copy_to(file: &Path) -> Result<(), Failure> {
    copy_wrapper_and_interposer(file).map_err(|error| {
        let file = file.display();
        Failure::new(format!("cannot copy the wrapper to {file}: {error}"))
    })
}

fn copy_wrapper_and_interposer(file: &Path) -> io::Result<()> {
    replace_file(file, |partial| {
        fs::copy("/proc/self/exe", partial).map(drop)
    })?;
    let interposer = file.with_file_name(INTERPOSER_NAME);
    replace_file(&interposer, |partial| fs::write(partial, LIBRARY))
}

/// It ends with a rename, since the step can run again while a container still runs the earlier copy.
fn replace_file(file: &Path, write: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let partial = file.with_extension("partial");
    write(&partial)?;
    fs::set_permissions(&partial, Permissions::from_mode(0o755))?;
    fs::rename(&partial, file)
}

/// Under `allowPrivilegeEscalation: false` a program gets only those of its file capabilities that the one before it
/// had. So the wrapper must keep what the runtime gave the container. Only such containers mount this copy, and there
/// it cannot gain any.
fn permit_all_capabilities(file: &Path) -> io::Result<()> {
    // An app that has the image mounted can run this program too, and would gain SETFCAP by that.
    if !no_new_privs()? {
        return Err(io::Error::other(
            "this container allows privilege escalation",
        ));
    }
    let mut own = capabilities(None)?;
    own.effective |= CapabilitySet::SETFCAP;
    set_capabilities(None, own)?;
    let attribute = file_capabilities(u64::MAX);
    setxattr(file, "security.capability", &attribute, XattrFlags::empty())?;
    Ok(())
}
