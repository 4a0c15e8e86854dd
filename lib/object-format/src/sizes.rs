//! An object's stored size depends only on its true size, whatever its parts are. So a listing needs no other request.

pub const FRAME_BYTES: u64 = 64 * 1024;
pub(crate) const ATTEMPT_BYTES: usize = 8;
pub(crate) const TAG_BYTES: usize = 16;
pub(crate) const FRAME_OVERHEAD: u64 = (ATTEMPT_BYTES + TAG_BYTES) as u64;
/// As in S3, for each part but the last.
pub const MIN_PART_BYTES: u64 = 5 << 20;
pub const MAX_PARTS: u16 = 10_000;
pub const MAX_OBJECT_BYTES: u64 = MAX_PARTS as u64 * (5 << 30);
/// For a part's entry in the trailer, and the overhead of its short last frame.
const ROOM_OF_A_PART: u64 = 64;
pub(crate) const MAC_BYTES: usize = 32;
pub(crate) const MAGIC_BYTES: usize = 4;
/// The trailer's end: two counts, the MAC and the magic.
pub(crate) const END_BYTES: usize = 2 + 2 + MAC_BYTES + MAGIC_BYTES;
/// For the envelope and the trailer's end.
pub(crate) const FIXED_ROOM: u64 = 512;

pub fn stored_size(size: u64) -> u64 {
    let size = size.min(MAX_OBJECT_BYTES);
    size + FRAME_OVERHEAD * (size / FRAME_BYTES) + longest_trailer(size)
}

/// Returns nothing for a size that no encrypted object has.
pub fn true_size(stored: u64) -> Option<u64> {
    invert(stored_size, stored)
}

pub fn longest_trailer(size: u64) -> u64 {
    let most_parts = (size / MIN_PART_BYTES + 1).min(MAX_PARTS.into());
    ROOM_OF_A_PART * most_parts + FIXED_ROOM
}

pub fn stored_part_size(size: u64) -> u64 {
    let size = size.min(MAX_OBJECT_BYTES);
    size + FRAME_OVERHEAD * size.div_ceil(FRAME_BYTES)
}

pub fn true_part_size(stored: u64) -> Option<u64> {
    invert(stored_part_size, stored)
}

/// Both functions only ever rise.
fn invert(function: fn(u64) -> u64, stored: u64) -> Option<u64> {
    let mut low = 0;
    let mut high = stored.min(MAX_OBJECT_BYTES);
    while low < high {
        let middle = low.midpoint(high);
        if function(middle) < stored {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    (function(low) == stored).then_some(low)
}
