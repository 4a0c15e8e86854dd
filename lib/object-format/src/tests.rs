use cloudtaser_protocol::text::hex_digest;
use data_encoding::HEXLOWER;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::Value;

use super::sizes::*;
use super::*;

fn keys() -> ObjectKeys {
    let envelope = Envelope {
        object_id: std::array::from_fn(|index| index as u8),
        transit_key: "transit/keys/shop".into(),
        context: "s3:demo".into(),
        wrapped_key: "vault:v1:not-a-real-ciphertext".into(),
    };
    ObjectKeys::new(envelope, &vec![0x42; 32].into())
}

fn content(size: u64) -> Vec<u8> {
    (0..size).map(|offset| (offset % 251) as u8).collect()
}

fn seal(layout: &Layout, attempt: u8) -> Vec<u8> {
    let content = content(layout.size());
    let mut rest = &content[..];
    let mut body = Vec::new();
    let mut frame = Vec::new();
    for part in layout.parts() {
        let mut sealer = PartSealer::new(&keys(), part.number).unwrap();
        sealer.attempt = [attempt; 8];
        let mut pieces = rest
            .split_off(..part.size as usize)
            .unwrap()
            .chunks(FRAME_BYTES as usize)
            .peekable();
        while let Some(piece) = pieces.next() {
            sealer
                .seal(piece, pieces.peek().is_none(), &mut frame)
                .unwrap();
            body.extend(&frame);
        }
    }
    [body, layout.trailer(&keys()).unwrap()].concat()
}

fn open(body: Vec<u8>) -> Result<Vec<u8>, FormatError> {
    let layout = Layout::from_tail(&body, &keys())?;
    if true_size(body.len() as u64) != Some(layout.size()) {
        return Err(FormatError::NotAuthentic);
    }
    let mut content = Vec::new();
    let mut piece = Vec::new();
    let mut opener = PartOpener::new(&keys(), 0)?;
    while let Some(frame) = layout.frame_at(content.len() as u64) {
        if opener.number != frame.part_number {
            opener = PartOpener::new(&keys(), frame.part_number)?;
        }
        let stored = &body[frame.stored.start as usize..frame.stored.end as usize];
        opener.open(&frame, stored, &mut piece)?;
        content.extend(&piece);
    }
    Ok(content)
}

/// Another implementation has made them, from the published text.
#[test]
fn the_published_vectors_hold() {
    let vectors: Value = serde_json::from_str(include_str!(
        "../../../docs/reference/object-format-vectors.json"
    ))
    .unwrap();
    let objects = vectors["objects"].as_array().unwrap();
    assert_eq!(objects.len(), 4);
    for vector in objects {
        let parts: Vec<(u16, u64)> = serde_json::from_value(vector["parts"].clone()).unwrap();
        let layout = Layout::new(&Vec::from_iter(
            parts.iter().map(|&(number, size)| Part { number, size }),
        ))
        .unwrap();
        let body = seal(&layout, 0xa1);
        assert_eq!(hex_digest(&body), vector["body_sha256"]);
        if let Some(whole) = vector["body"].as_str() {
            assert_eq!(HEXLOWER.encode(&body), whole);
        }
        let description = Description {
            size: (parts.len() == 1).then_some(layout.size()),
            checksum: String::new(),
            metadata: vec![("colour".into(), b"blue: dark".into())],
        };
        let header = description
            .seal_with_nonce(&keys(), "demo/a/b", [0xb2; 12])
            .unwrap();
        assert_eq!(header, vector["header"]);
        let header = Header::parse(header.as_bytes()).unwrap();
        assert_eq!(header.open(&keys(), "demo/a/b"), Ok(description));
        assert_eq!(
            header.open(&keys(), "demo/a/c"),
            Err(FormatError::NotAuthentic)
        );
        assert!(open(body) == Ok(content(layout.size())));
    }
}

#[test]
fn frames_of_two_attempts_do_not_mix() {
    let layout = Layout::of_one_part(2 * FRAME_BYTES).unwrap();
    let (first, second) = (seal(&layout, 1), seal(&layout, 2));
    let cut = stored_part_size(FRAME_BYTES) as usize;
    assert!(open([&first[..cut], &second[cut..]].concat()).is_err());
    assert!(open(first).is_ok() && open(second).is_ok());
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_parts_give_the_size_that_a_listing_inverts(
        count in prop_oneof![0..4u16, Just(MAX_PARTS - 1)],
        excess in prop_oneof![0..2u64, 0..1u64 << 30],
        last in prop_oneof![0..2u64, 0..1u64 << 32],
    ) {
        let mut parts = Vec::from_iter((1..=count).map(|number| Part { number, size: MIN_PART_BYTES + excess }));
        parts.push(Part { number: MAX_PARTS, size: last });
        let layout = Layout::new(&parts).unwrap();
        let trailer = layout.trailer(&keys()).unwrap();
        let frames: u64 = parts.iter().map(|part| stored_part_size(part.size)).sum();
        prop_assert_eq!(true_size(frames + trailer.len() as u64), Some(layout.size()));
        prop_assert_eq!(true_part_size(stored_part_size(last)), Some(last));
        prop_assert!(trailer.len() as u64 <= longest_trailer(layout.size()));
        prop_assert_eq!(Layout::from_tail(&trailer, &keys()), Ok(layout));
    }

    #[test]
    fn a_changed_or_missing_byte_is_noticed(size in prop_oneof![0..100u64, 0..140_000u64], place: prop::sample::Index) {
        let body = seal(&Layout::of_one_part(size).unwrap(), 1);
        let (mut changed, mut shorter) = (body.clone(), body.clone());
        *place.get_mut(&mut changed) ^= 1;
        shorter.remove(place.index(body.len()));
        prop_assert!(open(changed).is_err() && open(shorter).is_err());
        prop_assert!(open(body) == Ok(content(size)));
    }
}
