//! The cluster reaches the relay and nothing behind it, and the chart's policy allows all that the operator does.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use cloudtaser_rig::lab::{DNS_ADDRESS, PORT_ADDRESS, RELAY_ADDRESS, STORE_ADDRESS};
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_served_pod_has_no_route_to_the_store_or_the_port() {
    let team = team!();
    let probe = format!(
        "for host in {RELAY_ADDRESS} {PORT_ADDRESS} {STORE_ADDRESS}; do ping -c1 -W2 $host >/dev/null && echo $host; done; \
         nc -w2 {STORE_ADDRESS} 8200 </dev/null && echo store; {PROVE}"
    );
    let pod = team.complete(&team.pod_of(json!([script("app", &probe)])));
    let log = team.output(&pod, "app");
    let reached: String = log
        .split_inclusive('\n')
        .filter(|line| !line.starts_with("nc:"))
        .collect();
    assert_eq!(reached, format!("{RELAY_ADDRESS}\n{}", team.proof()));
}

/// A connection to or from the operator, as a policy sees it: after the Service's address was replaced.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Flow {
    direction: &'static str,
    protocol: String,
    peer: Ipv4Addr,
    port: u16,
}

/// The node enforces no policy, so the rendered one is applied here to the connections that the kernel tracked.
#[test]
fn the_policy_allows_every_connection_that_the_operator_makes_or_takes() {
    let team = team!(alone);
    // Pods of earlier tests may still be within their grace period, and connect to the new broker too.
    let mut wrappers = addresses_in_enrolled_namespaces(&team);
    // A new pod has a new address, so each connection of its life is still tracked.
    team.sh(&format!("kubectl rollout restart {OPERATOR}"));
    team.wait_for_operator();
    let app = json!({ "name": "app", "image": "lab/busybox:1", "args": ["sh", "-c", "echo started; exec sleep inf"] });
    team.create(&merged(
        team.pod_of(json!([app])),
        json!({ "metadata": { "name": "served" } }),
    ));
    team.wait_for_log("served -c app", "started");
    wrappers.extend(addresses_in_enrolled_namespaces(&team));
    let address_of = |name: &str| -> Ipv4Addr {
        let query = format!(
            "kubectl -n cloudtaser-system get pods -l app.kubernetes.io/name={name} -o jsonpath={{.items[0].status.podIP}}"
        );
        team.sh(&query).parse().unwrap()
    };
    let operator = address_of("cloudtaser-operator");
    let node_service = address_of("cloudtaser-node");
    let tracked = team
        .lab
        .node()
        .unwrap()
        .run("cat /proc/net/nf_conntrack")
        .unwrap();
    let flows: BTreeSet<_> = tracked
        .lines()
        .filter_map(|line| flow(line, operator))
        .collect();

    let policy = team.sh(
        "kubectl -n cloudtaser-system get networkpolicy cloudtaser-operator -o jsonpath={.spec}",
    );
    let policy: Value = serde_json::from_str(&policy).unwrap();
    assert_has!(
        team.sh(
            "kubectl -n cloudtaser-system get pods -l app.kubernetes.io/name=cloudtaser-operator"
        ),
        "Running"
    );
    assert_eq!(
        policy["podSelector"]["matchLabels"],
        json!({ "app.kubernetes.io/name": "cloudtaser-operator" })
    );
    let allows = |flow: &Flow| {
        let fits = |peer: &Value| match peer["ipBlock"]["cidr"].as_str() {
            Some(block) => block == format!("{}/32", flow.peer),
            None if flow.peer == node_service => {
                *peer
                    == json!({ "podSelector": { "matchLabels": { "app.kubernetes.io/name": "cloudtaser-node" } } })
            }
            None => {
                wrappers.contains(&flow.peer)
                    && *peer
                        == json!({ "namespaceSelector": { "matchLabels": { "cloudtaser.io/inject": "true" } } })
            }
        };
        policy[flow.direction]
            .as_array()
            .unwrap()
            .iter()
            .any(|rule| {
                let peers = rule[if flow.direction == "egress" {
                    "to"
                } else {
                    "from"
                }]
                .as_array();
                rule["ports"]
                    .as_array()
                    .unwrap()
                    .contains(&json!({ "protocol": flow.protocol, "port": flow.port }))
                    && peers.is_none_or(|peers| peers.iter().any(fits))
            })
    };
    assert_eq!(flows.iter().find(|flow| !allows(flow)), None);
    let kinds: BTreeSet<_> = flows
        .iter()
        .map(|flow| format!("{} {} {}", flow.direction, flow.protocol, flow.port))
        .collect();
    let expected = [
        "egress TCP 6443",
        "egress TCP 7846",
        "egress UDP 443",
        "ingress TCP 7843",
        "ingress TCP 9443",
    ];
    assert_eq!(
        Vec::from_iter(kinds),
        expected,
        "API server, node service, relay, broker, webhook"
    );

    let made_up = |direction, peer: &str, port| Flow {
        direction,
        protocol: "TCP".into(),
        peer: peer.parse().unwrap(),
        port,
    };
    assert!(allows(&made_up("egress", DNS_ADDRESS, 53)));
    assert!(
        !allows(&made_up("egress", STORE_ADDRESS, 8200))
            && !allows(&made_up("ingress", RELAY_ADDRESS, 7843))
    );
}

fn addresses_in_enrolled_namespaces(team: &Team) -> BTreeSet<Ipv4Addr> {
    let enrolled = team.sh("kubectl get namespaces -l cloudtaser.io/inject=true -o name");
    let pods: Value = serde_json::from_str(&team.sh("kubectl get pods -A -o json")).unwrap();
    let mut addresses = BTreeSet::new();
    for pod in pods["items"].as_array().unwrap() {
        let namespace = format!(
            "namespace/{}",
            pod["metadata"]["namespace"].as_str().unwrap()
        );
        if enrolled.lines().any(|line| line == namespace)
            && let Some(address) = pod["status"]["podIP"].as_str()
        {
            addresses.insert(address.parse().unwrap());
        }
    }
    addresses
}

/// A line has the first packet's addresses and ports, and then those of the reply.
fn flow(line: &str, operator: Ipv4Addr) -> Option<Flow> {
    let field = |name: &str, nth: usize| {
        line.split(' ')
            .filter_map(|word| word.strip_prefix(name))
            .nth(nth)
    };
    let (client, server): (Ipv4Addr, Ipv4Addr) = (
        field("src=", 0)?.parse().ok()?,
        field("src=", 1)?.parse().ok()?,
    );
    let (direction, peer) = [(client, ("egress", server)), (server, ("ingress", client))]
        .into_iter()
        .find(|(end, _)| *end == operator)?
        .1;
    Some(Flow {
        direction,
        protocol: line.split_whitespace().nth(2)?.to_uppercase(),
        peer,
        port: field("sport=", 1)?.parse().ok()?,
    })
}
