//! Generates the container runtime's client.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["cri.proto"], ["proto"])?;
    tonic_prost_build::configure()
        .build_server(false)
        .build_transport(false)
        .btree_map(".")
        // These two hold environment variables, so nothing may print them.
        .skip_debug([
            ".runtime.v1.ContainerStatusResponse",
            ".runtime.v1.ImageStatusResponse",
        ])
        .compile_fds(descriptors)?;
    Ok(())
}
