//! What one container takes from stand-ins. Admission writes it into a setting, in place of the container's references
//! to those Secrets, and the wrapper does with it what the kubelet would have done with the references.
//!
//! It names paths and fields, and holds no value.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::launch::Rotation;
use crate::{Invalid, SecretPath, WantedField};

/// Linux allows 128 KiB for one variable.
const MAX_SETTING_BYTES: usize = 120 * 1024;
const MAX_KEY_BYTES: usize = 253;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StandIns {
    /// For the container's `envFrom`, in order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub env_from: Vec<Step>,
    /// For its `env`, by the place that the entry had.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<usize, Step>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<Mount>,
}

/// The kubelet builds an environment entry by entry, and a later entry wins. The wrapper follows the same steps, and
/// keeps track of the variables that hold a secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Step {
    Set(Source),
    /// The container's own entry gives this variable a value.
    Unset(String),
    /// Only the kubelet knows which variables the container's own entry sets. So admission repeats the entry under the
    /// prefix [`crate::launch::SHADOW`] and this number.
    UnsetShadowed(usize),
}

/// What one reference takes from one stand-in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Source {
    pub stand_in: String,
    /// Each field of this path becomes a variable or a file under its own name, unless an entry has that key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub every_field_of: Option<SecretPath>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub entries: Vec<Entry>,
    /// It goes before each variable's name.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub prefix: String,
    /// The mode of a file whose entry names none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<u32>,
    #[serde(default, skip_serializing_if = "is_false")]
    pub optional: bool,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub allow_in_arguments: BTreeSet<String>,
    pub rotation: Rotation,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rotation_signal: Option<String>,
}

/// One key of a stand-in, and the variable or the file that it becomes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// A variable's name, or a file's path in its volume.
    pub name: String,
    pub key: String,
    #[serde(flatten)]
    pub origin: KeyOrigin,
    #[serde(default, skip_serializing_if = "is_false")]
    pub base64: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<u32>,
}

/// Where a key gets its value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum KeyOrigin {
    Field {
        path: SecretPath,
        field: String,
    },
    /// A stand-in's `certificate` has become three of these too.
    Template(TemplateText),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TemplateText {
    #[serde(rename = "template")]
    pub text: String,
    /// In place of `{{` and `}}`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delimiters: Option<[String; 2]>,
}

/// One of the container's mounts of a volume that has a stand-in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    /// As the app knows it.
    pub path: String,
    pub part: Part,
    /// A file that is mounted by itself may be missing, and is then empty.
    #[serde(default, rename = "optional", skip_serializing_if = "is_false")]
    pub is_optional: bool,
    /// The volume's sources. Where two have a file of the same name, the later one wins.
    pub layers: Vec<Layer>,
}

/// How much of a volume is mounted. As with a Secret, only a whole volume changes under a running app.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Part {
    Whole,
    Folder,
    File,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Layer {
    StandIn(Source),
    /// Other sources of a projected volume, which the kubelet keeps up to date in this folder.
    Projected(String),
}

/// One place where the app gets values from a stand-in.
pub struct Use<'a> {
    pub source: &'a Source,
    /// It is a file that can be replaced while the app runs.
    pub is_replaceable: bool,
}

impl StandIns {
    /// An empty setting means no stand-ins.
    pub fn parse(setting: &str) -> Result<Self, Invalid> {
        if setting.is_empty() {
            return Ok(Self::default());
        }
        serde_json::from_str(setting).map_err(|error| {
            Invalid(format!(
                "the stand-ins' setting is unreadable: {error}. Make the pod again"
            ))
        })
    }

