//! Writes one object anew, on the condition that it is still the one that was read.

use std::ops::Range;

use cloudtaser_object_format::sizes::MAX_PARTS;
use hyper::{HeaderMap, Method, StatusCode};

use super::Job;
use crate::backend::BackendRequest;
use crate::operations::uploads::Upload;
use crate::operations::{Proxy, complete, get, multipart, put, stored};
use crate::s3::error::{Error, Result};
use crate::s3::headers::{Headers, METADATA_PREFIX, OF_CONTENT};
use crate::s3::payload::Payload;
use crate::s3::range::spelt;
use crate::s3::request::{Head, Target};
use crate::s3::stream::{ByteStream, Reader, Source, of_bytes};
use crate::s3::xml::Element;

/// A backend may not let an object be read and written at once. So a small one is held in memory, and any other goes up
/// in parts, which touch the object only at the end.
const MAX_BYTES_IN_MEMORY: u64 = 1 << 20;
const PART_BYTES: u64 = 64 << 20;
const MAX_ATTEMPTS: usize = 5;
const KEPT: [&str; 5] = [
    METADATA_PREFIX,
    "x-amz-object-lock-",
    "x-amz-server-side-encryption",
    "x-amz-storage-class",
    "x-amz-website-redirect-location",
];

pub struct Rewriter<'a> {
    pub proxy: &'a Proxy,
    pub job: Job,
    pub is_dry_run: bool,
}

pub enum Outcome {
    NotNeeded,
    Written { bytes: u64 },
}

/// The object as it was when its rewriting began.
struct Original<'a> {
    target: &'a Target,
    /// As the backend has them.
    stored_headers: HeaderMap,
    etag: String,
    tags: String,
    size: u64,
}

