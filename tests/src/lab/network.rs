//! Four hosts, each a network namespace. Only the node forwards, so the cluster has no route to the EU host.
//!
//! ```text
//! node ---- relay ---- eu
//!   '------ desk -----'      (the workstation)
//! ```

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::thread;

use anyhow::{Result, anyhow};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::shell::Shell;

pub const EU: &str = "eu";
pub const RELAY: &str = "relay";
pub const WORKSTATION: &str = "desk";

pub const NODE_ADDRESS: &str = "10.88.0.1";
/// Where NodeLocal DNSCache would be.
pub const DNS_ADDRESS: &str = "169.254.20.10";
pub const RELAY_ADDRESS: &str = "10.90.0.2";
/// The EU host's two addresses: towards the relay, and towards the workstation.
pub const PORT_ADDRESS: &str = "10.91.0.2";
pub const STORE_ADDRESS: &str = "10.92.0.2";
/// The workstation's two: towards the node, and towards the EU host.
pub const WORKSTATION_ADDRESS: &str = "10.94.0.2";
pub const WORKSTATION_EU_ADDRESS: &str = "10.92.0.1";

pub fn set_up(node: &Shell) -> Result<()> {
    node.run(&format!(
        "set -e
        ip link set lo up
        ip address add {DNS_ADDRESS}/32 dev lo
        # Without an address of its own, a bridge takes one of a pod's, and the others are cut off when that pod goes.
        ip link add cni0 address 02:00:0a:58:00:01 type bridge
        ip address add {NODE_ADDRESS}/16 dev cni0
        ip link set cni0 up
        ip route add default dev cni0
        echo 1 > /proc/sys/net/ipv4/ip_forward
        ip netns attach node $$
        for host in {EU} {RELAY} {WORKSTATION}; do
          ip netns add $host
          ip -n $host link set lo up
          nsenter --net=/run/netns/$host sh -c 'echo 0 > /proc/sys/net/ipv4/ip_forward'
        done
        cable() {{
          ip -n $1 link add to-$3 type veth peer name to-$1 netns $3
          ip -n $1 address add $2/24 dev to-$3 && ip -n $1 link set to-$3 up
          ip -n $3 address add $4/24 dev to-$1 && ip -n $3 link set to-$1 up
        }}
        cable node 10.90.0.1 {RELAY} {RELAY_ADDRESS}
        cable {RELAY} 10.91.0.1 {EU} {PORT_ADDRESS}
        cable {WORKSTATION} {WORKSTATION_EU_ADDRESS} {EU} {STORE_ADDRESS}
        cable node 10.94.0.1 {WORKSTATION} {WORKSTATION_ADDRESS}
        ip -n {RELAY} route add 10.88.0.0/16 via 10.90.0.1
        ip -n {EU} route add {RELAY_ADDRESS} via 10.91.0.1
        ip -n {WORKSTATION} route add default via 10.94.0.1"
    ))
    .map(drop)
}

/// For direct mode, by way of the workstation. The store then also reaches the API server.
pub fn route_to_the_store(node: &Shell, is_open: bool) -> Result<()> {
    node.run(&format!(
        "set -e
        ip route replace 10.92.0.0/24 via {WORKSTATION_ADDRESS}
        ip -n {EU} route replace 10.88.0.0/15 via {WORKSTATION_EU_ADDRESS}
        ip -n {EU} route replace 10.94.0.0/24 via {WORKSTATION_EU_ADDRESS}
        nsenter --net=/run/netns/{WORKSTATION} sh -c 'echo {} > /proc/sys/net/ipv4/ip_forward'",
        u8::from(is_open)
    ))
    .map(drop)
}

pub fn enter(namespace: &Path) -> Result<()> {
    Ok(move_into_link_name_space(
        File::open(namespace)?.as_fd(),
        Some(LinkNameSpaceType::Network),
    )?)
}

/// Runs `work` on another host. Its sockets, threads and processes stay there.
pub fn on<T: Send>(host: &str, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let there = || {
        enter(&Path::new("/run/netns").join(host))?;
        work()
    };
    thread::scope(|scope| scope.spawn(there).join())
        .map_err(|_| anyhow!("the work on {host} panicked"))?
}
