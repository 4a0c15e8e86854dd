//! Acts on what a running wrapper reports: the broker writes an Event, sets the pod's condition, or has an outdated pod
//! replaced.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use cloudtaser_kube_api::container_paths::variable_paths;
use cloudtaser_kube_api::pod::{CURRENT_PREFIX, READABLE_PREFIX};
use cloudtaser_kube_api::{CallError, call, events, pulls};
use cloudtaser_protocol::launch::may_have_lease;
use cloudtaser_protocol::text::clipped;
use cloudtaser_protocol::wire::report::Kind;
use cloudtaser_protocol::wire::{Report, ReportReply};
use cloudtaser_protocol::{Reason, Refusal};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::{Value, json};

use crate::pod::{container_named, rotates_by_restart};
use crate::replacement::{self, Progress};

/// A container gets one Event of each reason in this time, however much it reports.
const EVENT_WINDOW_SECONDS: i64 = 10;
const MAX_MESSAGE_LENGTH: usize = 800;

pub async fn handle(
    api: &Client,
    pod: &Pod,
    container: &str,
    report: &Report,
) -> Result<ReportReply, Refusal> {
    tracing::debug!(pod = pod.name_any(), container, kind = ?report.kind(), "a wrapper reports");
    let message = clipped(&report.message, MAX_MESSAGE_LENGTH).into_owned();
    let response = match report.kind() {
        Kind::Stopping => {
            let replacing = replacement::is_under_way(api, pod)
                .await
                .map_err(api_server_unavailable)?;
            return Ok(ReportReply {
                replacing,
                ..ReportReply::default()
            });
        }
        Kind::Readable => {
            set_readable_condition(api, pod, container, Readability::Readable).await?;
            return Ok(ReportReply::default());
        }
        Kind::CheckedCurrent | Kind::CheckedOutdated | Kind::CheckFailed => {
            set_conditions(
                api,
                pod,
                vec![current_condition(container, report, &message)?],
            )
            .await?;
            return Ok(ReportReply::default());
        }
        Kind::Outdated => {
            check_may_restart(pod, container)?;
            let outdated_for = Duration::from_secs(report.outdated_seconds.into());
            let progress = replacement::request(api, pod, outdated_for, report.restarts_in_a_row)
                .await
                .map_err(api_server_unavailable)?;
            Response::to_outdated(progress, message)
        }
        Kind::Rotated => Response::with_event(EventReason::SecretsRotated, message),
        Kind::NotRotated => {
            if report.is_unreadable {
                let readability = Readability::Refused { why: &message };
                set_readable_condition(api, pod, container, readability).await?;
            }
            Response::with_event(EventReason::SecretsNotRotated, message)
        }
        Kind::LeaseEnding => Response::with_event(EventReason::LeaseEnding, message),
        Kind::PullServed | Kind::PullRefused | Kind::PullUnmatched => {
            return Err(Reason::Malformed.refuse("only a node reports on a pull", ""));
        }
        Kind::Unspecified => {
            return Err(
                Reason::Malformed.refuse("the report is of a newer kind", "Upgrade the chart.")
            );
        }
    };
    if let Some(event) = &response.event
        && deserves_an_event(report, &response.reply)
    {
        write_event(api, pod, container, event).await?;
    }
    Ok(response.reply)
}

/// The kubelet does not say why it has no credentials, so the pod's conditions do.
pub async fn handle_pull(
    api: &Client,
    pod: &Pod,
    containers: &[String],
    report: &Report,
) -> Result<(), Refusal> {
    let message = clipped(&report.message, MAX_MESSAGE_LENGTH).into_owned();
    let (status, reason) = match report.kind() {
        Kind::PullServed => ("True", pulls::SERVED),
        Kind::PullUnmatched => ("False", pulls::UNMATCHED),
        _ => ("False", pulls::REFUSED),
    };
    let conditions = containers.iter().map(|container| {
        json!({
            "type": format!("{}{container}", pulls::CONDITION_PREFIX),
            "status": status,
            "reason": reason,
            "message": message,
            "lastTransitionTime": Time(Timestamp::now()),
        })
    });
    set_conditions(api, pod, conditions.collect()).await?;
    if reason == pulls::REFUSED
        && let Some(container) = containers.first()
    {
        let event = PodEvent {
            reason: EventReason::PullRefused,
            message,
        };
        write_event(api, pod, container, &event).await?;
    }
    Ok(())
}

