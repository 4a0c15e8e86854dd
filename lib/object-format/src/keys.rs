//! One object's keys. Each is HKDF-SHA256 of the data key, with the object's id as the salt.

use aws_lc_rs::aead::{AES_256_GCM, LessSafeKey, UnboundKey};
use aws_lc_rs::{hkdf, hmac};
use cloudtaser_protocol::Secret;

use crate::{Envelope, FormatError};

const PURPOSE: &[u8] = b"cloudtaser s3 v1 ";

pub struct ObjectKeys {
    pub envelope: Envelope,
    root: hkdf::Prk,
}

impl ObjectKeys {
    pub fn new(envelope: Envelope, data_key: &Secret) -> Self {
        let root =
            hkdf::Salt::new(hkdf::HKDF_SHA256, &envelope.object_id).extract(data_key.expose());
        Self { envelope, root }
    }

    pub(crate) fn for_part(&self, number: u16) -> Result<LessSafeKey, FormatError> {
        self.cipher(&[PURPOSE, b"part", &number.to_be_bytes()])
    }

    pub(crate) fn for_header(&self) -> Result<LessSafeKey, FormatError> {
        self.cipher(&[PURPOSE, b"header"])
    }

    pub(crate) fn for_trailer(&self) -> Result<hmac::Key, FormatError> {
        Ok(self
            .root
            .expand(&[PURPOSE, b"trailer"], hmac::HMAC_SHA256)?
            .into())
    }

    fn cipher(&self, info: &[&[u8]]) -> Result<LessSafeKey, FormatError> {
        Ok(LessSafeKey::new(UnboundKey::from(
            self.root.expand(info, &AES_256_GCM)?,
        )))
    }
}
