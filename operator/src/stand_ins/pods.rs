//! Works out what a namespace's pods have of each stand-in, and which of them the operator replaces. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cloudtaser_kube_api::pod::{
    age_order, container_statuses, controller_of, is_ready, why_unreadable, workload_name,
};
use cloudtaser_kube_api::stand_in::{self, CloudTaserSecret, LastRefusal, MIGRATED};
use cloudtaser_kube_api::{pulls, secret_references};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use super::refusals;
use crate::failure_events;

/// A pod that is at most this much older than a stand-in's spec came with it, as when Helm applies custom resources last.
const SAME_RELEASE: SignedDuration = SignedDuration::from_secs(60);
/// After this, a pod that runs is left to its owner, who would not expect a restart any more.
const HEALING_TIME: SignedDuration = SignedDuration::from_mins(10);
/// Of each kind. The next round takes the others.
const MAX_REPLACED_IN_A_ROUND: usize = 50;

pub struct Pods<'a> {
    stand_ins: &'a BTreeMap<String, CloudTaserSecret>,
    now: Timestamp,
    /// By the stand-ins' names.
    pub usage: BTreeMap<&'a str, Usage>,
    /// Nothing is lost if these go at once.
    pub stuck: Vec<Pod>,
    /// The oldest of each controller, by that one's UID.
    pub running: BTreeMap<String, RunningPod>,
}

/// A pod that runs without the spec that came with it.
pub struct RunningPod {
    pub pod: Pod,
    pub outdated_for: Duration,
}

#[derive(Default)]
pub struct Usage {
    /// Each with the time of its newest pod that was served.
    pub workloads: BTreeMap<String, Option<Timestamp>>,
    /// Those with a pod that has the Secret, or an earlier version of the stand-in.
    pub outdated: BTreeSet<String>,
    /// The latest failure of a wrapper that has not started since, or that could not start again.
    pub failure: Option<LastRefusal>,
}

