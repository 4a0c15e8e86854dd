//! `GetObject` and `HeadObject`.
//!
//! Where a range lies in the stored body depends on the object's parts. The first request goes by a guess, which its
//! answer nearly always confirms. Otherwise a second follows, for that same object.

use std::ops::Range;
use std::sync::Arc;

use cloudtaser_object_format::sizes::{MAX_OBJECT_BYTES, longest_trailer, stored_size, true_size};
use cloudtaser_object_format::{Description, FormatError, Layout};
use futures::{StreamExt, TryStreamExt};
use hyper::{HeaderMap, Method, StatusCode};

use super::buffers::Buffers;
use super::opening::Opening;
use super::{Proxy, Reply, stored};
use crate::backend::{self, Answer, BackendRequest};
use crate::eu::data_keys::Keys;
use crate::s3::checksum::Checksum;
use crate::s3::error::{Error, Result};
use crate::s3::headers::{self, Headers};
use crate::s3::range::{ByteRange, parse_content_range, spelt};
use crate::s3::request::Head;
use crate::s3::stream::{ByteStream, Source, of_bytes};

/// Each further one means that the object was replaced between two requests.
const MAX_ATTEMPTS: usize = 3;

pub struct Read {
    pub status: StatusCode,
    /// For the client.
    pub headers: HeaderMap,
    pub length: u64,
    /// Of the whole object.
    pub size: u64,
    pub content: ByteStream,
}

#[derive(Clone, Copy, PartialEq)]
enum Wanted {
    Whole,
    Range(ByteRange),
    Part(usize),
}

/// An object whose header has been verified.
pub struct Found {
    pub answer: Answer,
    pub keys: Keys,
    pub description: Description,
    pub size: u64,
    /// The part of the stored body that the answer has.
    in_answer: Range<u64>,
}

pub async fn serve(proxy: &Proxy, head: &Head) -> Result<Reply> {
    let Read {
        status,
        mut headers,
        length,
        content,
        ..
    } = read(proxy, head).await?;
    headers.set("content-length", length.to_string())?;
    headers.set("accept-ranges", "bytes")?;
    // From here on a fault can only break the connection, so the log has to say why.
    let metrics = proxy.metrics.clone();
    let name = head.target.name();
    let content = content.inspect_err(move |error| metrics.note_error(&name, error));
    Ok(Reply {
        status,
        headers,
        body: backend::streamed(content.boxed()),
    })
}

pub async fn read(proxy: &Proxy, head: &Head) -> Result<Read> {
    let wanted = wanted_by(head)?;
    for _ in 0..MAX_ATTEMPTS {
        let found = find_by_guess(proxy, head, wanted).await?;
        match read_found(proxy, head, wanted, found).await {
            Err(error)
                if matches!(
                    error.status,
                    StatusCode::PRECONDITION_FAILED | StatusCode::NOT_FOUND
                ) => {}
            outcome => return outcome,
        }
    }
    Err(Error::unavailable(
        "The object keeps being replaced while it is read.",
    ))
}

/// `range` is of the stored body.
pub async fn find(
    proxy: &Proxy,
    head: &Head,
    method: Method,
    range: Option<Range<u64>>,
) -> Result<Found> {
    let mut request =
        request_for(head, method.clone()).headers(headers::conditions(&head.headers, "")?);
    if let Some(range) = range {
        request = request.header("range", format!("bytes={}", spelt(&range)))?;
    }
    let answer = match proxy.backend.send(request).await {
        // The answer to a HEAD has no body, and so no code.
        Err(error) if method == Method::HEAD && error.status == StatusCode::NOT_FOUND => {
            return Err(Error {
                code: "NoSuchKey".into(),
                ..error
            });
        }
        outcome => outcome?,
    };
    let (in_answer, stored_size) = extent_of(&answer)?;
    let (keys, description) =
        stored::open(proxy, &stored::header_in(&answer.headers)?, &head.target).await?;
    let size =
        true_size(stored_size).filter(|size| description.size.is_none_or(|sealed| sealed == *size));
    Ok(Found {
        size: size.ok_or(FormatError::NotAuthentic)?,
        in_answer: if method == Method::HEAD {
            0..0
        } else {
            in_answer
        },
        answer,
        keys,
        description,
    })
}

