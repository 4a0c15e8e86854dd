//! `PostObject`: an upload from a browser's form, whose signature is in its body.

use hyper::{HeaderMap, Method, StatusCode};
use jiff::Timestamp;

use super::{Proxy, Reply, put};
use crate::s3::authentication::{AccessKeys, Authenticated};
use crate::s3::error::{Error, Result};
use crate::s3::form::{Fields, Form};
use crate::s3::form_policy;
use crate::s3::headers::{self, Headers};
use crate::s3::payload::Payload;
use crate::s3::query::{Query, encode_path};
use crate::s3::request::{Head, Target};
use crate::s3::signature::UNSIGNED_PAYLOAD;
use crate::s3::stream::{ByteStream, Reader};
use crate::s3::xml::Element;

pub fn is_a_form(head: &Head) -> bool {
    head.method == Method::POST
        && !head.target.bucket.is_empty()
        && head.target.key.is_empty()
        && head.query.0.is_empty()
}

pub async fn serve(
    proxy: &Proxy,
    head: &Head,
    body: ByteStream,
    keys: &AccessKeys,
) -> Result<Reply> {
    let length = head
        .headers
        .text("content-length")
        .and_then(|length| length.parse().ok());
    let length = length.ok_or_else(Error::missing_length)?;
    let mut form = Form::read(
        head.headers.text("content-type").unwrap_or_default(),
        length,
        Reader::new(body),
    )
    .await?;
    let key = form
        .fields
        .get("key")
        .map(|key| key.replace("${filename}", &form.file_name));
    let key = key
        .filter(|key| !key.is_empty())
        .ok_or_else(|| Error::invalid_argument("The form lacks the field key."))?;
    let target = Target::parse(&format!("{}/{key}", head.target.bucket))?;
    form.fields.extend([
        ("bucket".into(), target.bucket.clone()),
        ("key".into(), key),
    ]);
    let sizes = form_policy::check(&form.fields, keys, Timestamp::now())?;
    proxy.check_not_hidden(&target)?;

    let fields = std::mem::take(&mut form.fields);
    let file = form.into_file().await?;
    let size = file.known_length()?;
    if !sizes.contains(&size) {
        let code = if size < *sizes.start() {
            "EntityTooSmall"
        } else {
            "EntityTooLarge"
        };
        return Err(Error::bad_request(
            code,
            "The file's size is not one that the policy allows.",
        ));
    }
    let headers = as_headers(&fields)?;
    let unsigned = Authenticated {
        payload_hash: UNSIGNED_PAYLOAD.into(),
        signer: None,
    };
    let payload = Payload {
        length: Some(size),
        ..Payload::checked(&headers, unsigned, file.stream)?
    };
    let written = put::put_object(
        proxy,
        &Head::internal(Method::PUT, &target, headers),
        payload,
    )
    .await?;
    reply_as_asked(&fields, &target, written.headers)
}

fn as_headers(fields: &Fields) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (name, value) in fields {
        match name.as_str() {
            "acl" => headers.set("x-amz-acl", value)?,
            "tagging" => headers.set(
                "x-amz-tagging",
                Element::parse(value.as_bytes())?.tags().canonical(),
            )?,
            name if name.starts_with("x-amz-") || headers::OF_CONTENT.contains(&name) => {
                headers.set(name, value)?
            }
            _ => {}
        }
    }
    headers::check_supported(&headers)?;
    Ok(headers)
}

fn reply_as_asked(fields: &Fields, target: &Target, mut headers: HeaderMap) -> Result<Reply> {
    let etag = headers.text("etag").unwrap_or_default().to_owned();
    if let Some(url) = fields
        .get("success_action_redirect")
        .filter(|url| !url.is_empty())
    {
        let facts = [
            ("bucket", &target.bucket),
            ("key", &target.key),
            ("etag", &etag),
        ];
        let query = facts
            .map(|(name, value)| Query(vec![(name.into(), value.clone())]).canonical())
            .join("&");
        headers.set(
            "location",
            format!("{url}{}{query}", if url.contains('?') { '&' } else { '?' }),
        )?;
        return Ok(Reply::empty(StatusCode::SEE_OTHER, headers));
    }
    Ok(
        match fields.get("success_action_status").map(String::as_str) {
            Some("200") => Reply::empty(StatusCode::OK, headers),
            Some("201") => {
                let location = encode_path(&format!("/{}", target.name()));
                let document = Element::new("PostResponse")
                    .with("Location", location)
                    .with("Bucket", &target.bucket)
                    .with("Key", &target.key)
                    .with("ETag", etag);
                Reply {
                    status: StatusCode::CREATED,
                    ..Reply::xml(&headers, &document)?
                }
            }
            _ => Reply::empty(StatusCode::NO_CONTENT, headers),
        },
    )
}
