//! `source install`, and the step that its script hands back to a verified CLI.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cloudtaser_host::{files, stamp};
use cloudtaser_install::{Change, Installation, Part, Script, Version};
use cloudtaser_port_config::{DEFAULT_PATH, is_service_config};
use cloudtaser_protocol::PublicKey;
use cloudtaser_protocol::text::trim;
use tokio::signal::unix::{SignalKind, signal};

use super::host::Host;
use super::write_chart;

const FROM_SOURCE: &str = "this program was built from source, and knows no release. Pass --release-url URL and --release-key PEM_FILE";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Kind {
    /// A systemd service
    Linux,
    /// A Helm chart
    Kubernetes,
}

#[derive(clap::Args)]
pub struct Arguments {
    part: Part,
    /// [default: kubernetes for a Port, unless an option for a host is given. Otherwise linux]
    #[arg(long = "type", value_name = "TYPE")]
    kind: Option<Kind>,
    /// For kubernetes: a new folder for the chart [default: the chart's name]
    #[arg(long, short, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Print the script or, with helm, the chart's objects. Nothing is run or written
    #[arg(long)]
    dry_run: bool,
    /// Where the release is. A folder needs no network [default: this program's own release]
    #[arg(long, value_name = "URL|FOLDER")]
    release_url: Option<String>,
    /// Its publisher's public key. It can be given more than once [default: this program's own publisher]
    #[arg(long, value_name = "PEM_FILE")]
    release_key: Vec<PathBuf>,
    /// A release other than the newest
    #[arg(long, value_name = "X.Y.Z")]
    version: Option<Version>,
    /// Accept a release older than the installed one
    #[arg(long)]
    allow_downgrade: bool,
    #[command(flatten)]
    change: Change,
}

#[derive(clap::Args)]
pub struct ApplyArguments {
    part: Part,
    /// Where the release came from
    #[arg(long)]
    release_url: String,
    #[command(flatten)]
    change: Change,
}

pub fn run(host: &Host, arguments: Arguments) -> Result<()> {
    let Arguments {
        part,
        kind,
        output,
        dry_run,
        release_url,
        release_key,
        version,
        allow_downgrade,
        change,
    } = arguments;
    let has_host_options = release_url.is_some()
        || !release_key.is_empty()
        || version.is_some()
        || allow_downgrade
        || change.is_any();
    let usual_kind = if part == Part::Port && !has_host_options {
        Kind::Kubernetes
    } else {
        Kind::Linux
    };
    if kind.unwrap_or(usual_kind) == Kind::Kubernetes {
        ensure!(
            !has_host_options,
            "those options are for --type=linux. A chart has this program's own version, and takes Helm's values"
        );
        return write_chart::run(host, part, output, dry_run);
    }
    ensure!(output.is_none(), "--output is for --type=kubernetes");
    ensure!(
        dry_run || part == Part::Relay || is_service_config(&host.config),
        "this only handles the Port whose settings are {DEFAULT_PATH}. Leave out --config and CLOUDTASER_PORT_CONFIG"
    );
    let url = release_location(release_url)?;
    let keys = release_keys(&release_key)?;
    let script = Script {
        part,
        url: &url,
        keys: &keys,
        version,
        allow_downgrade,
        change: &change,
    }
    .render()?;
    if dry_run {
        return io::stdout()
            .write_all(script.as_bytes())
            .context("cannot print the script");
    }
    // The shell replaces this process, so `exec` returns only if it fails.
    let error = Command::new("/bin/sh").args(["-c", &script]).exec();
    Err(error).context("cannot run /bin/sh")
}

/// The script has verified this program and the one beside it.
pub fn apply(arguments: ApplyArguments) -> Result<()> {
    let ApplyArguments {
        part,
        release_url,
        change,
    } = arguments;
    change.check_for(part)?;
    let installation = Installation::open(part)?;
    // From here, a lost terminal or a Ctrl-C must not leave the host between two releases.
    let _ignored_signals = [
        signal(SignalKind::hangup())?,
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
    ];
    if change.remove || change.purge {
        return installation.remove(change.purge);
    }
    let mut stamp = stamp::own()
        .context("this program is not from a release. Use `source install`")?
        .clone();
    // A host that installed from a mirror upgrades from there. A folder is likely to be gone by then.
    if release_url.starts_with("http") {
        stamp.url = release_url;
    }
    let this_program = std::env::current_exe()?;
    installation.install(files::folder_of(&this_program), &stamp, &change)
}

/// A URL, or a folder's absolute path.
fn release_location(given: Option<String>) -> Result<String> {
    let location = match given {
        Some(location) => location,
        None => stamp::own().context(FROM_SOURCE)?.url.clone(),
    };
    let location = trim(&location);
    let is_url = ["https://", "http://", "file:///"]
        .iter()
        .any(|scheme| location.starts_with(scheme));
    if is_url {
        return Ok(location.into());
    }
    ensure!(
        location.starts_with('/') || Path::new(location).is_dir(),
        "--release-url takes an https:// URL or a folder"
    );
    // The script may be run from any folder.
    let folder = std::path::absolute(location)?;
    Ok(folder
        .to_str()
        .context("the folder's name is not UTF-8")?
        .into())
}

fn release_keys(pem_files: &[PathBuf]) -> Result<Vec<PublicKey>> {
    if pem_files.is_empty() {
        return Ok(stamp::own().context(FROM_SOURCE)?.keys.clone());
    }
    let mut keys = Vec::new();
    for file in pem_files {
        let pem = files::read_text(file)?;
        keys.extend(
            PublicKey::all_from_pem(&pem)
                .with_context(|| format!("cannot use {}", file.display()))?,
        );
    }
    Ok(keys)
}
