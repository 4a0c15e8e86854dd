//! Sealing and opening tickets, with the keys from the registry.

use std::time::{Duration, Instant};

use cloudtaser_protocol::wire::Ticket;
use cloudtaser_protocol::{Reason, Refusal, Secret};
use tokio::sync::Mutex;

use super::caller::Caller;
use crate::port::Port;

/// So a stolen key that was discarded stops working as soon as a suspension does.
const KEYS_LIFETIME: Duration = Duration::from_secs(5);
/// Before a ticket is called dead, the keys are no older than this. Another Port may have a newer one.
const KEYS_CERTAIN: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct TicketKeys(Mutex<Option<(Vec<Secret>, Instant)>>);

impl Port {
    pub(super) async fn seal_ticket(
        &self,
        caller: &Caller,
        ticket: &Ticket,
    ) -> Result<Secret, Refusal> {
        let sealed = self
            .ticket_keys(KEYS_LIFETIME)
            .await?
            .first()
            .and_then(|key| caller.holder().seal(ticket, key));
        sealed.ok_or_else(|| {
            let next_step = "Bring back an earlier version with `bao kv rollback`.";
            Reason::StoreReplyInvalid.refuse("the registry's record tickets is damaged", next_step)
        })
    }

    pub(super) async fn open_ticket(
        &self,
        caller: &Caller,
        sealed: &Secret,
    ) -> Result<Ticket, Refusal> {
        for age in [KEYS_LIFETIME, KEYS_CERTAIN] {
            if let Some(ticket) = self
                .ticket_keys(age)
                .await?
                .iter()
                .find_map(|key| caller.holder().open(sealed, key))
            {
                return Ok(ticket);
            }
        }
        Err(Reason::TicketDead.refuse(
            "the ticket is not this container's, or its key is no longer in the registry",
            "",
        ))
    }

    async fn ticket_keys(&self, no_older_than: Duration) -> Result<Vec<Secret>, Refusal> {
        let mut cached = self.ticket_keys.0.lock().await;
        match &*cached {
            Some((keys, read_at)) if read_at.elapsed() < no_older_than => Ok(keys.clone()),
            _ => {
                // Requests that queue here during an outage must not each wait for the store in turn.
                self.registry.current().check_fresh()?;
                Ok(cached
                    .insert((self.registry.ticket_keys().await?, Instant::now()))
                    .0
                    .clone())
            }
        }
    }
}
