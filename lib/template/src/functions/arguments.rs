//! The arguments of one call, by their types.

use gotmpl::Value;

use super::Outcome;
use crate::bytes;
use crate::error::Fault;
use crate::limits::MAX_VALUE_BYTES;
use crate::run::Run;

pub struct Arguments<'a> {
    pub values: &'a [Value],
    pub run: &'a Run,
    /// The size of the largest one.
    pub largest_bytes: usize,
}

impl<'a> Arguments<'a> {
    /// Counts what the function takes and gives.
    pub fn call(
        name: &str,
        body: fn(&Arguments<'_>) -> Outcome,
        values: &'a [Value],
        run: &'a Run,
    ) -> Outcome {
        let mut largest_bytes = 0;
        for value in values {
            largest_bytes = largest_bytes.max(run.count_work(value)?);
        }
        let result = body(&Self {
            values,
            run,
            largest_bytes,
        })?;
        // That is only another handle on an input, which a loop may ask for in each iteration.
        if name != "secret" {
            run.count_work(&result)?;
        }
        Ok(result)
    }

    /// Any value but a missing one.
    pub fn value(&self, index: usize) -> Result<&'a Value, Fault> {
        match self.values.get(index) {
            None | Some(Value::Nil) => Err(Fault::because(
                "was given a field that is missing or null. Add it in the store, or test for it with `if`",
            )),
            Some(value) => Ok(value),
        }
    }

    pub fn text(&self, index: usize) -> Result<&'a str, Fault> {
        self.value(index)?
            .as_str()
            .ok_or_else(|| wrong_type(index, "text"))
    }

    pub fn bytes(&self, index: usize) -> Result<Vec<u8>, Fault> {
        Ok(bytes::from_text(self.text(index)?))
    }

    pub fn integer(&self, index: usize) -> Result<i64, Fault> {
        match self.value(index)? {
            Value::Int(integer) => Ok(*integer),
            _ => Err(wrong_type(index, "a whole number")),
        }
    }

    pub fn list(&self, index: usize) -> Result<&'a [Value], Fault> {
        match self.value(index)? {
            Value::List(items) => Ok(items),
            _ => Err(wrong_type(index, "a list")),
        }
    }
}

pub fn wrong_type(index: usize, wanted: &str) -> Fault {
    Fault::because(format!("needs {wanted} as its argument {}", index + 1))
}

/// For a function that repeats something, before it does.
pub fn check_room(times: usize, bytes: usize) -> Result<(), Fault> {
    if times.saturating_mul(bytes) > MAX_VALUE_BYTES {
        Err(Fault::too_large())
    } else {
        Ok(())
    }
}
