//! Where a token can come from. An argument is no good place, since every user of the host can read it.

use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Context, Result};
use cloudtaser_host::files;
use zeroize::Zeroizing;

/// The file, or standard input for `-`.
pub fn from_file(path: &Path) -> Result<Zeroizing<String>> {
    if path == Path::new("-") {
        return files::read_all(io::stdin()).context("cannot read standard input");
    }
    files::read_text(path)
}

/// Asks on a terminal, without echo. Otherwise reads standard input to its end.
///
/// A pasted token may have been wrapped, so lines are read until it `is_whole` or one is empty.
pub fn ask(prompt: &str, is_whole: impl Fn(&str) -> bool) -> Result<Zeroizing<String>> {
    if !io::stdin().is_terminal() {
        return from_file(Path::new("-"));
    }
    let (mut token, mut prompt) = (Zeroizing::new(String::new()), prompt);
    loop {
        let line = Zeroizing::new(
            rpassword::prompt_password(prompt).context("cannot read from the terminal")?,
        );
        token.push_str(&line);
        if line.is_empty() || is_whole(&token) {
            return Ok(token);
        }
        prompt = "The rest of it, or Enter: ";
    }
}
