//! Numbers and truth values. In arithmetic the piped number comes last, so `10 | subtract 3` is 7.

use gotmpl::Value;

use super::arguments::wrong_type;
use super::{Arguments, Outcome};
use crate::error::Fault;
use crate::limits::MAX_STEPS;

pub fn parse_bool(arguments: &Arguments<'_>) -> Outcome {
    match arguments.text(0)? {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(Value::Bool(true)),
        "" | "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(Value::Bool(false)),
        _ => Err(wrong_type(0, "true or false")),
    }
}

pub fn parse_float(arguments: &Arguments<'_>) -> Outcome {
    match arguments.text(0)? {
        "" => Ok(Value::Float(0.0)),
        text => text
            .parse()
            .map(Value::Float)
            .map_err(|_| wrong_type(0, "a number")),
    }
}

pub fn parse_int(arguments: &Arguments<'_>) -> Outcome {
    integer_in(arguments, 0).map(Value::Int)
}

pub fn add(arguments: &Arguments<'_>) -> Outcome {
    calculate(arguments, i64::checked_add, |left, right| left + right)
}

pub fn subtract(arguments: &Arguments<'_>) -> Outcome {
    calculate(arguments, i64::checked_sub, |left, right| left - right)
}

pub fn multiply(arguments: &Arguments<'_>) -> Outcome {
    calculate(arguments, i64::checked_mul, |left, right| left * right)
}

pub fn divide(arguments: &Arguments<'_>) -> Outcome {
    calculate(arguments, i64::checked_div, |left, right| left / right)
}

pub fn modulo(arguments: &Arguments<'_>) -> Outcome {
    let remainder = arguments.integer(1)?.checked_rem(arguments.integer(0)?);
    remainder.map(Value::Int).ok_or_else(no_result)
}

/// `loop END` or `loop START END`.
pub fn sequence(arguments: &Arguments<'_>) -> Outcome {
    let bound = |index| {
        arguments
            .integer(index)
            .or_else(|_| integer_in(arguments, index))
    };
    let numbers = if arguments.values.len() == 1 {
        0..bound(0)?
    } else {
        bound(0)?..bound(1)?
    };
    if numbers.clone().nth(MAX_STEPS).is_some() {
        return Err(Fault::because(format!(
            "would take more than {MAX_STEPS} iterations. Shorten it"
        )));
    }
    Ok(Value::List(numbers.map(Value::Int).collect()))
}

fn integer_in(arguments: &Arguments<'_>, index: usize) -> Result<i64, Fault> {
    match arguments.text(index)? {
        "" => Ok(0),
        text => text
            .parse()
            .map_err(|_| wrong_type(index, "a whole number")),
    }
}

fn calculate(
    arguments: &Arguments<'_>,
    whole: fn(i64, i64) -> Option<i64>,
    fractional: fn(f64, f64) -> f64,
) -> Outcome {
    if let (Value::Int(left), Value::Int(right)) = (arguments.value(1)?, arguments.value(0)?) {
        return whole(*left, *right).map(Value::Int).ok_or_else(no_result);
    }
    let number = |index| {
        arguments
            .value(index)?
            .as_float()
            .ok_or_else(|| wrong_type(index, "a number, as from parseInt,"))
    };
    Ok(Value::Float(fractional(number(1)?, number(0)?)))
}

fn no_result() -> Fault {
    Fault::because("overflows, or divides by zero")
}
