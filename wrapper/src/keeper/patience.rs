//! The pauses between attempts. Jitter spreads out the pods that all lost their Port in the same instant.

use std::thread;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use cloudtaser_protocol::Refusal;

use crate::log;

pub struct Patience {
    pauses: ExponentialBackoff,
    attempted_at: Instant,
    last_reason: String,
}

impl Patience {
    const LONGEST: Duration = Duration::from_secs(5);
    /// A refusal takes a person to mend, and each is recorded in the EU.
    const AFTER_A_REFUSAL: Duration = Duration::from_secs(20);
    /// An attempt that lasted so long had got through.
    const SETTLED: Duration = Duration::from_secs(30);

    pub fn new() -> Self {
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(100))
            .with_max_delay(Self::LONGEST);
        Self {
            pauses: pauses.with_jitter().without_max_times().build(),
            attempted_at: Instant::now(),
            last_reason: String::new(),
        }
    }

    /// Logs a fault once, and not at each attempt.
    pub fn wait_after(&mut self, task: &str, fault: &Refusal) {
        if self.attempted_at.elapsed() > Self::SETTLED {
            *self = Self::new();
        }
        if std::mem::replace(&mut self.last_reason, fault.reason.clone()) != fault.reason {
            log(format_args!("retrying {task}: {}", fault.one_line()));
        }
        let pause = self.pauses.next().unwrap_or(Self::LONGEST);
        thread::sleep(
            pause
                + if fault.retry {
                    fault.retry_after()
                } else {
                    Self::AFTER_A_REFUSAL
                },
        );
        self.attempted_at = Instant::now();
    }
}
