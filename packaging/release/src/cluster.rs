//! What a cluster takes from a release: the images and the charts.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use cloudtaser_host::program::run;
use cloudtaser_host::stamp::Stamp;
use cloudtaser_images::{Build, DISK_TOOLS_FOLDER, Image, push, write_layout};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Arguments, SOURCE, as_text};

struct Chart {
    name: &'static str,
    /// Under `packaging/`.
    folder: &'static str,
    /// Each image, and the JSON pointer of the value that names it.
    images: &'static [(&'static str, &'static str)],
}

const CHARTS: [Chart; 3] = [
    Chart {
        name: "cloudtaser",
        folder: "chart",
        images: &[
            ("operator", "/operator/image"),
            ("wrapper", "/wrapper/image"),
            ("node-agent", "/ebpf/image"),
            ("node-service", "/node/image"),
            ("s3-proxy", "/s3Proxy/image"),
            ("volume-plugin", "/shield/image"),
        ],
    },
    Chart {
        name: "cloudtaser-port",
        folder: "port-chart",
        images: &[("port", "/image")],
    },
    Chart {
        name: "cloudtaser-relay",
        folder: "relay-chart",
        images: &[("relay", "/image")],
    },
];
const PROGRAMS: [&str; 10] = [
    "cli",
    "node-agent",
    "node-service",
    "operator",
    "port",
    "relay",
    "s3-proxy",
    "volume-plugin",
    "wrapper",
    "wrapper-direct",
];

/// Returns the values that it changed, for the charts inside the CLI.
pub fn write(
    arguments: &Arguments,
    builds: &[Build],
    stamp: &Stamp,
    folder: &Path,
) -> Result<BTreeMap<String, Value>> {
    let work = TempDir::new()?;
    let stamped = builds
        .iter()
        .map(|build| stamped_copy(build, stamp, work.path()))
        .collect::<Result<Vec<_>>>()?;
    let mut changed = BTreeMap::new();
    for chart in CHARTS {
        let copy = work.path().join(chart.name);
        run(
            &[
                "cp",
                "-R",
                &format!("{SOURCE}/packaging/{}", chart.folder),
                as_text(&copy)?,
            ],
            "",
        )?;
        let mut values = fs::read_to_string(copy.join("values.yaml"))?;
        if chart.name == "cloudtaser" {
            let platforms =
                Vec::from_iter(builds.iter().map(|build| build.architecture.platform()));
            replace(
                &mut values,
                "platforms: [linux/amd64]",
                &format!("platforms: [{}]", platforms.join(", ")),
            )?;
            changed.insert("cloudtaser/wrapper/platforms".into(), json!(platforms));
        }
        for (part, pointer) in chart.images {
            let Some((repository, tag)) =
                publish_image(arguments, part, &stamped, &stamp.version, folder)?
            else {
                continue;
            };
            let indent = "  ".repeat(pointer.matches('/').count());
            let placeholder = format!("repository: localhost/cloudtaser/{part}\n{indent}tag: \"\"");
            replace(
                &mut values,
                &placeholder,
                &format!("repository: {repository:?}\n{indent}tag: {tag:?}"),
            )?;
            changed.insert(
                format!("{}{pointer}/repository", chart.name),
                json!(repository),
            );
            changed.insert(format!("{}{pointer}/tag", chart.name), json!(tag));
        }
        fs::write(copy.join("values.yaml"), values)?;
        package_chart(&copy, &stamp.version, folder)?;
    }
    Ok(changed)
}

/// Writes the image's archive. Returns its repository and tag if it was pushed too. The digest in that tag ties the
/// image to the signed chart.
fn publish_image(
    arguments: &Arguments,
    part: &str,
    builds: &[Build],
    version: &str,
    folder: &Path,
) -> Result<Option<(String, String)>> {
    let name = format!("cloudtaser-{part}");
    let images = builds
        .iter()
        .map(|build| Image::of_program(&build.folder.join(&name), &name, build))
        .collect::<Result<Vec<_>>>()?;
    write_oci_archive(&images, &folder.join(format!("{name}.oci.tar")))?;
    let Some(prefix) = &arguments.registry else {
        return Ok(None);
    };
    let repository = format!("{}/{part}", prefix.trim_end_matches('/'));
    let digest = push(
        &images,
        &format!("{repository}:{version}"),
        &arguments.skopeo_options,
    )?;
    Ok(Some((repository, format!("{version}@{digest}"))))
}

fn package_chart(chart: &Path, version: &str, folder: &Path) -> Result<()> {
    let app_version = format!("--app-version={version}");
    let version = format!("--version={version}");
    let destination = format!("--destination={}", as_text(folder)?);
    run(
        &[
            "helm",
            "package",
            as_text(chart)?,
            &version,
            &app_version,
            &destination,
        ],
        "",
    )?;
    Ok(())
}

fn stamped_copy(build: &Build, stamp: &Stamp, work: &Path) -> Result<Build> {
    let folder = work.join(build.architecture.name());
    fs::create_dir(&folder)?;
    std::os::unix::fs::symlink(
        std::path::absolute(build.folder.join(DISK_TOOLS_FOLDER))?,
        folder.join(DISK_TOOLS_FOLDER),
    )?;
    for name in PROGRAMS.map(|part| format!("cloudtaser-{part}")) {
        copy_with_stamp(&build.folder.join(&name), &folder.join(&name), stamp)
            .with_context(|| format!("{name} is not built"))?;
    }
    Ok(Build {
        architecture: build.architecture,
        folder,
        root: build.root.clone(),
    })
}

fn copy_with_stamp(program: &Path, copy: &Path, stamp: &Stamp) -> Result<()> {
    let mut content = fs::read(program)?;
    stamp.append_to(&mut content)?;
    fs::write(copy, content)?;
    Ok(fs::set_permissions(
        copy,
        fs::metadata(program)?.permissions(),
    )?)
}

fn write_oci_archive(images: &[Image], file: &Path) -> Result<()> {
    let work = TempDir::new()?;
    let layout = work.path().join("layout");
    write_layout(images, &layout)?;
    let mut archive = tar::Builder::new(File::create(file)?);
    archive.mode(tar::HeaderMode::Deterministic);
    archive.append_dir_all(".", layout)?;
    Ok(archive.finish()?)
}

/// Returns the Helm index of the charts of every release in the folder.
pub fn helm_index(folder: &Path, url: &str) -> Result<String> {
    run(
        &[
            "helm",
            "repo",
            "index",
            &format!("--url={url}"),
            "--",
            as_text(folder)?,
        ],
        "",
    )?;
    Ok(fs::read_to_string(folder.join("index.yaml"))?)
}

/// Edits the values as text, so that the comments stay for `helm show values`.
fn replace(values: &mut String, old: &str, new: &str) -> Result<()> {
    ensure!(
        values.contains(old),
        "the chart's values no longer have {old:?}"
    );
    *values = values.replace(old, new);
    Ok(())
}
