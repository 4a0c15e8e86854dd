//! Gathers the report from the other parts, and publishes it for `source status` and systemd.

use std::sync::Arc;

use cloudtaser_host::report::{self, Reporter, Work};
use cloudtaser_port_config::status::{ClusterStatus, PortStatus, RelayStatus, Report, StoreStatus};
use cloudtaser_protocol::PublicKey;
use cloudtaser_protocol::text::printable;
use cloudtaser_registry::Snapshot;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::wording;
use crate::audit::{Archiver, AuditLog};
use crate::drain::Drain;
use crate::limits::ClusterLimits;
use crate::registry::RegistryCopy;
use crate::status_recorder::{Observations, StatusRecorder};

pub struct Status {
    pub key: PublicKey,
    pub registry: Arc<RegistryCopy>,
    pub audit: Arc<AuditLog>,
    pub archiver: Arc<Archiver>,
    pub recorder: Arc<StatusRecorder>,
    pub cluster_limits: Arc<ClusterLimits>,
    pub drain: Arc<Drain>,
}

impl Status {
    pub async fn keep_reporting(&self, reporter: &mut Reporter) {
        let mut logged = Vec::new();
        loop {
            let warnings = self.warnings(&self.registry.snapshot());
            for warning in &warnings {
                if !logged.contains(warning) {
                    tracing::error!("{}", printable(warning));
                }
            }
            logged = warnings;
            // Deliveries run on the runtime's workers, and this loop does not. If they are all stuck, this stops it
            // too, so that the watchdog notices.
            _ = tokio::spawn(async {}).await;
            let report = self.report();
            let work = if self.is_stuck() {
                Work::Stuck
            } else {
                Work::Moving
            };
            reporter.publish(&report, work);
            sleep(report::INTERVAL).await;
        }
    }

    /// Whether a restart might help. A store or relay that is away is no reason: attempts that fail are progress too.
    pub(super) fn is_stuck(&self) -> bool {
        self.audit.state().is_stuck() || self.registry.is_stuck()
    }

    pub(super) fn report(&self) -> Report {
        let view = self.registry.current();
        let audit = self.audit.state();
        let details = self.details(&view.snapshot);

        // These two faults stop every delivery.
        let mut faults = Vec::new();
        faults.extend(wording::audit_fault(&audit));
        if let Err(fault) = self.registry.check_usable() {
            faults.push(fault.one_line());
        }
        let is_serving = faults.is_empty() && details.relays.iter().any(|relay| relay.connected);

        faults.extend(self.warnings(&view.snapshot));
        if details.relays.is_empty() && view.check_fresh().is_ok() {
            faults.push(wording::NO_RELAY.into());
        }
        faults.extend(wording::observed_faults(
            &self.recorder.observations(),
            &view.snapshot.roster,
            Instant::now(),
        ));
        if is_serving {
            faults.extend(details.clusters.iter().filter_map(wording::cluster_fault));
        }
        let summary = wording::summary(&details, Timestamp::now());
        Report::new(&summary, is_serving, faults, details)
    }

    /// The faults that leave the Port serving, and that no other part logs.
    fn warnings(&self, snapshot: &Snapshot) -> Vec<String> {
        let store = &self.registry.store().client;
        let mut warnings = Vec::new();
        warnings.extend(wording::lost_withdrawals(&snapshot.lost));
        for error in snapshot.unreadable.values() {
            warnings.push(format!("{error}."));
        }
        warnings.extend(self.registry.memory_fault());
        warnings.extend(wording::unfinished_removal(&snapshot.begun, store.now()));
        warnings.extend(store.recent_faults().iter().map(wording::store_trouble));

        let files = self.audit.state().files;
        warnings.extend(wording::audit_disk_warning(&files));
        warnings.extend(wording::archive_warnings(&files, self.archiver.usage()));
        warnings
    }

    fn details(&self, snapshot: &Snapshot) -> PortStatus {
        let store = self.registry.store();
        let store = StoreStatus {
            address: store.settings.address.clone(),
            ok: self.registry.check_usable().is_ok(),
            clock_skew_seconds: store.client.clock_ahead(),
        };
        self.recorder.forget_links_except(&snapshot.roster.relays);
        let observations = self.recorder.observations();
        PortStatus {
            key: Some(self.key),
            store: Some(store),
            relays: relay_statuses(snapshot, &observations),
            clusters: cluster_statuses(snapshot, &observations),
            last_delivery: observations.last_delivery,
            stuck: self.is_stuck(),
        }
    }
}

fn relay_statuses(snapshot: &Snapshot, observations: &Observations) -> Vec<RelayStatus> {
    let mut statuses = Vec::new();
    for relay in &snapshot.roster.relays {
        let carrier = observations.carrier_to(relay);
        statuses.push(RelayStatus {
            address: relay.address.clone(),
            connected: carrier.is_some(),
            carrier: carrier.map(|carrier| carrier.name().into()),
        });
    }
    statuses
}

fn cluster_statuses(snapshot: &Snapshot, observations: &Observations) -> Vec<ClusterStatus> {
    let mut statuses = Vec::new();
    for (name, record) in &snapshot.clusters {
        let Some(cluster) = &record.cluster else {
            continue;
        };
        let key = cluster.identity.key;
        statuses.push(ClusterStatus {
            name: name.clone(),
            fingerprint: key.fingerprint(),
            connected: observations.has_broker(key),
            signing_keys_pending: cluster.pending_keys.is_some(),
            suspended: record.suspended_at.is_some(),
            clock_skew_seconds: observations.largest_clock_skew(key),
        });
    }
    statuses
}
