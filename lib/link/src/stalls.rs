//! Some firewalls let a UDP handshake through and then drop the flow, so the handshake alone cannot choose a carrier.

use std::time::Duration;

use tokio::time::Instant;

use crate::LinkError;

/// A link that falls silent later than this has met an ordinary outage.
const EARLY: Duration = Duration::from_secs(60);
const STALLS_IN_A_ROW: u8 = 2;
/// After it, each try of UDP that stalls again costs the link about ten seconds.
const PAUSE: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Stalls {
    in_a_row: u8,
    avoided_until: Option<Instant>,
}

impl Stalls {
    /// A relay that cannot be reached at all gives `NoCarrier`, and so ends the row.
    pub fn note(&mut self, error: &LinkError, held_for: Duration) {
        let is_stall = matches!(error, LinkError::Silent) && held_for < EARLY;
        self.in_a_row = if is_stall {
            self.in_a_row.saturating_add(1)
        } else {
            0
        };
        if self.in_a_row >= STALLS_IN_A_ROW {
            self.avoided_until = Some(Instant::now() + PAUSE);
        }
    }

    pub fn avoids_udp(&self) -> bool {
        self.avoided_until.is_some_and(|end| Instant::now() < end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_early_silences_in_a_row_pause_udp_and_not_for_ever() {
        let (mut stalls, soon) = (Stalls::default(), Duration::from_secs(10));
        let outage =
            LinkError::NoCarrier(LinkError::Silent.into(), "TCP", LinkError::Silent.into());
        for (error, held_for) in [(&outage, Duration::ZERO), (&LinkError::Silent, EARLY)] {
            stalls.note(&LinkError::Silent, soon);
            stalls.note(error, held_for);
            assert!(!stalls.avoids_udp());
        }
        stalls.note(&LinkError::Silent, soon);
        stalls.note(&LinkError::Silent, soon);
        assert!(stalls.avoids_udp());
        tokio::time::sleep(PAUSE).await;
        assert!(!stalls.avoids_udp());
    }
}
