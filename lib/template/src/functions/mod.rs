//! The functions that a template may call. They have Vault Agent's names and order of arguments.

mod arguments;
mod encodings;
mod numbers;
mod printing;
pub mod store;
mod strings;

use std::ops::RangeInclusive;
use std::sync::Arc;

use cloudtaser_protocol::text::clipped;
use gotmpl::{FuncMap, Value};

use self::arguments::Arguments;
use crate::error::Fault;
use crate::run::Run;

const MANY: usize = 256;
/// On a scale where equal names have 1.
const MIN_SIMILARITY: f64 = 0.6;

type Outcome = Result<Value, Fault>;

struct Function {
    name: &'static str,
    arguments: RangeInclusive<usize>,
    /// It is absent for one of Go's own that `gotmpl` runs.
    body: Option<fn(&Arguments<'_>) -> Outcome>,
}

const fn ours(
    name: &'static str,
    arguments: RangeInclusive<usize>,
    body: fn(&Arguments<'_>) -> Outcome,
) -> Function {
    Function {
        name,
        arguments,
        body: Some(body),
    }
}

const fn built_in(name: &'static str, arguments: RangeInclusive<usize>) -> Function {
    Function {
        name,
        arguments,
        body: None,
    }
}

const FUNCTIONS: &[Function] = &[
    // Go's.
    built_in("and", 1..=MANY),
    built_in("or", 1..=MANY),
    built_in("not", 1..=1),
    built_in("eq", 2..=MANY),
    built_in("ne", 2..=2),
    built_in("lt", 2..=2),
    built_in("le", 2..=2),
    built_in("gt", 2..=2),
    built_in("ge", 2..=2),
    built_in("index", 2..=MANY),
    ours("len", 1..=1, strings::len),
    ours("slice", 1..=3, strings::slice),
    ours("print", 0..=MANY, printing::print),
    ours("printf", 1..=MANY, printing::printf),
    ours("println", 0..=MANY, printing::println),
    ours("html", 1..=1, printing::html),
    ours("js", 1..=1, printing::js),
    ours("urlquery", 1..=1, printing::urlquery),
    // Vault Agent's.
    ours("secret", 1..=MANY, store::secret),
    ours("pkiCert", 1..=MANY, store::pki_cert),
    ours("env", 1..=1, store::env),
    ours("envOrDefault", 2..=2, store::env_or_default),
    ours("mustEnv", 1..=1, store::must_env),
    ours("base64Decode", 1..=1, encodings::base64_decode),
    ours("base64Encode", 1..=1, encodings::base64_encode),
    ours("base64URLDecode", 1..=1, encodings::base64_url_decode),
    ours("base64URLEncode", 1..=1, encodings::base64_url_encode),
    ours("sha256Hex", 1..=1, encodings::sha256_hex),
    ours("parseJSON", 1..=1, encodings::parse_json),
    ours("toJSON", 1..=1, encodings::to_json),
    ours("toJSONPretty", 1..=1, encodings::to_json_pretty),
    ours("toUnescapedJSON", 1..=1, encodings::to_unescaped_json),
    ours(
        "toUnescapedJSONPretty",
        1..=1,
        encodings::to_unescaped_json_pretty,
    ),
    ours("parseYAML", 1..=1, encodings::parse_yaml),
    ours("toYAML", 1..=1, encodings::to_yaml),
    ours("contains", 2..=2, strings::contains),
    ours("in", 2..=2, strings::is_in),
    ours("indent", 2..=2, strings::indent),
    ours("join", 2..=2, strings::join),
    ours("replaceAll", 3..=3, strings::replace_all),
    ours("split", 2..=2, strings::split),
    ours("splitToMap", 3..=3, strings::split_to_map),
    ours("toLower", 1..=1, strings::to_lower),
    ours("toUpper", 1..=1, strings::to_upper),
    ours("toTitle", 1..=1, strings::to_title),
    ours("trim", 2..=2, strings::trim),
    ours("trimPrefix", 2..=2, strings::trim_prefix),
    ours("trimSuffix", 2..=2, strings::trim_suffix),
    ours("trimSpace", 1..=1, strings::trim_space),
    ours("parseBool", 1..=1, numbers::parse_bool),
    ours("parseFloat", 1..=1, numbers::parse_float),
    ours("parseInt", 1..=1, numbers::parse_int),
    ours("add", 2..=2, numbers::add),
    ours("subtract", 2..=2, numbers::subtract),
    ours("multiply", 2..=2, numbers::multiply),
    ours("divide", 2..=2, numbers::divide),
    ours("modulo", 2..=2, numbers::modulo),
    ours("loop", 1..=2, numbers::sequence),
    // Those of the Sprig library's that are common in Vault Agent's templates.
    ours("sprig_b64dec", 1..=1, encodings::base64_decode),
    ours("sprig_b64enc", 1..=1, encodings::base64_encode),
    ours("sprig_default", 2..=2, strings::default),
    ours("sprig_hasPrefix", 2..=2, strings::has_prefix),
    ours("sprig_hasSuffix", 2..=2, strings::has_suffix),
    ours("sprig_lower", 1..=1, strings::to_lower),
    ours("sprig_upper", 1..=1, strings::to_upper),
    ours("sprig_quote", 1..=1, printing::quote),
    ours("sprig_squote", 1..=1, printing::single_quote),
    ours("sprig_replace", 3..=3, strings::replace_all),
    ours("sprig_trim", 1..=1, strings::trim_space),
    // CloudTaser's.
    ours("pod", 1..=1, store::pod),
    ours("shellQuote", 1..=1, printing::shell_quote),
    ours("urlEscape", 1..=1, printing::url_escape),
];

/// Refuses a function that does not exist, or that takes another number of arguments.
pub fn check_call(name: &str, count: usize) -> Result<(), String> {
    let Some(function) = FUNCTIONS.iter().find(|function| function.name == name) else {
        let next_step = match nearest_name(name) {
            Some(nearest) => format!("Did you mean {nearest}?"),
            None => "See docs/reference/templates.md".into(),
        };
        return Err(format!(
            "there is no function {}. {next_step}",
            clipped(name, 80)
        ));
    };
    let least = *function.arguments.start();
    let most = *function.arguments.end();
    if function.arguments.contains(&count) {
        Ok(())
    } else if least == most {
        Err(format!(
            "{name} is given {count} arguments, and takes {least}"
        ))
    } else {
        Err(format!(
            "{name} is given {count} arguments, and takes from {least} to {most}"
        ))
    }
}

pub fn bound_to(run: &Arc<Run>) -> FuncMap {
    let mut bound = FuncMap::new();
    for function in FUNCTIONS {
        let Some(body) = function.body else {
            continue;
        };
        let run = run.clone();
        let call = move |values: &[Value]| {
            Arguments::call(function.name, body, values, &run)
                .map_err(|fault| run.fail(function.name, fault))
        };
        bound.insert(function.name.into(), Arc::new(call));
    }
    bound
}

fn nearest_name(typed: &str) -> Option<&'static str> {
    let typed = clipped(typed, 80).to_lowercase();
    let rated = FUNCTIONS.iter().map(|function| {
        let name = function.name.trim_start_matches("sprig_").to_lowercase();
        (strsim::normalized_levenshtein(&typed, &name), function.name)
    });
    let (similarity, nearest) = rated.max_by(|(one, _), (other, _)| one.total_cmp(other))?;
    (similarity >= MIN_SIMILARITY).then_some(nearest)
}

fn text(text: impl AsRef<str>) -> Value {
    Value::String(text.as_ref().into())
}

#[cfg(test)]
pub fn names() -> impl Iterator<Item = &'static str> {
    FUNCTIONS.iter().map(|function| function.name)
}
