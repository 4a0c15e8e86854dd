//! Decrypts the backend's body on its way to a client. A frame only leaves once its tag has been checked.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use cloudtaser_object_format::sizes::longest_trailer;
use cloudtaser_object_format::{FormatError, Layout, PartOpener};

use super::buffers::Buffers;
use crate::eu::data_keys::Keys;
use crate::metrics::Metrics;
use crate::s3::error::Result;
use crate::s3::stream::{Reader, Source};

pub struct Opening {
    /// It is at the start of the frame that has the first wanted byte.
    pub stored: Reader,
    pub keys: Keys,
    pub layout: Arc<Layout>,
    /// What is left to give.
    pub wanted: Range<u64>,
    /// Whether the trailer follows the last frame.
    pub has_trailer: bool,
    pub opener: Option<PartOpener>,
    pub buffers: Buffers,
    pub metrics: Arc<Metrics>,
}

impl Opening {
    /// Reading to the end also frees the backend's connection for the next request.
    async fn finish(&mut self) -> Result<()> {
        if std::mem::take(&mut self.has_trailer) {
            let mut tail = Vec::new();
            self.stored
                .append_exactly(longest_trailer(self.layout.size()) as usize, &mut tail)
                .await?;
            self.layout.check_tail(&tail, &self.keys.object)?;
        }
        self.stored.is_at_end().await?;
        Ok(())
    }
}

impl Source for Opening {
    async fn next_piece(&mut self) -> Result<Option<Bytes>> {
        let frame = if self.wanted.is_empty() {
            None
        } else {
            self.layout.frame_at(self.wanted.start)
        };
        let Some(frame) = frame else {
            self.finish().await?;
            return Ok(None);
        };
        self.keys.granted_key.check()?;
        let length = (frame.stored.end - frame.stored.start) as usize;
        let stored = self
            .stored
            .read_exactly(length)
            .await?
            .ok_or(FormatError::NotAuthentic)?;
        let opener = match &mut self.opener {
            Some(opener) if opener.number == frame.part_number => opener,
            other => other.insert(PartOpener::new(&self.keys.object, frame.part_number)?),
        };
        let content = self
            .buffers
            .fill(|content| opener.open(&frame, &stored, content))?;

        let end = self.wanted.end.min(frame.content.end);
        let place = |offset: u64| (offset - frame.content.start) as usize;
        let piece = content.slice(place(self.wanted.start)..place(end));
        self.wanted.start = end;
        if self.wanted.is_empty() {
            self.finish().await?;
        }
        self.metrics.count_decrypted(piece.len() as u64);
        Ok(Some(piece))
    }
}
