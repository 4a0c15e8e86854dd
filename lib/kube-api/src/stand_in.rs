//! `CloudTaserSecret`, which is called a stand-in. Its doc comments are what `kubectl explain` shows.

mod pull_secret;

use std::collections::{BTreeMap, BTreeSet};

use cloudtaser_docker_config::SECRET_TYPE;
use cloudtaser_protocol::launch::Rotation;
use cloudtaser_protocol::limits::{MAX_NAME_BYTES, MAX_VARIABLES};
use cloudtaser_protocol::stand_ins::{Entry, KeyOrigin, Source, TemplateText, is_key};
use cloudtaser_protocol::text::{clipped, hex_digest, trim};
use cloudtaser_protocol::wire::Pull;
use cloudtaser_protocol::{Invalid, SecretPath, signals};
use cloudtaser_template::Template;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSON,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta, Time};
use kube::{CustomResource, CustomResourceExt, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::annotations::STAND_INS;
use crate::certificate::CertificateSpec;

/// New pods get its keys, and no workload is being refused.
pub const READY: &str = "Ready";
/// It is only there while the spec has a mistake, which no waiting mends.
pub const STALLED: &str = "Stalled";
/// A Secret of the same name exists.
pub const IN_ETCD: &str = "InEtcd";
/// No pod still has the Secret, or an earlier version of the stand-in.
pub const PODS_CURRENT: &str = "PodsCurrent";
/// The migration sets this annotation, since it replaces the running pods itself.
pub const MIGRATED: &str = "api.cloudtaser.io/migrated";

/// Where the keys are in the store.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[serde(rename_all = "camelCase")]
#[kube(
    group = "api.cloudtaser.io",
    version = "v1alpha1",
    kind = "CloudTaserSecret",
    namespaced,
    status = "StandInStatus",
    category = "cloudtaser",
    doc = "Stands in for the Secret of the same name. Pods that refer to that Secret get its keys from the store. It holds no value, and grants nothing.",
    printcolumn = r#"{"name":"Path","type":"string","jsonPath":".spec.path"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"In etcd","type":"string","jsonPath":".status.conditions[?(@.type==\"InEtcd\")].status"}"#,
    printcolumn = r#"{"name":"Workloads","type":"string","jsonPath":".status.workloads"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Last refusal","type":"string","jsonPath":".status.lastRefusal.message"}"#,
    printcolumn = r#"{"name":"Message","type":"string","priority":1,"jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#
)]
pub struct StandInSpec {
    /// With kubernetes.io/dockerconfigjson it stands in for a pull secret. The default is Opaque.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub secret_type: Option<String>,
    /// For a pull secret whose path has only a username and a password: the image registry that those are for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub registry: Option<String>,
    /// A store path, such as secret/data/shop/db. Each of its fields is a key, under its own name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// Keys that are renamed, binary, from another path, or rendered from a template.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub keys: BTreeMap<String, KeySpec>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub certificate: Option<CertificateSpec>,
    /// The keys that a container's command may refer to as $(NAME). Every process on the node can read a command line.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allow_in_arguments: Vec<String>,
    /// What happens when a value changes under a running app: restart (the default), signal or none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rotation: Option<String>,
    /// For the rotation signal. The default is HUP.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rotation_signal: Option<String>,
}

/// Where one key is in the store.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct KeySpec {
    /// The default is spec.path.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The default is the key's own name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field: Option<String>,
    /// In Vault Agent's language. It names its own paths, and takes the place of path and field.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<String>,
    /// Two texts that the template has in place of the double braces, such as [[ and ]].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub delimiters: Vec<String>,
    /// The field or the template gives the value as base64.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub base64: bool,
}

/// What the operator found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct StandInStatus {
    /// The generation of the spec that this status is about.
    pub observed_generation: Option<i64>,
    /// When the operator first saw that generation.
    pub observed_since: Option<Time>,
    /// Those whose pods use it, each as KIND/NAME. At most 50 are listed.
    pub workloads: Vec<String>,
    /// It is shown for an hour after the cause was last seen.
    pub last_refusal: Option<LastRefusal>,
    /// Ready, InEtcd and PodsCurrent, and Stalled while the spec has a mistake.
    pub conditions: Vec<Condition>,
}

/// Why a pod was not admitted, or did not start.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LastRefusal {
    /// KIND/NAME.
    pub workload: String,
    /// The cause and the next step.
    pub message: String,
    /// When it was last seen.
    pub time: Time,
    /// Where admission refused the pod: the generation of the spec that it read.
    pub admitted_generation: Option<i64>,
}

