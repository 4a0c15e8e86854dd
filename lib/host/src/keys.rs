//! A daemon's private key. It rests in a file that only root reads, or encrypted in `<file>.cred`, and systemd hands
//! it to the service as a credential.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result, ensure};
use cloudtaser_protocol::SecretKey;

use crate::service::{self, LOCAL_UNITS, PORT, RELAY, Service};
use crate::{files, note, say};

/// What a unit's `SetCredential=` supplies while there is no key to load.
const NO_KEY: &str = "absent";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the private key as PEM, for a backup
    Export,
    /// Take the private key from a backup on standard input
    Import {
        /// Give up the key that is here, and whatever trusts only that one
        #[arg(long)]
        replace: bool,
    },
    /// Make the service's key if it has none, and encrypt it where this host can. Installing does this
    Protect,
}

impl Command {
    pub fn run(self, service: Service, path: &Path) -> Result<()> {
        let is_the_services = path == service.key_file();
        match self {
            Self::Export => {
                return writeln!(io::stdout(), "{}", read(path)?.to_pem()?.trim_end())
                    .context("cannot print the key");
            }
            Self::Import { replace } => import(path, replace)?,
            Self::Protect => ensure!(
                is_the_services,
                "the unit only loads {}",
                service.key_file().display()
            ),
        }
        if is_the_services && service.is_installed() {
            protect(service)?;
        }
        let key = ensure(path)?.public();
        if encrypted(path).exists() {
            say!(
                "The key is {key}. It rests encrypted in {}.",
                encrypted(path).display()
            );
        } else {
            say!(
                "The key is {key}. It rests unencrypted in {}, for its owner alone.",
                path.display()
            );
        }
        Ok(())
    }
}

pub fn read(path: &Path) -> Result<SecretKey> {
    let text = if let Some((service, credential)) = credential_for(path) {
        let text = files::read_text(&credential)?;
        ensure!(
            *text != NO_KEY,
            "systemd could load no key from {}. Restore it with `{name} key import`, or make one with `{name} key protect`",
            service.settings_folder,
            name = service.name
        );
        text
    } else if !files::exists(path)? && encrypted(path).exists() {
        decrypt(path, &files::read_text(&encrypted(path))?)?
    } else {
        files::read_text(path)?
    };
    SecretKey::from_pem(&text).with_context(|| format!("cannot use {}", path.display()))
}

pub fn exists(path: &Path) -> Result<bool> {
    Ok(files::exists(path)? || encrypted(path).exists() || credential_for(path).is_some())
}

/// Reads the key, making one first if there is none.
pub fn ensure(path: &Path) -> Result<SecretKey> {
    if !exists(path)? {
        files::create_private(path, &SecretKey::generate().to_pem()?)?;
    }
    read(path)
}

/// Gives the service a key, and tells its unit which form that has. It holds from the service's next start.
pub fn protect(service: Service) -> Result<SecretKey> {
    let plain = service.key_file();
    let key = ensure(&plain)?;
    // Each step leaves a form that the unit can load, and the plain file goes last.
    let sealed = plain.exists().then(|| encrypt(service, &key));
    if let Some(Err(_)) = sealed {
        files::remove(&drop_in(service))?;
        service::reload_units()?;
        return files::remove(&encrypted(&plain)).map(|()| key);
    }
    if let Some(Ok(sealed)) = sealed {
        files::replace(&encrypted(&plain), &sealed, 0o600)?;
    }
    let settings = format!(
        "# Written by `{} key protect`.\n[Service]\nLoadCredential=\nLoadCredentialEncrypted={}:{}\n",
        service.name,
        service.key_name,
        encrypted(&plain).display()
    );
    if !files::read_text(&drop_in(service)).is_ok_and(|saved| *saved == settings) {
        files::write_public(&drop_in(service), &settings)?;
        service::reload_units()?;
    }
    files::remove(&plain).map(|()| key)
}

/// The addition to the unit that loads the encrypted form.
pub fn drop_in(service: Service) -> PathBuf {
    Path::new(LOCAL_UNITS).join(format!("{}.d/key.conf", service.unit()))
}

fn import(path: &Path, replace: bool) -> Result<()> {
    let key =
        SecretKey::from_pem(&files::read_all(io::stdin()).context("cannot read standard input")?)?;
    let is_new = exists(path)? && !read(path).is_ok_and(|present| present.public() == key.public());
    ensure!(
        replace || !is_new,
        "another key is here, and nothing was changed. To give that one up, pass --replace"
    );
    files::replace(path, key.to_pem()?, 0o600)?;
    files::remove(&encrypted(path))?;
    note!("A daemon that is running uses it from its next start.");
    Ok(())
}

fn credential_for(path: &Path) -> Option<(Service, PathBuf)> {
    let service = [PORT, RELAY]
        .into_iter()
        .find(|service| service.key_file() == path)?;
    let credential = Path::new(&env::var_os("CREDENTIALS_DIRECTORY")?).join(service.key_name);
    credential.exists().then_some((service, credential))
}

fn encrypted(path: &Path) -> PathBuf {
    path.with_added_extension("cred")
}

/// Fails before systemd 250. With a TPM it binds to no PCR, since a firmware update would then lock the key away.
fn encrypt(service: Service, key: &SecretKey) -> Result<String> {
    let (path, pem) = (service.key_file(), key.to_pem()?);
    let sealed = service::run(
        &[
            "systemd-creds",
            "encrypt",
            &name_option(&path),
            "--tpm2-pcrs=",
            "-",
            "-",
        ],
        &pem,
    )?;
    ensure!(decrypt(&path, &sealed)? == pem, "it does not decrypt again");
    // What root's shell can open, a sandboxed unit may not: some versions of systemd hide the TPM from it.
    let trial = tempfile::NamedTempFile::new_in(service.settings_folder)?;
    std::fs::write(&trial, &sealed)?;
    let load = format!(
        "-pLoadCredentialEncrypted={}:{}",
        service.key_name,
        trial.path().display()
    );
    service::run(
        &[
            "systemd-run",
            "--quiet",
            "--collect",
            "-pType=oneshot",
            "-pPrivateDevices=yes",
            &load,
            "true",
        ],
        "",
    )?;
    Ok(sealed.to_string())
}

fn decrypt(path: &Path, sealed: &str) -> Result<zeroize::Zeroizing<String>> {
    service::run(&["systemd-creds", "decrypt", &name_option(path), "-", "-"], sealed).with_context(|| {
        format!(
            "cannot decrypt {}, which only root on the host that made it can. `key import --replace` restores a backup",
            encrypted(path).display()
        )
    })
}

fn name_option(path: &Path) -> String {
    format!("--name={}", path.file_name().unwrap_or_default().display())
}
