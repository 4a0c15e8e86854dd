//! Encrypts a client's body on its way to the backend.
//!
//! The last frame only leaves once the body has passed all its checks. Otherwise the backend gets too few bytes, and
//! keeps nothing.

use std::sync::Arc;

use bytes::Bytes;
use cloudtaser_object_format::PartSealer;
use cloudtaser_object_format::sizes::{FRAME_BYTES, stored_part_size};

use super::Proxy;
use super::buffers::Buffers;
use crate::backend::BackendRequest;
use crate::eu::data_keys::{GrantedKey, Keys};
use crate::metrics::Metrics;
use crate::s3::error::{Error, Result};
use crate::s3::stream::{ByteStream, Reader, Source};

pub struct Sealing {
    content: Reader,
    sealer: PartSealer,
    buffers: Buffers,
    left: u64,
    trailer: Option<Vec<u8>>,
    granted_key: Arc<GrantedKey>,
    metrics: Arc<Metrics>,
}

impl Sealing {
    pub fn new(
        proxy: &Proxy,
        keys: &Keys,
        part_number: u16,
        size: u64,
        content: ByteStream,
    ) -> Result<Self> {
        Ok(Self {
            content: Reader::new(content),
            sealer: PartSealer::new(&keys.object, part_number)?,
            buffers: Buffers::default(),
            left: size,
            trailer: None,
            granted_key: keys.granted_key.clone(),
            metrics: proxy.metrics.clone(),
        })
    }

    pub fn with_trailer(self, trailer: Vec<u8>) -> Self {
        Self {
            trailer: Some(trailer),
            ..self
        }
    }

    /// One frame or none goes as a whole. An empty body would never be read otherwise, and so never checked.
    pub async fn into_body_of(self, request: BackendRequest) -> Result<BackendRequest> {
        let length = stored_part_size(self.left) + self.trailer.as_ref().map_or(0, Vec::len) as u64;
        if self.left > FRAME_BYTES {
            return Ok(request.stream(length, self.into_stream()));
        }
        Ok(request.bytes(
            Reader::new(self.into_stream())
                .read_to_end(length as usize)
                .await?,
        ))
    }

    async fn check_content_has_ended(&mut self) -> Result<()> {
        if self.content.is_at_end().await? {
            Ok(())
        } else {
            Err(Error::incomplete_body())
        }
    }
}

impl Source for Sealing {
    async fn next_piece(&mut self) -> Result<Option<Bytes>> {
        if self.left == 0 {
            self.check_content_has_ended().await?;
            return Ok(self.trailer.take().map(Bytes::from));
        }
        self.granted_key.check()?;
        let length = self.left.min(FRAME_BYTES);
        let content = self
            .content
            .read_exactly(length as usize)
            .await?
            .ok_or_else(Error::incomplete_body)?;
        self.left -= length;
        if self.left == 0 {
            self.check_content_has_ended().await?;
        }
        let frame = self
            .buffers
            .fill(|frame| self.sealer.seal(&content, self.left == 0, frame))?;
        self.metrics.count_encrypted(length);
        Ok(Some(frame))
    }
}
