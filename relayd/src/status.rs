//! What a running relay reports, and `status` shows.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, bail, ensure};
use cloudtaser_host::output::{ago, counted, say_json, say_table};
use cloudtaser_host::say;
use cloudtaser_host::service::RELAY;
use cloudtaser_protocol::{Label, PublicKey};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::config::ConfigDir;
use crate::switchboard::Switchboard;

type Report = cloudtaser_host::report::Report<RelayStatus>;

#[derive(Serialize, Deserialize)]
pub struct RelayStatus {
    key: PublicKey,
    listen: SocketAddr,
    tenants: Vec<TenantStatus>,
    /// Connections that were turned away before their hello, at a limit.
    #[serde(default)]
    refused_strangers: u64,
}

#[derive(Serialize, Deserialize)]
pub struct TenantStatus {
    pub name: Label,
    pub ports: Vec<PortStatus>,
    pub clusters: Vec<ClusterStatus>,
    pub streams: u64,
    #[serde(default)]
    pub open_streams: u32,
    #[serde(default)]
    pub refused_streams: u64,
    pub bytes_to_ports: u64,
    pub bytes_to_clusters: u64,
}

#[derive(Serialize, Deserialize)]
pub struct PortStatus {
    pub key: PublicKey,
    pub connected: bool,
    pub from: Option<IpAddr>,
    pub carrier: Option<String>,
}

/// A relay never learns which name a Port accepted for a cluster.
#[derive(Serialize, Deserialize)]
pub struct ClusterStatus {
    pub fingerprint: String,
    /// One address for each of its brokers.
    pub from: Vec<IpAddr>,
    /// In the same order.
    #[serde(default)]
    pub carriers: Vec<String>,
}

/// A tenant's Port being away is that tenant's fault, and not the relay's.
pub fn report(key: PublicKey, listen: SocketAddr, switchboard: &Switchboard) -> Report {
    let (tenants, refused_strangers) = (switchboard.status(), switchboard.refused_strangers());
    let ports = || tenants.iter().flat_map(|tenant| &tenant.ports);
    let connected = ports().filter(|port| port.connected).count();
    let clusters = counted(
        tenants.iter().map(|tenant| tenant.clusters.len()).sum(),
        "cluster",
    );
    let summary = match tenants.len() {
        0 => format!(
            "{listen}; no tenant yet. `cloudtaser-cli source bootstrap` prints the command that adds one"
        ),
        count => {
            format!(
                "{listen}; {}; {connected}/{} Ports; {clusters}",
                counted(count, "tenant"),
                ports().count()
            )
        }
    };
    Report::new(
        &summary,
        connected > 0,
        switchboard.file_faults.lock().clone(),
        RelayStatus {
            key,
            listen,
            tenants,
            refused_strangers,
        },
    )
}

pub fn show(dir: &ConfigDir, json: bool) -> Result<()> {
    let report = match running(dir) {
        Ok(report) => report,
        Err(fault) if json => {
            return say_json(&json!({ "ok": false, "faults": [format!("{fault:#}")] }))
                .and(Err(fault));
        }
        Err(fault) => return Err(fault),
    };
    let Report {
        details:
            RelayStatus {
                key,
                listen,
                tenants,
                refused_strangers,
            },
        faults,
        line,
        version,
        ..
    } = &report;
    if json {
        say_json(&json!({
            "ok": faults.is_empty(), "faults": faults, "line": line, "version": version,
            "key": key, "listen": listen, "tenants": tenants, "refused_strangers": refused_strangers,
        }))?;
    } else {
        say!("{line}\nversion {version}, key {key}");
        show_tables(tenants);
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

/// The keys of each tenant of the running relay, if there is one.
pub fn admitted(dir: &ConfigDir) -> BTreeMap<Label, Vec<PublicKey>> {
    let tenants = running(dir)
        .map(|report| report.details.tenants)
        .unwrap_or_default();
    let keys_of = |tenant: TenantStatus| {
        (
            tenant.name,
            tenant.ports.iter().map(|port| port.key).collect(),
        )
    };
    tenants.into_iter().map(keys_of).collect()
}

fn running(dir: &ConfigDir) -> Result<Report> {
    match (Report::read(&RELAY.status_file(&dir.0))?, dir.served_by()) {
        (Some(report), Some(_)) if report.is_fresh() => Ok(report),
        (Some(report), Some(_)) => {
            bail!(
                "the relay is frozen: it last reported {}. Restart it",
                ago(report.time, Timestamp::now())
            )
        }
        (None, Some(_)) => bail!("the relay runs, but has not reported. Its log says why"),
        (_, None) => bail!(
            "no relay is running here. Start it with: {}",
            dir.start_command()
        ),
    }
}

fn show_tables(tenants: &[TenantStatus]) {
    if tenants.is_empty() {
        return;
    }
    say!();
    let traffic = tenants.iter().map(|it| {
        let [streams, to_ports, to_clusters] =
            [it.streams, it.bytes_to_ports, it.bytes_to_clusters].map(|n| n.to_string());
        [it.name.to_string(), streams, to_ports, to_clusters]
    });
    say_table(
        ["TENANT", "STREAMS", "BYTES TO PORTS", "BYTES TO CLUSTERS"],
        traffic,
    );
    say!();
    let origin = |(from, carrier): (&IpAddr, &String)| format!("{from} by {carrier}");
    let peers = tenants.iter().flat_map(|tenant| {
        let ports = tenant.ports.iter().map(|port| {
            (
                "Port",
                port.key.fingerprint(),
                port.from
                    .iter()
                    .zip(&port.carrier)
                    .map(origin)
                    .next()
                    .unwrap_or("not connected".into()),
            )
        });
        let clusters = tenant.clusters.iter().map(|cluster| {
            (
                "cluster",
                cluster.fingerprint.clone(),
                Vec::from_iter(cluster.from.iter().zip(&cluster.carriers).map(origin)).join(", "),
            )
        });
        ports
            .chain(clusters)
            .map(|(peer, key, from)| [tenant.name.to_string(), peer.into(), key, from])
    });
    say_table(["TENANT", "PEER", "FINGERPRINT", "FROM"], peers);
}
