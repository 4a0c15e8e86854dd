//! LUKS2, through the stock `cryptsetup`. It only ever takes its parameters from a header in memory.
//!
//! The volume key is a Transit data key, and its base64 is the passphrase of slot 0. So the EU's record is all that a new
//! header takes, and what `bao` prints opens the disk.

use std::fs::File;
use std::io::PipeReader;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use cloudtaser_protocol::Secret;
use cloudtaser_protocol::volume::KEY_BYTES;
use data_encoding::BASE64;

use crate::disk::Device;
use crate::filesystem;
use crate::header::{CIPHER, HEADER_BYTES, ITERATIONS, SECTOR_BYTES, Token};
use crate::tool::{self, Ran, memory_file, path_of, pipe_with};

const MAGIC: [u8; 6] = *b"LUKS\xba\xbe";
/// cryptsetup's exit status for a passphrase that opens no slot.
const WRONG_PASSPHRASE: i32 = 2;

/// One that was checked, or made here.
pub struct Header {
    pub file: File,
    pub token: Token,
}

pub enum Content {
    Blank,
    Header(Header),
    /// With what it is.
    Other(String),
}

pub fn inspect(disk: Device) -> Result<Content> {
    let file = disk.copy_ends()?;
    let mut start = [0; MAGIC.len()];
    file.read_exact_at(&mut start, 0)?;
    if start != MAGIC {
        return Ok(match filesystem::signature_in(&path_of(&file))? {
            Some(signature) => Content::Other(format!("the signature {}", signature.kind)),
            None => Content::Blank,
        });
    }
    let metadata =
        match cryptsetup(&["luksDump", "--dump-json-metadata", &path_of(&file)])?.output() {
            Ok(metadata) => metadata,
            Err(error) => {
                tracing::debug!(error = ?format!("{error:#}"), "a header does not load");
                return Ok(Content::Other("a LUKS header that does not load".into()));
            }
        };
    Ok(match Token::from_metadata(&metadata) {
        Ok(token) => Content::Header(Header { file, token }),
        Err(why) => Content::Other(format!("a LUKS header that {why}")),
    })
}

impl Header {
    /// It touches no disk.
    pub fn new(token: Token, key: &Secret) -> Result<Self> {
        let file = memory_file()?;
        file.set_len(2 * HEADER_BYTES)?;
        let volume_key = pipe_with(key.expose())?;
        let passphrase = passphrase_of(key)?;
        let arguments = [
            "luksFormat",
            "--batch-mode",
            "--type=luks2",
            &format!("--uuid={}", token.volume),
            &format!("--cipher={CIPHER}"),
            &format!("--key-size={}", 8 * KEY_BYTES),
            &format!("--sector-size={SECTOR_BYTES}"),
            &format!("--offset={}", HEADER_BYTES / 512),
            "--luks2-metadata-size=16k",
            "--hash=sha256",
            "--pbkdf=pbkdf2",
            &format!("--pbkdf-force-iterations={ITERATIONS}"),
            &format!("--volume-key-file={}", path_of(&volume_key)),
            &format!("--key-file={}", path_of(&passphrase)),
            &path_of(&file),
        ];
        cryptsetup(&arguments)?.output()?;
        write_token(&path_of(&file), &token)?;
        Ok(Self { file, token })
    }

    pub fn takes(&self, key: &Secret) -> Result<bool> {
        let passphrase = passphrase_of(key)?;
        let ran = cryptsetup(&[
            "open",
            "--test-passphrase",
            "--key-slot=0",
            &format!("--key-file={}", path_of(&passphrase)),
            &path_of(&self.file),
        ])?;
        if ran.status == Some(WRONG_PASSPHRASE) {
            return Ok(false);
        }
        ran.output().map(|_| true)
    }

    /// Returns the mapping. Its key is not put into the kernel's keyring, so that growing it needs no Port.
    pub fn open(&self, disk: Device, key: &Secret) -> Result<Device> {
        let passphrase = passphrase_of(key)?;
        let key_file = format!("--key-file={}", path_of(&passphrase));
        cryptsetup(&[
            "open",
            "--type=luks2",
            "--key-slot=0",
            &key_file,
            &self.as_option(),
            &disk.path()?,
            &disk.mapping_name(),
        ])?
        .output()?;
        disk.mapping()?.context("cryptsetup has made no mapping")
    }

    pub fn grow_mapping(&self, disk: Device) -> Result<()> {
        cryptsetup(&["resize", &self.as_option(), &disk.mapping_name()])?
            .output()
            .map(drop)
    }

    fn as_option(&self) -> String {
        format!("--header={}", path_of(&self.file))
    }
}

/// The kernel refuses this while the mapping is mounted anywhere.
pub fn close(disk: Device) -> Result<()> {
    if disk.mapping()?.is_some() {
        cryptsetup(&["close", &disk.mapping_name()])?.output()?;
    }
    Ok(())
}

/// cryptsetup writes one copy of the metadata after the other, so one of them is whole at any time.
pub fn write_token(device_path: &str, token: &Token) -> Result<()> {
    let json = pipe_with(token.to_json().as_bytes())?;
    cryptsetup(&[
        "token",
        "import",
        "--token-id=0",
        "--token-replace",
        &format!("--json-file={}", path_of(&json)),
        device_path,
    ])?
    .output()
    .map(drop)
}

fn passphrase_of(key: &Secret) -> Result<PipeReader> {
    Ok(pipe_with(
        Secret::from(BASE64.encode(key.expose())).expose(),
    )?)
}

/// Its locks would be in the container's own /run, where they keep nobody out.
fn cryptsetup(arguments: &[&str]) -> Result<Ran> {
    tool::attempt(
        "cryptsetup",
        &[&["--disable-locks", "--disable-keyring"], arguments].concat(),
    )
}
