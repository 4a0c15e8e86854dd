//! Tells whether the cluster's workloads get their secrets. It goes by each pod's status, and reads no log.

use anyhow::{Context, Result};
use cloudtaser_host::output::counted;
use cloudtaser_kube_api::annotations::{INJECTED_LABEL, opts_in};
use cloudtaser_kube_api::list_in_pages;
use cloudtaser_kube_api::pod::{container_statuses, last_termination, why_unreadable};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Container, ContainerStatus, Pod};
use kube::ResourceExt;
use kube::api::ListParams;

use super::start::injected_containers;
use super::wrapper_output::failure_message;
use crate::checks::Check;
use crate::target::cluster::Cluster;
use crate::target::workloads::{self, Kind, Workload};

const PART: &str = "workloads";
const TRIALS_AT_ONCE: usize = 8;

#[derive(Debug, PartialEq)]
pub enum Delivery {
    Done,
    /// The wrapper last gave up with this message.
    Refused(String),
    /// The status shows neither.
    NotSeen,
}

/// One check for all injected pods.
pub async fn check_pods(cluster: &Cluster) -> Result<Check> {
    let injected = ListParams::default().labels(INJECTED_LABEL);
    let pods = list_in_pages(&cluster.api(), injected, InjectedPod::of)
        .await
        .context("cannot list the pods")?;
    let see_why = |pod: &InjectedPod| {
        format!(
            "See: {}",
            cluster.command(&format!("why {} -n {}", pod.name, pod.namespace))
        )
    };
    Ok(summarise(&pods, see_why))
}

/// A pod that admission refuses is not there to be looked at, so this tries each workload that may lack one.
pub async fn refused_workloads(cluster: &Cluster) -> Result<Vec<Check>> {
    let try_workload = async |workload: Workload| {
        let refusal = workload.pod_refusal(&cluster.client).await?;
        let message = format!("its pods are refused: {refusal}");
        Some(Check::failed_with_message(
            &workload,
            &message,
            "Correct its pod template.",
        ))
    };
    let suspects = workloads::list(&cluster.client, None, keep_if_it_may_lack_pods).await?;
    let failures: Vec<_> = stream::iter(suspects)
        .map(try_workload)
        .buffered(TRIALS_AT_ONCE)
        .collect()
        .await;
    Ok(failures.into_iter().flatten().collect())
}

fn keep_if_it_may_lack_pods(workload: Workload) -> Option<Workload> {
    let may_lack_pods = match workload.kind {
        Kind::Pod => false,
        Kind::CronJob => true,
        _ => !workload.is_rolled_out(),
    };
    if may_lack_pods && opts_in(&workload.annotations) {
        Some(workload)
    } else {
        None
    }
}

impl Delivery {
    /// A pod is only done once all its injected containers are.
    pub fn of(pod: &Pod) -> Self {
        let mut delivery = Self::Done;
        for container in injected_containers(pod) {
            let Some(status) = container_statuses(pod).find(|status| status.name == container.name)
            else {
                delivery = Self::NotSeen;
                continue;
            };
            match Self::of_container(container, status) {
                Self::Done => {}
                Self::NotSeen => delivery = Self::NotSeen,
                refused @ Self::Refused(_) => return refused,
            }
        }
        delivery
    }

    fn of_container(container: &Container, status: &ContainerStatus) -> Self {
        let is_started = status.started == Some(true);
        // Our startup probe holds `started` back until the app runs. Pods that the first release admitted have none.
        let app_runs = is_started && container.startup_probe.is_some();
        let present_end = status
            .state
            .as_ref()
            .and_then(|state| state.terminated.as_ref());
        if app_runs || present_end.is_some_and(|ended| ended.exit_code == 0) {
            return Self::Done;
        }
        match last_termination(status).and_then(failure_message) {
            Some(message) if !is_started => Self::Refused(message.into()),
            _ => Self::NotSeen,
        }
    }
}

struct InjectedPod {
    namespace: String,
    name: String,
    has_ended: bool,
    delivery: Delivery,
    could_start_again: bool,
}

