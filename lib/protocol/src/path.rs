use std::fmt;
use std::str::FromStr;

use crate::Invalid;
use crate::limits::MAX_PATH_BYTES;
use crate::text::{character_name, clipped, is_invisible};

/// The KV v2 mount that holds the registry.
pub const REGISTRY_MOUNT: &str = "cloudtaser-registry";

/// The store's own machinery. `auth/token/lookup-self`, read as a secret, would hand out the workload's token.
const RESERVED_MOUNTS: [&str; 5] = ["auth", "sys", "identity", "cubbyhole", REGISTRY_MOUNT];

/// A store path with exactly one spelling, so that what is checked and audited is what the store reads.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SecretPath(String);

impl SecretPath {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn check_not_reserved(&self) -> Result<(), Invalid> {
        check_not_reserved(&self.0)
    }

    /// What grants this path and no other. A store's policy cannot escape its wildcards, so some names have none.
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
#[derive(Clone, Debug, PartialEq, Eq)]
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

/// Whether a store's policy takes this as more than one path. A `*` that is not at the end is only a character.
pub fn is_pattern(path: &str) -> bool {
    path.ends_with('*') || path.split('/').any(|segment| segment == "+")
}

/// Whether `wide` covers every path that `narrow` does. It may miss that for two unlike patterns.
pub fn includes(wide: &str, narrow: &str) -> bool {
    match wide.strip_suffix('*') {
        _ if !is_pattern(narrow) => covers(wide, narrow),
        Some(stem) => narrow.starts_with(stem),
        None => wide == narrow,
    }
}

/// Whether a path in a store policy covers `path`: `+` stands for one segment, and a final `*` for the rest.
pub fn covers(pattern: &str, path: &str) -> bool {
    let stem = pattern.strip_suffix('*');
    let (mut wanted, mut given) = (
        stem.unwrap_or(pattern).split('/').peekable(),
        path.split('/'),
    );
    while let Some(segment) = wanted.next() {
        let is_prefix = stem.is_some() && wanted.peek().is_none();
        if !given.next().is_some_and(|it| {
            segment == "+" || it == segment || is_prefix && it.starts_with(segment)
        }) {
            return false;
        }
    }
    stem.is_some() || given.next().is_none()
}

impl fmt::Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn check_spelling(path: &str) -> Result<(), Invalid> {
    // ',' and '#' separate in annotations, braces make a policy template, and the rest have a meaning in URLs.
    let special = path
        .chars()
        .find(|c| is_invisible(*c) || ",#{}%?\\".contains(*c));
    let fault = if path.len() > MAX_PATH_BYTES {
        format!("it is longer than {MAX_PATH_BYTES} bytes")
    } else if let Some(c) = special {
        format!("it contains {}", character_name(c))
    } else if path.split('/').any(str::is_empty) {
        "it is empty, or has a leading, trailing or doubled '/'".into()
    } else if path
        .split('/')
        .any(|segment| matches!(segment, "." | "..") || segment != segment.trim())
    {
        "a segment is '.' or '..', or has a space at its edge".into()
    } else if !path.contains('/') {
        "it needs a mount and a name".into()
    } else {
        return Ok(());
    };
    Err(invalid(
        path,
        &format!("{fault}. Write it like secret/data/myapp/config"),
    ))
}

fn check_not_reserved(path: &str) -> Result<(), Invalid> {
    let first = path.split('/').next().unwrap_or_default();
    match RESERVED_MOUNTS
        .iter()
        .find(|mount| mount.eq_ignore_ascii_case(first))
    {
        Some(mount) => Err(invalid(
            path,
            &format!("{mount}/ is never delivered. Use a path in a KV mount"),
        )),
        None => Ok(()),
    }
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
