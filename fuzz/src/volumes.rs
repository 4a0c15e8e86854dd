//! What whoever can write to a disk chooses, and the names that go into the EU's records of volumes.

use cloudtaser_protocol::volume::{ClaimName, VolumeId};

use crate::header::Token;

pub fn run(input: &[u8]) -> usize {
    let text = String::from_utf8_lossy(input);
    let has_segments = |path: String, count| {
        assert!(
            path.split('/').count() == count
                && !path.contains(['?', '%', '#'])
                && !path.contains("..")
        )
    };
    crate::accepted([
        Token::from_metadata(&text)
            .inspect(|token| has_segments(token.volume.to_string(), 1))
            .is_ok(),
        text.parse::<VolumeId>()
            .inspect(|id| has_segments(id.to_string(), 1))
            .is_ok(),
        text.parse::<ClaimName>()
            .inspect(|claim| has_segments(claim.to_string(), 2))
            .is_ok(),
    ])
}
