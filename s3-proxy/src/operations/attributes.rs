//! `GetObjectAttributes`, from the object's header and trailer.

use cloudtaser_object_format::Layout;
use hyper::Method;

use super::{Proxy, Reply, get};
use crate::s3::error::Result;
use crate::s3::etag;
use crate::s3::headers::Headers;
use crate::s3::request::Head;
use crate::s3::xml::Element;

const MAX_PARTS_IN_A_PAGE: usize = 1000;

pub async fn serve(proxy: &Proxy, head: &Head) -> Result<Reply> {
    let mut read = head.clone();
    read.query.remove("attributes");
    let found = get::find(proxy, &read, Method::HEAD, None).await?;
    let stored = &found.answer.headers;
    let mut layout = None;
    if found.description.size.is_none() && !get::is_archived(stored) {
        layout = Some(get::layout_in_trailer(proxy, &read, stored, &found.keys, found.size).await?);
    }
    let lists = head
        .headers
        .get_all("x-amz-object-attributes")
        .iter()
        .filter_map(|list| list.to_str().ok());
    let mut document = Element::root("GetObjectAttributesResponse");
    for wanted in Vec::from_iter(lists.flat_map(|list| list.split(',')).map(str::trim)) {
        match (wanted, found.description.checksum.split_once(':')) {
            _ if document.all(wanted).next().is_some() => {}
            ("Checksum", Some((algorithm, value))) => {
                document.children.push(Element::new(wanted).with(
                    &format!("Checksum{}", algorithm.to_ascii_uppercase()),
                    value,
                ));
            }
            ("ETag", _) => document.set(
                wanted,
                etag::bare(&etag::for_client(stored.text("etag").unwrap_or_default())),
            ),
            ("ObjectParts", _) => document
                .children
                .extend(layout.iter().map(|layout| page_of_parts(head, layout))),
            ("ObjectSize", _) => document.set(wanted, found.size),
            ("StorageClass", _) => document.set(
                wanted,
                stored.text("x-amz-storage-class").unwrap_or("STANDARD"),
            ),
            _ => {}
        }
    }
    Reply::xml(
        &stored.starting_with(&["last-modified", "x-amz-version-id"]),
        &document,
    )
}

/// As in a read by `partNumber`, the parts count from one without a gap.
fn page_of_parts(head: &Head, layout: &Layout) -> Element {
    let number = |name| {
        head.headers
            .text(name)
            .and_then(|number| number.parse::<usize>().ok())
    };
    let count = layout.parts().len();
    let after = number("x-amz-part-number-marker").unwrap_or(0).min(count);
    let most = number("x-amz-max-parts")
        .unwrap_or(MAX_PARTS_IN_A_PAGE)
        .min(MAX_PARTS_IN_A_PAGE);
    let last = count.min(after + most);
    let mut page = Element::new("ObjectParts")
        .with("PartsCount", count)
        .with("PartNumberMarker", after)
        .with("NextPartNumberMarker", last)
        .with("MaxParts", most)
        .with("IsTruncated", last < count);
    for (position, part) in (1..).zip(layout.parts()).take(last).skip(after) {
        page.children.push(
            Element::new("Part")
                .with("PartNumber", position)
                .with("Size", part.size),
        );
    }
    page
}
