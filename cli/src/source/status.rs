//! `source status`. It shows what the running Port sees, so it needs no token and works while the store is away.

use anyhow::{Result, ensure};
use cloudtaser_host::output::{ago, counted, say_json, say_table, sudo};
use cloudtaser_host::service::PORT;
use cloudtaser_host::{note, say};
use cloudtaser_port_config::status::{self, PortStatus, Report};
use cloudtaser_protocol::text::printable;
use jiff::Timestamp;
use serde::Serialize;

use super::Host;
use super::unit::Unit;

#[derive(Serialize)]
struct Status {
    ok: bool,
    faults: Vec<String>,
    line: Option<String>,
    version: Option<String>,
    unit: Option<Unit>,
    #[serde(flatten)]
    port: PortStatus,
}

pub async fn run(host: &Host, json: bool) -> Result<()> {
    let unit = if host.has_service() {
        Some(Unit::ask(PORT.unit()).await)
    } else {
        None
    };
    let unit = unit.and_then(|unit| unit.inspect_err(|error| note!("{error:#}")).ok());
    let status = match running(host, unit.as_ref())? {
        Ok(Report {
            faults,
            line,
            version,
            details,
            ..
        }) => Status {
            ok: faults.is_empty(),
            faults,
            line: Some(line),
            version: Some(version),
            unit,
            port: details,
        },
        Err(fault) => Status {
            ok: false,
            faults: vec![fault],
            line: None,
            version: None,
            unit,
            port: PortStatus::default(),
        },
    };
    if json {
        say_json(&status)?
    } else {
        show(&status)
    }
    ensure!(
        status.ok,
        "{}",
        Vec::from_iter(status.faults.iter().map(|fault| printable(fault))).join("\n  ")
    );
    Ok(())
}

/// The Port's report, or why there is none to believe.
fn running(host: &Host, unit: Option<&Unit>) -> Result<Result<Report, String>> {
    let log = format!("{}journalctl -u {} -n 20", sudo(), PORT.name);
    Ok(
        match (
            Report::read(&status::file(&host.config))?,
            unit.filter(|unit| unit.main_pid == 0),
        ) {
            (_, Some(unit)) if unit.active_state == "inactive" => Err(format!(
                "the Port is stopped. Run: {}systemctl start {}",
                sudo(),
                PORT.name
            )),
            (_, Some(_)) => Err(format!("the Port does not stay up. See why: {log}")),
            (Some(report), None) if report.is_fresh() => Ok(report),
            (Some(report), None) => Err(format!(
                "the Port is frozen or was killed: it last reported {}. Restart it",
                ago(report.time, Timestamp::now())
            )),
            (None, None) if unit.is_some() => {
                Err(format!("the Port has not reported yet. See: {log}"))
            }
            (None, None) => Err(format!(
                "no Port is running here. Run: cloudtaser-port run{}",
                host.config_option()
            )),
        },
    )
}

fn show(status: &Status) {
    let state = |connected| {
        if connected {
            "connected"
        } else {
            "NOT connected"
        }
        .to_owned()
    };
    let clock = |ahead: Option<i64>| {
        ahead
            .map(|ahead| format!("{ahead:+} s"))
            .unwrap_or_default()
    };
    let mut rows = Vec::from_iter(status.unit.iter().map(|unit| {
        let Unit {
            name,
            active_state,
            sub_state,
            unit_file_state,
            restarts,
            ..
        } = unit;
        let state = format!(
            "{active_state} ({sub_state}), {unit_file_state}, {}",
            counted(*restarts as usize, "restart")
        );
        ["unit".into(), name.clone(), state, String::new()]
    }));
    let port = &status.port;
    rows.extend(port.key.zip(status.version.as_ref()).map(|(key, version)| {
        [
            "Port".into(),
            key.fingerprint(),
            format!("version {version}"),
            String::new(),
        ]
    }));
    rows.extend(port.store.iter().map(|store| {
        let state = if store.ok { "ok" } else { "NOT usable" };
        [
            "store".into(),
            store.address.clone(),
            state.into(),
            clock(store.clock_skew_seconds),
        ]
    }));
    rows.extend(port.relays.iter().map(|it| {
        [
            "relay".into(),
            it.address.to_string(),
            it.carrier
                .as_ref()
                .map_or(state(it.connected), |by| format!("connected by {by}")),
            String::new(),
        ]
    }));
    rows.extend(port.clusters.iter().map(|it| {
        [
            "cluster".into(),
            it.name.to_string(),
            if it.suspended {
                "suspended".into()
            } else {
                state(it.connected)
            },
            clock(it.clock_skew_seconds),
        ]
    }));
    if !rows.is_empty() {
        say_table(["PART", "NAME", "STATE", "CLOCK SKEW"], rows);
    }
    if let Some(line) = status.line.as_ref().filter(|_| status.ok) {
        say!("\n{line}");
    }
}
