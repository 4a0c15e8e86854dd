//! libFuzzer on the target that `CLOUDTASER_FUZZ_TARGET` names.
#![no_main]
#![allow(clippy::expect_used)]

use std::sync::LazyLock;

use cloudtaser_fuzz::{TARGETS, Target};

static CHOSEN: LazyLock<Target> = LazyLock::new(|| {
    let name = std::env::var("CLOUDTASER_FUZZ_TARGET").unwrap_or_default();
    TARGETS
        .iter()
        .find(|(known, _)| *known == name)
        .expect("no such target. Use scripts/fuzz")
        .1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    CHOSEN(input);
});
