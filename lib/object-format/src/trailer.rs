//! The trailer has the parts and a copy of the envelope, so the body alone can be recovered.
//!
//! ```text
//! zeros | (number, size) of each part | envelope | envelope's length | count of parts | HMAC-SHA256 | CTS3
//! ```

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::hmac;

use crate::sizes::{END_BYTES, MAC_BYTES, MAGIC_BYTES, stored_size};
use crate::{FormatError, Layout, ObjectKeys, Part};

const MAGIC: &[u8; MAGIC_BYTES] = b"CTS3";
const ENTRY_BYTES: usize = 10;

impl Layout {
    pub fn trailer(&self, keys: &ObjectKeys) -> Result<Vec<u8>, FormatError> {
        let envelope = keys.envelope.encode()?;
        let length = (stored_size(self.size()) - self.trailer_start()) as usize;
        let used = self.parts().len() * ENTRY_BYTES + envelope.len() + END_BYTES;
        let mut trailer = vec![0; length.checked_sub(used).ok_or(FormatError::TooLarge)?];
        for part in self.parts() {
            trailer.extend(part.number.to_be_bytes());
            trailer.extend(part.size.to_be_bytes());
        }
        trailer.extend(&envelope);
        trailer.extend((envelope.len() as u16).to_be_bytes());
        trailer.extend((self.parts().len() as u16).to_be_bytes());
        trailer.extend(hmac::sign(&keys.for_trailer()?, &trailer).as_ref());
        trailer.extend(MAGIC);
        Ok(trailer)
    }

    /// `tail` is the end of a stored body, and has at least its trailer.
    pub fn from_tail(tail: &[u8], keys: &ObjectKeys) -> Result<Self, FormatError> {
        let parts = claimed_parts(tail).ok_or(FormatError::NotAuthentic)?;
        let layout = Self::new(&parts).map_err(|_| FormatError::NotAuthentic)?;
        layout.check_tail(tail, keys)?;
        Ok(layout)
    }

    pub fn check_tail(&self, tail: &[u8], keys: &ObjectKeys) -> Result<(), FormatError> {
        let expected = self.trailer(keys)?;
        let found = tail.rchunks(expected.len()).next().unwrap_or_default();
        Ok(verify_slices_are_equal(found, &expected)?)
    }
}

fn claimed_parts(tail: &[u8]) -> Option<Vec<Part>> {
    let (rest, _mac_and_magic) = tail.split_last_chunk::<{ MAC_BYTES + MAGIC_BYTES }>()?;
    let (rest, count) = rest.split_last_chunk()?;
    let (rest, envelope_length) = rest.split_last_chunk()?;
    let end = rest
        .len()
        .checked_sub(u16::from_be_bytes(*envelope_length).into())?;
    let start = end.checked_sub(usize::from(u16::from_be_bytes(*count)) * ENTRY_BYTES)?;
    let (entries, _) = rest.get(start..end)?.as_chunks::<ENTRY_BYTES>();
    let to_part = |[high, low, size @ ..]: &[u8; ENTRY_BYTES]| Part {
        number: u16::from_be_bytes([*high, *low]),
        size: u64::from_be_bytes(*size),
    };
    Some(entries.iter().map(to_part).collect())
}
