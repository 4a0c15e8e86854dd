//! The kubelet's credential provider, which passes its request to the node service and the response back. It is a job of
//! the wrapper because that runs on any host.
//!
//! If it fails, the kubelet logs that and pulls with whatever other credentials it has.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use cloudtaser_protocol::node::{FIRST_BYTE_TIMEOUT, MAX_PROVIDER_MESSAGE_BYTES, PULL_TIMEOUT};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::failure::Failure;

pub fn run(socket: &str) -> Result<(), Failure> {
    pass_on(socket).map_err(|error| {
        Failure::with_next_step(
            format!("the node service does not answer at {socket}: {error}"),
            "See: cloudtaser-cli target validate",
        )
    })
}

fn pass_on(socket: &str) -> io::Result<()> {
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let mut request = Vec::new();
    io::stdin()
        .take(MAX_PROVIDER_MESSAGE_BYTES)
        .read_to_end(&mut request)?;
    let mut service = connect_at_once(socket)?;
    service.set_write_timeout(Some(FIRST_BYTE_TIMEOUT))?;
    service.write_all(&request)?;
    service.shutdown(Shutdown::Write)?;

    let mut response = vec![0];
    service.set_read_timeout(Some(FIRST_BYTE_TIMEOUT))?;
    service.read_exact(&mut response)?;
    service.set_read_timeout(Some(PULL_TIMEOUT))?;
    service
        .take(MAX_PROVIDER_MESSAGE_BYTES)
        .read_to_end(&mut response)?;
    io::stdout().write_all(&response)?;
    io::stdout().flush()
}

/// A blocking `connect` would wait for as long as a service that hangs has its queue full.
fn connect_at_once(path: &str) -> io::Result<UnixStream> {
    let socket = socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::NONBLOCK,
        None,
    )?;
    connect(&socket, &SocketAddrUnix::new(path)?)?;
    let stream = UnixStream::from(socket);
    stream.set_nonblocking(false)?;
    Ok(stream)
}
