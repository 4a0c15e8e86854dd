//! The Port's report: whether secrets are flowing, and if not, why and what to do.

use std::collections::BTreeSet;
use std::time::Duration;

use cloudtaser_host::output::{ago, counted};
use cloudtaser_host::report::{self, Reporter, Work};
use cloudtaser_link::Carrier;
use cloudtaser_monitoring::Monitored;
use cloudtaser_port_config::status::{ClusterStatus, PortStatus, RelayStatus, Report, StoreStatus};
use cloudtaser_protocol::limits::MAX_CLOCK_SKEW;
use cloudtaser_protocol::text::printable;
use cloudtaser_store::Trouble;
use jiff::{SignedDuration, Timestamp};
use tokio::time::sleep;

use crate::audit::WriterState;
use crate::port::Port;
use crate::view::View;

/// A twin tries again every 4 s at most.
const TWIN_MEMORY: Duration = Duration::from_secs(10);
/// A removal that has not finished after this long was stopped.
const LONGEST_REMOVAL: SignedDuration = SignedDuration::from_mins(5);

impl Port {
    pub async fn keep_reporting(&self, reporter: &mut Reporter) {
        let mut logged = Vec::new();
        loop {
            let troubles = self.troubles(&self.registry.current());
            for trouble in troubles.iter().filter(|trouble| !logged.contains(*trouble)) {
                tracing::error!("{}", printable(trouble));
            }
            logged = troubles;
            // Deliveries run on the runtime's workers, and this loop does not. If they are all stuck, so is this.
            _ = tokio::spawn(async {}).await;
            // A store or relay that is away is no reason to restart: attempts that fail are progress too.
            reporter.publish(
                &self.report(),
                if self.is_healthy() {
                    Work::Moving
                } else {
                    Work::Stuck
                },
            );
            sleep(report::INTERVAL).await;
        }
    }

    pub fn report(&self) -> Report {
        let (view, audit) = (&self.registry.current(), &self.audit.state());
        let status = self.status(view);
        let mut faults = Vec::from_iter(audit_fault(audit));
        faults.extend(
            self.registry
                .check_usable()
                .err()
                .map(|fault| fault.one_line()),
        );
        let serving = faults.is_empty() && status.relays.iter().any(|relay| relay.connected);

        faults.extend(self.troubles(view));
        if status.relays.is_empty() && view.check_fresh().is_ok() {
            faults.push(
                "no relay is listed. `cloudtaser-cli source bootstrap` prints the next step."
                    .into(),
            );
        }
        let seen = self.presence.lock();
        faults.extend(view.snapshot.roster.relays.iter().filter_map(|relay| {
            match seen.links.get(relay) {
                Some(link) => link.clone().err(),
                None => Some(format!("connecting to the relay {}.", relay.address)),
            }
        }));
        if seen
            .twin_seen_at
            .is_some_and(|at| at.elapsed() < TWIN_MEMORY)
        {
            faults.push("another process has this Port's key, and stands by. Give each Port a key of its own.".into());
        }
        faults.extend(seen.reload_fault.clone());
        faults.extend(
            status
                .clusters
                .iter()
                .filter(|it| serving && !it.suspended)
                .filter_map(cluster_fault),
        );
        Report::new(&summary(&status, Timestamp::now()), serving, faults, status)
    }

    /// Faults that leave the Port serving, and that nothing else logs.
    fn troubles(&self, view: &View) -> Vec<String> {
        let store = &self.registry.store().client;
        let mut troubles = Vec::from_iter(crate::restores::fault(&view.snapshot.lost));
        troubles.extend(
            view.snapshot
                .unreadable
                .values()
                .map(|fault| format!("{fault}.")),
        );
        troubles.extend(self.registry.memory_fault());
        if let Some(row) = view
            .snapshot
            .begun
            .iter()
            .find(|row| store.now().duration_since(row.at) > LONGEST_REMOVAL)
        {
            troubles.push(format!("{} was not finished. Run that command again, or: cloudtaser-cli source restore reapply", row.what));
        }
        troubles.extend(store.troubles().iter().map(|trouble| match trouble {
            Trouble::RateLimited => "requests are failing at the store's rate limit. Raise its quota for the Port's address.".into(),
            Trouble::Slow(place) => format!("the store does not answer in time for {place}. Check what is behind that mount."),
        }));
        troubles.extend(self.audit_troubles());
        troubles
    }

