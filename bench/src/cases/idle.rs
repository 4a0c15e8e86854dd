//! The installation that the manual sizes: what it costs while nothing changes, and what the loss of a Port does to it.

use std::collections::BTreeMap;
use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cloudtaser_host::note;
use cloudtaser_rig::eu::RelayHost;
use cloudtaser_rig::eventually;
use cloudtaser_rig::operator::Operator;
use cloudtaser_rig::process::Daemon;
use serde_json::json;

use super::megabytes;
use crate::cluster::{Cluster, NAMESPACE, several_at_once};
use crate::report::Figure;
use crate::simulated::{Event, Process, Workload};
use crate::site::{Distance, Site};

const PORTS: usize = 5;
const RELAYS: usize = 5;
const CLUSTERS: usize = 100;
/// Each has a path of its own.
const WORKLOADS: usize = 10_000;
const REPLICAS: usize = 10;
const WATCHERS: usize = WORKLOADS * REPLICAS;
const WORKLOADS_IN_A_PROCESS: usize = 1250;
const ROLE: &str = "idle";
/// A Port logs in once in this time for each workload.
const WINDOW: Duration = Duration::from_secs(300);
/// Until every watcher's first poll, and with it its first login, is over.
const WARM_UP: Duration = Duration::from_secs(30);
/// These are spread over the window.
const CHANGES: u32 = 100;
const LONGEST_WAIT_FOR_A_CHANGE: Duration = Duration::from_secs(120);
const LONGEST_WAIT_AT_THE_START: Duration = Duration::from_secs(3600);
const LONGEST_WAIT_AFTER_A_LOSS: Duration = Duration::from_secs(900);
/// A Port that refuses a watch, or a link that is dead, has shown within this time.
const CALM: Duration = Duration::from_secs(15);

/// What the simulated wrappers have told so far.
struct Watchers {
    events: Receiver<(Instant, Event)>,
    watching: usize,
    last_event: Instant,
    heard: Vec<(usize, Instant)>,
    /// By reason.
    faults: BTreeMap<String, usize>,
}

pub fn measure(cluster: &Cluster) -> Result<Vec<Figure>> {
    let site = Site::start(cluster, Distance::Loopback)?;
    let folder = tempfile::tempdir_in(&cluster.folder)?;
    let other_relays = add_relays(&site, folder.path())?;
    let relays = Vec::from_iter(other_relays.iter().chain([&site.relay]));
    let add_port = |number: usize| {
        site.eu
            .add_port(&folder.path().join(format!("port-{number}")), &relays)?
            .start_port()
    };
    let other_ports = (1..PORTS).map(add_port).collect::<Result<Vec<_>>>()?;
    note!("Linking {CLUSTERS} clusters…");
    let operators = (0..CLUSTERS)
        .map(|number| add_cluster(&site, number))
        .collect::<Result<Vec<_>>>()?;
    wait_for_ports(&operators, PORTS)?;

    note!("Starting {WATCHERS} watchers…");
    let (sender, events) = mpsc::sync_channel(WATCHERS);
    let mut watchers = Watchers::new(events);
    let mut processes = Vec::new();
    for (number, workloads) in make_workloads(&site, &operators)?
        .chunks(WORKLOADS_IN_A_PROCESS)
        .enumerate()
    {
        processes.push(Process::start(
            workloads,
            &folder.path().join(format!("{number}.json")),
            sender.clone(),
        )?);
    }
    let missing = watchers.wait_for_all(LONGEST_WAIT_AT_THE_START);
    ensure!(missing == 0, "{missing} did not come to watch");
    watchers.listen_for(WARM_UP);

    note!("Counting the store's requests for {} s…", WINDOW.as_secs());
    let parts: [(&str, Vec<&Daemon>); 4] = [
        ("the store", vec![&site.store.daemon]),
        ("a Port", other_ports.iter().chain([&site.port]).collect()),
        (
            "a relay",
            relays.iter().map(|relay| &relay.daemon).collect(),
        ),
        (
            "an operator",
            operators.iter().map(|operator| &operator.daemon).collect(),
        ),
    ];
    let mut figures = measure_at_rest(&site, &parts, &mut watchers)?;
    // They took most of an hour, and the steps below can still fail.
    note!("At rest: {}", serde_json::to_string(&figures)?);

    note!("Adding a Port, and killing another…");
    let spare = add_port(PORTS)?;
    wait_for_ports(&operators, PORTS + 1)
        .with_context(|| format!("the new Port has logged:\n{}", spare.log()))?;
    processes.iter().try_for_each(Process::yield_the_cores)?;
    let killed = Instant::now();
    site.port.kill();
    watchers.listen_for(CALM);
    let missing = watchers.wait_for_all(LONGEST_WAIT_AFTER_A_LOSS);
    let seconds = (watchers.last_event - killed).as_secs_f64();
    figures.extend([
        Figure::new("The wait for the watches of a lost Port", "s", &[seconds]),
        Figure::new(
            "Those that were not back by then",
            "watches",
            &[missing as f64],
        )
        .at_most(0.0),
    ]);
    Ok(figures)
}

fn add_relays(site: &Site<'_>, folder: &Path) -> Result<Vec<RelayHost>> {
    let add = |number| {
        let relay = RelayHost::start(&folder.join(format!("relay-{number}")))?;
        site.eu.add_relay(&relay).map(|()| relay)
    };
    (1..RELAYS).map(add).collect()
}

fn add_cluster(site: &Site<'_>, number: usize) -> Result<Operator> {
    let operator = site.add_cluster(&format!("idle-{number}"))?;
    site.eu.grant(&format!(
        "idle-{number} '{NAMESPACE}/*' 'secret/data/idle/*' --role {ROLE}"
    ))?;
    Ok(operator)
}