/// What the broker answers, and what it tells the pod's owner.
struct Response {
    reply: ReportReply,
    event: Option<PodEvent>,
}

struct PodEvent {
    reason: EventReason,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum EventReason {
    SecretsRotated,
    SecretsNotRotated,
    LeaseEnding,
    PullRefused,
}

enum Readability<'a> {
    Readable,
    Refused { why: &'a str },
}

impl Response {
    fn with_event(reason: EventReason, message: String) -> Self {
        Self {
            reply: ReportReply::default(),
            event: Some(PodEvent { reason, message }),
        }
    }

    fn to_outdated(progress: Progress, message: String) -> Self {
        match progress {
            Progress::Wait => Self {
                reply: ReportReply {
                    wait: true,
                    ..ReportReply::default()
                },
                event: None,
            },
            Progress::Restarted | Progress::UnderWay => Self {
                reply: ReportReply {
                    wait: false,
                    replacing: true,
                    restarted: progress == Progress::Restarted,
                },
                event: Some(PodEvent {
                    reason: EventReason::SecretsRotated,
                    message: format!("{message}. The pod is being replaced"),
                }),
            },
            Progress::RefusedByAdmission(why) => Self::with_event(
                EventReason::SecretsNotRotated,
                format!("{message}. The pod stays for now: {why}"),
            ),
            Progress::LeftToOwner => Self::with_event(
                EventReason::SecretsNotRotated,
                format!(
                    "{message}. Its controller is paused, has a partition or has the strategy OnDelete, so delete the \
                     pod when it suits you"
                ),
            ),
        }
    }
}

impl EventReason {
    fn name(self) -> &'static str {
        match self {
            Self::SecretsRotated => "SecretsRotated",
            Self::SecretsNotRotated => "SecretsNotRotated",
            Self::LeaseEnding => "LeaseEnding",
            Self::PullRefused => "PullCredentialsRefused",
        }
    }

    fn event_type(self) -> &'static str {
        match self {
            Self::SecretsRotated => "Normal",
            Self::SecretsNotRotated | Self::LeaseEnding | Self::PullRefused => "Warning",
        }
    }
}

/// A repeated report has had its Event. It gets another only if it is the one that starts a restart.
fn deserves_an_event(report: &Report, reply: &ReportReply) -> bool {
    let is_first_restart = reply.restarted && report.restarts_in_a_row == 0;
    !report.is_repeated || is_first_restart
}

/// Nobody can edit a pod's settings, so a process in a container that needs no restarts cannot cause one.
fn check_may_restart(pod: &Pod, container_name: &str) -> Result<(), Refusal> {
    let container = container_named(pod, container_name)?;
    if rotates_by_restart(container) || may_have_lease(&variable_paths(container)) {
        return Ok(());
    }
    Err(Reason::Malformed.refuse(
        "this container was not admitted with the rotation `restart`",
        "",
    ))
}

/// Admission and the CLI read this condition, which outlasts an Event.
async fn set_readable_condition(
    api: &Client,
    pod: &Pod,
    container: &str,
    readability: Readability<'_>,
) -> Result<(), Refusal> {
    let (status, reason, message) = match readability {
        Readability::Readable => ("True", "Readable", ""),
        Readability::Refused { why } => ("False", "Refused", why),
    };
    let condition = json!({
        "type": format!("{READABLE_PREFIX}{container}"),
        "status": status,
        "reason": reason,
        "message": message,
        "lastTransitionTime": Time(Timestamp::now()),
    });
    set_conditions(api, pod, vec![condition]).await
}

/// `target workloads` reads this condition.
fn current_condition(container: &str, report: &Report, message: &str) -> Result<Value, Refusal> {
    let (status, reason) = match report.kind() {
        Kind::CheckedCurrent => ("True", "Current"),
        Kind::CheckedOutdated => ("False", "Outdated"),
        _ => ("Unknown", "CheckFailed"),
    };
    let Ok(check) = Timestamp::from_second(report.check) else {
        return Err(Reason::Malformed.refuse("the check is not named by a time", ""));
    };
    Ok(json!({
        "type": format!("{CURRENT_PREFIX}{container}"),
        "status": status,
        "reason": reason,
        "message": message,
        "lastProbeTime": Time(check),
        "lastTransitionTime": Time(Timestamp::now()),
    }))
}

