//! Bodies as streams, and reading them in pieces of a chosen size.

use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::timeout;

use super::error::{Error, Result};

const LONGEST_SILENCE: Duration = Duration::from_secs(120);

/// It only ends without an error once all of it has passed its checks.
pub type ByteStream = BoxStream<'static, Result<Bytes>>;

/// Something that gives the pieces of a body, and then nothing.
pub trait Source: Send + Sized + 'static {
    fn next_piece(&mut self) -> impl Future<Output = Result<Option<Bytes>>> + Send;

    fn into_stream(self) -> ByteStream {
        let step = |mut source: Self| async move {
            Ok(source.next_piece().await?.map(|piece| (piece, source)))
        };
        stream::try_unfold(self, step).fuse().boxed()
    }
}

pub fn of_bytes(bytes: impl Into<Bytes>) -> ByteStream {
    stream::iter([Ok(bytes.into())]).boxed()
}

pub struct FromPeer {
    pub body: Incoming,
    /// For a connection that breaks or goes silent.
    pub fault: fn() -> Error,
}

impl Source for FromPeer {
    async fn next_piece(&mut self) -> Result<Option<Bytes>> {
        match timeout(LONGEST_SILENCE, self.body.frame()).await {
            Ok(None) => Ok(None),
            Ok(Some(Ok(frame))) => Ok(Some(frame.into_data().unwrap_or_default())),
            Ok(Some(Err(error))) => {
                tracing::debug!(%error, "a body broke off");
                Err((self.fault)())
            }
            Err(_elapsed) => {
                tracing::debug!("a body went silent");
                Err((self.fault)())
            }
        }
    }
}

pub struct Reader {
    stream: ByteStream,
    unread: Bytes,
}

impl Source for Reader {
    async fn next_piece(&mut self) -> Result<Option<Bytes>> {
        Ok(Some(self.read_up_to(usize::MAX).await?).filter(|piece| !piece.is_empty()))
    }
}

impl Reader {
    pub fn new(stream: ByteStream) -> Self {
        Self {
            stream,
            unread: Bytes::new(),
        }
    }

    /// Returns no byte only at the end.
    pub async fn read_up_to(&mut self, most: usize) -> Result<Bytes> {
        self.is_at_end().await?;
        Ok(self.unread.split_to(most.min(self.unread.len())))
    }

    /// Returns nothing if there are fewer. It copies only bytes that came in several pieces.
    pub async fn read_exactly(&mut self, count: usize) -> Result<Option<Bytes>> {
        if !self.is_at_end().await? && self.unread.len() >= count {
            return Ok(Some(self.unread.split_to(count)));
        }
        let mut joined = Vec::with_capacity(count);
        let is_whole = self.append_exactly(count, &mut joined).await?;
        Ok(is_whole.then(|| joined.into()))
    }

    /// Returns whether there were that many.
    pub async fn append_exactly(&mut self, mut count: usize, buffer: &mut Vec<u8>) -> Result<bool> {
        while count > 0 {
            let piece = self.read_up_to(count).await?;
            if piece.is_empty() {
                return Ok(false);
            }
            buffer.extend_from_slice(&piece);
            count -= piece.len();
        }
        Ok(true)
    }

    /// With its line break. It lacks that at the end, and once it is longer than `most`.
    pub async fn read_line(&mut self, most: usize) -> Result<Vec<u8>> {
        let mut line = Vec::new();
        while !line.ends_with(b"\n") && line.len() < most && !self.is_at_end().await? {
            let mut candidates = self.unread.iter().take(most);
            let length = candidates
                .position(|byte| *byte == b'\n')
                .map_or(most, |index| index + 1);
            line.extend_from_slice(&self.read_up_to(length).await?);
        }
        Ok(line)
    }

    pub async fn is_at_end(&mut self) -> Result<bool> {
        while self.unread.is_empty() {
            match self.stream.try_next().await? {
                Some(piece) => self.unread = piece,
                None => return Ok(true),
            }
        }
        Ok(false)
    }

    pub async fn read_to_end(mut self, most: usize) -> Result<Vec<u8>> {
        let mut all = Vec::new();
        self.append_exactly(most, &mut all).await?;
        if !self.is_at_end().await? {
            return Err(Error::bad_request(
                "MaxMessageLengthExceeded",
                format!("A body is over the limit of {most} bytes."),
            ));
        }
        Ok(all)
    }
}
