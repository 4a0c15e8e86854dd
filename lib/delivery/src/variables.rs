//! Turns the fields of a request's paths into variables and files. In a Port, unmapped fields so stay in
//! the EU.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::slice;

use cloudtaser_protocol::limits::{MAX_DELIVERY_BYTES, MAX_VARIABLES};
use cloudtaser_protocol::text::clipped;
use cloudtaser_protocol::wire::Variable;
use cloudtaser_protocol::{Mapping, Reason, Refusal, Secret, SecretPath, Selection};
use cloudtaser_store::Fields;

const USE_A_MAP: &str = "Choose fewer fields with the env-map.";

pub struct Variables<'a> {
    selection: &'a Selection,
    /// By whether it is a file and by name, with the path that each came from.
    chosen: BTreeMap<(bool, String), (SecretPath, Variable)>,
    bytes: usize,
}

impl<'a> Variables<'a> {
    pub fn new(selection: &'a Selection) -> Self {
        Self {
            selection,
            chosen: BTreeMap::new(),
            bytes: 0,
        }
    }

    pub fn add(
        &mut self,
        path: &SecretPath,
        fields: Fields,
        is_dynamic: bool,
    ) -> Result<(), Refusal> {
        let selection = self.selection;
        let mut choose = |field: &str, name: &str, is_file| {
            let variable = |value: &Secret| Variable {
                name: name.into(),
                value: Some(value.clone()),
                is_file,
                is_dynamic,
            };
            fields
                .get(field)
                .map_or(Ok(()), |value| self.choose(path, field, variable(value)))
        };
        let files = || selection.files().iter().filter(|file| file.path == *path);
        files().try_for_each(|file| choose(&file.field, &file.file, true))?;
        if !selection.paths().contains(path) {
            return Ok(());
        }
        if selection.env_map().is_empty() {
            let mut others = fields
                .keys()
                .filter(|field| !files().any(|file| file.field == **field));
            return others.try_for_each(|field| choose(field, field, false));
        }
        let mut mapped = selection
            .env_map()
            .iter()
            .filter(|it| it.path.as_ref().is_none_or(|only| only == path));
        mapped.try_for_each(|mapping| choose(&mapping.field, &mapping.name, false))
    }

    /// `kept` names what the wrapper already has, from paths that were not read.
    pub fn finish(self, kept: &[String]) -> Result<Vec<Variable>, Refusal> {
        let (selection, kept) = (self.selection, BTreeSet::from_iter(kept));
        let variables = selection.env_map().iter().map(|it| {
            (
                false,
                &it.name,
                &it.field,
                it.path.as_ref().map_or(selection.paths(), slice::from_ref),
            )
        });
        let files = selection
            .files()
            .iter()
            .map(|it| (true, &it.file, &it.field, slice::from_ref(&it.path)));
        for (is_file, name, field, searched) in variables.chain(files) {
            if !kept.contains(name) && !self.chosen.contains_key(&(is_file, name.clone())) {
                let searched = searched
                    .iter()
                    .map(SecretPath::as_str)
                    .collect::<Vec<_>>()
                    .join(", ");
                let setting = if is_file { "files" } else { "env-map" };
                return Err(Reason::FieldMissing.refuse(
                    format!("the field {field:?}, for {name}, is not in {searched}"),
                    format!("Correct the {setting}, or add the field with `bao kv patch -mount=MOUNT KEY FIELD=-`."),
                ));
            }
        }
        Ok(self
            .chosen
            .into_values()
            .map(|(_, variable)| variable)
            .collect())
    }

    fn choose(
        &mut self,
        path: &SecretPath,
        field: &str,
        variable: Variable,
    ) -> Result<(), Refusal> {
        let name = variable.name.clone();
        if !Mapping::is_variable_name(&name) {
            return Err(Reason::FieldUnusable.refuse(
                format!(
                    "the field {:?} in {path} cannot be the name of a variable",
                    clipped(field, 80)
                ),
                "Rename it, or choose the other fields with an env-map.",
            ));
        }
        self.bytes += name.len() + variable.expose().len();
        if self.bytes > MAX_DELIVERY_BYTES {
            let message = format!(
                "the field {field:?} in {path} takes the reply over its limit of {MAX_DELIVERY_BYTES} bytes"
            );
            return Err(Reason::TooLarge.refuse(message, USE_A_MAP));
        }
        if self.chosen.len() == MAX_VARIABLES {
            let message =
                format!("{path} takes the reply over its limit of {MAX_VARIABLES} variables");
            return Err(Reason::TooLarge.refuse(message, USE_A_MAP));
        }
        match self.chosen.entry((variable.is_file, name.clone())) {
            Entry::Vacant(place) => _ = place.insert((path.clone(), variable)),
            Entry::Occupied(first) => {
                return Err(Reason::FieldAmbiguous.refuse(
                    format!(
                        "the field {field:?} is in both {} and {path}",
                        first.get().0
                    ),
                    format!("Say which one in the env-map: {path}#{field}={name}"),
                ));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        /// Each value spells out where it came from.
        #[test]
        fn each_mapping_gets_its_one_source_or_all_is_refused(
            stored in prop::collection::btree_set(("kv/[ab]", "[xyz]"), 0..6),
            wanted in prop::collection::vec(("(kv/[ab]#)?", "[xyz]"), 1..3),
        ) {
            let env_map: String = wanted.iter().zip(0..).map(|((path, field), n)| format!("{path}{field}=V{n},")).collect();
            let selection = Selection::parse("kv/a,kv/b", &env_map, "").unwrap();
            let mut variables = Variables::new(&selection);
            let added = selection.paths().iter().try_for_each(|path| {
                let here = stored.iter().filter(|(at, _)| at == path.as_str());
                variables.add(path, here.map(|(at, field)| (field.clone(), format!("{at}#{field}").into())).collect(), false)
            });
            let delivered = added.and_then(|()| variables.finish(&[])).ok();

            let only_source = |(path, field): &(String, String)| {
                let all = stored.iter().map(|(at, name)| format!("{at}#{name}"));
                let sources: Vec<_> = all.filter(|source| source.ends_with(&format!("{path}{field}"))).collect();
                (sources.len() == 1).then(|| Some(Secret::from(sources[0].clone())))
            };
            let expected: Option<Vec<_>> = wanted.iter().map(only_source).collect();
            prop_assert_eq!(delivered.map(|all| all.into_iter().map(|it| it.value).collect()), expected);
        }
    }
}