/// A spec that has been checked.
#[derive(Clone, Debug)]
pub struct StandIn {
    /// Every key.
    whole: Source,
    /// What its templates read, and its certificates' roles.
    template_paths: BTreeSet<SecretPath>,
    has_certificates: bool,
    pull: Option<Pull>,
}

impl CloudTaserSecret {
    pub fn check(&self) -> Result<StandIn, Invalid> {
        self.spec.check(&self.name_any())
    }

    /// Whether a refusal's text names this stand-in or one of its paths. It only decides where the text is shown.
    pub fn is_named_in(&self, message: &str) -> bool {
        let words = Vec::from_iter(
            message
                .split([' ', ',', ';', ':'])
                .map(|word| word.trim_end_matches('.')),
        );
        let name = self.name_any();
        let is_a_path_named = |stand_in: StandIn| {
            stand_in
                .all_paths()
                .iter()
                .any(|path| words.contains(&path.as_str()))
        };
        words.windows(2).any(|pair| pair == ["stand-in", &name])
            || self.check().is_ok_and(is_a_path_named)
    }
}

impl StandInSpec {
    pub fn check(&self, name: &str) -> Result<StandIn, Invalid> {
        let path = parse_path(self.path.as_deref()).map_err(|error| in_field("path", error))?;
        if path.is_none() && self.keys.is_empty() && self.certificate.is_none() {
            return Err(Invalid(
                "spec.path: it is missing. Name one, such as secret/data/myapp/config".into(),
            ));
        }
        if self.keys.len() > MAX_VARIABLES {
            return Err(Invalid(format!(
                "spec.keys: they are over the limit of {MAX_VARIABLES}. Remove some"
            )));
        }
        let entries = self.check_keys(path.as_ref())?;
        let mut template_paths = BTreeSet::new();
        let mut has_certificates = false;
        for entry in &entries {
            if let Some(text) = entry.template() {
                let template = Template::parse(text).map_err(|mistake| {
                    let field = if self.keys.contains_key(&entry.key) {
                        format!("keys.{}.template", entry.key)
                    } else {
                        "certificate".into()
                    };
                    in_field(&field, Invalid(mistake.to_string()))
                })?;
                template_paths.extend(template.needs().paths().cloned());
                has_certificates |= !template.needs().issues.is_empty();
            }
        }
        let (rotation, rotation_signal) = self.check_rotation()?;
        let pull = pull_secret::source_of(self, path.as_ref(), &entries)?;
        let whole = Source {
            stand_in: name.into(),
            allow_in_arguments: self.check_allowed_keys(path.is_some(), &entries)?,
            every_field_of: path,
            entries,
            prefix: String::new(),
            mode: None,
            optional: false,
            rotation,
            rotation_signal,
        };
        Ok(StandIn {
            whole,
            template_paths,
            has_certificates,
            pull,
        })
    }

    pub fn is_for_pulls(&self) -> bool {
        non_empty(self.secret_type.as_deref())
            .is_some_and(|name| name.eq_ignore_ascii_case(SECRET_TYPE))
    }

    /// It changes whenever the spec does. A generation would start again with a stand-in that is made anew.
    pub fn fingerprint(&self) -> String {
        let mut digits = hex_digest(&serde_json::to_vec(self).unwrap_or_default());
        digits.truncate(12);
        digits
    }

    /// A key in `keys` wins over the certificate's of that name.
    fn check_keys(&self, path: Option<&SecretPath>) -> Result<Vec<Entry>, Invalid> {
        let mut entries = Vec::new();
        for (key, spec) in &self.keys {
            let entry = spec.check(key, path);
            entries.push(
                entry.map_err(|error| in_field(&format!("keys.{}", clipped(key, 80)), error))?,
            );
        }
        if let Some(certificate) = &self.certificate {
            let templates = certificate
                .templates()
                .map_err(|error| Invalid(format!("spec.certificate.{error}")))?;
            for (key, text) in templates {
                if !self.keys.contains_key(key) {
                    entries.push(Entry::of_template(key, text));
                }
            }
        }
        Ok(entries)
    }

