//! Runs a stock tool, with a deadline. Keys reach it through pipes, and never through its arguments or a file.

use std::fs::File;
use std::io::{self, PipeReader, Read, Seek, Write};
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{MemfdFlags, memfd_create};

/// Enough for `mkfs` on a slow disk of many terabytes.
const DEADLINE: Duration = Duration::from_secs(15 * 60);
const POLL: Duration = Duration::from_millis(10);
const MAX_OUTPUT_BYTES: u64 = 64 * 1024;

pub struct Ran {
    program: String,
    pub status: Option<i32>,
    stdout: String,
    stderr: String,
}

pub fn run(program: &str, arguments: &[&str]) -> Result<String> {
    attempt(program, arguments)?.output()
}

pub fn attempt(program: &str, arguments: &[&str]) -> Result<Ran> {
    tracing::debug!(program, ?arguments, "running a tool");
    let stdout = memory_file()?;
    let stderr = memory_file()?;
    let mut child = Command::new(program)
        .args(arguments)
        // The node's udev cannot tell a container when it is done, so the tool would wait for ever.
        .env("DM_DISABLE_UDEV", "1")
        .stdin(Stdio::null())
        .stdout(stdout.try_clone()?)
        .stderr(stderr.try_clone()?)
        .spawn()
        .with_context(|| format!("cannot run {program}"))?;
    let started = Instant::now();
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if started.elapsed() > DEADLINE {
            child.kill()?;
            // The disk stays this thread's for as long as the tool could write to it.
            child.wait()?;
            bail!("{program} did not end in time");
        }
        sleep(POLL);
    };
    Ok(Ran {
        program: program.into(),
        status: status.code(),
        stdout: text_of(stdout)?,
        stderr: text_of(stderr)?,
    })
}

impl Ran {
    /// Fails unless the tool has succeeded.
    pub fn output(self) -> Result<String> {
        ensure!(
            self.status == Some(0),
            "{} failed: {}",
            self.program,
            self.stderr.trim()
        );
        Ok(self.stdout)
    }
}

pub fn memory_file() -> io::Result<File> {
    Ok(memfd_create("cloudtaser", MemfdFlags::CLOEXEC)?.into())
}

/// `content` must fit a pipe's buffer, which has at least 4 KiB.
pub fn pipe_with(content: &[u8]) -> io::Result<PipeReader> {
    let (reader, mut writer) = io::pipe()?;
    writer.write_all(content)?;
    Ok(reader)
}

/// A tool opens it by this path. So no other tool, which another thread starts meanwhile, inherits it.
pub fn path_of(file: &impl AsRawFd) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}

fn text_of(mut file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}
