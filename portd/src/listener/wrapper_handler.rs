//! A wrapper's stream has one request and one answer. This admits the request, and passes it on by its purpose.

use std::sync::Arc;

use cloudtaser_audit::{DataKeyUse, Event, Record, VolumeUse};
use cloudtaser_protocol::limits::MAX_PATH_BYTES;
use cloudtaser_protocol::text::clipped;
use cloudtaser_protocol::transit::{MAX_CONTEXT_BYTES, version_of};
use cloudtaser_protocol::wire::fetch_request::Purpose;
use cloudtaser_protocol::wire::key_request::Operation;
use cloudtaser_protocol::wire::{FetchRequest, KeyRequest};
use cloudtaser_protocol::{PublicKey, Reason, Refusal, Relay};

use super::fetch_handler::FetchHandler;
use super::handshake::PeerStream;
use super::reply::send_refusal_and_close;
use super::ticket_handler::{TicketHandler, TicketPurpose, TicketRequest};
use crate::audit::AuditLog;
use crate::callers::{CallerCheck, Callers, Verified};
use crate::limits::{PEER_TIMEOUT, StreamLimits};
use crate::signing_keys::SigningKeys;
use crate::subscriptions::RenewUntil;

pub struct WrapperHandler {
    pub callers: Callers,
    pub signing_keys: Arc<SigningKeys>,
    pub audit: Arc<AuditLog>,
    pub stream_limits: Arc<StreamLimits>,
    pub fetches: FetchHandler,
    pub ticket_requests: TicketHandler,
}

impl WrapperHandler {
    /// Returns a request that has to wait for its answer, so that this future's memory is freed before the wait.
    pub async fn serve(
        &self,
        relay: &Relay,
        stream: PeerStream,
        peer: PublicKey,
        request: Result<FetchRequest, Refusal>,
    ) -> Option<TicketRequest> {
        let request = match request {
            Ok(request) => request,
            Err(refusal) => {
                let record = Record::new(Event::Delivery);
                self.refuse(relay, stream, record, refusal).await;
                return None;
            }
        };

        let CallerCheck { verified, outcome } = self.callers.admit(&request, peer).await;
        let record = record_of(&request, &verified);
        let admitted = match outcome {
            Ok(admitted) => admitted,
            Err(refusal) => {
                // No limit counts the memory of a refused request, so it goes before the waits below.
                drop(request);
                if refusal.is(Reason::SigningKeyUnknown)
                    && let Some(cluster) = &verified.cluster
                {
                    // The wrapper's next attempt then finds the new keys.
                    Box::pin(self.signing_keys.look_for_new_keys(cluster)).await;
                }
                self.refuse(relay, stream, record, refusal).await;
                return None;
            }
        };

        tracing::debug!(
            request = record.request,
            cluster = %admitted.caller.identity.cluster,
            workload = %admitted.caller.identity.workload,
            purpose = ?request.purpose(),
            "admitted a request"
        );
        let purpose = match request.purpose() {
            Purpose::Start
            | Purpose::Reread
            | Purpose::Replace
            | Purpose::Check
            | Purpose::Call
            | Purpose::Key
            | Purpose::Volume
            | Purpose::Pull => {
                Box::pin(
                    self.fetches
                        .serve(stream, &admitted.caller, request, record),
                )
                .await;
                return None;
            }
            Purpose::Watch => TicketPurpose::Watch,
            Purpose::Renew => TicketPurpose::Renew(RenewUntil::NewCredentialsAreDue),
            Purpose::RenewToTheEnd => TicketPurpose::Renew(RenewUntil::LeaseHasEnded),
            Purpose::Revoke => TicketPurpose::Revoke,
        };
        let sealed = request.ticket.unwrap_or_default();
        self.ticket_requests
            .accept_ticket_request(stream, admitted, purpose, &sealed, record)
            .await
    }

    async fn refuse(&self, relay: &Relay, stream: PeerStream, record: Record, refusal: Refusal) {
        let refusal = self.audit.refuse_with_limited_audit(record, refusal).await;
        // No cluster's limit counts this stream, so it counts as unidentified again until its peer has left.
        if let Some(slot) = self.stream_limits.admit_unidentified(relay) {
            let reply = async {
                send_refusal_and_close(stream, refusal).await;
                Some(())
            };
            slot.hold_during(PEER_TIMEOUT, reply).await;
        }
    }
}

/// The start of a request's audit record: what it asks for, and as much of who asks as was verified.
fn record_of(request: &FetchRequest, verified: &Verified) -> Record {
    // A purpose that this Port does not know reads as `Start`. Its request is refused, and recorded as a delivery.
    let is_exec = verified
        .container
        .as_ref()
        .is_some_and(|container| container.exec);
    let event = match request.purpose() {
        Purpose::Start | Purpose::Reread | Purpose::Replace if is_exec => Event::Exec,
        Purpose::Start => Event::Delivery,
        Purpose::Reread | Purpose::Replace => Event::Rotation,
        Purpose::Watch | Purpose::Check => Event::Watch,
        Purpose::Renew | Purpose::RenewToTheEnd => Event::Renewal,
        Purpose::Call => Event::Certificate,
        Purpose::Pull => Event::Pull,
        Purpose::Key => Event::Transit,
        Purpose::Volume => Event::Volume,
        Purpose::Revoke => Event::Revocation,
    };
    let paths = request
        .paths
        .iter()
        .chain(request.call.as_ref().map(|call| &call.path))
        .chain(request.key.as_ref().map(|key| &key.path))
        .chain(verified.claim.as_ref().map(|claim| &claim.key_path));
    Record {
        cluster: verified.cluster.as_ref().map(ToString::to_string),
        container: verified.container.clone(),
        role: verified.role.as_ref().map(ToString::to_string),
        paths: paths
            .map(|path| clipped(path, MAX_PATH_BYTES).into())
            .collect(),
        data_key: request.key.as_ref().and_then(data_key_use),
        volume: verified.claim.as_ref().map(|claim| {
            Box::new(VolumeUse {
                claim: clipped(&claim.name, MAX_PATH_BYTES).into(),
                ..VolumeUse::default()
            })
        }),
        ..Record::new(event)
    }
}

fn data_key_use(request: &KeyRequest) -> Option<DataKeyUse> {
    let operation = match request.operation() {
        Operation::Check => return None,
        Operation::NewDataKey => "new",
        Operation::Unwrap => "unwrap",
    };
    Some(DataKeyUse {
        operation: operation.into(),
        context: clipped(&request.context, MAX_CONTEXT_BYTES).into(),
        key_version: version_of(&request.wrapped_key),
    })
}
