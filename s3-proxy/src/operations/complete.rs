//! `CompleteMultipartUpload`. The trailer goes up as the backend's last possible part, behind a staged part if there is one.

use std::collections::BTreeMap;

use cloudtaser_object_format::sizes::{MAX_PARTS, true_part_size};
use cloudtaser_object_format::{FormatError, Layout, Part};
use futures::StreamExt;
use hyper::{HeaderMap, Method};

use super::plain::read_document;
use super::uploads::{Upload, is_staged};
use super::{Proxy, Reply};
use crate::backend::BackendRequest;
use crate::eu::data_keys::Keys;
use crate::s3::checksum::{self, Checksum};
use crate::s3::error::{Error, Result};
use crate::s3::etag;
use crate::s3::headers::{self, Headers};
use crate::s3::payload::Payload;
use crate::s3::query::encode_path;
use crate::s3::request::Head;
use crate::s3::stream::{Source, of_bytes};
use crate::s3::xml::Element;

/// A part that the client names, as the backend has it.
struct Named {
    part: Part,
    stored_size: u64,
    etag: String,
}

pub async fn serve(proxy: &Proxy, head: &Head, payload: Payload) -> Result<Reply> {
    let list = read_document(payload)
        .await?
        .ok_or_else(Error::malformed_xml)?;
    let upload = Upload::named_in(proxy, head);
    let recorded = upload.read_record(proxy).await?;
    let named = find_parts(proxy, &upload, &list).await?;
    let checksum = check_as_announced(head, &list, &named, &recorded.checksum)?;
    let conditions = headers::conditions(&head.headers, "")?;
    let (of_backend, mut result) = join(proxy, &upload, &recorded.keys, &named, conditions).await?;

    result
        .children
        .retain(|child| !child.name.starts_with("Checksum"));
    result.set("Location", encode_path(&format!("/{}", head.target.name())));
    result.set(
        "ETag",
        etag::for_client(&result.get("ETag").unwrap_or_default()),
    );
    if let Some((checksum, kind)) = checksum {
        result.set(&element_for(&checksum.algorithm), checksum.value);
        result.set("ChecksumType", kind);
    }
    Reply::xml(&of_backend, &result)
}

async fn find_parts(proxy: &Proxy, upload: &Upload, list: &Element) -> Result<Vec<Named>> {
    let (at_backend, staged) = tokio::try_join!(
        upload.parts_at_the_backend(proxy),
        upload.staged_parts(proxy)
    )?;
    let own_parts = at_backend
        .all("Part")
        .filter_map(|entry| Some((entry.get("PartNumber")?.parse().ok()?, entry)));
    let own_parts = own_parts.filter(|(number, _)| *number != MAX_PARTS);
    let mut sizes = BTreeMap::new();
    for (number, entry) in own_parts.chain(staged.iter().map(|(number, entry)| (*number, entry))) {
        let etag = etag::for_backend(&entry.get("ETag").unwrap_or_default());
        sizes.insert(
            (number, etag),
            entry.get("Size").and_then(|size| size.parse::<u64>().ok()),
        );
    }

    let mut named = Vec::<Named>::new();
    for entry in list.all("Part") {
        let number: u64 = entry
            .get("PartNumber")
            .and_then(|number| number.trim().parse().ok())
            .ok_or_else(Error::malformed_xml)?;
        if named
            .last()
            .is_some_and(|before| u64::from(before.part.number) >= number)
        {
            return Err(Error::bad_request(
                "InvalidPartOrder",
                "The parts are not in the order of their numbers.",
            ));
        }
        let etag = etag::for_backend(&entry.get("ETag").unwrap_or_default());
        let unknown = || {
            Error::bad_request(
                "InvalidPart",
                format!("No part {number} with this ETag was uploaded."),
            )
        };
        let number = u16::try_from(number).map_err(|_| unknown())?;
        let stored_size = sizes
            .get(&(number, etag.clone()))
            .copied()
            .flatten()
            .ok_or_else(unknown)?;
        let size = true_part_size(stored_size).ok_or(FormatError::NotAuthentic)?;
        named.push(Named {
            part: Part { number, size },
            stored_size,
            etag,
        });
    }
    let (_last, others) = named.split_last().ok_or_else(Error::malformed_xml)?;
    if let Some(small) = others.iter().find(|named| is_staged(named.part)) {
        return Err(Error::bad_request(
            "EntityTooSmall",
            format!(
                "Part {} is under 5 MiB, and is not the last.",
                small.part.number
            ),
        ));
    }
    Ok(named)
}

