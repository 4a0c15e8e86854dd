//! A request's body, checked against all that the client has said of it.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use data_encoding::{BASE64, HEXLOWER_PERMISSIVE};
use hyper::HeaderMap;

use super::authentication::Authenticated;
use super::checksum::{Checksum, HEADER_PREFIX, Hasher};
use super::chunked::Chunks;
use super::error::{Error, Result};
use super::headers::Headers;
use super::signature::UNSIGNED_PAYLOAD;
use super::stream::{ByteStream, Reader, Source};

pub struct Payload {
    pub length: Option<u64>,
    pub stream: ByteStream,
    /// From a header it is there at once, and from a trailer when the stream has ended.
    pub checksum: Arc<OnceLock<Checksum>>,
}

enum Encoding {
    Plain(Reader),
    Chunked(Box<Chunks>),
}

struct Checked {
    encoding: Encoding,
    /// Each with the value that it must come to, and the error otherwise.
    digests: Vec<(Hasher, Vec<u8>, Error)>,
    /// With the name of its algorithm.
    for_checksum: Option<(String, Hasher)>,
    checksum: Arc<OnceLock<Checksum>>,
}

impl Payload {
    pub fn unchecked(length: u64, stream: ByteStream) -> Self {
        Self {
            length: Some(length),
            stream,
            checksum: Arc::default(),
        }
    }

    pub fn checked(
        headers: &HeaderMap,
        authenticated: Authenticated,
        body: ByteStream,
    ) -> Result<Self> {
        let reader = Reader::new(body);
        let mut digests = Vec::new();
        let encoding = match (authenticated.payload_hash.as_str(), authenticated.signer) {
            (UNSIGNED_PAYLOAD, _) => Encoding::Plain(reader),
            ("STREAMING-UNSIGNED-PAYLOAD-TRAILER", _) => {
                Encoding::Chunked(Chunks::new(reader, None).into())
            }
            (
                "STREAMING-AWS4-HMAC-SHA256-PAYLOAD" | "STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER",
                Some(signer),
            ) => Encoding::Chunked(Chunks::new(reader, Some(signer)).into()),
            (hex, _) => {
                let expected = HEXLOWER_PERMISSIVE.decode(hex.as_bytes());
                let expected = expected.map_err(|_| {
                    Error::invalid_argument("x-amz-content-sha256 has an unknown value.")
                })?;
                let error = Error::bad_request(
                    "XAmzContentSHA256Mismatch",
                    "The body does not have the SHA-256 that was signed.",
                );
                digests.push((Hasher::sha256(), expected, error));
                Encoding::Plain(reader)
            }
        };
        if let Some(md5) = headers.get("content-md5") {
            let expected = BASE64
                .decode(md5.as_bytes())
                .ok()
                .filter(|md5| md5.len() == 16);
            let expected = expected.ok_or_else(|| {
                Error::bad_request("InvalidDigest", "Content-MD5 is no MD5 in base64.")
            })?;
            digests.push((
                Hasher::new("md5")?,
                expected,
                Error::bad_request(
                    "BadDigest",
                    "The body does not have the Content-MD5 that was sent.",
                ),
            ));
        }

        let in_headers = Checksum::in_headers(headers)?;
        let announced = headers
            .text("x-amz-trailer")
            .map(|name| name.trim().to_ascii_lowercase().replace(HEADER_PREFIX, ""));
        let for_checksum = match in_headers
            .as_ref()
            .map(|checksum| checksum.algorithm.clone())
            .or(announced)
        {
            Some(algorithm) => Some((algorithm.clone(), Hasher::new(&algorithm)?)),
            None => None,
        };
        let length = match encoding {
            Encoding::Plain(_) if !headers.contains_key("transfer-encoding") => {
                headers.text("content-length")
            }
            _ => headers.text("x-amz-decoded-content-length"),
        };
        let checksum = Arc::new(in_headers.map_or_else(OnceLock::new, OnceLock::from));
        let checked = Checked {
            encoding,
            digests,
            for_checksum,
            checksum: checksum.clone(),
        };
        Ok(Self {
            length: length.and_then(|length| length.parse().ok()),
            stream: checked.into_stream(),
            checksum,
        })
    }

    /// The stored size has to be announced to the backend.
    pub fn known_length(&self) -> Result<u64> {
        self.length.ok_or_else(Error::missing_length)
    }
}

impl Source for Checked {
    async fn next_piece(&mut self) -> Result<Option<Bytes>> {
        let piece = match &mut self.encoding {
            Encoding::Plain(reader) => reader.next_piece().await?,
            Encoding::Chunked(chunks) => chunks.next_piece().await?,
        };
        let Some(piece) = piece else {
            self.check_at_the_end()?;
            return Ok(None);
        };
        self.digests
            .iter_mut()
            .for_each(|(hasher, ..)| hasher.update(&piece));
        if let Some((_, hasher)) = &mut self.for_checksum {
            hasher.update(&piece);
        }
        Ok(Some(piece))
    }
}

impl Checked {
    fn check_at_the_end(&mut self) -> Result<()> {
        for (hasher, expected, error) in self.digests.drain(..) {
            if hasher.finish() != expected {
                return Err(error);
            }
        }
        let Some((algorithm, hasher)) = self.for_checksum.take() else {
            return Ok(());
        };
        let mut value = String::new();
        if let Encoding::Chunked(chunks) = &self.encoding
            && let Some((_, sent)) = chunks
                .trailer
                .iter()
                .find(|(name, _)| name.strip_prefix(HEADER_PREFIX) == Some(&algorithm))
        {
            value.clone_from(sent);
        }
        let sent = self.checksum.get_or_init(|| Checksum { algorithm, value });
        if sent.value != BASE64.encode(&hasher.finish()) {
            return Err(sent.mismatch());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
