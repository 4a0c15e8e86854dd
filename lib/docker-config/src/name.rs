//! Parses an image's name as container runtimes do.
//!
//! `oci-client` 0.18.0 offers `Reference::try_from`, from `oci-spec` 0.10.0. That refuses an image registry at an IPv6
//! address, and does not know `registry-1.docker.io` as Docker Hub. Its regular expression also keeps about 15 MiB of
//! the operator's 128 MiB for good, and about 6 MiB more for each further thread that uses it.

use cloudtaser_protocol::Invalid;

pub const DOCKER_HUB: &str = "docker.io";
const MAX_NAME_BYTES: usize = 512;

#[derive(Debug, PartialEq)]
pub struct ImageName {
    /// A host, perhaps with a port.
    pub registry: String,
    pub repository: String,
    tag: String,
    pub digest: Option<String>,
}

impl ImageName {
    /// Parses `[HOST/]REPOSITORY[:TAG][@DIGEST]`.
    pub fn parse(image: &str) -> Result<Self, Invalid> {
        let (before_digest, digest) = match image.split_once('@') {
            Some((before, digest)) => (before, Some(digest)),
            None => (image, None),
        };
        let (before_tag, tag) = match before_digest.rsplit_once(':') {
            // A colon that has a slash after it belongs to the host's port.
            Some((before, tag)) if !tag.contains('/') => (before, tag),
            _ => (before_digest, "latest"),
        };
        let (registry, repository) = match before_tag.split_once('/') {
            Some((first, rest)) if is_meant_as_host(first) => (canonical_host(first), rest),
            _ => (DOCKER_HUB, before_tag),
        };

        // Each part goes into a URL.
        let is_valid = image.len() <= MAX_NAME_BYTES
            && is_alphanumeric_or(registry, ".-:[]")
            && repository.split('/').all(is_path_segment)
            && is_path_segment(tag)
            && digest.is_none_or(is_digest);
        if !is_valid {
            return Err(Invalid("that is not a valid image name".into()));
        }

        let repository = if registry == DOCKER_HUB && !repository.contains('/') {
            format!("library/{repository}")
        } else {
            repository.to_owned()
        };
        Ok(Self {
            registry: registry.into(),
            repository,
            tag: tag.into(),
            digest: digest.map(Into::into),
        })
    }

    /// Whether the two differ at most in tag and digest.
    pub fn has_repository_of(&self, other: &Self) -> bool {
        self.registry == other.registry && self.repository == other.repository
    }

    /// The digest, or else the tag.
    pub fn reference(&self) -> &str {
        self.digest.as_deref().unwrap_or(&self.tag)
    }
}

fn canonical_host(host: &str) -> &str {
    match host {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB,
        other => other,
    }
}

pub fn is_digest(text: &str) -> bool {
    let Some(hash) = text.strip_prefix("sha256:") else {
        return false;
    };
    hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_meant_as_host(first_segment: &str) -> bool {
    first_segment.contains(['.', ':']) || first_segment == "localhost"
}

fn is_path_segment(text: &str) -> bool {
    is_alphanumeric_or(text, "._-") && !text.starts_with('.')
}

fn is_alphanumeric_or(text: &str, also_allowed: &str) -> bool {
    let is_allowed =
        |character: char| character.is_ascii_alphanumeric() || also_allowed.contains(character);
    !text.is_empty() && text.chars().all(is_allowed)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn spelt_out(name: &ImageName) -> String {
        format!("{}/{}:{}", name.registry, name.repository, name.tag)
    }

    #[test]
    fn short_names_are_completed_as_by_the_runtime() {
        for (image, whole) in [
            ("nginx", "docker.io/library/nginx:latest"),
            ("index.docker.io/team/app:1.2", "docker.io/team/app:1.2"),
            ("localhost/app", "localhost/app:latest"),
            ("host:5000/a/b/c", "host:5000/a/b/c:latest"),
            ("[::1]:5000/app:v", "[::1]:5000/app:v"),
        ] {
            assert_eq!(spelt_out(&ImageName::parse(image).unwrap()), whole);
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn an_accepted_name_reads_back_the_same_and_stays_in_its_path(image in "[a./:?]{1,7}") {
            if let Ok(name) = ImageName::parse(&image) {
                prop_assert!(!spelt_out(&name).contains("/.") && !spelt_out(&name).contains('?'));
                prop_assert_eq!(ImageName::parse(&spelt_out(&name)).unwrap(), name);
            }
        }
    }
}
