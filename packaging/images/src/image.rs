//! Packs a program or a folder into an image of one layer.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cloudtaser_protocol::launch::{self, DIRECT_WRAPPER_NAME};
use data_encoding::BASE64;
use serde_json::{Value, json};

use crate::build::{Architecture, Build};
use crate::libraries::shared_libraries;

/// The user of each program's image. Admission relies on its not being root.
const USER: &str = "65532:65532";
const WRAPPER_NAME: &str = "cloudtaser-wrapper";
/// Pods that mount the image run this copy. It has no file capability, which would change the app's environment.
const MOUNTED_WRAPPER_NAME: &str = "wrapper";
const PORT_NAME: &str = "cloudtaser-port";
const NODE_SERVICE_NAME: &str = "cloudtaser-node-service";
const VOLUME_PLUGIN_NAME: &str = "cloudtaser-volume-plugin";
/// Beside the programs, this is a link to the root of the Debian packages that have the volume plugin's tools.
pub const DISK_TOOLS_FOLDER: &str = "disk-tools";
const DISK_TOOLS: [&str; 8] = [
    "blkid",
    "cryptsetup",
    "losetup",
    "mke2fs",
    "mkfs.xfs",
    "resize2fs",
    "rsync",
    "xfs_growfs",
];
const CLI_NAME: &str = "cloudtaser-cli";
const CAP_SETFCAP: u32 = 31;

type Layer = tar::Builder<Vec<u8>>;

/// One platform's image.
#[derive(Clone)]
pub struct Image {
    pub platform: String,
    /// The `config` object of the image's configuration: `Entrypoint`, `Cmd`, `Env`, `User`.
    pub config: Value,
    /// An uncompressed tar archive.
    pub layer: Vec<u8>,
}

impl Image {
    /// An image that holds one program and any shared libraries that it loads. From the same folder, the wrapper's image
    /// also gets the wrapper's build for direct mode, the node service's the wrapper, the Port's the CLI, and the volume
    /// plugin's its tools.
    pub fn of_program(program: &Path, name: &str, build: &Build) -> Result<Self> {
        let mut layer = Layer::new(Vec::new());
        layer.mode(tar::HeaderMode::Deterministic);
        let mut build = build.clone();
        if name == VOLUME_PLUGIN_NAME {
            // One C library has to serve the plugin and its tools.
            build.root = program.with_file_name(DISK_TOOLS_FOLDER);
        }
        let build = &build;
        let mut libraries = shared_libraries(program, build)?;
        if name == WRAPPER_NAME {
            let direct_build = program.with_file_name(DIRECT_WRAPPER_NAME);
            append_wrapper(&mut layer, name, program)?;
            append_wrapper(&mut layer, DIRECT_WRAPPER_NAME, &direct_build)?;
            append_program(&mut layer, MOUNTED_WRAPPER_NAME, program)?;
        } else {
            append_program(&mut layer, name, program)?;
        }
        if name == NODE_SERVICE_NAME {
            append_program(
                &mut layer,
                WRAPPER_NAME,
                &program.with_file_name(WRAPPER_NAME),
            )?;
        }
        if name == PORT_NAME {
            let cli = program.with_file_name(CLI_NAME);
            append_program(&mut layer, CLI_NAME, &cli)?;
            libraries.extend(shared_libraries(&cli, build)?);
            append_public_roots(&mut layer)?;
        }
        if name == VOLUME_PLUGIN_NAME {
            libraries.extend(append_disk_tools(&mut layer, build)?);
        }
        for library in libraries {
            layer.append_file(&library, &mut File::open(build.root.join(&library))?)?;
        }
        Ok(Self {
            platform: build.architecture.platform(),
            // With this PATH, the commands that our programs print work after `kubectl exec`.
            config: json!({ "Entrypoint": [format!("/{name}")], "User": USER, "Env": ["PATH=/"] }),
            layer: layer.into_inner()?,
        })
    }

    pub fn of_folder(root: &Path, config: Value) -> Result<Self> {
        let mut layer = Layer::new(Vec::new());
        layer.follow_symlinks(false);
        layer.append_dir_all(".", root)?;
        Ok(Self {
            platform: host_platform(),
            config,
            layer: layer.into_inner()?,
        })
    }
}

/// The platform of the programs built here, as `os/architecture`.
pub fn host_platform() -> String {
    Architecture::HOST.platform()
}

/// The wrapper's file permits CAP_SETFCAP. The copy step can only use that where admission grants it too, which
/// admission does for a pod whose app may have file capabilities.
fn append_wrapper(layer: &mut Layer, name: &str, program: &Path) -> Result<()> {
    let capabilities = launch::file_capabilities(1 << CAP_SETFCAP);
    // These extensions apply to the next file in the archive.
    layer.append_pax_extensions([("SCHILY.xattr.security.capability", capabilities.as_slice())])?;
    append_program(layer, name, program)
}

fn append_program(layer: &mut Layer, name: &str, program: &Path) -> Result<()> {
    let mut file =
        File::open(program).with_context(|| format!("cannot read {}", program.display()))?;
    layer.append_file(name, &mut file)?;
    Ok(())
}

/// Returns the other files that they need: their libraries, and their packages' licences.
fn append_disk_tools(layer: &mut Layer, build: &Build) -> Result<Vec<PathBuf>> {
    let mut needed = vec![PathBuf::from("etc/mke2fs.conf")];
    for name in DISK_TOOLS {
        let mut places = ["sbin", "usr/sbin", "usr/bin"]
            .into_iter()
            .map(|folder| build.root.join(folder).join(name));
        let tool = places
            .find(|place| place.exists())
            .with_context(|| format!("{} lacks {name}", build.root.display()))?;
        append_program(layer, name, &tool)?;
        needed.extend(shared_libraries(&tool, build)?);
    }
    for package in fs::read_dir(build.root.join("usr/share/doc"))? {
        let licence = Path::new("usr/share/doc")
            .join(package?.file_name())
            .join("copyright");
        if build.root.join(&licence).exists() {
            needed.push(licence);
        }
    }
    Ok(needed)
}

/// For a store with a public certificate.
fn append_public_roots(layer: &mut Layer) -> Result<()> {
    let mut bundle = String::new();
    for root in webpki_root_certs::TLS_SERVER_ROOT_CERTS {
        bundle += "-----BEGIN CERTIFICATE-----\n";
        for line in root.chunks(48) {
            bundle += &format!("{}\n", BASE64.encode(line));
        }
        bundle += "-----END CERTIFICATE-----\n";
    }
    let mut header = tar::Header::new_gnu();
    header.set_mode(0o644);
    header.set_size(bundle.len() as u64);
    Ok(layer.append_data(
        &mut header,
        "etc/ssl/certs/ca-certificates.crt",
        bundle.as_bytes(),
    )?)
}
