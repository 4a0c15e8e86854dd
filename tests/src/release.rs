//! What `cloudtaser-release` makes a release from.

use anyhow::Result;

use crate::process::{image_root, product_folder, static_wrapper};
use crate::shell::Shell;

/// Fills the new folder `programs`, in the shell's folder, as `scripts/build-release` fills its own.
pub fn gather_programs(shell: &Shell) -> Result<()> {
    let gather = r#"set -e; mkdir programs
        cp "$WRAPPER" "$WRAPPER-direct" programs
        ln -s "$DISK_TOOLS" programs/disk-tools
        for name in cli port relay operator node-agent node-service s3-proxy volume-plugin; do
          strip -o programs/cloudtaser-$name "$BUILT/cloudtaser-$name"
        done"#;
    shell
        .with("BUILT", product_folder()?)
        .with("DISK_TOOLS", image_root("disk-tools")?)
        .with("WRAPPER", static_wrapper()?)
        .run(gather)?;
    Ok(())
}
