//! What a command tells its user.

use std::path::Path;

use cloudtaser_protocol::text::{printable, printable_json, shell_word};
use jiff::Timestamp;
use serde::Serialize;

/// One very long cell does not widen every row.
const MAX_PADDING: usize = 80;

/// `println!` that does not panic when the reader has gone, as in `command | head -1`.
#[macro_export]
macro_rules! say {
    ($($text:tt)*) => {{
        use std::io::Write;
        _ = writeln!(std::io::stdout(), $($text)*);
    }};
}

/// [`say!`] to standard error.
#[macro_export]
macro_rules! note {
    ($($text:tt)*) => {{
        use std::io::Write;
        _ = writeln!(std::io::stderr(), $($text)*);
    }};
}

/// ` FLAG PATH` for a printed command, or nothing where the path is the default.
pub fn path_option(flag: &str, path: &Path, default: &str) -> String {
    if path == Path::new(default) {
        return String::new();
    }
    format!(" {flag} {}", shell_word(&path.to_string_lossy()))
}

/// `sudo ` for a printed command, if this one runs under it.
pub fn sudo() -> &'static str {
    if std::env::var_os("SUDO_USER").is_some() {
        "sudo "
    } else {
        ""
    }
}

pub fn say_json(value: &impl Serialize) -> anyhow::Result<()> {
    crate::say!("{}", printable_json(&serde_json::to_string_pretty(value)?));
    Ok(())
}

/// Prints aligned columns. A cell may hold a peer's text.
pub fn say_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let rows = rows.into_iter().map(|row| row.map(|cell| printable(&cell)));
    let rows: Vec<_> = std::iter::once(header.map(String::from))
        .chain(rows)
        .collect();
    let mut widths = [0; N];
    for row in &rows {
        widths
            .iter_mut()
            .zip(row)
            .for_each(|(width, cell)| *width = cell.chars().count().clamp(*width, MAX_PADDING));
    }
    for row in &rows {
        let line: String = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect();
        crate::say!("{}", line.trim_end());
    }
}

/// "1 relay", "2 relays".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// "4 s ago", in the largest unit that fits twice.
pub fn ago(then: Timestamp, now: Timestamp) -> String {
    let seconds = now.duration_since(then).as_secs().max(0);
    let units = [(86_400, "days"), (3600, "h"), (60, "min")];
    let (size, unit) = units
        .into_iter()
        .find(|(size, _)| seconds >= 2 * size)
        .unwrap_or((1, "s"));
    format!("{} {unit} ago", seconds / size)
}

/// Ends the program over its arguments, without echoing an invisible character.
pub fn exit_over(mut error: clap::Error) -> ! {
    use clap::error::{ContextKind, ContextValue};

    for kind in [
        ContextKind::InvalidValue,
        ContextKind::InvalidArg,
        ContextKind::InvalidSubcommand,
    ] {
        if let Some(ContextValue::String(typed)) = error.get(kind) {
            error.insert(
                kind,
                ContextValue::String(cloudtaser_protocol::text::printable(typed)),
            );
        }
    }
    error.exit()
}
