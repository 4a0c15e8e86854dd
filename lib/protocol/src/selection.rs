//! Which paths a container reads, and which of their fields become which variables and files.

use std::collections::BTreeSet;
use std::fmt;

use crate::limits::{MAX_FILES, MAX_NAME_BYTES, MAX_PATHS, MAX_VARIABLES};
use crate::text::{clipped, trim};
use crate::{FileMapping, Invalid, SecretPath, wire};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selection {
    paths: Vec<SecretPath>,
    env_map: Vec<Mapping>,
    files: Vec<FileMapping>,
}

/// One entry of an env-map: `field=NAME`, or `PATH#field=NAME`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub path: Option<SecretPath>,
    pub field: String,
    pub name: String,
}

impl Selection {
    /// Reads the `secret-paths`, `env-map` and `files` settings. Commas or line breaks separate their entries.
    pub fn parse(paths: &str, env_map: &str, files: &str) -> Result<Self, Invalid> {
        Self::new(
            SecretPath::parse_list(paths)?,
            Mapping::parse_list(env_map)?,
            FileMapping::parse_list(files)?,
        )
    }

    pub fn from_wire(request: &wire::FetchRequest) -> Result<Self, Invalid> {
        let mapping = |entry: &wire::Mapping| Mapping::new(&entry.path, &entry.field, &entry.name);
        let file = |entry: &wire::Mapping| FileMapping::new(&entry.path, &entry.field, &entry.name);
        Self::new(
            request
                .paths
                .iter()
                .map(|path| path.parse())
                .collect::<Result<_, _>>()?,
            request
                .env_map
                .iter()
                .map(mapping)
                .collect::<Result<_, _>>()?,
            request.files.iter().map(file).collect::<Result<_, _>>()?,
        )
    }

    pub fn to_wire(&self) -> wire::FetchRequest {
        wire::FetchRequest {
            paths: self.paths.iter().map(ToString::to_string).collect(),
            env_map: self.env_map.iter().map(Mapping::to_wire).collect(),
            files: self.files.iter().map(FileMapping::to_wire).collect(),
            ..wire::FetchRequest::default()
        }
    }

    pub fn new(
        mut paths: Vec<SecretPath>,
        env_map: Vec<Mapping>,
        files: Vec<FileMapping>,
    ) -> Result<Self, Invalid> {
        let mut listed = BTreeSet::new();
        paths.retain(|path| listed.insert(path.clone()));
        if paths.is_empty() && (files.is_empty() || !env_map.is_empty()) {
            return Err(Invalid(
                "no secret path is given. Name one, such as secret/data/myapp/config".into(),
            ));
        }
        check_files(&files)?;
        let count =
            BTreeSet::from_iter(paths.iter().chain(files.iter().map(|file| &file.path))).len();
        if count > MAX_PATHS {
            return Err(Invalid(format!(
                "{count} secret paths are over the limit of {MAX_PATHS}. Merge some secrets"
            )));
        }
        if env_map.len() > MAX_VARIABLES {
            return Err(Invalid(format!(
                "the env-map is over the limit of {MAX_VARIABLES} entries. Remove some"
            )));
        }
        let mut names = BTreeSet::new();
        for mapping in &env_map {
            if !names.insert(&mapping.name) {
                return Err(Invalid(format!(
                    "the env-map sets {} twice. Keep one entry",
                    mapping.name
                )));
            }
            // Adding the path instead would let a pod-wide map widen one container's list of paths.
            if let Some(path) = mapping.path.as_ref().filter(|path| !listed.contains(path)) {
                return Err(Invalid(format!(
                    "the env-map names {path}, which is not among the secret paths. Add it"
                )));
            }
        }
        Ok(Self {
            paths,
            env_map,
            files,
        })
    }

    /// Those of the variables, and then those that only files name.
    pub fn all_paths(&self) -> Vec<SecretPath> {
        let (mut seen, all) = (
            BTreeSet::new(),
            self.paths
                .iter()
                .chain(self.files.iter().map(|file| &file.path)),
        );
        all.filter(|path| seen.insert(*path)).cloned().collect()
    }

    pub fn files(&self) -> &[FileMapping] {
        &self.files
    }

    /// Where variables come from.
    pub fn paths(&self) -> &[SecretPath] {
        &self.paths
    }

    /// Empty when every field keeps its own name.
    pub fn env_map(&self) -> &[Mapping] {
        &self.env_map
    }
}

fn check_files(files: &[FileMapping]) -> Result<(), Invalid> {
    if files.len() > MAX_FILES {
        return Err(Invalid(format!(
            "{} files are over the limit of {MAX_FILES}. Remove some",
            files.len()
        )));
    }
    for (place, FileMapping { file, .. }) in files.iter().enumerate() {
        let is_inside = |other: &FileMapping| {
            other
                .file
                .strip_prefix(file)
                .is_some_and(|rest| rest.starts_with('/'))
        };
        if files.iter().take(place).any(|other| other.file == *file) || files.iter().any(is_inside)
        {
            return Err(Invalid(format!(
                "the file {file} is named twice, or also as a folder. Keep one entry"
            )));
        }
    }
    Ok(())
}

