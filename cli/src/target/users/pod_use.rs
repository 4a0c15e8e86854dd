//! What one pod says about its paths and its values. Nothing here calls the API server.

use std::collections::BTreeSet;

use cloudtaser_kube_api::annotations::{CHECK, Enforcement, enforcement_of};
use cloudtaser_kube_api::container_paths::all_paths;
use cloudtaser_kube_api::pod::{
    CURRENT_PREFIX, container_statuses, containers, setting, workload_name,
};
use cloudtaser_protocol::covers;
use cloudtaser_protocol::launch::{CHECK_FILE, ROTATION, Rotation};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use kube::ResourceExt;
use serde::Serialize;

pub struct PodUse {
    pub namespace: String,
    /// It is empty for the pod that an idle workload would make.
    pub name: String,
    pub uid: String,
    pub workload: String,
    pub service_account: String,
    pub paths: BTreeSet<String>,
    pub enforced: &'static str,
    pub values: Values,
    /// The latest check that anyone has asked of it.
    pub last_check: i64,
}

/// Of a pod's containers, the greatest counts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(tag = "values", content = "why", rename_all = "snake_case")]
pub enum Values {
    /// No container that uses the path is running. It reads the store when it starts.
    None,
    Current,
    CannotBeAsked(String),
    CheckFailed(String),
    Outdated(String),
    Unanswered,
}

/// How a pod's answers are judged.
#[derive(Clone, Copy)]
pub struct Question {
    /// The first check that this command has asked of the pod. An answer to an earlier one says nothing.
    pub first_check: Option<i64>,
    pub changed_at: Timestamp,
}

impl Values {
    pub fn is_settled(&self) -> bool {
        matches!(self, Self::None | Self::Current)
    }

    pub fn is_worth_asking(&self) -> bool {
        matches!(
            self,
            Self::Unanswered | Self::Outdated(_) | Self::CheckFailed(_)
        )
    }

    pub fn why(&self) -> Option<&str> {
        match self {
            Self::None | Self::Current => None,
            Self::CannotBeAsked(why) | Self::CheckFailed(why) | Self::Outdated(why) => Some(why),
            Self::Unanswered => Some("it has not answered. Check its node, and the operator"),
        }
    }
}

impl PodUse {
    /// Returns nothing if no container uses the path.
    pub fn of(pod: &Pod, path: Option<&str>, question: Question) -> Option<Self> {
        let spec = pod.spec.as_ref()?;
        let mut paths = BTreeSet::new();
        let mut values = None;
        for container in containers(spec) {
            let own_paths = all_paths(container);
            if own_paths
                .iter()
                .any(|own| path.is_none_or(|wanted| is_same_path(wanted, own.as_str())))
            {
                values = values.max(Some(values_of(pod, spec, container, question)));
            }
            paths.extend(own_paths.iter().map(ToString::to_string));
        }
        Some(Self {
            namespace: pod.namespace()?,
            name: pod.name_any(),
            uid: pod.uid().unwrap_or_default(),
            workload: workload_name(&pod.metadata),
            service_account: spec
                .service_account_name
                .clone()
                .unwrap_or_else(|| "default".into()),
            paths,
            enforced: match enforcement_of(pod.annotations()) {
                Enforcement::Required => "yes",
                Enforcement::Audit => "audit",
                Enforcement::Off => "no",
            },
            values: values?,
            last_check: pod
                .annotations()
                .get(CHECK)
                .and_then(|check| check.parse().ok())
                .unwrap_or(0),
        })
    }
}

/// A template, like `bao kv`, may leave out a KV v2 path's `data/`. So either side may lack it.
fn is_same_path(wanted: &str, used: &str) -> bool {
    let without_data = |path: &str| path.replacen("/data/", "/", 1);
    covers(wanted, used)
        || covers(wanted, &without_data(used))
        || covers(&without_data(wanted), used)
}

fn values_of(pod: &Pod, spec: &PodSpec, container: &Container, question: Question) -> Values {
    let name = &container.name;
    let Some(started_at) = started_at(pod, name) else {
        return Values::None;
    };
    let why_mute = if matches!(
        setting(container, ROTATION).parse(),
        Ok(Rotation::None) | Err(_)
    ) {
        Some("its rotation is `none`")
    } else if !has_check_file(spec) {
        Some("an earlier release injected it")
    } else {
        None
    };
    match why_mute {
        Some(_) if started_at > question.changed_at => Values::Current,
        Some(why) => Values::CannotBeAsked(format!(
            "the container {name} cannot be asked, since {why}. It has what the store had at {started_at}. Restart it, or pass --changed-at"
        )),
        None => answer_of(pod, name, question.first_check).unwrap_or(Values::Unanswered),
    }
}

fn answer_of(pod: &Pod, container: &str, first_check: Option<i64>) -> Option<Values> {
    let conditions = pod.status.as_ref()?.conditions.as_ref()?;
    let answer = conditions
        .iter()
        .find(|condition| condition.type_.strip_prefix(CURRENT_PREFIX) == Some(container))?;
    if answer.last_probe_time.as_ref()?.0.as_second() < first_check? {
        return None;
    }
    let why = format!(
        "container {container}: {}",
        answer.message.as_deref().unwrap_or_default()
    );
    Some(match answer.status.as_str() {
        "True" => Values::Current,
        "False" => Values::Outdated(why),
        _ => Values::CheckFailed(why),
    })
}

fn started_at(pod: &Pod, container: &str) -> Option<Timestamp> {
    let state = container_statuses(pod)
        .find(|status| status.name == container)?
        .state
        .as_ref()?;
    Some(
        state
            .running
            .as_ref()?
            .started_at
            .as_ref()
            .map_or(Timestamp::MIN, |time| time.0),
    )
}

fn has_check_file(spec: &PodSpec) -> bool {
    let volumes = spec.volumes.iter().flatten();
    let sources = volumes
        .filter_map(|volume| volume.projected.as_ref()?.sources.as_ref())
        .flatten();
    let mut items = sources
        .filter_map(|source| source.downward_api.as_ref()?.items.as_ref())
        .flatten();
    items.any(|item| {
        item.path == CHECK_FILE
            && item
                .field_ref
                .as_ref()
                .is_some_and(|field| field.field_path.contains(CHECK))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_found_with_or_without_data_and_no_other_is() {
        assert!(is_same_path("secret/shop/db", "secret/data/shop/db"));
        assert!(is_same_path("secret/data/shop/*", "secret/shop/db"));
        assert!(!is_same_path("secret/data/shop/db", "secret/data/shop/db2"));
    }
}
