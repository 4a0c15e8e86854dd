//! Compiles the BPF programs, which the agent carries inside it.

use std::env;
use std::error::Error;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=bpf");
    compile_bpf("hooks")?;
    compile_bpf("test_types")
}

fn compile_bpf(name: &str) -> Result<(), Box<dyn Error>> {
    let libbpf_headers = env::var("DEP_BPF_INCLUDE")?;
    let source = format!("bpf/{name}.bpf.c");
    let object = format!("{}/{name}.bpf.o", env::var("OUT_DIR")?);
    let status = Command::new("clang")
        // -g gives the type information that lets one object fit any kernel.
        .args(["-target", "bpf", "-O2", "-g", "-Wall", "-Werror"])
        .args(["-I", &libbpf_headers, "-c", &source, "-o", &object])
        .status()
        .map_err(|error| format!("cannot run clang, which the node agent needs: {error}"))?;
    if !status.success() {
        return Err("clang failed".into());
    }
    Ok(())
}
