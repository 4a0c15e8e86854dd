//! What a released program knows about its release. `scripts/release` appends it to the finished file, so one build
//! serves any publisher, and the release's signature covers it.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use cloudtaser_protocol::PublicKey;
use serde::{Deserialize, Serialize};

/// The stamp is JSON, padded with spaces to fill the end of the file.
const BYTES: usize = 4096;

#[derive(Clone, Serialize, Deserialize)]
pub struct Stamp {
    pub version: String,
    pub url: String,
    /// The key that signed this release, and those that may sign later ones.
    pub keys: Vec<PublicKey>,
    /// The chart's defaults that the release has set, by their JSON pointer: its images and their platform.
    #[serde(default)]
    pub chart_values: BTreeMap<String, serde_json::Value>,
}

impl Stamp {
    pub fn append_to(&self, program: &mut Vec<u8>) -> Result<()> {
        let mut stamp = serde_json::to_vec(self)?;
        ensure!(
            stamp.len() <= BYTES,
            "the release's URL and keys are over the limit of {BYTES} bytes"
        );
        stamp.resize(BYTES, b' ');
        program.extend(stamp);
        Ok(())
    }
}

/// Absent in a program that was built from source.
pub fn own() -> Option<&'static Stamp> {
    static OWN: LazyLock<Option<Stamp>> = LazyLock::new(|| {
        let (program, mut end) = (File::open("/proc/self/exe").ok()?, [0; BYTES]);
        program
            .read_exact_at(
                &mut end,
                program.metadata().ok()?.len().checked_sub(BYTES as u64)?,
            )
            .ok()?;
        serde_json::from_slice(&end).ok()
    });
    OWN.as_ref()
}

pub fn version() -> &'static str {
    own().map_or(env!("CARGO_PKG_VERSION"), |stamp| &stamp.version)
}
