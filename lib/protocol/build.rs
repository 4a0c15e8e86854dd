fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["cloudtaser.proto"], ["proto"])?;
    prost_build::Config::new()
        .extern_path(".cloudtaser.v1.Secret", "crate::Secret")
        .compile_fds(descriptors)?;
    Ok(())
}
