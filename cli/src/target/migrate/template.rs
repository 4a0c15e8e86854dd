//! Recognises the one Go template whose output is a field and nothing else.

use std::collections::BTreeSet;

/// What `{{- with secret "PATH" -}}{{ .Data.data.FIELD }}{{- end -}}` renders.
#[derive(Debug, PartialEq)]
pub struct SingleField {
    pub path: String,
    pub field: String,
    /// A line break follows the field, as when the template is written after YAML's `|`.
    pub appends_newline: bool,
}

pub fn single_field(template: &str) -> Option<SingleField> {
    let Actions {
        words,
        trailing_text,
    } = split_into_actions(template)?;
    let appends_newline = match trailing_text {
        "" => false,
        "\n" => true,
        _ => return None,
    };
    let [with, value, end] = words.as_slice() else {
        return None;
    };
    let ["with", "secret", quoted_path] = with.as_slice() else {
        return None;
    };
    if end.as_slice() != ["end"] {
        return None;
    }
    let (data, field) = match value.as_slice() {
        [expression] => expression.rsplit_once('.')?,
        ["index", data, quoted_field] => (*data, unquoted(quoted_field)?),
        _ => return None,
    };

    let path = unquoted(quoted_path)?.trim_start_matches('/');
    let path = match data {
        ".Data.data" => with_data_segment(path),
        // `.Data.data` by itself is a whole secret, not a field.
        ".Data" if field != "data" => path.to_owned(),
        _ => return None,
    };
    if !is_plain_name(field) {
        return None;
    }
    Some(SingleField {
        path,
        field: field.to_owned(),
        appends_newline,
    })
}

/// The plan's spelling of a guessed path. `source apply-plan` may have moved its `data/`, or added one.
pub fn as_planned(guess: String, planned: &BTreeSet<String>) -> String {
    if planned.contains(&guess) {
        return guess;
    }
    let of_the_guess = spellings(&guess);
    match planned
        .iter()
        .find(|path| !spellings(path).is_disjoint(&of_the_guess))
    {
        Some(corrected) => corrected.clone(),
        None => guess,
    }
}

struct Actions<'a> {
    /// The words of each `{{ … }}`.
    words: Vec<Vec<&'a str>>,
    /// What the template prints after its last action.
    trailing_text: &'a str,
}

/// Returns `None` if the template prints text before an action. A `-` inside the braces trims the space on that side.
fn split_into_actions(template: &str) -> Option<Actions<'_>> {
    let mut words = Vec::new();
    let mut rest = template;
    let mut trims_what_follows = false;
    while let Some((text, after_opening)) = rest.split_once("{{") {
        let (action, after_closing) = after_opening.split_once("}}")?;
        let is_trimmed = trims_what_follows || action.starts_with("- ");
        let printed = if is_trimmed { text.trim() } else { text };
        if !printed.is_empty() {
            return None;
        }
        words.push(
            action
                .split_whitespace()
                .filter(|word| *word != "-")
                .collect(),
        );
        trims_what_follows = action.ends_with(" -");
        rest = after_closing;
    }
    let trailing_text = if trims_what_follows {
        rest.trim_start()
    } else {
        rest
    };
    Some(Actions {
        words,
        trailing_text,
    })
}

/// The injector adds `data/` after the mount. This guesses that the mount is the first segment, as it usually is.
pub fn with_data_segment(path: &str) -> String {
    match path.split_once('/') {
        Some((mount, name)) if !path.contains("/data/") => format!("{mount}/data/{name}"),
        _ => path.to_owned(),
    }
}

/// The path itself, and the path without each of its `data` segments in turn.
fn spellings(path: &str) -> BTreeSet<String> {
    let mut spellings = BTreeSet::from([path.to_owned()]);
    for (start, _) in path.match_indices("/data/") {
        if let Some(before) = path.get(..start)
            && let Some(after) = path.get(start + "/data".len()..)
        {
            spellings.insert(format!("{before}{after}"));
        }
    }
    spellings
}

fn is_plain_name(field: &str) -> bool {
    let is_plain = |character: char| character.is_ascii_alphanumeric() || "_-.".contains(character);
    !field.is_empty() && field.chars().all(is_plain)
}

fn unquoted(word: &str) -> Option<&str> {
    word.strip_prefix('"')?.strip_suffix('"')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn it_is_one_field_unless_text_is_left_around_it(text in "[ \nx]{0,2}", left in "( -)?", right in "(- )?") {
            let template = format!(r#"{{{{ with secret "kv/db"{left}}}}}{text}{{{{{right} .Data.data.pw }}}}{{{{ end }}}}"#);
            let is_bare = text.is_empty() || !text.contains('x') && left.len() + right.len() > 0;
            prop_assert_eq!(single_field(&template), is_bare.then(|| SingleField { path: "kv/data/db".into(), field: "pw".into(), appends_newline: false }));
        }
    }

    #[test]
    fn a_whole_secret_is_no_field() {
        let field_of = |value: &str| {
            single_field(&format!(
                r#"{{{{ with secret "kv/db" }}}}{{{{ {value} }}}}{{{{ end }}}}"#
            ))
        };
        assert_eq!(field_of(".Data.pw").unwrap().path, "kv/db");
        assert_eq!(field_of(r#"index .Data.data "a.b""#).unwrap().field, "a.b");
        assert_eq!(field_of(".Data.data"), None);
    }

    #[test]
    fn a_guess_takes_the_plans_place_for_its_data_segment() {
        let planned = BTreeSet::from(["eu/kv/data/db".to_owned()]);
        assert_eq!(
            as_planned("eu/data/kv/db".into(), &planned),
            "eu/kv/data/db"
        );
        assert_eq!(
            as_planned("eu/data/kv/api".into(), &planned),
            "eu/data/kv/api"
        );
    }
}
