//! What the proxy keeps in the bucket while an upload in parts is unfinished, so that any replica can go on with it.
//!
//! ```text
//! PREFIX/HASH/record    the object's envelope
//! PREFIX/HASH/00003     a staged part
//! ```
//!
//! The trailer has to be the last part, and S3 lets nothing follow a part that is small or has the last number. So such a
//! part is staged, encrypted, and joins the trailer at the completion.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use cloudtaser_object_format::sizes::{MAX_PARTS, MIN_PART_BYTES};
use cloudtaser_object_format::{Description, FormatError, Header, Part};
use cloudtaser_protocol::text::hex_digest;
use hyper::{HeaderMap, Method, StatusCode};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::Proxy;
use crate::backend::BackendRequest;
use crate::eu::data_keys::Keys;
use crate::s3::error::{Error, Result};
use crate::s3::headers::Headers;
use crate::s3::request::{Head, Target};
use crate::s3::xml::Element;

const RECORD: &str = "record";
const OF_ENCRYPTION: [&str; 1] = ["x-amz-server-side-encryption"];
const RECORD_FORMAT: u32 = 1;
const MAX_RECORD_BYTES: usize = 16 * 1024;
const SWEEP_AFTER: SignedDuration = SignedDuration::from_hours(1);
/// Of a thousand entries each. That is more than the parts of one upload.
const MAX_PAGES: usize = 12;

pub struct Upload {
    pub target: Target,
    pub id: String,
    folder: String,
}

#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    key: String,
    upload_id: String,
    header: String,
    /// A bucket's policy may demand these headers of every write.
    encryption: BTreeMap<String, String>,
}

/// What an upload's record says.
pub struct Recorded {
    pub keys: Keys,
    /// The algorithm and the type that the client has named, with a colon between them.
    pub checksum: String,
    pub for_staged_parts: HeaderMap,
}

pub fn is_staged(part: Part) -> bool {
    part.size < MIN_PART_BYTES || part.number == MAX_PARTS
}

impl Upload {
    pub fn new(proxy: &Proxy, target: &Target, id: &str) -> Self {
        let hash: String = hex_digest(format!("{}\0{id}", target.plain_key()).as_bytes())
            .chars()
            .take(32)
            .collect();
        Self {
            target: target.clone(),
            id: id.into(),
            folder: format!("{}{hash}/", proxy.upload_prefix),
        }
    }

    pub fn named_in(proxy: &Proxy, head: &Head) -> Self {
        Self::new(
            proxy,
            &head.target,
            head.query.get("uploadId").unwrap_or_default(),
        )
    }

    pub fn request(&self, method: Method) -> BackendRequest {
        BackendRequest::new(method, &self.target).parameter("uploadId", &self.id)
    }

    pub fn staged(&self, number: u16) -> Target {
        self.target.with_key(format!("{}{number:05}", self.folder))
    }

    pub async fn write_record(
        &self,
        proxy: &Proxy,
        keys: &Keys,
        checksum: String,
        of_client: &HeaderMap,
    ) -> Result<()> {
        let header = Description {
            checksum,
            ..Description::default()
        }
        .seal(&keys.object, &self.sealed_name())?;
        let headers = of_client.starting_with(&OF_ENCRYPTION);
        let encryption = headers
            .keys()
            .filter_map(|name| Some((name.to_string(), headers.text(name.as_str())?.into())))
            .collect();
        let record = Record {
            format: RECORD_FORMAT,
            key: self.target.key.clone(),
            upload_id: self.id.clone(),
            header,
            encryption,
        };
        let json = serde_json::to_vec(&record).map_err(Error::unavailable)?;
        proxy
            .backend
            .send(
                BackendRequest::new(Method::PUT, &self.record())
                    .headers(headers)
                    .bytes(json),
            )
            .await
            .map(drop)
    }

    pub async fn read_record(&self, proxy: &Proxy) -> Result<Recorded> {
        let record = read_record_at(proxy, &self.record()).await?;
        let header = Header::parse(record.header.as_bytes())?;
        let keys = proxy.keys.for_stored(&header.envelope).await?;
        let checksum = header.open(&keys.object, &self.sealed_name())?.checksum;
        let mut headers = HeaderMap::new();
        for (name, value) in &record.encryption {
            headers.set(name, value)?;
        }
        Ok(Recorded {
            keys,
            checksum,
            for_staged_parts: headers.starting_with(&OF_ENCRYPTION),
        })
    }

