//! The program behind `scripts/release`.
//!
//! ```text
//! install-port.sh  install-relay.sh  release-key.pem  index.yaml  manifest.txt  manifest.txt.sig
//! 1.2.3/           programs, debs, images, the charts, the SBOM, and a manifest of its own
//! ```

mod cluster;
mod deb;
mod man_pages;
mod manifest;
mod sbom;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use cloudtaser_host::stamp::Stamp;
use cloudtaser_host::{files, keys, note, say};
use cloudtaser_images::Build;
use cloudtaser_install::{Part, Script, Version};
use cloudtaser_protocol::text::{shell_word, trim};
use cloudtaser_protocol::{PublicKey, SecretKey};
use tempfile::TempDir;

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// Writes a signed release into a folder that any static web server can host. Earlier releases there stay.
#[derive(Parser)]
#[command(
    override_usage = "scripts/release --key FILE --url URL [OPTIONS] DIR [-- SKOPEO_OPTION...]"
)]
struct Arguments {
    /// The signing key: Ed25519 as PEM, from `openssl genpkey -algorithm ed25519`
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// The public key that will sign later releases. Hosts trust it once they have this one
    #[arg(long, value_name = "FILE")]
    next_key: Option<PathBuf>,
    /// Where DIR will be served
    #[arg(long)]
    url: String,
    #[arg(long, default_value = env!("CARGO_PKG_VERSION"), value_name = "X.Y.Z")]
    version: Version,
    /// Also push the images there, and make them the chart's defaults
    #[arg(long, value_name = "REGISTRY/PREFIX")]
    registry: Option<String>,
    /// Only for this machine's architecture. Otherwise an x86-64 machine also builds for arm64, which takes Debian
    #[arg(long)]
    native_only: bool,
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// For `skopeo copy`, such as --dest-cert-dir DIR
    #[arg(last = true, value_name = "SKOPEO_OPTION")]
    skopeo_options: Vec<String>,
    /// The folder of the built programs. Without it, the other arguments are only checked
    #[arg(long, hide = true)]
    programs: Option<PathBuf>,
    #[arg(long, hide = true, conflicts_with = "native_only")]
    arm64_programs: Option<PathBuf>,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    cloudtaser_host::daemon::main("scripts/release", async {
        let (key, stamp) = check(&arguments)?;
        match &arguments.programs {
            Some(programs) => write(&arguments, programs, &key, &stamp),
            None => Ok(()),
        }
    })
}

fn check(arguments: &Arguments) -> Result<(SecretKey, Stamp)> {
    let Arguments {
        key,
        next_key,
        url,
        version,
        folder,
        ..
    } = arguments;
    let key = keys::read(key)?;
    let url = trim(url).trim_end_matches('/');
    let is_plain = !url.contains(|c: char| c.is_whitespace() || c.is_control() || "?#".contains(c));
    ensure!(
        is_plain && (url.starts_with("https://") || url.starts_with("http://")),
        "--url takes a URL with no blank, query or fragment, such as https://releases.example.eu/cloudtaser"
    );
    let mut keys = vec![key.public()];
    if let Some(file) = next_key {
        keys.extend(
            PublicKey::all_from_pem(&files::read_text(file)?)
                .with_context(|| file.display().to_string())?,
        );
    }
    if let Some(newest) = manifest::newest_in(folder)? {
        ensure!(
            *version > newest,
            "{} already has {newest}, and a published release never changes. Pass a higher --version",
            folder.display()
        );
    }
    let stamp = Stamp {
        version: version.to_string(),
        url: url.into(),
        keys,
        chart_values: Default::default(),
    };
    // A stamp that is too large fails here, before the long build.
    stamp.append_to(&mut Vec::new())?;
    Ok((key, stamp))
}

fn write(arguments: &Arguments, programs: &Path, key: &SecretKey, stamp: &Stamp) -> Result<()> {
    let folder = &arguments.folder;
    let version = &stamp.version;
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let staged = TempDir::with_prefix_in(".staged-", folder)?;
    let mut builds = vec![Build::native(programs)];
    builds.extend(arguments.arm64_programs.as_deref().map(Build::cross_arm64));
    let stamp = &Stamp {
        chart_values: cluster::write(arguments, &builds, stamp, staged.path())?,
        ..stamp.clone()
    };
    for package in deb::packages(programs)? {
        for Build {
            architecture,
            folder,
            ..
        } in &builds
        {
            let name = package.name;
            let mut program =
                fs::read(folder.join(name)).with_context(|| format!("{name} is not built"))?;
            stamp.append_to(&mut program)?;
            fs::write(
                staged
                    .path()
                    .join(format!("{name}-linux-{}", architecture.machine())),
                &program,
            )?;
            package.write(&program, *architecture, stamp, staged.path())?;
        }
    }
    fs::write(staged.path().join("sbom.cdx.json"), sbom::render(version)?)?;
    make_public(staged.path())?;

    // A version's folder that no manifest names is from a run that was interrupted.
    let own = folder.join(version);
    files::remove(&own)?;
    fs::rename(staged.keep(), &own)?;
    let mut listed = Vec::new();
    for entry in fs::read_dir(&own)? {
        listed.push(format!("{version}/{}", entry?.file_name().display()));
    }
    manifest::write(key, version, folder, &listed, &own)?;

    let pems: String = stamp
        .keys
        .iter()
        .map(|key| key.to_pem())
        .collect::<Result<_, _>>()?;
    let script = |part| Script::plain(part, &stamp.url, &stamp.keys);
    for (name, content) in [
        ("install-port.sh", script(Part::Port)?),
        ("install-relay.sh", script(Part::Relay)?),
        ("release-key.pem", pems),
        ("index.yaml", cluster::helm_index(folder, &stamp.url)?),
    ] {
        files::write_public(&folder.join(name), &content)?;
        listed.push(name.into());
    }
    manifest::write(key, version, folder, &listed, folder)?;

    if stamp.url.starts_with("http://") {
        note!(
            "Over http://, anyone on the way can replace the installer and the keys in it. Serve it over HTTPS."
        );
    }
    say!(
        "Wrote {version} to {}. Once that is served, on an EU host:",
        folder.display()
    );
    say!(
        "  curl -fsSL {} | sudo sh",
        shell_word(&format!("{}/install-port.sh", stamp.url))
    );
    Ok(())
}

/// The version of this machine's C library.
fn own_glibc() -> Result<String> {
    Ok(
        cloudtaser_host::program::run(&["getconf", "GNU_LIBC_VERSION"], "")?
            .trim_start_matches("glibc")
            .trim()
            .into(),
    )
}

fn as_text(path: &Path) -> Result<&str> {
    path.to_str()
        .with_context(|| format!("{} is not UTF-8", path.display()))
}

/// A web server reads these as another user.
fn make_public(folder: &Path) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let is_program = path
            .file_name()
            .is_some_and(|name| name.to_string_lossy().contains("-linux-"));
        fs::set_permissions(
            path,
            Permissions::from_mode(if is_program { 0o755 } else { 0o644 }),
        )?;
    }
    Ok(fs::set_permissions(folder, Permissions::from_mode(0o755))?)
}
