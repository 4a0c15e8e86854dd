//! Finds what keeps one pod from its secrets.
//!
//! A user who may only read the pod's namespace still gets an answer. It leaves out what is only known cluster-wide,
//! and the wrapper's own message stands.

use anyhow::{Context, Result};
use cloudtaser_kube_api::annotations::{Enforcement, enforcement_of, opts_in};
use cloudtaser_kube_api::pod::why_unreadable;
use cloudtaser_kube_api::{DEFAULT_NAMESPACE, is_enrolled, pulls};
use cloudtaser_protocol::text::printable;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tracing::debug;

use super::hops::{self, DeliveryPath};
use super::start::{Start, UnfinishedContainer, first_unfinished};
use super::wrapper_output::{FaultPlace, place_of_fault};
use super::{injection, pull_cause, stand_ins, volume_cause};
use crate::checks::Check;
use crate::target::cluster::{Cluster, Installation, OperatorNamespace};

pub async fn find(cluster: &Cluster, pod: &Pod) -> Result<Check> {
    let lookup = cluster
        .find_installation(&OperatorNamespace::default())
        .await;
    let is_known_to_be_absent = matches!(lookup, Ok(None));
    let examination = Examination {
        cluster,
        installation: if_readable(lookup, "the installation").flatten(),
        pod,
        namespace: pod.namespace().unwrap_or_default(),
        name: pod.name_any(),
    };
    if let Some(cause) = pull_cause::find(cluster, examination.installation.as_ref(), pod).await {
        return Ok(cause);
    }
    if let Some(cause) = volume_cause::find(cluster, pod).await {
        return Ok(cause);
    }
    let unserved = stand_ins::unserved_in(cluster, pod).await;
    let is_served_by_its_node =
        !pulls::served_to(&pod.metadata).is_empty() || volume_cause::has_a_shielded_volume(pod);
    let needs_no_wrapper = is_served_by_its_node && !opts_in(pod.annotations());
    if !(injection::is_injected(pod) || needs_no_wrapper) || unserved.is_some() {
        if is_known_to_be_absent {
            let fix = format!("Run: {}", cluster.command("install"));
            return Ok(Check::failed(
                examination.part(),
                "CloudTaser is not installed",
                fix,
            ));
        }
        return examination.why_not_injected(unserved.as_deref()).await;
    }
    if pod
        .spec
        .as_ref()
        .is_some_and(|spec| spec.node_name.is_none())
    {
        return Ok(examination.why_unscheduled().await);
    }
    match first_unfinished(&cluster.client, pod).await? {
        Some(container) => Ok(examination.why_unfinished(container).await),
        None => Ok(examination.check_running_pod()),
    }
}

struct Examination<'a> {
    cluster: &'a Cluster,
    /// It is also `None` where the user may not read it.
    installation: Option<Installation>,
    pod: &'a Pod,
    namespace: String,
    name: String,
}

