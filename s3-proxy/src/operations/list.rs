//! Listings, with true sizes and without what the proxy keeps for itself.

use std::collections::BTreeMap;

use cloudtaser_object_format::sizes::{MAX_PARTS, true_part_size, true_size};
use jiff::Timestamp;

use super::plain::request_for;
use super::uploads::{Upload, is_truncated};
use super::{Proxy, Reply};
use crate::s3::error::Result;
use crate::s3::request::Head;
use crate::s3::xml::Element;
use crate::s3::{etag, query};

const ENTRIES: [&str; 5] = [
    "CommonPrefixes",
    "Contents",
    "DeleteMarker",
    "Upload",
    "Version",
];
const MAX_PARTS_IN_A_PAGE: u64 = 1000;
const MAX_HIDDEN_PAGES: usize = 32;
/// Each element that says where the next page starts, and the parameter that takes it.
const MARKERS: [(&str, &str); 4] = [
    ("NextContinuationToken", "continuation-token"),
    ("NextKeyMarker", "key-marker"),
    ("NextMarker", "marker"),
    ("NextVersionIdMarker", "version-id-marker"),
];

/// A client that asks for one key takes an empty page for an empty bucket, so a page of hidden keys is passed over.
pub async fn objects(proxy: &Proxy, head: &Head) -> Result<Reply> {
    let mut request = request_for(head);
    let mut skipped = 0;
    loop {
        let (headers, mut page) = proxy.backend.ask(request).await?;
        let is_encoded = page.get("EncodingType").as_deref() == Some("url");
        let last_key = page
            .all("Contents")
            .last()
            .and_then(|entry| entry.get("Key"));
        let listed = page.children.len();
        page.children
            .retain(|entry| !proxy.is_hidden_entry(entry, is_encoded));
        let has_hidden = page.children.len() < listed;
        // Without it, a client of the first kind of listing would go on from the last key that it sees.
        let is_first_kind = !head.query.has("list-type") && !head.query.has("versions");
        if has_hidden
            && is_first_kind
            && is_truncated(&page)
            && let Some(key) = last_key
            && page
                .get("NextMarker")
                .is_none_or(|marker| marker.is_empty())
        {
            page.set("NextMarker", key);
        }

        let count = page
            .children
            .iter()
            .filter(|child| ENTRIES.contains(&child.name.as_str()))
            .count();
        if count > 0 || !has_hidden || !is_truncated(&page) || skipped == MAX_HIDDEN_PAGES {
            if page.get("KeyCount").is_some() {
                page.set("KeyCount", count);
            }
            page.children
                .iter_mut()
                .for_each(|entry| show_as_content(entry, true_size));
            return Reply::xml(&headers, &page);
        }
        skipped += 1;
        request = request_for(head);
        for (element, parameter) in MARKERS {
            if let Some(marker) = page.get(element).filter(|marker| !marker.is_empty()) {
                let is_a_key = is_encoded && matches!(parameter, "marker" | "key-marker");
                request.query.set(
                    parameter,
                    if is_a_key {
                        query::decode_form(&marker)?
                    } else {
                        marker
                    },
                );
            }
        }
    }
}

pub async fn uploads(proxy: &Proxy, head: &Head) -> Result<Reply> {
    let (headers, page) = proxy.backend.ask(request_for(head)).await?;
    Reply::xml(&headers, &page)
}

pub async fn parts(proxy: &Proxy, head: &Head) -> Result<Reply> {
    let after = head.query.number("part-number-marker")?.unwrap_or(0);
    let most = head
        .query
        .number("max-parts")?
        .unwrap_or(MAX_PARTS_IN_A_PAGE)
        .min(MAX_PARTS_IN_A_PAGE);
    let upload = Upload::named_in(proxy, head);
    let mut page = upload.parts_at_the_backend(proxy).await?;
    let own = page
        .all("Part")
        .filter_map(|entry| Some((entry.get("PartNumber")?.parse().ok()?, entry.clone())));
    let own = Vec::from_iter(own.filter(|(number, _)| *number != MAX_PARTS));

    // A part that was sent in both sizes is in both lists, and the later one counts.
    let mut all = [own, upload.staged_parts(proxy).await?].concat();
    all.sort_by_cached_key(|(_, entry)| {
        entry
            .get("LastModified")
            .and_then(|time| time.parse::<Timestamp>().ok())
    });
    let all = BTreeMap::from_iter(
        all.into_iter()
            .filter(|(number, _)| u64::from(*number) > after),
    );

    page.children
        .retain(|child| child.name != "Part" && !child.name.starts_with("Checksum"));
    page.set("PartNumberMarker", after);
    page.set("MaxParts", most);
    page.set("IsTruncated", all.len() as u64 > most);
    for (number, entry) in all.iter().take(most as usize) {
        let mut part = Element::new("Part").with("PartNumber", number);
        part.children.extend(
            ["LastModified", "ETag", "Size"]
                .iter()
                .flat_map(|name| entry.all(name))
                .cloned(),
        );
        show_as_content(&mut part, true_part_size);
        page.set("NextPartNumberMarker", number);
        page.children.push(part);
    }
    Reply::xml(&hyper::HeaderMap::new(), &page)
}

/// An object that is not encrypted shows with its own size, unless an encrypted one could have that.
fn show_as_content(entry: &mut Element, true_size: fn(u64) -> Option<u64>) {
    entry
        .children
        .retain(|child| !child.name.starts_with("Checksum"));
    if let Some(size) = entry
        .get("Size")
        .and_then(|size| true_size(size.parse().ok()?))
    {
        entry.set("Size", size);
    }
    if let Some(etag) = entry.get("ETag").filter(|etag| !etag.is_empty()) {
        entry.set("ETag", etag::for_client(&etag));
    }
}
