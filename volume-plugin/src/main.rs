//! The volume plugin mounts a shielded claim for a pod. It runs beside the node service, as a CSI node plugin.
//!
//! `server` answers the kubelet. `publish` takes a disk from attached to mounted, `release` takes it back, and `upkeep`
//! grows it. They keep no state: `holds`, `disk` and `mounts` read it from the kernel, so the plugin can die at any point.
//! `luks` and `filesystem` run the stock tools, and `leftovers` tidies up after the kubelet. `copy` is apart from all that,
//! and runs in a pod of `target shield-copy`.

mod copy;
mod disk;
mod filesystem;
mod header;
mod holds;
mod leftovers;
mod luks;
mod mounts;
mod node;
mod publish;
mod release;
mod request;
mod server;
mod tool;
mod upkeep;

use std::alloc::System;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use clap::Parser;
use cloudtaser_client::{Client, Config};
use cloudtaser_host::{daemon, logging, stamp};
use cloudtaser_protocol::wire::vouch_request::Asker;
use zeroizing_alloc::ZeroAlloc;

use crate::node::Node;

/// Keys pass through buffers of the TLS library, which does not wipe them.
#[global_allocator]
static WIPE_ON_FREE: ZeroAlloc<System> = ZeroAlloc(System);

/// Encrypts the disks of shielded claims on their node.
#[derive(Parser)]
#[command(version = stamp::version())]
enum Command {
    /// Answer the kubelet
    Serve(Options),
    /// Copy a claim's files into a new one
    Copy(copy::Folders),
    /// Compare the two, and move the copy into its place
    Verify(copy::Folders),
}

#[derive(clap::Args)]
struct Options {
    #[arg(long, value_name = "HOST:PORT")]
    broker: String,
    /// The cluster's public key
    #[arg(long, value_name = "FILE")]
    cluster_key_file: PathBuf,
    /// This pod's token, with the audience cloudtaser
    #[arg(long, value_name = "FILE")]
    token_file: PathBuf,
    /// This container's name in its pod
    #[arg(long, value_name = "NAME")]
    container: String,
    /// The kubelet's --root-dir, mounted at the same path
    #[arg(long, value_name = "DIR")]
    kubelet_folder: PathBuf,
}

fn main() -> ExitCode {
    let command = Command::parse();
    daemon::main("cloudtaser-volume-plugin", async {
        match command {
            Command::Serve(options) => serve(options).await,
            Command::Copy(folders) => copy::copy(&folders),
            Command::Verify(folders) => copy::verify(&folders),
        }
    })
}

async fn serve(options: Options) -> Result<()> {
    logging::start();
    let mut stop_requested = std::pin::pin!(daemon::stop_requested()?);
    let config = Config {
        broker: options.broker,
        cluster_key_file: options.cluster_key_file,
        token_file: options.token_file,
        container: options.container,
        asker: Asker::Container,
        role: None,
        store_address: String::new(),
    };
    let node = Arc::new(Node::new(Client::new(config, None), options.kubelet_folder));
    let socket = tokio::select! {
        socket = server::Socket::take_over(&node.kubelet_folder) => socket?,
        () = &mut stop_requested => return Ok(()),
    };
    tracing::info!("the volume plugin has started");
    tokio::select! {
        () = server::serve(&socket, &node) => {}
        () = upkeep::run(&node) => {}
        () = stop_requested => {}
    }
    socket.deregister();
    node.finish_work().await;
    // A thread may still be at a disk, so the next plugin has to wait until this process has ended.
    std::mem::forget(socket);
    Ok(())
}
