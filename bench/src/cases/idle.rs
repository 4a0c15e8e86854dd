//! What the store does for many watched paths. Each watcher is a thread with the wrapper's client, since that many wrappers
//! would not fit.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use cloudtaser_client::{Client, Config, Fetch, WaitLimit};
use cloudtaser_host::note;
use cloudtaser_protocol::wire::fetch_request::Purpose;
use cloudtaser_protocol::wire::vouch_request::Asker;
use cloudtaser_protocol::{Secret, Selection};
use cloudtaser_rig::eventually;
use cloudtaser_rig::kubernetes::CONTAINER;
use cloudtaser_rig::operator::Operator;
use serde_json::json;

use super::watchers::connections_to;
use crate::cluster::{Cluster, NAMESPACE, Pod, several_at_once};
use crate::report::Figure;
use crate::site::{Distance, Site};

const PORTS: usize = 5;
/// One broker holds 3,072 watches.
const CLUSTERS: usize = 5;
/// Each has a path of its own.
const WORKLOADS: usize = 10_000;
/// So many of them have several watchers, and the others one.
const REPLICATED: usize = 1000;
const REPLICAS: usize = 5;
const WATCHERS: usize = WORKLOADS + REPLICATED * (REPLICAS - 1);
const ROLE: &str = "idle";
/// A Port logs in once in this time for each workload.
const WINDOW: Duration = Duration::from_secs(300);
/// Until every watcher's first poll, and with it its first login, is over.
const WARM_UP: Duration = Duration::from_secs(30);
/// These are spread over the window.
const CHANGES: u32 = 100;
const LONGEST_WAIT_FOR_A_CHANGE: Duration = Duration::from_secs(120);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const STACK_BYTES: usize = 512 << 10;

enum Event {
    Heard { workload: usize, at: Instant },
    Failed(String),
}

pub fn measure(cluster: &Cluster) -> Result<Vec<Figure>> {
    let site = Site::start(cluster, Distance::Loopback)?;
    let folder = tempfile::tempdir_in(&cluster.folder)?;
    let mut other_ports = Vec::new();
    for number in 1..PORTS {
        let host = site
            .eu
            .add_port(&folder.path().join(number.to_string()), &[&site.relay])?;
        other_ports.push(host.start_port()?);
    }
    let mut operators = Vec::new();
    for number in 0..CLUSTERS {
        let operator = site.add_cluster(&format!("idle-{number}"))?;
        site.eu.grant(&format!(
            "idle-{number} '{NAMESPACE}/*' 'secret/data/idle/*' --role {ROLE}"
        ))?;
        eventually("every Port", || {
            let status = operator.wait_for("Ready", "Ready")?;
            ensure!(status.contains(&format!("deliver: {PORTS}")), "{status}");
            Ok(())
        })?;
        operators.push(operator);
    }

    note!("Starting {WATCHERS} watchers…");
    let (sender, events) = mpsc::sync_channel(WATCHERS);
    let workloads = Vec::from_iter((0..WORKLOADS).zip(operators.iter().cycle()));
    several_at_once(&workloads, |(number, operator)| {
        site.store
            .put(&path_of(*number), json!({ "PW": "first" }))?;
        start_watchers(*number, operator, &cluster.new_workload(*number)?, &sender)
    })?;
    eventually("each to be watching", || {
        let open = operators
            .iter()
            .map(|operator| connections_to(operator.broker.port()))
            .sum::<Result<usize>>()?;
        ensure!(open == WATCHERS, "{open} are");
        Ok(())
    })?;
    thread::sleep(WARM_UP);
    // A watch may have been told to come back later while the others started.
    events.try_iter().for_each(drop);

    note!("Counting the store's requests for {} s…", WINDOW.as_secs());
    let (started, requests_before, cpu_before) = (
        Instant::now(),
        site.store.requests_served()?,
        site.store.daemon.cpu_time()?,
    );
    let mut written_at = Vec::new();
    for workload in (REPLICATED..).take(CHANGES as usize) {
        site.store
            .put(&path_of(workload), json!({ "PW": "second" }))?;
        written_at.push(Instant::now());
        thread::sleep(WINDOW / CHANGES);
    }
    let seconds = started.elapsed().as_secs_f64();
    let rate = (site.store.requests_served()? - requests_before) / seconds;
    let cores = (site.store.daemon.cpu_time()? - cpu_before).as_secs_f64() / seconds;
    let delays = delays_of(&written_at, &events)?;
    let longest = delays.iter().copied().fold(0.0, f64::max);
    Ok(vec![
        Figure::new("The store's requests", "a second", &[rate]).at_most(500.0),
        Figure::new("The store's CPU", "cores", &[cores]),
        Figure::new("Until a change is heard", "s", &delays),
        Figure::new("The longest of those", "s", &[longest]).at_most(30.0),
    ])
}

fn path_of(workload: usize) -> String {
    format!("secret/data/idle/{workload}")
}

fn start_watchers(
    workload: usize,
    operator: &Operator,
    pod: &Pod,
    events: &SyncSender<Event>,
) -> Result<()> {
    let config = Config {
        broker: SocketAddr::from((pod.address, operator.broker.port())).to_string(),
        cluster_key_file: operator.shell.folder.join("cluster-key"),
        token_file: pod.token_file.clone(),
        container: CONTAINER.into(),
        asker: Asker::Container,
        role: Some(ROLE.parse()?),
        store_address: String::new(),
    };
    let client = Arc::new(Client::new(config, None));
    let selection = Selection::parse(&path_of(workload), "", "")?;
    let ticket = eventually("a start", || {
        let fetch = Fetch {
            purpose: Purpose::Start,
            selection: &selection,
            ticket: None,
            kept: Vec::new(),
            watches: true,
            renews: false,
            follows_static_roles: false,
        };
        client
            .open(&[])?
            .fetch(fetch)?
            .watch_ticket
            .context("there is no ticket")
    })?;
    let replicas = if workload < REPLICATED { REPLICAS } else { 1 };
    for _ in 0..replicas {
        let (client, ticket, events) = (client.clone(), ticket.clone(), events.clone());
        thread::Builder::new()
            .stack_size(STACK_BYTES)
            .spawn(move || watch(workload, &client, ticket, &events))?;
    }
    Ok(())
}

/// It ends once nobody listens to its events.
fn watch(workload: usize, client: &Client, mut ticket: Secret, events: &SyncSender<Event>) {
    loop {
        let event = match client.wait(Purpose::Watch, ticket.clone(), &[], &WaitLimit::NONE) {
            Ok(notice) => {
                ticket = notice.watch_ticket.unwrap_or(ticket);
                Event::Heard {
                    workload,
                    at: Instant::now(),
                }
            }
            Err(error) => {
                thread::sleep(RETRY_PAUSE);
                Event::Failed(error.to_string())
            }
        };
        if events.send(event).is_err() {
            return;
        }
    }
}

/// Returns the seconds from each write until its watcher heard of it.
fn delays_of(written_at: &[Instant], events: &Receiver<Event>) -> Result<Vec<f64>> {
    let mut delays = Vec::new();
    while delays.len() < written_at.len() {
        match events
            .recv_timeout(LONGEST_WAIT_FOR_A_CHANGE)
            .context("a change was not heard")?
        {
            Event::Heard { workload, at } => {
                let written = workload
                    .checked_sub(REPLICATED)
                    .and_then(|index| written_at.get(index));
                let written = written.context("a watcher heard of a change that was not made")?;
                delays.push((at - *written).as_secs_f64());
            }
            Event::Failed(error) => bail!("a watch failed: {error}"),
        }
    }
    Ok(delays)
}
