//! The type for every secret value and token, and its own protobuf encoding.

use std::fmt;

use data_encoding::BASE64_NOPAD;
use prost::DecodeError;
use prost::bytes::{Buf, BufMut};
use prost::encoding::{self, DecodeContext, WireType};
use zeroize::{Zeroize, Zeroizing};

/// A secret value or token. It cannot be displayed or serialised to text, and is wiped on drop.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secret(Zeroizing<Vec<u8>>);

impl Secret {
    /// Line breaks and padding are optional. The decoder's error describes the value, so it goes no further.
    pub fn from_base64(encoded: &[u8]) -> Option<Self> {
        let mut text = Zeroizing::new(encoded.to_vec());
        text.retain(|byte| !byte.is_ascii_whitespace());
        while text.ends_with(b"=") {
            text.pop();
        }
        BASE64_NOPAD.decode(&text).ok().map(Self::from)
    }

    pub fn expose(&self) -> &[u8] {
        &self.0
    }

    /// Returns `None` unless the bytes are UTF-8, as a token's are.
    pub fn expose_text(&self) -> Option<&str> {
        str::from_utf8(&self.0).ok()
    }
}

impl crate::wire::Variable {
    /// A variable without a value counts as empty.
    pub fn expose(&self) -> &[u8] {
        self.value.as_ref().map(Secret::expose).unwrap_or_default()
    }

    /// Whether it is a variable or a file that the annotations ask for, and not something that stand-ins need.
    pub fn is_annotated(&self) -> bool {
        self.form() == crate::wire::variable::Form::Value && self.field_of.is_empty()
    }
}

impl From<Vec<u8>> for Secret {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Zeroizing::new(bytes))
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        text.into_bytes().into()
    }
}

impl<'de> serde::Deserialize<'de> for Secret {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(Self::from)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// The generated messages derive `Hash`, so their fields need it.
impl std::hash::Hash for Secret {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.expose().hash(state);
    }
}

const VALUE_TAG: u32 = 1;

// This is written by hand, since prost's own decoder for `bytes` makes a copy that only a wiping allocator wipes.
impl prost::Message for Secret {
    fn encode_raw(&self, buf: &mut impl BufMut) {
        encoding::bytes::encode(VALUE_TAG, &*self.0, buf);
    }

    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        buf: &mut impl Buf,
        ctx: DecodeContext,
    ) -> Result<(), DecodeError> {
        if tag != VALUE_TAG {
            return encoding::skip_field(wire_type, tag, buf, ctx);
        }
        encoding::check_wire_type(WireType::LengthDelimited, wire_type)?;
        // Frames are decoded from one slice, so the chunk holds the whole field.
        let mut field = buf.chunk();
        let length = prost::decode_length_delimiter(&mut field)?;
        if let Some(value) = field.get(..length) {
            *self = value.to_vec().into();
        }
        // This moves past the field, and fails if the field is cut short.
        encoding::skip_field(wire_type, tag, buf, ctx)
    }

    fn encoded_len(&self) -> usize {
        encoding::bytes::encoded_len(VALUE_TAG, &*self.0)
    }

    fn clear(&mut self) {
        self.0.zeroize();
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::wire::Variable;

    #[test]
    fn base64_may_be_wrapped_and_padded_or_not() {
        assert_eq!(
            Secret::from_base64(b"YW\r\nJjZA==\n").unwrap().expose(),
            b"abcd"
        );
        assert_eq!(Secret::from_base64(b"YWJjZA").unwrap().expose(), b"abcd");
        assert_eq!(Secret::from_base64(b"YW=JjZA"), None);
    }

    #[test]
    fn a_message_that_holds_one_prints_without_it() {
        let variable = Variable {
            value: Some(String::from("hunter2").into()),
            ..Variable::default()
        };
        assert!(format!("{variable:?}").contains("value: Some(Secret(..)),"));
    }

    #[test]
    fn a_value_that_is_cut_short_is_an_error() {
        assert_eq!(Secret::decode(&b"\x0a\x02ab"[..]).unwrap().expose(), b"ab");
        assert!(Secret::decode(&b"\x0a\x03ab"[..]).is_err());
    }
}