impl Rewriter<'_> {
    pub async fn rewrite(&self, target: &Target) -> Result<Outcome> {
        let mut attempt = 1;
        loop {
            match self.try_once(target).await {
                Err(error) if error.code == "NoSuchKey" => return Ok(Outcome::NotNeeded),
                Err(error) if attempt < MAX_ATTEMPTS && is_worth_another_attempt(&error) => {
                    attempt += 1
                }
                outcome => return outcome,
            }
        }
    }

    async fn try_once(&self, target: &Target) -> Result<Outcome> {
        let stored_headers = self.head(target).await?;
        let is_needed = match (self.job, stored_headers.contains_key(stored::HEADER)) {
            (Job::Encrypt, is_encrypted) => !is_encrypted,
            (Job::Rekey, false) => false,
            (Job::Rekey, true) => !self
                .proxy
                .keys
                .is_current(&stored::header_in(&stored_headers)?.envelope),
        };
        if !is_needed {
            return Ok(Outcome::NotNeeded);
        }
        let as_read = match self.job {
            Job::Encrypt => stored_headers.clone(),
            Job::Rekey => {
                let mut read = get::read(
                    self.proxy,
                    &Head::internal(Method::HEAD, target, HeaderMap::new()),
                )
                .await?;
                read.headers.set("content-length", read.size.to_string())?;
                read.headers
            }
        };
        let size = as_read
            .text("content-length")
            .and_then(|size| size.parse().ok());
        let size =
            size.ok_or_else(|| Error::unavailable("The backend does not tell the object's size."))?;
        if self.is_dry_run {
            return Ok(Outcome::Written { bytes: size });
        }

        let mut write = Head::internal(
            Method::PUT,
            target,
            as_read.starting_with(&[&OF_CONTENT[..], &KEPT].concat()),
        );
        let tags = self.tags(target).await?;
        if !tags.is_empty() {
            write.headers.set("x-amz-tagging", &tags)?;
        }
        let etag = stored_headers.text("etag").unwrap_or_default().to_owned();
        write.headers.set("if-match", &etag)?;
        let original = Original {
            target,
            stored_headers,
            etag,
            tags,
            size,
        };
        if size <= MAX_BYTES_IN_MEMORY {
            let content = Reader::new(self.read(&original, 0..size).await?)
                .read_to_end(size as usize)
                .await?;
            self.check_unchanged(&original).await?;
            put::put_object(
                self.proxy,
                &write,
                Payload::unchecked(size, of_bytes(content)),
            )
            .await?;
        } else {
            let (upload, _) = multipart::create(self.proxy, &write).await?;
            if let Err(error) = self.write_in_parts(&original, &upload).await {
                if let Err(error) =
                    multipart::abort(self.proxy, &in_upload(Method::DELETE, &upload)).await
                {
                    tracing::warn!("cannot abort an upload: {error}");
                }
                return Err(error);
            }
        }
        Ok(Outcome::Written { bytes: size })
    }

    async fn write_in_parts(&self, original: &Original<'_>, upload: &Upload) -> Result<()> {
        let part_bytes = PART_BYTES.max(original.size.div_ceil(u64::from(MAX_PARTS) - 1));
        let mut list = Element::root("CompleteMultipartUpload");
        for (number, start) in (1..).zip((0..original.size).step_by(part_bytes as usize)) {
            let end = original.size.min(start + part_bytes);
            let mut head = in_upload(Method::PUT, upload);
            head.query.set("partNumber", number);
            let content = self.read(original, start..end).await?;
            let written =
                multipart::upload_part(self.proxy, &head, Payload::unchecked(end - start, content))
                    .await?;
            list.children.push(
                Element::new("Part")
                    .with("PartNumber", number)
                    .with("ETag", written.headers.text("etag").unwrap_or_default()),
            );
        }
        self.check_unchanged(original).await?;
        let mut head = in_upload(Method::POST, upload);
        head.headers.set("if-match", &original.etag)?;
        let list = list.to_document();
        complete::serve(
            self.proxy,
            &head,
            Payload::unchecked(list.len() as u64, of_bytes(list)),
        )
        .await
        .map(drop)
    }

    async fn read(&self, original: &Original<'_>, range: Range<u64>) -> Result<ByteStream> {
        let mut headers = HeaderMap::new();
        headers.set("if-match", &original.etag)?;
        if range != (0..original.size) {
            headers.set("range", format!("bytes={}", spelt(&range)))?;
        }
        Ok(match self.job {
            Job::Encrypt => self
                .proxy
                .backend
                .send(BackendRequest::new(Method::GET, original.target).headers(headers))
                .await?
                .body
                .into_stream(),
            Job::Rekey => {
                get::read(
                    self.proxy,
                    &Head::internal(Method::GET, original.target, headers),
                )
                .await?
                .content
            }
        })
    }

    /// `If-Match` misses new tags and metadata, and on some backends a deletion.
    async fn check_unchanged(&self, original: &Original<'_>) -> Result<()> {
        let has_its_tags = self.tags(original.target).await? == original.tags;
        let marks = [
            &OF_CONTENT[..],
            &KEPT,
            &[
                "etag",
                "last-modified",
                "x-amz-tagging-count",
                "x-amz-version-id",
            ],
        ]
        .concat();
        if !has_its_tags
            || self.head(original.target).await?.starting_with(&marks)
                != original.stored_headers.starting_with(&marks)
        {
            return Err(Error::new(
                StatusCode::PRECONDITION_FAILED,
                "PreconditionFailed",
                "The object keeps changing.",
            ));
        }
        Ok(())
    }

    /// Without the right to read them this fails, where an object's headers would only leave them out.
    async fn tags(&self, target: &Target) -> Result<String> {
        match self
            .proxy
            .backend
            .ask(BackendRequest::new(Method::GET, target).parameter("tagging", ""))
            .await
        {
            Ok((_, tagging)) => Ok(tagging.tags().canonical()),
            Err(error) if error.status == StatusCode::NOT_IMPLEMENTED => Ok(String::new()),
            Err(error) => Err(error),
        }
    }

    async fn head(&self, target: &Target) -> Result<HeaderMap> {
        match self
            .proxy
            .backend
            .send(BackendRequest::new(Method::HEAD, target))
            .await
        {
            Ok(answer) => Ok(answer.headers),
            Err(error) if error.status == StatusCode::NOT_FOUND => Err(Error {
                code: "NoSuchKey".into(),
                ..error
            }),
            Err(error) => Err(error),
        }
    }
}

fn in_upload(method: Method, upload: &Upload) -> Head {
    let mut head = Head::internal(method, &upload.target, HeaderMap::new());
    head.query.set("uploadId", &upload.id);
    head
}

fn is_worth_another_attempt(error: &Error) -> bool {
    matches!(
        error.status,
        StatusCode::PRECONDITION_FAILED | StatusCode::CONFLICT
    ) || error.status.is_server_error()
}
