//! Signs a message for one purpose, and checks such a signature.

use prost::Message;

use crate::wire::Signed;
use crate::{PublicKey, SecretKey};

/// What a signature is for. It precedes the payload, so that no signed message can pass for another kind.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Binding,
    Voucher,
    NodeVoucher,
    AuditLine,
}

impl Purpose {
    fn bytes_to_sign(self, payload: &[u8]) -> Vec<u8> {
        let context: &[u8] = match self {
            Self::Binding => b"cloudtaser binding v1\0",
            Self::Voucher => b"cloudtaser voucher v1\0",
            Self::NodeVoucher => b"cloudtaser node voucher v1\0",
            Self::AuditLine => b"cloudtaser audit v1\0",
        };
        [context, payload].concat()
    }
}

impl Signed {
    pub(crate) fn new(purpose: Purpose, message: &impl Message, key: &SecretKey) -> Self {
        let payload = message.encode_to_vec();
        Self {
            signature: key.sign(&purpose.bytes_to_sign(&payload)),
            payload,
        }
    }

    pub(crate) fn is_signed_by(&self, purpose: Purpose, key: &PublicKey) -> bool {
        key.verifies(&purpose.bytes_to_sign(&self.payload), &self.signature)
    }
}

impl SecretKey {
    /// Signs the digest of a line of the audit log.
    pub fn sign_audit_line(&self, digest: &str) -> Vec<u8> {
        self.sign(&Purpose::AuditLine.bytes_to_sign(digest.as_bytes()))
    }
}

impl PublicKey {
    pub fn has_signed_audit_line(&self, digest: &str, signature: &[u8]) -> bool {
        self.verifies(
            &Purpose::AuditLine.bytes_to_sign(digest.as_bytes()),
            signature,
        )
    }
}
