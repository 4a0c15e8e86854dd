//! Makes a certificate's key, and the request to sign it. Only the request leaves the container.

use std::collections::BTreeMap;

use cloudtaser_protocol::wire::KeyDemand;
use cloudtaser_protocol::{Reason, Refusal, Secret};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, RsaKeySize, SanType};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KeyKind {
    /// As the store names it.
    algorithm: &'static str,
    bits: u32,
}

/// Each algorithm's shortest comes first.
const KINDS: [KeyKind; 7] = [
    KeyKind::FIRST_OFFER,
    KeyKind {
        algorithm: "ec",
        bits: 384,
    },
    KeyKind {
        algorithm: "ec",
        bits: 521,
    },
    KeyKind {
        algorithm: "ed25519",
        bits: 256,
    },
    KeyKind {
        algorithm: "rsa",
        bits: 2048,
    },
    KeyKind {
        algorithm: "rsa",
        bits: 3072,
    },
    KeyKind {
        algorithm: "rsa",
        bits: 4096,
    },
];

pub struct Key {
    kind: KeyKind,
    pair: KeyPair,
}

impl KeyKind {
    /// A role wants RSA by default. But such a key is slow to make, and this one costs nothing to have turned down.
    pub const FIRST_OFFER: Self = Self {
        algorithm: "ec",
        bits: 256,
    };

    /// The kind to offer after this one was turned down.
    pub fn meeting(self, demand: &KeyDemand) -> Option<Self> {
        let algorithm = if demand.algorithm.is_empty() {
            self.algorithm
        } else {
            &demand.algorithm
        };
        KINDS
            .into_iter()
            .find(|kind| kind.algorithm == algorithm && kind.bits >= demand.least_bits)
    }
}

impl Key {
    pub fn generate(kind: KeyKind) -> Result<Self, Refusal> {
        let rsa = |size| KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, size);
        let pair = match (kind.algorithm, kind.bits) {
            ("ec", 256) => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256),
            ("ec", 384) => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384),
            ("ec", _) => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P521_SHA512),
            ("ed25519", _) => KeyPair::generate_for(&rcgen::PKCS_ED25519),
            (_, 2048) => rsa(RsaKeySize::_2048),
            (_, 3072) => rsa(RsaKeySize::_3072),
            (_, _) => rsa(RsaKeySize::_4096),
        };
        Ok(Self {
            kind,
            pair: pair.map_err(not_made)?,
        })
    }

    pub fn algorithm(&self) -> &'static str {
        self.kind.algorithm
    }

    /// In PKCS #8.
    pub fn pem(&self) -> Secret {
        self.pair.serialize_pem().into()
    }

    /// It repeats the call's names. By default a role takes them from here, and ignores the parameters.
    pub fn signing_request(
        &self,
        parameters: &BTreeMap<String, String>,
    ) -> Result<String, Refusal> {
        let listed = |name: &str| {
            let entries = parameters
                .get(name)
                .into_iter()
                .flat_map(|list| list.split(','));
            entries.map(str::trim).filter(|entry| !entry.is_empty())
        };
        let mut request = CertificateParams::default();
        request.distinguished_name = DistinguishedName::new();
        if let Some(name) = parameters.get("common_name") {
            request
                .distinguished_name
                .push(DnType::CommonName, name.as_str());
        }
        let names = &mut request.subject_alt_names;
        for name in listed("alt_names") {
            let text = name.try_into().map_err(not_made)?;
            names.push(if name.contains('@') {
                SanType::Rfc822Name(text)
            } else {
                SanType::DnsName(text)
            });
        }
        for address in listed("ip_sans") {
            names.push(SanType::IpAddress(address.parse().map_err(not_made)?));
        }
        for uri in listed("uri_sans") {
            names.push(SanType::URI(uri.try_into().map_err(not_made)?));
        }
        request
            .serialize_request(&self.pair)
            .and_then(|request| request.pem())
            .map_err(not_made)
    }
}

fn not_made(error: impl std::fmt::Display) -> Refusal {
    Reason::CertificateRefused.refuse(
        format!("cannot make the request for a certificate: {error}"),
        "Check its names and addresses.",
    )
}
