//! A request for values, in four steps: fetch them, record that, answer, and revoke the logins.

use std::sync::Arc;
use std::time::Instant;

use cloudtaser_audit::Record;
use cloudtaser_delivery::Login;
use cloudtaser_protocol::transit::version_of;
use cloudtaser_protocol::wire::fetch_reply::Outcome;
use cloudtaser_protocol::wire::fetch_request::Purpose;
use cloudtaser_protocol::wire::volume_reply::Action;
use cloudtaser_protocol::wire::{CallReply, Delivery, FetchRequest, KeyReply, PullReply};
use cloudtaser_protocol::{Refusal, Secret};
use cloudtaser_store::Store;
use futures::future::join_all;

use super::handshake::PeerStream;
use super::reply::{close_after_peer, send_to_wrapper};
use crate::audit::AuditLog;
use crate::callers::Caller;
use crate::drain::Drain;
use crate::fetcher::{Fetched, Fetcher, PathsRead, Values};
use crate::revocation::{Revoker, discard_token};
use crate::status_recorder::StatusRecorder;

pub struct FetchHandler {
    pub fetcher: Fetcher,
    pub revoker: Arc<Revoker>,
    pub audit: Arc<AuditLog>,
    pub recorder: Arc<StatusRecorder>,
    pub drain: Arc<Drain>,
}

/// An answer that may leave.
struct Answer {
    outcome: Outcome,
    /// The token that has to stay alive for the leases in the answer.
    leaseholder: Option<Secret>,
}

impl FetchHandler {
    pub async fn serve(
        &self,
        mut stream: PeerStream,
        caller: &Caller,
        request: FetchRequest,
        mut record: Record,
    ) {
        let _delays_exit = self.drain.delay_exit();
        let started = Instant::now();
        let requester = record.clone();

        let Fetched {
            outcome,
            paths,
            mut logins,
            store,
        } = self.fetcher.fetch(caller, &request).await;
        if let Some(PathsRead {
            paths,
            shared_roles,
            serial_number,
        }) = paths
        {
            record.paths = paths.iter().map(ToString::to_string).collect();
            record.shared_roles = shared_roles;
            record.serial_number = serial_number;
        }

        let answer = match outcome {
            // As with a watch, no value leaves, and only a refusal is recorded.
            Ok(_) if request.purpose() == Purpose::Check => Answer::empty(),
            // Nothing was issued here either. The wrapper makes the key that the role wants, and asks again.
            Ok(Values::Called(reply)) if reply.key_demand.is_some() => Answer::of_call(reply),
            // The stand-in is for other images, as it is for a pod's public ones.
            Ok(Values::Pulled { reply, .. }) if reply.credentials.is_empty() => {
                Answer::of_pull(reply, None)
            }
            // A check of a Transit key gives only its versions.
            Ok(Values::Key(reply)) if reply.data_key.is_none() => Answer::of_key(reply),
            Ok(values) => self.record_delivery(record, values).await,
            Err(refusal) => Answer::refusal(self.audit.refuse(record, refusal).await),
        };
        // The request holds the pod token, which need not stay in memory while a slow wrapper reads.
        drop(request);
        let seconds = started.elapsed().as_secs_f64();
        self.audit.metrics.delivery_seconds.observe(seconds);

        let is_sent = send_to_wrapper(&mut stream, answer.outcome).await;
        if is_sent && let Some(leaseholder) = &answer.leaseholder {
            logins.retain(|login| login.token.0 != *leaseholder);
        }

        let revocations = logins
            .into_iter()
            .map(|login| self.end_login(&store, login, &requester));
        tokio::join!(close_after_peer(stream), join_all(revocations));
    }

    /// This is the only place that puts values into an answer, and it does so after their record is on disk.
    async fn record_delivery(&self, mut record: Record, values: Values) -> Answer {
        if let (Values::Key(reply), Some(data_key)) = (&values, &mut record.data_key) {
            data_key.key_version = version_of(&reply.wrapped_key).or(data_key.key_version);
        }
        if let (Values::Volume(reply), Some(volume)) = (&values, &mut record.volume) {
            let action = match reply.action() {
                Action::Open => "open",
                Action::Format => "format",
                Action::RestoreHeader => "restore-header",
            };
            volume.action = Some(action.into());
            volume.id = Some(reply.volume_id.clone());
        }
        let request_id = match self.audit.record_allowed(record).await {
            Ok(request_id) => request_id,
            Err(refusal) => return Answer::refusal(refusal),
        };
        self.recorder.note_delivery();
        match values {
            Values::Read {
                delivery,
                leaseholder,
            } => Answer {
                outcome: Outcome::Delivery(Delivery {
                    request_id,
                    ..delivery
                }),
                leaseholder,
            },
            Values::Pulled { reply, leaseholder } => Answer::of_pull(reply, leaseholder),
            Values::Key(reply) => Answer::of_key(reply),
            Values::Volume(reply) => Answer {
                outcome: Outcome::VolumeReply(reply),
                leaseholder: None,
            },
            Values::Called(reply) => Answer::of_call(CallReply {
                request_id,
                ..reply
            }),
        }
    }

    async fn end_login(&self, store: &Store, login: Login, requester: &Record) {
        let leases = login.leases();
        if leases.is_empty() {
            // Otherwise another fetch still uses it, and ends it.
            if let Some(token) = Arc::into_inner(login.token) {
                self.fetcher.give_way_to_pending_reads().await;
                discard_token(store, &token).await;
            }
        } else {
            // No wrapper has got these leases. The revoker logs and records a failure.
            _ = self
                .revoker
                .end_leases(store, &login.token, &leases, requester)
                .await;
        }
    }
}

impl Answer {
    fn empty() -> Self {
        Self {
            outcome: Outcome::Delivery(Delivery::default()),
            leaseholder: None,
        }
    }

    fn of_call(reply: CallReply) -> Self {
        Self {
            outcome: Outcome::CallReply(reply),
            leaseholder: None,
        }
    }

    fn of_key(reply: KeyReply) -> Self {
        Self {
            outcome: Outcome::KeyReply(reply),
            leaseholder: None,
        }
    }

    fn of_pull(reply: PullReply, leaseholder: Option<Secret>) -> Self {
        Self {
            outcome: Outcome::PullReply(reply),
            leaseholder,
        }
    }

    fn refusal(refusal: Refusal) -> Self {
        Self {
            outcome: Outcome::Refusal(refusal),
            leaseholder: None,
        }
    }
}
