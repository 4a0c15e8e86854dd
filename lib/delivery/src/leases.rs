//! One round of renewing a token and its leases.

use std::time::Duration;

use cloudtaser_protocol::wire::Lease;
use cloudtaser_protocol::{Reason, Refusal};
use cloudtaser_store::{RenewError, Store, StoreError, Token};
use jiff::Timestamp;
use tokio::time::sleep;

/// The store counts whole seconds.
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
/// A standby that has not heard of a new token says the same as of one that is gone.
const SECOND_LOOK: Duration = Duration::from_secs(2);

struct Standing {
    next_renewal: Duration,
    /// The store would extend a lease no further, and half of its duration is left to replace it in.
    is_ending: bool,
}

pub enum Round {
    /// The next is due after this long.
    Again(Duration),
    /// The wrapper has to hear of it. If it asked for the end, these leases go on after another is gone.
    News(Vec<Lease>),
    Dead(Refusal),
}

/// There is news once a lease nears its maximum age or, with `to_the_end`, once one is gone.
pub async fn round(
    store: &Store,
    token: &Token,
    leases: &[Lease],
    to_the_end: bool,
) -> Result<Round, StoreError> {
    let (mut standing, mut alive) = renew(store, token, leases).await;
    if matches!(standing, Err(RenewError::Gone)) {
        sleep(SECOND_LOOK).await;
        (standing, alive) = renew(store, token, leases).await;
    }
    Ok(match standing {
        Ok(standing) if standing.is_ending && !to_the_end => Round::News(Vec::new()),
        Ok(standing) => Round::Again(standing.next_renewal.max(SHORTEST_PAUSE)),
        Err(RenewError::Gone) if to_the_end && !alive.is_empty() => Round::News(alive),
        Err(RenewError::Gone) => {
            let paths = Vec::from_iter(leases.iter().map(|lease| lease.path.as_str())).join(", ");
            Round::Dead(
                Reason::TicketDead
                    .refuse(format!("a lease of {paths} has expired or was revoked"), ""),
            )
        }
        Err(RenewError::Store(error)) => return Err(error),
    })
}

/// Each is tried, so that one whose database is down does not let the others lapse. If some are gone, the rest come too.
async fn renew(
    store: &Store,
    token: &Token,
    leases: &[Lease],
) -> (Result<Standing, RenewError>, Vec<Lease>) {
    let mut results = vec![store.renew_token(token).await.map(|left| Standing {
        next_renewal: left / 3,
        is_ending: false,
    })];
    for lease in leases {
        let left = match lease.renewable {
            true => store.renew_lease(token, lease).await,
            false => {
                let age = Timestamp::now()
                    .as_second()
                    .saturating_sub(lease.issued_at)
                    .try_into()
                    .unwrap_or(0);
                lease
                    .seconds
                    .checked_sub(age)
                    .map(Duration::from_secs)
                    .ok_or(RenewError::Gone)
            }
        };
        results.push(left.map(|left| standing(Duration::from_secs(lease.seconds), left)));
    }
    let is_gone = |result: &Result<_, _>| matches!(result, Err(RenewError::Gone));
    if results.iter().any(is_gone) {
        let of_a_live_token = results
            .split_first()
            .filter(|(token, _)| !is_gone(token))
            .map_or(&[][..], |it| it.1);
        let alive = leases
            .iter()
            .zip(of_a_live_token)
            .filter(|(_, result)| !is_gone(result));
        return (
            Err(RenewError::Gone),
            alive.map(|(lease, _)| lease.clone()).collect(),
        );
    }
    let all = results.into_iter().try_fold(
        Standing {
            next_renewal: Duration::MAX,
            is_ending: false,
        },
        |all, one| {
            let one = one?;
            Ok(Standing {
                next_renewal: all.next_renewal.min(one.next_renewal),
                is_ending: all.is_ending || one.is_ending,
            })
        },
    );
    (all, Vec::new())
}

/// Renewing at a third leaves two thirds for an outage, and shows the maximum age before half is gone.
fn standing(duration: Duration, left: Duration) -> Standing {
    match left
        .checked_sub(duration / 2)
        .filter(|until_ending| !until_ending.is_zero())
    {
        Some(until_ending) => Standing {
            next_renewal: until_ending.min(duration / 3),
            is_ending: false,
        },
        None => Standing {
            next_renewal: left,
            is_ending: true,
        },
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_lease_never_lapses_and_ends_with_about_half_left(seconds in 6..5000u64, extra in 0..20_000u64) {
            let (duration, maximum) = (Duration::from_secs(seconds), Duration::from_secs(seconds + extra));
            let mut now = Duration::ZERO;
            loop {
                let left = Duration::from_secs(duration.min(maximum - now).as_secs());
                let Standing { next_renewal, is_ending } = standing(duration, left);
                prop_assert!(left + Duration::from_secs(2) > duration / 2);
                if is_ending {
                    prop_assert!(maximum - now < duration / 2 + Duration::from_secs(1));
                    break;
                }
                now += next_renewal.max(SHORTEST_PAUSE);
            }
        }
    }
}
