//! Asks a Port what each of a pod's stand-ins has for an image, and tells the broker how that went.

use std::time::{Duration, Instant};

use cloudtaser_client::WaitLimit;
use cloudtaser_monitoring::labels;
use cloudtaser_protocol::node::MAX_PULL_STAND_INS;
use cloudtaser_protocol::wire::report::Kind;
use cloudtaser_protocol::wire::{PullRequest, RegistryCredential, Report};
use cloudtaser_protocol::{Reason, Refusal};
use futures::future::join_all;
use tokio::time::timeout;

use crate::kubelet::Request;
use crate::patience::Wait;
use crate::service::Service;

const THREAD_GRACE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Outcome {
    pub credentials: Vec<RegistryCredential>,
    /// As with a missing pull secret, the other stand-ins' credentials are tried all the same.
    first_refusal: Option<Refusal>,
}

/// `stand_ins` has their names, with commas between them.
pub async fn fetch(
    service: &Service,
    request: &Request,
    pod_uid: &str,
    stand_ins: &str,
) -> Outcome {
    let patience = &service.patience;
    let wait = patience
        .choose(&service.runtime, pod_uid, &request.image)
        .await;
    let asks = stand_ins.split(',').take(MAX_PULL_STAND_INS).map(|name| {
        let pull = PullRequest {
            stand_in: name.into(),
            ..pull_of(request)
        };
        // The client's own limit only ends its thread, since that does not cover a look-up of the broker's name.
        let limit = WaitLimit {
            deadline: Some(Instant::now() + wait.duration() + THREAD_GRACE),
            canceller: None,
        };
        timeout(
            wait.duration(),
            service.ask(|client| client.pull(pull, limit)),
        )
    });
    let mut outcome = Outcome::default();
    let mut has_run_out = false;
    for answer in join_all(asks).await {
        has_run_out |= answer.is_err();
        match answer.unwrap_or_else(|_| Err(no_answer_within(wait))) {
            Ok(reply) => outcome.credentials.extend(reply.credentials),
            Err(refusal) => _ = outcome.first_refusal.get_or_insert(refusal),
        }
    }
    // While an outage lasts, a pod that has had the long wait goes on getting that, and so hears the outage's own reason.
    if has_run_out || (wait == Wait::Long && outcome.first_refusal.is_some()) {
        patience.note_miss(pod_uid, &request.image);
    } else if !outcome.credentials.is_empty() {
        patience.note_credentials(&request.image, wait);
    }
    outcome
}

fn no_answer_within(wait: Wait) -> Refusal {
    let next_step = match wait {
        Wait::Short => {
            "The kubelet tries without them, as for a public image, and its next try waits longer."
        }
        Wait::Long => "See: cloudtaser-cli target validate",
    };
    let cause = format!("no credentials came within {} s", wait.duration().as_secs());
    Reason::Other.refuse(cause, next_step)
}

pub async fn report(service: &Service, request: &Request, pod_uid: &str, outcome: Outcome) {
    let image = &request.image;
    let has_credentials = !outcome.credentials.is_empty();
    drop(outcome.credentials);
    let message = outcome
        .first_refusal
        .as_ref()
        .map(Refusal::one_line)
        .unwrap_or_default();
    let (kind, result) = match &outcome.first_refusal {
        _ if has_credentials => (Kind::PullServed, "served"),
        None => (Kind::PullUnmatched, "no entry"),
        Some(refusal) => {
            tracing::warn!(pod_uid, image, "the kubelet gets no credentials: {message}");
            (Kind::PullRefused, refusal.reason().name())
        }
    };
    tracing::debug!(pod_uid, image, result, "answered the kubelet");
    service
        .pulls_by_result
        .get_or_create(&labels([("result", &result)]))
        .inc();

    let report = Report {
        kind: kind.into(),
        message,
        ..Report::default()
    };
    let pull = pull_of(request);
    if let Err(refusal) = service.ask(|client| client.report_pull(pull, report)).await {
        tracing::debug!(pod_uid, reason = refusal.reason, "cannot report on a pull");
    }
}

fn pull_of(request: &Request) -> PullRequest {
    PullRequest {
        pod_token: Some(request.service_account_token.clone()),
        image: request.image.clone(),
        stand_in: String::new(),
    }
}
