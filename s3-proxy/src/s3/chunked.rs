//! Decodes `aws-chunked`. A chunk's content passes before its signature is checked, so no chunk is held in memory.

use bytes::Bytes;
use data_encoding::HEXLOWER;

use super::checksum::Hasher;
use super::error::{Error, Result};
use super::signature::{self, Signer};
use super::stream::Reader;

const MAX_LINE_BYTES: usize = 512;
const MAX_TRAILER_LINES: usize = 16;
const TRAILER_SIGNATURE: &str = "x-amz-trailer-signature";

pub struct Chunks {
    reader: Reader,
    /// With the last signature that was checked.
    signer: Option<(Signer, String)>,
    current: Option<Chunk>,
    /// Names and values. It is only filled once the content has ended.
    pub trailer: Vec<(String, String)>,
}

struct Chunk {
    left: usize,
    signature: String,
    hasher: Option<Hasher>,
}

impl Chunks {
    pub fn new(reader: Reader, signer: Option<(Signer, String)>) -> Self {
        Self {
            reader,
            signer,
            current: None,
            trailer: Vec::new(),
        }
    }

    pub async fn next_piece(&mut self) -> Result<Option<Bytes>> {
        let mut chunk = match self.current.take() {
            Some(chunk) => chunk,
            None => self.start_chunk().await?,
        };
        if chunk.left == 0 {
            self.check_signature(chunk)?;
            self.read_trailer().await?;
            return Ok(None);
        }
        let piece = self.reader.read_up_to(chunk.left).await?;
        if piece.is_empty() {
            return Err(Error::incomplete_body());
        }
        chunk.left -= piece.len();
        if let Some(hasher) = &mut chunk.hasher {
            hasher.update(&piece);
        }
        if chunk.left > 0 {
            self.current = Some(chunk);
        } else if self.read_line().await?.is_empty() {
            self.check_signature(chunk)?;
        } else {
            return Err(Error::incomplete_body());
        }
        Ok(Some(piece))
    }

    async fn start_chunk(&mut self) -> Result<Chunk> {
        let line = self.read_line().await?;
        let (size, signature) = line.split_once(";chunk-signature=").unwrap_or((&line, ""));
        Ok(Chunk {
            left: usize::from_str_radix(size, 16).map_err(|_| Error::incomplete_body())?,
            signature: signature.into(),
            hasher: self.signer.is_some().then(Hasher::sha256),
        })
    }

    fn check_signature(&mut self, chunk: Chunk) -> Result<()> {
        if let (Some((signer, previous)), Some(hasher)) = (&mut self.signer, chunk.hasher) {
            *previous = signer.sign_chunk(previous, &HEXLOWER.encode(&hasher.finish()));
            signature::check(previous, &chunk.signature)?;
        }
        Ok(())
    }

    /// SDKs differ in the line breaks and empty lines that they send here.
    async fn read_trailer(&mut self) -> Result<()> {
        let mut given_signature = String::new();
        for _ in 0..MAX_TRAILER_LINES {
            match self.read_line().await?.split_once(':') {
                Some((TRAILER_SIGNATURE, signature)) => given_signature = signature.trim().into(),
                Some((name, value)) => self
                    .trailer
                    .push((name.to_ascii_lowercase(), value.trim().into())),
                None => {}
            }
        }
        if !self.reader.is_at_end().await? {
            return Err(Error::incomplete_body());
        }
        if let Some((signer, previous)) = &self.signer
            && !self.trailer.is_empty()
        {
            let lines = String::from_iter(
                self.trailer
                    .iter()
                    .map(|(name, value)| format!("{name}:{value}\n")),
            );
            signature::check(&signer.sign_trailer(previous, &lines), &given_signature)?;
        }
        Ok(())
    }

    async fn read_line(&mut self) -> Result<String> {
        let line = self.reader.read_line(MAX_LINE_BYTES).await?;
        Ok(String::from_utf8_lossy(line.trim_ascii_end()).into())
    }
}