    /// Each is a listing's `Contents`.
    pub async fn staged_parts(&self, proxy: &Proxy) -> Result<Vec<(u16, Element)>> {
        let with_number = |entry: Element| {
            Some((
                entry.get("Key")?.strip_prefix(&self.folder)?.parse().ok()?,
                entry,
            ))
        };
        Ok(list(proxy, &self.target, &self.folder)
            .await?
            .into_iter()
            .filter_map(with_number)
            .collect())
    }

    /// Returns the backend's first page, with the parts of all pages.
    pub async fn parts_at_the_backend(&self, proxy: &Proxy) -> Result<Element> {
        let (_, mut all) = proxy.backend.ask(self.request(Method::GET)).await?;
        let mut next = next_page_marker(&all, "NextPartNumberMarker");
        for _ in 1..MAX_PAGES {
            let Some(marker) = next else { break };
            let (_, page) = proxy
                .backend
                .ask(
                    self.request(Method::GET)
                        .parameter("part-number-marker", marker),
                )
                .await?;
            next = next_page_marker(&page, "NextPartNumberMarker");
            all.children.extend(page.all("Part").cloned());
        }
        Ok(all)
    }

    /// After a failure, a sweep tries again.
    pub async fn clear(&self, proxy: &Proxy) {
        if let Err(error) = delete_all_under(proxy, &self.target, &self.folder).await {
            tracing::warn!(
                bucket = self.target.bucket,
                "cannot clear up after an upload: {error}"
            );
        }
    }

    fn record(&self) -> Target {
        self.target.with_key(format!("{}{RECORD}", self.folder))
    }

    /// No object's name starts with a slash, so a record never passes for an object's header.
    fn sealed_name(&self) -> String {
        format!(
            "/{}/{}\0{}",
            self.target.bucket,
            self.target.plain_key(),
            self.id
        )
    }
}

/// Clears up after the uploads that were ended past the proxy, as by a lifecycle rule.
pub fn sweep_if_due(proxy: &Arc<Proxy>, target: &Target) {
    if !proxy.sweeps.begin_if_due(&target.bucket, Instant::now()) {
        return;
    }
    tracing::debug!(bucket = target.bucket, "sweeping abandoned uploads");
    let proxy = proxy.clone();
    let target = target.clone();
    tokio::spawn(async move {
        if let Err(error) = sweep(&proxy, &target).await {
            tracing::warn!(
                bucket = target.bucket,
                "cannot sweep abandoned uploads: {error}"
            );
        }
    });
}

async fn sweep(proxy: &Proxy, bucket: &Target) -> Result<()> {
    let mut last_folder = String::new();
    for entry in list(proxy, bucket, &proxy.upload_prefix).await? {
        let key = entry.get("Key").unwrap_or_default();
        let folder = key.trim_end_matches(|c| c != '/');
        let is_ours = folder.len() == proxy.upload_prefix.len() + 33;
        let written = entry
            .get("LastModified")
            .and_then(|time| time.parse::<Timestamp>().ok());
        if !is_ours
            || folder == last_folder
            || written.is_none_or(|time| Timestamp::now().duration_since(time) < SWEEP_AFTER)
        {
            continue;
        }
        last_folder = folder.into();
        let look_up = async {
            let record =
                read_record_at(proxy, &bucket.with_key(format!("{folder}{RECORD}"))).await?;
            let upload = Upload::new(proxy, &bucket.with_key(record.key), &record.upload_id);
            proxy
                .backend
                .ask(upload.request(Method::GET).parameter("max-parts", 1))
                .await
        };
        match look_up.await {
            Ok(_) => {}
            Err(error) if error.code == "NoSuchUpload" => {
                delete_all_under(proxy, bucket, folder).await?
            }
            Err(error) => {
                tracing::debug!(code = ?error.code, "cannot tell whether an upload has ended, so its record stays")
            }
        }
    }
    Ok(())
}

