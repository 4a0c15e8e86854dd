//! One service's files on a host.
//!
//! ```text
//! /opt/cloudtaser-port/current -> 1.2.3-Ab12Cd/{bin/, install.sh, unit, version}
//! /usr/local/bin/cloudtaser-port -> /opt/cloudtaser-port/current/bin/cloudtaser-port
//! ```
//!
//! A release is written whole beside the running one, and one rename switches between them.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cloudtaser_host::service::{self, LOCAL_UNITS, Service};
use cloudtaser_host::stamp::Stamp;
use cloudtaser_host::{files, keys, say};
use cloudtaser_port_config::PortConfig;
use rustix::fs::Mode;

use crate::{Part, Script};

const CLI: &str = "cloudtaser-cli";
const LINKS: &str = "/usr/local/bin";
/// RHEL's sudo searches only here.
const SYSTEM_LINKS: &str = "/usr/bin";

pub struct Installation {
    pub(crate) part: Part,
    pub(crate) service: Service,
    folder: PathBuf,
    _only_installer: File,
}

impl Installation {
    pub fn open(part: Part) -> Result<Self> {
        let service = part.service();
        ensure!(
            !service.is_packaged(),
            "{} came from a package here. Use apt, and nothing was changed",
            service.name
        );
        let lock = File::create("/run/cloudtaser-install.lock").context("installing needs root")?;
        lock.try_lock()
            .ok()
            .context("another installer is running. Wait for it, and try again")?;
        // The service's user must be able to read what root makes, whatever root's own mask is.
        rustix::process::umask(Mode::from_raw_mode(0o022));
        let host = Self {
            part,
            service,
            folder: Path::new("/opt").join(service.name),
            _only_installer: lock,
        };
        ensure!(
            host.current().is_some() || fs::symlink_metadata(host.unit_file()).is_err(),
            "{} is not the installer's, and nothing was changed. Move it away first",
            host.unit_file().display()
        );
        Ok(host)
    }

    pub fn remove(&self, purge: bool) -> Result<()> {
        let name = self.service.name;
        self.remove_programs()?;
        if !purge {
            say!(
                "Removed {name}. Its key and settings stay in {}.",
                self.service.settings_folder
            );
            return Ok(());
        }
        let log = (self.part == Part::Port).then(audit_file);
        files::remove(files::folder_of(&keys::drop_in(self.service)))?;
        for folder in [
            self.service.state_folder(),
            self.service.settings_folder.into(),
        ] {
            remove_all_but_log(&folder, log.as_deref())?;
        }
        say!("Removed {name}, with its key and settings.");
        if let Some(log) = log {
            say!(
                "The audit log stays in {}. Delete it yourself once you need not keep it.",
                files::folder_of(&log).display()
            );
        }
        Ok(())
    }

    pub(crate) fn remove_programs(&self) -> Result<()> {
        if self.unit_file().exists() {
            self.service.control("stop")?;
            self.service.control("disable")?;
            files::remove(&self.unit_file())?;
            service::reload_units()?;
            // It only fails if there is no failure to forget.
            _ = self.service.control("reset-failed");
        }
        for link in [LINKS, SYSTEM_LINKS]
            .into_iter()
            .flat_map(|folder| self.links_in(folder))
        {
            if fs::read_link(&link).is_ok_and(|target| target.starts_with(&self.folder)) {
                files::remove(&link)?;
            }
        }
        files::remove(&self.folder)
    }

    /// The folder of the installed release.
    pub(crate) fn current(&self) -> Option<PathBuf> {
        fs::read_link(self.folder.join("current"))
            .ok()
            .map(|name| self.folder.join(name))
    }

