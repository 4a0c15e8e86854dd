//! A pod's annotations, read into types. `docs/reference/annotations.md` is their reference.

mod enforcement;
mod keys;
mod parse;
pub mod s3;
mod values;

pub use self::enforcement::{Enforcement, enforcement_of};
pub use self::keys::*;
pub use self::parse::{Annotations, Scope, opts_in};