/// Returns whether it has cleared anything.
pub async fn clear_if_nothing_else_is_left(proxy: &Proxy, bucket: &Target) -> Result<bool> {
    let listing = |name, value| {
        BackendRequest::new(Method::GET, bucket)
            .parameter(name, value)
            .parameter("encoding-type", "url")
    };
    let (_, page) = match proxy.backend.ask(listing("versions", "")).await {
        Err(error) if error.status == StatusCode::NOT_IMPLEMENTED => {
            proxy.backend.ask(listing("list-type", "2")).await?
        }
        outcome => outcome?,
    };
    let entries = Vec::from_iter(
        page.children
            .iter()
            .filter(|child| child.get("Key").is_some()),
    );
    let has_only_ours = !entries.is_empty()
        && !is_truncated(&page)
        && entries
            .iter()
            .all(|entry| proxy.is_hidden_entry(entry, true));
    if has_only_ours {
        delete_all_under(proxy, bucket, &proxy.upload_prefix).await?;
    }
    Ok(has_only_ours)
}

pub fn is_truncated(page: &Element) -> bool {
    page.get("IsTruncated").as_deref() == Some("true")
}

fn next_page_marker(page: &Element, name: &str) -> Option<String> {
    if is_truncated(page) {
        page.get(name)
    } else {
        None
    }
}

async fn read_record_at(proxy: &Proxy, place: &Target) -> Result<Record> {
    let answer = match proxy
        .backend
        .send(BackendRequest::new(Method::GET, place))
        .await
    {
        Err(error) if error.code == "NoSuchKey" => {
            return Err(Error::new(
                StatusCode::NOT_FOUND,
                "NoSuchUpload",
                "The upload has ended, or never began.",
            ));
        }
        outcome => outcome?,
    };
    let record =
        serde_json::from_slice::<Record>(&answer.body.read_to_end(MAX_RECORD_BYTES).await?).ok();
    Ok(record
        .filter(|record| record.format == RECORD_FORMAT)
        .ok_or(FormatError::NotAuthentic)?)
}

async fn list(proxy: &Proxy, in_bucket: &Target, prefix: &str) -> Result<Vec<Element>> {
    let first_page = || {
        BackendRequest::new(Method::GET, &in_bucket.with_key(""))
            .parameter("list-type", 2)
            .parameter("prefix", prefix)
    };
    let mut entries = Vec::new();
    let mut request = first_page();
    for _ in 0..MAX_PAGES {
        let (_, page) = proxy.backend.ask(request).await?;
        entries.extend(page.all("Contents").cloned());
        match next_page_marker(&page, "NextContinuationToken") {
            Some(token) => request = first_page().parameter("continuation-token", token),
            None => break,
        }
    }
    Ok(entries)
}

/// A bucket with versions would keep what is deleted by its key alone. Not every backend or policy allows more.
async fn delete_all_under(proxy: &Proxy, in_bucket: &Target, prefix: &str) -> Result<()> {
    let deletion_of = |entry: &Element| {
        let key = entry.get("Key").filter(|key| key.starts_with(prefix))?;
        Some(BackendRequest::new(
            Method::DELETE,
            &in_bucket.with_key(key),
        ))
    };
    let by_version = async {
        let listing = BackendRequest::new(Method::GET, &in_bucket.with_key(""))
            .parameter("versions", "")
            .parameter("prefix", prefix);
        let (_, page) = proxy.backend.ask(listing).await?;
        for entry in page.all("Version").chain(page.all("DeleteMarker")) {
            if let (Some(request), Some(version)) = (deletion_of(entry), entry.get("VersionId")) {
                proxy
                    .backend
                    .send(request.parameter("versionId", version))
                    .await?;
            }
        }
        Ok::<_, Error>(page.name == "ListVersionsResult" && !is_truncated(&page))
    };
    match by_version.await {
        Ok(true) => return Ok(()),
        Ok(false) => {
            tracing::debug!("deleting by key, since the backend did not list every version")
        }
        Err(error) => {
            tracing::debug!(code = ?error.code, "deleting by key, since deleting by version failed")
        }
    }
    for entry in list(proxy, in_bucket, prefix).await? {
        if let Some(request) = deletion_of(&entry) {
            proxy.backend.send(request).await?;
        }
    }
    Ok(())
}
