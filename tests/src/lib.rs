//! Real parts for the demo, the lab and the tests: on loopback, or with a whole node in private namespaces.
//! Our own parts are set up only through the commands that a user would type.

pub mod certificates;
pub mod chaos;
pub mod eu;
pub mod guest;
pub mod kubernetes;
pub mod lab;
pub mod load;
pub mod manual;
pub mod operator;
pub mod postgresql;
pub mod process;
pub mod release;
pub mod s3;
pub mod shell;
pub mod stand_in;
pub mod store;
pub mod system;
pub mod wire;

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

/// Long enough for a loaded two-core machine. It is only reached when something is broken.
pub const PATIENCE: Duration = Duration::from_secs(90);

pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/chart");

/// Repeats `attempt` until it succeeds.
pub fn eventually<T>(what: &str, attempt: impl FnMut() -> Result<T>) -> Result<T> {
    eventually_within(PATIENCE, Duration::from_millis(50), what, attempt)
}

pub fn eventually_within<T>(
    patience: Duration,
    pause: Duration,
    what: &str,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) if started.elapsed() > patience || error.is::<process::Exited>() => {
                bail!("gave up waiting for {what}: {error:#}")
            }
            Err(_) => std::thread::sleep(pause),
        }
    }
}

/// Waits until `holds` is true.
pub fn until(what: &str, mut holds: impl FnMut() -> bool) -> Result<()> {
    eventually(what, || holds().then_some(()).context("it did not happen"))
}

/// A loopback address that stays free across a restart: the host is its own, and the port is below the range that
/// the kernel hands out.
pub fn free_address() -> SocketAddr {
    let random_host = || {
        Ipv4Addr::new(
            127,
            fastrand::u8(1..),
            fastrand::u8(..),
            fastrand::u8(1..255),
        )
    };
    loop {
        // The probe finds whoever listens on every address. It is made on another host, because a child that another
        // thread has just forked holds the probe's socket until its exec.
        let port = fastrand::u16(20000..30000);
        let probe = SocketAddr::from((random_host(), port));
        if TcpListener::bind(probe).is_ok() && UdpSocket::bind(probe).is_ok() {
            return SocketAddr::from((random_host(), port));
        }
    }
}

/// For a program that listens on every address. A port of [`free_address`] may be in use on another host.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(30000..32000).into());
    NEXT.fetch_add(1, Ordering::Relaxed)
}
