//! Compiles the BPF programs, which the agent then carries inside it.

use std::env;
use std::error::Error;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=bpf");
    let (headers, object) = (
        env::var("DEP_BPF_INCLUDE")?,
        env::var("OUT_DIR")? + "/guard.bpf.o",
    );
    // -g gives the type information that lets one object fit any kernel.
    let mut clang = Command::new("clang");
    clang.args([
        "-target", "bpf", "-O2", "-g", "-Wall", "-Werror", "-I", &headers,
    ]);
    let status = clang
        .args(["-c", "bpf/guard.bpf.c", "-o", &object])
        .status();
    let status =
        status.map_err(|error| format!("cannot run clang, which the node agent needs: {error}"))?;
    status
        .success()
        .then_some(())
        .ok_or_else(|| "clang failed".into())
}
