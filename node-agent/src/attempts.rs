//! What the programs have seen: logged, and kept for the operator to turn into Events. Both are rate-limited, and the
//! kernel's counters are not.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use cloudtaser_control::{Attempt, Target};
use libbpf_rs::{MapCore, RingBuffer, RingBufferBuilder};
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::agent::Agent;
use crate::guard::{AGENT, NODE};
use crate::record::{Seen, parse};
use crate::runtime::{CONTAINER_NAME, POD_NAME, POD_NAMESPACE, POD_UID};

const WINDOW: Duration = Duration::from_secs(60);
const MAX_PER_WINDOW: usize = 256;
/// Each vector twice over, so that a flood on one target hides no attempt on another.
const MAX_PER_TARGET: usize = 36;
const POLL: Duration = Duration::from_millis(200);

pub struct Feed {
    ring: RingBuffer<'static>,
    seen: mpsc::Receiver<Seen>,
}

impl Feed {
    pub fn open(map: &dyn MapCore) -> Result<Self> {
        let ((queue, seen), mut limit) = (mpsc::channel(MAX_PER_WINDOW), Limit::default());
        let mut ring = RingBufferBuilder::new();
        ring.add(map, move |record| {
            let admitted = |it: &Seen| {
                limit.admits(
                    it.family,
                    &it.attempt.vector,
                    &it.attempt.reader,
                    Instant::now(),
                )
            };
            if let Some(seen) = parse(record).filter(admitted) {
                _ = queue.try_send(seen);
            }
            0
        })?;
        Ok(Self {
            ring: ring.build()?,
            seen,
        })
    }

    pub async fn report_to(mut self, agent: Arc<Agent>) {
        loop {
            // As many as the ring holds. Without a bound, a flood would keep this from returning.
            self.ring.consume_raw_n(4096);
            while let Ok(Seen {
                family,
                mut attempt,
            }) = self.seen.try_recv()
            {
                attempt.target = target(&agent, family).await;
                tracing::warn!(
                    vector = attempt.vector,
                    denied = attempt.denied,
                    "{attempt}"
                );
                push_bounded(&mut agent.attempts.lock(), attempt);
            }
            sleep(POLL).await;
        }
    }
}

fn push_bounded(attempts: &mut VecDeque<Attempt>, attempt: Attempt) {
    if attempts.len() == MAX_PER_WINDOW {
        attempts.pop_front();
    }
    attempts.push_back(attempt);
}

async fn target(agent: &Agent, family: u64) -> Target {
    let id = match family {
        NODE => return Target::Node,
        AGENT => return Target::Agent,
        _ => format!("{family:016x}"),
    };
    let labels = agent
        .runtime
        .starting_with(id.clone())
        .await
        .ok()
        .flatten()
        .map(|container| container.labels);
    let label = |name| labels.as_ref()?.get(name).cloned();
    match [POD_NAMESPACE, POD_NAME, POD_UID, CONTAINER_NAME].map(label) {
        [Some(namespace), Some(pod), Some(pod_uid), Some(container)] => Target::Container {
            namespace,
            pod,
            pod_uid,
            container,
        },
        _ => Target::Gone { id },
    }
}

/// Lets the same attempt through once in each window. The caller passes the time in.
#[derive(Default)]
struct Limit(BTreeMap<(u64, String, String), Instant>);

impl Limit {
    fn admits(&mut self, family: u64, vector: &str, reader: &str, now: Instant) -> bool {
        self.0.retain(|_, at| now.duration_since(*at) < WINDOW);
        let (key, of_target) = (
            (family, vector.into(), reader.into()),
            self.0.keys().filter(|it| it.0 == family).count(),
        );
        let admitted = self.0.len() < MAX_PER_WINDOW
            && of_target < MAX_PER_TARGET
            && !self.0.contains_key(&key);
        admitted && self.0.insert(key, now).is_none()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(32) })]

        #[test]
        fn a_flood_on_one_target_is_cut_off_and_hides_no_other(readers in prop::collection::vec("[a-z]{1,2}", 1..200)) {
            let (mut limit, start) = (Limit::default(), Instant::now());
            let distinct = readers.iter().collect::<std::collections::BTreeSet<_>>().len();
            let admitted = readers.iter().filter(|reader| limit.admits(7, "ptrace", reader, start)).count();
            prop_assert_eq!(admitted, distinct.min(MAX_PER_TARGET));
            prop_assert!(limit.admits(8, "ptrace", "gdb", start));
            prop_assert!(limit.admits(7, "ptrace", &readers[0], start + WINDOW));
        }
    }
}
