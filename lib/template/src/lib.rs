//! Templates in Vault Agent's language. `gotmpl` parses and runs Go's templates, and this crate adds the rest:
//!
//! | Step | Module | Where it runs |
//! |---|---|---|
//! | Refuse mistakes, and find the paths and fields that a template uses | `analysis` | Admission, the CLI and the wrapper |
//! | Add the checks that Go's templates lack to the syntax tree | `guards` | The wrapper |
//! | Run it with Vault Agent's functions | `render`, `functions` | The wrapper |
//!
//! Nothing here does I/O. Values lie in `gotmpl`'s strings while a template runs, and the wrapper's allocator wipes those.

mod analysis;
mod bytes;
mod certificate;
mod error;
mod functions;
mod guards;
mod inputs;
mod json;
mod key_templates;
pub mod limits;
mod render;
mod run;
#[cfg(test)]
mod tests;
mod yaml;

use std::collections::{BTreeMap, BTreeSet};

use cloudtaser_protocol::SecretPath;
use cloudtaser_protocol::stand_ins::TemplateText;
use gotmpl::TemplateError;
use gotmpl::parse::{ListNode, Parser};

pub use self::error::{Mistake, RenderError};
pub use self::inputs::Inputs;
pub use self::key_templates::{KeyTemplate, KeyTemplates};
use self::limits::{MAX_CHAINED_BRANCHES, MAX_TEMPLATE_BYTES};

/// A template with no mistake that its text shows.
#[derive(Clone, Debug)]
pub struct Template {
    trees: Trees,
    needs: Needs,
}

/// What a template may ask for, whichever of its branches run.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    /// JSON pointers to the parts that it uses, by the paths that it reads.
    pub reads: BTreeMap<SecretPath, BTreeSet<String>>,
    /// The paths of its certificates.
    pub issues: BTreeSet<SecretPath>,
    /// Those of the paths whose certificates' private keys it may use.
    pub private_keys: BTreeSet<SecretPath>,
    /// The variables that it names for `env` and the like.
    pub variables: BTreeSet<String>,
    /// Whether it has a condition, so that it may run although a field that it names is missing.
    pub has_conditions: bool,
}

#[derive(Clone, Debug)]
struct Trees {
    main: ListNode,
    /// What `define` and `block` declare, by name.
    defined: BTreeMap<String, ListNode>,
}

impl Template {
    pub fn parse(template: &TemplateText) -> Result<Self, Mistake> {
        let trees = Trees::parse(template)?;
        let needs = analysis::analyse(&trees)?;
        Ok(Self { trees, needs })
    }

    pub fn needs(&self) -> &Needs {
        &self.needs
    }
}

impl Needs {
    pub fn paths(&self) -> impl Iterator<Item = &SecretPath> {
        self.reads.keys().chain(&self.issues)
    }
}

impl Trees {
    fn parse(template: &TemplateText) -> Result<Self, Mistake> {
        let text = &template.text;
        if text.len() > MAX_TEMPLATE_BYTES {
            let limit = MAX_TEMPLATE_BYTES / 1024;
            return Err(Mistake::at(
                1,
                format!("the template is over the limit of {limit} KiB. Split it"),
            ));
        }
        if let Some(line) = text.lines().position(bytes::is_binary) {
            return Err(Mistake::at(
                line + 1,
                "it has a character from U+10FF80 up, which stands for a byte here. Remove it",
            ));
        }
        check_chained_branches(text)?;
        let (left, right) = match &template.delimiters {
            Some([left, right]) => (left.as_str(), right.as_str()),
            None => ("{{", "}}"),
        };
        let (main, definitions) = Parser::new(text, left, right)
            .and_then(Parser::parse)
            .map_err(syntax_mistake)?;
        let mut defined = BTreeMap::new();
        for definition in definitions {
            if defined
                .insert(definition.name.to_string(), definition.body)
                .is_some()
            {
                let cause = format!("{:?} is defined twice. Keep one", definition.name);
                return Err(Mistake::at(definition.pos.line, cause));
            }
        }
        Ok(Self { main, defined })
    }
}

/// `gotmpl`'s parser calls itself for each `else if` and `else with`, and only the stack ends that. Its lexer is not
/// public, so those words count outside of actions too.
fn check_chained_branches(text: &str) -> Result<(), Mistake> {
    let mut line = 1;
    let mut branches = 0;
    for (number, piece) in text.split("else").enumerate() {
        let next = piece.trim_start();
        if number > 0 && (next.starts_with("if") || next.starts_with("with")) {
            branches += 1;
        }
        if branches > MAX_CHAINED_BRANCHES {
            let cause = format!(
                "it has `else if` or `else with` over {MAX_CHAINED_BRANCHES} times. Split it"
            );
            return Err(Mistake::at(line, cause));
        }
        line += piece.matches('\n').count();
    }
    Ok(())
}

fn syntax_mistake(error: TemplateError) -> Mistake {
    match error {
        TemplateError::Parse { line, message, .. } | TemplateError::Lex { line, message, .. } => {
            Mistake::at(line, format!("{message}. Correct the syntax"))
        }
        other => Mistake::at(1, other),
    }
}
