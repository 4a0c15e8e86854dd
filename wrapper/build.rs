//! Compiles the interposer as a shared library without `std`, which no one profile of Cargo's can do beside the rest.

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
    rustc.args(var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    if rustc.status()?.success() {
        Ok(())
    } else {
        Err("the interposer does not compile".into())
    }
}
