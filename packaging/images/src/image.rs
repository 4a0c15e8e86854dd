//! Packs a program or a folder into an image of one layer.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use cloudtaser_protocol::launch::{self, DIRECT_WRAPPER_NAME};
use data_encoding::BASE64;
use serde_json::{Value, json};

use crate::build::{Architecture, Build};
use crate::libraries::shared_libraries;

/// The user of each program's image. Admission relies on its not being root.
const USER: &str = "65532:65532";
const WRAPPER_NAME: &str = "cloudtaser-wrapper";
const PORT_NAME: &str = "cloudtaser-port";
const NODE_SERVICE_NAME: &str = "cloudtaser-node-service";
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
    /// also gets the wrapper's build for direct mode, the node service's the wrapper, and the Port's the CLI.
    pub fn of_program(program: &Path, name: &str, build: &Build) -> Result<Self> {
        let mut layer = Layer::new(Vec::new());
        layer.mode(tar::HeaderMode::Deterministic);
        let mut libraries = shared_libraries(program, build)?;
        if name == WRAPPER_NAME {
            let direct_build = program.with_file_name(DIRECT_WRAPPER_NAME);
            append_wrapper(&mut layer, name, program)?;
            append_wrapper(&mut layer, DIRECT_WRAPPER_NAME, &direct_build)?;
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
