//! `$(NAME)` in a container's `env` and command, read as the kubelet reads it.

use cloudtaser_protocol::launch::SEPARATOR;

/// A text as the kubelet splits it.
pub struct Pieces<'a> {
    start: &'a str,
    /// Each reference's name, and the text after it.
    rest: Vec<(&'a str, &'a str)>,
}

/// Makes text come out of the kubelet's expansion as it went in.
pub fn escape(text: &str) -> String {
    text.replace('$', "$$")
}

impl<'a> Pieces<'a> {
    /// `$$` is an escaped `$`, and `$(` without a later `)` is text. Text keeps its escapes.
    pub fn of(mut text: &'a str) -> Self {
        let (mut names, mut texts) = (Vec::new(), Vec::new());
        while let Some((before, name, after)) = next_reference(text) {
            texts.push(before);
            names.push(name);
            text = after;
        }
        let mut texts = texts.into_iter().chain([text]);
        Self {
            start: texts.next().unwrap_or_default(),
            rest: names.into_iter().zip(texts).collect(),
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &'a str> {
        self.rest.iter().map(|(name, _)| *name)
    }

    pub fn refers_to(&self, name: &str) -> bool {
        self.names().any(|it| it == name)
    }

    /// See [`cloudtaser_protocol::launch::TEMPLATE`].
    pub fn template(&self, variable: &str) -> String {
        let reference = |(name, after): &(&str, &str)| {
            format!(
                "{SEPARATOR}{}{SEPARATOR}$({name}){SEPARATOR}{after}",
                escape(name)
            )
        };
        format!(
            "{}{SEPARATOR}{}{}",
            escape(variable),
            self.start,
            self.rest.iter().map(reference).collect::<String>()
        )
    }
}

fn next_reference(text: &str) -> Option<(&str, &str, &str)> {
    let mut bytes = text.bytes().enumerate();
    loop {
        let (dollar, _) = bytes.find(|(_, byte)| *byte == b'$')?;
        if bytes.next()?.1 == b'(' {
            let (name, after) = text.get(dollar + 2..)?.split_once(')')?;
            return Some((text.get(..dollar)?, name, after));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn only_what_the_kubelet_would_expand_is_a_reference() {
        for (text, names) in [
            ("$(A)$$(B)$$$(C)", &["A", "C"][..]),
            ("$A ${B} $(", &[]),
            ("$(A$(B))", &["A$(B"]),
            ("é$é$(A)", &["A"]),
        ] {
            assert_eq!(
                Pieces::of(text).names().collect::<Vec<_>>(),
                names,
                "{text}"
            );
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn pieces_lose_nothing_and_escaped_text_has_no_reference(text in "[$()aé]{0,12}") {
            let pieces = Pieces::of(&text);
            let rest: String = pieces.rest.iter().map(|(name, after)| format!("$({name}){after}")).collect();
            prop_assert_eq!(format!("{}{rest}", pieces.start), text.clone());
            prop_assert_eq!(Pieces::of(&escape(&text)).names().count(), 0);
            // A template refers to the same names as its text, so the kubelet resolves just those.
            let template = pieces.template("$(V)");
            prop_assert!(Pieces::of(&template).names().eq(pieces.names()));
        }
    }
}
