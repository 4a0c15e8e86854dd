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
const STAMP_BYTES: usize = 4096;

#[derive(Clone, Serialize, Deserialize)]
pub struct Stamp {
    pub version: String,
    pub url: String,
    /// The key that signed this release, and those that may sign later ones.
    pub keys: Vec<PublicKey>,
    /// The charts' defaults that the release has set, by the chart's name and a JSON pointer: the images and their platforms.
    #[serde(default)]
    pub chart_values: BTreeMap<String, serde_json::Value>,
}

impl Stamp {
    pub fn append_to(&self, program: &mut Vec<u8>) -> Result<()> {
        let mut stamp = serde_json::to_vec(self)?;
        ensure!(
            stamp.len() <= STAMP_BYTES,
            "the release's URL and keys are over the limit of {STAMP_BYTES} bytes"
        );
        stamp.resize(STAMP_BYTES, b' ');
        program.extend(stamp);
        Ok(())
    }
}

/// Absent in a program that was built from source.
pub fn own() -> Option<&'static Stamp> {
    static OWN: LazyLock<Option<Stamp>> = LazyLock::new(|| match read_own() {
        Ok(stamp) => Some(stamp),
        Err(error) => {
            tracing::debug!(%error, "this program has no release's stamp");
            None
        }
    });
    OWN.as_ref()
}

pub fn version() -> &'static str {
    match own() {
        Some(stamp) => &stamp.version,
        None => env!("CARGO_PKG_VERSION"),
    }
}

fn read_own() -> Result<Stamp> {
    let program = File::open("/proc/self/exe")?;
    let start = program.metadata()?.len().saturating_sub(STAMP_BYTES as u64);
    let mut stamp = [0; STAMP_BYTES];
    program.read_exact_at(&mut stamp, start)?;
    Ok(serde_json::from_slice(&stamp)?)
}
