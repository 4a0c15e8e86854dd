//! The parts of one path's reply that a container's templates use.

use std::collections::BTreeSet;

use crate::limits::MAX_POINTER_BYTES;
use crate::{Invalid, SecretPath, wire};

/// A mount with more segments than this needs its KV v2 paths spelt in full.
const MAX_MOUNT_SEGMENTS: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WantedDocument {
    pub path: SecretPath,
    /// JSON pointers. A part comes with all that is in it.
    pub pointers: BTreeSet<String>,
    /// The path may be missing.
    pub is_optional: bool,
}

impl WantedDocument {
    /// The names along each pointer.
    pub fn parts(&self) -> impl Iterator<Item = Vec<String>> {
        self.pointers.iter().map(|pointer| {
            let names = pointer.split('/').skip(1);
            names
                .map(|name| name.replace("~1", "/").replace("~0", "~"))
                .collect()
        })
    }

    /// What the path stands for if it is in a KV v2 mount and lacks `data/`, for each place where that mount may end.
    pub fn spellings_with_data(&self) -> Vec<SecretPath> {
        let path = self.path.as_str();
        let mut spellings = Vec::new();
        for (end, _) in path.match_indices('/').take(MAX_MOUNT_SEGMENTS) {
            let (mount, rest) = path.split_at(end);
            if rest.starts_with("/data/") {
                break;
            }
            // Vault Agent reads the metadata there, and not the secret.
            if !rest.starts_with("/metadata/") {
                spellings.extend(format!("{mount}/data{rest}").parse());
            }
        }
        spellings
    }

    pub(crate) fn from_wire(wanted: &wire::WantedDocument) -> Result<Self, Invalid> {
        if wanted
            .pointers
            .iter()
            .any(|pointer| pointer.len() > MAX_POINTER_BYTES)
        {
            return Err(Invalid(format!(
                "a field's place in its secret takes over {MAX_POINTER_BYTES} bytes to name. Rename the field"
            )));
        }
        Ok(Self {
            path: wanted.path.parse()?,
            pointers: wanted.pointers.iter().cloned().collect(),
            is_optional: wanted.optional,
        })
    }

    pub(crate) fn to_wire(&self) -> wire::WantedDocument {
        wire::WantedDocument {
            path: self.path.to_string(),
            pointers: self.pointers.iter().cloned().collect(),
            optional: self.is_optional,
        }
    }
}

/// The JSON pointer along these names.
pub fn pointer_to(names: &[String]) -> String {
    let escaped = names
        .iter()
        .map(|name| name.replace('~', "~0").replace('/', "~1"));
    escaped.flat_map(|name| ["/".to_owned(), name]).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn wanted(path: &str, pointers: BTreeSet<String>) -> WantedDocument {
        WantedDocument {
            path: path.parse().unwrap(),
            pointers,
            is_optional: false,
        }
    }

    #[test]
    fn data_may_be_missing_after_any_segment_before_the_first_one_that_has_it() {
        for (path, expected) in [
            ("kv/data/shop/db", vec![]),
            ("kv/shop/db", vec!["kv/data/shop/db", "kv/shop/data/db"]),
            ("team/kv/data/db", vec!["team/data/kv/data/db"]),
            ("kv/metadata/db", vec!["kv/metadata/data/db"]),
        ] {
            let spellings = wanted(path, BTreeSet::new()).spellings_with_data();
            assert_eq!(
                Vec::from_iter(spellings.iter().map(SecretPath::as_str)),
                expected
            );
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_pointer_gives_its_names_back(names in prop::collection::vec("[a~/01]{0,5}", 0..4)) {
            let wanted = wanted("kv/db", BTreeSet::from([pointer_to(&names)]));
            prop_assert_eq!(Vec::from_iter(wanted.parts()), [names]);
        }
    }
}
