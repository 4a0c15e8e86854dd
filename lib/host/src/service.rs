//! The systemd services, and the places that their units in `systemd/` name.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use zeroize::Zeroizing;

/// Where the installer puts a unit. A package's is in one of [`PACKAGED_UNITS`].
pub const LOCAL_UNITS: &str = "/etc/systemd/system";
const PACKAGED_UNITS: [&str; 2] = ["/usr/lib/systemd/system", "/lib/systemd/system"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Service {
    /// Also the name of its program, its user and its package.
    pub name: &'static str,
    pub settings_folder: &'static str,
    /// The key's file in the settings folder, and its name as a credential.
    pub key_name: &'static str,
}

pub const PORT: Service = Service {
    name: "cloudtaser-port",
    settings_folder: "/etc/cloudtaser",
    key_name: "port.key",
};
pub const RELAY: Service = Service {
    name: "cloudtaser-relay",
    settings_folder: "/etc/cloudtaser-relay",
    key_name: "relay.key",
};

impl Service {
    pub fn unit(self) -> String {
        format!("{}.service", self.name)
    }

    pub fn key_file(self) -> PathBuf {
        Path::new(self.settings_folder).join(self.key_name)
    }

    pub fn state_folder(self) -> PathBuf {
        Path::new("/var/lib").join(self.name)
    }

    /// The status file of this program when it runs on the settings in `folder`.
    pub fn status_file(self, folder: &Path) -> PathBuf {
        let is_the_services = folder == Path::new(self.settings_folder);
        if is_the_services {
            Path::new("/run").join(self.name)
        } else {
            folder.to_owned()
        }
        .join("status.json")
    }

    pub fn is_packaged(self) -> bool {
        PACKAGED_UNITS
            .iter()
            .any(|folder| Path::new(folder).join(self.unit()).exists())
    }

    /// Whether systemd runs this host, and has the unit.
    pub fn is_installed(self) -> bool {
        systemd_runs() && (self.is_packaged() || Path::new(LOCAL_UNITS).join(self.unit()).exists())
    }

    /// Such as `restart`, which returns once the service has said that it is ready.
    pub fn control(self, action: &str) -> Result<()> {
        run(&["systemctl", "--quiet", action, &self.unit()], "").map(drop)
    }
}

pub fn systemd_runs() -> bool {
    sd_notify::booted().unwrap_or(false)
}

pub fn reload_units() -> Result<()> {
    run(&["systemctl", "daemon-reload"], "").map(drop)
}

/// Runs a program of the host on a short input, and returns its output. Either may be a key.
pub fn run(words: &[&str], input: &str) -> Result<Zeroizing<String>> {
    let (program, arguments) = words.split_first().context("no command")?;
    let mut command = Command::new(program);
    command
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command
        .spawn()
        .with_context(|| format!("cannot run {program}"))?;
    // A program that fails may end without reading, and its own message says more.
    _ = child
        .stdin
        .take()
        .context("no pipe")?
        .write_all(input.as_bytes());
    let ran = child.wait_with_output()?;
    let complaint = String::from_utf8_lossy(&ran.stderr);
    ensure!(
        ran.status.success(),
        "`{}` ended with {}: {}",
        words.join(" "),
        ran.status,
        complaint.trim()
    );
    Ok(String::from_utf8(ran.stdout)
        .ok()
        .with_context(|| format!("{program} printed no text"))?
        .into())
}
