//! Telling that the store has lost withdrawals.

use cloudtaser_audit::{Event, Record};
use cloudtaser_protocol::Reason;
use cloudtaser_registry::Lost;

use crate::audit::AuditLog;
use crate::view::RegistryView;

const NAMED_IN_STATUS: usize = 5;

/// One record for each, when it is found and again at each start until it is settled.
pub async fn keep_recording(registry: &RegistryView, audit: &AuditLog) {
    let mut changes = registry.changes();
    let mut recorded = Vec::new();
    while changes.changed().await.is_ok() {
        let now = registry.current().snapshot.lost.clone();
        for lost in now.iter().filter(|lost| !recorded.contains(*lost)) {
            let mut record = Record::new(Event::Restore);
            let cluster = match lost {
                Lost::Withdrawal(row) => row.what.role().map(|(cluster, _)| cluster),
                lost => lost.cluster_record(),
            };
            record.cluster = cluster.map(ToString::to_string);
            let message = format!("the store has lost {lost}, which this Port upholds");
            audit
                .failed(record, &Reason::StoreRestored.refuse(message, ""))
                .await;
        }
        recorded = now;
    }
}

pub fn fault(lost: &[Lost]) -> Option<String> {
    let mut named = Vec::from_iter(lost.iter().take(NAMED_IN_STATUS).map(ToString::to_string));
    if lost.len() > named.len() {
        named.push(format!("{} more", lost.len() - named.len()));
    }
    (!lost.is_empty()).then(|| {
        format!(
            "the store was restored or rewritten, and has lost {}. This Port upholds that. To put it back in the store: \
             cloudtaser-cli source restore reapply",
            named.join("; ")
        )
    })
}