    fn audit_troubles(&self) -> Vec<String> {
        let files = self.audit.state().files;
        let log = files.path.display();
        let mut troubles = Vec::new();
        if files
            .free_bytes()
            .is_some_and(|free| free < 2 * files.max_bytes)
        {
            troubles.push(format!(
                "the disk of {log} is nearly full, and then nothing is delivered. Make room on it."
            ));
        }
        match self.audit.archive() {
            Err(error) => troubles.push(format!("cannot archive the full files of {log}: {error}. They stay until you mend that.")),
            Ok(all) => troubles.extend(all.iter().filter(|usage| usage.is_running_out).map(|usage| {
                format!(
                    "the audit records of {} are outgrowing their room, and those of its namespace {} would go before \
                     they are {} days old. Find the cause with `source audit`, or raise audit_cluster_megabytes.",
                    usage.cluster, usage.largest, files.retention.days
                )
            })),
        }
        troubles
    }

    fn status(&self, view: &View) -> PortStatus {
        let (store, roster, mut seen) = (
            self.registry.store(),
            &view.snapshot.roster,
            self.presence.lock(),
        );
        seen.links.retain(|relay, _| roster.relays.contains(relay));
        let relays = roster.relays.iter().map(|relay| RelayStatus {
            address: relay.address.clone(),
            connected: seen.links.get(relay).is_some_and(Result::is_ok),
            carrier: seen
                .links
                .get(relay)
                .and_then(|link| Some(link.as_ref().ok()?.name().into())),
        });
        let clusters = view.snapshot.clusters.iter().filter_map(|(name, record)| {
            let key = record.cluster.as_ref()?.identity.key;
            Some(ClusterStatus {
                name: name.clone(),
                fingerprint: key.fingerprint(),
                connected: seen.clocks_of(key).next().is_some(),
                signing_keys_pending: record.cluster.as_ref()?.pending_keys.is_some(),
                suspended: record.suspended_at.is_some(),
                clock_skew_seconds: seen
                    .clocks_of(key)
                    .flatten()
                    .max_by_key(|ahead| ahead.unsigned_abs()),
            })
        });
        PortStatus {
            key: Some(self.key.public()),
            store: Some(StoreStatus {
                address: store.settings.address.clone(),
                ok: self.registry.check_usable().is_ok(),
                clock_skew_seconds: store.client.clock_ahead(),
            }),
            relays: relays.collect(),
            clusters: clusters.collect(),
            last_delivery: seen.last_delivery,
        }
    }
}

fn audit_fault(audit: &WriterState) -> Option<String> {
    let stuck = audit.is_stuck().then(|| {
        format!(
            "a write to the audit log {} is stuck. Check its disk",
            audit.files.path.display()
        )
    });
    stuck
        .or_else(|| audit.fault.clone())
        .map(|fault| format!("{fault}. Nothing is delivered until then."))
}

fn cluster_fault(cluster: &ClusterStatus) -> Option<String> {
    let name = &cluster.name;
    if !cluster.connected {
        return Some(format!(
            "the cluster {name} is not connected. There, run: kubectl get cloudtaserlinks -o wide"
        ));
    }
    if cluster.signing_keys_pending {
        return Some(format!(
            "{name} has new token-signing keys. For the command that approves them, run there: kubectl describe cloudtaserlinks"
        ));
    }
    let ahead = cluster
        .clock_skew_seconds
        .filter(|ahead| ahead.unsigned_abs() > MAX_CLOCK_SKEW.as_secs())?;
    let direction = if ahead > 0 { "ahead of" } else { "behind" };
    Some(format!(
        "the clock of {name} is {} s {direction} the Port's. Set both clocks by NTP.",
        ahead.unsigned_abs()
    ))
}

fn summary(status: &PortStatus, now: Timestamp) -> String {
    let store = if status.store.as_ref().is_some_and(|store| store.ok) {
        "ok"
    } else {
        "unusable"
    };
    let relays_up = status.relays.iter().filter(|relay| relay.connected).count();
    let clusters = match (
        status
            .clusters
            .iter()
            .filter(|cluster| cluster.connected)
            .count(),
        status.clusters.len(),
    ) {
        (connected, all) if connected == all => counted(all, "cluster"),
        (connected, all) => format!("{connected}/{all} clusters"),
    };
    let delivery = status.last_delivery.map_or("no delivery yet".into(), |at| {
        format!("last delivery {}", ago(at, now))
    });
    let detours = status.relays.iter().filter_map(|relay| {
        relay
            .carrier
            .as_deref()
            .filter(|it| *it != Carrier::Udp.name())
    });
    let detours = String::from_iter(
        BTreeSet::from_iter(detours)
            .iter()
            .map(|carrier| format!(", by {carrier}")),
    );
    format!(
        "store {store}; {relays_up}/{} relays{detours}; {clusters}; {delivery}",
        status.relays.len()
    )
}
