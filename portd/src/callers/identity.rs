//! What the store is told about a caller, and what the Port refuses that caller by itself: things that were withdrawn
//! and that the store may still allow.

use cloudtaser_protocol::wire::Lease;
use cloudtaser_protocol::{Label, RoleName, SecretKey, Workload, covers, wildmatch};
use cloudtaser_registry::{Snapshot, Withdrawn};
use cloudtaser_store::{LoginError, Requester, Store, Token, WorkloadClaims};

/// All that the store's answer depends on. The replicas of a workload share one.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    pub cluster: Label,
    pub workload: Workload,
    pub role: RoleName,
    pub image: String,
    pub enforced: bool,
}

impl Identity {
    pub fn with_role(&self, role: RoleName) -> Self {
        Self {
            role,
            ..self.clone()
        }
    }

    /// A ticket names the shared role that each path was read under. An empty name means the workload's own role.
    pub fn with_ticket_role(&self, role: &str) -> Self {
        match role.parse() {
            Ok(shared_role) => self.with_role(shared_role),
            Err(_) => self.clone(),
        }
    }

    /// A client whose requests take this workload's share of the store's queues.
    pub fn store_client(&self, store: &Store) -> Store {
        store.on_behalf_of(Requester::Workload(
            self.cluster.clone(),
            self.workload.clone(),
        ))
    }

    pub async fn log_in(&self, store: &Store, key: &SecretKey) -> Result<Token, LoginError> {
        let claims = WorkloadClaims {
            cluster: &self.cluster,
            workload: &self.workload,
            image: &self.image,
            enforced: self.enforced,
        };
        store.login_as_workload(key, &self.role, &claims).await
    }

    /// The withdrawal for which the Port keeps this path from this identity, under its role.
    pub fn withdrawal_of<'a>(&self, snapshot: &'a Snapshot, path: &str) -> Option<&'a Withdrawn> {
        for withdrawal in snapshot.withdrawn_from(&self.cluster, &self.role) {
            let withdrawn = &withdrawal.row.what;
            if withdrawal.is_left_to_the_port && self.is_affected_by(withdrawn, path) {
                return Some(withdrawn);
            }
        }
        None
    }

    /// The removal that ends this lease. `store_clock_ahead` is in seconds.
    pub fn removal_ending<'a>(
        &self,
        snapshot: &'a Snapshot,
        lease: &Lease,
        store_clock_ahead: i64,
    ) -> Option<&'a Withdrawn> {
        let holder = self.with_ticket_role(&lease.role);
        let issued_at = lease.issued_at.saturating_add(store_clock_ahead);
        for withdrawal in snapshot.withdrawn_from(&holder.cluster, &holder.role) {
            let withdrawn = &withdrawal.row.what;
            // New demands end no lease, since an administrator names a new image before the old pods go.
            if matches!(withdrawn, Withdrawn::Demands { .. }) {
                continue;
            }
            // A later lease comes from a grant that someone has made again by hand. Both clocks count whole seconds.
            let is_issued_later = issued_at > withdrawal.row.at.as_second() + 1;
            if is_issued_later && !withdrawal.is_left_to_the_port {
                continue;
            }
            if holder.is_affected_by(withdrawn, &lease.path) {
                return Some(withdrawn);
            }
        }
        None
    }

    fn is_affected_by(&self, withdrawn: &Withdrawn, path: &str) -> bool {
        match withdrawn {
            Withdrawn::Workload { workload, .. } => wildmatch(workload, &self.workload.to_string()),
            Withdrawn::Path {
                path: pattern,
                kept,
                ..
            } => covers(pattern, path) && !kept.iter().any(|kept| covers(kept, path)),
            Withdrawn::Demands { demands, .. } => !demands.are_met_by(&self.image, self.enforced),
            Withdrawn::Port { .. } | Withdrawn::Relay { .. } | Withdrawn::VolumeKey { .. } => false,
        }
    }
}

#[cfg(test)]
impl Identity {
    /// An unenforced container in the cluster `prod`, under its default role.
    pub fn example(workload: &str) -> Self {
        let workload: Workload = workload.parse().unwrap();
        Self {
            cluster: "prod".parse().unwrap(),
            role: workload.default_role(),
            workload,
            image: "example.eu/api:1".into(),
            enforced: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use cloudtaser_registry::{Mirror, RememberedWithdrawals, Stage, Withdrawal};
    use cloudtaser_store::Demands;
    use jiff::Timestamp;
    use serde_json::json;

    use super::*;

    const WITHDRAWN_AT: i64 = 1000;

    fn api() -> Identity {
        Identity::example("shop/api")
    }

    fn snapshot_with(what: Withdrawn, stage: Stage) -> Snapshot {
        let row = Withdrawal {
            what,
            round: 1,
            stage,
            at: Timestamp::from_second(WITHDRAWN_AT).unwrap(),
        };
        let memory = json!({ "clusters": {}, "withdrawals": { row.what.key(): row } });
        let memory: RememberedWithdrawals = serde_json::from_value(memory).unwrap();
        Mirror::new(memory, Snapshot::default()).snapshot()
    }

    fn path_removal() -> Withdrawn {
        Withdrawn::Path {
            cluster: api().cluster,
            role: api().role,
            path: "db/creds/*".into(),
            kept: vec!["db/creds/kept".into()],
        }
    }

    fn is_ended(snapshot: &Snapshot, issued_at: i64, store_clock_ahead: i64) -> bool {
        let lease = Lease {
            path: "db/creds/app".into(),
            issued_at,
            ..Lease::default()
        };
        let removal = api().removal_ending(snapshot, &lease, store_clock_ahead);
        removal.is_some()
    }

    #[test]
    fn the_port_withholds_a_removed_path_until_the_store_does() {
        let begun = snapshot_with(path_removal(), Stage::Begun);
        assert!(api().withdrawal_of(&begun, "db/creds/app").is_some());
        assert!(api().withdrawal_of(&begun, "db/creds/kept").is_none());
        let other_role = Identity::example("shop/web");
        assert!(other_role.withdrawal_of(&begun, "db/creds/app").is_none());
        let done = snapshot_with(path_removal(), Stage::Done);
        assert!(api().withdrawal_of(&done, "db/creds/app").is_none());
    }

    #[test]
    fn a_finished_removal_ends_only_the_leases_from_before_it_by_the_stores_clock() {
        let done = snapshot_with(path_removal(), Stage::Done);
        assert!(is_ended(&done, WITHDRAWN_AT + 1, 0));
        assert!(!is_ended(&done, WITHDRAWN_AT + 2, 0));
        assert!(is_ended(&done, WITHDRAWN_AT + 30, -30));
        let begun = snapshot_with(path_removal(), Stage::Begun);
        assert!(is_ended(&begun, WITHDRAWN_AT + 2, 0));
    }

    #[test]
    fn new_demands_withhold_values_and_end_no_lease() {
        let demands = Withdrawn::Demands {
            cluster: api().cluster,
            role: api().role,
            demands: Demands {
                require_enforced: true,
                images: Vec::new(),
            },
        };
        let snapshot = snapshot_with(demands, Stage::Begun);
        assert!(api().withdrawal_of(&snapshot, "db/creds/app").is_some());
        assert!(!is_ended(&snapshot, 0, 0));
    }
}
