//! Tries whether the backend refuses a write whose `If-Match` fails. Some ignore it, and a concurrent write would be lost.

use anyhow::{Context, Result, bail};
use hyper::{Method, StatusCode};

use crate::backend::BackendRequest;
use crate::operations::Proxy;
use crate::operations::uploads::Upload;
use crate::s3::headers::Headers;
use crate::s3::request::Target;
use crate::s3::xml::Element;

const OTHER_ETAG: &str = "\"00000000000000000000000000000000\"";

pub async fn check_are_honoured(proxy: &Proxy, bucket: &Target) -> Result<()> {
    let probe = bucket.with_key(format!(
        "{}probe-{:016x}",
        proxy.upload_prefix,
        fastrand::u64(..)
    ));
    let write = || BackendRequest::new(Method::PUT, &probe).bytes("probe");
    let written = proxy
        .backend
        .send(write())
        .await
        .with_context(|| format!("cannot write to {}", probe.name()))?;

    let in_one_piece = proxy
        .backend
        .send(write().header("if-match", OTHER_ETAG)?)
        .await
        .map(drop);
    let in_parts = write_in_parts(proxy, &probe).await;
    let mut deletion = BackendRequest::new(Method::DELETE, &probe);
    if let Some(version) = written.headers.text("x-amz-version-id") {
        deletion = deletion.parameter("versionId", version);
    }
    if let Err(error) = proxy.backend.send(deletion).await {
        tracing::warn!("cannot delete {}: {error}", probe.name());
    }
    for outcome in [in_one_piece, in_parts] {
        match outcome {
            Err(error) if error.status == StatusCode::PRECONDITION_FAILED => {}
            Err(error) if error.status != StatusCode::NOT_IMPLEMENTED => {
                return Err(error).context("cannot try a write with a condition");
            }
            _ => bail!(
                "the backend does not honour If-Match on a write, so a concurrent write could be lost. Nothing was changed. \
                 Stop all else that writes there, and pass --no-other-writers"
            ),
        }
    }
    Ok(())
}

async fn write_in_parts(proxy: &Proxy, probe: &Target) -> crate::s3::error::Result<()> {
    let (_, created) = proxy
        .backend
        .ask(BackendRequest::new(Method::POST, probe).parameter("uploads", ""))
        .await?;
    let upload = Upload::new(proxy, probe, &created.get("UploadId").unwrap_or_default());
    let part = proxy
        .backend
        .send(
            upload
                .request(Method::PUT)
                .parameter("partNumber", 1)
                .bytes("probe"),
        )
        .await?;
    let mut list = Element::root("CompleteMultipartUpload");
    list.children.push(
        Element::new("Part")
            .with("PartNumber", 1)
            .with("ETag", part.headers.text("etag").unwrap_or_default()),
    );
    let completed = proxy
        .backend
        .ask(
            upload
                .request(Method::POST)
                .header("if-match", OTHER_ETAG)?
                .bytes(list.to_document()),
        )
        .await;
    if completed.is_err() {
        proxy.backend.send(upload.request(Method::DELETE)).await?;
    }
    completed.map(drop)
}
