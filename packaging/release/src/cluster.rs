//! What a cluster takes from a release: the images and the chart.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use cloudtaser_host::service::run;
use cloudtaser_host::stamp::Stamp;
use cloudtaser_images::{Image, host_platform, push, write_layout};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Arguments, SOURCE};

/// Returns the values that it changed, for the chart inside the CLI.
pub fn write(
    arguments: &Arguments,
    programs: &Path,
    stamp: &Stamp,
    folder: &Path,
) -> Result<BTreeMap<String, Value>> {
    let (version, work) = (arguments.version.to_string(), TempDir::new()?);
    let chart = work.path().join("cloudtaser");
    run(
        &[
            "cp",
            "-R",
            &format!("{SOURCE}/packaging/chart"),
            text(&chart)?,
        ],
        "",
    )?;
    let mut values = fs::read_to_string(chart.join("values.yaml"))?;
    replace(
        &mut values,
        "platforms: [linux/amd64]",
        &format!("platforms: [{}]", host_platform()),
    )?;

    let mut changed = BTreeMap::from([("/wrapper/platforms".into(), json!([host_platform()]))]);
    for (part, place) in [
        ("operator", "operator"),
        ("wrapper", "wrapper"),
        ("node-agent", "ebpf"),
    ] {
        let name = format!("cloudtaser-{part}");
        let mut program = programs.join(&name);
        // The wrapper reads no stamp, and each pod holds a copy of it in memory.
        if part != "wrapper" {
            let (mut stamped, copy) = (
                fs::read(&program).with_context(|| format!("{name} is not built"))?,
                work.path().join(&name),
            );
            stamp.append_to(&mut stamped)?;
            fs::copy(&program, &copy).and_then(|_| fs::write(&copy, stamped))?;
            program = copy;
        }
        let (images, layout) = (
            [Image::of_program(&program, &name)?],
            work.path().join(part),
        );
        write_layout(&images, &layout)?;
        let mut archive = tar::Builder::new(File::create(folder.join(format!("{name}.oci.tar")))?);
        archive.mode(tar::HeaderMode::Deterministic);
        archive.append_dir_all(".", layout)?;
        archive.finish()?;

        // The digest ties the images to the signed chart.
        if let Some(prefix) = &arguments.registry {
            let repository = format!("{}/{part}", prefix.trim_end_matches('/'));
            let digest = push(
                &images,
                &format!("{repository}:{version}"),
                &arguments.skopeo_options,
            )?;
            changed.insert(format!("/{place}/image/repository"), json!(repository));
            changed.insert(
                format!("/{place}/image/tag"),
                json!(format!("{version}@{digest}")),
            );
            let placeholder = format!("repository: localhost/cloudtaser/{part}\n    tag: \"\"");
            replace(
                &mut values,
                &placeholder,
                &format!("repository: {repository:?}\n    tag: \"{version}@{digest}\""),
            )?;
        }
    }
    fs::write(chart.join("values.yaml"), values)?;
    let (version, app_version) = (
        format!("--version={version}"),
        format!("--app-version={version}"),
    );
    run(
        &[
            "helm",
            "package",
            text(&chart)?,
            &version,
            &app_version,
            &format!("--destination={}", text(folder)?),
        ],
        "",
    )?;
    Ok(changed)
}

/// Of the charts of every release in the folder.
pub fn helm_index(folder: &Path, url: &str) -> Result<String> {
    run(
        &[
            "helm",
            "repo",
            "index",
            &format!("--url={url}"),
            "--",
            text(folder)?,
        ],
        "",
    )?;
    Ok(fs::read_to_string(folder.join("index.yaml"))?)
}

/// As text, so that the comments stay for `helm show values`.
fn replace(values: &mut String, old: &str, new: &str) -> Result<()> {
    ensure!(
        values.contains(old),
        "the chart's values no longer have {old:?}"
    );
    *values = values.replace(old, new);
    Ok(())
}

pub fn text(path: &Path) -> Result<&str> {
    path.to_str()
        .with_context(|| format!("{} is not UTF-8", path.display()))
}
