//! The templates of all the keys that one container takes from its stand-ins.

use std::collections::BTreeSet;

use cloudtaser_protocol::stand_ins::{StandIns, Use};
use cloudtaser_protocol::{Invalid, SecretPath, Selection, WantedDocument};

use crate::Template;

/// Each key once, however many references name it.
#[derive(Default)]
pub struct KeyTemplates(Vec<KeyTemplate>);

pub struct KeyTemplate {
    pub stand_in: String,
    pub key: String,
    pub template: Template,
    /// Every reference to the key is optional, so it is left out while one of its paths has no secret.
    pub is_optional: bool,
}

impl KeyTemplates {
    pub fn of(stand_ins: &StandIns) -> Result<Self, Invalid> {
        let mut all = Vec::<KeyTemplate>::new();
        for Use { source, .. } in stand_ins.uses() {
            for entry in &source.entries {
                let Some(text) = entry.template() else {
                    continue;
                };
                let stand_in = &source.stand_in;
                let key = &entry.key;
                if let Some(known) = all
                    .iter_mut()
                    .find(|known| known.stand_in == *stand_in && known.key == *key)
                {
                    known.is_optional &= source.optional;
                    continue;
                }
                let template = Template::parse(text).map_err(|mistake| {
                    Invalid(format!(
                        "the template of {key} in the stand-in {stand_in}: {mistake}"
                    ))
                })?;
                all.push(KeyTemplate {
                    stand_in: stand_in.clone(),
                    key: key.clone(),
                    template,
                    is_optional: source.optional,
                });
            }
        }
        Ok(Self(all))
    }

    pub fn all(&self) -> &[KeyTemplate] {
        &self.0
    }

    /// Everything that the container's stand-ins need from the store, added to what its annotations do.
    pub fn select(&self, stand_ins: &StandIns, annotated: Selection) -> Result<Selection, Invalid> {
        annotated
            .with_wanted_fields(stand_ins.wanted_fields())?
            .with_wanted_documents(self.wanted_documents())
    }

    /// A path may come several times.
    pub fn wanted_documents(&self) -> Vec<WantedDocument> {
        let mut wanted = Vec::new();
        for key in &self.0 {
            for (path, pointers) in &key.template.needs().reads {
                wanted.push(WantedDocument {
                    path: path.clone(),
                    pointers: pointers.clone(),
                    is_optional: key.is_optional,
                });
            }
        }
        wanted
    }

    pub fn has_certificates(&self) -> bool {
        !self.certificate_paths().is_empty()
    }

    pub fn uses_private_keys_from(&self, path: &SecretPath) -> bool {
        let mut needs = self.0.iter().map(|key| key.template.needs());
        needs.any(|needs| needs.private_keys.contains(path))
    }

    pub fn certificate_paths(&self) -> BTreeSet<&SecretPath> {
        self.0
            .iter()
            .flat_map(|key| &key.template.needs().issues)
            .collect()
    }
}
