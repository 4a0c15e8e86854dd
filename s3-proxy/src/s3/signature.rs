//! Signature Version 4, for signing and for checking.

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::hmac;
use cloudtaser_protocol::Secret;
use cloudtaser_protocol::text::hex_digest;
use data_encoding::HEXLOWER;
use hyper::{HeaderMap, Method};

use super::error::{Error, Result};
use super::query::{Query, encode_path};

pub const ALGORITHM: &str = "AWS4-HMAC-SHA256";
pub const UNSIGNED_PAYLOAD: &str = "UNSIGNED-PAYLOAD";
pub const TIME_FORMAT: &str = "%Y%m%dT%H%M%SZ";

pub struct Signer {
    key: hmac::Key,
    time: String,
    /// `DATE/REGION/s3/aws4_request`
    pub scope: String,
}

pub struct Signed<'a> {
    pub method: &'a Method,
    /// Decoded.
    pub path: &'a str,
    pub query: &'a Query,
    pub headers: &'a HeaderMap,
    /// In order, with semicolons between them.
    pub header_names: &'a str,
    pub payload_hash: &'a str,
}

impl Signer {
    /// `time` is in [`TIME_FORMAT`].
    pub fn new(secret_key: &Secret, time: &str, region: &str) -> Self {
        let scope = format!(
            "{}/{region}/s3/aws4_request",
            time.get(..8).unwrap_or_default()
        );
        let mut key = hmac::Key::new(hmac::HMAC_SHA256, &[b"AWS4", secret_key.expose()].concat());
        for step in scope.split('/') {
            key = hmac::Key::new(
                hmac::HMAC_SHA256,
                hmac::sign(&key, step.as_bytes()).as_ref(),
            );
        }
        Self {
            key,
            time: time.into(),
            scope,
        }
    }

    pub fn sign_request(&self, request: &Signed<'_>) -> String {
        let mut canonical = format!(
            "{}\n{}\n{}\n",
            request.method,
            encode_path(request.path),
            request.query.canonical()
        )
        .into_bytes();
        for name in request.header_names.split(';') {
            let values = request
                .headers
                .get_all(name)
                .iter()
                .map(|value| with_single_spaces(value.as_bytes()));
            canonical.extend(
                [
                    name.as_bytes(),
                    b":",
                    &Vec::from_iter(values).join(&b','),
                    b"\n",
                ]
                .concat(),
            );
        }
        canonical.extend(format!("\n{}\n{}", request.header_names, request.payload_hash).bytes());
        self.sign("", &hex_digest(&canonical))
    }

    pub fn sign_chunk(&self, previous: &str, content_hash: &str) -> String {
        self.sign(
            "-PAYLOAD",
            &format!("{previous}\n{}\n{content_hash}", hex_digest(b"")),
        )
    }

    pub fn sign_trailer(&self, previous: &str, lines: &str) -> String {
        self.sign(
            "-TRAILER",
            &format!("{previous}\n{}", hex_digest(lines.as_bytes())),
        )
    }

    fn sign(&self, kind: &str, rest: &str) -> String {
        let text = format!("{ALGORITHM}{kind}\n{}\n{}\n{rest}", self.time, self.scope);
        self.sign_text(&text)
    }

    pub fn sign_text(&self, text: &str) -> String {
        HEXLOWER.encode(hmac::sign(&self.key, text.as_bytes()).as_ref())
    }
}

pub fn check(expected: &str, given: &str) -> Result<()> {
    verify_slices_are_equal(expected.as_bytes(), given.as_bytes())
        .map_err(|_| Error::wrong_signature())
}

fn with_single_spaces(value: &[u8]) -> Vec<u8> {
    let words = value
        .split(u8::is_ascii_whitespace)
        .filter(|word| !word.is_empty());
    Vec::from_iter(words).join(&b' ')
}
