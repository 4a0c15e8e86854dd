//! `CopyObject` and `UploadPartCopy`.

use cloudtaser_object_format::Description;
use hyper::{HeaderMap, Method, StatusCode};
use jiff::Timestamp;

use super::get::{self, Found};
use super::{Proxy, Reply, multipart, put, stored};
use crate::backend::BackendRequest;
use crate::s3::error::{Error, Result};
use crate::s3::etag;
use crate::s3::headers::{self, Headers, METADATA_PREFIX, OF_CONTENT};
use crate::s3::payload::Payload;
use crate::s3::query;
use crate::s3::range::ByteRange;
use crate::s3::request::{Head, Target};
use crate::s3::xml::Element;

const SOURCE_PREFIX: &str = "x-amz-copy-source-";
const CHANGES_OF_STORAGE: [&str; 3] = [
    "x-amz-server-side-encryption",
    "x-amz-storage-class",
    "x-amz-website-redirect-location",
];

pub async fn copy_object(proxy: &Proxy, head: &Head) -> Result<Reply> {
    let source = source_of(proxy, head)?;
    let replaces_metadata = replaces(head, "x-amz-metadata-directive")?;
    let is_onto_itself = source.target == head.target && !source.query.has("versionId");
    if is_onto_itself
        && !replaces_metadata
        && head.headers.starting_with(&CHANGES_OF_STORAGE).is_empty()
    {
        return Err(Error::bad_request(
            "InvalidRequest",
            "This copy of an object onto itself changes nothing.",
        ));
    }
    let found = get::find(proxy, &source, Method::HEAD, None)
        .await
        .map_err(as_fault_of_a_source)?;
    // Otherwise a copy could bring back a version of the key that `rekey` has just left behind. A backend may not let an
    // object be read and written at once.
    if proxy.keys.is_current(&found.keys.object.envelope) || source.target == head.target {
        copy_at_the_backend(proxy, head, &source, found, replaces_metadata).await
    } else {
        copy_through_the_proxy(proxy, head, &source, replaces_metadata).await
    }
}

pub async fn copy_part(proxy: &Proxy, head: &Head) -> Result<Reply> {
    let mut source = source_of(proxy, head)?;
    let mut last_byte = None;
    if let Some(range) = head.headers.text("x-amz-copy-source-range") {
        let Some(ByteRange::From {
            last: Some(last), ..
        }) = ByteRange::parse(range)
        else {
            return Err(Error::invalid_argument(
                "x-amz-copy-source-range is bytes=FIRST-LAST.",
            ));
        };
        last_byte = Some(last);
        source.headers.set("range", range)?;
    }
    let read = get::read(proxy, &source)
        .await
        .map_err(as_fault_of_a_source)?;
    if last_byte >= Some(read.size) {
        return Err(Error::bad_request(
            "InvalidRange",
            "The range goes past the source's end.",
        ));
    }
    let written =
        multipart::upload_part(proxy, head, Payload::unchecked(read.length, read.content)).await?;
    reply_for("CopyPartResult", &read.headers, &written.headers)
}

/// The body stays as it is. Only the header is sealed anew, for the new name.
async fn copy_at_the_backend(
    proxy: &Proxy,
    head: &Head,
    source: &Head,
    found: Found,
    replaces_metadata: bool,
) -> Result<Reply> {
    let mut headers = headers::for_a_new_object(&head.headers)?;
    let mut description: Description = found.description;
    if replaces_metadata {
        description.metadata = stored::metadata_in(&head.headers);
    } else {
        OF_CONTENT
            .iter()
            .for_each(|name| drop(headers.remove(*name)));
        headers.extend(found.answer.headers.starting_with(&OF_CONTENT));
    }
    let mut name = query::encode_path(&format!("/{}", source.target.name()));
    if source.query.has("versionId") {
        name += &format!("?{}", source.query.canonical());
    }
    let request = BackendRequest::new(Method::PUT, &head.target)
        .headers(headers)
        .headers(headers::conditions(&head.headers, "")?)
        .header("x-amz-copy-source", name)?
        .header(
            "x-amz-copy-source-if-match",
            found.answer.headers.text("etag").unwrap_or_default(),
        )?
        .header("x-amz-metadata-directive", "REPLACE")?
        .header(
            stored::HEADER,
            stored::seal(&description, &found.keys, &head.target)?,
        )?;
    let (of_backend, mut result) = match proxy.backend.ask(request).await {
        Err(error)
            if error.status == StatusCode::PRECONDITION_FAILED
                && headers::conditions(&head.headers, "")?.is_empty() =>
        {
            return Err(Error::unavailable(
                "The source was replaced while it was copied.",
            ));
        }
        outcome => outcome?,
    };
    result
        .children
        .retain(|child| !child.name.starts_with("Checksum"));
    result.set(
        "ETag",
        etag::for_client(&result.get("ETag").unwrap_or_default()),
    );
    Reply::xml(&of_backend, &result)
}