    fn check_rotation(&self) -> Result<(Rotation, Option<String>), Invalid> {
        let rotation = match non_empty(self.rotation.as_deref()) {
            Some(text) => text.parse().map_err(|error| in_field("rotation", error))?,
            None => Rotation::Restart,
        };
        let Some(signal) = non_empty(self.rotation_signal.as_deref()) else {
            return Ok((rotation, None));
        };
        signals::parse_for_rotation(signal).map_err(|error| in_field("rotationSignal", error))?;
        if rotation != Rotation::Signal {
            return Err(Invalid(
                "spec.rotationSignal: no signal is sent without spec.rotation: signal. Set that"
                    .into(),
            ));
        }
        Ok((rotation, Some(signal.into())))
    }

    fn check_allowed_keys(
        &self,
        has_every_field: bool,
        entries: &[Entry],
    ) -> Result<BTreeSet<String>, Invalid> {
        let allowed = BTreeSet::from_iter(
            self.allow_in_arguments
                .iter()
                .map(|key| trim(key).to_owned()),
        );
        for key in &allowed {
            if !is_key(key) || !(has_every_field || entries.iter().any(|entry| entry.key == *key)) {
                return Err(Invalid(format!(
                    "spec.allowInArguments: {:?} is none of its keys. Name each key, and not the variable",
                    clipped(key, 80)
                )));
            }
        }
        Ok(allowed)
    }
}

impl KeySpec {
    fn check(&self, key: &str, default_path: Option<&SecretPath>) -> Result<Entry, Invalid> {
        if !is_key(key) {
            return Err(Invalid(
                "a Secret's key has only letters, digits, '-', '_' and '.'. Rename it".into(),
            ));
        }
        if let Some(text) = self.template_text()? {
            return Ok(Entry {
                base64: self.base64,
                ..Entry::of_template(key, text)
            });
        }
        let own_path = parse_path(self.path.as_deref())?;
        let Some(path) = own_path.as_ref().or(default_path) else {
            return Err(Invalid(
                "it has no path. Give it one, or set spec.path".into(),
            ));
        };
        let field = non_empty(self.field.as_deref()).unwrap_or(key);
        if field.len() > MAX_NAME_BYTES {
            return Err(Invalid(format!(
                "its field's name is longer than {MAX_NAME_BYTES} bytes. Rename the field"
            )));
        }
        Ok(Entry {
            name: key.into(),
            key: key.into(),
            base64: self.base64,
            ..Entry::of_field(path, field)
        })
    }

    fn template_text(&self) -> Result<Option<TemplateText>, Invalid> {
        let delimiters = match self.delimiters.as_slice() {
            [] => None,
            [left, right] if self.template.is_some() && !left.is_empty() && !right.is_empty() => {
                Some([left.clone(), right.clone()])
            }
            _ => {
                return Err(Invalid(
                    "delimiters are two texts, beside a template. Write them like ['[[', ']]']"
                        .into(),
                ));
            }
        };
        let Some(text) = self.template.clone() else {
            return Ok(None);
        };
        if non_empty(self.path.as_deref())
            .or(non_empty(self.field.as_deref()))
            .is_some()
        {
            return Err(Invalid(
                "a template names its own paths and fields. Remove path and field".into(),
            ));
        }
        Ok(Some(TemplateText { text, delimiters }))
    }
}

impl StandIn {
    /// For a reference to the whole Secret.
    pub fn every_key(&self) -> Source {
        self.whole.clone()
    }

    /// Those whose fields become keys as they are.
    pub fn paths(&self) -> BTreeSet<&SecretPath> {
        let of_keys = self
            .whole
            .entries
            .iter()
            .filter_map(|entry| match &entry.origin {
                KeyOrigin::Field { path, .. } => Some(path),
                KeyOrigin::Template(_) => None,
            });
        of_keys.chain(&self.whole.every_field_of).collect()
    }

    /// With those of its templates and certificates.
    pub fn all_paths(&self) -> BTreeSet<&SecretPath> {
        self.paths()
            .into_iter()
            .chain(&self.template_paths)
            .collect()
    }

    /// Where a pull secret's credentials are. It names no image yet.
    pub fn pull(&self) -> Option<&Pull> {
        self.pull.as_ref()
    }

    pub fn has_certificates(&self) -> bool {
        self.has_certificates
    }

    /// For a reference that goes on to add its own entries.
    pub fn no_key(&self) -> Source {
        Source {
            every_field_of: None,
            entries: Vec::new(),
            ..self.whole.clone()
        }
    }

