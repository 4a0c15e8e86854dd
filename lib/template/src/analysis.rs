//! Walks a template without running it. It refuses what could never work, and finds the parts of each secret that the
//! template may use. Where the syntax does not show which field is meant, the whole map counts as used.

use std::collections::BTreeSet;

use cloudtaser_protocol::call::Call;
use cloudtaser_protocol::limits::MAX_POINTER_BYTES;
use cloudtaser_protocol::text::clipped;
use cloudtaser_protocol::{SecretPath, pointer_to};
use gotmpl::parse::{BranchNode, CommandNode, Expr, ListNode, Node, PipeNode, SmolStr};

use crate::functions::{self, store};
use crate::guards::TESTS_FOR_A_FIELD;
use crate::limits::MAX_DEPTH;
use crate::{Mistake, Needs, Trees};

/// What is known of a value before the template runs.
#[derive(Clone)]
enum Known {
    /// The dot and `$` at the top, which hold nothing.
    Nothing,
    Literal(String),
    /// No secret has gone into it.
    Public,
    /// It may be made from a secret, all of which is delivered already.
    Derived,
    /// What `secret` returns for the path, or the part of that along these names.
    Part(SecretPath, Vec<String>),
    /// The same for a certificate from the path.
    Certificate(SecretPath, Vec<String>),
}

pub fn analyse(trees: &Trees) -> Result<Needs, Mistake> {
    let mut analysis = Analysis {
        trees,
        needs: Needs::default(),
        variables: Vec::new(),
        assigned: BTreeSet::new(),
        assigns_a_secret: false,
        depth: 0,
        loops: 0,
    };
    analysis.template()?;
    // A loop can carry an assignment back to an earlier line, where a certificate's parameter is made.
    if analysis.assigns_a_secret && !analysis.needs.issues.is_empty() {
        analysis.template()?;
    }
    Ok(analysis.needs)
}

struct Analysis<'a> {
    trees: &'a Trees,
    needs: Needs,
    /// Those in scope, with the innermost last.
    variables: Vec<(SmolStr, Known)>,
    /// The variables that `=` changes. Once it gives a secret to one, any of them may hold that.
    assigned: BTreeSet<SmolStr>,
    assigns_a_secret: bool,
    depth: usize,
    loops: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Block {
    If,
    With,
    Range,
}

