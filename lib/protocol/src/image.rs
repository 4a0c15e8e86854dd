//! How a voucher names an image, and what a grant must match for it: as the pod does, with the digest added where that
//! is known.

/// A tag can move, so a grant for a digest is held to what the node really pulled. Each of `pulled` is `NAME@DIGEST`.
pub fn with_digest(named: &str, pulled: &[String]) -> String {
    let pulled = || pulled.iter().filter_map(|it| it.split_once('@'));
    match pulled()
        .find(|(from, _)| from.ends_with(without_tag(named)))
        .or_else(|| pulled().next())
    {
        Some((_, digest)) if !named.contains('@') => format!("{named}@{digest}"),
        _ => named.into(),
    }
}

/// The patterns for a granted image.
pub fn spellings(granted: &str) -> [String; 2] {
    let Some((name, digest)) = granted.split_once('@') else {
        return [granted.into(), format!("{granted}@*")];
    };
    let repository = without_tag(name);
    [
        format!("{repository}@{digest}"),
        format!("{repository}:*@{digest}"),
    ]
}

/// Whether a grant can name this image, or with `*` this pattern of images.
pub fn is_grantable(image: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-/:@[]*".contains(c);
    !image.is_empty() && image.len() <= 512 && image.chars().all(is_allowed)
}

fn without_tag(name: &str) -> &str {
    name.rsplit_once(':')
        .filter(|(_, tag)| !tag.contains('/'))
        .map_or(name, |(repository, _)| repository)
}
