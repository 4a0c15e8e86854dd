//! In gRPC each message follows a zero, for "not compressed", and its length.

pub fn frame(message: &[u8]) -> Option<Vec<u8>> {
    Some(
        [
            &[0],
            &u32::try_from(message.len()).ok()?.to_be_bytes()[..],
            message,
        ]
        .concat(),
    )
}

/// The one message of a reply.
pub fn unframe(reply: &[u8]) -> Option<&[u8]> {
    let (length, message) = reply.strip_prefix(&[0])?.split_first_chunk()?;
    (u32::from_be_bytes(*length) as usize == message.len()).then_some(message)
}
