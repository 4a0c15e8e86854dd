//! What a node service has announced. The broker keeps it in conditions of that service's pod, where each of its
//! replicas and the CLI find it.

use cloudtaser_protocol::PublicKey;
use cloudtaser_protocol::node::SERVICE;
use cloudtaser_protocol::wire::Announcement;
use k8s_openapi::api::core::v1::{Pod, PodCondition};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

const KEY: &str = "node.cloudtaser.io/Key";
const PROVIDER: &str = "node.cloudtaser.io/CredentialProvider";
const SETTINGS_HASH: &str = "node.cloudtaser.io/CredentialProviderHash";

/// The kubelet's settings for our credential provider, as they lie on the node. It reads them only when it starts.
pub struct ProviderSettings {
    pub registries: Vec<String>,
    pub written_at: Timestamp,
    /// A kubelet that shows another hash has read other settings, such as those of its cloud's provider alone.
    pub settings_hash: Option<String>,
}

pub fn label_selector() -> String {
    format!("app.kubernetes.io/name={SERVICE}")
}

pub fn conditions(key: PublicKey, announcement: &Announcement) -> Vec<Value> {
    let is_set_up = !announcement.registries.is_empty();
    vec![
        json!({ "type": KEY, "status": "True", "message": key, "lastTransitionTime": Time(Timestamp::now()) }),
        json!({
            "type": PROVIDER,
            "status": if is_set_up { "True" } else { "False" },
            "message": announcement.registries.join(" "),
            "lastTransitionTime": Time(Timestamp::from_second(announcement.set_up_at).unwrap_or_default()),
        }),
        json!({
            "type": SETTINGS_HASH,
            "status": if announcement.settings_hash.is_empty() { "False" } else { "True" },
            "message": announcement.settings_hash,
            "lastTransitionTime": Time(Timestamp::now()),
        }),
    ]
}

pub fn key_of(pod: &Pod) -> Option<PublicKey> {
    true_condition(pod, KEY)?.message.as_ref()?.parse().ok()
}

pub fn provider_settings_of(pod: &Pod) -> Option<ProviderSettings> {
    let condition = true_condition(pod, PROVIDER)?;
    Some(ProviderSettings {
        registries: condition
            .message
            .as_ref()?
            .split(' ')
            .map(String::from)
            .collect(),
        written_at: condition.last_transition_time.as_ref()?.0,
        settings_hash: true_condition(pod, SETTINGS_HASH).and_then(|hash| hash.message.clone()),
    })
}

fn true_condition<'a>(pod: &'a Pod, name: &str) -> Option<&'a PodCondition> {
    let mut conditions = pod.status.as_ref()?.conditions.iter().flatten();
    conditions.find(|condition| condition.type_ == name && condition.status == "True")
}