impl<'a> Pods<'a> {
    pub fn new(stand_ins: &'a BTreeMap<String, CloudTaserSecret>, now: Timestamp) -> Self {
        Self {
            stand_ins,
            now,
            usage: BTreeMap::new(),
            stuck: Vec::new(),
            running: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, pod: Pod) {
        if pod.metadata.deletion_timestamp.is_some() {
            return;
        }
        let has_ended = matches!(phase_of(&pod), "Succeeded" | "Failed");
        let workload = workload_name(&pod.metadata);
        let created = pod.creation_timestamp().map(|time| time.0);
        let mut missed = Vec::new();

        let mut served = Vec::new();
        for (name, fingerprint) in stand_in::served_to(&pod.metadata) {
            let Some((name, stand_in)) = self.stand_ins.get_key_value(name) else {
                continue;
            };
            served.push(stand_in);
            let usage = self.usage.entry(name).or_default();
            let newest = usage.workloads.entry(workload.clone()).or_default();
            *newest = created.max(*newest);
            if fingerprint != stand_in.spec.fingerprint() && !has_ended {
                usage.outdated.insert(workload.clone());
                missed.push(stand_in);
            }
        }
        let mut failure = failure_events::latest_failure(&pod);
        if failure.is_none() && missed.is_empty() {
            failure = obstacle_to_a_restart(&pod);
        }
        for name in pulls::served_to(&pod.metadata) {
            if let Some((name, stand_in)) = self.stand_ins.get_key_value(name) {
                served.push(stand_in);
                self.usage
                    .entry(name)
                    .or_default()
                    .workloads
                    .entry(workload.clone())
                    .or_default();
                failure = failure.or_else(|| refused_pull(&pod));
            }
        }
        // A Job's pod that has failed stays for good, and says nothing about the next one.
        if let Some((message, time)) = &failure
            && !has_ended
        {
            for stand_in in refusals::concerned(served, message) {
                if let Some(usage) = self.usage.get_mut(stand_in.name_any().as_str())
                    && usage
                        .failure
                        .as_ref()
                        .is_none_or(|other| other.time < *time)
                {
                    usage.failure = Some(refusals::refusal(&pod.metadata, message, time.clone()));
                }
            }
        }

        let is_for_pulls = |name: &&str| {
            self.stand_ins
                .get(*name)
                .is_some_and(|stand_in| stand_in.spec.is_for_pulls())
        };
        let mut unserved = Vec::from_iter(
            pod.spec
                .iter()
                .flat_map(pulls::secrets_named_in)
                .filter(is_for_pulls),
        );
        unserved.extend(pod.spec.iter().flat_map(secret_references::in_pod));
        for name in unserved {
            if let Some((name, stand_in)) = self.stand_ins.get_key_value(name)
                && !has_ended
            {
                let usage = self.usage.entry(name).or_default();
                usage.workloads.entry(workload.clone()).or_default();
                usage.outdated.insert(workload.clone());
                missed.push(stand_in);
            }
        }
        missed.retain(|stand_in| stand_in.check().is_ok());
        if !missed.is_empty() {
            self.consider_replacing(pod, &missed);
        }
    }

    /// `missed` are the stand-ins whose present spec the pod does not have.
    fn consider_replacing(&mut self, pod: Pod, missed: &[&CloudTaserSecret]) {
        let Some(controller) = controller_of(&pod.metadata) else {
            return;
        };
        if is_stuck(&pod) {
            if self.stuck.len() < MAX_REPLACED_IN_A_ROUND {
                self.stuck.push(pod);
            }
            return;
        }
        let Some(stand_in) = missed
            .iter()
            .find(|stand_in| came_with(&pod, stand_in, self.now))
        else {
            return;
        };
        let is_first = match self.running.get(&controller.uid) {
            Some(other) => age_order(&pod) < age_order(&other.pod),
            None => self.running.len() < MAX_REPLACED_IN_A_ROUND,
        };
        if is_first {
            let outdated_for = self
                .now
                .duration_since(changed_at(stand_in, self.now))
                .unsigned_abs();
            self.running
                .insert(controller.uid.clone(), RunningPod { pod, outdated_for });
        }
    }
}

/// When the stand-in got its present spec.
pub fn changed_at(stand_in: &CloudTaserSecret, now: Timestamp) -> Timestamp {
    let generation = stand_in.metadata.generation;
    let time = match &stand_in.status {
        _ if generation == Some(1) => stand_in.creation_timestamp(),
        Some(status) if status.observed_generation == generation => status.observed_since.clone(),
        _ => None,
    };
    time.map_or(now, |time| time.0)
}

/// Why the kubelet has got no credentials for an image that the pod waits for, and since when.
fn refused_pull(pod: &Pod) -> Option<(String, Time)> {
    let condition = pulls::condition_of(pod, &pulls::first_without_image(pod)?.name)?;
    if condition.reason.as_deref() != Some(pulls::REFUSED) {
        return None;
    }
    Some((
        condition.message.clone()?,
        condition.last_transition_time.clone()?,
    ))
}

/// What a running pod reports, and since when, if its secrets cannot be read any more.
fn obstacle_to_a_restart(pod: &Pod) -> Option<(String, Time)> {
    let message = why_unreadable(pod)?;
    let mut conditions = pod.status.as_ref()?.conditions.iter().flatten();
    let condition = conditions.find(|condition| condition.message.as_deref() == Some(message))?;
    Some((message.into(), condition.last_transition_time.clone()?))
}

/// Whether none of its containers has run, or one cannot start: the kubelet lacks a Secret, or a wrapper has given up.
fn is_stuck(pod: &Pod) -> bool {
    let containers = Vec::from_iter(container_statuses(pod));
    let none_has_run = containers
        .iter()
        .all(|container| container.container_id.is_none());
    let lacks_a_secret = containers.iter().any(|container| {
        let waiting = container
            .state
            .as_ref()
            .and_then(|state| state.waiting.as_ref());
        waiting
            .is_some_and(|waiting| waiting.reason.as_deref() == Some("CreateContainerConfigError"))
    });
    !is_ready(pod)
        && (none_has_run
            || lacks_a_secret
            || pulls::first_without_image(pod).is_some()
            || failure_events::latest_failure(pod).is_some())
}

/// An app that has been running for longer is left to its owner, who may not have granted the paths yet.
fn came_with(pod: &Pod, stand_in: &CloudTaserSecret, now: Timestamp) -> bool {
    let is_left_to_migration =
        stand_in.metadata.generation == Some(1) && stand_in.annotations().contains_key(MIGRATED);
    let changed = changed_at(stand_in, now);
    let is_of_same_release = pod
        .creation_timestamp()
        .is_some_and(|created| changed.duration_since(created.0).abs() <= SAME_RELEASE);
    is_of_same_release && now.duration_since(changed) <= HEALING_TIME && !is_left_to_migration
}

fn phase_of(pod: &Pod) -> &str {
    let phase = pod
        .status
        .as_ref()
        .and_then(|status| status.phase.as_deref());
    phase.unwrap_or("Pending")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn time(seconds: i64) -> String {
        Timestamp::from_second(1_000_000 + seconds)
            .unwrap()
            .to_string()
    }

    /// It refers to the Secret `db`.
    fn pod(name: &str, created: i64, status: Value) -> Pod {
        let owner = json!({ "apiVersion": "apps/v1", "kind": "StatefulSet", "name": "app", "uid": "1", "controller": true });
        let container = json!({ "name": "app", "envFrom": [{ "secretRef": { "name": "db" } }] });
        from_value(json!({
            "metadata": { "name": name, "creationTimestamp": time(created), "ownerReferences": [owner] },
            "spec": { "containers": [container] },
            "status": { "containerStatuses": [status] },
        }))
        .unwrap()
    }

    fn running(name: &str, created: i64) -> Pod {
        pod(
            name,
            created,
            json!({ "containerID": "containerd://1", "state": { "running": {} } }),
        )
    }

    /// The names of the stuck pods and of the running ones, for a stand-in that was made at the time 0.
    fn replaced(annotations: Value, now: i64, all: Vec<Pod>) -> (Vec<String>, Vec<String>) {
        let metadata = json!({ "name": "db", "generation": 1, "creationTimestamp": time(0), "annotations": annotations });
        let stand_in =
            from_value(json!({ "metadata": metadata, "spec": { "path": "kv/data/db" } })).unwrap();
        let stand_ins = BTreeMap::from([("db".to_owned(), stand_in)]);
        let mut pods = Pods::new(&stand_ins, time(now).parse().unwrap());
        for pod in all {
            pods.add(pod);
        }
        let running = pods.running.values().map(|running| running.pod.name_any());
        (
            pods.stuck.iter().map(ResourceExt::name_any).collect(),
            running.collect(),
        )
    }

    #[test]
    fn a_running_pod_goes_only_just_after_the_release_that_it_came_with() {
        let pods = || {
            vec![
                running("old", -61),
                running("second", -1),
                running("first", -2),
            ]
        };
        assert_eq!(
            replaced(json!({}), 1, pods()),
            (vec![], vec!["first".into()])
        );
        assert_eq!(replaced(json!({}), 601, pods()), (vec![], vec![]));
        assert_eq!(
            replaced(json!({ MIGRATED: "true" }), 1, pods()),
            (vec![], vec![])
        );
    }

    #[test]
    fn a_pod_that_cannot_start_goes_at_any_age() {
        let waiting = |reason| json!({ "containerID": "containerd://1", "state": { "waiting": { "reason": reason } } });
        let pods = vec![
            pod("unmounted", -900, json!({})),
            pod("lacking", -900, waiting("CreateContainerConfigError")),
            pod("crashing", -900, waiting("CrashLoopBackOff")),
        ];
        let (stuck, _) = replaced(json!({ MIGRATED: "true" }), 900, pods);
        assert_eq!(stuck, ["unmounted", "lacking"]);
    }
}
