//! Asks a Port what each of a pod's stand-ins has for an image, and tells the broker how that went.

use std::time::{Duration, Instant};

use cloudtaser_client::WaitLimit;
use cloudtaser_monitoring::labels;
use cloudtaser_protocol::Refusal;
use cloudtaser_protocol::node::MAX_PULL_STAND_INS;
use cloudtaser_protocol::wire::report::Kind;
use cloudtaser_protocol::wire::{PullRequest, RegistryCredential, Report};
use futures::future::join_all;

use crate::kubelet::Request;
use crate::service::Service;

/// It leaves time for the report before the provider gives up.
const DEADLINE: Duration = Duration::from_secs(24);

#[derive(Default)]
pub struct Outcome {
    pub credentials: Vec<RegistryCredential>,
    /// As with a missing pull secret, the other stand-ins' credentials are tried all the same.
    first_refusal: Option<Refusal>,
}

/// `stand_ins` has their names, with commas between them.
pub async fn fetch(service: &Service, request: &Request, stand_ins: &str) -> Outcome {
    let asks = stand_ins.split(',').take(MAX_PULL_STAND_INS).map(|name| {
        let pull = PullRequest {
            stand_in: name.into(),
            ..pull_of(request)
        };
        let limit = WaitLimit {
            deadline: Some(Instant::now() + DEADLINE),
            canceller: None,
        };
        service.ask(|client| client.pull(pull, limit))
    });
    let mut outcome = Outcome::default();
    for answer in join_all(asks).await {
        match answer {
            Ok(reply) => outcome.credentials.extend(reply.credentials),
            Err(refusal) => _ = outcome.first_refusal.get_or_insert(refusal),
        }
    }
    outcome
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