impl Examination<'_> {
    async fn why_not_injected(&self, stand_in: Option<&str>) -> Result<Check> {
        let is_enrolled = is_enrolled(&self.cluster.client, &self.namespace)
            .await
            .context("cannot read the namespace")?;
        let operator_namespace = match &self.installation {
            Some(installation) => &installation.namespace,
            None => DEFAULT_NAMESPACE,
        };
        Ok(injection::why_not_injected(
            self.cluster,
            self.pod,
            stand_in,
            is_enrolled,
            operator_namespace,
        ))
    }

    async fn why_unscheduled(&self) -> Check {
        if let Some(fault) = self.our_fault_in_scheduling().await {
            return fault;
        }
        let message = schedulers_message(self.pod).unwrap_or("the scheduler has not said why");
        // The webhook adds a node affinity to such a pod. Only the scheduler's words say that an affinity is the cause.
        if self.needs_an_agent() && message.contains("node affinity") {
            let finding = format!("no node that suits it qualifies: {message}");
            let nodes = self.cluster.kubectl("get cloudtasernodes -o wide");
            return Check::failed(
                self.part(),
                finding,
                format!("Compare its selector with: {nodes}"),
            );
        }
        Check::failed(
            self.part(),
            format!("it has no node: {message}"),
            self.see_description(),
        )
    }

    /// Where the agent is on, a pod gets no node while the operator is down, or while no agent is ready.
    async fn our_fault_in_scheduling(&self) -> Option<Check> {
        let installation = self.installation.as_ref()?;
        if installation.settings.agent.is_some() {
            let operator = if_readable(
                hops::operator(self.cluster, installation).await,
                "the operator",
            )?;
            let nodes = if_readable(
                hops::any_node(self.cluster, installation).await,
                "the nodes",
            );
            if operator.has_failed() {
                return Some(operator);
            }
            if let Some(nodes) = nodes
                && nodes.has_failed()
                && self.needs_an_agent()
            {
                return Some(nodes);
            }
        }
        None
    }

    fn check_running_pod(&self) -> Check {
        match why_unreadable(self.pod) {
            Some(why) => {
                let finding = format!("it runs, and could not start again: {}", printable(why));
                Check::warning(self.part(), finding, "")
            }
            None => Check::ok(self.part(), "each container has its secrets"),
        }
    }

    async fn why_unfinished(&self, container: UnfinishedContainer) -> Check {
        let mut part = self.part();
        if !container.name.is_empty() {
            part += &format!(", container {}", container.name);
        }
        let see_log = self.see(&format!("logs {} -c {}", self.name, container.name));
        let message = match container.start {
            Start::Waiting(why) => {
                return Check::failed(
                    part,
                    format!("it has not started: {why}"),
                    self.see_description(),
                );
            }
            Start::Failed { how, .. } => {
                return Check::failed(part, format!("it ended {how}"), see_log);
            }
            Start::Retrying(message) | Start::Refused(message) => message,
            Start::Fetching | Start::Done => "the wrapper has had no answer yet".into(),
        };

        let place = place_of_fault(&message);
        debug!(?place, "the wrapper has not started the app");
        if place == FaultPlace::Dns {
            let see_policies = self.see("describe networkpolicies");
            let mut check = Check::failed_with_message(part, &message, "");
            check.fix = Some(format!(
                "Allow egress to the cluster's DNS, as docs/reference/chart.md shows. {see_policies}"
            ));
            return check;
        }
        // A fault that the cluster shows at this moment says more than the one that the wrapper last met.
        if let Some(installation) = &self.installation
            && let Some(path) = if_readable(
                DeliveryPath::check(self.cluster, installation).await,
                "the link",
            )
            && let Some(fault) = fault_in_the_way(path, place)
        {
            return fault;
        }
        Check::failed_with_message(part, &message, &see_log)
    }

    fn needs_an_agent(&self) -> bool {
        enforcement_of(self.pod.annotations()) != Enforcement::Off
    }

    fn part(&self) -> String {
        format!("pod {}/{}", self.namespace, self.name)
    }

    fn see_description(&self) -> String {
        self.see(&format!("describe pod {}", self.name))
    }

    fn see(&self, kubectl_words: &str) -> String {
        format!(
            "See: {}",
            self.cluster
                .kubectl(&format!("-n {} {kubectl_words}", self.namespace))
        )
    }
}

/// The webhook has no part in a delivery, and a wrapper that cannot reach the broker has not got as far as the link.
fn fault_in_the_way(path: DeliveryPath, place: FaultPlace) -> Option<Check> {
    if path.operator.has_failed() {
        return Some(path.operator);
    }
    if place == FaultPlace::WayToBroker {
        return None;
    }
    path.link.into_iter().find(Check::has_failed)
}

fn schedulers_message(pod: &Pod) -> Option<&str> {
    let conditions = pod.status.as_ref()?.conditions.as_ref()?;
    conditions
        .iter()
        .filter(|condition| condition.type_ == "PodScheduled")
        .find_map(|condition| condition.message.as_deref())
}

fn if_readable<T>(outcome: Result<T>, what: &str) -> Option<T> {
    if outcome.is_err() {
        debug!("{what} cannot be read, so the answer does without");
    }
    outcome.ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blamed_part(failing: &[&str], place: FaultPlace) -> Option<String> {
        let check = |part: &str| {
            if failing.contains(&part) {
                Check::failed(part, "", "")
            } else {
                Check::ok(part, "")
            }
        };
        let path = DeliveryPath {
            operator: check("operator"),
            webhook: check("webhook"),
            link: vec![check("relay"), check("store")],
        };
        fault_in_the_way(path, place).map(|fault| fault.part)
    }

    #[test]
    fn only_a_fault_on_the_wrappers_way_is_blamed() {
        assert_eq!(
            blamed_part(&["webhook", "store"], FaultPlace::Elsewhere).as_deref(),
            Some("store")
        );
        assert_eq!(
            blamed_part(&["webhook", "store"], FaultPlace::WayToBroker),
            None
        );
        assert_eq!(
            blamed_part(&["operator"], FaultPlace::WayToBroker).as_deref(),
            Some("operator")
        );
    }
}
