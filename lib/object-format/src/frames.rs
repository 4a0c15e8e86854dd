//! A frame is the id of an attempt to upload its part, up to 64 KiB under AES-256-GCM, and the tag.
//!
//! The nonce is that id and the frame's index, so a part that is sent again with other bytes repeats no nonce.

use std::ops::Range;

use aws_lc_rs::aead::{Aad, LessSafeKey, Nonce};
use cloudtaser_protocol::random_bytes;

use crate::sizes::{ATTEMPT_BYTES, FRAME_OVERHEAD};
use crate::{FormatError, Frame, ObjectKeys};

type Attempt = [u8; ATTEMPT_BYTES];

pub struct PartSealer {
    key: LessSafeKey,
    pub(crate) attempt: Attempt,
    next_index: u32,
}

pub struct PartOpener {
    pub number: u16,
    key: LessSafeKey,
    /// That of the first frame which was opened. The others must have it too.
    attempt: Option<Attempt>,
}

impl PartSealer {
    pub fn new(keys: &ObjectKeys, number: u16) -> Result<Self, FormatError> {
        Ok(Self {
            key: keys.for_part(number)?,
            attempt: random_bytes(),
            next_index: 0,
        })
    }

    /// Append that many bytes to the buffer, and pass it to [`Self::seal`].
    pub fn start_frame(&self, length: usize) -> Vec<u8> {
        let mut frame = Vec::with_capacity(length + FRAME_OVERHEAD as usize);
        frame.extend(self.attempt);
        frame
    }

    pub fn seal(&mut self, frame: &mut Vec<u8>, is_last: bool) -> Result<(), FormatError> {
        let nonce = nonce(self.attempt, self.next_index)?;
        self.next_index = self
            .next_index
            .checked_add(1)
            .ok_or(FormatError::TooLarge)?;
        let content = frame.get_mut(ATTEMPT_BYTES..).unwrap_or_default();
        let tag =
            self.key
                .seal_in_place_separate_tag(nonce, Aad::from([is_last.into()]), content)?;
        frame.extend(tag.as_ref());
        Ok(())
    }
}

impl PartOpener {
    pub fn new(keys: &ObjectKeys, number: u16) -> Result<Self, FormatError> {
        Ok(Self {
            number,
            key: keys.for_part(number)?,
            attempt: None,
        })
    }

    /// Decrypts in place, and returns where in `stored` the content is.
    pub fn open(&mut self, frame: &Frame, stored: &mut [u8]) -> Result<Range<usize>, FormatError> {
        let (attempt, sealed) = stored
            .split_first_chunk_mut()
            .ok_or(FormatError::NotAuthentic)?;
        if self.attempt.get_or_insert(*attempt) != attempt {
            return Err(FormatError::NotAuthentic);
        }
        let nonce = nonce(*attempt, frame.index)?;
        let content = self
            .key
            .open_in_place(nonce, Aad::from([frame.is_last.into()]), sealed)?;
        Ok(ATTEMPT_BYTES..ATTEMPT_BYTES + content.len())
    }
}

fn nonce(attempt: Attempt, index: u32) -> Result<Nonce, FormatError> {
    Ok(Nonce::try_assume_unique_for_key(
        &[&attempt[..], &index.to_be_bytes()].concat(),
    )?)
}