    /// Returns nothing where the store cannot have this key, since no path is given for it.
    pub fn entry(&self, key: &str) -> Option<Entry> {
        if let Some(listed) = self.whole.entries.iter().find(|entry| entry.key == key) {
            return Some(listed.clone());
        }
        Some(Entry::of_field(self.whole.every_field_of.as_ref()?, key))
    }
}

/// Flux and Helm take a resource without a status as ready, so a new stand-in starts with one that is out of date.
pub fn definition() -> CustomResourceDefinition {
    let mut definition = CloudTaserSecret::crd();
    for version in &mut definition.spec.versions {
        if let Some(validation) = &mut version.schema
            && let Some(schema) = &mut validation.open_api_v3_schema
            && let Some(properties) = &mut schema.properties
            && let Some(status) = properties.get_mut("status")
        {
            status.default = Some(JSON(serde_json::json!({ "observedGeneration": -1 })));
        }
    }
    definition
}

/// The fingerprints of the stand-ins that admission has served to a pod, by their names.
pub fn served_to(pod: &ObjectMeta) -> BTreeMap<&str, &str> {
    let list = pod
        .annotations
        .as_ref()
        .and_then(|annotations| annotations.get(STAND_INS));
    let entries = list.into_iter().flat_map(|list| list.split(','));
    entries.filter_map(|entry| entry.split_once(':')).collect()
}

fn parse_path(text: Option<&str>) -> Result<Option<SecretPath>, Invalid> {
    let Some(text) = non_empty(text) else {
        return Ok(None);
    };
    let path: SecretPath = text.parse()?;
    path.check_not_reserved()?;
    if text.ends_with("/*") {
        return Err(Invalid(
            "only a grant can end in /*. Name one secret".into(),
        ));
    }
    Ok(Some(path))
}

pub(crate) fn non_empty(text: Option<&str>) -> Option<&str> {
    text.map(trim).filter(|text| !text.is_empty())
}

fn in_field(field: &str, error: Invalid) -> Invalid {
    Invalid(format!("spec.{field}: {error}"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn stand_in(spec: Value) -> CloudTaserSecret {
        CloudTaserSecret::new("db", serde_json::from_value(spec).unwrap())
    }

    #[test]
    fn a_key_is_listed_or_else_a_field_of_the_path() {
        let keys =
            json!({ "a": { "field": "pw" }, "b": { "path": "kv/data/other", "base64": true } });
        let checked =
            stand_in(json!({ "path": " kv/data/db\r\n", "keys": keys, "rotation": "Signal" }))
                .check()
                .unwrap();
        let place = |key| {
            checked.entry(key).map(|entry| match entry.origin {
                KeyOrigin::Field { path, field } => format!("{path}#{field}"),
                KeyOrigin::Template(template) => template.text,
            })
        };
        assert_eq!(place("a").unwrap(), "kv/data/db#pw");
        assert_eq!(place("b").unwrap(), "kv/data/other#b");
        assert_eq!(place("c").unwrap(), "kv/data/db#c");

        let listed_only = stand_in(json!({ "keys": { "a": { "path": "kv/data/db" } } }))
            .check()
            .unwrap();
        assert_eq!(listed_only.entry("c"), None);
    }

    #[test]
    fn a_mistake_names_its_field() {
        for (spec, field) in [
            (json!({}), "spec.path"),
            (json!({ "path": "sys/mounts" }), "spec.path"),
            (json!({ "keys": { "a": {} } }), "spec.keys.a"),
            (
                json!({ "path": "kv/a", "keys": { "../a": {} } }),
                "spec.keys.../a",
            ),
            (
                json!({ "path": "kv/a", "rotation": "often" }),
                "spec.rotation",
            ),
            (
                json!({ "path": "kv/a", "rotationSignal": "USR1" }),
                "spec.rotationSignal",
            ),
            (
                json!({ "path": "kv/a", "allowInArguments": ["*"] }),
                "spec.allowInArguments",
            ),
        ] {
            let Invalid(mistake) = stand_in(spec).check().unwrap_err();
            assert!(mistake.starts_with(&format!("{field}: ")), "{mistake}");
        }
    }

    #[test]
    fn a_refusal_names_a_stand_in_only_by_a_whole_word() {
        let db = stand_in(json!({ "path": "kv/data/db" }));
        assert!(db.is_named_in("the store has no secret at kv/data/db. Correct it"));
        assert!(db.is_named_in("the stand-in db has no key a"));
        assert!(!db.is_named_in("the stand-in db2 has kv/data/db2, for the container db"));
    }
}
