//! The requests that show a ticket and carry no value: a watch, a renewal and a revocation.

use cloudtaser_audit::Record;
use cloudtaser_link::limits::Place;
use cloudtaser_protocol::wire::fetch_reply::Outcome;
use cloudtaser_protocol::wire::fetch_request::Purpose;
use cloudtaser_protocol::wire::{FetchRequest, Notice, Ticket};
use cloudtaser_protocol::{Label, Reason, Refusal, Secret};
use cloudtaser_store::Token;
use tokio::io::AsyncReadExt;
use tokio::sync::OwnedSemaphorePermit;

use super::caller::Caller;
use super::{answer, revoke};
use crate::greeting::PeerStream;
use crate::port::Port;
use crate::store_fault;

/// All that is kept of a request that may wait for months.
pub struct Waiting {
    stream: PeerStream,
    caller: Caller,
    ticket: Ticket,
    purpose: Purpose,
    _places: (Place<Label>, Option<OwnedSemaphorePermit>),
}

impl Port {
    /// Nothing, if it was refused.
    pub(super) async fn take_on(
        &self,
        stream: PeerStream,
        request: FetchRequest,
        (caller, of_the_cluster): (Caller, Place<Label>),
        mut record: Record,
    ) -> Option<Box<Waiting>> {
        let purpose = request.purpose();
        let (ticket, of_a_watcher) = match self
            .check_ticket(&caller, &request.ticket.unwrap_or_default(), purpose)
            .await
        {
            Ok(checked) => checked,
            Err(refusal) => {
                answer(
                    stream,
                    Outcome::Refusal(self.audit.refused(record, refusal).await),
                )
                .await;
                return None;
            }
        };
        if purpose != Purpose::Watch {
            record.paths = ticket
                .leases
                .iter()
                .map(|lease| lease.path.clone())
                .collect();
            // It releases nothing, so a full disk here must not end a running app's lease.
            _ = self.audit.allowed(record).await;
        }
        Some(Box::new(Waiting {
            stream,
            caller,
            ticket,
            purpose,
            _places: (of_the_cluster, of_a_watcher),
        }))
    }

    pub async fn attend(&self, mut waiting: Box<Waiting>) {
        let (ticket, caller, purpose) = (
            std::mem::take(&mut waiting.ticket),
            &waiting.caller,
            waiting.purpose,
        );
        let token = ticket.store_token.clone().map(Token);
        let outcome = match purpose {
            Purpose::Revoke => Some(self.wait_for_news(caller, ticket, purpose).await),
            _ => tokio::select! {
                outcome = self.wait_for_news(caller, ticket, purpose) => Some(outcome),
                // The wrapper sends nothing more, so this is its end.
                _ = waiting.stream.read_u8() => None,
                refusal = self.no_longer_admitted(caller) => Some(Err(refusal)),
            },
        };
        let is_revoked = caller
            .check_standing(&self.registry.current().snapshot)
            .is_err_and(|it| it.is(Reason::ClusterRevoked));
        if let Some(token) = token.filter(|_| is_revoked) {
            _ = Box::pin(revoke(&self.registry.store().client, &token)).await;
        }
        if let Some(outcome) = outcome {
            Box::pin(answer(
                waiting.stream,
                outcome.map_or_else(Outcome::Refusal, Outcome::Notice),
            ))
            .await;
        }
    }

    async fn check_ticket(
        &self,
        caller: &Caller,
        sealed: &Secret,
        purpose: Purpose,
    ) -> Result<(Ticket, Option<OwnedSemaphorePermit>), Refusal> {
        let place = (purpose == Purpose::Watch)
            .then(|| self.limits.admit_watcher())
            .transpose()?;
        let ticket = self.open_ticket(caller, sealed).await?;
        if (purpose == Purpose::Watch) == ticket.store_token.is_some() {
            return Err(Reason::Malformed
                .refuse("the ticket is of the other kind", "Use cloudtaser-wrapper."));
        }
        Ok((ticket, place))
    }

    async fn wait_for_news(
        &self,
        caller: &Caller,
        ticket: Ticket,
        purpose: Purpose,
    ) -> Result<Notice, Refusal> {
        let Some(token) = ticket.store_token.map(Token) else {
            let marks = self.polling.changed(&caller.identity, ticket.marks).await;
            let seen = Box::pin(self.seal_ticket(
                caller,
                &Ticket {
                    marks,
                    ..Ticket::default()
                },
            ))
            .await?;
            return Ok(Notice {
                watch_ticket: Some(seen),
                lease_ticket: None,
            });
        };
        if purpose == Purpose::Revoke {
            let revoked = Box::pin(revoke(&self.registry.store().client, &token)).await;
            return revoked
                .map(|()| Notice::default())
                .map_err(store_fault::of_request);
        }
        let leases =
            Box::pin(self.keep_leases(&token, &ticket.leases, purpose == Purpose::RenewToTheEnd))
                .await?;
        if leases.is_empty() {
            return Ok(Notice::default());
        }
        let rest = Ticket {
            store_token: Some(token.0),
            leases,
            ..Ticket::default()
        };
        Ok(Notice {
            lease_ticket: Some(Box::pin(self.seal_ticket(caller, &rest)).await?),
            watch_ticket: None,
        })
    }

    async fn no_longer_admitted(&self, caller: &Caller) -> Refusal {
        let mut changes = self.registry.changes();
        loop {
            if let Err(refusal) = caller.check_standing(&changes.borrow_and_update().snapshot) {
                return refusal;
            }
            // The sender is this Port's own.
            _ = changes.changed().await;
        }
    }
}