impl Analysis<'_> {
    fn template(&mut self) -> Result<(), Mistake> {
        let trees = self.trees;
        self.tree(&trees.main, Known::Nothing)?;
        for body in trees.defined.values() {
            self.tree(body, Known::Derived)?;
        }
        Ok(())
    }

    fn tree(&mut self, body: &ListNode, dot: Known) -> Result<(), Mistake> {
        self.variables = vec![("$".into(), dot.clone())];
        self.list(body, &dot)
    }

    fn list(&mut self, list: &ListNode, dot: &Known) -> Result<(), Mistake> {
        let outer_variables = self.variables.len();
        for node in &list.nodes {
            self.node(node, dot)?;
        }
        self.variables.truncate(outer_variables);
        Ok(())
    }

    fn node(&mut self, node: &Node, dot: &Known) -> Result<(), Mistake> {
        match node {
            Node::Text(_) | Node::Define(_) => {}
            Node::List(list) => self.list(list, dot)?,
            Node::Action(action) => {
                let value = self.pipeline(&action.pipe, dot)?;
                if action.pipe.decl.is_empty() {
                    self.use_whole(&value);
                }
            }
            Node::If(branch) => self.block(Block::If, branch, dot)?,
            Node::With(branch) => self.block(Block::With, branch, dot)?,
            Node::Range(branch) => self.block(Block::Range, branch, dot)?,
            Node::Template(call) => {
                if !self.trees.defined.contains_key(call.name.as_str()) {
                    let cause = format!(
                        "no template is named {:?}. Define it in this one",
                        call.name
                    );
                    return Err(Mistake::at(call.pos.line, cause));
                }
                if let Some(pipe) = &call.pipe {
                    let argument = self.pipeline(pipe, dot)?;
                    self.use_whole(&argument);
                }
            }
            Node::Break(position) | Node::Continue(position) => {
                if self.loops == 0 {
                    return Err(Mistake::at(
                        position.line,
                        "break and continue only work in a range",
                    ));
                }
            }
        }
        Ok(())
    }

    fn block(&mut self, kind: Block, branch: &BranchNode, dot: &Known) -> Result<(), Mistake> {
        self.go_deeper(branch.pos.line)?;
        let outer_variables = self.variables.len();
        let mut value = self.commands(&branch.pipe, dot)?;
        let is_a_whole_secret = matches!(&value, Known::Part(_, names) if names.is_empty());
        self.needs.has_conditions |= !is_a_whole_secret;
        if kind == Block::Range {
            value = self.use_whole(&value);
        } else {
            self.use_as_condition(&value);
        }
        self.declare(&branch.pipe, &value)?;

        let loops = usize::from(kind == Block::Range);
        self.loops += loops;
        self.list(&branch.body, if kind == Block::If { dot } else { &value })?;
        self.loops -= loops;
        // A chain of `else if` is one level to its author. Its length is limited before it is parsed.
        self.depth -= 1;
        if let Some(otherwise) = &branch.else_body {
            self.list(otherwise, dot)?;
        }
        self.variables.truncate(outer_variables);
        Ok(())
    }

    fn pipeline(&mut self, pipe: &PipeNode, dot: &Known) -> Result<Known, Mistake> {
        let value = self.commands(pipe, dot)?;
        self.declare(pipe, &value)?;
        Ok(value)
    }

    fn commands(&mut self, pipe: &PipeNode, dot: &Known) -> Result<Known, Mistake> {
        let mut piped = None;
        for command in &pipe.commands {
            piped = Some(self.command(command, piped, dot)?);
        }
        piped.ok_or_else(|| Mistake::at(pipe.pos.line, "an action is empty. Remove it"))
    }

    fn declare(&mut self, pipe: &PipeNode, value: &Known) -> Result<(), Mistake> {
        for name in &pipe.decl {
            if !pipe.is_assign {
                // The field has to be there even if the variable is never used.
                self.use_as_condition(value);
                let is_literal = matches!(value, Known::Literal(_));
                self.variables.push((
                    name.clone(),
                    if is_literal {
                        Known::Public
                    } else {
                        value.clone()
                    },
                ));
                continue;
            }
            self.variable(name, pipe.pos.line)?;
            self.assigned.insert(name.clone());
            self.assigns_a_secret |= matches!(self.use_whole(value), Known::Derived);
        }
        Ok(())
    }

    fn variable(&self, name: &SmolStr, line: usize) -> Result<Known, Mistake> {
        let mut innermost_first = self.variables.iter().rev();
        match innermost_first.find(|(declared, _)| declared == name) {
            None => Err(Mistake::at(
                line,
                format!("{name} is not declared. Declare it with :="),
            )),
            Some((_, part @ (Known::Part(..) | Known::Certificate(..)))) => Ok(part.clone()),
            Some(_) if self.assigns_a_secret && self.assigned.contains(name) => Ok(Known::Derived),
            Some((_, known)) => Ok(known.clone()),
        }
    }

    fn command(
        &mut self,
        command: &CommandNode,
        piped: Option<Known>,
        dot: &Known,
    ) -> Result<Known, Mistake> {
        let line = command.pos.line;
        match (command.args.as_slice(), piped) {
            ([Expr::Identifier(_, name), arguments @ ..], piped) => {
                let mut known = Vec::new();
                for argument in arguments {
                    known.push(self.expression(argument, dot)?);
                }
                known.extend(piped);
                self.call(name, &known, line)
            }
            ([only], None) => self.expression(only, dot),
            _ => Err(Mistake::at(
                line,
                "only a function takes arguments. Check the pipes and parentheses",
            )),
        }
    }

    fn expression(&mut self, expression: &Expr, dot: &Known) -> Result<Known, Mistake> {
        let line = expression.pos().line;
        match expression {
            Expr::Dot(_) => Ok(dot.clone()),
            Expr::Field(_, names) => part_of(dot.clone(), names, line),
            Expr::Variable(_, name, names) => part_of(self.variable(name, line)?, names, line),
            Expr::Chain(_, inner, names) => part_of(self.expression(inner, dot)?, names, line),
            Expr::Identifier(_, name) => self.call(name, &[], line),
            Expr::String(_, text) => Ok(Known::Literal(text.to_string())),
            Expr::Number(..) | Expr::Bool(..) | Expr::Nil(_) => Ok(Known::Public),
            Expr::Pipe(_, pipe) => {
                self.go_deeper(line)?;
                let value = self.pipeline(pipe, dot)?;
                self.depth -= 1;
                Ok(value)
            }
        }
    }

    fn call(&mut self, name: &str, arguments: &[Known], line: usize) -> Result<Known, Mistake> {
        functions::check_call(name, arguments.len()).map_err(|cause| Mistake::at(line, cause))?;
        self.needs.has_conditions |= TESTS_FOR_A_FIELD.contains(&name);
        match (name, arguments) {
            ("secret", [path]) => {
                let path = literal_path(path, line)?;
                self.needs.reads.entry(path.clone()).or_default();
                return Ok(Known::Part(path, Vec::new()));
            }
            ("secret" | "pkiCert", [path, parameters @ ..]) => {
                let path = literal_path(path, line)?;
                check_certificate(&path, parameters).map_err(|cause| Mistake::at(line, cause))?;
                self.needs.issues.insert(path.clone());
                return Ok(Known::Certificate(path, Vec::new()));
            }
            ("index", [part @ Known::Part(..), keys @ ..]) => {
                let names = Vec::from_iter(keys.iter().map_while(|key| match key {
                    Known::Literal(name) => Some(SmolStr::from(name.as_str())),
                    _ => None,
                }));
                let reached = part_of(part.clone(), &names, line)?;
                if names.len() == keys.len() {
                    return Ok(reached);
                }
                for value in keys.iter().chain([&reached]) {
                    self.use_whole(value);
                }
                return Ok(Known::Derived);
            }
            ("env" | "mustEnv" | "envOrDefault", [Known::Literal(variable), ..]) => {
                self.needs.variables.insert(variable.clone());
            }
            ("pod", [Known::Literal(fact)]) => {
                store::check_pod_fact(fact)
                    .map_err(|cause| Mistake::at(line, format!("pod {cause}")))?;
            }
            _ => {}
        }
        let mut result = Known::Public;
        for argument in arguments {
            if matches!(self.use_whole(argument), Known::Derived) {
                result = Known::Derived;
            }
        }
        Ok(result)
    }

    /// Returns what is known of anything that is made from the value.
    fn use_whole(&mut self, value: &Known) -> Known {
        match value {
            Known::Nothing | Known::Literal(_) | Known::Public => Known::Public,
            Known::Derived => Known::Derived,
            Known::Part(path, names) => {
                self.needs
                    .reads
                    .entry(path.clone())
                    .or_default()
                    .insert(pointer_to(names));
                Known::Derived
            }
            Known::Certificate(path, names) => {
                if has_the_private_key(names) {
                    self.needs.private_keys.insert(path.clone());
                }
                Known::Derived
            }
        }
    }

    /// A map only has to show whether it is empty. Asking for its member with no name does that, and gives any other
    /// kind of value whole.
    fn use_as_condition(&mut self, value: &Known) {
        let mut member = value.clone();
        if let Known::Part(_, names) | Known::Certificate(_, names) = &mut member
            && !names.is_empty()
        {
            names.push(String::new());
            self.use_whole(&member);
        }
    }

    fn go_deeper(&mut self, line: usize) -> Result<(), Mistake> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(Mistake::at(
                line,
                format!("it has more than {MAX_DEPTH} levels. Flatten it"),
            ));
        }
        Ok(())
    }
}