    /// The text has no `$`, so the kubelet leaves it as it is.
    pub fn to_setting(&self) -> Result<String, Invalid> {
        let json = serde_json::to_string(self).map_err(|error| Invalid(error.to_string()))?;
        let setting = json.replace('$', "\\u0024");
        if setting.len() > MAX_SETTING_BYTES {
            return Err(Invalid(format!(
                "the list of its stand-ins' keys and templates is over the limit of {} KiB. Keep more fields under their own names",
                MAX_SETTING_BYTES / 1024
            )));
        }
        Ok(setting)
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn uses(&self) -> Vec<Use<'_>> {
        let mut uses = Vec::new();
        for step in self.env_from.iter().chain(self.env.values()) {
            if let Step::Set(source) = step {
                uses.push(Use {
                    source,
                    is_replaceable: false,
                });
            }
        }
        for mount in &self.mounts {
            uses.extend(mount.sources().map(|source| Use {
                source,
                is_replaceable: mount.part == Part::Whole,
            }));
        }
        uses
    }

    pub fn wanted_fields(&self) -> BTreeSet<WantedField> {
        let mut wanted = BTreeSet::new();
        for Use { source, .. } in self.uses() {
            let mut want = |path: &SecretPath, field: Option<&String>| {
                wanted.insert(WantedField {
                    path: path.clone(),
                    field: field.cloned(),
                    is_optional: source.optional,
                });
            };
            if let Some(path) = &source.every_field_of {
                want(path, None);
            }
            for entry in &source.entries {
                if let KeyOrigin::Field { path, field } = &entry.origin {
                    want(path, Some(field));
                }
            }
        }
        wanted
    }
}

impl Source {
    pub fn reads(&self, path: &str, field: &str) -> bool {
        let reads_every_field = self
            .every_field_of
            .as_ref()
            .is_some_and(|whole| whole.as_str() == path);
        let mut entries = self.entries.iter();
        reads_every_field || entries.any(|entry| entry.is_field(path, field))
    }
}

impl Entry {
    /// A field that keeps its own name.
    pub fn of_field(path: &SecretPath, field: &str) -> Self {
        Self {
            name: field.into(),
            key: field.into(),
            origin: KeyOrigin::Field {
                path: path.clone(),
                field: field.into(),
            },
            base64: false,
            mode: None,
        }
    }

    pub fn of_template(key: &str, text: TemplateText) -> Self {
        Self {
            name: key.into(),
            key: key.into(),
            origin: KeyOrigin::Template(text),
            base64: false,
            mode: None,
        }
    }

    pub fn is_field(&self, wanted_path: &str, wanted_field: &str) -> bool {
        match &self.origin {
            KeyOrigin::Field { path, field } => {
                path.as_str() == wanted_path && field == wanted_field
            }
            KeyOrigin::Template(_) => false,
        }
    }

    pub fn template(&self) -> Option<&TemplateText> {
        match &self.origin {
            KeyOrigin::Field { .. } => None,
            KeyOrigin::Template(text) => Some(text),
        }
    }
}

impl Mount {
    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        self.layers.iter().filter_map(|layer| match layer {
            Layer::StandIn(source) => Some(source),
            Layer::Projected(_) => None,
        })
    }

    /// The folders in which the kubelet keeps the volume's other sources.
    pub fn projected_folders(&self) -> impl Iterator<Item = &str> {
        self.layers.iter().filter_map(|layer| match layer {
            Layer::StandIn(_) => None,
            Layer::Projected(folder) => Some(folder.as_str()),
        })
    }

    /// Drops the keys outside `sub_path`, so that they do not leave the EU. `sub_path` is from [`clean_sub_path`].
    pub fn narrow_to(&mut self, sub_path: &str) {
        let has_one_layer = self.layers.len() == 1;
        for layer in &mut self.layers {
            let Layer::StandIn(source) = layer else {
                continue;
            };
            source
                .entries
                .retain(|entry| name_below(&entry.name, sub_path).is_some());
            if let Some(path) = source.every_field_of.take()
                && source.entries.is_empty()
                && is_key(sub_path)
            {
                source.entries.push(Entry::of_field(&path, sub_path));
                // Another layer may be the one that has this file.
                source.optional |= !has_one_layer;
            }
        }
    }
}

