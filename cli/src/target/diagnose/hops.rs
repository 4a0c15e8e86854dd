//! One check for each hop between a new pod and its secrets.

use anyhow::{Context, Result};
use cloudtaser_kube_api::link::{
    CloudTaserLink, INTRODUCED, READY, RELAY_CONNECTED, SIGNING_KEYS_TRUSTED,
};
use cloudtaser_kube_api::node::CloudTaserNode;
use cloudtaser_kube_api::{CallError, call, list_in_pages};
use cloudtaser_protocol::{Hop, Reason};
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{ListParams, PostParams};
use serde_json::json;

use crate::checks::Check;
use crate::target::cluster::{Cluster, Installation, OPERATOR, WEBHOOK};

const NODE_GUIDE: &str = "docs/reference/agent.md says how to qualify a node.";
/// An annotation that does not exist, so that our webhook refuses a pod that has it.
const PROBE_ANNOTATION: &str = "cloudtaser.io/probe";

/// The checks of what every delivery passes through, from the operator to the store.
pub struct DeliveryPath {
    pub operator: Check,
    pub webhook: Check,
    /// It is empty while no operator runs, since the `CloudTaserLink` is then out of date.
    pub link: Vec<Check>,
}

impl DeliveryPath {
    pub async fn check(cluster: &Cluster, installation: &Installation) -> Result<Self> {
        let operator = operator(cluster, installation).await?;
        let link = if operator.has_failed() {
            Vec::new()
        } else {
            link(cluster, installation).await?
        };
        let webhook = webhook(cluster).await?;
        Ok(Self {
            operator,
            webhook,
            link,
        })
    }

    pub fn into_checks(self) -> Vec<Check> {
        let mut checks = vec![self.operator, self.webhook];
        checks.extend(self.link);
        checks
    }
}

pub async fn operator(cluster: &Cluster, installation: &Installation) -> Result<Check> {
    const PART: &str = "operator";
    let namespace = &installation.namespace;
    let deployment = call(cluster.api_in::<Deployment>(namespace).get_opt(OPERATOR))
        .await
        .context("cannot read the operator's Deployment")?;
    let Some(deployment) = deployment else {
        return Ok(Check::failed(
            PART,
            "its Deployment is gone",
            run_install(cluster),
        ));
    };
    let wanted = deployment.spec.and_then(|spec| spec.replicas).unwrap_or(1);
    let ready = deployment
        .status
        .and_then(|status| status.ready_replicas)
        .unwrap_or(0);
    let mode = match installation.settings.direct {
        Some(_) => "in direct mode",
        None => "through a Port",
    };
    let finding = format!(
        "{ready} of {wanted} replicas ready, version {}, {mode}",
        installation.version
    );
    let see = format!(
        "See: {}",
        cluster.kubectl(&format!("-n {namespace} describe pods"))
    );
    let check = if wanted == 0 {
        let scale = cluster.kubectl(&format!(
            "-n {namespace} scale deployment {OPERATOR} --replicas 2"
        ));
        Check::failed(PART, finding, format!("Run: {scale}"))
    } else if ready == 0 {
        Check::failed(PART, finding, see)
    } else if ready < wanted {
        Check::warning(PART, finding, see)
    } else {
        Check::ok(PART, finding)
    };
    Ok(check)
}

async fn webhook(cluster: &Cluster) -> Result<Check> {
    let mutating = call(
        cluster
            .api::<MutatingWebhookConfiguration>()
            .get_metadata_opt(WEBHOOK),
    )
    .await?;
    let validating = call(
        cluster
            .api::<ValidatingWebhookConfiguration>()
            .get_metadata_opt(WEBHOOK),
    )
    .await?;
    if mutating.is_none() || validating.is_none() {
        return Ok(Check::failed(
            "webhook",
            "a configuration is gone",
            run_install(cluster),
        ));
    }
    Ok(Check::ok("webhook", "is registered"))
}