fn part_of(value: Known, further: &[SmolStr], line: usize) -> Result<Known, Mistake> {
    match (value, further.first()) {
        (Known::Nothing, Some(name)) => Err(Mistake::at(
            line,
            format!(".{name} is outside of any secret. Put it within `with secret \"PATH\"`"),
        )),
        (Known::Part(path, mut names), _) => {
            names.extend(further.iter().map(ToString::to_string));
            if let Some(first) = names.first()
                && !store::DOCUMENT_MEMBERS.contains(&first.as_str())
            {
                let members = store::DOCUMENT_MEMBERS.join(", .");
                return Err(Mistake::at(
                    line,
                    format!("a secret has no .{}. It has .{members}", clipped(first, 80)),
                ));
            }
            if pointer_to(&names).len() >= MAX_POINTER_BYTES {
                return Err(Mistake::at(line, "the field's name is too long. Rename it"));
            }
            Ok(Known::Part(path, names))
        }
        (Known::Certificate(path, mut names), _) => {
            names.extend(further.iter().map(ToString::to_string));
            // The first two names tell whether it is the key.
            names.truncate(2);
            Ok(Known::Certificate(path, names))
        }
        (other, _) => Ok(other),
    }
}

/// Whether the part of a certificate along these names is its private key, or holds that.
fn has_the_private_key(names: &[String]) -> bool {
    let member = names.iter().find(|name| *name != "Data");
    member.is_none_or(|name| name == "Key" || name == "private_key")
}

/// Admission has to know each path, and so does whoever grants them.
fn literal_path(path: &Known, line: usize) -> Result<SecretPath, Mistake> {
    let Known::Literal(text) = path else {
        return Err(Mistake::at(
            line,
            "the path is not literal. Write it out in quotes",
        ));
    };
    store::parse_path(text).map_err(|error| Mistake::at(line, error))
}

fn check_certificate(path: &SecretPath, parameters: &[Known]) -> Result<(), String> {
    Call::check_path(path).map_err(|error| error.to_string())?;
    for parameter in parameters {
        match parameter {
            Known::Literal(text) => _ = store::parse_parameter(text)?,
            Known::Nothing | Known::Public => {}
            // A certificate is public, and the store's refusal would quote the name.
            Known::Derived | Known::Part(..) | Known::Certificate(..) => {
                return Err(
                    "a certificate's parameter may be made from a secret. Use text, `env` or `pod`"
                        .into(),
                );
            }
        }
    }
    Ok(())
}
