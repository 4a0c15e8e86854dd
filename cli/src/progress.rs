//! A progress bar on standard error. Only a terminal shows it.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// The bar goes when it is dropped.
pub fn bar(action: &'static str, total: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} [{bar:40}] {pos}/{len}, {eta} left");
    ProgressBar::new(total as u64)
        .with_style(
            style
                .unwrap_or_else(|_| ProgressStyle::default_bar())
                .progress_chars("=> "),
        )
        .with_message(action)
        .with_finish(ProgressFinish::AndClear)
}
