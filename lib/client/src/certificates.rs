//! Schedules the renewals of one certificate. The program asks when the next is due, and tells how it went.

use std::time::{Duration, Instant};

use cloudtaser_protocol::Refusal;
use fastrand::Rng;

use crate::leases::RestartPlace;

/// A renewal is due at two thirds of the lifetime, less up to this share of it. Jitter never makes it later, so the
/// whole last third is left for an outage.
const JITTER: f64 = 0.05;
/// Near a CA's own end, the store gives certificates that last only seconds.
const SHORTEST_CYCLE: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// It takes a person to mend a refusal, and the EU side records each one.
const FIRST_PAUSE_AFTER_A_REFUSAL: Duration = Duration::from_secs(20);
const LONGEST_PAUSE: Duration = Duration::from_mins(10);
const LONGEST_PAUSE_ONCE_EXPIRED: Duration = Duration::from_secs(30);
/// This keeps any time that the store names within what a clock can hold.
const LONGEST_LIFETIME: Duration = Duration::from_hours(100 * 365 * 24);

pub struct CertificateSchedule {
    jitter: Rng,
    due: Instant,
    expires: Instant,
    failures_in_a_row: u32,
    restart_place: RestartPlace,
}

impl CertificateSchedule {
    /// `lifetime` runs from `issued`.
    pub fn new(issued: Instant, lifetime: Duration, mut jitter: Rng) -> Self {
        let lifetime = lifetime.min(LONGEST_LIFETIME);
        let share = 2.0 / 3.0 - JITTER * jitter.f64();
        Self {
            jitter,
            due: issued + lifetime.mul_f64(share).max(SHORTEST_CYCLE),
            expires: issued + lifetime,
            failures_in_a_row: 0,
            restart_place: RestartPlace::AnotherPodIfPossible,
        }
    }

    pub fn due(&self) -> Instant {
        self.due
    }

    pub fn time_left(&self, now: Instant) -> Duration {
        self.expires.saturating_duration_since(now)
    }

    /// For an app that only gets a new certificate by a restart.
    pub fn restart_place(&self) -> RestartPlace {
        self.restart_place
    }

    /// The new pod has half of the time that is left. After that, the app restarts where it is.
    pub fn left_to_another_pod(&mut self, now: Instant) {
        self.failures_in_a_row = 0;
        self.due = now + (self.time_left(now) / 2).max(FIRST_PAUSE);
        self.restart_place = RestartPlace::ThisPod;
    }

    /// Pauses double, but shrink again towards the end, so that no certificate expires while the store is back.
    pub fn failed(&mut self, fault: &Refusal, now: Instant) {
        let first = if fault.retry {
            FIRST_PAUSE
        } else {
            FIRST_PAUSE_AFTER_A_REFUSAL
        };
        let doubled = first.saturating_mul(2u32.saturating_pow(self.failures_in_a_row));
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        let longest = match self.time_left(now) {
            Duration::ZERO => LONGEST_PAUSE_ONCE_EXPIRED,
            left => (left / 4).clamp(FIRST_PAUSE, LONGEST_PAUSE),
        };
        let pause = doubled.min(longest).mul_f64(1.0 - self.jitter.f64() / 2.0);
        self.due = now + pause.max(fault.retry_after());
    }
}

#[cfg(test)]
mod tests {
    use cloudtaser_protocol::Reason;
    use proptest::{prop_assert, proptest};

    use super::*;

    const DAY: Duration = Duration::from_hours(24);

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn an_outage_shorter_than_the_last_third_ends_before_the_certificate(
            seed: u64,
            seconds in 60u64..100_000_000,
            start in 0.0..1.0f64,
        ) {
            let issued = Instant::now();
            let lifetime = Duration::from_secs(seconds);
            let mut schedule = CertificateSchedule::new(issued, lifetime, Rng::with_seed(seed));
            prop_assert!((issued + lifetime.mul_f64(0.61)..=issued + lifetime * 2 / 3).contains(&schedule.due()));

            let outage_start = issued + lifetime.mul_f64(start);
            let outage = outage_start..outage_start + lifetime / 3 - FIRST_PAUSE;
            while outage.contains(&schedule.due()) {
                schedule.failed(&Reason::PortUnreachable.refuse("", ""), schedule.due());
            }
            prop_assert!(schedule.due() <= issued + lifetime);
        }
    }

    #[test]
    fn a_role_that_keeps_refusing_is_not_hammered() {
        let issued = Instant::now();
        let mut schedule = CertificateSchedule::new(issued, DAY, Rng::with_seed(1));
        let mut attempts_until = |end: Instant| {
            let mut attempts = 0;
            while schedule.due() < end {
                schedule.failed(&Reason::CertificateRefused.refuse("", ""), schedule.due());
                attempts += 1;
            }
            attempts
        };
        assert!((50..150).contains(&attempts_until(issued + DAY)));
        assert!((120..=240).contains(&attempts_until(issued + DAY + DAY / 24)));
    }

    #[test]
    fn a_pod_that_is_not_replaced_restarts_its_app_before_the_end() {
        let issued = Instant::now();
        let mut schedule = CertificateSchedule::new(issued, DAY, Rng::with_seed(1));
        assert_eq!(schedule.restart_place(), RestartPlace::AnotherPodIfPossible);
        schedule.left_to_another_pod(issued + DAY * 2 / 3);
        assert_eq!(schedule.due(), issued + DAY * 5 / 6);
        assert_eq!(schedule.restart_place(), RestartPlace::ThisPod);
    }
}
