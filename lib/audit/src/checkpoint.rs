//! Signs a line of JSON, and reads such a signature. A signed record is a *checkpoint*.
//!
//! The line ends with `,"signer":"…","signature":"…"}`. The signature is of the hash of all that precedes `,"signature"`.

use cloudtaser_protocol::text::hex_digest;
use cloudtaser_protocol::{PublicKey, SecretKey};
use data_encoding::BASE64;

use crate::chain::content_of;

const BEFORE_SIGNER: &str = r#","signer":""#;
const BEFORE_SIGNATURE: &str = r#","signature":""#;

pub(crate) struct Signature {
    pub signer: PublicKey,
    digest: String,
    bytes: Vec<u8>,
}

/// `object` is a JSON object with at least one field.
pub(crate) fn signed(object: &str, key: &SecretKey) -> String {
    let fields = object.strip_suffix('}').unwrap_or(object);
    let covered = format!("{fields}{BEFORE_SIGNER}{}\"", key.public());
    let signature = BASE64.encode(&key.sign_audit_line(&hex_digest(covered.as_bytes())));
    format!("{covered}{BEFORE_SIGNATURE}{signature}\"}}")
}

/// Who a checkpoint says has signed it. The signature is not checked.
pub fn signer_of(line: &[u8]) -> Option<PublicKey> {
    Signature::of_line(line).map(|signature| signature.signer)
}

impl Signature {
    /// Returns nothing unless the line ends exactly as [`signed`] ends one. The signature is not checked yet.
    pub(crate) fn of_line(line: &[u8]) -> Option<Self> {
        let text = str::from_utf8(content_of(line)).ok()?;
        let (covered, signature) = text.strip_suffix("\"}")?.rsplit_once(BEFORE_SIGNATURE)?;
        let (_, signer) = covered.strip_suffix('"')?.rsplit_once(BEFORE_SIGNER)?;
        Some(Self {
            signer: signer.parse().ok()?,
            digest: hex_digest(covered.as_bytes()),
            bytes: BASE64.decode(signature.as_bytes()).ok()?,
        })
    }

    /// Whether the signer made it. It does not say that the signer is one to trust.
    pub(crate) fn is_valid(&self) -> bool {
        self.signer.has_signed_audit_line(&self.digest, &self.bytes)
    }
}
