//! Checks a request's signature: version 4 in a header or a URL, and version 2 in a URL, as boto3 still presigns them.

use std::collections::BTreeMap;

use aws_lc_rs::hmac;
use cloudtaser_protocol::Secret;
use data_encoding::BASE64;
use hyper::StatusCode;
use jiff::fmt::rfc2822::DateTimeParser;
use jiff::tz::TimeZone;
use jiff::{Timestamp, civil};

use super::error::{Error, Result};
use super::headers::Headers;
use super::query::encode_path;
use super::request::Head;
use super::signature::{self, ALGORITHM, Signed, Signer, TIME_FORMAT, UNSIGNED_PAYLOAD};

const MAX_SKEW_SECONDS: i64 = 15 * 60;
const MAX_URL_SECONDS: u64 = 7 * 24 * 3600;
const OF_A_SIGNATURE: [&str; 11] = [
    "AWSAccessKeyId",
    "Expires",
    "Signature",
    "X-Amz-Algorithm",
    "X-Amz-Content-Sha256",
    "X-Amz-Credential",
    "X-Amz-Date",
    "X-Amz-Expires",
    "X-Amz-Security-Token",
    "X-Amz-Signature",
    "X-Amz-SignedHeaders",
];
/// A URL of version 2 may have these without signing them. They only narrow a listing.
const UNSIGNED_IN_VERSION_2: [&str; 13] = [
    "continuation-token",
    "delimiter",
    "encoding-type",
    "fetch-owner",
    "key-marker",
    "list-type",
    "marker",
    "max-keys",
    "max-parts",
    "part-number-marker",
    "prefix",
    "start-after",
    "version-id-marker",
];

/// Each secret key by its access key.
pub type AccessKeys = BTreeMap<String, Secret>;

/// What it takes to check the body.
pub struct Authenticated {
    pub payload_hash: String,
    /// With the request's signature, which that of the first chunk follows.
    pub signer: Option<(Signer, String)>,
}

struct UncheckedSignature<'a> {
    credential: &'a str,
    header_names: &'a str,
    signature: &'a str,
    time: Timestamp,
    payload_hash: &'a str,
}

/// Afterwards the query has no signature, and what it had in place of headers is among the headers.
pub fn authenticate(head: &mut Head, keys: &AccessKeys, now: Timestamp) -> Result<Authenticated> {
    let authenticated = if let Some(header) = head.headers.text("authorization") {
        check_version_4(head, &signature_in_header(head, header, now)?, keys)?
    } else if head.query.has("X-Amz-Signature") {
        check_version_4(head, &signature_in_url(head, now)?, keys)?
    } else if head.query.has("Signature") {
        move_parameters_to_headers(head)?;
        check_version_2(head, keys, now)?
    } else {
        return Err(Error::access_denied("The request is not signed."));
    };
    move_parameters_to_headers(head)?;
    head.query
        .0
        .retain(|(name, _)| !OF_A_SIGNATURE.contains(&name.as_str()) && name != "x-id");
    Ok(authenticated)
}

fn signature_in_header<'a>(
    head: &'a Head,
    header: &'a str,
    now: Timestamp,
) -> Result<UncheckedSignature<'a>> {
    let Some(fields) = header.strip_prefix(ALGORITHM) else {
        return Err(Error::bad_request(
            "InvalidRequest",
            format!("Sign the request with {ALGORITHM}."),
        ));
    };
    let field = |name: &str| {
        let found = fields
            .split(',')
            .find_map(|field| field.trim().strip_prefix(name));
        found.ok_or_else(|| {
            Error::bad_request("AuthorizationHeaderMalformed", format!("It lacks {name}"))
        })
    };
    let time = match head.headers.text("x-amz-date") {
        Some(time) => parse_time(time),
        None => head
            .headers
            .text("date")
            .and_then(|date| DateTimeParser::new().parse_timestamp(date).ok()),
    };
    let time = time.ok_or_else(|| Error::access_denied("The request has no valid x-amz-date."))?;
    if (time.as_second() - now.as_second()).abs() > MAX_SKEW_SECONDS {
        return Err(Error::forbidden(
            "RequestTimeTooSkewed",
            "The request's time is over 15 minutes from the proxy's.",
        ));
    }
    let payload_hash = head.headers.text("x-amz-content-sha256");
    Ok(UncheckedSignature {
        credential: field("Credential=")?,
        header_names: field("SignedHeaders=")?,
        signature: field("Signature=")?,
        time,
        payload_hash: payload_hash.ok_or_else(|| {
            Error::bad_request("InvalidRequest", "The request lacks x-amz-content-sha256.")
        })?,
    })
}

fn signature_in_url(head: &Head, now: Timestamp) -> Result<UncheckedSignature<'_>> {
    let malformed = |name: &str| {
        Error::bad_request(
            "AuthorizationQueryParametersError",
            format!("{name} is missing or wrong."),
        )
    };
    let parameter = |name: &str| head.query.get(name).ok_or_else(|| malformed(name));
    let time = parse_time(parameter("X-Amz-Date")?).ok_or_else(|| malformed("X-Amz-Date"))?;
    let Ok(seconds @ ..=MAX_URL_SECONDS) = parameter("X-Amz-Expires")?.parse() else {
        return Err(malformed("X-Amz-Expires"));
    };
    let age = now.as_second() - time.as_second();
    if age >= seconds.cast_signed() || age < -MAX_SKEW_SECONDS {
        return Err(expired());
    }
    Ok(UncheckedSignature {
        credential: parameter("X-Amz-Credential")?,
        header_names: parameter("X-Amz-SignedHeaders")?,
        signature: parameter("X-Amz-Signature")?,
        time,
        payload_hash: parameter("X-Amz-Content-Sha256").unwrap_or(UNSIGNED_PAYLOAD),
    })
}

