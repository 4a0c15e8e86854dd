//! How often a path is polled. A Port with many paths polls a share of them in each of many short rounds, and each less
//! often, so that the store's load is even and grows slowly.

use std::time::Duration;

/// The short rounds in one `poll_seconds`.
const ROUNDS_IN_AN_INTERVAL: u32 = 10;
const POLLS_IN_A_SHORT_ROUND: usize = 80;
/// With the default interval, a wrapper then still hears of a change within 30 s.
const MOST_ROUNDS_BETWEEN_POLLS: u32 = 25;
const ROUNDS_BEFORE_CONFIRMING: u32 = 2;

#[derive(Clone, Copy)]
pub enum Pace {
    AllInEachRound,
    Spread { rounds_between_polls: u32 },
}

/// How many rounds a path has waited.
pub struct Wait(u32);

impl Pace {
    pub fn for_paths(count: usize) -> Self {
        let rounds = u32::try_from(count / POLLS_IN_A_SHORT_ROUND).unwrap_or(u32::MAX);
        if rounds <= ROUNDS_IN_AN_INTERVAL {
            return Self::AllInEachRound;
        }
        Self::Spread {
            rounds_between_polls: rounds.min(MOST_ROUNDS_BETWEEN_POLLS),
        }
    }

    pub fn between_rounds(self, interval: Duration) -> Duration {
        match self {
            Self::AllInEachRound => interval,
            Self::Spread { .. } => interval / ROUNDS_IN_AN_INTERVAL,
        }
    }

    /// Counts a round, and returns whether the path is due in it. `is_in_doubt` says that one poll has seen a change.
    pub fn is_due(self, wait: &mut Wait, is_in_doubt: bool) -> bool {
        wait.0 = wait.0.saturating_add(1);
        match self {
            Self::AllInEachRound => true,
            Self::Spread { .. } if is_in_doubt => wait.0 >= ROUNDS_BEFORE_CONFIRMING,
            Self::Spread {
                rounds_between_polls,
            } => wait.0 >= rounds_between_polls,
        }
    }
}

impl Wait {
    pub const NONE: Self = Self(0);

    /// So paths that come together are not polled together.
    pub fn of_a_new_path() -> Self {
        Self(fastrand::u32(..MOST_ROUNDS_BETWEEN_POLLS))
    }
}