/// Such an object answers a HEAD, but its trailer cannot be read.
pub fn is_archived(headers: &HeaderMap) -> bool {
    headers.contains_key("x-amz-archive-status")
        || matches!(
            headers.text("x-amz-storage-class"),
            Some("DEEP_ARCHIVE" | "GLACIER")
        )
}

fn wanted_by(head: &Head) -> Result<Wanted> {
    let range = head.headers.text("range").and_then(ByteRange::parse);
    match (head.query.number("partNumber")?, range) {
        (None, None) => Ok(Wanted::Whole),
        (None, Some(range)) => Ok(Wanted::Range(range)),
        (Some(number), None) => Ok(Wanted::Part(number as usize)),
        (Some(_), Some(_)) => Err(Error::bad_request(
            "InvalidRequest",
            "A request has either a range or a part's number.",
        )),
    }
}

async fn find_by_guess(proxy: &Proxy, head: &Head, wanted: Wanted) -> Result<Found> {
    if head.method == Method::HEAD || wanted == Wanted::Whole {
        return find(proxy, head, head.method.clone(), None).await;
    }
    let guess = match (proxy.layouts.last_of(&head.target), wanted) {
        (Some((_, layout)), _) => Some(layout),
        (None, Wanted::Range(ByteRange::From { .. })) => {
            Some(Layout::of_one_part(MAX_OBJECT_BYTES)?.into())
        }
        (None, _) => None,
    };
    if let Some(range) = guess.and_then(|layout| layout.stored_range(&wanted.within(&layout).ok()?))
    {
        match find(proxy, head, Method::GET, Some(range)).await {
            Err(error) if error.status == StatusCode::RANGE_NOT_SATISFIABLE => {}
            outcome => return outcome,
        }
    }
    find(proxy, head, Method::HEAD, None).await
}

async fn read_found(proxy: &Proxy, head: &Head, wanted: Wanted, found: Found) -> Result<Read> {
    let layout = match found.description.size {
        Some(size) => {
            proxy.layouts.forget(&head.target);
            Layout::of_one_part(size)?.into()
        }
        None if head.method == Method::HEAD && is_archived(&found.answer.headers) => {
            Layout::of_one_part(found.size)?.into()
        }
        None => {
            layout_in_trailer(proxy, head, &found.answer.headers, &found.keys, found.size).await?
        }
    };
    let range = wanted.within(&layout)?;
    let mut read = Read {
        status: if wanted == Wanted::Whole || range.is_empty() {
            StatusCode::OK
        } else {
            StatusCode::PARTIAL_CONTENT
        },
        headers: headers_for(head, wanted, &found, &layout)?,
        length: range.end - range.start,
        size: found.size,
        content: of_bytes(""),
    };
    if read.status == StatusCode::PARTIAL_CONTENT {
        read.headers.set(
            "content-range",
            format!("bytes {}/{}", spelt(&range), found.size),
        )?;
    }
    if head.method == Method::HEAD {
        return Ok(read);
    }

    let needed = match wanted {
        Wanted::Whole => 0..stored_size(found.size),
        _ => layout.stored_range(&range).unwrap_or_default(),
    };
    let is_in_answer = needed.is_empty()
        || (found.in_answer.start == needed.start && found.in_answer.end >= needed.end);
    let answer = if is_in_answer {
        found.answer
    } else {
        fetch_more(proxy, head, &found.answer.headers, &needed).await?
    };
    let mut opening = Opening {
        stored: answer.body,
        keys: found.keys,
        layout,
        wanted: range,
        has_trailer: wanted == Wanted::Whole,
        opener: None,
        buffers: Buffers::default(),
        metrics: proxy.metrics.clone(),
    };
    // So a small object that fails its check gets an error, and not a broken connection.
    let first = opening.next_piece().await?.unwrap_or_default();
    read.content = of_bytes(first).chain(opening.into_stream()).boxed();
    Ok(read)
}

