//! Real image registries on the node, under a private CA.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cloudtaser_images::Image;
use serde_json::{Value, json};

use super::DNS_ADDRESS;
use crate::certificates::Authority;
use crate::process::{Daemon, build_folder, image_root, product_folder, static_wrapper};
use crate::shell::Shell;

/// Open to all. It also stands in for Docker Hub.
pub const OPEN: &str = "registry.lab";
/// Asks for [`CREDENTIALS`].
pub const PRIVATE: &str = "private.lab";
/// Has the images of [`PRIVATE`], and asks for a bearer token as Docker Hub and the clouds' registries do.
pub const WITH_TOKENS: &str = "tokens.lab";
pub const CREDENTIALS: &str = "lab:lab-password";
const PASSWORD_FILE: &str = "lab:$2y$04$hPhs8k0eUbEmvdyDhBm36e5skUTxhuLCM2qpoPg.7fS5qdPHaWQeC";

pub const BUSYBOX: &str = "lab/busybox:1";
pub const PAUSE: &str = "lab/pause:1";

pub struct Registries {
    pub(super) shell: Shell,
    _daemons: Vec<Daemon>,
}

impl Registries {
    pub fn start(folder: &Path) -> Result<Self> {
        let shell = Shell::new("registry", folder)?.with("SSL_CERT_FILE", folder.join("ca.pem"));
        let authority = Authority::new()?;
        let identity = authority.issue(&[OPEN, PRIVATE, WITH_TOKENS].map(String::from))?;
        for (name, content) in [
            ("ca.pem", &authority.pem()),
            ("tls.pem", &identity.certificate),
            ("tls.key", &identity.key),
        ] {
            fs::write(folder.join(name), content)?;
        }
        fs::write(folder.join("passwords"), PASSWORD_FILE)?;
        let kinds = [
            (OPEN, "open", json!({})),
            (
                PRIVATE,
                "private",
                json!({ "htpasswd": { "realm": "lab", "path": "passwords" } }),
            ),
            (
                WITH_TOKENS,
                "private",
                json!({ "silly": { "realm": token_service(&shell)?, "service": WITH_TOKENS } }),
            ),
        ];
        let (mut hosts, mut daemons) = (String::from("127.0.0.1 localhost node1\n"), Vec::new());
        for ((name, storage, auth), number) in kinds.into_iter().zip(1..) {
            let address = format!("10.93.0.{number}");
            shell.run(&format!("ip address add {address}/32 dev lo"))?;
            hosts += &format!("{address} {name}\n");
            let http = json!({ "addr": format!("{address}:443"), "tls": { "certificate": "tls.pem", "key": "tls.key" } });
            let settings = json!({ "version": "0.1", "storage": { "filesystem": { "rootdirectory": storage } }, "http": http, "auth": auth });
            fs::write(folder.join(name), settings.to_string())?;
            daemons.push(shell.daemon(name, &["docker-registry", "serve", name])?);
        }
        fs::write(folder.join("hosts"), hosts)?;
        fs::write(
            folder.join("resolv.conf"),
            format!("nameserver {DNS_ADDRESS}\n"),
        )?;
        shell.run("mount --bind hosts /etc/hosts && mount --bind resolv.conf /etc/resolv.conf")?;
        daemons
            .iter()
            .try_for_each(|daemon| daemon.wait_for_log("listening on", 1))?;

        push(
            &shell,
            &[busybox(json!({ "Cmd": ["sh"] }))?],
            &format!("{OPEN}/{BUSYBOX}"),
        )?;
        push(
            &shell,
            &[busybox(json!({ "Cmd": ["sleep", "inf"] }))?],
            &format!("{OPEN}/{PAUSE}"),
        )?;
        Ok(Self {
            shell,
            _daemons: daemons,
        })
    }

    pub fn ca_file(&self) -> PathBuf {
        self.shell.folder.join("ca.pem")
    }
}

/// Pushes our own images with the program behind `scripts/images`, and returns the values that it prints. `shell`
/// must be inside the lab.
pub fn publish_product(shell: &Shell, with_agent: bool, options: &str) -> Result<Value> {
    let shell = shell
        // Not from the PATH, where an older release's lab has its own.
        .with("IMAGES", build_folder()?.join("cloudtaser-images"))
        .with("BUILT", product_folder()?)
        .with("WRAPPER", static_wrapper()?);
    let (for_the_guest, disk_tools) = match image_root("disk-tools") {
        Ok(tools) if with_agent => ("node-agent volume-plugin", tools),
        _ if with_agent => ("node-agent", PathBuf::new()),
        _ => ("", PathBuf::new()),
    };
    let printed = shell.with("FOR_THE_GUEST", for_the_guest).with("DISK_TOOLS", disk_tools).run(&format!(
        r#"set -e
        mkdir programs && cp "$WRAPPER" "$WRAPPER-direct" programs
        for part in operator node-service s3-proxy $FOR_THE_GUEST; do strip -o programs/cloudtaser-$part "$BUILT/cloudtaser-$part"; done
        [ -z "$DISK_TOOLS" ] || ln -s "$DISK_TOOLS" programs/disk-tools
        "$IMAGES" --programs programs {options} {OPEN}/cloudtaser
        rm -r programs"#
    ))?;
    Ok(serde_json::from_str(&printed)?)
}

/// A token service is a URL that checks a password and returns JSON. A blob in the private registry does just that.
fn token_service(shell: &Shell) -> Result<String> {
    let hash = shell.run(
        r#"set -e
        echo '{"token": "issued"}' > token && hash=$(sha256sum token | cut -c1-64) && root=private/docker/registry/v2
        install -D token "$root/blobs/sha256/$(echo "$hash" | cut -c1-2)/$hash/data"
        mkdir -p "$root/repositories/token/_layers/sha256/$hash"
        printf sha256:%s "$hash" | tee "$root/repositories/token/_layers/sha256/$hash/link""#,
    )?;
    Ok(format!("https://{PRIVATE}/v2/token/blobs/{hash}"))
}

/// An image of Debian's packages, with busybox's commands in /bin.
pub fn from_packages(name: &str, prepare: &str, mut config: Value) -> Result<Image> {
    let folder = tempfile::tempdir()?;
    Shell::new("image", folder.path())?.with("ROOT", image_root(name)?).run(&format!(
        r#"set -e
        cp -a "$ROOT" root && cd root && rm -rf usr/share/doc usr/share/locale usr/lib/postgresql/*/lib/bitcode
        mkdir -p bin etc && mkdir -m 1777 tmp
        [ -e bin/busybox ] || cp usr/bin/busybox bin/
        for command in $(bin/busybox --list); do [ -e "bin/$command" ] || ln -s busybox "bin/$command"; done
        {prepare}"#
    ))?;
    config
        .as_object_mut()
        .context("no object")?
        .entry("Env")
        .or_insert(json!(["PATH=/bin"]));
    Image::of_folder(&folder.path().join("root"), config)
}

pub fn busybox(config: Value) -> Result<Image> {
    from_packages("busybox", "", config)
}

/// From `shell`, which must be inside the lab.
pub fn push(shell: &Shell, images: &[Image], name: &str) -> Result<()> {
    let layout = tempfile::tempdir_in(&shell.folder)?;
    cloudtaser_images::write_layout(images, layout.path())?;
    let copy = format!(
        "skopeo --insecure-policy copy --all --dest-creds {CREDENTIALS} oci:{} docker://{name}",
        layout.path().display()
    );
    shell.run(&copy).map(drop)
}
