//! Decides when a bucket is swept for abandoned uploads. It reads no clock.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const SWEEP_EVERY: Duration = Duration::from_secs(3600);
const MAX_BUCKETS: usize = 1024;

/// When each bucket was last swept.
#[derive(Default)]
pub struct SweepSchedule(Mutex<HashMap<String, Instant>>);

impl SweepSchedule {
    /// Returns whether the caller is to sweep the bucket now.
    pub fn begin_if_due(&self, bucket: &str, now: Instant) -> bool {
        let mut swept_at = self.0.lock();
        swept_at.retain(|_, time| now < *time + SWEEP_EVERY);
        if swept_at.len() >= MAX_BUCKETS || swept_at.contains_key(bucket) {
            return false;
        }
        swept_at.insert(bucket.into(), now);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_bucket_is_swept_once_an_hour() {
        let schedule = SweepSchedule::default();
        let start = Instant::now();
        assert!(schedule.begin_if_due("a", start));
        assert!(schedule.begin_if_due("b", start));
        assert!(!schedule.begin_if_due("a", start + SWEEP_EVERY / 2));
        assert!(schedule.begin_if_due("a", start + SWEEP_EVERY));
    }

    #[test]
    fn a_bucket_past_the_limit_waits_for_the_others_hour_to_end() {
        let schedule = SweepSchedule::default();
        let start = Instant::now();
        for number in 0..MAX_BUCKETS {
            assert!(schedule.begin_if_due(&number.to_string(), start));
        }
        assert!(!schedule.begin_if_due("late", start));
        assert!(schedule.begin_if_due("late", start + SWEEP_EVERY));
    }
}
