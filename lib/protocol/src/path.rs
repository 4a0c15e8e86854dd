//! Paths in the store, the patterns that grant them, and how the store's policies match the two.

use std::fmt;
use std::str::FromStr;

use crate::Invalid;
use crate::limits::MAX_PATH_BYTES;
use crate::text::{character_name, clipped, is_invisible, list_entries};

/// The KV v2 mount that holds the registry.
pub const REGISTRY_MOUNT: &str = "cloudtaser-registry";

/// These mounts belong to the store itself or to CloudTaser, and are never delivered. For example,
/// `auth/token/lookup-self`, read as a secret, would hand out the workload's token.
const RESERVED_MOUNTS: [&str; 5] = ["auth", "sys", "identity", "cubbyhole", REGISTRY_MOUNT];

/// A store path with exactly one spelling, so that what is checked and audited is what the store reads.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SecretPath(String);

impl SecretPath {
    /// Reads the `secret-paths` setting.
    pub fn parse_list(paths: &str) -> Result<Vec<Self>, Invalid> {
        list_entries(paths).map(str::parse).collect()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn check_not_reserved(&self) -> Result<(), Invalid> {
        check_not_reserved(&self.0)
    }

    /// The pattern that grants this path and no other. A store's policy has no way to escape a wildcard, so some paths
    /// have no such pattern.
    pub fn as_exact_grant(&self) -> Result<PathPattern, Invalid> {
        if is_pattern(&self.0) {
            return Err(invalid(
                &self.0,
                "a store's policy would take it as a pattern, and grant other paths too. Rename the secret",
            ));
        }
        self.0.parse()
    }
}

impl FromStr for SecretPath {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        check_spelling(text)?;
        Ok(Self(text.to_owned()))
    }
}

impl fmt::Display for SecretPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// What a grant covers: a path that may have the store's wildcards, `+` for one segment and a final `*`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PathPattern(String);

impl PathPattern {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for PathPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        check_spelling(text)?;
        check_not_reserved(text)?;
        if text.starts_with("+/") {
            return Err(invalid(
                text,
                "it starts with a wildcard. Start with the mount, such as secret/",
            ));
        }
        if text.contains("/*/") || text.starts_with("*/") {
            return Err(invalid(
                text,
                "'*' only works at the end. Use '+' for one segment",
            ));
        }
        if text.contains("+*") {
            return Err(invalid(
                text,
                "the store forbids '+*'. Write '+/*', or '*' alone",
            ));
        }
        Ok(Self(text.to_owned()))
    }
}

impl fmt::Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Whether a store's policy takes this as more than one path. A `*` that is not at the end is only a character.
pub fn is_pattern(path: &str) -> bool {
    path.ends_with('*') || path.split('/').any(|segment| segment == "+")
}

/// Whether `wide` covers every path that `narrow` does. For two patterns of different shape it may wrongly say no.
pub fn includes(wide: &str, narrow: &str) -> bool {
    if !is_pattern(narrow) {
        return covers(wide, narrow);
    }
    match wide.strip_suffix('*') {
        Some(prefix) => narrow.starts_with(prefix),
        None => wide == narrow,
    }
}

/// Whether a path in a store policy covers `path`: `+` stands for one segment, and a final `*` for the rest.
pub fn covers(pattern: &str, path: &str) -> bool {
    let ends_in_star = pattern.ends_with('*');
    let without_star = pattern.strip_suffix('*').unwrap_or(pattern);
    let mut pattern_segments = without_star.split('/').peekable();
    let mut path_segments = path.split('/');
    while let Some(wanted) = pattern_segments.next() {
        let Some(segment) = path_segments.next() else {
            return false;
        };
        let is_before_star = ends_in_star && pattern_segments.peek().is_none();
        let matches =
            wanted == "+" || segment == wanted || (is_before_star && segment.starts_with(wanted));
        if !matches {
            return false;
        }
    }
    ends_in_star || path_segments.next().is_none()
}

fn check_spelling(path: &str) -> Result<(), Invalid> {
    match spelling_fault(path) {
        Some(fault) => Err(invalid(
            path,
            &format!("{fault}. Write it like secret/data/myapp/config"),
        )),
        None => Ok(()),
    }
}

