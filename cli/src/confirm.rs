//! Asking before something is removed.

use std::io::{self, IsTerminal};

use anyhow::Result;
use cloudtaser_host::note;

/// Without a terminal the answer is no.
pub fn confirmed(action: &str) -> Result<bool> {
    if !io::stdin().is_terminal() {
        return Ok(false);
    }
    note!("\nType yes to {action}:");
    Ok(io::stdin()
        .lines()
        .next()
        .transpose()?
        .is_some_and(|answer| answer.trim() == "yes"))
}
