//! Turns the fields of a request's paths into variables and files. A Port does this itself, so the fields that a
//! request does not map stay in the EU.

use std::collections::{BTreeMap, BTreeSet};
use std::slice;

use cloudtaser_protocol::limits::{MAX_DELIVERY_BYTES, MAX_NAME_BYTES, MAX_VARIABLES};
use cloudtaser_protocol::text::clipped;
use cloudtaser_protocol::wire::Variable;
use cloudtaser_protocol::wire::variable::Form;
use cloudtaser_protocol::{Mapping, Reason, Refusal, Secret, SecretPath, Selection};
use cloudtaser_store::{Fields, Reading, Source};

use crate::advice::Advice;
use crate::store_fault;

pub(crate) struct Variables<'a> {
    selection: &'a Selection,
    chosen: BTreeMap<Output, Chosen>,
    /// The size of all the names and values so far.
    bytes: usize,
}

/// Where a field goes. A delivery lists its outputs in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Output {
    Variable(String),
    File(String),
    /// A stand-in's, which keeps its path and its name.
    Field {
        path: SecretPath,
        field: String,
    },
    /// What templates use of a path, as it was asked for.
    Document(SecretPath),
}

/// The value of an output.
struct Chosen {
    path: SecretPath,
    value: Secret,
    is_dynamic: bool,
}

/// A field of one path that the request wants in an output.
struct Wanted<'a> {
    field: &'a str,
    output: Output,
}

impl<'a> Variables<'a> {
    pub(crate) fn new(selection: &'a Selection) -> Self {
        Self {
            selection,
            chosen: BTreeMap::new(),
            bytes: 0,
        }
    }

    /// Takes the parts that templates want from this path.
    pub(crate) fn add_document(
        &mut self,
        path: &SecretPath,
        reading: &Reading,
    ) -> Result<(), Refusal> {
        let Some(document) = self.selection.wanted_document(path) else {
            return Ok(());
        };
        let value = reading
            .document
            .only(&Vec::from_iter(document.parts()))
            .map_err(store_fault::of_request)?;
        let wanted = Wanted {
            field: "Data",
            output: Output::Document(path.clone()),
        };
        self.check_can_add(path, &wanted, &value)?;
        self.bytes += wanted.output.size() + value.expose().len();
        let is_dynamic = matches!(reading.source, Source::NonKeyValue(_));
        self.chosen.insert(
            wanted.output,
            Chosen {
                path: path.clone(),
                value,
                is_dynamic,
            },
        );
        Ok(())
    }

    /// Takes the fields that the request wants from this path.
    pub(crate) fn add(
        &mut self,
        path: &SecretPath,
        fields: Fields,
        source: &Source,
    ) -> Result<(), Refusal> {
        let mut all_wanted = wanted_from(self.selection, path, &fields);
        all_wanted.extend(wanted_by_stand_ins(self.selection, path, &fields)?);
        for wanted in all_wanted {
            // Another path may have a field that this one lacks, so `finish` checks for missing fields.
            let Some(value) = fields.get(wanted.field) else {
                continue;
            };
            self.check_can_add(path, &wanted, value)?;
            self.bytes += wanted.output.size() + value.expose().len();
            let chosen = Chosen {
                path: path.clone(),
                value: value.clone(),
                is_dynamic: matches!(source, Source::NonKeyValue(_)),
            };
            self.chosen.insert(wanted.output, chosen);
        }
        Ok(())
    }

    /// `kept` names the outputs that the wrapper already has, from paths that were not read.
    pub(crate) fn finish(self, kept: &[String]) -> Result<Vec<Variable>, Refusal> {
        self.check_none_missing(kept)?;
        let mut variables = Vec::new();
        for (output, chosen) in self.chosen {
            let field_of = match &output {
                Output::Field { path, .. } => path.to_string(),
                Output::Variable(_) | Output::File(_) | Output::Document(_) => String::new(),
            };
            variables.push(Variable {
                field_of,
                name: output.name().to_owned(),
                value: Some(chosen.value),
                is_file: matches!(output, Output::File(_)),
                is_dynamic: chosen.is_dynamic,
                form: if matches!(output, Output::Document(_)) {
                    Form::Document
                } else {
                    Form::Value
                }
                .into(),
            });
        }
        Ok(variables)
    }