async fn copy_through_the_proxy(
    proxy: &Proxy,
    head: &Head,
    source: &Head,
    replaces_metadata: bool,
) -> Result<Reply> {
    let read = get::read(proxy, source)
        .await
        .map_err(as_fault_of_a_source)?;
    let mut write = head.clone();
    if !replaces_metadata {
        let described = [&OF_CONTENT[..], &[METADATA_PREFIX]].concat();
        for name in head.headers.starting_with(&described).keys() {
            write.headers.remove(name);
        }
        write.headers.extend(read.headers.starting_with(&described));
    }
    if !replaces(head, "x-amz-tagging-directive")? {
        write.headers.remove("x-amz-tagging");
        write
            .headers
            .extend(tags_as_header(proxy, source, &read.headers).await?);
    }
    write.headers.remove("x-amz-tagging-directive");
    let written =
        put::put_object(proxy, &write, Payload::unchecked(read.length, read.content)).await?;
    reply_for("CopyObjectResult", &read.headers, &written.headers)
}

/// `headers` are those of the object, which say whether it has any tag.
async fn tags_as_header(proxy: &Proxy, object: &Head, headers: &HeaderMap) -> Result<HeaderMap> {
    let mut header = HeaderMap::new();
    if headers
        .text("x-amz-tagging-count")
        .is_some_and(|count| count != "0")
    {
        let (_, tagging) = proxy
            .backend
            .ask(
                BackendRequest::new(Method::GET, &object.target)
                    .query(&object.query)
                    .parameter("tagging", ""),
            )
            .await?;
        header.set("x-amz-tagging", tagging.tags().canonical())?;
    }
    Ok(header)
}

/// A request to read the source. Its conditions are the client's, with ETags that `get` leaves as they are.
fn source_of(proxy: &Proxy, head: &Head) -> Result<Head> {
    let text = head.headers.text("x-amz-copy-source").unwrap_or_default();
    let (path, version) = text
        .split_once("?versionId=")
        .map_or((text, None), |(path, version)| (path, Some(version)));
    let target = Target::parse(&query::decode(path)?)?;
    if target.key.is_empty() {
        return Err(Error::invalid_argument("x-amz-copy-source is BUCKET/KEY."));
    }
    proxy.check_not_hidden(&target)?;
    let mut source = Head::internal(
        Method::GET,
        &target,
        headers::conditions(&head.headers, SOURCE_PREFIX)?,
    );
    if let Some(version) = version {
        source.query.set("versionId", query::decode(version)?);
    }
    Ok(source)
}

fn replaces(head: &Head, directive: &str) -> Result<bool> {
    match head.headers.text(directive) {
        None | Some("COPY") => Ok(false),
        Some("REPLACE") => Ok(true),
        Some(_) => Err(Error::invalid_argument(format!(
            "{directive} is COPY or REPLACE."
        ))),
    }
}

fn as_fault_of_a_source(error: Error) -> Error {
    match error.status {
        StatusCode::NOT_MODIFIED => Error::new(
            StatusCode::PRECONDITION_FAILED,
            "PreconditionFailed",
            "The source does not meet the condition.",
        ),
        StatusCode::RANGE_NOT_SATISFIABLE => Error::bad_request("InvalidRange", error.message),
        _ => Error {
            headers: Box::default(),
            ..error
        },
    }
}

fn reply_for(name: &str, of_source: &HeaderMap, of_copy: &HeaderMap) -> Result<Reply> {
    let result = Element::root(name)
        .with("LastModified", format!("{:.3}", Timestamp::now()))
        .with("ETag", of_copy.text("etag").unwrap_or_default());
    let mut reply = Reply::xml(&of_copy.starting_with(&["x-amz-"]), &result)?;
    if let Some(version) = of_source.get("x-amz-version-id") {
        reply.headers.set("x-amz-copy-source-version-id", version)?;
    }
    Ok(reply)
}
