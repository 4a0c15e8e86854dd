//! Whose turn it is in the lab. Every test has a thread, and waits here.
//!
//! Those that need the lab to themselves come last, since each would otherwise leave it half idle while the others end.

use std::sync::{Condvar, Mutex};

/// More would only compete for two cores.
const SHARING_AT_ONCE: usize = 4;

static TESTS: Mutex<Tests> = Mutex::new(Tests {
    waiting_to_share: 0,
    sharing: 0,
    has_one_alone: false,
});
static TURN_ENDED: Condvar = Condvar::new();

struct Tests {
    waiting_to_share: usize,
    sharing: usize,
    has_one_alone: bool,
}

pub enum Turn {
    Shared,
    /// For a test that disturbs the operator or the EU side. All is put back after it.
    Alone,
}

impl Turn {
    pub fn wait_to_share() -> Self {
        let mut tests = TESTS.lock().unwrap();
        tests.waiting_to_share += 1;
        let is_full = |tests: &mut Tests| tests.has_one_alone || tests.sharing == SHARING_AT_ONCE;
        let mut tests = TURN_ENDED.wait_while(tests, is_full).unwrap();
        tests.waiting_to_share -= 1;
        tests.sharing += 1;
        Self::Shared
    }

    pub fn wait_to_be_alone() -> Self {
        let is_wanted =
            |tests: &mut Tests| tests.has_one_alone || tests.sharing + tests.waiting_to_share > 0;
        TURN_ENDED
            .wait_while(TESTS.lock().unwrap(), is_wanted)
            .unwrap()
            .has_one_alone = true;
        Self::Alone
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut tests = TESTS.lock().unwrap();
        match self {
            Self::Shared => tests.sharing -= 1,
            Self::Alone => tests.has_one_alone = false,
        }
        TURN_ENDED.notify_all();
    }
}
