//! Telling that the store has lost withdrawals: in the audit log, in the status and in the registry.

use std::time::Duration;

use cloudtaser_audit::{Event, Record};
use cloudtaser_protocol::{Reason, Refusal};
use cloudtaser_registry::Lost;
use cloudtaser_store::Asker;

use crate::audit::AuditLog;
use crate::store_fault;
use crate::view::RegistryView;

const NAMED_IN_STATUS: usize = 5;
const RETRY: Duration = Duration::from_secs(10);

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

/// Only an administrator can mend roles. The rows keep commands, and Ports on new hosts, from building on the old ones.
pub async fn keep_reopening(registry: &RegistryView) {
    let mut changes = registry.changes();
    while changes.changed().await.is_ok() {
        while let Err(refusal) = reopen(registry).await {
            tracing::warn!(
                "cannot put lost withdrawals back in the registry: {}",
                refusal.one_line()
            );
            tokio::time::sleep(RETRY).await;
        }
    }
}

async fn reopen(registry: &RegistryView) -> Result<(), Refusal> {
    let mut rows = Vec::new();
    for lost in &registry.current().snapshot.lost {
        if let Lost::Withdrawal(row) = lost {
            rows.push(row.clone());
        }
    }
    if rows.is_empty() {
        return Ok(());
    }
    let access = registry.access(Asker::Anyone)?;
    access
        .registry()
        .reopen(&rows)
        .await
        .map_err(store_fault::of_registry)
}

pub fn fault(lost: &[Lost]) -> Option<String> {
    let mut named = Vec::from_iter(lost.iter().take(NAMED_IN_STATUS).map(ToString::to_string));
    if lost.len() > named.len() {
        named.push(format!("{} more", lost.len() - named.len()));
    }
    (!lost.is_empty()).then(|| {
        format!(
            "the store was restored, rewritten or set up anew, and has lost {}. This Port upholds that. To put it back in the store: \
             cloudtaser-cli source restore reapply",
            named.join("; ")
        )
    })
}
