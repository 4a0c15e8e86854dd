//! An object's parts, and with them the place of each frame.

use std::ops::Range;

use crate::FormatError;
use crate::sizes::{
    FRAME_BYTES, FRAME_OVERHEAD, MAX_OBJECT_BYTES, MAX_PARTS, MIN_PART_BYTES, stored_part_size,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    pub number: u16,
    pub size: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Layout {
    parts: Vec<PlacedPart>,
    size: u64,
    trailer_start: u64,
}

#[derive(Debug, PartialEq, Eq)]
struct PlacedPart {
    part: Part,
    start: u64,
    stored_start: u64,
}

pub struct Frame {
    pub part_number: u16,
    pub(crate) index: u32,
    pub(crate) is_last: bool,
    /// In the object's content.
    pub content: Range<u64>,
    /// In the stored body.
    pub stored: Range<u64>,
}

impl Layout {
    /// The parts must be as S3 demands them, or their entries might not fit into the trailer.
    pub fn new(parts: &[Part]) -> Result<Self, FormatError> {
        let mut layout = Self {
            parts: Vec::new(),
            size: 0,
            trailer_start: 0,
        };
        for part in parts {
            let follows_well = match layout.parts.last() {
                Some(before) => {
                    before.part.number < part.number && before.part.size >= MIN_PART_BYTES
                }
                None => part.number > 0,
            };
            if !follows_well
                || part.number > MAX_PARTS
                || part.size > MAX_OBJECT_BYTES - layout.size
            {
                return Err(FormatError::TooLarge);
            }
            layout.parts.push(PlacedPart {
                part: *part,
                start: layout.size,
                stored_start: layout.trailer_start,
            });
            layout.size += part.size;
            layout.trailer_start += stored_part_size(part.size);
        }
        Ok(layout)
    }

    /// For an object that was uploaded in one piece.
    pub fn of_one_part(size: u64) -> Result<Self, FormatError> {
        Self::new(&[Part { number: 1, size }])
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub(crate) fn trailer_start(&self) -> u64 {
        self.trailer_start
    }

    pub fn parts(&self) -> impl ExactSizeIterator<Item = Part> {
        self.parts.iter().map(|placed| placed.part)
    }

    /// Counts from one, in the parts' order.
    pub fn content_of_part(&self, position: usize) -> Option<Range<u64>> {
        let placed = self.parts.get(position.checked_sub(1)?)?;
        Some(placed.start..placed.start + placed.part.size)
    }

    /// The frame that holds this byte of the content.
    pub fn frame_at(&self, offset: u64) -> Option<Frame> {
        let ended = self
            .parts
            .partition_point(|placed| placed.start + placed.part.size <= offset);
        let placed = self.parts.get(ended)?;
        let index = (offset - placed.start) / FRAME_BYTES;
        let start = placed.start + index * FRAME_BYTES;
        let part_end = placed.start + placed.part.size;
        let end = part_end.min(start + FRAME_BYTES);
        let stored_start = placed.stored_start + index * (FRAME_BYTES + FRAME_OVERHEAD);
        Some(Frame {
            part_number: placed.part.number,
            index: index.try_into().ok()?,
            is_last: end == part_end,
            content: start..end,
            stored: stored_start..stored_start + (end - start) + FRAME_OVERHEAD,
        })
    }

    /// The frames that hold this content. Returns nothing if that is empty, or past the end.
    pub fn stored_range(&self, content: &Range<u64>) -> Option<Range<u64>> {
        let first = self.frame_at(content.start)?;
        let last = self.frame_at(content.clone().next_back()?)?;
        Some(first.stored.start..last.stored.end)
    }
}
