//! Looks after the stand-ins of each namespace: the namespace's marks, the pods that came too early, and each status.
//!
//! A change only queues its namespace. A round then reads that namespace afresh, so the operator keeps no pod in memory.

mod healing;
mod marks;
mod pods;
mod queue;
mod refusals;
mod secrets_in_etcd;
mod status;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use cloudtaser_kube_api::annotations::STAND_INS;
use cloudtaser_kube_api::stand_in::{CloudTaserSecret, StandInStatus};
use cloudtaser_kube_api::{CallError, call, enrols, list_in_pages};
use cloudtaser_protocol::node::PULL_STAND_INS;
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::api::{ListParams, PostParams};
use kube::core::PartialObjectMeta;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use self::marks::Marks;
pub use self::marks::label_namespace;
use self::pods::Pods;
pub use self::queue::Queue;
pub use self::refusals::note_refusal;
use self::secrets_in_etcd::SecretsInEtcd;
use self::status::Findings;
pub use self::status::not_enrolled;

/// The operator waits this long before a round, so that a burst of changes causes one.
const DEBOUNCE: Duration = Duration::from_millis(300);
/// For what no watch reports, such as the end of a pod that was not injected.
const RECHECK_PAUSE: Duration = Duration::from_secs(10);
const SLOW_RECHECK_PAUSE: Duration = Duration::from_secs(60);

/// `queue` also gets the namespaces of injected pods that change.
pub async fn run(api: Client, own_namespace: String, queue: Arc<Queue>) {
    let secrets = SecretsInEtcd::new(api.clone());
    let mut rounds = Rounds {
        api: &api,
        own_namespace,
        secrets: &secrets,
        marks: Marks::default(),
    };
    let labelled = watcher::Config::default().labels(STAND_INS);
    let pulling = watcher::Config::default().labels(PULL_STAND_INS);
    tokio::join!(
        queue_changes::<Pod>(&api, pulling, &queue),
        queue_changes::<CloudTaserSecret>(&api, watcher::Config::default(), &queue),
        queue_changes::<Namespace>(&api, labelled, &queue),
        secrets.poll(&queue),
        rounds.run(&queue),
    );
}

async fn queue_changes<K>(api: &Client, config: watcher::Config, queue: &Queue)
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let metadata = Api::<PartialObjectMeta<K>>::all(api.clone());
    let mut changes = watcher(metadata, config)
        .default_backoff()
        .touched_objects()
        .boxed();
    while let Some(change) = changes.next().await {
        match change {
            Ok(object) => queue.add(
                object.namespace().unwrap_or_else(|| object.name_any()),
                Duration::ZERO,
            ),
            Err(error) => tracing::warn!("cannot watch each {}: {error}", K::kind(&())),
        }
    }
}

struct Rounds<'a> {
    api: &'a Client,
    own_namespace: String,
    secrets: &'a SecretsInEtcd,
    marks: Marks,
}

impl Rounds<'_> {
    async fn run(&mut self, queue: &Queue) {
        loop {
            queue.wait().await;
            sleep(DEBOUNCE).await;
            let began = Instant::now();
            for namespace in queue.take_due() {
                match self.round(&namespace).await {
                    Ok(None) => {}
                    Ok(Some(pause)) => queue.add(namespace, pause),
                    Err(error) => {
                        tracing::warn!("cannot look after the stand-ins in {namespace}: {error}");
                        queue.add(namespace, RECHECK_PAUSE);
                    }
                }
            }
            // A rollout of thousands of pods changes all the time, and must not keep the API server listing them.
            sleep(began.elapsed().min(RECHECK_PAUSE)).await;
        }
    }

    /// Returns the pause after which the namespace needs another round, even if nothing is reported.
    async fn round(&mut self, name: &str) -> Result<Option<Duration>, CallError> {
        let namespace =
            call(Api::<Namespace>::all(self.api.clone()).get_metadata_opt(name)).await?;
        let Some(namespace) =
            namespace.filter(|namespace| namespace.metadata.deletion_timestamp.is_none())
        else {
            self.secrets.keep_only(name, &BTreeMap::new());
            self.marks.forget(name);
            return Ok(None);
        };
        let stand_ins_api = Api::<CloudTaserSecret>::namespaced(self.api.clone(), name);
        let by_name = |stand_in: CloudTaserSecret| Some((stand_in.name_any(), stand_in));
        let stand_ins = BTreeMap::from_iter(
            list_in_pages(&stand_ins_api, ListParams::default(), by_name).await?,
        );
        self.secrets.keep_only(name, &stand_ins);
        let mut pauses = Vec::from_iter(
            self.marks
                .update(self.api, &namespace.metadata, &stand_ins)
                .await?,
        );
        if stand_ins.is_empty() {
            return Ok(pauses.pop());
        }

        let is_left_out =
            name == self.own_namespace || name == "kube-system" || name.starts_with("gke-");
        let is_enrolled = enrols(namespace.labels()) && !is_left_out;
        // A pull needs no wrapper, and so no enrolment.
        let mut serving = stand_ins.clone();
        serving.retain(|_, stand_in| is_enrolled || (stand_in.spec.is_for_pulls() && !is_left_out));
        let mut pods = Pods::new(&serving, Timestamp::now());
        if !serving.is_empty() {
            let pods_api = Api::<Pod>::namespaced(self.api.clone(), name);
            list_in_pages(&pods_api, ListParams::default(), |pod| {
                pods.add(pod);
                None::<()>
            })
            .await?;
        }
        if !is_enrolled {
            pods.running.clear();
        }
        if !pods.stuck.is_empty() || !pods.running.is_empty() {
            healing::replace(self.api, &pods).await;
            pauses.push(RECHECK_PAUSE);
        }

        for (stand_in_name, stand_in) in &stand_ins {
            let findings = Findings {
                is_enrolled: serving.contains_key(stand_in_name),
                usage: pods
                    .usage
                    .remove(stand_in_name.as_str())
                    .unwrap_or_default(),
                in_etcd: self.secrets.find(name, stand_in_name).await?,
            };
            let status = status::status_of(stand_in, &findings, Timestamp::now());
            if status.last_refusal.is_some() || !findings.usage.outdated.is_empty() {
                pauses.push(SLOW_RECHECK_PAUSE);
            }
            write_status(&stand_ins_api, stand_in, status).await?;
        }
        Ok(pauses.into_iter().min())
    }
}

async fn write_status(
    api: &Api<CloudTaserSecret>,
    stand_in: &CloudTaserSecret,
    status: StandInStatus,
) -> Result<(), CallError> {
    if stand_in.status.as_ref() == Some(&status) {
        return Ok(());
    }
    let name = stand_in.name_any();
    let updated = CloudTaserSecret {
        status: Some(status),
        ..stand_in.clone()
    };
    match call(api.replace_status(&name, &PostParams::default(), &updated)).await {
        // After a deletion or a conflict, the watch is about to queue another round.
        Err(error) if matches!(error.status, Some(404 | 409)) => {
            tracing::debug!(name, "a stand-in changed before its status was written");
            Ok(())
        }
        written => written.map(drop),
    }
}