fn headers_for(head: &Head, wanted: Wanted, found: &Found, layout: &Layout) -> Result<HeaderMap> {
    let mut headers = headers::for_client(&found.answer.headers)?;
    stored::add_metadata(&found.description, &mut headers)?;
    if matches!(wanted, Wanted::Part(_)) && found.description.size.is_none() {
        headers.set("x-amz-mp-parts-count", layout.parts().len().to_string())?;
    }
    if wanted == Wanted::Whole
        && head.headers.contains_key("x-amz-checksum-mode")
        && let Some((algorithm, value)) = found.description.checksum.split_once(':')
    {
        Checksum {
            algorithm: algorithm.into(),
            value: value.into(),
        }
        .add_to(&mut headers)?;
        headers.set("x-amz-checksum-type", "FULL_OBJECT")?;
    }
    Ok(headers)
}

pub async fn layout_in_trailer(
    proxy: &Proxy,
    head: &Head,
    first: &HeaderMap,
    keys: &Keys,
    size: u64,
) -> Result<Arc<Layout>> {
    let object_id = keys.object.envelope.object_id;
    let layout = match proxy.layouts.last_of(&head.target) {
        Some((id, layout)) if id == object_id => layout,
        _ => {
            let end = stored_size(size);
            let length = longest_trailer(size);
            let answer = fetch_more(proxy, head, first, &(end - length..end)).await?;
            let tail = answer.body.read_to_end(length as usize).await?;
            let layout = Arc::new(Layout::from_tail(&tail, &keys.object)?);
            proxy
                .layouts
                .note(&head.target, (object_id, layout.clone()));
            layout
        }
    };
    if layout.size() != size {
        return Err(FormatError::NotAuthentic.into());
    }
    Ok(layout)
}

/// Fails with 412 or 404 if the object is no longer the one of the first answer.
async fn fetch_more(
    proxy: &Proxy,
    head: &Head,
    first: &HeaderMap,
    range: &Range<u64>,
) -> Result<Answer> {
    let request = request_for(head, Method::GET)
        .header("range", format!("bytes={}", spelt(range)))?
        .header("if-match", first.text("etag").unwrap_or("*"))?;
    let answer = proxy.backend.send(request).await?;
    if extent_of(&answer)?.0 != *range {
        return Err(Error::unavailable(
            "The backend answered with another range.",
        ));
    }
    Ok(answer)
}

fn request_for(head: &Head, method: Method) -> BackendRequest {
    let mut request = BackendRequest::new(method, &head.target)
        .query(&head.query)
        .headers(headers::for_any_request(&head.headers));
    request.query.remove("partNumber");
    request
}

/// The range that an answer has, and the size of the whole stored body.
fn extent_of(answer: &Answer) -> Result<(Range<u64>, u64)> {
    let extent = match answer.headers.text("content-range") {
        Some(range) => parse_content_range(range),
        None => answer
            .headers
            .text("content-length")
            .and_then(|size| size.parse().ok())
            .map(|size| (0..size, size)),
    };
    extent.ok_or_else(|| Error::unavailable("The backend does not tell the object's size."))
}

impl Wanted {
    fn within(self, layout: &Layout) -> Result<Range<u64>> {
        let refuse = |code, what| {
            Error::new(
                StatusCode::RANGE_NOT_SATISFIABLE,
                code,
                format!("The object has no such {what}."),
            )
        };
        match self {
            Self::Whole => Ok(0..layout.size()),
            Self::Range(range) => range
                .within(layout.size())
                .ok_or_else(|| refuse("InvalidRange", "range")),
            Self::Part(number) => layout
                .content_of_part(number)
                .ok_or_else(|| refuse("InvalidPartNumber", "part")),
        }
    }
}
