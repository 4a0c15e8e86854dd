//! What the Port refuses by itself, because it was withdrawn and the store may still allow it.

use cloudtaser_protocol::wire::Lease;
use cloudtaser_protocol::{covers, wildmatch};
use cloudtaser_registry::{Snapshot, Withdrawn};

use super::caller::Identity;

impl Identity {
    /// The withdrawal that keeps this path from it, under its role.
    pub fn withheld_by<'a>(&self, registry: &'a Snapshot, path: &str) -> Option<&'a Withdrawn> {
        let of_role = registry.withdrawn_from(&self.cluster, &self.role).iter();
        let mut upheld = of_role
            .filter(|found| found.is_left_to_the_port)
            .map(|found| &found.row.what);
        upheld.find(|what| self.is_hit_by(what, path))
    }

    /// The removal that ends this lease. New demands end none, since a new image is named before the old pods go.
    pub fn lease_ended_by<'a>(
        &self,
        registry: &'a Snapshot,
        lease: &Lease,
        store_clock_ahead: i64,
    ) -> Option<&'a Withdrawn> {
        let holder = self.under_shared(&lease.role);
        let issued_at = lease.issued_at.saturating_add(store_clock_ahead);
        for found in registry.withdrawn_from(&holder.cluster, &holder.role) {
            let what = &found.row.what;
            // A later lease comes from a grant that someone has made again by hand. Both clocks count whole seconds.
            let is_earlier = found.is_left_to_the_port || issued_at <= found.row.at.as_second() + 1;
            if is_earlier
                && !matches!(what, Withdrawn::Demands { .. })
                && holder.is_hit_by(what, &lease.path)
            {
                return Some(what);
            }
        }
        None
    }

    fn is_hit_by(&self, what: &Withdrawn, path: &str) -> bool {
        match what {
            Withdrawn::Workload { workload, .. } => wildmatch(workload, &self.workload.to_string()),
            Withdrawn::Path {
                path: pattern,
                kept,
                ..
            } => covers(pattern, path) && !kept.iter().any(|kept| covers(kept, path)),
            Withdrawn::Demands { demands, .. } => !demands.are_met_by(&self.image, self.enforced),
            Withdrawn::Port { .. } | Withdrawn::Relay { .. } => false,
        }
    }
}
