use cloudtaser_protocol::text::hex_digest;
use futures::{FutureExt, StreamExt, stream};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::s3::signature::Signer;

const SEED: &str = "the request's signature";

fn signer() -> Signer {
    Signer::new(&b"secret".to_vec().into(), "20260101T000000Z", "eu")
}

fn encode(chunks: &[Vec<u8>], is_signed: bool) -> Vec<u8> {
    let mut body = Vec::new();
    let mut previous = SEED.to_owned();
    for chunk in chunks.iter().chain([&Vec::new()]) {
        previous = signer().sign_chunk(&previous, &hex_digest(chunk));
        let extension = if is_signed {
            format!(";chunk-signature={previous}")
        } else {
            String::new()
        };
        body.extend(format!("{:x}{extension}\r\n", chunk.len()).bytes());
        if !chunk.is_empty() {
            body.extend([chunk, &b"\r\n"[..]].concat());
        }
    }
    let mut crc = Hasher::new("crc32").unwrap();
    crc.update(&chunks.concat());
    let line = format!("x-amz-checksum-crc32:{}\n", BASE64.encode(&crc.finish()));
    body.extend(format!("{line}\r\n").bytes());
    if is_signed {
        body.extend(
            format!(
                "x-amz-trailer-signature:{}\r\n\r\n",
                signer().sign_trailer(&previous, &line)
            )
            .bytes(),
        );
    }
    body
}

fn decode(body: &[u8], is_signed: bool, piece_size: usize) -> Result<Vec<u8>> {
    let mut headers = HeaderMap::new();
    headers.set("x-amz-trailer", "x-amz-checksum-crc32")?;
    let kind = if is_signed {
        "AWS4-HMAC-SHA256"
    } else {
        "UNSIGNED"
    };
    let authenticated = Authenticated {
        payload_hash: format!("STREAMING-{kind}-PAYLOAD-TRAILER"),
        signer: Some((signer(), SEED.into())),
    };
    let pieces = Vec::from_iter(
        body.chunks(piece_size)
            .map(|piece| Ok(Bytes::copy_from_slice(piece))),
    );
    let payload = Payload::checked(&headers, authenticated, stream::iter(pieces).boxed())?;
    Reader::new(payload.stream)
        .read_to_end(usize::MAX)
        .now_or_never()
        .unwrap()
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn chunks_give_their_content_or_an_error_however_they_arrive(
        chunks in prop::collection::vec(prop::collection::vec(any::<u8>(), 1..40), 0..4),
        is_signed: bool,
        piece_size in 1..200usize,
        place: prop::sample::Index,
    ) {
        let mut body = encode(&chunks, is_signed);
        prop_assert_eq!(decode(&body, is_signed, piece_size).unwrap(), chunks.concat());
        let cut = &body[..place.index(body.trim_ascii_end().len())];
        prop_assert!(decode(cut, is_signed, piece_size).is_err());
        *place.get_mut(&mut body) ^= 1;
        if let Ok(content) = decode(&body, is_signed, piece_size) {
            prop_assert_eq!(content, chunks.concat());
        }
    }
}
