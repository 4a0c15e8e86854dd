//! Copies one claim's files into another and compares the two, with the stock `rsync`.
//!
//! `rsync` only writes into a hidden folder, whose entries move to the top once they are verified. So a repeat of the
//! command cannot erase what an app has written to the destination meanwhile.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use cloudtaser_host::files;
use cloudtaser_protocol::text::printable;
use rustix::fs::{CWD, RenameFlags, renameat_with, syncfs};

const LOST_AND_FOUND: &str = "lost+found";
const DIFFERENCES_SHOWN: usize = 5;

#[derive(clap::Args)]
pub struct Folders {
    source: PathBuf,
    destination: PathBuf,
    /// The UID of the source's claim
    source_id: String,
}

/// It goes on with a copy that was cut short, and writes over nothing else.
pub fn copy(folders: &Folders) -> Result<()> {
    if files::exists(&folders.verified())? {
        return Ok(());
    }
    folders.check_has_nothing_else()?;
    // A file that an earlier attempt has left can have the right size and time, and yet the wrong bytes.
    let options = ["--delete", "--ignore-times", "--sparse", "--info=progress2"];
    run(folders.rsync(&options, &folders.unfinished()))?;
    folders.flush()
}

/// It runs in a second pod, so it reads the disk and not what the first has left in memory.
pub fn verify(folders: &Folders) -> Result<()> {
    if files::exists(&folders.verified())? {
        folders.move_to_the_top()?;
        return folders
            .compare(&["--filter=protect /lost+found"], &folders.destination)
            .context("one of the claims has changed since the last attempt. Name a new claim");
    }
    folders.check_has_nothing_else()?;
    folders.compare(&[], &folders.unfinished())?;
    fs::rename(folders.unfinished(), folders.verified())?;
    folders.move_to_the_top()
}

impl Folders {
    fn unfinished(&self) -> PathBuf {
        self.destination
            .join(format!(".cloudtaser-unfinished-{}", self.source_id))
    }

    fn verified(&self) -> PathBuf {
        self.destination
            .join(format!(".cloudtaser-verified-{}", self.source_id))
    }

    fn check_has_nothing_else(&self) -> Result<()> {
        for entry in fs::read_dir(&self.destination)? {
            let path = entry?.path();
            let is_from_mkfs =
                path.ends_with(LOST_AND_FOUND) && fs::read_dir(&path)?.next().is_none();
            ensure!(
                is_from_mkfs || path == self.unfinished(),
                "the destination has files already, and they were left alone. Name a new claim"
            );
        }
        Ok(())
    }

    fn compare(&self, options: &[&str], copy: &Path) -> Result<()> {
        let options = [
            options,
            &["--dry-run", "--delete", "--checksum", "--itemize-changes"],
        ]
        .concat();
        let mut rsync = self
            .rsync(&options, copy)
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot run rsync")?;
        let mut count = 0_usize;
        let mut shown = Vec::new();
        for line in BufReader::new(rsync.stdout.take().context("no pipe")?).split(b'\n') {
            let line = line?;
            count += 1;
            if shown.len() < DIFFERENCES_SHOWN {
                shown.push(printable(&String::from_utf8_lossy(&line)));
            }
        }
        let status = rsync.wait()?;
        ensure!(status.success(), "rsync ended with {status}");
        ensure!(
            count == 0,
            "the copy differs from its source in {count} places, such as: {}",
            shown.join(", ")
        );
        Ok(())
    }

    fn move_to_the_top(&self) -> Result<()> {
        for entry in fs::read_dir(self.verified())? {
            let entry = entry?;
            // The kernel only lets a folder replace one that is empty.
            let flags = if entry.file_name() == LOST_AND_FOUND {
                RenameFlags::empty()
            } else {
                RenameFlags::NOREPLACE
            };
            renameat_with(
                CWD,
                entry.path(),
                CWD,
                self.destination.join(entry.file_name()),
                flags,
            )
            .context(
                "the destination has files already, and they were left alone. Name a new claim",
            )?;
        }
        fs::remove_dir(self.verified())?;
        // This copies nothing but the top folder's own owner, mode and time.
        run(self.rsync(&["--exclude=/*"], &self.destination))?;
        self.flush()
    }

    fn flush(&self) -> Result<()> {
        Ok(syncfs(File::open(&self.destination)?)?)
    }

    fn rsync(&self, options: &[&str], to: &Path) -> Command {
        let mut command = Command::new("rsync");
        command.args([
            "--archive",
            "--hard-links",
            "--acls",
            "--xattrs",
            "--numeric-ids",
        ]);
        // The runtime sets the labels, and --acls copies the rest.
        command.args(["--filter=-x security.selinux", "--filter=-x system.*"]);
        command
            .args(options)
            .arg("--")
            .arg(self.source.join(""))
            .arg(to.join(""));
        command
    }
}

fn run(mut rsync: Command) -> Result<()> {
    let status = rsync.status().context("cannot run rsync")?;
    ensure!(status.success(), "rsync ended with {status}");
    Ok(())
}