/// Whether a Secret could have a key of this name.
pub fn is_key(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    (1..=MAX_KEY_BYTES).contains(&name.len())
        && name.chars().all(is_allowed)
        && name != "."
        && !name.starts_with("..")
}

/// Gives a path in a volume one spelling. The kubelet's link `..data` leads to the same files as the volume's top.
pub fn clean_sub_path(path: &str) -> String {
    let segments: Vec<&str> = path
        .split('/')
        .filter(|segment| !["", ".", "..data"].contains(segment))
        .collect();
    segments.join("/")
}

/// A file's path as seen from `sub_path`, which is empty if that is the file itself.
pub fn name_below<'a>(name: &'a str, sub_path: &str) -> Option<&'a str> {
    if sub_path.is_empty() {
        return Some(name);
    }
    match name.strip_prefix(sub_path)? {
        "" => Some(""),
        rest => rest.strip_prefix('/'),
    }
}

fn is_false(value: &bool) -> bool {
    !value
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn source(members: Value) -> Value {
        let mut source = json!({ "standIn": "db", "rotation": "restart" });
        for (name, value) in members.as_object().unwrap() {
            source[name] = value.clone();
        }
        json!({ "standIn": source })
    }

    fn item(name: &str, field: &str) -> Value {
        json!({ "name": name, "key": field, "path": "kv/data/db", "field": field })
    }

    fn wanted_below(sub_path: &str, layers: Value) -> Vec<(Option<String>, bool)> {
        let mount = json!({ "path": "/etc/db", "part": "file", "layers": layers });
        let mut stand_ins = StandIns::parse(&json!({ "mounts": [mount] }).to_string()).unwrap();
        stand_ins.mounts[0].narrow_to(&clean_sub_path(sub_path));
        let wanted = stand_ins.wanted_fields().into_iter();
        wanted
            .map(|wanted| (wanted.field, wanted.is_optional))
            .collect()
    }

    #[test]
    fn a_sub_path_asks_only_for_its_own_keys() {
        let items = json!([
            item("tls/key", "a"),
            item("tls/crt", "b"),
            item("tlsx", "c")
        ]);
        let with_items = json!([source(json!({ "entries": items }))]);
        let required = |field: &str| (Some(field.to_owned()), false);
        assert_eq!(
            wanted_below("./tls/", with_items.clone()),
            [required("a"), required("b")]
        );
        assert_eq!(
            wanted_below("..data/tls/key", with_items.clone()),
            [required("a")]
        );
        assert_eq!(wanted_below("other", with_items), []);

        let whole =
            source(json!({ "everyFieldOf": "kv/data/db", "entries": [item("renamed", "a")] }));
        assert_eq!(wanted_below("renamed", json!([whole])), [required("a")]);
        assert_eq!(wanted_below("plain", json!([whole])), [required("plain")]);
        let beside_another = json!([whole, { "projected": "/other" }]);
        assert_eq!(
            wanted_below("plain", beside_another),
            [(Some("plain".into()), true)]
        );
    }

    #[test]
    fn no_key_leads_out_of_its_folder() {
        for name in ["a", "tls.key", ".dockercfg", "A-b_9", "a..b"] {
            assert!(is_key(name), "{name}");
        }
        for name in ["", ".", "..", "..data", "a/b", "a b", "é", &"a".repeat(254)] {
            assert!(!is_key(name), "{name}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_setting_has_nothing_to_expand_and_reads_back(name in "[$()a\\\\\"]{0,12}") {
            let stand_ins = StandIns { env_from: vec![Step::Unset(name)], ..StandIns::default() };
            let setting = stand_ins.to_setting().unwrap();
            prop_assert!(!setting.contains('$'));
            prop_assert_eq!(StandIns::parse(&setting).unwrap(), stand_ins);
        }
    }
}