/// Asks, in a dry run, for a pod that only our webhook refuses. The webhook comes before quotas and policies, so those
/// have no say.
pub async fn admission(cluster: &Cluster, namespace: &str) -> Result<Check> {
    const PART: &str = "admission";
    let pod: Pod = serde_json::from_value(json!({
        "metadata": { "generateName": "cloudtaser-probe-", "annotations": { PROBE_ANNOTATION: "" } },
        "spec": { "containers": [{ "name": "probe", "image": "probe" }] },
    }))?;
    let dry_run = PostParams {
        dry_run: true,
        ..Default::default()
    };
    let Err(error) = call(cluster.api_in(namespace).create(&dry_run, &pod)).await else {
        let finding = format!("is not asked about pods in {namespace}");
        return Ok(Check::failed(PART, finding, run_install(cluster)));
    };
    let check = match ProbeFailure::of(&error) {
        ProbeFailure::RefusedByOurWebhook => Check::ok(PART, format!("answers for {namespace}")),
        ProbeFailure::OurWebhookIsUnreachable => {
            let fix = format!(
                "Let the API server reach the operator's pods at operator.webhook.port, with a firewall rule. Or use the port that \
                 is open to every kubelet: {}",
                cluster.command("install --set operator.webhook.port=10250")
            );
            Check::failed(PART, error, fix)
        }
        ProbeFailure::Unrelated => Check::warning(
            PART,
            format!("could not be tried in {namespace}: {error}"),
            "",
        ),
    };
    Ok(check)
}

#[derive(Debug, PartialEq)]
enum ProbeFailure {
    RefusedByOurWebhook,
    OurWebhookIsUnreachable,
    Unrelated,
}

impl ProbeFailure {
    /// Only the API server's message says which webhook refused or failed. It repeats our webhook's refusal, which
    /// names the annotation, or else it names the webhook that it could not call.
    fn of(error: &CallError) -> Self {
        if error
            .message
            .contains(&format!("annotation {PROBE_ANNOTATION}"))
        {
            return Self::RefusedByOurWebhook;
        }
        // With no answer at all, the API server is still waiting for our webhook.
        if error.status.is_none() || error.message.contains("cloudtaser.io") {
            return Self::OurWebhookIsUnreachable;
        }
        Self::Unrelated
    }
}

/// The conditions of the `CloudTaserLink`, from the introduction to the store.
async fn link(cluster: &Cluster, installation: &Installation) -> Result<Vec<Check>> {
    let logs = cluster.kubectl(&format!(
        "-n {} logs deployment/{OPERATOR}",
        installation.namespace
    ));
    let see_logs = format!("See: {logs}");
    if let Some(link) = cluster.link(installation).await?
        && let Some(ready) = link.condition(READY)
    {
        let ready_part = match installation.settings.direct {
            Some(_) => "store",
            None => part_named_by(&ready.reason),
        };
        return Ok(checks_of_conditions(&link, ready_part, &see_logs));
    }
    Ok(vec![Check::failed(
        "link",
        "the operator has not reported on it yet",
        see_logs,
    )])
}

fn checks_of_conditions(link: &CloudTaserLink, ready_part: &str, default_fix: &str) -> Vec<Check> {
    let parts = [
        (INTRODUCED, "introduction"),
        (RELAY_CONNECTED, "relay"),
        (READY, ready_part),
        (SIGNING_KEYS_TRUSTED, "signing keys"),
    ];
    let mut checks = Vec::new();
    for (name, part) in parts {
        let Some(condition) = link.condition(name) else {
            continue;
        };
        // While `Ready` is false, another false condition only repeats its cause.
        let repeats_ready = name != READY && !link.is(READY);
        if link.is(name) {
            checks.push(Check::ok(part, condition.message.trim_end_matches('.')));
        } else if !repeats_ready {
            checks.push(Check::failed_with_message(
                part,
                &condition.message,
                default_fix,
            ));
        }
    }
    checks
}

/// The part that the reason of the `Ready` condition is about. What is no fault of the relay, the Port or the store
/// themselves is shown under "introduction".
fn part_named_by(reason: &str) -> &'static str {
    // The true condition's reason is no `Reason`, since nothing was refused.
    if reason == "Ready" {
        return "Port and store";
    }
    let reason = Reason::from_name(reason);
    match reason.hop() {
        Some(Hop::Relay) => "relay",
        Some(Hop::Port) if is_fault_of_the_port_itself(reason) => "Port",
        Some(Hop::Store) if !is_about_one_request(reason) => "store",
        _ => "introduction",
    }
}

/// The Port's other reasons are its decisions about a cluster or a request.
fn is_fault_of_the_port_itself(reason: Reason) -> bool {
    matches!(
        reason,
        Reason::PortUnreachable | Reason::PortKeyMismatch | Reason::AuditUnavailable
    )
}

