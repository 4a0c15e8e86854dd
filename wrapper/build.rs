//! Compiles the interposer as a shared library without `std`. No Cargo profile can do that beside the other crates.

use std::env::var;
use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../interposer/src");
    let mut rustc = Command::new(var("RUSTC")?);
    rustc.args([
        "../interposer/src/lib.rs",
        "--crate-name=cloudtaser",
        "--crate-type=cdylib",
        "--edition=2024",
    ]);
    rustc.args([
        "--cfg=preloaded",
        "-Cpanic=abort",
        "-Copt-level=s",
        "-Clto",
        "-Cstrip=symbols",
    ]);
    rustc.args(["--target", &var("TARGET")?, "--out-dir", &var("OUT_DIR")?]);
    if let Ok(linker) = var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    // A cross build may keep its standard library apart from the compiler.
    let flags = var("CARGO_ENCODED_RUSTFLAGS")?;
    rustc.args(
        flags
            .split('\x1f')
            .filter(|flag| flag.starts_with("--sysroot=")),
    );
    if !rustc.status()?.success() {
        return Err("the interposer does not compile".into());
    }
    Ok(())
}
