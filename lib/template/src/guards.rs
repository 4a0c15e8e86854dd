//! Rewrites a syntax tree, so that `gotmpl` does four things that it otherwise would not:
//!
//! - It calls [`STEP`] before each action. That counts the steps, and keeps the line for an error.
//! - It passes each value that is printed through [`PRINTED`], which refuses what would be `<no value>`.
//! - A missing field is an error, but a condition may ask for one. There the last field becomes an `index`.
//! - A template that is called without an argument gets nil, as in Go, and not its caller's dot.

use gotmpl::parse::{
    ActionNode, BranchNode, CommandNode, Expr, ListNode, Node, Number, PipeNode, Pos, SmolStr,
};

// No template can spell these names.
pub const STEP: &str = "(step)";
pub const PRINTED: &str = "(printed)";

/// These functions are given a field in order to ask whether it is there.
pub const TESTS_FOR_A_FIELD: [&str; 4] = ["and", "or", "not", "sprig_default"];

#[derive(Clone, Copy, PartialEq)]
enum Fields {
    Required,
    MayBeMissing,
}

pub fn add_to(list: &mut ListNode) {
    for mut node in std::mem::take(&mut list.nodes) {
        if let Some(position) = add_to_node(&mut node) {
            let line = Expr::Number(position, Number::Int(position.line.try_into().unwrap_or(0)));
            let pipe = pipe_of(call(position, STEP, vec![line]));
            list.nodes.push(Node::Action(ActionNode {
                pos: position,
                pipe,
            }));
        }
        list.nodes.push(node);
    }
}

/// Returns the position of a node that counts as a step.
fn add_to_node(node: &mut Node) -> Option<Pos> {
    match node {
        Node::Text(_) | Node::Define(_) | Node::Break(_) | Node::Continue(_) => None,
        Node::List(list) => {
            add_to(list);
            None
        }
        Node::Action(action) => {
            add_to_pipe(&mut action.pipe, Fields::Required);
            if action.pipe.decl.is_empty() {
                action
                    .pipe
                    .commands
                    .push(call(action.pos, PRINTED, Vec::new()));
            }
            Some(action.pos)
        }
        Node::If(branch) | Node::With(branch) => Some(add_to_block(branch, Fields::MayBeMissing)),
        Node::Range(branch) => Some(add_to_block(branch, Fields::Required)),
        Node::Template(template) => {
            match &mut template.pipe {
                Some(pipe) => add_to_pipe(pipe, Fields::Required),
                None => {
                    let nil = vec![Expr::Nil(template.pos)];
                    template.pipe = Some(pipe_of(call(template.pos, "or", nil)));
                }
            }
            Some(template.pos)
        }
    }
}

fn add_to_block(branch: &mut BranchNode, fields: Fields) -> Pos {
    add_to_pipe(&mut branch.pipe, fields);
    add_to(&mut branch.body);
    if let Some(otherwise) = &mut branch.else_body {
        add_to(otherwise);
    }
    branch.pos
}

fn add_to_pipe(pipe: &mut PipeNode, outer: Fields) {
    let mut is_piped_to_a_test = false;
    for command in pipe.commands.iter_mut().rev() {
        let is_a_test = matches!(
            command.args.first(),
            Some(Expr::Identifier(_, name)) if TESTS_FOR_A_FIELD.contains(&name.as_str())
        );
        let fields = if is_a_test || is_piped_to_a_test {
            Fields::MayBeMissing
        } else {
            outer
        };
        for argument in &mut command.args {
            add_to_expression(argument, fields);
        }
        is_piped_to_a_test = is_a_test;
    }
}

fn add_to_expression(expression: &mut Expr, fields: Fields) {
    match expression {
        Expr::Pipe(_, pipe) => add_to_pipe(pipe, fields),
        Expr::Chain(_, inner, _) => add_to_expression(inner, Fields::Required),
        _ => {}
    }
    if fields == Fields::MayBeMissing
        && let Some(name) = take_last_field(expression)
    {
        let position = expression.pos();
        let arguments = vec![
            expression.clone(),
            Expr::String(position, name.as_str().into()),
        ];
        *expression = Expr::Pipe(position, pipe_of(call(position, "index", arguments)));
    }
}

/// `.Data.data` stays required. Where that is missing, the template was written for the other version of KV.
fn take_last_field(expression: &mut Expr) -> Option<SmolStr> {
    let (Expr::Field(_, names) | Expr::Variable(_, _, names) | Expr::Chain(_, _, names)) =
        expression
    else {
        return None;
    };
    if matches!(names.as_slice(), [.., first, second] if first == "Data" && second == "data") {
        return None;
    }
    names.pop()
}

fn call(position: Pos, function: &str, mut arguments: Vec<Expr>) -> CommandNode {
    arguments.insert(0, Expr::Identifier(position, function.into()));
    CommandNode {
        pos: position,
        args: arguments,
    }
}

fn pipe_of(command: CommandNode) -> PipeNode {
    PipeNode {
        pos: command.pos,
        decl: Vec::new(),
        commands: vec![command],
        is_assign: false,
    }
}