    fn check_can_add(
        &self,
        path: &SecretPath,
        wanted: &Wanted<'_>,
        value: &Secret,
    ) -> Result<(), Refusal> {
        let field = wanted.field;
        let name = wanted.output.name();
        let is_usable = match wanted.output {
            Output::Field { .. } | Output::Document(_) => name.len() <= MAX_NAME_BYTES,
            Output::Variable(_) | Output::File(_) => Mapping::is_variable_name(name),
        };
        if !is_usable {
            let message = format!(
                "the field {:?} in {path} cannot be the name of a variable",
                clipped(field, 80)
            );
            return Err(Reason::FieldUnusable.refuse(message, Advice::RenameField));
        }
        if self.bytes + wanted.output.size() + value.expose().len() > MAX_DELIVERY_BYTES {
            let message = format!(
                "the field {field:?} in {path} takes the reply over its limit of {MAX_DELIVERY_BYTES} bytes"
            );
            return Err(Reason::TooLarge.refuse(message, Advice::ChooseFewerFields));
        }
        if self.chosen.len() == MAX_VARIABLES {
            let message =
                format!("{path} takes the reply over its limit of {MAX_VARIABLES} variables");
            return Err(Reason::TooLarge.refuse(message, Advice::ChooseFewerFields));
        }
        if let Some(first) = self.chosen.get(&wanted.output) {
            let message = format!("the field {field:?} is in both {} and {path}", first.path);
            let advice = Advice::NamePathInEnvMap { path, field, name };
            return Err(Reason::FieldAmbiguous.refuse(message, advice));
        }
        Ok(())
    }

    fn check_none_missing(&self, kept: &[String]) -> Result<(), Refusal> {
        let kept: BTreeSet<&str> = kept.iter().map(String::as_str).collect();
        let is_missing =
            |output: &Output| !kept.contains(output.name()) && !self.chosen.contains_key(output);
        for mapping in self.selection.env_map() {
            let output = Output::Variable(mapping.name.clone());
            if is_missing(&output) {
                let searched = match &mapping.path {
                    Some(path) => slice::from_ref(path),
                    None => self.selection.paths(),
                };
                return Err(field_is_missing(&mapping.field, &output, searched));
            }
        }
        for file in self.selection.files() {
            let output = Output::File(file.file.clone());
            if is_missing(&output) {
                let searched = slice::from_ref(&file.path);
                return Err(field_is_missing(&file.field, &output, searched));
            }
        }
        Ok(())
    }
}

impl Output {
    fn name(&self) -> &str {
        match self {
            Self::Variable(name) | Self::File(name) | Self::Field { field: name, .. } => name,
            Self::Document(path) => path.as_str(),
        }
    }

    /// What it adds to a reply beside its value.
    fn size(&self) -> usize {
        match self {
            Self::Variable(name) | Self::File(name) => name.len(),
            Self::Field { path, field } => path.as_str().len() + field.len(),
            Self::Document(path) => path.as_str().len(),
        }
    }
}

fn wanted_from<'a>(
    selection: &'a Selection,
    path: &SecretPath,
    fields: &'a Fields,
) -> Vec<Wanted<'a>> {
    let mut wanted = Vec::new();
    let mut fields_in_files = BTreeSet::new();
    for file in selection.files() {
        if file.path == *path {
            fields_in_files.insert(&file.field);
            wanted.push(Wanted {
                field: &file.field,
                output: Output::File(file.file.clone()),
            });
        }
    }
    // A path that only a file names gives no variable.
    if !selection.paths().contains(path) {
        return wanted;
    }

    if selection.env_map().is_empty() {
        let other_fields = fields
            .keys()
            .filter(|field| !fields_in_files.contains(field));
        // The limit on the number of variables refuses the request before it gets to any further field.
        for field in other_fields.take(MAX_VARIABLES + 1) {
            wanted.push(Wanted {
                field,
                output: Output::Variable(field.clone()),
            });
        }
    }
    for mapping in selection.env_map() {
        if mapping.path.as_ref().is_none_or(|only| only == path) {
            wanted.push(Wanted {
                field: &mapping.field,
                output: Output::Variable(mapping.name.clone()),
            });
        }
    }
    wanted
}

