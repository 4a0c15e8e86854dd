//! Which images an entry of a pull secret is for.

use super::name::{ImageName, canonical_host};

/// The kubelet's rule: the same port, each label of the host equal or matched by a `*`, and the path a prefix.
pub fn fits(pattern: &str, image: &ImageName) -> bool {
    let pattern = pattern
        .trim_start_matches("https://")
        .trim_start_matches("http://");
    let (host, path) = pattern.split_once('/').unwrap_or((pattern, ""));
    let path = ["v1/", "v2/"]
        .iter()
        .find_map(|version| path.strip_prefix(version))
        .unwrap_or(path);
    let ((host, port), (wanted_host, wanted_port)) = (
        split_port(canonical_host(host)),
        split_port(&image.registry),
    );
    let label_fits = |(pattern, label): (&str, &str)| match pattern.split_once('*') {
        Some((start, end)) => label
            .strip_prefix(start)
            .is_some_and(|rest| rest.ends_with(end)),
        None => pattern == label,
    };
    port == wanted_port
        && host.split('.').count() == wanted_host.split('.').count()
        && host.split('.').zip(wanted_host.split('.')).all(label_fits)
        && image.repository.starts_with(path)
}

fn split_port(host: &str) -> (&str, &str) {
    host.rsplit_once(':').unwrap_or((host, ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credential_goes_only_to_the_registries_that_it_names() {
        for (pattern, image, expected) in [
            ("https://index.docker.io/v1/", "nginx", true),
            ("*.example.eu", "reg.example.eu/app", true),
            ("reg.example.eu/team", "reg.example.eu/team/app", true),
            ("reg.example.eu/team", "reg.example.eu/other/app", false),
            ("*.example.eu", "a.b.example.eu/app", false),
            ("reg.example.eu", "reg.example.eu.evil.example/app", false),
            ("reg.example.eu", "reg.example.eu:5000/app", false),
            ("docker.io", "quay.example/app", false),
        ] {
            assert_eq!(
                fits(pattern, &ImageName::parse(image).unwrap()),
                expected,
                "{pattern} {image}"
            );
        }
    }
}
