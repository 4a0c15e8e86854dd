//! Starts an upload in parts, takes its parts, and aborts it. `complete` ends it.

use std::sync::Arc;

use cloudtaser_object_format::sizes::MAX_PARTS;
use cloudtaser_object_format::{Description, Part};
use hyper::{HeaderMap, Method, StatusCode};

use super::plain::request_for;
use super::sealing::Sealing;
use super::uploads::{self, Upload};
use super::{Proxy, Reply, stored};
use crate::backend::BackendRequest;
use crate::s3::checksum::Hasher;
use crate::s3::error::{Error, Result};
use crate::s3::headers::{self, Headers};
use crate::s3::payload::Payload;
use crate::s3::request::Head;
use crate::s3::xml::Element;

const OF_THE_CHECKSUM: [&str; 2] = ["x-amz-checksum-algorithm", "x-amz-checksum-type"];

pub async fn serve_creation(proxy: &Arc<Proxy>, head: &Head) -> Result<Reply> {
    let (upload, of_backend) = create(proxy, head).await?;
    uploads::sweep_if_due(proxy, &head.target);
    let result = Element::root("InitiateMultipartUploadResult")
        .with("Bucket", &head.target.bucket)
        .with("Key", &head.target.key)
        .with("UploadId", upload.id);
    let mut reply = Reply::xml(&of_backend, &result)?;
    reply
        .headers
        .extend(head.headers.starting_with(&OF_THE_CHECKSUM));
    Ok(reply)
}

/// Also returns the backend's headers.
pub async fn create(proxy: &Proxy, head: &Head) -> Result<(Upload, HeaderMap)> {
    let [algorithm, kind] = OF_THE_CHECKSUM.map(|name| {
        head.headers
            .text(name)
            .unwrap_or_default()
            .to_ascii_lowercase()
    });
    if !algorithm.is_empty() {
        Hasher::new(&algorithm)?;
    }
    let keys = proxy.keys.for_a_new_object(&head.target.bucket).await?;
    let description = Description {
        metadata: stored::metadata_in(&head.headers),
        ..Description::default()
    };
    let request = BackendRequest::new(Method::POST, &head.target)
        .parameter("uploads", "")
        .headers(headers::for_a_new_object(&head.headers)?)
        .header(
            stored::HEADER,
            stored::seal(&description, &keys, &head.target)?,
        )?;
    let (of_backend, result) = proxy.backend.ask(request).await?;
    let id = result
        .get("UploadId")
        .ok_or_else(|| Error::unavailable("The backend gave the upload no id."))?;

    let upload = Upload::new(proxy, &head.target, &id);
    let is_of_content = kind == "full_object" || algorithm == "crc64nvme";
    let checksum = format!(
        "{algorithm}:{}",
        if is_of_content {
            "FULL_OBJECT"
        } else {
            "COMPOSITE"
        }
    );
    if let Err(error) = upload
        .write_record(proxy, &keys, checksum, &head.headers)
        .await
    {
        if let Err(error) = proxy.backend.send(upload.request(Method::DELETE)).await {
            tracing::debug!("cannot abort an upload that has no record: {error}");
        }
        let message = format!(
            "The proxy cannot write under {}: {}",
            proxy.upload_prefix, error.message
        );
        return Err(Error { message, ..error });
    }
    Ok((upload, of_backend))
}

pub async fn upload_part(proxy: &Proxy, head: &Head, payload: Payload) -> Result<Reply> {
    let number = head
        .query
        .number("partNumber")?
        .and_then(|number| u16::try_from(number).ok());
    let Some(number @ 1..=MAX_PARTS) = number else {
        return Err(Error::invalid_argument(format!(
            "A part's number is from 1 to {MAX_PARTS}."
        )));
    };
    let size = payload.known_length()?;
    let upload = Upload::named_in(proxy, head);
    let recorded = upload.read_record(proxy).await?;
    let is_staged = uploads::is_staged(Part { number, size });
    let request = if is_staged {
        BackendRequest::new(Method::PUT, &upload.staged(number)).headers(recorded.for_staged_parts)
    } else {
        request_for(head)
    };
    let sealing = Sealing::new(proxy, &recorded.keys, number, size, payload.stream)?;
    let answer = proxy
        .backend
        .send(sealing.into_body_of(request).await?)
        .await?;

    let mut headers = headers::for_client(
        &answer
            .headers
            .starting_with(&["etag", "x-amz-server-side-encryption"]),
    )?;
    if let Some(checksum) = payload.checksum.get() {
        checksum.add_to(&mut headers)?;
    }
    Ok(Reply::empty(StatusCode::OK, headers))
}

pub async fn abort(proxy: &Proxy, head: &Head) -> Result<Reply> {
    let upload = Upload::named_in(proxy, head);
    // Without an id, a backend might take this for the object's deletion.
    if upload.id.is_empty() {
        return Err(Error::invalid_argument("The upload's id is empty."));
    }
    let answer = proxy.backend.send(request_for(head)).await?;
    upload.clear(proxy).await;
    Ok(Reply::empty(
        answer.status,
        headers::for_client(&answer.headers)?,
    ))
}