    /// Copies the verified programs into a new release folder, which nothing uses yet.
    pub(crate) fn stage(&self, verified: &Path, stamp: &Stamp) -> Result<PathBuf> {
        fs::create_dir_all(&self.folder)?;
        let release =
            tempfile::TempDir::with_prefix_in(format!("{}-", stamp.version), &self.folder)?;
        let bin = release.path().join("bin");
        fs::set_permissions(release.path(), Permissions::from_mode(0o755))?;
        fs::create_dir(&bin)?;
        for program in [self.service.name, CLI] {
            fs::copy(verified.join(program), bin.join(program))?;
            File::open(bin.join(program))?.sync_all()?;
        }
        File::open(&bin)?.sync_all()?;
        let unit = self.part.unit().replace(
            "=/usr/bin/",
            &format!("={}/current/bin/", self.folder.display()),
        );
        let script = Script::plain(self.part, &stamp.url, &stamp.keys)?;
        for (name, content) in [
            ("unit", &unit),
            ("install.sh", &script),
            ("version", &stamp.version),
        ] {
            files::write_public(&release.path().join(name), content)?;
        }
        Ok(release.keep())
    }

    /// The user, the settings folder and the key. Any that exist are kept.
    pub(crate) fn provide_for_service(&self) -> Result<()> {
        service::run(&["systemd-sysusers", "-"], self.part.sysusers())?;
        let settings = Path::new(self.service.settings_folder);
        fs::create_dir_all(if self.part == Part::Relay {
            settings.join("tenants")
        } else {
            settings.into()
        })?;
        keys::protect(self.service).map(drop)
    }

    pub(crate) fn switch_to(&self, release: &Path) -> Result<()> {
        let current = self.folder.join("current");
        replace_link(release.strip_prefix(&self.folder)?, &current)?;
        files::write_public(
            &self.unit_file(),
            &fs::read_to_string(release.join("unit"))?,
        )?;
        service::reload_units()?;
        self.service.control("restart")
    }

    /// Puts the commands on the PATH, starts the service at each boot, and deletes every other release.
    pub(crate) fn settle_on(&self, release: &Path) -> Result<()> {
        let sudoers = fs::read_to_string("/etc/sudoers").unwrap_or_default();
        let is_searched = !sudoers.lines().any(|it| {
            it.starts_with("Defaults") && it.contains("secure_path") && !it.contains(LINKS)
        });
        let for_sudo = self
            .links_in(SYSTEM_LINKS)
            .filter(|link| !is_searched && !link.exists());
        for link in self.links_in(LINKS).chain(for_sudo) {
            replace_link(
                &self
                    .folder
                    .join("current/bin")
                    .join(link.file_name().unwrap_or_default()),
                &link,
            )?;
        }
        self.service.control("enable")?;
        for entry in fs::read_dir(&self.folder)? {
            let path = entry?.path();
            if path != release && !path.ends_with("current") {
                files::remove(&path)?;
            }
        }
        Ok(())
    }

    fn links_in(&self, folder: &'static str) -> impl Iterator<Item = PathBuf> {
        let commands = [
            Some(self.service.name),
            (self.part == Part::Port).then_some(CLI),
        ];
        commands
            .into_iter()
            .flatten()
            .map(move |name| Path::new(folder).join(name))
    }

    fn unit_file(&self) -> PathBuf {
        Path::new(LOCAL_UNITS).join(self.service.unit())
    }
}

/// Where the settings cannot be read, the default.
fn audit_file() -> PathBuf {
    let config = PortConfig::load(Path::new(cloudtaser_port_config::DEFAULT_PATH));
    config.map_or_else(
        |_| cloudtaser_port_config::default_audit_file(),
        |config| config.audit().path,
    )
}

/// The settings may have put the audit log inside the folder.
fn remove_all_but_log(folder: &Path, log: Option<&Path>) -> Result<()> {
    let Some(log) = log.filter(|log| log.starts_with(folder) && folder.is_dir()) else {
        return files::remove(folder);
    };
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if !log.starts_with(&path) && !cloudtaser_audit::Files::owns(log, &path) {
            files::remove(&path)?;
        }
    }
    Ok(())
}

fn replace_link(target: &Path, link: &Path) -> Result<()> {
    let next = link.with_added_extension("new");
    files::remove(&next)?;
    let replace = || {
        fs::create_dir_all(files::folder_of(link))?;
        symlink(target, &next)?;
        fs::rename(&next, link)?;
        files::sync_folder_of(link)
    };
    replace().with_context(|| format!("cannot make the link {}", link.display()))
}