impl InjectedPod {
    /// Returns `None` for a pod that is being deleted.
    fn of(pod: Pod) -> Option<Self> {
        if pod.metadata.deletion_timestamp.is_some() {
            return None;
        }
        let phase = pod
            .status
            .as_ref()
            .and_then(|status| status.phase.as_deref());
        Some(Self {
            namespace: pod.namespace().unwrap_or_default(),
            name: pod.name_any(),
            has_ended: matches!(phase, Some("Succeeded" | "Failed")),
            delivery: Delivery::of(&pod),
            could_start_again: why_unreadable(&pod).is_none(),
        })
    }

    fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

/// Counts the pods that got their secrets, and names the one that most needs a look.
fn summarise(pods: &[InjectedPod], see_why: impl Fn(&InjectedPod) -> String) -> Check {
    if pods.is_empty() {
        return Check::warning(PART, "no pod is injected, so no delivery has been seen", "");
    }
    let served = pods
        .iter()
        .filter(|pod| pod.delivery == Delivery::Done)
        .count();
    let count = format!(
        "{served} of {} got their secrets",
        counted(pods.len(), "injected pod")
    );

    // A refused pod comes before one that was not seen, and then a live one before one that has ended.
    let unserved = pods.iter().filter(|pod| pod.delivery != Delivery::Done);
    let worst = unserved.min_by_key(|pod| (pod.delivery == Delivery::NotSeen, pod.has_ended));
    let Some(pod) = worst else {
        return match pods.iter().find(|pod| !pod.could_start_again) {
            Some(pod) => {
                let finding = format!("{count}, but {} could not start again", pod.full_name());
                Check::warning(PART, finding, see_why(pod))
            }
            None => Check::ok(PART, count),
        };
    };
    let Delivery::Refused(message) = &pod.delivery else {
        let finding = format!("{count}, and {} was not seen to", pod.full_name());
        return Check::warning(PART, finding, see_why(pod));
    };
    let cause = Check::failed_with_message(PART, message, "").finding;
    let finding = format!("{count}. {}: {cause}", pod.full_name());
    // A Job's failed pod stays for a long time after its cause is mended.
    if pod.has_ended && served > 0 {
        Check::warning(PART, finding, see_why(pod))
    } else {
        Check::failed(PART, finding, see_why(pod))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::State;

    fn pod(name: &str, delivery: Delivery) -> InjectedPod {
        InjectedPod {
            namespace: "shop".into(),
            name: name.into(),
            has_ended: false,
            delivery,
            could_start_again: true,
        }
    }

    fn refused() -> Delivery {
        Delivery::Refused("no grant. Make one.".into())
    }

    fn summary(pods: &[InjectedPod]) -> Check {
        summarise(pods, |pod| pod.name.clone())
    }

    #[test]
    fn a_live_pod_that_is_refused_is_named_first() {
        let check = summary(&[
            pod("slow", Delivery::NotSeen),
            InjectedPod {
                has_ended: true,
                ..pod("job", refused())
            },
            pod("web", refused()),
            pod("api", Delivery::Done),
        ]);
        assert_eq!(
            check.finding,
            "1 of 4 injected pods got their secrets. shop/web: no grant"
        );
        assert_eq!(check.state, State::Failed);
    }

    #[test]
    fn a_refused_pod_that_has_ended_only_warns_once_another_is_served() {
        let job = || InjectedPod {
            has_ended: true,
            ..pod("job", refused())
        };
        assert_eq!(summary(&[job()]).state, State::Failed);
        assert_eq!(
            summary(&[job(), pod("api", Delivery::Done)]).state,
            State::Warning
        );
    }

    #[test]
    fn a_served_pod_that_could_not_start_again_warns() {
        assert_eq!(summary(&[pod("api", Delivery::Done)]).state, State::Ok);
        let stranded = InjectedPod {
            could_start_again: false,
            ..pod("api", Delivery::Done)
        };
        assert_eq!(summary(&[stranded]).state, State::Warning);
    }
}