fn wait_for_ports(operators: &[Operator], count: usize) -> Result<()> {
    for operator in operators {
        eventually("every Port", || {
            let status = operator.wait_for("Ready", "Ready")?;
            ensure!(status.contains(&format!("deliver: {count}")), "{status}");
            Ok(())
        })
        .with_context(|| format!("its operator has logged:\n{}", operator.daemon.log()))?;
    }
    Ok(())
}

fn make_workloads(site: &Site<'_>, operators: &[Operator]) -> Result<Vec<Workload>> {
    let numbered = Vec::from_iter((0..WORKLOADS).zip(operators.iter().cycle()));
    several_at_once(&numbered, |(number, operator)| {
        let (path, pod) = (path_of(*number), site.cluster.new_workload(*number)?);
        site.store.put(&path, json!({ "PW": "first" }))?;
        Ok(Workload {
            number: *number,
            watchers: REPLICAS,
            broker: SocketAddr::from((pod.address, operator.broker.port())),
            cluster_key: fs::read_to_string(operator.shell.folder.join("cluster-key"))?,
            token_file: pod.token_file,
            role: ROLE.into(),
            path,
        })
    })
}

fn path_of(workload: usize) -> String {
    format!("secret/data/idle/{workload}")
}

fn measure_at_rest(
    site: &Site<'_>,
    parts: &[(&str, Vec<&Daemon>)],
    watchers: &mut Watchers,
) -> Result<Vec<Figure>> {
    let cpu_times = || {
        let of_part = |(_, daemons): &(_, Vec<&Daemon>)| {
            daemons.iter().map(|daemon| daemon.cpu_time()).collect()
        };
        parts.iter().map(of_part).collect::<Result<Vec<Vec<_>>>>()
    };
    watchers.faults.clear();
    let (started, requests_before, cpu_before) =
        (Instant::now(), site.store.requests_served()?, cpu_times()?);
    let mut written_at = Vec::new();
    for workload in 0..CHANGES as usize {
        site.store
            .put(&path_of(workload), json!({ "PW": "second" }))?;
        written_at.push(Instant::now());
        watchers.listen_for(WINDOW / CHANGES);
    }
    let seconds = started.elapsed().as_secs_f64();
    let rate = (site.store.requests_served()? - requests_before) / seconds;
    let cpu_after = cpu_times()?;

    let delays = watchers.delays_of(&written_at)?;
    let longest = delays.iter().copied().fold(0.0, f64::max);
    let faults: usize = watchers.faults.values().sum();
    let mut figures = vec![
        Figure::new("The store's requests", "a second", &[rate]).at_most(500.0),
        Figure::new("Until a change is heard", "s", &delays),
        Figure::new("The longest of those", "s", &[longest]).at_most(30.0),
        Figure::new("Watches that failed meanwhile", "watches", &[faults as f64]).at_most(0.0),
    ];
    for (((part, daemons), before), after) in parts.iter().zip(cpu_before).zip(cpu_after) {
        let cores = after
            .iter()
            .zip(before)
            .map(|(after, before)| (*after - before).as_secs_f64() / seconds);
        let peaks = daemons
            .iter()
            .map(|daemon| megabytes(daemon.pid()?, "VmHWM"));
        let percents = Vec::from_iter(cores.map(|cores| 100.0 * cores));
        figures.push(Figure::new(
            format!("The CPU of {part}"),
            "% of a core",
            &percents,
        ));
        figures.push(Figure::new(
            "Its peak memory",
            "MB",
            &peaks.collect::<Result<Vec<_>>>()?,
        ));
    }
    Ok(figures)
}

impl Watchers {
    fn new(events: Receiver<(Instant, Event)>) -> Self {
        Self {
            events,
            watching: 0,
            last_event: Instant::now(),
            heard: Vec::new(),
            faults: BTreeMap::new(),
        }
    }

    fn listen_for(&mut self, length: Duration) {
        let end = Instant::now() + length;
        while let Some(left) = end.checked_duration_since(Instant::now())
            && let Ok((at, event)) = self.events.recv_timeout(left)
        {
            self.last_event = at;
            match event {
                Event::Watching => self.watching += 1,
                Event::Heard { workload } => {
                    self.watching -= 1;
                    self.heard.push((workload, at));
                }
                Event::Lost { reason } => {
                    self.watching -= 1;
                    *self.faults.entry(reason).or_default() += 1;
                }
                Event::Failed { reason } => *self.faults.entry(reason).or_default() += 1,
            }
        }
    }

    /// Returns how many are not watching at the end.
    fn wait_for_all(&mut self, longest: Duration) -> usize {
        let end = Instant::now() + longest;
        while Instant::now() < end && (self.watching < WATCHERS || self.last_event.elapsed() < CALM)
        {
            self.listen_for(CALM);
            note!(
                "{} are watching. Faults so far: {:?}",
                self.watching,
                self.faults
            );
        }
        WATCHERS.saturating_sub(self.watching)
    }

    /// Returns the seconds from each write until each of its watchers heard of it.
    fn delays_of(&mut self, written_at: &[Instant]) -> Result<Vec<f64>> {
        let started = Instant::now();
        while self.heard.len() < written_at.len() * REPLICAS {
            ensure!(
                started.elapsed() < LONGEST_WAIT_FOR_A_CHANGE,
                "a change was not heard. Faults: {:?}",
                self.faults
            );
            self.listen_for(Duration::from_secs(1));
        }
        let delay = |(workload, at): &(usize, Instant)| {
            let written = written_at
                .get(*workload)
                .context("a watcher heard of a change that was not made")?;
            Ok((*at - *written).as_secs_f64())
        };
        self.heard.iter().map(delay).collect()
    }
}
