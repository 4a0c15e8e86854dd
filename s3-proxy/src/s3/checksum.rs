//! The checksums that a client can send with a body. None of them reaches the backend.

use std::hash::Hasher as _;

use aws_lc_rs::digest;
use crc_fast::CrcAlgorithm;
use data_encoding::BASE64;
use hyper::HeaderMap;
use md5::{Digest, Md5};
use twox_hash::{XxHash3_64, XxHash3_128, XxHash64};

use super::error::{Error, Result};
use super::headers::Headers;

pub const HEADER_PREFIX: &str = "x-amz-checksum-";
pub const ALGORITHMS: [&str; 10] = [
    "crc32",
    "crc32c",
    "crc64nvme",
    "md5",
    "sha1",
    "sha256",
    "sha512",
    "xxhash128",
    "xxhash3",
    "xxhash64",
];
/// These have the prefix too.
const NO_ALGORITHMS: [&str; 3] = ["algorithm", "mode", "type"];

#[derive(Clone, Debug)]
pub struct Checksum {
    pub algorithm: String,
    /// In base64.
    pub value: String,
}

pub enum Hasher {
    /// With the bytes that its value takes.
    Crc(Box<crc_fast::Digest>, usize),
    Md5(Md5),
    Sha(digest::Context),
    Xxhash64(XxHash64),
    Xxhash3(Box<XxHash3_64>),
    Xxhash128(Box<XxHash3_128>),
}

impl Checksum {
    pub fn in_headers(headers: &HeaderMap) -> Result<Option<Self>> {
        let algorithms = headers
            .keys()
            .filter_map(|name| name.as_str().strip_prefix(HEADER_PREFIX));
        match Vec::from_iter(algorithms.filter(|name| !NO_ALGORITHMS.contains(name)))[..] {
            [] => Ok(None),
            [algorithm] => {
                let value = headers
                    .text(&format!("{HEADER_PREFIX}{algorithm}"))
                    .unwrap_or_default();
                Ok(Some(Self {
                    algorithm: algorithm.into(),
                    value: value.into(),
                }))
            }
            _ => Err(Error::bad_request(
                "InvalidRequest",
                "The request has several checksums.",
            )),
        }
    }

    pub fn add_to(&self, headers: &mut HeaderMap) -> Result<()> {
        headers.set(&format!("{HEADER_PREFIX}{}", self.algorithm), &self.value)
    }

    pub fn mismatch(&self) -> Error {
        Error::bad_request(
            "BadDigest",
            format!(
                "The body does not have the {} that was sent.",
                self.algorithm.to_ascii_uppercase()
            ),
        )
    }
}

impl Hasher {
    pub fn new(algorithm: &str) -> Result<Self> {
        if let Some((crc, bytes)) = crc_named(algorithm) {
            return Ok(Self::Crc(Box::new(crc_fast::Digest::new(crc)), bytes));
        }
        Ok(match algorithm {
            "md5" => Self::Md5(Md5::new()),
            "sha1" => Self::Sha(digest::Context::new(&digest::SHA1_FOR_LEGACY_USE_ONLY)),
            "sha256" => Self::sha256(),
            "sha512" => Self::Sha(digest::Context::new(&digest::SHA512)),
            "xxhash64" => Self::Xxhash64(XxHash64::with_seed(0)),
            "xxhash3" => Self::Xxhash3(Box::default()),
            "xxhash128" => Self::Xxhash128(Box::default()),
            _ => {
                return Err(Error::bad_request(
                    "InvalidRequest",
                    format!("The checksum must be one of {}.", ALGORITHMS.join(", ")),
                ));
            }
        })
    }

    pub fn sha256() -> Self {
        Self::Sha(digest::Context::new(&digest::SHA256))
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Crc(crc, _) => crc.update(bytes),
            Self::Md5(md5) => md5.update(bytes),
            Self::Sha(sha) => sha.update(bytes),
            Self::Xxhash64(hash) => hash.write(bytes),
            Self::Xxhash3(hash) => hash.write(bytes),
            Self::Xxhash128(hash) => hash.write(bytes),
        }
    }

    pub fn finish(self) -> Vec<u8> {
        match self {
            Self::Crc(crc, bytes) => crc_bytes(crc.finalize(), bytes),
            Self::Md5(md5) => md5.finalize().to_vec(),
            Self::Sha(sha) => sha.finish().as_ref().into(),
            Self::Xxhash64(hash) => hash.finish().to_be_bytes().into(),
            Self::Xxhash3(hash) => hash.finish().to_be_bytes().into(),
            Self::Xxhash128(hash) => hash.finish_128().to_be_bytes().into(),
        }
    }
}

pub fn content_md5(body: &[u8]) -> String {
    BASE64.encode(&Md5::digest(body))
}

/// The checksum of an object from those of its parts, each with its size: of the content as a whole if `is_of_content`,
/// which takes a CRC, and otherwise of the parts' checksums. Returns nothing if one is malformed.
pub fn of_parts(algorithm: &str, is_of_content: bool, parts: &[(&str, u64)]) -> Option<String> {
    let mut hasher = Hasher::new(algorithm).ok()?;
    let crc = if is_of_content {
        crc_named(algorithm)
    } else {
        None
    };
    let mut combined = 0;
    for (value, size) in parts {
        let bytes = BASE64.decode(value.as_bytes()).ok()?;
        hasher.update(&bytes);
        if let Some((crc, _)) = crc {
            let number = bytes
                .iter()
                .fold(0, |number: u64, byte| number << 8 | u64::from(*byte));
            combined = crc_fast::checksum_combine(crc, combined, number, *size);
        }
    }
    Some(match crc {
        Some((_, bytes)) => BASE64.encode(&crc_bytes(combined, bytes)),
        None => format!("{}-{}", BASE64.encode(&hasher.finish()), parts.len()),
    })
}

fn crc_named(algorithm: &str) -> Option<(CrcAlgorithm, usize)> {
    match algorithm {
        "crc32" => Some((CrcAlgorithm::Crc32IsoHdlc, 4)),
        "crc32c" => Some((CrcAlgorithm::Crc32Iscsi, 4)),
        "crc64nvme" => Some((CrcAlgorithm::Crc64Nvme, 8)),
        _ => None,
    }
}

fn crc_bytes(crc: u64, count: usize) -> Vec<u8> {
    crc.to_be_bytes().into_iter().skip(8 - count).collect()
}
