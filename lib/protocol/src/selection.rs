//! Which paths a container reads, and which of their fields become which variables and files.

use std::collections::{BTreeMap, BTreeSet};

use crate::limits::{MAX_FILES, MAX_PATHS, MAX_VARIABLES};
use crate::{FileMapping, Invalid, Mapping, SecretPath, WantedDocument, WantedField, wire};

/// The default selects nothing. It is that of a container which only has stand-ins, before their fields are added.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selection {
    paths: Vec<SecretPath>,
    env_map: Vec<Mapping>,
    files: Vec<FileMapping>,
    wanted_fields: Vec<WantedField>,
    /// No two have the same path.
    wanted_documents: Vec<WantedDocument>,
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
        let paths = request.paths.iter().map(|path| path.parse());
        let env_map = request.env_map.iter().map(Mapping::from_wire);
        let files = request.files.iter().map(FileMapping::from_wire);
        let wanted_fields = request.wanted_fields.iter().map(WantedField::from_wire);
        let wanted_documents = request
            .wanted_documents
            .iter()
            .map(WantedDocument::from_wire);
        let has_only_stand_ins = wanted_fields.len() + wanted_documents.len() > 0
            && paths.len() + env_map.len() + files.len() == 0;
        let annotated = if has_only_stand_ins {
            Self::default()
        } else {
            Self::new(
                paths.collect::<Result<_, _>>()?,
                env_map.collect::<Result<_, _>>()?,
                files.collect::<Result<_, _>>()?,
            )?
        };
        annotated
            .with_wanted_fields(wanted_fields.collect::<Result<_, _>>()?)?
            .with_wanted_documents(wanted_documents.collect::<Result<_, _>>()?)
    }

    pub fn to_wire(&self) -> wire::FetchRequest {
        wire::FetchRequest {
            paths: self.paths.iter().map(ToString::to_string).collect(),
            env_map: self.env_map.iter().map(Mapping::to_wire).collect(),
            files: self.files.iter().map(FileMapping::to_wire).collect(),
            wanted_fields: self
                .wanted_fields
                .iter()
                .map(WantedField::to_wire)
                .collect(),
            wanted_documents: self
                .wanted_documents
                .iter()
                .map(WantedDocument::to_wire)
                .collect(),
            ..wire::FetchRequest::default()
        }
    }

    /// Drops repeated paths, and checks the limits and that the entries fit together.
    pub fn new(
        mut paths: Vec<SecretPath>,
        env_map: Vec<Mapping>,
        files: Vec<FileMapping>,
    ) -> Result<Self, Invalid> {
        let mut distinct_paths = BTreeSet::new();
        paths.retain(|path| distinct_paths.insert(path.clone()));
        // A file's entry names its own path, so a container with only files needs no list of paths.
        let has_only_files = !files.is_empty() && env_map.is_empty();
        if paths.is_empty() && !has_only_files {
            return Err(Invalid(
                "no secret path is given. Name one, such as secret/data/myapp/config".into(),
            ));
        }
        check_files(&files)?;
        check_env_map(&env_map, &distinct_paths)?;
        let selection = Self {
            paths,
            env_map,
            files,
            wanted_fields: Vec::new(),
            wanted_documents: Vec::new(),
        };
        selection.check_path_count()?;
        Ok(selection)
    }

    pub fn with_wanted_fields(mut self, fields: BTreeSet<WantedField>) -> Result<Self, Invalid> {
        if fields.len() > MAX_VARIABLES {
            return Err(Invalid(format!(
                "{} keys are over the limit of {MAX_VARIABLES}. Use fewer in one container",
                fields.len()
            )));
        }
        self.wanted_fields = fields.into_iter().collect();
        self.check_path_count()?;
        Ok(self)
    }

    /// Joins the documents that have the same path.
    pub fn with_wanted_documents(
        mut self,
        documents: Vec<WantedDocument>,
    ) -> Result<Self, Invalid> {
        let mut by_path = BTreeMap::new();
        for document in documents {
            let joined = by_path
                .entry(document.path.clone())
                .or_insert(WantedDocument {
                    path: document.path,
                    pointers: BTreeSet::new(),
                    is_optional: true,
                });
            joined.pointers.extend(document.pointers);
            joined.is_optional &= document.is_optional;
        }
        self.wanted_documents = by_path.into_values().collect();
        let count: usize = self
            .wanted_documents
            .iter()
            .map(|wanted| wanted.pointers.len())
            .sum();
        if count > MAX_VARIABLES {
            return Err(Invalid(format!(
                "the templates name {count} fields, which is over the limit of {MAX_VARIABLES}. Use fewer in one container"
            )));
        }
        self.check_path_count()?;
        Ok(self)
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Each path once: first those of the variables, then those that only files name, and then the stand-ins'.
    pub fn all_paths(&self) -> Vec<SecretPath> {
        let of_documents = self.wanted_documents.iter().map(|wanted| &wanted.path);
        let mut seen = BTreeSet::new();
        let mut all = Vec::new();
        for path in self.paths_of_fields().chain(of_documents) {
            if seen.insert(path) {
                all.push(path.clone());
            }
        }
        all
    }

    /// Whether the app may start although the store has no secret at this path.
    pub fn is_optional(&self, path: &SecretPath) -> bool {
        let mut required = self
            .wanted_fields
            .iter()
            .filter(|wanted| !wanted.is_optional);
        !self.annotated_paths().any(|annotated| annotated == path)
            && !required.any(|wanted| wanted.path == *path)
            && self
                .wanted_document(path)
                .is_none_or(|wanted| wanted.is_optional)
    }

    /// The path, and then the paths in a KV v2 mount that it may stand for. Only a template may leave `data/` out.
    pub fn spellings_of(&self, path: &SecretPath) -> Vec<SecretPath> {
        let mut spellings = vec![path.clone()];
        if let Some(wanted) = self.wanted_document(path)
            && !self.paths_of_fields().any(|other| other == path)
        {
            spellings.extend(wanted.spellings_with_data());
        }
        spellings
    }

    /// [`Self::spellings_of`] each of [`Self::all_paths`].
    pub fn all_spellings(&self) -> Vec<Vec<SecretPath>> {
        self.all_paths()
            .iter()
            .map(|path| self.spellings_of(path))
            .collect()
    }

    pub fn wanted_document(&self, path: &SecretPath) -> Option<&WantedDocument> {
        self.wanted_documents
            .iter()
            .find(|wanted| wanted.path == *path)
    }

    pub fn wanted_documents(&self) -> &[WantedDocument] {
        &self.wanted_documents
    }

    pub fn wanted_fields(&self) -> &[WantedField] {
        &self.wanted_fields
    }

    pub fn files(&self) -> &[FileMapping] {
        &self.files
    }

    /// The paths that variables come from.
    pub fn paths(&self) -> &[SecretPath] {
        &self.paths
    }

    /// The map is empty when every field keeps its own name.
    pub fn env_map(&self) -> &[Mapping] {
        &self.env_map
    }

    fn paths_of_fields(&self) -> impl Iterator<Item = &SecretPath> {
        let wanted_paths = self.wanted_fields.iter().map(|wanted| &wanted.path);
        self.annotated_paths().chain(wanted_paths)
    }

    fn annotated_paths(&self) -> impl Iterator<Item = &SecretPath> {
        let file_paths = self.files.iter().map(|file| &file.path);
        self.paths.iter().chain(file_paths)
    }

    fn check_path_count(&self) -> Result<(), Invalid> {
        let count = self.all_paths().len();
        if count > MAX_PATHS {
            return Err(Invalid(format!(
                "{count} secret paths are over the limit of {MAX_PATHS}. Merge some secrets"
            )));
        }
        Ok(())
    }
}