/// Each field once, however many references want it.
fn wanted_by_stand_ins<'a>(
    selection: &'a Selection,
    path: &SecretPath,
    fields: &'a Fields,
) -> Result<Vec<Wanted<'a>>, Refusal> {
    let mut names = BTreeSet::new();
    for wanted in selection.wanted_fields() {
        if wanted.path != *path {
            continue;
        }
        match &wanted.field {
            None => names.extend(fields.keys().take(MAX_VARIABLES + 1)),
            Some(field) if fields.contains_key(field) => _ = names.insert(field),
            Some(_) if wanted.is_optional => {}
            Some(field) => {
                let message = format!("the field {field:?} is not in {path}");
                return Err(Reason::FieldMissing.refuse(message, Advice::CorrectStandInOrAddField));
            }
        }
    }
    let as_wanted = |field: &'a String| Wanted {
        field,
        output: Output::Field {
            path: path.clone(),
            field: field.clone(),
        },
    };
    Ok(names.into_iter().map(as_wanted).collect())
}

fn field_is_missing(field: &str, output: &Output, searched: &[SecretPath]) -> Refusal {
    let searched: Vec<&str> = searched.iter().map(SecretPath::as_str).collect();
    let message = format!(
        "the field {field:?}, for {}, is not in {}",
        output.name(),
        searched.join(", ")
    );
    let advice = match output {
        Output::Variable(_) => Advice::CorrectEnvMapOrAddField,
        Output::File(_) => Advice::CorrectFilesOrAddField,
        Output::Field { .. } | Output::Document(_) => Advice::CorrectStandInOrAddField,
    };
    Reason::FieldMissing.refuse(message, advice)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// Reads `kv/a` with these fields, and returns the names of the outputs.
    fn outputs(
        env_map: &str,
        files: &str,
        fields: &[&str],
        kept: &[String],
    ) -> Result<Vec<String>, Reason> {
        let selection = Selection::parse("kv/a", env_map, files).unwrap();
        let fields = fields
            .iter()
            .map(|field| (field.to_string(), Secret::default()));
        let mut variables = Variables::new(&selection);
        variables
            .add(
                &selection.paths()[0],
                fields.collect(),
                &Source::NonKeyValue(None),
            )
            .map_err(|refusal| refusal.reason())?;
        let chosen = variables.finish(kept).map_err(|refusal| refusal.reason())?;
        Ok(chosen.into_iter().map(|variable| variable.name).collect())
    }

    #[test]
    fn without_an_env_map_each_field_is_a_variable_unless_it_is_a_file() {
        let names = outputs("", "kv/a#key=/etc/app/key", &["key", "user"], &[]).unwrap();
        assert_eq!(names, ["user", "/etc/app/key"]);
    }

    #[test]
    fn a_mapped_field_may_only_be_missing_if_the_wrapper_has_its_variable() {
        assert_eq!(
            outputs("pw=PW", "", &["user"], &[]),
            Err(Reason::FieldMissing)
        );
        assert_eq!(
            outputs("pw=PW", "", &["user"], &["PW".into()]),
            Ok(Vec::new())
        );
    }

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
                variables.add(path, here.map(|(at, field)| (field.clone(), format!("{at}#{field}").into())).collect(), &Source::NonKeyValue(None))
            });
            let delivered = added.and_then(|()| variables.finish(&[])).ok();

            let only_source = |(path, field): &(String, String)| {
                let all = stored.iter().map(|(at, name)| format!("{at}#{name}"));
                let sources: Vec<_> = all.filter(|source| source.ends_with(&format!("{path}{field}"))).collect();
                (sources.len() == 1).then(|| Some(Secret::from(sources[0].clone())))
            };
            let expected: Option<Vec<_>> = wanted.iter().map(only_source).collect();
            prop_assert_eq!(delivered.map(|all| all.into_iter().map(|variable| variable.value).collect()), expected);
        }
    }
}
