use std::alloc::System;
use std::net::{Ipv4Addr, TcpStream};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use cloudtaser_host::{daemon, logging, stamp};
use cloudtaser_s3_proxy::rewrite::{self, Job};
use cloudtaser_s3_proxy::server;
use zeroizing_alloc::ZeroAlloc;

/// Keys and content pass through buffers of the HTTP and TLS libraries, which do not wipe them.
#[global_allocator]
static WIPE_ON_FREE: ZeroAlloc<System> = ZeroAlloc(System);

/// Encrypts S3 objects with keys that stay in the EU. In a pod, admission sets the options from the annotations.
#[derive(Parser)]
#[command(version = stamp::version())]
struct Options {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Answer S3 clients
    Serve(Box<server::Arguments>),
    /// Encrypt the objects of a bucket that are not encrypted yet
    Encrypt(Box<rewrite::Arguments>),
    /// Write each object anew that is under an older Transit key, or an older version of it
    Rekey(Box<rewrite::Arguments>),
    /// Succeed once the proxy listens, which it does when it has its keys
    #[command(hide = true)]
    Probe { port: u16 },
}

fn main() -> ExitCode {
    daemon::main("cloudtaser-s3-proxy", run(Options::parse().command))
}

async fn run(command: Command) -> Result<()> {
    logging::start();
    match command {
        Command::Serve(arguments) => server::run(*arguments).await,
        Command::Encrypt(arguments) => rewrite::run(Job::Encrypt, *arguments).await,
        Command::Rekey(arguments) => rewrite::run(Job::Rekey, *arguments).await,
        Command::Probe { port } => TcpStream::connect((Ipv4Addr::LOCALHOST, port))
            .map(drop)
            .context("the S3 proxy does not listen yet. See its log"),
    }
}
