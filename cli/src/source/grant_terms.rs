//! Reads the terms of a grant, on the command line and in a grants file alike.

use anyhow::{Result, bail, ensure};
use cloudtaser_protocol::text::trim;

pub fn parse_token_period(text: &str) -> Result<u64> {
    match humantime::parse_duration(trim(text)) {
        Ok(period) if (5..=32 * 86400).contains(&period.as_secs()) => Ok(period.as_secs()),
        _ => bail!("write a time from 5s to 32d, such as 4h"),
    }
}

pub fn parse_image(text: &str) -> Result<String> {
    let image = trim(text);
    ensure!(
        cloudtaser_protocol::image::is_grantable(image),
        "write it like example/web:4 or example/web@sha256:…"
    );
    Ok(image.into())
}