/// Each part was checked against its checksum when it came. Returns the object's, and its type, if the list has them all.
fn check_as_announced<'a>(
    head: &Head,
    list: &Element,
    named: &[Named],
    kind: &'a str,
) -> Result<Option<(Checksum, &'a str)>> {
    let size: u64 = named.iter().map(|named| named.part.size).sum();
    if head
        .headers
        .text("x-amz-mp-object-size")
        .is_some_and(|announced| announced != size.to_string())
    {
        return Err(Error::bad_request(
            "InvalidRequest",
            "The parts do not have the size that was announced.",
        ));
    }
    let (algorithm, kind) = kind.split_once(':').unwrap_or_default();
    let values: Option<Vec<_>> = list
        .all("Part")
        .map(|entry| entry.get(&element_for(algorithm)))
        .collect();
    let parts = Vec::from_iter(
        values
            .iter()
            .flatten()
            .zip(named)
            .map(|(value, named)| (value.as_str(), named.part.size)),
    );
    let whole = if values.is_some() {
        checksum::of_parts(algorithm, kind == "FULL_OBJECT", &parts)
    } else {
        None
    };
    let whole = whole.map(|value| Checksum {
        algorithm: algorithm.into(),
        value,
    });
    if let Some(sent) = Checksum::in_headers(&head.headers)? {
        let Some(whole) = &whole else {
            return Err(Error::bad_request(
                "InvalidRequest",
                "To check the object's checksum, the proxy needs that of each part in the list.",
            ));
        };
        if sent.value != whole.value && format!("{}-{}", sent.value, named.len()) != whole.value {
            return Err(sent.mismatch());
        }
    }
    Ok(whole.map(|whole| (whole, kind)))
}

async fn join(
    proxy: &Proxy,
    upload: &Upload,
    keys: &Keys,
    named: &[Named],
    conditions: HeaderMap,
) -> Result<(HeaderMap, Element)> {
    let layout = Layout::new(&Vec::from_iter(named.iter().map(|named| named.part)))?;
    let trailer = layout.trailer(&keys.object)?;
    let request = upload
        .request(Method::PUT)
        .parameter("partNumber", MAX_PARTS);
    let request = match named.last().filter(|last| is_staged(last.part)) {
        Some(last) => {
            let read = BackendRequest::new(Method::GET, &upload.staged(last.part.number))
                .header("if-match", &last.etag)?;
            let staged = proxy.backend.send(read).await?.body.into_stream();
            request.stream(
                last.stored_size + trailer.len() as u64,
                staged.chain(of_bytes(trailer)).boxed(),
            )
        }
        None => request.bytes(trailer),
    };
    let last = proxy.backend.send(request).await?;

    let mut list = Element::root("CompleteMultipartUpload");
    let mut add = |number: u16, etag: &str| {
        list.children.push(
            Element::new("Part")
                .with("PartNumber", number)
                .with("ETag", etag),
        )
    };
    for named in named.iter().filter(|named| !is_staged(named.part)) {
        add(named.part.number, &named.etag);
    }
    add(MAX_PARTS, last.headers.text("etag").unwrap_or_default());
    let completed = proxy
        .backend
        .ask(
            upload
                .request(Method::POST)
                .headers(conditions)
                .bytes(list.to_document()),
        )
        .await?;
    upload.clear(proxy).await;
    Ok(completed)
}

fn element_for(algorithm: &str) -> String {
    format!("Checksum{}", algorithm.to_ascii_uppercase())
}