pub async fn set_conditions(
    api: &Client,
    pod: &Pod,
    conditions: Vec<Value>,
) -> Result<(), Refusal> {
    let patch = Patch::Strategic(json!({
        "metadata": { "uid": pod.uid() },
        "status": { "conditions": conditions },
    }));
    let pods = Api::<Pod>::namespaced(api.clone(), &pod.namespace().unwrap_or_default());
    call(pods.patch_status(&pod.name_any(), &PatchParams::default(), &patch))
        .await
        .map_err(api_server_unavailable)?;
    Ok(())
}

async fn write_event(
    api: &Client,
    pod: &Pod,
    container: &str,
    PodEvent { reason, message }: &PodEvent,
) -> Result<(), Refusal> {
    let now = Timestamp::now();
    let mut event = events::event(
        pod.object_ref(&()),
        (reason.event_type(), reason.name()),
        &format!("container {container}: {message}"),
        Some(Time(now)),
    );
    event.metadata.name = Some(event_name(pod, container, *reason, now));
    events::write(api, &event)
        .await
        .map_err(api_server_unavailable)
}

/// The name stays the same throughout a window, so the API server refuses all but the first Event as a conflict.
fn event_name(pod: &Pod, container: &str, reason: EventReason, now: Timestamp) -> String {
    let window = now.as_second() / EVENT_WINDOW_SECONDS;
    let mut hasher = DefaultHasher::new();
    (container, reason.name(), window).hash(&mut hasher);
    format!("{}.{:016x}", pod.uid().unwrap_or_default(), hasher.finish())
}

fn api_server_unavailable(error: CallError) -> Refusal {
    Reason::ApiServerUnavailable.refuse(
        format!("the broker cannot act on the report: {error}"),
        "Check the API server and the operator's rights.",
    )
}

#[cfg(test)]
mod tests {
    use cloudtaser_protocol::launch::{ROTATION, SECRET_PATHS, SETTING_PREFIX};

    use super::*;

    #[test]
    fn a_container_has_one_event_name_for_each_reason_and_window() {
        let name = |container, reason, second| {
            let now = Timestamp::from_second(second).unwrap();
            event_name(&Pod::default(), container, reason, now)
        };
        let first = name("app", EventReason::LeaseEnding, 100);
        assert_eq!(first, name("app", EventReason::LeaseEnding, 109));
        assert_ne!(first, name("app", EventReason::LeaseEnding, 110));
        assert_ne!(first, name("app", EventReason::SecretsRotated, 100));
        assert_ne!(first, name("other", EventReason::LeaseEnding, 100));
    }

    #[test]
    fn a_repeated_report_gets_an_event_only_for_the_first_restart() {
        let gets_event = |is_repeated, restarts_in_a_row, progress| {
            let report = Report {
                is_repeated,
                restarts_in_a_row,
                ..Report::default()
            };
            let response = Response::to_outdated(progress, String::new());
            response.event.is_some() && deserves_an_event(&report, &response.reply)
        };
        assert!(gets_event(false, 0, Progress::UnderWay));
        assert!(!gets_event(false, 0, Progress::Wait));
        assert!(!gets_event(true, 0, Progress::UnderWay));
        assert!(gets_event(true, 0, Progress::Restarted));
        assert!(!gets_event(true, 1, Progress::Restarted));
    }

    #[test]
    fn only_a_container_with_restarts_or_a_lease_may_have_its_pod_replaced() {
        let may_restart = |setting: &str, value: &str| {
            let variable = json!({ "name": format!("{SETTING_PREFIX}{setting}"), "value": value });
            let pod = json!({ "spec": { "containers": [{ "name": "app", "env": [variable] }] } });
            check_may_restart(&serde_json::from_value(pod).unwrap(), "app").is_ok()
        };
        assert!(may_restart(ROTATION, "restart"));
        assert!(may_restart(SECRET_PATHS, "database/creds/app"));
        assert!(!may_restart(SECRET_PATHS, "secret/data/app"));
    }
}
