//! A string of Go holds any bytes, and one of `gotmpl` only UTF-8. So each byte that is not part of a character is held
//! as one of Unicode's last 128 code points, and a keystore passes through `base64Decode` unharmed.

use crate::error::Fault;

const BYTE_ZERO: u32 = 0x10_ff00;

pub fn to_text(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match byte_of(character) {
                // One of those code points itself is held as its four bytes.
                Some(_) => text.extend(
                    character
                        .encode_utf8(&mut [0; 4])
                        .bytes()
                        .filter_map(character_for),
                ),
                None => text.push(character),
            }
        }
        text.extend(chunk.invalid().iter().copied().filter_map(character_for));
    }
    text
}

pub fn from_text(text: &str) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(text.len());
    for character in text.chars() {
        match byte_of(character) {
            Some(byte) => bytes.push(byte),
            None => bytes.extend(character.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
    bytes
}

/// For a format that cannot hold other bytes.
pub fn only_text(text: &str) -> Result<String, Fault> {
    String::from_utf8(from_text(text)).map_err(|_| {
        Fault::because("was given bytes that are not text. Encode them with base64Encode")
    })
}

pub fn is_binary(text: &str) -> bool {
    text.chars().any(|character| byte_of(character).is_some())
}

fn character_for(byte: u8) -> Option<char> {
    char::from_u32(BYTE_ZERO + u32::from(byte))
}

fn byte_of(character: char) -> Option<u8> {
    let byte = u8::try_from(u32::from(character).checked_sub(BYTE_ZERO)?).ok()?;
    if byte.is_ascii() { None } else { Some(byte) }
}
