//! A wrapper's stream: one request and one answer. A watch or a renewal is answered only when there is news.

mod caller;
mod delivery;
mod leases;
mod logins;
mod pod_token;
mod polling;
mod tickets;
mod waiting;

use std::time::Duration;

use cloudtaser_audit::{Event, Record};
use cloudtaser_link::framed;
use cloudtaser_protocol::limits::{MAX_PATH_BYTES, MAX_REQUEST_FRAME};
use cloudtaser_protocol::text::clipped;
use cloudtaser_protocol::wire::fetch_reply::Outcome;
use cloudtaser_protocol::wire::fetch_request::Purpose;
use cloudtaser_protocol::wire::{FetchReply, FetchRequest};
use cloudtaser_protocol::{PublicKey, Reason, Refusal, Relay};
use cloudtaser_store::{Store, StoreError, Token};
use futures::FutureExt;
pub use polling::Polling;
pub use tickets::TicketKeys;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use self::caller::Caller;
use self::waiting::Waiting;
use crate::greeting::{PEER_TIMEOUT, PeerStream};
use crate::port::Port;

const REPLY_DEADLINE: Duration = Duration::from_secs(30);
const REVOKE_ATTEMPTS: usize = 4;

impl Port {
    /// Returns a request that has to wait for its answer.
    pub async fn serve_wrapper(
        &self,
        relay: &Relay,
        stream: PeerStream,
        peer: PublicKey,
        request: Result<FetchRequest, Refusal>,
    ) -> Option<Box<Waiting>> {
        let mut record = Record::new(Event::Delivery);
        let admitted = request.and_then(|request| {
            let caller = self.admit(&request, peer, &mut record)?;
            Ok((
                self.limits.admit(&caller.identity.cluster)?,
                caller,
                request,
            ))
        });
        let refusal = match admitted {
            Ok((_place, caller, request))
                if matches!(record.event, Event::Delivery | Event::Rotation) =>
            {
                Box::pin(self.deliver(stream, request, &caller, record)).await;
                return None;
            }
            Ok((place, caller, request)) => {
                return self.take_on(stream, request, (caller, place), record).await;
            }
            Err(refusal) => {
                // The wrapper's next attempt then finds the new keys.
                if let Some(name) = record
                    .cluster
                    .as_ref()
                    .filter(|_| refusal.is(Reason::SigningKeyUnknown))
                    .and_then(|it| it.parse().ok())
                {
                    Box::pin(self.follow_issuer(&name, crate::signing_keys::WHEN_IN_DOUBT)).await;
                }
                self.refuse_noise(record, refusal).await
            }
        };
        // No cluster's limit counts this stream, so it waits for its peer to leave among the strangers.
        if let Some(guest) = self.limits.strangers.enter(relay.clone()) {
            guest
                .greet(
                    PEER_TIMEOUT,
                    answer(stream, Outcome::Refusal(refusal)).map(Some),
                )
                .await;
        }
        None
    }

    /// Records it, unless such refusals come in a flood.
    pub async fn refuse_noise(&self, record: Record, refusal: Refusal) -> Refusal {
        if self.limits.may_record_noise(
            record
                .cluster
                .clone()
                .filter(|_| record.container.is_some()),
        ) {
            return self.audit.refused(record, refusal).await;
        }
        self.audit.requests.count(&record, &refusal.reason);
        refusal
    }

    fn admit(
        &self,
        request: &FetchRequest,
        peer: PublicKey,
        record: &mut Record,
    ) -> Result<Caller, Refusal> {
        record.paths = request
            .paths
            .iter()
            .map(|path| clipped(path, MAX_PATH_BYTES).into())
            .collect();
        record.event = match Purpose::try_from(request.purpose) {
            Ok(Purpose::Start) => Event::Delivery,
            Ok(Purpose::Reread | Purpose::Replace) => Event::Rotation,
            Ok(Purpose::Watch) => Event::Watch,
            Ok(Purpose::Renew | Purpose::RenewToTheEnd) => Event::Renewal,
            Ok(Purpose::Revoke) => Event::Revocation,
            Err(_) => {
                return Err(
                    Reason::Malformed.refuse("the request is of a newer kind", "Upgrade the Port.")
                );
            }
        };
        let view = self.registry.current();
        let caller = caller::identify(request, &peer, &view.snapshot, record);
        // A stale copy can neither admit nor refuse a cluster.
        view.check_fresh()?;
        caller
    }
}

/// Its leases end with it. A token that cannot be revoked lapses after its period.
async fn revoke(store: &Store, token: &Token) -> Result<(), StoreError> {
    let (mut backoff, mut attempts) = (cloudtaser_link::Backoff::default(), 1..REVOKE_ATTEMPTS);
    loop {
        match store.revoke(token).await {
            // It has ended already, or its policy was deleted with its grant.
            Ok(()) | Err(StoreError::Denied) => return Ok(()),
            Err(_) if attempts.next().is_some() => backoff.wait().await,
            Err(error) => {
                tracing::warn!(
                    "a workload's token was not revoked and will lapse by itself: {error}"
                );
                return Err(error);
            }
        }
    }
}

async fn answer(mut stream: PeerStream, outcome: Outcome) {
    if send(&mut stream, outcome).await {
        see_off(stream).await;
    }
}

/// Returns whether the wrapper may have got it.
async fn send(stream: &mut PeerStream, outcome: Outcome) -> bool {
    let reply = FetchReply {
        outcome: Some(outcome),
    };
    matches!(
        timeout(REPLY_DEADLINE, Box::pin(framed::write(stream, &reply))).await,
        Ok(Ok(()))
    )
}

/// Closing on a peer that is still sending would break its write before it has read why.
async fn see_off(mut stream: PeerStream) {
    let until_it_leaves = async {
        stream.shutdown().await?;
        tokio::io::copy(
            &mut stream.take(4 * MAX_REQUEST_FRAME as u64),
            &mut tokio::io::sink(),
        )
        .await
    };
    _ = timeout(PEER_TIMEOUT, Box::pin(until_it_leaves)).await;
}
