//! Reads attempts from the kernel's ring buffer, and finds out whose container each was aimed at.

use std::time::{Duration, Instant};

use anyhow::Result;
use cloudtaser_control::Target;
use libbpf_rs::{MapCore, RingBuffer, RingBufferBuilder};
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::limiter::{AttemptLimiter, MAX_PER_WINDOW};
use super::queue::AttemptQueue;
use crate::layout::Family;
use crate::record::{self, ParsedAttempt};
use cloudtaser_cri::{
    CONTAINER_NAME_LABEL, Container, POD_NAME_LABEL, POD_NAMESPACE_LABEL, POD_UID_LABEL, Runtime,
};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// The ring holds no more than this. Without a bound, a flood would keep one poll from ever returning.
const MAX_RECORDS_PER_POLL: usize = 4096;
/// What the ring's callback returns to have libbpf go on with the next record.
const KEEP_READING: i32 = 0;

pub struct AttemptFeed {
    ring: RingBuffer<'static>,
    /// The attempts that the ring's callback has let through.
    admitted: mpsc::Receiver<ParsedAttempt>,
}

impl AttemptFeed {
    pub fn open(ring_map: &dyn MapCore) -> Result<Self> {
        let (sender, admitted) = mpsc::channel(MAX_PER_WINDOW);
        let mut limiter = AttemptLimiter::default();
        let mut builder = RingBufferBuilder::new();
        builder.add(ring_map, move |bytes| {
            admit_record(bytes, &mut limiter, &sender);
            KEEP_READING
        })?;
        let ring = builder.build()?;
        Ok(Self { ring, admitted })
    }

    /// Logs and queues each attempt. It never returns.
    pub async fn report(mut self, runtime: &Runtime, queue: &AttemptQueue) {
        loop {
            self.ring.consume_raw_n(MAX_RECORDS_PER_POLL);
            while let Ok(parsed) = self.admitted.try_recv() {
                let mut attempt = parsed.attempt;
                attempt.target = look_up_target(runtime, parsed.target_family).await;
                tracing::warn!(
                    vector = attempt.vector,
                    denied = attempt.denied,
                    "{attempt}"
                );
                queue.push(attempt);
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}

fn admit_record(
    bytes: &[u8],
    limiter: &mut AttemptLimiter,
    admitted: &mpsc::Sender<ParsedAttempt>,
) {
    let Some(parsed) = record::parse(bytes) else {
        tracing::debug!(
            length = bytes.len(),
            "dropped a malformed record of an attempt"
        );
        return;
    };
    let attempt = &parsed.attempt;
    // What the limiter holds back is not logged at any level, since any process can cause a flood of it.
    if !limiter.admit(
        parsed.target_family,
        &attempt.vector,
        &attempt.reader,
        Instant::now(),
    ) {
        return;
    }
    if let Err(error) = admitted.try_send(parsed) {
        tracing::debug!(%error, "dropped an attempt that could not wait for its report");
    }
}

async fn look_up_target(runtime: &Runtime, family: Family) -> Target {
    let id = match family {
        Family::NODE => return Target::Node,
        Family::AGENT => return Target::Agent,
        _ => family.container_id_prefix(),
    };
    match runtime.container_by_id_prefix(&id).await {
        Ok(Some(container)) => target_from_labels(container).unwrap_or(Target::Gone { id }),
        Ok(None) => Target::Gone { id },
        // The error may quote the runtime. If the fault lasts, the agent's status shows it.
        Err(_) => {
            tracing::debug!(
                container = id,
                "cannot ask the runtime for an attempt's target"
            );
            Target::Gone { id }
        }
    }
}

fn target_from_labels(container: Container) -> Option<Target> {
    let mut labels = container.labels;
    Some(Target::Container {
        namespace: labels.remove(POD_NAMESPACE_LABEL)?,
        pod: labels.remove(POD_NAME_LABEL)?,
        pod_uid: labels.remove(POD_UID_LABEL)?,
        container: labels.remove(CONTAINER_NAME_LABEL)?,
    })
}
