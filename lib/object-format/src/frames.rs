//! A frame is the id of an attempt to upload its part, up to 64 KiB under AES-256-GCM, and the tag.
//!
//! The nonce is that id and the frame's index, so a part that is sent again with other bytes repeats no nonce.

use aws_lc_rs::aead::{Aad, LessSafeKey, Nonce};
use cloudtaser_protocol::random_bytes;

use crate::sizes::{ATTEMPT_BYTES, FRAME_OVERHEAD, TAG_BYTES};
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

    /// Replaces what `frame` holds with the part's next frame.
    pub fn seal(
        &mut self,
        content: &[u8],
        is_last: bool,
        frame: &mut Vec<u8>,
    ) -> Result<(), FormatError> {
        let nonce = nonce(self.attempt, self.next_index)?;
        self.next_index = self
            .next_index
            .checked_add(1)
            .ok_or(FormatError::TooLarge)?;
        frame.clear();
        frame.reserve(content.len() + FRAME_OVERHEAD as usize);
        frame.extend(self.attempt);
        Ok(self.key.seal_out_of_place_append(
            nonce,
            Aad::from([is_last.into()]),
            content,
            &[],
            frame,
        )?)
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

    /// Replaces what `content` holds with the frame's content. After an error, its bytes must not be used.
    pub fn open(
        &mut self,
        frame: &Frame,
        stored: &[u8],
        content: &mut Vec<u8>,
    ) -> Result<(), FormatError> {
        let (attempt, sealed) = stored
            .split_first_chunk()
            .ok_or(FormatError::NotAuthentic)?;
        let (ciphertext, tag) = sealed
            .split_last_chunk::<TAG_BYTES>()
            .ok_or(FormatError::NotAuthentic)?;
        if self.attempt.get_or_insert(*attempt) != attempt {
            return Err(FormatError::NotAuthentic);
        }
        let nonce = nonce(*attempt, frame.index)?;
        content.resize(ciphertext.len(), 0);
        Ok(self.key.open_separate_gather(
            nonce,
            Aad::from([frame.is_last.into()]),
            ciphertext,
            tag,
            content,
        )?)
    }
}

fn nonce(attempt: Attempt, index: u32) -> Result<Nonce, FormatError> {
    Ok(Nonce::try_assume_unique_for_key(
        &[&attempt[..], &index.to_be_bytes()].concat(),
    )?)
}
