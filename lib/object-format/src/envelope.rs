//! All that it takes, beside the store, to get an object's keys.

use crate::FormatError;
use crate::sizes::{END_BYTES, FIXED_ROOM};

const VERSION: u8 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// It is random. A copy of the object keeps it.
    pub object_id: [u8; 16],
    /// Such as `transit/keys/shop`.
    pub transit_key: String,
    pub context: String,
    /// The data key as Transit has encrypted it, such as `vault:v1:…`.
    pub wrapped_key: String,
}

impl Envelope {
    pub(crate) fn encode(&self) -> Result<Vec<u8>, FormatError> {
        let mut bytes = vec![VERSION];
        bytes.extend(self.object_id);
        for text in [&self.transit_key, &self.context, &self.wrapped_key] {
            bytes.push(text.len().try_into().map_err(|_| FormatError::TooLarge)?);
            bytes.extend(text.as_bytes());
        }
        if (bytes.len() + END_BYTES) as u64 > FIXED_ROOM {
            return Err(FormatError::TooLarge);
        }
        Ok(bytes)
    }

    /// Also returns what follows it.
    pub(crate) fn decode(bytes: &[u8]) -> Result<(Self, &[u8]), FormatError> {
        match bytes.split_first() {
            Some((&VERSION, fields)) => {
                Self::decode_fields(fields).ok_or(FormatError::NotAuthentic)
            }
            Some((&later, _)) if later > VERSION => Err(FormatError::LaterVersion(later)),
            _ => Err(FormatError::NotAuthentic),
        }
    }

    fn decode_fields(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (object_id, mut rest) = bytes.split_first_chunk()?;
        let mut next_text = || {
            let length = *rest.split_off_first()?;
            String::from_utf8(rest.split_off(..usize::from(length))?.to_vec()).ok()
        };
        let envelope = Self {
            object_id: *object_id,
            transit_key: next_text()?,
            context: next_text()?,
            wrapped_key: next_text()?,
        };
        Some((envelope, rest))
    }
}
