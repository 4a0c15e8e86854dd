//! The values that Bank-Vaults takes for a reference to the store.

const SCHEMES: [&str; 2] = ["vault:", "bao:"];

/// In any of its forms. An address such as `vault:8200` is none.
pub fn refers(value: &str) -> bool {
    let after = |scheme| value.trim_start_matches(">>").strip_prefix(scheme);
    let is_whole = |rest: &str| rest.contains('#') || rest == "login" || rest.starts_with("v1:");
    SCHEMES.iter().any(|scheme| {
        after(scheme).is_some_and(is_whole) || value.contains(&format!("${{{scheme}"))
    })
}

/// The path and the field, if that is all it has.
pub fn plain_reference(value: &str) -> Option<(&str, &str)> {
    let (path, field) = SCHEMES
        .iter()
        .find_map(|scheme| value.strip_prefix(scheme))?
        .split_once('#')?;
    (!field.contains(['#', '{', ',', '=']) && !path.contains(',')).then_some((path, field))
}