fn check_version_4(
    head: &Head,
    unchecked: &UncheckedSignature<'_>,
    keys: &AccessKeys,
) -> Result<Authenticated> {
    let ["aws4_request", "s3", region, _date, access_key] =
        Vec::from_iter(unchecked.credential.rsplitn(5, '/'))[..]
    else {
        return Err(Error::bad_request(
            "AuthorizationHeaderMalformed",
            "The credential is not for S3.",
        ));
    };
    let secret_key = secret_key_of(access_key, keys)?;
    let names = Vec::from_iter(unchecked.header_names.split(';'));
    // A name that came many times would have its value hashed as often.
    if !names.is_sorted_by(|one, next| one < next) {
        return Err(Error::wrong_signature());
    }
    let must_be_signed = |name: &&str| {
        *name == "host" || (name.starts_with("x-amz-") && *name != "x-amz-content-sha256")
    };
    let mut present = head.headers.keys().map(|name| name.as_str());
    if let Some(name) = present.find(|name| must_be_signed(name) && !names.contains(name)) {
        return Err(Error::access_denied(format!(
            "The header {name} is not signed."
        )));
    }

    let mut query = head.query.clone();
    query.remove("X-Amz-Signature");
    let signer = Signer::new(
        secret_key,
        &unchecked.time.strftime(TIME_FORMAT).to_string(),
        region,
    );
    let expected = signer.sign_request(&Signed {
        method: &head.method,
        path: &head.path,
        query: &query,
        headers: &head.headers,
        header_names: unchecked.header_names,
        payload_hash: unchecked.payload_hash,
    });
    signature::check(&expected, unchecked.signature)?;
    Ok(Authenticated {
        payload_hash: unchecked.payload_hash.into(),
        signer: Some((signer, expected)),
    })
}

fn check_version_2(head: &Head, keys: &AccessKeys, now: Timestamp) -> Result<Authenticated> {
    let parameter = |name| head.query.get(name).unwrap_or_default();
    let secret_key = secret_key_of(parameter("AWSAccessKeyId"), keys)?;
    let expires = parameter("Expires");
    if expires.parse().unwrap_or(0) < now.as_second() {
        return Err(expired());
    }
    let header = |name| head.headers.text(name).unwrap_or_default();
    let mut text = format!(
        "{}\n{}\n{}\n{expires}\n",
        head.method,
        header("content-md5"),
        header("content-type")
    );
    let mut names = Vec::from_iter(
        head.headers
            .keys()
            .map(|name| name.as_str())
            .filter(|name| name.starts_with("x-amz-")),
    );
    names.sort_unstable();
    for name in names {
        let values = head
            .headers
            .get_all(name)
            .iter()
            .map(|value| String::from_utf8_lossy(value.as_bytes()));
        text += &format!("{name}:{}\n", Vec::from_iter(values).join(","));
    }
    text += &encode_path(&head.path_with_bucket());

    let is_signed =
        |name: &str| !OF_A_SIGNATURE.contains(&name) && !UNSIGNED_IN_VERSION_2.contains(&name);
    let mut signed = Vec::from_iter(head.query.0.iter().filter(|(name, _)| is_signed(name)));
    signed.sort();
    for (index, (name, value)) in signed.into_iter().enumerate() {
        text.push(if index == 0 { '?' } else { '&' });
        text += name;
        if !value.is_empty() {
            text += &format!("={value}");
        }
    }
    signature::check(
        &sign_in_version_2(secret_key, &text),
        parameter("Signature"),
    )?;
    Ok(Authenticated {
        payload_hash: UNSIGNED_PAYLOAD.into(),
        signer: None,
    })
}

fn move_parameters_to_headers(head: &mut Head) -> Result<()> {
    let is_header = |name: &str| {
        let lower = name.to_ascii_lowercase();
        !OF_A_SIGNATURE.contains(&name)
            && (lower.starts_with("x-amz-") || lower == "content-type" || lower == "content-md5")
    };
    for (name, value) in head.query.0.extract_if(.., |(name, _)| is_header(name)) {
        head.headers.set(&name, value)?;
    }
    Ok(())
}

pub fn sign_in_version_2(secret_key: &Secret, text: &str) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, secret_key.expose());
    BASE64.encode(hmac::sign(&key, text.as_bytes()).as_ref())
}

pub fn secret_key_of<'a>(access_key: &str, keys: &'a AccessKeys) -> Result<&'a Secret> {
    let unknown = || {
        Error::new(
            StatusCode::FORBIDDEN,
            "InvalidAccessKeyId",
            "The proxy has no such access key. It does not take the backend's.",
        )
    };
    keys.get(access_key).ok_or_else(unknown)
}

fn parse_time(text: &str) -> Option<Timestamp> {
    TimeZone::UTC
        .to_timestamp(civil::DateTime::strptime(TIME_FORMAT, text).ok()?)
        .ok()
}

fn expired() -> Error {
    Error::access_denied("Request has expired")
}
