//! Living beside a service mesh.

use std::collections::BTreeMap;

/// A mesh takes over outbound traffic before its proxy runs, so an init container could not reach the broker.
/// Each of these annotations lists ports that bypass the proxy.
const OUTBOUND_EXCLUSIONS: [&str; 2] = [
    "traffic.sidecar.istio.io/excludeOutboundPorts",
    LINKERD_EXCLUSIONS,
];
/// Linkerd also takes this from the namespace, and a pod's own replaces it.
const LINKERD_EXCLUSIONS: &str = "config.linkerd.io/skip-outbound-ports";

const CONTAINERS: [&str; 11] = [
    "istio-init",
    "istio-proxy",
    "istio-validation",
    "linkerd-debug",
    "linkerd-init",
    "linkerd-network-validator",
    "linkerd-proxy",
    "consul-connect-inject-init",
    "consul-dataplane",
    "kuma-init",
    "kuma-sidecar",
];

pub fn owns(container: &str) -> bool {
    CONTAINERS.contains(&container)
}

/// The list with `port` in it.
fn with_port(ports: Option<&String>, port: u16) -> String {
    match ports
        .map(|ports| ports.trim().trim_end_matches(','))
        .filter(|ports| !ports.is_empty())
    {
        Some(ports)
            if ports
                .split(',')
                .any(|listed| listed.trim().parse() == Ok(port)) =>
        {
            ports.into()
        }
        Some(ports) => format!("{ports},{port}"),
        None => port.to_string(),
    }
}

/// The exclusions that a pod is to have.
pub fn exclusions(
    pod: &BTreeMap<String, String>,
    namespace: &BTreeMap<String, String>,
    port: u16,
) -> [(&'static str, String); 2] {
    OUTBOUND_EXCLUSIONS.map(|key| {
        let inherited = namespace.get(key).filter(|_| key == LINKERD_EXCLUSIONS);
        (key, with_port(pod.get(key).or(inherited), port))
    })
}
