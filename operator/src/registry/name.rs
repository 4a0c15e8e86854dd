//! An image's name, read as container runtimes read it.

use anyhow::{Result, ensure};

pub const DOCKER_HUB: &str = "docker.io";

#[derive(Debug, PartialEq)]
pub struct ImageName {
    /// A host, perhaps with a port.
    pub registry: String,
    pub repository: String,
    tag: String,
    pub digest: Option<String>,
}

impl ImageName {
    pub fn parse(image: &str) -> Result<Self> {
        let (rest, digest) = image
            .split_once('@')
            .map_or((image, None), |(rest, digest)| (rest, Some(digest)));
        let (name, tag) = rest
            .rsplit_once(':')
            .filter(|(_, tag)| !tag.contains('/'))
            .unwrap_or((rest, "latest"));
        let is_host = |first: &str| first.contains(['.', ':']) || first == "localhost";
        let (registry, repository) = name
            .split_once('/')
            .filter(|(first, _)| is_host(first))
            .unwrap_or((DOCKER_HUB, name));
        let registry = canonical_host(registry);

        // Each part goes into a URL.
        let made_of = |text: &str, others: &str| {
            !text.is_empty()
                && text
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || others.contains(c))
        };
        let is_part = |part: &str| made_of(part, "._-") && !part.starts_with('.');
        let valid = image.len() <= 512
            && made_of(registry, ".-:[]")
            && repository.split('/').chain([tag]).all(is_part)
            && digest.is_none_or(is_digest);
        ensure!(valid, "that is not a valid image name");
        let library = if registry == DOCKER_HUB && !repository.contains('/') {
            "library/"
        } else {
            ""
        };
        Ok(Self {
            registry: registry.into(),
            repository: format!("{library}{repository}"),
            tag: tag.into(),
            digest: digest.map(Into::into),
        })
    }

    /// The digest, or else the tag.
    pub fn reference(&self) -> &str {
        self.digest.as_deref().unwrap_or(&self.tag)
    }
}

pub fn canonical_host(host: &str) -> &str {
    if ["index.docker.io", "registry-1.docker.io"].contains(&host) {
        DOCKER_HUB
    } else {
        host
    }
}

pub fn is_digest(text: &str) -> bool {
    text.strip_prefix("sha256:")
        .is_some_and(|hash| hash.len() == 64 && hash.chars().all(|c| c.is_ascii_hexdigit()))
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