/// The store's answer to one read or one revocation says nothing about the store as a whole.
fn is_about_one_request(reason: Reason) -> bool {
    matches!(
        reason,
        Reason::NoGrant
            | Reason::PathDenied
            | Reason::PathMissing
            | Reason::PathDeleted
            | Reason::FieldMissing
            | Reason::FieldAmbiguous
            | Reason::CertificateRefused
            | Reason::StaleRead
            | Reason::RevocationFailed
            | Reason::RevocationUnconfirmed
    )
}

/// A check for each node in the agent's pool. The list is never empty.
pub async fn nodes(cluster: &Cluster, installation: &Installation) -> Result<Vec<Check>> {
    if installation.settings.agent.is_none() {
        let finding = "the agent is off, so root on a node can read an app's memory";
        let fix = format!(
            "To turn it on: {}",
            cluster.command("install --set ebpf.enabled=true")
        );
        return Ok(vec![Check::warning("nodes", finding, fix)]);
    }
    let checks = list_in_pages(&cluster.api(), ListParams::default(), |node| {
        Some(check_node(node))
    })
    .await
    .context("cannot list the CloudTaserNodes")?;
    if checks.is_empty() {
        let fix = format!(
            "Give a node the labels of ebpf.nodeSelector. See: {}",
            cluster.kubectl("get nodes --show-labels")
        );
        return Ok(vec![Check::failed(
            "nodes",
            "none is in the agent's pool",
            fix,
        )]);
    }
    Ok(checks)
}

/// The check fails unless a protected pod has somewhere to run.
pub async fn any_node(cluster: &Cluster, installation: &Installation) -> Result<Check> {
    let checks = nodes(cluster, installation).await?;
    if let Some(usable) = checks.iter().find(|check| !check.has_failed()) {
        return Ok(usable.clone());
    }
    let first = checks.into_iter().next().context("no node")?;
    Ok(Check {
        part: "nodes".into(),
        finding: format!("no node qualifies ({}: {})", first.part, first.finding),
        ..first
    })
}

fn check_node(node: CloudTaserNode) -> Check {
    let part = format!("node {}", node.name_any());
    if let Err(why) = node.is_ready() {
        return Check::failed_with_message(part, &why, NODE_GUIDE);
    }
    let status = node.status.unwrap_or_default();
    let mode = status.mode.unwrap_or_default();
    let tier = status.kernel_tier.unwrap_or_default();
    Check::ok(part, format!("mode {mode}, tier {tier}"))
}

fn run_install(cluster: &Cluster) -> String {
    format!("Run: {}", cluster.command("install"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reason_is_shown_under_its_part() {
        let reasons_under = |part: &str| {
            let names = Reason::ALL.iter().map(|reason| reason.name());
            let mut names = Vec::from_iter(names.filter(|name| part_named_by(name) == part));
            names.sort();
            names.join(" ")
        };
        assert_eq!(
            reasons_under("relay"),
            "NotAdmitted RelayKeyMismatch RelayUnreachable"
        );
        assert_eq!(
            reasons_under("Port"),
            "AuditUnavailable PortKeyMismatch PortUnreachable"
        );
        assert_eq!(
            reasons_under("store"),
            "KeyUnusable StoreNotAllowed StoreRejectsPort StoreReplyInvalid StoreRestored StoreSealed StoreUnavailable StoreUntrusted"
        );
        assert_eq!(part_named_by("Ready"), "Port and store");
        assert_eq!(part_named_by("ClusterSuspended"), "introduction");
        assert_eq!(part_named_by("FromALaterRelease"), "introduction");
    }

    #[test]
    fn the_probe_tells_our_webhook_from_anything_else() {
        let failure = |status, message: &str| {
            ProbeFailure::of(&CallError {
                status,
                message: message.into(),
            })
        };
        assert_eq!(
            failure(
                Some(400),
                "\"inject.cloudtaser.io\" denied the request: annotation cloudtaser.io/probe"
            ),
            ProbeFailure::RefusedByOurWebhook
        );
        assert_eq!(
            failure(Some(500), "failed calling webhook \"inject.cloudtaser.io\""),
            ProbeFailure::OurWebhookIsUnreachable
        );
        assert_eq!(
            failure(None, "no answer"),
            ProbeFailure::OurWebhookIsUnreachable
        );
        assert_eq!(
            failure(Some(403), "cannot create resource \"pods\""),
            ProbeFailure::Unrelated
        );
    }
}
