//! The operations that involve no content.

use hyper::Method;

use super::{Proxy, Reply, uploads};
use crate::backend::{self, BackendRequest};
use crate::s3::error::{Error, Result};
use crate::s3::etag;
use crate::s3::headers::{self, Headers};
use crate::s3::payload::Payload;
use crate::s3::request::Head;
use crate::s3::stream::Reader;
use crate::s3::xml::{self, Element};

/// Enough for a thousand of the longest keys to delete, and for ten thousand parts.
const MAX_DOCUMENT_BYTES: usize = 4 << 20;
const FOR_SETTINGS: [&str; 5] = [
    "x-amz-acl",
    "x-amz-bucket-object-lock-",
    "x-amz-grant-",
    "x-amz-object-ownership",
    "x-amz-transition-default-minimum-object-size",
];
const DOCUMENTS: [&str; 8] = [
    "AccessControlPolicy",
    "CreateBucketConfiguration",
    "LegalHold",
    "LifecycleConfiguration",
    "ObjectLockConfiguration",
    "Retention",
    "Tagging",
    "VersioningConfiguration",
];

/// Returns nothing for an empty body.
pub async fn read_document(payload: Payload) -> Result<Option<Element>> {
    let body = Reader::new(payload.stream)
        .read_to_end(MAX_DOCUMENT_BYTES)
        .await?;
    if body.is_empty() {
        Ok(None)
    } else {
        Element::parse(&body).map(Some)
    }
}

pub async fn forward(proxy: &Proxy, head: &Head, payload: Payload) -> Result<Reply> {
    let mut request = request_for(head).headers(head.headers.starting_with(&FOR_SETTINGS));
    if head.method == Method::DELETE {
        request = request.headers(headers::conditions(&head.headers, "")?);
    }
    if head.method == Method::PUT
        && let Some(document) = read_document(payload).await?
    {
        if !DOCUMENTS.contains(&document.name.as_str()) {
            return Err(Error::malformed_xml());
        }
        request = request.bytes(document.to_document());
    }
    let answer = proxy.backend.send(request).await?;
    let mut headers = headers::for_client(&answer.headers)?;
    headers.extend(answer.headers.starting_with(&["location"]));
    let body = answer.body.read_to_end(xml::MAX_BYTES).await?;
    Ok(Reply {
        status: answer.status,
        headers,
        body: backend::full(body),
    })
}

/// S3 deletes a bucket that has unfinished uploads, so what we keep for them must not stand in the way.
pub async fn delete_bucket(proxy: &Proxy, head: &Head) -> Result<Reply> {
    let answer = match proxy.backend.send(request_for(head)).await {
        Err(error) if error.code == "BucketNotEmpty" => {
            match uploads::clear_if_nothing_else_is_left(proxy, &head.target).await {
                Ok(true) => proxy.backend.send(request_for(head)).await?,
                Ok(false) => return Err(error),
                Err(cause) => {
                    tracing::debug!(code = ?cause.code, "cannot clear unfinished uploads out of a bucket");
                    return Err(error);
                }
            }
        }
        outcome => outcome?,
    };
    Ok(Reply::empty(
        answer.status,
        headers::for_client(&answer.headers)?,
    ))
}

pub async fn delete_objects(proxy: &Proxy, head: &Head, payload: Payload) -> Result<Reply> {
    let document = read_document(payload)
        .await?
        .filter(|document| document.name == "Delete");
    let mut document = document.ok_or_else(Error::malformed_xml)?;
    for object in document
        .children
        .iter_mut()
        .filter(|child| child.name == "Object")
    {
        let key = object.get("Key").ok_or_else(Error::malformed_xml)?;
        proxy.check_not_hidden(&head.target.with_key(key))?;
        if let Some(etag) = object.get("ETag") {
            object.set("ETag", etag::for_backend(&etag));
        }
        if let Some(size) = object.get("Size") {
            let size = size.parse().map_err(|_| Error::malformed_xml())?;
            object.set("Size", cloudtaser_object_format::sizes::stored_size(size));
        }
    }
    let (headers, result) = proxy
        .backend
        .ask(request_for(head).bytes(document.to_document()))
        .await?;
    Reply::xml(&headers, &result)
}

/// The same request, without its body and with few of its headers.
pub fn request_for(head: &Head) -> BackendRequest {
    BackendRequest::new(head.method.clone(), &head.target)
        .query(&head.query)
        .headers(headers::for_any_request(&head.headers))
}
