//! What the S3 proxy reads from clients and from its backend.

use cloudtaser_object_format::{Envelope, Header, Layout, ObjectKeys};
use cloudtaser_s3_proxy::s3::authentication::{AccessKeys, Authenticated, authenticate};
use cloudtaser_s3_proxy::s3::form::Form;
use cloudtaser_s3_proxy::s3::form_policy;
use cloudtaser_s3_proxy::s3::headers::Headers;
use cloudtaser_s3_proxy::s3::payload::Payload;
use cloudtaser_s3_proxy::s3::query::Query;
use cloudtaser_s3_proxy::s3::range::{ByteRange, parse_content_range};
use cloudtaser_s3_proxy::s3::request::Head;
use cloudtaser_s3_proxy::s3::stream::{Reader, of_bytes};
use cloudtaser_s3_proxy::s3::xml::Element;
use futures::FutureExt;

pub fn run(input: &[u8]) -> usize {
    let text = String::from_utf8_lossy(input);
    let envelope = Envelope {
        object_id: [0; 16],
        transit_key: String::new(),
        context: String::new(),
        wrapped_key: String::new(),
    };
    let keys = ObjectKeys::new(envelope, &vec![0; 32].into());
    assert!(Layout::from_tail(input, &keys).is_err());
    let header = Header::parse(input.trim_ascii());
    assert!(
        !header
            .as_ref()
            .is_ok_and(|header| header.open(&keys, "a/b").is_ok())
    );

    let document = Element::parse(input);
    if let Ok(query) = Query::parse(&text) {
        assert_eq!(
            Query::parse(&query.canonical()).unwrap().canonical(),
            query.canonical()
        );
    }
    let range = ByteRange::parse(&text).and_then(|range| range.within(1000));
    assert!(range.as_ref().is_none_or(|range| range.end <= 1000));
    crate::accepted([
        header.is_ok(),
        document.is_ok(),
        range.is_some(),
        parse_content_range(&text).is_some(),
        request(&text).is_some(),
        chunks(input).is_some(),
        form(input).is_some(),
    ])
}

/// A URL, and then a header on each line. None is signed with our key.
fn request(text: &str) -> Option<()> {
    let mut lines = text.lines();
    let uri = lines.next()?.parse().ok()?;
    let mut headers = Head::default().headers;
    for line in lines {
        let (name, value) = line.split_once(": ")?;
        headers.set(name, value).ok()?;
    }
    let mut head =
        Head::parse(Head::default().method, &uri, headers, &["localhost".into()]).ok()?;
    let keys = AccessKeys::from([("key".into(), vec![7; 16].into())]);
    assert!(authenticate(&mut head, &keys, "2026-01-01T00:00:00Z".parse().ok()?).is_err());
    Some(())
}

fn chunks(input: &[u8]) -> Option<()> {
    let authenticated = Authenticated {
        payload_hash: "STREAMING-UNSIGNED-PAYLOAD-TRAILER".into(),
        signer: None,
    };
    let payload = Payload::checked(
        &Head::default().headers,
        authenticated,
        of_bytes(input.to_vec()),
    )
    .ok()?;
    Reader::new(payload.stream)
        .read_to_end(input.len())
        .now_or_never()?
        .ok()
        .map(drop)
}

fn form(input: &[u8]) -> Option<()> {
    let reader = Reader::new(of_bytes(input.to_vec()));
    let form = Form::read(
        "multipart/form-data; boundary=b",
        input.len() as u64,
        reader,
    )
    .now_or_never()?
    .ok()?;
    let keys = AccessKeys::from([("key".into(), vec![7; 16].into())]);
    assert!(form_policy::check(&form.fields, &keys, Default::default()).is_err());
    form.into_file().now_or_never()?.ok().map(drop)
}
