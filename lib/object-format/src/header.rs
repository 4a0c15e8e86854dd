//! The one entry that the format adds to an object's metadata. It binds the body to the object's name.

use aws_lc_rs::aead::{Aad, NONCE_LEN, Nonce};
use cloudtaser_protocol::random_bytes;
use data_encoding::BASE64URL_NOPAD;

use crate::{Envelope, FormatError, ObjectKeys};

const IN_PARTS: u64 = u64::MAX;

/// A header whose envelope is not verified yet.
pub struct Header {
    pub envelope: Envelope,
    sealed: Vec<u8>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Description {
    /// For an object that was uploaded in parts, only the trailer has it.
    pub size: Option<u64>,
    /// Such as `crc32:DUoRhQ==`, or empty.
    pub checksum: String,
    /// Without `x-amz-meta-`. As in HTTP, no name has a colon, and nothing has a line break.
    pub metadata: Vec<(String, Vec<u8>)>,
}

impl Header {
    pub fn parse(text: &[u8]) -> Result<Self, FormatError> {
        let bytes = BASE64URL_NOPAD
            .decode(text)
            .map_err(|_| FormatError::NotAuthentic)?;
        let (envelope, sealed) = Envelope::decode(&bytes)?;
        Ok(Self {
            envelope,
            sealed: sealed.into(),
        })
    }

    /// `name` is `BUCKET/KEY`.
    pub fn open(&self, keys: &ObjectKeys, name: &str) -> Result<Description, FormatError> {
        let (nonce, sealed) = self
            .sealed
            .split_first_chunk::<NONCE_LEN>()
            .ok_or(FormatError::NotAuthentic)?;
        let covered = [&self.envelope.encode()?, name.as_bytes()].concat();
        let mut sealed = sealed.to_vec();
        let plain = keys.for_header()?.open_in_place(
            Nonce::from(nonce),
            Aad::from(covered),
            &mut sealed,
        )?;
        Description::decode(plain).ok_or(FormatError::NotAuthentic)
    }
}

impl Description {
    /// Returns the header's text.
    pub fn seal(&self, keys: &ObjectKeys, name: &str) -> Result<String, FormatError> {
        self.seal_with_nonce(keys, name, random_bytes())
    }

    pub(crate) fn seal_with_nonce(
        &self,
        keys: &ObjectKeys,
        name: &str,
        nonce: [u8; NONCE_LEN],
    ) -> Result<String, FormatError> {
        let envelope = keys.envelope.encode()?;
        let covered = [&envelope, name.as_bytes()].concat();
        let mut sealed = self.encode();
        keys.for_header()?.seal_in_place_append_tag(
            Nonce::from(&nonce),
            Aad::from(covered),
            &mut sealed,
        )?;
        Ok(BASE64URL_NOPAD.encode(&[envelope, nonce.into(), sealed].concat()))
    }

    fn encode(&self) -> Vec<u8> {
        let mut bytes = self.size.unwrap_or(IN_PARTS).to_be_bytes().to_vec();
        bytes.extend(self.checksum.as_bytes());
        for (name, value) in &self.metadata {
            bytes.extend([b"\n", name.as_bytes(), b":", value].concat());
        }
        bytes
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (size, text) = bytes.split_first_chunk()?;
        let mut lines = text.split(|byte| *byte == b'\n');
        let checksum = String::from_utf8(lines.next()?.into()).ok()?;
        let mut metadata = Vec::new();
        for line in lines {
            let mut halves = line.splitn(2, |byte| *byte == b':');
            let name = String::from_utf8(halves.next()?.into()).ok()?;
            metadata.push((name, halves.next()?.into()));
        }
        Some(Self {
            size: Some(u64::from_be_bytes(*size)).filter(|size| *size != IN_PARTS),
            checksum,
            metadata,
        })
    }
}
