//! The program behind `scripts/images`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use cloudtaser_host::{note, say};
use cloudtaser_images::{Image, host_platform, push};
use serde_json::json;

/// Builds the images, pushes them, and prints the chart values that name them.
#[derive(Parser)]
#[command(
    override_usage = "scripts/images [--tag TAG] REGISTRY/PREFIX [-- SKOPEO_OPTION...] > values.json"
)]
struct Arguments {
    /// The images become REGISTRY/PREFIX/operator, …/wrapper and …/node-agent
    #[arg(value_name = "REGISTRY/PREFIX")]
    prefix: String,
    #[arg(long, default_value = env!("CARGO_PKG_VERSION"))]
    tag: String,
    #[arg(long, hide = true)]
    operator: PathBuf,
    #[arg(long, hide = true)]
    wrapper: PathBuf,
    #[arg(long, hide = true)]
    agent: Option<PathBuf>,
    /// For `skopeo copy`, such as --dest-cert-dir DIR. Credentials come from `docker login` or `skopeo login`
    #[arg(last = true, value_name = "SKOPEO_OPTION")]
    skopeo_options: Vec<String>,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    cloudtaser_host::daemon::main("scripts/images", async {
        let publish = |part: &str, program| -> Result<_> {
            let (repository, tag) = (
                format!("{}/{part}", arguments.prefix.trim_end_matches('/')),
                &arguments.tag,
            );
            let image = Image::of_program(program, &format!("cloudtaser-{part}"))?;
            let digest = push(
                &[image],
                &format!("{repository}:{tag}"),
                &arguments.skopeo_options,
            )?;
            note!("Pushed {repository}:{tag}");
            Ok(json!({ "repository": repository, "tag": format!("{tag}@{digest}") }))
        };
        let (operator, wrapper) = (
            publish("operator", &arguments.operator)?,
            publish("wrapper", &arguments.wrapper)?,
        );
        let agent = arguments
            .agent
            .as_ref()
            .map(|agent| publish("node-agent", agent))
            .transpose()?;
        let (wrapper, ebpf) = (
            json!({ "image": wrapper, "platforms": [host_platform()] }),
            agent.map_or(json!({}), |image| json!({ "image": image })),
        );
        say!(
            "{:#}",
            json!({ "operator": { "image": operator }, "wrapper": wrapper, "ebpf": ebpf })
        );
        Ok(())
    })
}