fn check_files(files: &[FileMapping]) -> Result<(), Invalid> {
    if files.len() > MAX_FILES {
        return Err(Invalid(format!(
            "{} files are over the limit of {MAX_FILES}. Remove some",
            files.len()
        )));
    }
    let mut seen = BTreeSet::new();
    for FileMapping { file, .. } in files {
        let is_repeated = !seen.insert(file);
        let as_folder = format!("{file}/");
        let is_also_a_folder = files.iter().any(|other| other.file.starts_with(&as_folder));
        if is_repeated || is_also_a_folder {
            return Err(Invalid(format!(
                "the file {file} is named twice, or also as a folder. Keep one entry"
            )));
        }
    }
    Ok(())
}

fn check_env_map(env_map: &[Mapping], paths: &BTreeSet<SecretPath>) -> Result<(), Invalid> {
    if env_map.len() > MAX_VARIABLES {
        return Err(Invalid(format!(
            "the env-map is over the limit of {MAX_VARIABLES} entries. Remove some"
        )));
    }
    let mut names = BTreeSet::new();
    for Mapping { path, name, .. } in env_map {
        if !names.insert(name) {
            return Err(Invalid(format!(
                "the env-map sets {name} twice. Keep one entry"
            )));
        }
        // Adding the path instead would let a pod-wide map widen one container's list of paths.
        if let Some(path) = path
            && !paths.contains(path)
        {
            return Err(Invalid(format!(
                "the env-map names {path}, which is not among the secret paths. Add it"
            )));
        }
    }
    Ok(())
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

    #[test]
    fn a_file_is_named_once_and_is_no_other_files_folder() {
        let with_files = |files| Selection::parse("", "", files);
        assert!(with_files("kv/a#a=/tls/key,kv/a#b=/tls/key2").is_ok());
        assert!(with_files("kv/a#a=/tls/key,kv/a#b=/tls/key").is_err());
        assert!(with_files("kv/a#a=/tls/key/part,kv/a#b=/tls/key").is_err());
    }

    #[test]
    fn a_path_that_variables_and_files_share_is_read_once() {
        let selection =
            Selection::parse("kv/b", "", "kv/a#a=/tls/a,kv/b#b=/tls/b,kv/a#c=/tls/c").unwrap();
        assert_eq!(
            Ok(selection.all_paths()),
            SecretPath::parse_list("kv/b,kv/a")
        );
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
