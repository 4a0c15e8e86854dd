//! Timing a start, from the launch until the app has shown its secret.

use std::io::{self, BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use cloudtaser_protocol::launch::RETRYING;
use cloudtaser_rig::PATIENCE;
use rustix::process::{Pid, Signal, kill_process};

/// What a static app prints once it has its secret.
pub const VALUE: &str = "delivered";

#[derive(Clone, Copy, PartialEq)]
pub enum App {
    /// It shows its secret and ends.
    Brief,
    /// It stays until it is stopped, or until the benchmark has gone.
    Lasting,
}

/// A command whose app has its secret.
pub struct Started {
    pub launched_at: Instant,
    pub took: Duration,
    child: Child,
}

impl Started {
    pub fn by(mut command: Command) -> Result<Self> {
        // Unlike a pipe, a socket can have a deadline.
        let (output, its_end) = UnixStream::pair()?;
        output.set_read_timeout(Some(PATIENCE))?;
        command
            .stdin(Stdio::piped())
            .stdout(OwnedFd::from(its_end))
            .stderr(Stdio::piped());
        let launched_at = Instant::now();
        let (mut child, program) = (command.spawn()?, command.get_program().to_owned());
        drop(command);
        // `bao agent` prints a banner first.
        if !BufReader::new(output)
            .lines()
            .map_while(Result::ok)
            .any(|line| line == VALUE)
        {
            child.kill()?;
            let ended = child.wait_with_output()?;
            bail!(
                "{program:?} ended with {}: {}",
                ended.status,
                String::from_utf8_lossy(&ended.stderr)
            );
        }
        Ok(Self {
            took: launched_at.elapsed(),
            launched_at,
            child,
        })
    }

    pub fn milliseconds(&self) -> f64 {
        milliseconds(self.took)
    }

    /// Whether it was a wrapper that had to ask more than once. It waits for the app to end.
    pub fn has_retried(&mut self) -> bool {
        self.child
            .stderr
            .take()
            .and_then(|log| io::read_to_string(log).ok())
            .is_some_and(|log| log.contains(RETRYING))
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        _ = kill_process(self.pid(), Signal::TERM);
        _ = self.child.wait();
    }
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

pub struct Crowd {
    pub started: Vec<Started>,
    pub failures: Vec<anyhow::Error>,
}

impl Crowd {
    /// Each is launched by a thread of its own, and those all begin together.
    pub fn launch(commands: Vec<Command>) -> Self {
        let (barrier, mut crowd) = (
            &Barrier::new(commands.len()),
            Self {
                started: Vec::new(),
                failures: Vec::new(),
            },
        );
        thread::scope(|scope| {
            let launch = |command| {
                scope.spawn(move || {
                    barrier.wait();
                    Started::by(command)
                })
            };
            for thread in Vec::from_iter(commands.into_iter().map(launch)) {
                match thread.join().ok().context("a thread panicked").flatten() {
                    Ok(started) => crowd.started.push(started),
                    Err(failure) => crowd.failures.push(failure),
                }
            }
        });
        crowd
    }

    pub fn whole(mut self) -> Result<Self> {
        self.failures.pop().map_or(Ok(self), Err)
    }

    /// From the first launch until the last app had its secret.
    pub fn seconds(&self) -> f64 {
        let first = self.started.iter().map(|start| start.launched_at).min();
        let last = self
            .started
            .iter()
            .map(|start| start.launched_at + start.took)
            .max();
        first
            .zip(last)
            .map_or(f64::NAN, |(first, last)| (last - first).as_secs_f64())
    }
}

/// Takes turns, and alternates who goes first, so that neither gains from what the machine does meanwhile.
pub fn interleaved<T>(
    rounds: usize,
    mut ours: impl FnMut() -> Result<T>,
    mut theirs: impl FnMut() -> Result<T>,
) -> Result<(Vec<T>, Vec<T>)> {
    let (mut our_samples, mut their_samples) = (Vec::new(), Vec::new());
    for round in 0..rounds {
        for is_ours in [round % 2 == 0, round % 2 == 1] {
            if is_ours {
                our_samples.push(ours()?)
            } else {
                their_samples.push(theirs()?)
            }
        }
    }
    Ok((our_samples, their_samples))
}
