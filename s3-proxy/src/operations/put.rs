//! `PutObject`.

use cloudtaser_object_format::{Description, Layout};
use hyper::{Method, StatusCode};

use super::sealing::Sealing;
use super::{Proxy, Reply, stored};
use crate::backend::BackendRequest;
use crate::s3::error::Result;
use crate::s3::headers;
use crate::s3::payload::Payload;
use crate::s3::request::Head;

pub async fn put_object(proxy: &Proxy, head: &Head, payload: Payload) -> Result<Reply> {
    let size = payload.known_length()?;
    let layout = Layout::of_one_part(size)?;
    let keys = proxy.keys.for_a_new_object(&head.target.bucket).await?;
    let checksum = payload
        .checksum
        .get()
        .map(|checksum| format!("{}:{}", checksum.algorithm, checksum.value));
    let description = Description {
        size: Some(size),
        checksum: checksum.unwrap_or_default(),
        metadata: stored::metadata_in(&head.headers),
    };
    let request = BackendRequest::new(Method::PUT, &head.target)
        .headers(headers::for_a_new_object(&head.headers)?)
        .headers(headers::conditions(&head.headers, "")?)
        .header(
            stored::HEADER,
            stored::seal(&description, &keys, &head.target)?,
        )?;
    let sealing = Sealing::new(proxy, &keys, 1, size, payload.stream)?
        .with_trailer(layout.trailer(&keys.object)?);
    let answer = proxy
        .backend
        .send(sealing.into_body_of(request).await?)
        .await?;

    let mut headers = headers::for_client(&answer.headers)?;
    if let Some(checksum) = payload.checksum.get() {
        checksum.add_to(&mut headers)?;
    }
    Ok(Reply::empty(StatusCode::OK, headers))
}
