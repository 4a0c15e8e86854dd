//! What the other parts call to record a request. Each call returns once the record is on disk, or cannot be.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use cloudtaser_audit::{LogFiles, Record, Verdict};
use cloudtaser_net::limits::{Allowance, Quota};
use cloudtaser_protocol::{Reason, Refusal, SecretKey};

use super::metrics::RequestMetrics;
use super::writer::{Writer, WriterState, describe_fault};

/// Records of requests that are refused before the store is asked. Each cluster has this allowance, and the requests
/// that no cluster has signed share one. A flood must not push the real records out of the log.
const EARLY_REFUSAL_RECORDS: Allowance = Allowance {
    open: u32::MAX,
    per_second: 20,
};

pub struct AuditLog {
    writer: Writer,
    /// By the cluster that signed the request.
    early_refusals: Arc<Quota<Option<String>>>,
    pub metrics: RequestMetrics,
}

impl AuditLog {
    /// A log that cannot be written does not stop the start: the Port's status then says so.
    pub fn open(files: LogFiles, key: Arc<SecretKey>) -> Result<Self> {
        Ok(Self {
            writer: Writer::start(files, key)?,
            early_refusals: Quota::new(EARLY_REFUSAL_RECORDS),
            metrics: RequestMetrics::new(),
        })
    }

    /// Returns the request's id. The Port refuses what it cannot record.
    pub async fn record_allowed(&self, record: Record) -> Result<String, Refusal> {
        let entry = record.clone().finish(Verdict::Allowed);
        match self.writer.write(entry).await {
            Some(request_id) => {
                self.metrics.count(&record, "allowed");
                Ok(request_id)
            }
            None => {
                let refusal = unavailable();
                self.metrics.count(&record, &refusal.reason);
                Err(refusal)
            }
        }
    }

    /// For an action that releases no value, and so goes ahead even if the log cannot be written.
    pub async fn record_allowed_if_possible(&self, record: Record) {
        let event = record.event.name();
        if self.record_allowed(record).await.is_err() {
            tracing::debug!(event, "went ahead without an audit record");
        }
    }

    /// Returns the refusal, with the id of its record if that was written.
    pub async fn refuse(&self, record: Record, refusal: Refusal) -> Refusal {
        tracing::debug!(
            request = record.request,
            event = record.event.name(),
            reason = refusal.reason,
            "refused a request"
        );
        self.metrics.count(&record, &refusal.reason);
        let verdict = Verdict::refused(&refusal.reason, &refusal.message);
        let request_id = self.writer.write(record.finish(verdict)).await;
        Refusal {
            request_id: request_id.unwrap_or_default(),
            ..refusal
        }
    }

    /// For a refusal that a peer can cause at no cost. In a flood of those, the Port counts all and records only some.
    pub async fn refuse_with_limited_audit(&self, record: Record, refusal: Refusal) -> Refusal {
        let cluster = record.signing_cluster().map(str::to_owned);
        if self.early_refusals.admit(cluster).is_ok() {
            return self.refuse(record, refusal).await;
        }
        tracing::debug!(
            reason = refusal.reason,
            "refused a request without a record, since there are too many"
        );
        self.metrics.count(&record, &refusal.reason);
        refusal
    }

    /// For something that was allowed or needed, and did not work.
    pub async fn record_failure(&self, record: Record, failure: &Refusal) {
        self.metrics.count(&record, &failure.reason);
        let verdict = Verdict::Failed {
            reason: failure.reason.clone(),
            message: failure.message.clone(),
        };
        self.writer.write(record.finish(verdict)).await;
    }

    pub fn check_writable(&self) -> Result<(), Refusal> {
        let state = self.state();
        if state.fault.is_some() || state.is_stuck() {
            return Err(unavailable());
        }
        Ok(())
    }

    /// This also has a writer that has failed try again, so that a fault clears without waiting for a request.
    pub fn state(&self) -> WriterState {
        self.writer.state_and_recheck()
    }

    pub fn files(&self) -> LogFiles {
        self.writer.files()
    }

    /// Fails, and changes nothing, if the new files cannot be written.
    pub fn move_to(&self, files: LogFiles) -> Result<()> {
        if let Err(error) = files.check() {
            return Err(anyhow!(describe_fault(&files, &error)));
        }
        self.writer.set_files(files);
        Ok(())
    }
}

fn unavailable() -> Refusal {
    Reason::AuditUnavailable.refuse(
        "the Port cannot write its audit log, and delivers nothing that it cannot record",
        "On the EU host: cloudtaser-cli source status",
    )
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use cloudtaser_audit::{Container, Event, Retention};
    use futures::future::join_all;

    use super::*;

    fn log_at(path: &Path) -> AuditLog {
        let files = LogFiles {
            path: path.into(),
            head_file: path.with_extension("head"),
            max_bytes: u64::MAX,
            keep: 1,
            retention: Retention {
                days: 90,
                bytes_of_each_cluster: u64::MAX,
            },
        };
        AuditLog::open(files, Arc::new(SecretKey::generate())).unwrap()
    }

    #[tokio::test]
    async fn a_request_is_allowed_only_once_its_record_is_in_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("audit.jsonl");
        let log = log_at(&path);
        let written = log.record_allowed(Record::new(Event::Delivery)).await;
        assert!(
            fs::read_to_string(&path)
                .unwrap()
                .contains(&written.unwrap())
        );

        fs::remove_file(&path).unwrap();
        fs::create_dir(&path).unwrap();
        let unwritten = log.record_allowed(Record::new(Event::Delivery)).await;
        assert_eq!(unwritten.unwrap_err().reason(), Reason::AuditUnavailable);
        assert!(log.check_writable().is_err());
    }

    #[tokio::test]
    async fn a_flood_in_a_clusters_name_does_not_cost_that_cluster_its_records() {
        let folder = tempfile::tempdir().unwrap();
        let log = log_at(&folder.path().join("audit.jsonl"));
        let refuse = |container: Option<Container>| {
            let mut record = Record::new(Event::Delivery);
            record.cluster = Some("prod".into());
            record.container = container;
            log.refuse_with_limited_audit(record, Reason::VoucherInvalid.refuse("", ""))
        };
        let unsigned = (0..1000).map(|_| refuse(None));
        let signed = refuse(Some(Container::default()));
        let refusals = join_all(unsigned.chain([signed])).await;

        let is_recorded = |refusal: &&Refusal| !refusal.request_id.is_empty();
        let recorded = refusals.iter().filter(is_recorded).count();
        assert!((100..1000).contains(&recorded), "{recorded}");
        assert!(is_recorded(&refusals.last().unwrap()));
    }
}
