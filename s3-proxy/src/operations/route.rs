//! The operations that the proxy supports. A request that is none of them never reaches the backend.

use std::sync::Arc;

use hyper::Method;

use super::{Proxy, Reply, attributes, complete, copy, get, list, multipart, plain, put};
use crate::s3::error::{Error, Result};
use crate::s3::headers;
use crate::s3::payload::Payload;
use crate::s3::request::Head;

const OF_A_LISTING: &[&str] = &[
    "continuation-token",
    "delimiter",
    "encoding-type",
    "fetch-owner",
    "list-type",
    "marker",
    "max-keys",
    "prefix",
    "start-after",
];
const OF_VERSIONS: &[&str] = &[
    "versions",
    "delimiter",
    "encoding-type",
    "key-marker",
    "max-keys",
    "prefix",
    "version-id-marker",
];
const OF_UPLOADS: &[&str] = &[
    "uploads",
    "delimiter",
    "encoding-type",
    "key-marker",
    "max-uploads",
    "prefix",
    "upload-id-marker",
];
const OF_A_READ: &[&str] = &[
    "partNumber",
    "response-cache-control",
    "response-content-disposition",
    "response-content-encoding",
    "response-content-language",
    "response-content-type",
    "response-expires",
    "versionId",
];
/// Their documents hold no content, and make the backend write no object.
const BUCKET_SETTINGS: [&str; 6] = [
    "acl",
    "lifecycle",
    "location",
    "object-lock",
    "tagging",
    "versioning",
];
const OBJECT_SETTINGS: [&str; 4] = ["acl", "legal-hold", "retention", "tagging"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    AbortUpload,
    Bucket,
    CompleteUpload,
    CopyObject,
    CopyPart,
    CreateUpload,
    DeleteBucket,
    DeleteObject,
    DeleteObjects,
    GetAttributes,
    GetObject,
    HeadObject,
    ListObjects,
    ListParts,
    ListUploads,
    PutObject,
    Settings,
    UploadPart,
}

impl Operation {
    pub fn of(head: &Head) -> Result<Self> {
        headers::check_supported(&head.headers)?;
        let chosen = match (head.target.bucket.is_empty(), head.target.key.is_empty()) {
            (true, _) if head.method == Method::GET => Some((
                Self::Bucket,
                vec![
                    "bucket-region",
                    "continuation-token",
                    "max-buckets",
                    "prefix",
                ],
            )),
            (true, _) => None,
            (false, true) => on_a_bucket(head),
            (false, false) => on_an_object(head),
        };
        let (operation, parameters) =
            chosen.ok_or_else(|| Error::not_implemented(format!("this {}", head.method)))?;
        match head
            .query
            .0
            .iter()
            .find(|(name, _)| !parameters.contains(&name.as_str()))
        {
            Some((name, _)) => Err(Error::not_implemented(format!(
                "?{name} in this {}",
                head.method
            ))),
            None => Ok(operation),
        }
    }

    pub async fn run(self, proxy: &Arc<Proxy>, head: &Head, payload: Payload) -> Result<Reply> {
        proxy.check_not_hidden(&head.target)?;
        proxy.keys.check_is_granted().await?;
        match self {
            Self::AbortUpload => multipart::abort(proxy, head).await,
            Self::Bucket | Self::DeleteObject | Self::Settings => {
                plain::forward(proxy, head, payload).await
            }
            Self::CompleteUpload => complete::serve(proxy, head, payload).await,
            Self::CopyObject => copy::copy_object(proxy, head).await,
            Self::CopyPart => copy::copy_part(proxy, head).await,
            Self::CreateUpload => multipart::serve_creation(proxy, head).await,
            Self::DeleteBucket => plain::delete_bucket(proxy, head).await,
            Self::DeleteObjects => plain::delete_objects(proxy, head, payload).await,
            Self::GetAttributes => attributes::serve(proxy, head).await,
            Self::GetObject | Self::HeadObject => get::serve(proxy, head).await,
            Self::ListObjects => list::objects(proxy, head).await,
            Self::ListParts => list::parts(proxy, head).await,
            Self::ListUploads => list::uploads(proxy, head).await,
            Self::PutObject => put::put_object(proxy, head, payload).await,
            Self::UploadPart => multipart::upload_part(proxy, head, payload).await,
        }
    }
}

/// Each of these two also returns the parameters that the operation may have.
fn on_a_bucket(head: &Head) -> Option<(Operation, Vec<&'static str>)> {
    let has = |name| head.query.has(name);
    let setting = BUCKET_SETTINGS.into_iter().find(|name| has(name));
    Some(match (head.method.as_str(), setting) {
        ("GET" | "PUT", Some(setting)) | ("DELETE", Some(setting @ ("lifecycle" | "tagging"))) => {
            (Operation::Settings, vec![setting])
        }
        ("GET", None) if has("uploads") => (Operation::ListUploads, OF_UPLOADS.into()),
        ("GET", None) if has("versions") => (Operation::ListObjects, OF_VERSIONS.into()),
        ("GET", None) => (Operation::ListObjects, OF_A_LISTING.into()),
        ("HEAD" | "PUT", None) => (Operation::Bucket, Vec::new()),
        ("DELETE", None) => (Operation::DeleteBucket, Vec::new()),
        ("POST", None) if has("delete") => (Operation::DeleteObjects, vec!["delete"]),
        _ => return None,
    })
}

fn on_an_object(head: &Head) -> Option<(Operation, Vec<&'static str>)> {
    let in_upload = head.query.has("uploadId");
    let copies = head.headers.contains_key("x-amz-copy-source");
    let setting = OBJECT_SETTINGS
        .into_iter()
        .find(|name| head.query.has(name));
    Some(match (head.method.as_str(), setting) {
        // A backend that does not know the setting might take the request for one about the object itself.
        ("GET" | "PUT", Some(setting)) | ("DELETE", Some(setting @ "tagging")) if !copies => {
            (Operation::Settings, vec![setting, "versionId"])
        }
        ("GET", None) if in_upload => (
            Operation::ListParts,
            vec!["uploadId", "max-parts", "part-number-marker"],
        ),
        ("GET", None) if head.query.has("attributes") => {
            (Operation::GetAttributes, vec!["attributes", "versionId"])
        }
        ("GET", None) => (Operation::GetObject, OF_A_READ.into()),
        ("HEAD", None) => (Operation::HeadObject, OF_A_READ.into()),
        ("PUT", None) if in_upload && copies => {
            (Operation::CopyPart, vec!["uploadId", "partNumber"])
        }
        ("PUT", None) if in_upload => (Operation::UploadPart, vec!["uploadId", "partNumber"]),
        ("PUT", None) if copies => (Operation::CopyObject, Vec::new()),
        ("PUT", None) => (Operation::PutObject, Vec::new()),
        ("POST", None) if in_upload => (Operation::CompleteUpload, vec!["uploadId"]),
        ("POST", None) if head.query.has("uploads") => (Operation::CreateUpload, vec!["uploads"]),
        ("DELETE", None) if in_upload => (Operation::AbortUpload, vec!["uploadId"]),
        ("DELETE", None) => (Operation::DeleteObject, vec!["versionId"]),
        _ => return None,
    })
}
