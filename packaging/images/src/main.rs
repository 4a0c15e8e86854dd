//! The program behind `scripts/images`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use cloudtaser_host::{note, say};
use cloudtaser_images::{Build, DISK_TOOLS_FOLDER, Image, push};
use serde_json::{Value, json};

/// Builds the images, pushes them, and prints the chart values that name them.
#[derive(Parser)]
#[command(
    version,
    override_usage = "scripts/images [--tag TAG] [--native-only] REGISTRY/PREFIX [-- SKOPEO_OPTION...] > values.json"
)]
struct Arguments {
    /// The images become REGISTRY/PREFIX/operator, …/wrapper, …/node-service, …/node-agent, …/s3-proxy, …/volume-plugin, …/port and …/relay
    #[arg(value_name = "REGISTRY/PREFIX")]
    prefix: String,
    #[arg(long, default_value = env!("CARGO_PKG_VERSION"))]
    tag: String,
    /// Only for this machine's architecture. Otherwise an x86-64 machine also builds for arm64, which takes Debian
    #[arg(long)]
    native_only: bool,
    /// The folder of the built programs. Each that is there gets its image
    #[arg(long, hide = true)]
    programs: PathBuf,
    #[arg(long, hide = true, conflicts_with = "native_only")]
    arm64_programs: Option<PathBuf>,
    /// For `skopeo copy`, such as --dest-cert-dir DIR. Credentials come from `docker login` or `skopeo login`
    #[arg(last = true, value_name = "SKOPEO_OPTION")]
    skopeo_options: Vec<String>,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    cloudtaser_host::daemon::main("scripts/images", async { publish_all(&arguments) })
}

fn publish_all(arguments: &Arguments) -> Result<()> {
    let mut builds = vec![Build::native(&arguments.programs)];
    builds.extend(arguments.arm64_programs.as_deref().map(Build::cross_arm64));
    let platforms = Vec::from_iter(builds.iter().map(|build| build.architecture.platform()));
    let chart_values = json!({
        "operator": publish(arguments, "operator", &builds)?,
        "wrapper": { "image": publish(arguments, "wrapper", &builds)?.get("image"), "platforms": platforms },
        "node": publish(arguments, "node-service", &builds)?,
        "s3Proxy": publish(arguments, "s3-proxy", &builds)?,
        "shield": publish(arguments, "volume-plugin", &builds)?,
        "ebpf": publish(arguments, "node-agent", &builds)?,
    });
    for part in ["port", "relay"] {
        if let Some(image) = publish(arguments, part, &builds)?.get("image") {
            note!("For the chart cloudtaser-{part}: --set-json 'image={image}'");
        }
    }
    say!("{chart_values:#}");
    Ok(())
}

/// Pushes one program's images as one index, and returns a chart's values with the `image` for it.
fn publish(arguments: &Arguments, part: &str, builds: &[Build]) -> Result<Value> {
    let program = format!("cloudtaser-{part}");
    if !arguments.programs.join(&program).exists() {
        return Ok(json!({}));
    }
    if part == "volume-plugin" && !arguments.programs.join(DISK_TOOLS_FOLDER).exists() {
        note!(
            "The volume plugin gets no image, since that takes Debian's packages. Only Volume Shield needs it."
        );
        return Ok(json!({}));
    }
    let repository = format!("{}/{part}", arguments.prefix.trim_end_matches('/'));
    let tag = &arguments.tag;
    let name = format!("{repository}:{tag}");
    let images = builds
        .iter()
        .map(|build| Image::of_program(&build.folder.join(&program), &program, build));
    let digest = push(
        &images.collect::<Result<Vec<_>>>()?,
        &name,
        &arguments.skopeo_options,
    )?;
    note!("Pushed {name}");
    Ok(json!({ "image": { "repository": repository, "tag": format!("{tag}@{digest}") } }))
}
