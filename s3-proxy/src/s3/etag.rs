//! Clients take 32 hex digits for the MD5 of the content, which the backend's ETag is not. So such a one gets a suffix.

const SUFFIX: &str = "-0";

pub fn for_client(of_backend: &str) -> String {
    let bare = bare(of_backend);
    if bare.contains('-') {
        format!("\"{bare}\"")
    } else {
        format!("\"{bare}{SUFFIX}\"")
    }
}

/// Also takes the list in a condition.
pub fn for_backend(of_client: &str) -> String {
    let convert = |etag: &str| match bare(etag) {
        "*" => "*".to_owned(),
        bare => format!("\"{}\"", bare.strip_suffix(SUFFIX).unwrap_or(bare)),
    };
    Vec::from_iter(of_client.split(',').map(convert)).join(", ")
}

pub fn bare(etag: &str) -> &str {
    etag.trim().trim_start_matches("W/").trim_matches('"')
}
