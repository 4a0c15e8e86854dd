//! Checks a form's signature, and that its fields are those which the signed policy allows.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use data_encoding::BASE64;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::authentication::{AccessKeys, secret_key_of, sign_in_version_2};
use super::error::{Error, Result};
use super::form::Fields;
use super::signature::{self, Signer};

const NEED_NO_CONDITION: [&str; 4] = ["awsaccesskeyid", "policy", "signature", "x-amz-signature"];

#[derive(Deserialize)]
struct Policy {
    expiration: Timestamp,
    conditions: Vec<Value>,
}

/// `fields` has the bucket, and the final key. Returns the sizes that the file may have.
pub fn check(fields: &Fields, keys: &AccessKeys, now: Timestamp) -> Result<RangeInclusive<u64>> {
    let encoded = fields
        .get("policy")
        .ok_or_else(|| Error::access_denied("The form has no policy."))?;
    check_signature(fields, encoded, keys)?;
    let policy: Option<Policy> = BASE64
        .decode(encoded.as_bytes())
        .ok()
        .and_then(|json| serde_json::from_slice(&json).ok());
    let policy = policy.ok_or_else(invalid)?;
    if now > policy.expiration {
        return Err(Error::access_denied("The policy has expired."));
    }

    let mut sizes = 0..=u64::MAX;
    let mut covered = BTreeSet::new();
    for condition in &policy.conditions {
        let (operator, name, wanted) = match (
            condition.as_object().filter(|pair| pair.len() == 1),
            condition.as_array().map(Vec::as_slice),
        ) {
            (Some(pair), _) => pair
                .iter()
                .map(|(name, value)| ("eq".into(), name.as_str(), value))
                .next()
                .ok_or_else(invalid)?,
            (_, Some([operator, least, most])) if operator == "content-length-range" => {
                sizes = number(least)?.max(*sizes.start())..=number(most)?.min(*sizes.end());
                continue;
            }
            (_, Some([Value::String(operator), Value::String(name), value])) => (
                operator.to_ascii_lowercase(),
                name.trim_start_matches('$'),
                value,
            ),
            _ => return Err(invalid()),
        };
        let name = name.to_ascii_lowercase();
        let value = fields.get(&name).map_or("", String::as_str);
        let wanted = wanted.as_str().ok_or_else(invalid)?;
        let holds = match operator.as_str() {
            "eq" => value == wanted,
            // Otherwise `image/png, text/html` would pass as an image.
            "starts-with" if name == "content-type" => {
                value.split(',').all(|each| each.trim().starts_with(wanted))
            }
            "starts-with" => value.starts_with(wanted),
            _ => return Err(invalid()),
        };
        if !holds {
            return Err(Error::access_denied(format!(
                "The field {name} does not meet the policy."
            )));
        }
        covered.insert(name);
    }
    let is_free = |name: &str| NEED_NO_CONDITION.contains(&name) || name.starts_with("x-ignore-");
    match fields
        .keys()
        .find(|name| !is_free(name) && !covered.contains(*name))
    {
        Some(name) => Err(Error::access_denied(format!(
            "The policy has no condition for the field {name}."
        ))),
        None => Ok(sizes),
    }
}

fn check_signature(fields: &Fields, policy: &str, keys: &AccessKeys) -> Result<()> {
    let field = |name: &str| {
        fields
            .get(name)
            .ok_or_else(|| Error::invalid_argument(format!("The form lacks the field {name}.")))
    };
    let Some(given) = fields.get("x-amz-signature") else {
        let given = field("signature")?;
        return signature::check(
            &sign_in_version_2(secret_key_of(field("awsaccesskeyid")?, keys)?, policy),
            given,
        );
    };
    let ["aws4_request", "s3", region, date, access_key] =
        Vec::from_iter(field("x-amz-credential")?.rsplitn(5, '/'))[..]
    else {
        return Err(Error::invalid_argument("The credential is not for S3."));
    };
    signature::check(
        &Signer::new(secret_key_of(access_key, keys)?, date, region).sign_text(policy),
        given,
    )
}

fn number(value: &Value) -> Result<u64> {
    value
        .as_u64()
        .or_else(|| value.as_str()?.parse().ok())
        .ok_or_else(invalid)
}

fn invalid() -> Error {
    Error::bad_request(
        "InvalidPolicyDocument",
        "The policy is not JSON with an expiration and valid conditions.",
    )
}