impl SecretPath {
    pub fn parse_list(paths: &str) -> Result<Vec<Self>, Invalid> {
        entries(paths).map(str::parse).collect()
    }
}

impl Mapping {
    pub fn parse_list(env_map: &str) -> Result<Vec<Self>, Invalid> {
        let mappings = entries(env_map)
            .map(Self::parse)
            .collect::<Result<Vec<_>, _>>()?;
        if mappings.is_empty() && !trim(env_map).is_empty() {
            // Read as "no map", this would release every field.
            return Err(Invalid(
                "the env-map has no entry. Write field=NAME, or leave the map out".into(),
            ));
        }
        Ok(mappings)
    }

    fn parse(entry: &str) -> Result<Self, Invalid> {
        let (source, name) = entry.rsplit_once('=').ok_or_else(|| {
            Invalid(format!(
                "the env-map entry {:?} has no '='. Write field=NAME",
                clipped(entry, 120)
            ))
        })?;
        let (path, field) = source.split_once('#').unwrap_or(("", source));
        Self::new(trim(path), trim(field), trim(name))
    }

    fn new(path: &str, field: &str, name: &str) -> Result<Self, Invalid> {
        let shown = |text| clipped(text, 120);
        if field.is_empty() || field.len() > MAX_NAME_BYTES {
            let name = shown(name);
            return Err(Invalid(format!(
                "the env-map's field for {name:?} is empty or too long. Write field=NAME"
            )));
        }
        // "a=A b=B" is a missing comma, not a field named "a=A b".
        if !Self::is_variable_name(name)
            || name.contains(|c: char| c.is_whitespace() || "$\"'".contains(c))
            || field.contains('=')
        {
            let (field, name) = (shown(field), shown(name));
            return Err(Invalid(format!(
                "the env-map cannot map {field:?} to {name:?}. Write a plain field=NAME, with a comma between entries"
            )));
        }
        let path = (!path.is_empty()).then(|| path.parse()).transpose()?;
        Ok(Self {
            path,
            field: field.to_owned(),
            name: name.to_owned(),
        })
    }

    /// Whether an environment can hold a variable of this name.
    pub fn is_variable_name(name: &str) -> bool {
        (1..=MAX_NAME_BYTES).contains(&name.len())
            && !name.contains(|c: char| c == '=' || c.is_control())
    }

    fn to_wire(&self) -> wire::Mapping {
        let path = self
            .path
            .as_ref()
            .map(ToString::to_string)
            .unwrap_or_default();
        wire::Mapping {
            path,
            field: self.field.clone(),
            name: self.name.clone(),
        }
    }
}

impl fmt::Display for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.path {
            Some(path) => write!(f, "{path}#")?,
            // Without this, the start of such a field would read back as a path.
            None if self.field.contains('#') => f.write_str("#")?,
            None => {}
        }
        write!(f, "{}={}", self.field, self.name)
    }
}

pub(crate) fn entries(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', '\n', '\r'])
        .map(trim)
        .filter(|entry| !entry.is_empty())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_list_written_over_several_lines_reads_like_a_clean_one() {
        let clean = Selection::parse("kv/a,kv/b", "pw=PW,kv/b#key=KEY", "").unwrap();
        let typed = Selection::parse(
            "\u{feff} kv/a,\r\n kv/b\r\nkv/a,",
            "pw = PW\n\n kv/b # key=KEY,\n",
            "",
        )
        .unwrap();
        assert_eq!(typed, clean);
        assert_eq!(clean.env_map()[1].path, Some("kv/b".parse().unwrap()));
    }

    #[test]
    fn mistakes_are_named() {
        let many = (0..=MAX_PATHS)
            .map(|n| format!("kv/{n},"))
            .collect::<String>();
        for (paths, env_map, expected) in [
            ("", "", "no secret path"),
            (&many, "", "over the limit of 128"),
            ("kv/a", "pw", "has no '='"),
            ("kv/a", "=PW", "is empty"),
            ("kv/a", "pw=", "cannot map"),
            ("kv/a", "a=A b=B", "a comma between entries"),
            ("kv/a", "a=X,b=X", "sets X twice"),
            ("kv/a", "kv/b#a=X", "not among the secret paths"),
            ("kv/a", " , ", "has no entry"),
        ] {
            let error = Selection::parse(paths, env_map, "")
                .unwrap_err()
                .to_string();
            assert!(error.contains(expected), "{env_map}: {error}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_accepted_map_survives_text_and_wire(env_map in "((kv/a#)?[ab #=]{1,3}=[AB é]{1,2}[,\n]){1,3}") {
            if let Ok(selection) = Selection::parse("kv/a", &env_map, "kv/b#key=/tls/key") {
                prop_assert_eq!(&Selection::from_wire(&selection.to_wire()).unwrap(), &selection);
                let text: Vec<_> = selection.env_map().iter().map(Mapping::to_string).collect();
                prop_assert_eq!(Selection::parse("kv/a", &text.join(","), "kv/b#key=/tls/key").unwrap(), selection);
            }
        }
    }
}