fn spelling_fault(path: &str) -> Option<String> {
    if path.len() > MAX_PATH_BYTES {
        return Some(format!("it is longer than {MAX_PATH_BYTES} bytes"));
    }
    // ',' and '#' are separators in annotations, braces make a policy template, and the rest have a meaning in URLs.
    let is_forbidden = |c: &char| is_invisible(*c) || ",#{}%?\\".contains(*c);
    if let Some(forbidden) = path.chars().find(is_forbidden) {
        return Some(format!("it contains {}", character_name(forbidden)));
    }
    if path.split('/').any(str::is_empty) {
        return Some("it is empty, or has a leading, trailing or doubled '/'".into());
    }
    let is_ambiguous =
        |segment: &str| segment == "." || segment == ".." || segment != segment.trim();
    if path.split('/').any(is_ambiguous) {
        return Some("a segment is '.' or '..', or has a space at its edge".into());
    }
    if !path.contains('/') {
        return Some("it needs a mount and a name".into());
    }
    None
}

fn check_not_reserved(path: &str) -> Result<(), Invalid> {
    let first_segment = path.split('/').next().unwrap_or_default();
    for mount in RESERVED_MOUNTS {
        if mount.eq_ignore_ascii_case(first_segment) {
            let why = format!("{mount}/ is never delivered. Use a path in a KV mount");
            return Err(invalid(path, &why));
        }
    }
    Ok(())
}

fn invalid(path: &str, why: &str) -> Invalid {
    Invalid(format!(
        "{:?} is not a usable secret path: {why}",
        clipped(path, 120)
    ))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn real_paths_are_accepted() {
        for path in [
            "secret/data/myapp/config",
            "kv/Team A/größe",
            "kv/a+b/x=y",
            "kv/.hidden",
            "authors/db",
        ] {
            assert_eq!(
                path.parse::<SecretPath>()
                    .and_then(|path| path.check_not_reserved()),
                Ok(())
            );
        }
    }

    #[test]
    fn patterns_cover_what_the_stores_policies_do() {
        for pattern in ["kv/a/b", "kv/*", "kv/+/b", "kv/a/b*", "kv/+/*", "k*"] {
            assert!(covers(pattern, "kv/a/b"), "{pattern}");
        }
        for pattern in ["kv/a", "kv/+", "kv/a/b/*", "kv/a/b/+", "kv/b*", "kv/a+/b"] {
            assert!(!covers(pattern, "kv/a/b"), "{pattern}");
        }
    }

    #[test]
    fn a_name_with_a_star_is_a_path_and_is_granted_only_where_that_is_exact() {
        let exact = |text: &str| text.parse::<SecretPath>().unwrap().as_exact_grant().is_ok();
        assert!(exact("kv/*.example.com") && exact("kv/a+b"));
        assert!(!exact("kv/example*") && !exact("kv/+/a"));
        assert!(
            includes("kv/*", "kv/a/*") && includes("kv/+", "kv/a") && !includes("kv/+", "kv/*")
        );
    }

    #[test]
    fn second_spellings_are_refused() {
        for path in [
            "/kv/a",
            "kv/a/",
            "kv//a",
            "kv/./a",
            "kv/../sys/x",
            "kv/%2e%2e/x",
            "kv/a?list=1",
            "kv/a\n",
            "kv",
        ] {
            assert!(path.parse::<SecretPath>().is_err(), "{path}");
        }
    }

    #[test]
    fn a_grant_cannot_cover_the_stores_machinery_or_be_a_template() {
        for pattern in [
            "secret/data/shop/*",
            "secret/data/+/db",
            "secret/data/shop-*",
        ] {
            assert!(pattern.parse::<PathPattern>().is_ok(), "{pattern}");
        }
        for pattern in [
            "*",
            "s*",
            "+/token/*",
            "SYS/*",
            "cloudtaser-registry/*",
            "kv/*/a",
            "kv/{{identity.x}}",
        ] {
            assert!(pattern.parse::<PathPattern>().is_err(), "{pattern}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_accepted_path_is_its_own_normal_form(text in "[a/. %*]{1,8}") {
            if text.parse::<SecretPath>().is_ok() {
                let normal: std::path::PathBuf = std::path::Path::new(&text).components().collect();
                prop_assert_eq!(normal.to_str(), Some(text.as_str()));
                prop_assert!(normal.components().all(|part| matches!(part, std::path::Component::Normal(_))));
            }
        }
    }
}
