//! Runs a template, and words its failure without any value.

use std::fmt;
use std::sync::Arc;

use cloudtaser_protocol::Secret;
use gotmpl::{MissingKey, TemplateError, Value};

use crate::error::{Fault, Mistake, RenderError};
use crate::limits::{MAX_OUTPUT_BYTES, MAX_STEPS};
use crate::run::Run;
use crate::{Inputs, Template, bytes, functions, guards};

/// No template can spell this name.
const MAIN: &str = "\u{10ffff}";

impl Template {
    pub fn render(&self, inputs: &Arc<Inputs>) -> Result<Secret, RenderError> {
        let run = Arc::new(Run::new(inputs.clone()));
        let mut engine = with_guard_functions(gotmpl::Template::new(""), &run)
            .funcs(functions::bound_to(&run))
            .missing_key(MissingKey::Error)
            .max_range_iters(MAX_STEPS as u64);
        let defined = self
            .trees
            .defined
            .iter()
            .map(|(name, tree)| (name.as_str(), tree));
        for (name, tree) in defined.chain([(MAIN, &self.trees.main)]) {
            let mut guarded = tree.clone();
            guards::add_to(&mut guarded);
            engine = engine.add_parse_tree(name, guarded);
        }

        let mut output = Output::default();
        match engine.execute_template_fmt(&mut output, MAIN, &Value::Nil) {
            Ok(()) => Ok(output.0.into()),
            Err(error) => Err(match run.take_error() {
                Some(ours) => ours,
                None => RenderError::Failed(Mistake::at(run.line(), describe(&error))),
            }),
        }
    }
}

fn with_guard_functions(engine: gotmpl::Template, run: &Arc<Run>) -> gotmpl::Template {
    let stepping = run.clone();
    let step = move |arguments: &[Value]| {
        let line = arguments.first().and_then(Value::as_int).unwrap_or(0);
        match stepping.take_step(line.try_into().unwrap_or(0)) {
            Ok(()) => Ok(Value::String("".into())),
            Err(fault) => Err(stepping.fail("the template", fault)),
        }
    };
    let printing = run.clone();
    let printed = move |arguments: &[Value]| match arguments.first() {
        None | Some(Value::Nil) => {
            let fault =
                Fault::because("is missing or null. Add it in the store, or test for it with `if`");
            Err(printing.fail("a field", fault))
        }
        Some(value) => Ok(value.clone()),
    };
    engine
        .func(guards::STEP, step)
        .func(guards::PRINTED, printed)
}

/// Only a missing key's name is passed on, since that is the template's own text.
fn describe(error: &TemplateError) -> String {
    match error {
        TemplateError::MissingKey { key } => format!(
            "the field {key:?} is missing. Add it in the store, or test for it with `if`. \
             KV v2 has its fields in .Data.data, and other engines in .Data"
        ),
        TemplateError::Write => format!("the output is over the limit of {} MiB. Split it", MAX_OUTPUT_BYTES >> 20),
        TemplateError::RangeIterLimit => format!("the loops take more than {MAX_STEPS} iterations. Shorten them"),
        TemplateError::RecursionLimit => "templates call each other too deeply. End the recursion".into(),
        TemplateError::IndexOutOfRange { .. } => "an index is past the end of its list. Check the list's `len` first".into(),
        TemplateError::NotIterable(_) => "range needs a list, a map or a number. Try `split` or `parseJSON`".into(),
        _ => "a value has the wrong type or length for what is done with it. A number from the store is text until `parseInt`".into(),
    }
}

#[derive(Default)]
struct Output(Vec<u8>);

impl fmt::Write for Output {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.extend(bytes::from_text(text));
        if self.0.len() > MAX_OUTPUT_BYTES {
            Err(fmt::Error)
        } else {
            Ok(())
        }
    }
}
